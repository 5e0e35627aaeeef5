"""Paddle's own loader: who is calling the collator, and how a batch or an error gets through its queue.

The loader collates in a thread or a worker, takes the arrays out of the batch, and sends them through a
C++ queue. The caller's thread puts them back. An error on the way kills the thread, and the caller waits
for ever. Paddle has no hook for any of this, so the workarounds here lean on `paddle.io.dataloader`;
tests/paddle/test_stock_loader.py and test_padded.py cover each. Where its frames are not found, the collator
is a plain call and nothing is guarded.
"""

import sys
import threading
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import cache
from multiprocessing.reduction import ForkingPickler
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import paddle
from paddle.io.dataloader.collate import default_collate_fn

from anybatch._backends import DenseTensor, DenseTensorArray, get_backend
from anybatch._collate import ArraySpec, Collator, Unsendable
from anybatch._core import Array, BatchError, Path, check_depth, children, format_path, is_dataclass
from anybatch._loader._caller import Caller, Fetched, Indices, as_indices
from anybatch._transport import (
    PLAIN_TYPES,
    TOKEN,
    Failure,
    QueueAllocator,
    Shipment,
    add_note,
    failure_of,
    for_queue,
    in_paddle_worker,
    map_nested,
    protect_children,
)

_PADDLE = get_backend("paddle")
_PLACEHOLDER = "_paddle_field_"
_WORTH_LENDING = 1 << 17


def find_caller(collator: object) -> Caller | None:
    fetch = _fetch_frame()
    if fetch is None:
        return None
    if in_paddle_worker():
        _mend_empty_arrays()
    given = fetch.f_locals["self"].collate_fn
    if isinstance(given, _GuardedCollate):
        given = given.collate_fn
    if given is not collator or "data" not in fetch.f_locals or _nested_call(fetch):
        return _WrappedCaller(fetch)
    return _StockCaller(fetch)


def guard_stock_loader(dataset: object, stack: Callable[[Fetched], Any]) -> Callable[[BaseException], Any]:
    """Make the stock loader that is reading `dataset`, if one is, raise every error in the caller's loop.

    The guards go on the fetcher, which belongs to one pass. `stack` takes the place of Paddle's default collator.
    The read that is under way has no guard yet, so this returns what to do with an error in it.
    """
    fetch = _fetch_frame()
    if fetch is None:
        return _raise
    fetcher = fetch.f_locals["self"]
    if getattr(type(fetcher.dataset), "catches_errors", False):
        return _raise
    if not isinstance(fetcher.collate_fn, _GuardedCollate):
        fetcher.collate_fn = _GuardedCollate(fetcher.collate_fn, stack)
    read_by_fetcher = fetcher.dataset is dataset
    if not _is_stream(fetcher):
        fetcher.dataset = _GuardedDataset(fetcher.dataset)
    return failure_of if read_by_fetcher else _WrappedCaller(fetch).fail


def _raise(error: BaseException) -> NoReturn:
    raise error


def _fetch_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "fetch" and frame.f_globals["__name__"] == "paddle.io.dataloader.fetcher":
            return frame
        frame = frame.f_back
    return None


def _is_stream(fetcher: object) -> bool:
    return hasattr(fetcher, "dataset_iter")


def _indices(fetch: FrameType) -> Indices | None:
    names = fetch.f_locals
    if "data" in names and names["self"].auto_collate_batch and not _is_stream(names["self"]):
        return as_indices(names["batch_indices"])
    return None


def _around(fetch: FrameType, name: str) -> Any:
    """A variable of the loop that fetches: the thread's, or the worker's."""
    return fetch.f_back.f_locals.get(name) if fetch.f_back else None


def _nested_call(fetch: FrameType) -> bool:
    """Whether the collator was called by something between it and the fetcher, such as the dataset."""
    frame: Any = sys._getframe(1)
    while frame is not fetch and frame.f_globals["__name__"].startswith("anybatch."):
        frame = frame.f_back
    return frame is not fetch


class _StockAllocator(QueueAllocator):
    def __init__(self) -> None:
        super().__init__()
        self.kept: set[int] = set()

    def keep(self, values: list[Any]) -> list[Any]:
        self.kept.add(id(values))
        return super().keep(values)

    def allocate(self, specs: list[ArraySpec]) -> list[Array]:
        # Paddle copies the batch and drops it. Segments are used again, which spares the faults of fresh pages.
        return Shipment().allocate(specs, [])


