"""What the queue of Paddle's loader can carry, for the stock loader and for ours."""

import gc
import os
import pickle
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import paddle

from anybatch._backends import Backend, check_paddle_dtype, get_backend
from anybatch._collate import Allocator, Unsendable
from anybatch._core import Array, BatchError, Path, check_depth, children, rebuild, storage_dtype
from anybatch._transport._failure import Failure

TOKEN = np.zeros(1, np.float32)
"""Something for the queue to carry: to Paddle, a batch with no array is the end of the epoch."""

PLAIN_TYPES = frozenset({str, int, float, bool, bytes, type(None)})


def in_paddle_worker() -> bool:
    return paddle.io.get_worker_info() is not None


@cache
def protect_children() -> None:
    """A forked process that collects an old iterator hangs, waiting in C++ for threads that it does not have.

    So it keeps what it inherits. Collection pauses over the fork, since earlier hooks run before ours.
    """
    enabled: list[bool] = []

    def pause() -> None:
        enabled.append(gc.isenabled())
        gc.disable()

    def resume() -> None:
        if enabled and enabled.pop():
            gc.enable()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=gc.freeze)
        os.register_at_fork(before=pause, after_in_parent=resume, after_in_child=resume)


def failure_of(error: BaseException) -> Failure:
    """An error in Paddle's thread or worker, as a value for the caller. Ctrl-C still ends a worker."""
    if isinstance(error, KeyboardInterrupt) and in_paddle_worker():
        raise error
    if isinstance(error, StopIteration):
        cause = error
        error = BatchError("The dataset or collate_fn raised StopIteration, which would end the epoch.")
        error.__cause__ = cause
    return Failure(error)


def add_note(error: BaseException, text: str) -> None:
    """Add a line to an error's traceback, on Python 3.11 and later."""
    if hasattr(error, "add_note"):
        error.add_note(text)


def map_nested(function: Callable[[Path, Any], Any], node: Any, path: Path = ()) -> Any:
    """`node` with `function(path, leaf)` for each leaf, inside lists too. Unchanged parts are not copied."""
    inside = None if isinstance(node, np.ndarray) else children(node, lists=True)
    if inside is None:
        return function(path, node)
    check_depth(path)
    items = {key: map_nested(function, value, (*path, key)) for key, value in inside.items()}
    return node if all(items[key] is value for key, value in inside.items()) else rebuild(node, items)


class QueueAllocator(Allocator):
    """Leaves the batch in NumPy, for Paddle's queue. There, uint16 stands for bfloat16."""

    framework = "paddle"

    def __init__(self) -> None:
        self.carries_gradients = not in_paddle_worker()
        self.written: set[int] = set()

    def keep(self, values: list[Any]) -> list[Any]:
        if in_paddle_worker() and not PLAIN_TYPES.issuperset(map(type, values)):
            # Left to the queue's own thread, this error would only be printed, and the caller would hang.
            reasons = {at: reason for at, value in enumerate(values) if (reason := _why_unsendable(value))}
            if reasons:
                raise Unsendable(reasons)
        return values

    def export(self, buffer: Array, dtype: str, backend: Backend) -> Any:
        _check_queueable(dtype)
        self.written.add(id(buffer))
        return buffer


def _check_queueable(dtype: str) -> None:
    check_paddle_dtype(dtype)
    if dtype.startswith("float8"):
        raise ValueError(f"Paddle's loader cannot carry {dtype}")


def _why_unsendable(value: Any) -> str:
    try:
        if type(value) is not np.ndarray or value.dtype.hasobject:
            # Tensors leave as arrays. Paddle 2.6 could not pickle them.
            pickle.dumps(
                map_nested(lambda _, leaf: None if get_backend("paddle").owns(leaf) else leaf, value)
            )
    except Exception as error:
        return str(error) or type(error).__name__
    return ""


def for_queue(array: Any) -> Array:
    """An array or a tensor as Paddle's queue takes it. Raises ValueError if it would not arrive as it is.

    From a worker, Paddle 3.3 sends a tensor after freeing it, and ignores its strides.
    """
    name = get_backend("paddle").dtype_name(array) if get_backend("paddle").owns(array) else array.dtype.name
    _check_queueable(name)
    if hasattr(type(array), "recordmask"):
        raise ValueError("the mask of a masked array would be lost")
    array = get_backend("paddle").to_numpy(array) if get_backend("paddle").owns(array) else array
    return np.asarray(
        array.view(storage_dtype(name)) if name == "bfloat16" else array, storage_dtype(name), order="C"
    )
