"""Paddle's loader as a host: what its queue can carry, and how an error gets through it.

The loader collates in a thread or a worker, takes the arrays out of the batch, and sends them through a
C++ queue. The caller's thread puts them back. An error on the way kills the thread, and the caller waits
for ever. Paddle 3.3 has no hook for any of this, so the workarounds here lean on `paddle.io.dataloader`;
tests/paddle/test_stock_loader.py covers each. Where its frames are not found, the collator is a plain call.
"""

import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from multiprocessing.reduction import ForkingPickler
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import paddle

from anybatch._backends import Backend
from anybatch._backends._paddle import backend as _PADDLE
from anybatch._backends._paddle import check_dtype
from anybatch._dtypes import Array, storage
from anybatch._errors import BatchError, _InWorker
from anybatch._hosts._base import Fetched, Host, Spec, Unsendable
from anybatch._hosts._shipment import Shipment
from anybatch._paths import Path, spell
from anybatch._tree import check_depth, children, is_dataclass, rebuild

TOKEN = np.zeros(1, np.float32)
"""Something for the queue to carry: to Paddle, a batch with no array is the end of the epoch."""

_PLACEHOLDER = "_paddle_field_"
_WORTH_LENDING = 1 << 17
_PLAIN = frozenset({str, int, float, bool, bytes, type(None)})


class Failure:
    """An error on its way to the caller. Pickled, it takes the text of its traceback along."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def throw(self) -> NoReturn:
        raise self.error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self.error
        trace = "".join(traceback.format_exception(error))
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            error = RuntimeError(f"{type(error).__name__}: {error}")
        return _from_worker, (error, trace)


def _from_worker(error: BaseException, trace: str) -> Failure:
    error.__cause__ = _InWorker(f"\n{trace}")
    return Failure(error)


class Hosted(Fetched):
    """Samples from our own loader, with the host that is to write their batch."""

    def __init__(self, samples: Iterable[Any], host: Host) -> None:
        super().__init__(samples, host.indices)
        self.host = host


def find_host(collator: object, fetched: Fetched | None) -> Host | None:
    if isinstance(fetched, Hosted):
        return fetched.host
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "fetch" and frame.f_globals["__name__"] == "paddle.io.dataloader.fetcher":
            return _host_under(frame, collator, fetched)
        frame = frame.f_back
    return None


def _host_under(fetch: FrameType, collator: object, fetched: Fetched | None) -> Host:
    names, indices = fetch.f_locals, None if fetched is None else fetched.indices
    if in_worker():
        _mend_empty_arrays()
    fetcher, around = names["self"], fetch.f_back.f_locals if fetch.f_back else {}
    if fetcher.collate_fn is not collator or "data" not in names or _nested_call(fetch):
        return _WrappedHost(indices, around.get("self"))
    if fetcher.auto_collate_batch and not hasattr(fetcher, "dataset_iter"):
        indices = np.asarray(names["batch_indices"], object).tolist()
    return _StockHost(indices, shared=bool(around.get("use_shared_memory")))


def _nested_call(fetch: FrameType) -> bool:
    """Whether the collator was called by something between it and the fetcher, such as the dataset."""
    frame: Any = sys._getframe(1)
    while frame is not fetch and frame.f_globals["__name__"].startswith("anybatch."):
        frame = frame.f_back
    return frame is not fetch


def in_worker() -> bool:
    return paddle.io.get_worker_info() is not None


def map_nested(function: Callable[[Path, Any], Any], node: Any, path: Path = ()) -> Any:
    """`node` with `function(path, leaf)` for each leaf, inside lists too. Unchanged parts are not copied."""
    inside = None if isinstance(node, np.ndarray) else children(node, lists=True)
    if inside is None:
        return function(path, node)
    check_depth(path)
    items = {key: map_nested(function, value, (*path, key)) for key, value in inside.items()}
    return node if all(items[key] is value for key, value in inside.items()) else rebuild(node, items)


class QueueHost(Host):
    """Leaves the batch in NumPy, for Paddle's queue. There, uint16 stands for bfloat16."""

    framework = "paddle"

    def __init__(self, indices: Sequence[Hashable] | None) -> None:
        super().__init__(indices)
        self.carries_gradients = not in_worker()
        self.written: set[int] = set()

    def keep(self, values: list[Any]) -> list[Any]:
        if in_worker() and not _PLAIN.issuperset(map(type, values)):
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
    check_dtype(dtype)
    if dtype.startswith("float8"):
        raise ValueError(f"Paddle's loader cannot carry {dtype}")


