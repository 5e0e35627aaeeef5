"""Recognising that memory ran out, and freeing what the attempt left."""

import gc
import re
from contextvars import ContextVar

import torch

in_trial_step: ContextVar[bool] = ContextVar("in_trial_step", default=False)
"""True during a trial step of `fit_budget`, which must neither recover from lack of memory nor wait for a rank."""

# The CPU allocator and the CUDA libraries raise a plain RuntimeError.
_CERTAIN_WORDINGS = (
    "out of memory",
    "_out_of_memory",  # The driver and NVRTC.
    "cudaErrorMemoryAllocation",
    "can't allocate memory",
    "not enough memory",
    "std::bad_alloc",
    "_alloc_failed",  # cuBLAS, cuFFT and cuSOLVER.
    "_allocation_failed",  # cuDNN.
)

# These have other causes too, such as a broken installation. A smaller batch is safe to try either way, and
# if the smallest fails as well, `other_cause_hint` passes the library's words on.
_LIKELY_WORDINGS = (
    # PyTorch swallows the allocator's error for each convolution algorithm, and says this when none is left.
    "unable to find an engine to execute this computation",
    "unable to find a valid cuDNN algorithm",
    # Handles and kernels are loaded on first use, into memory that PyTorch's allocator may have taken.
    "CUBLAS_STATUS_NOT_INITIALIZED",
    "CUDNN_STATUS_NOT_INITIALIZED",
    r"CUDNN_STATUS_INTERNAL_ERROR\b",  # With a suffix, it names its cause.
)

_CERTAIN = re.compile("|".join(_CERTAIN_WORDINGS), re.IGNORECASE)
_LIKELY = re.compile("|".join(_LIKELY_WORDINGS), re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a smaller batch may succeed where this error was raised."""
    if _is_certain(error):
        return True
    return isinstance(error, RuntimeError) and bool(_LIKELY.search(str(error)))


def other_cause_hint(error: BaseException) -> str:
    """A line to end our own message with, if the error that we took for lack of memory does not say so."""
    if _is_certain(error):
        return ""
    first_line = str(error).strip().splitlines()[0]
    return f"\nIf memory is not short, the cause is another. The error was: {first_line}"


def _is_certain(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and bool(_CERTAIN.search(str(error)))


def release_memory() -> None:
    """Free what an abandoned pass left on the GPU in reference cycles."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
