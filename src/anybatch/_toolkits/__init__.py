"""PaddleSeg and PaddleDetection: their configs, their batches and their evaluation.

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
