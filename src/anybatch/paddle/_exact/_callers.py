"""Whose code is asking, during a trace.

The model must believe that it runs eagerly, and Paddle's functions must know that they build a program. Both ask in
the same words, such as `isinstance(x, paddle.Tensor)`, so only the call stack tells them apart.
"""

import sys
from functools import lru_cache
from types import CodeType, FrameType

import paddle

from anybatch.paddle._exact._pir import code_of

_MODELS_OF_PADDLE = ("paddle.vision.models", "paddle.audio.features")
# It compares the lengths to no effect, and a guard on that would split the batch.
_NEEDS_NO_SIZES = code_of(paddle.nn.functional.interpolate)
_PAST_THE_REPLACEMENT = 3
"""Frames: the function here, the method that calls it, and the replacement that calls that."""


def is_the_model() -> bool:
    """Whether the model's own code has called the replaced method that asks this."""
    return _is_the_models(sys._getframe(_PAST_THE_REPLACEMENT))


def needs_no_sizes() -> bool:
    """Whether the caller of the replaced method that asks this is better served by -1 for a ragged length."""
    return sys._getframe(_PAST_THE_REPLACEMENT).f_code is _NEEDS_NO_SIZES


def may_pass_out() -> bool:
    """Whether the model's innermost running function passes `out=` in any call. A program ignores that argument."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not _is_the_models(frame):
        frame = frame.f_back
    return frame is not None and _has_keyword_out(frame.f_code)


def _is_the_models(frame: FrameType) -> bool:
    module: str = frame.f_globals.get("__name__", "")
    return module.startswith(_MODELS_OF_PADDLE) or not module.startswith(("paddle.", "anybatch."))


@lru_cache(maxsize=1024)
def _has_keyword_out(code: CodeType) -> bool:
    """Python keeps the keywords of each call as a tuple among the function's constants."""
    return any(type(constant) is tuple and "out" in constant for constant in code.co_consts)