class _StockCaller(Caller):
    """`paddle.io.DataLoader` is calling, and takes what the collator returns."""

    def __init__(self, fetch: FrameType) -> None:
        self._allocator = allocator = _StockAllocator()
        super().__init__(_indices(fetch), lambda: allocator, in_order=True)
        self._shared = bool(_around(fetch, "use_shared_memory"))
        self._arrays = 0

    def deliver(self, batch: Any) -> Any:
        return self._with_an_array(self._prepare(batch, (), kept=False))

    def deliver_foreign(self, batch: Any) -> Any:
        """As `deliver`, for a batch that no collator of ours has made or checked."""
        if in_paddle_worker():
            _mend_empty_arrays()
            map_nested(self._check_pickles, batch)
        return self._with_an_array(self._prepare(batch, (), kept=True))

    def _check_pickles(self, path: Path, value: Any) -> Any:
        try:
            self._allocator.keep([value])
        except Unsendable as error:
            raise BatchError(
                f"Cannot batch {format_path(path)!r}: it cannot be pickled, so it cannot leave the worker: "
                f"{error.reasons[0]}.\nStore plain data in it, or load with num_workers=0."
            ) from error
        return value

    def _with_an_array(self, batch: Any) -> Any:
        if self._arrays:
            return batch
        if not (isinstance(batch, (dict, list)) and batch):
            raise BatchError(
                f"This batch is {batch!r}, which Paddle's loader takes for the end of the epoch. Use:\n"
                "  anybatch.paddle.DataLoader(dataset, ...)"
            )
        key = next(iter(batch)) if isinstance(batch, dict) else 0
        batch[key] = [_PutsBack.of(key, batch[key]), TOKEN]
        return batch

    def fail(self, error: BaseException) -> Any:
        return [_Raises.of(error), TOKEN]

    def _prepare(self, node: Any, path: Path, *, kept: bool) -> Any:
        """Dicts and lists, as Paddle would make them, around values that it carries unharmed."""
        if isinstance(node, str):
            return _Text(node) if node.startswith(_PLACEHOLDER) else node
        if type(node) in PLAIN_TYPES:
            return node
        if isinstance(node, (np.ndarray, paddle.Tensor)):
            self._arrays += 1
            return self._array(node, path)
        check_depth(path)
        kept = kept or id(node) in self._allocator.kept
        # Paddle does not look inside a dataclass, so its arrays would stay NumPy.
        if isinstance(node, Mapping) or (is_dataclass(node) and not kept):
            inside = children(node) or {}
            return {key: self._prepare(value, (*path, key), kept=kept) for key, value in inside.items()}
        if isinstance(node, (list, tuple)):
            return [self._prepare(value, (*path, at), kept=kept) for at, value in enumerate(node)]
        return node

    def _array(self, array: Any, path: Path) -> Any:
        if id(array) in self._allocator.written:
            return _Uncopied.of(array) if self._shared and array.nbytes >= _WORTH_LENDING else array
        if _PADDLE.owns(array) and not array.place.is_cpu_place():
            return array
        try:
            return for_queue(array)
        except ValueError as error:
            raise BatchError(
                f"Cannot batch {format_path(path)!r}: Paddle's loader makes a tensor of every array, and {error}.\n"
                "Convert it in the dataset, or use a loader that leaves it as it is:\n"
                "  anybatch.paddle.DataLoader(dataset, ...)"
            ) from error


class _GuardedDataset:
    """Gives an error in place of its sample, for `_GuardedCollate` to pass on."""

    catches_errors = True

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        try:
            return self._dataset[index]
        except BaseException as error:
            return failure_of(error)


class _GuardedCollate:
    """The loader's `collate_fn`, whose batch or error then gets through the queue as the collator's does."""

    def __init__(self, collate_fn: Callable[[Any], Any], stack: Callable[[Fetched], Any]) -> None:
        self.collate_fn, self._stack = collate_fn, stack

    def __call__(self, samples: Any) -> Any:
        fetch = sys._getframe(1)
        caller = _StockCaller(fetch)
        for sample in samples if isinstance(samples, list) else [samples]:
            if isinstance(sample, Failure):
                return caller.fail(sample.error)
        if isinstance(self.collate_fn, Collator):
            return self.collate_fn(samples)
        try:
            return caller.deliver_foreign(self._collate(Fetched(samples, _indices(fetch))))
        except BaseException as error:
            return caller.fail(error)

    def _collate(self, fetched: Fetched) -> Any:
        if self.collate_fn is default_collate_fn:
            return self._stack(fetched)
        try:
            return self.collate_fn(fetched.samples)
        except Exception as error:
            add_note(error, f"Raised while collating {fetched.describe()}.")
            raise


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
    def of(cls, error: BaseException) -> "_Raises":
        hook = cls(error)
        hook.failure = failure_of(error)
        return hook

    def startswith(self, *args: Any) -> bool:
        # With workers, Paddle counts a batch only after this step, and would wait for it again at the end.
        iterator = sys._getframe(3).f_locals.get("self")
        getattr(iterator, "_on_output_batch", tuple)()
        # The traceback will hold the iterator in a cycle, which the next pass's workers must not collect.
        protect_children()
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


class _WrappedCaller(Caller):
    """The user's code stands between Paddle and the collator, so errors are raised as anywhere else."""

    def __init__(self, fetch: FrameType) -> None:
        super().__init__(_indices(fetch))
        self._iterator = _around(fetch, "self")

    def fail(self, error: BaseException) -> Any:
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
        arrays = DenseTensorArray()
        arrays.append(_dense(TOKEN))
        iterator._structure_infos.append([_Raises.of(iterator._anybatch_error)])
        iterator._blocking_queue.push(arrays)
    iterator._exit_thread_expectedly()


def _dense(array: Array, copy: bool = True) -> Any:
    tensor = DenseTensor()
    tensor.set(array, paddle.CPUPlace(), not copy)
    return tensor


@cache
def _mend_empty_arrays() -> None:
    """In this worker, send an array with no elements by value: shared memory drops its shape, and fails."""
    if shared := getattr(ForkingPickler, "_extra_reducers", {}).get(DenseTensor):
        ForkingPickler.register(
            DenseTensor, lambda t: (_dense, (np.array(t),)) if 0 in t.shape() else shared(t)
        )