def _why_unsendable(value: Any) -> str:
    try:
        if type(value) is not np.ndarray or value.dtype.hasobject:
            pickle.dumps(value)
    except Exception as error:
        return str(error) or type(error).__name__
    return ""


def for_queue(array: Any) -> Array:
    """An array or a tensor as Paddle's queue takes it. Raises ValueError if it would not arrive as it is.

    From a worker, Paddle 3.3 sends a tensor after freeing it, and ignores its strides.
    """
    name = _PADDLE.dtype_name(array) if _PADDLE.owns(array) else array.dtype.name
    _check_queueable(name)
    if hasattr(type(array), "recordmask"):
        raise ValueError("the mask of a masked array would be lost")
    array = _PADDLE.to_numpy(array) if _PADDLE.owns(array) else array
    return np.asarray(array.view(storage(name)) if name == "bfloat16" else array, storage(name), order="C")


class _StockHost(QueueHost):
    """`paddle.io.DataLoader` is calling, and takes what the collator returns."""

    def __init__(self, indices: Sequence[Hashable] | None, *, shared: bool) -> None:
        super().__init__(indices)
        self._shared = shared
        self._kept: set[int] = set()
        self._arrays = 0

    def keep(self, values: list[Any]) -> list[Any]:
        self._kept.add(id(values))
        return super().keep(values)

    def allocate(self, specs: list[Spec]) -> list[Array]:
        # Paddle copies the batch and drops it. Segments are used again, which spares the faults of fresh pages.
        return Shipment().allocate(specs, [])

    def deliver(self, batch: Any) -> Any:
        batch = self._prepare(batch, (), kept=False)
        if self._arrays:
            return batch
        if not batch:
            raise BatchError(
                f"This batch is {batch!r}, which Paddle's loader takes for the end of the epoch. Use:\n"
                "  anybatch.paddle.DataLoader(dataset, ...)"
            )
        key = next(iter(batch)) if isinstance(batch, dict) else 0
        batch[key] = [_PutsBack.of(key, batch[key]), TOKEN]
        return batch

    def fail(self, error: Exception) -> Any:
        return [_Raises.of(error), TOKEN]

    def _prepare(self, node: Any, path: Path, *, kept: bool) -> Any:
        """Dicts and lists, as Paddle would make them, around values that it carries unharmed."""
        if isinstance(node, str):
            return _Text(node) if node.startswith(_PLACEHOLDER) else node
        if type(node) in _PLAIN:
            return node
        if isinstance(node, (np.ndarray, paddle.Tensor)):
            self._arrays += 1
            return self._array(node, path)
        check_depth(path)
        kept = kept or id(node) in self._kept
        # Paddle does not look inside a dataclass, so its arrays would stay NumPy.
        if isinstance(node, Mapping) or (is_dataclass(node) and not kept):
            inside = children(node) or {}
            return {key: self._prepare(value, (*path, key), kept=kept) for key, value in inside.items()}
        if isinstance(node, (list, tuple)):
            return [self._prepare(value, (*path, at), kept=kept) for at, value in enumerate(node)]
        return node

    def _array(self, array: Any, path: Path) -> Any:
        if id(array) in self.written:
            return _Uncopied.of(array) if self._shared and array.nbytes >= _WORTH_LENDING else array
        if _PADDLE.owns(array) and not array.place.is_cpu_place():
            return array
        try:
            return for_queue(array)
        except ValueError as error:
            raise BatchError(
                f"Cannot batch {spell(path)!r}: Paddle's loader makes a tensor of every array, and {error}.\n"
                "Convert it in the dataset, or use a loader that leaves it as it is:\n"
                "  anybatch.paddle.DataLoader(dataset, ...)"
            ) from error


