"""Whether the model or Paddle itself has called one of the methods that a trace replaces.

The model must believe that it runs eagerly, and Paddle's functions must know that they build a program. Both ask in
the same words, such as `isinstance(x, paddle.Tensor)`, so only the call stack tells them apart.

The functions here count frames. Call them directly from the replacement, with no helper in between.
"""

import sys
from functools import lru_cache
from types import CodeType, FrameType

import paddle

from anybatch.paddle._exact._bytecode import is_user_module
from anybatch.paddle._exact._pir import code_of

_MODELS_OF_PADDLE = ("paddle.vision.models", "paddle.audio.features")
_INTERPOLATE = code_of(paddle.nn.functional.interpolate)
_FILE_LIBRARIES = ("pathlib", "numpy", "codecs", "gzip", "zipfile", "configparser", "paddle.framework.io")
_CALLER_DEPTH = 3
"""The frames below the caller: the function here, the replacement, and the wrapper that `_trace` puts around that."""


def called_by_model() -> bool:
    return _runs_model_code(sys._getframe(_CALLER_DEPTH))


def called_by_interpolate() -> bool:
    """`interpolate` compares lengths to no effect, and a guard on that comparison would split the batch."""
    return sys._getframe(_CALLER_DEPTH).f_code is _INTERPOLATE


def model_may_use_result() -> bool:
    """Whether the time, or a file's content, is for the model: not for `logging`, nor for a module being imported."""
    frame: FrameType | None = sys._getframe(_CALLER_DEPTH)
    while frame is not None and _module_of(frame).startswith(_FILE_LIBRARIES):
        frame = frame.f_back
    if frame is None or not is_user_module(_module_of(frame)):
        return False
    while frame is not None and not _module_of(frame).startswith("anybatch."):
        if frame.f_code.co_name == "<module>":
            return False
        frame = frame.f_back
    return True


def may_pass_out() -> bool:
    """Whether the model's innermost running function passes `out=` in any call. A program ignores that argument."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not _runs_model_code(frame):
        frame = frame.f_back
    return frame is not None and _has_keyword_out(frame.f_code)


def _module_of(frame: FrameType) -> str:
    module: str = frame.f_globals.get("__name__", "")
    return module


def _runs_model_code(frame: FrameType) -> bool:
    module = _module_of(frame)
    return module.startswith(_MODELS_OF_PADDLE) or not module.startswith(("paddle.", "anybatch."))


@lru_cache(maxsize=1024)
def _has_keyword_out(code: CodeType) -> bool:
    """Python keeps the keywords of each call as a tuple among the function's constants."""
    return any(type(constant) is tuple and "out" in constant for constant in code.co_consts)
