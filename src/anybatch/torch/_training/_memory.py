"""Recognising that memory ran out, and freeing what the attempt left."""

import gc
from contextvars import ContextVar

import torch

measuring: ContextVar[bool] = ContextVar("measuring", default=False)
"""True during a trial step, which must neither recover from running out of memory nor wait for a rank."""

# The CPU allocator, cuBLAS and cuDNN raise a plain RuntimeError.
_SIGNS = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "_alloc_failed",
    "_allocation_failed",
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _SIGNS)


def release() -> None:
    """Free what an abandoned pass left on the GPU in reference cycles."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