class _Uncopied(paddle.Tensor):  # type: ignore[misc]
    """A worker copies an array twice on its way to shared memory, but asks a tensor for what to put there."""

    array: Array

    @classmethod
    def of(cls, array: Array) -> "_Uncopied":
        tensor = cls()
        tensor.array = array
        return tensor

    def get_tensor(self) -> Any:
        return _dense(self.array, copy=False)


# While it puts the arrays back, Paddle asks each string in the batch whether it is a placeholder.
# That call is the only one that a batch gets in the caller's thread.


class _Text(str):
    """A user's string that only looks like a placeholder."""

    def startswith(self, prefix: Any, *bounds: Any) -> bool:
        return prefix != _PLACEHOLDER and super().startswith(prefix, *bounds)


class _Raises(str):
    failure: Failure

    @classmethod
    def of(cls, error: Exception) -> "_Raises":
        hook = cls(error)
        hook.failure = Failure(error)
        return hook

    def startswith(self, *args: Any) -> bool:
        # With workers, Paddle counts a batch only after this step, and would wait for it again at the end.
        iterator = sys._getframe(3).f_locals.get("self")
        getattr(iterator, "_on_output_batch", tuple)()
        self.failure.throw()


class _PutsBack(str):
    """Replaces the list that holds it and the token with the field that belongs there."""

    item: tuple[Hashable, Any]

    @classmethod
    def of(cls, key: Hashable, value: Any) -> "_PutsBack":
        hook = cls()
        hook.item = key, value
        return hook

    def startswith(self, *args: Any) -> bool:
        sys._getframe(2).f_locals["structure"][self.item[0]] = self.item[1]
        return False


class _WrappedHost(Host):
    """The user's code stands between Paddle and the collator, so errors are raised as anywhere else."""

    def __init__(self, indices: Sequence[Hashable] | None, iterator: Any) -> None:
        super().__init__(indices)
        self._iterator = iterator

    def fail(self, error: Exception) -> Any:
        # A worker reports its own errors. Without workers, one that nobody catches ends this thread.
        if hasattr(self._iterator, "_thread_done_event"):
            watched = hasattr(self._iterator, "_anybatch_error")
            self._iterator._anybatch_error = error
            if not watched:
                arguments = threading.current_thread(), self._iterator
                threading.Thread(target=_report_death, args=arguments, daemon=True).start()
        raise error


def _report_death(thread: threading.Thread, iterator: Any) -> None:
    thread.join()
    if iterator._thread_done_event.is_set():
        return
    with suppress(Exception):  # The caller may leave at any moment, and close the queue.
        arrays = paddle.base.core.DenseTensorArray()
        arrays.append(_dense(TOKEN))
        iterator._structure_infos.append([_Raises.of(iterator._anybatch_error)])
        iterator._blocking_queue.push(arrays)
    iterator._exit_thread_expectedly()


def _dense(array: Array, copy: bool = True) -> Any:
    tensor = paddle.base.core.DenseTensor()
    tensor.set(array, paddle.CPUPlace(), not copy)
    return tensor


@cache
def _mend_empty_arrays() -> None:
    """In this worker, send an array with no elements by value: shared memory drops its shape, and fails."""
    kind = paddle.base.core.DenseTensor
    if shared := getattr(ForkingPickler, "_extra_reducers", {}).get(kind):
        ForkingPickler.register(kind, lambda t: (_dense, (np.array(t),)) if 0 in t.shape() else shared(t))
