"""What the queue of Paddle's loader can carry, for Paddle's own loader and for ours.

Paddle takes the NumPy arrays out of a batch, and sends them through a C++ queue that makes tensors of them. The
rest of the batch is pickled. Whatever fails on the way fails in a thread of Paddle's, and the training loop then
hangs. So a batch is checked here, before it is handed over.
"""

import gc
import os
import pickle
from functools import cache

import numpy as np
import paddle

from anybatch._backends import Backend, check_paddle_dtype, get_backend
from anybatch._collate import Allocator, UnpicklableValues
from anybatch._core import Array, BatchError, Path, Tree, storage_dtype
from anybatch._transport._errors import CapturedError
from anybatch._transport._walker import map_nested

DUMMY_ARRAY = np.zeros(1, np.float32)
"""Something for the queue to carry, since Paddle takes a batch with no array for the end of the epoch."""

PLAIN_TYPES = frozenset({str, int, float, bool, bytes, type(None)})

_PADDLE = get_backend("paddle")


def in_paddle_worker() -> bool:
    return paddle.io.get_worker_info() is not None


@cache
def freeze_gc_in_forks() -> None:
    """From now on, no forked process collects the garbage that it inherits.

    One that collects an old iterator of Paddle's hangs, waiting in C++ for threads that it does not have.
    Collection also pauses during the fork, since other hooks run in the child before ours.
    """
    was_enabled: list[bool] = []

    def pause() -> None:
        was_enabled.append(gc.isenabled())
        gc.disable()

    def resume() -> None:
        if was_enabled and was_enabled.pop():
            gc.enable()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=gc.freeze)
        os.register_at_fork(before=pause, after_in_parent=resume, after_in_child=resume)


def capture_error(error: BaseException) -> CapturedError:
    """An error in Paddle's thread or worker, as a value for the training loop. Ctrl-C still ends a worker."""
    if isinstance(error, KeyboardInterrupt) and in_paddle_worker():
        raise error
    if isinstance(error, StopIteration):
        cause = error
        error = BatchError("The dataset or collate_fn raised StopIteration, which would end the epoch.")
        error.__cause__ = cause
    return CapturedError(error)


class QueueAllocator(Allocator):
    """Leaves the batch in NumPy, for Paddle's queue. There, uint16 stands for bfloat16."""

    framework = "paddle"

    def __init__(self) -> None:
        self.carries_gradients = not in_paddle_worker()
        self.written: set[int] = set()
        """The ids of the arrays that the collator has written, which need no further check."""

    def keep(self, values: list[Tree]) -> list[Tree]:
        if in_paddle_worker() and not PLAIN_TYPES.issuperset(map(type, values)):
            _check_pickles(values)
        return values

    def export(self, buffer: Array, dtype: str, backend: Backend) -> Array:
        _check_dtype(dtype)
        self.written.add(id(buffer))
        return buffer


def as_queue_array(array: Array | paddle.Tensor) -> Array:
    """An array or a tensor as Paddle's queue takes it. Raises ValueError if it would not arrive unchanged.

    A tensor must become an array: from a worker, Paddle 3.3 sends it after freeing it, and ignores its strides.
    """
    is_tensor = _PADDLE.owns(array)
    dtype = _PADDLE.dtype_name(array) if is_tensor else array.dtype.name
    _check_dtype(dtype)
    if hasattr(type(array), "recordmask"):
        raise ValueError("the mask of a masked array would be lost")
    if is_tensor:
        array = _PADDLE.to_numpy(array)
    if dtype == "bfloat16":
        array = array.view(storage_dtype(dtype))
    return np.asarray(array, storage_dtype(dtype), order="C")


def _check_dtype(dtype: str) -> None:
    check_paddle_dtype(dtype)
    if dtype.startswith("float8"):
        raise ValueError(f"Paddle's loader cannot carry {dtype}")


def _check_pickles(values: list[Tree]) -> None:
    """Left to the queue's own thread, an error in pickling would only be printed, and the loop would hang."""
    reasons = {}
    for position, value in enumerate(values):
        if type(value) is np.ndarray and not value.dtype.hasobject:
            continue
        try:
            pickle.dumps(map_nested(_without_tensor, value))
        except Exception as error:
            reasons[position] = str(error) or type(error).__name__
    if reasons:
        raise UnpicklableValues(reasons)


def _without_tensor(path: Path, leaf: object) -> object:
    """Tensors leave as arrays. Paddle 2.6 could not pickle them."""
    return None if _PADDLE.owns(leaf) else leaf
