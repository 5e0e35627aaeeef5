"""PaddleSeg and PaddleDetection: their configs, their batches and their evaluation.

    configs           the doctor for a config file
    _watch            under `anybatch run`, waits for a toolkit to be imported and checks its version
    paddleseg         then patches PaddleSeg
    paddledet         or PaddleDetection
    _old_paddle       restores what the toolkits need of older versions of Paddle and NumPy
    _equal_shapes     groups images for evaluation above batch size 1
    _similar_shapes   adds images of other sizes to a group, through `exact`
    _heads            the format in which each of PaddleDetection's models takes its boxes

To support a new release of a toolkit, add it to `_TOOLKITS` in `_watch`, and run tests/toolkits with it installed.

`anybatch run` imports this before the user's script, so it must not import NumPy or a framework.
"""

from typing import TYPE_CHECKING

from anybatch._core import lazy_exports
from anybatch._toolkits._watch import watch_toolkits

if TYPE_CHECKING:
    from anybatch._toolkits.configs import doctor

__all__ = ["doctor", "watch_toolkits"]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "configs": "doctor",
        },
    )
