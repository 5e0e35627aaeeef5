"""Paddle's own loader: who is calling the collator, and how a batch or an error gets through its queue.

    Paddle's thread or worker                       the training loop's thread
    fetch: read the samples, call collate_fn
    replace each array by a placeholder string
    push the arrays into a C++ queue          ->    walk the batch, and put a tensor in each placeholder's place

An error on the left kills that thread, and the loop waits for ever. A batch with no array ends the epoch. Paddle
has no hook for either. But on the right it calls `startswith` on each string, to see if it is a placeholder. So
the collator returns a subclass of `str` whose `startswith` raises the error, or removes a dummy array.

If a function of the user's calls the collator, errors are raised in that function as usual. Left uncaught, they
reach the loop without workers. With workers, Paddle prints them and raises SystemError.

All of this depends on the internals of `paddle.io.dataloader`; tests/paddle/test_stock_loader.py and
test_padded.py cover each part. Where its frames are not found, the collator is a plain call and nothing is guarded.
"""

from __future__ import annotations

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
from anybatch._collate import ArraySpec, Collator, UnpicklableValues
from anybatch._core import Array, BatchError, Path, Tree, check_depth, children, format_path, is_dataclass
from anybatch._loader._caller import Caller, CollateFn, Fetched, Indices, as_indices
from anybatch._transport import (
    DUMMY_ARRAY,
    PLAIN_TYPES,
    BatchBuffer,
    CapturedError,
    QueueAllocator,
    add_note,
    as_queue_array,
    capture_error,
    freeze_gc_in_forks,
    in_paddle_worker,
    map_nested,
)

_PADDLE = get_backend("paddle")
_PLACEHOLDER = "_paddle_field_"
_SMALLEST_UNCOPIED_BYTES = 1 << 17


def find_paddle_caller(collator: object) -> Caller | None:
    """None if Paddle's loader is not fetching in this thread."""
    fetch = _fetch_frame()
    if fetch is None:
        return None
    if in_paddle_worker():
        _send_empty_arrays_by_value()
    collate_fn = fetch.f_locals["self"].collate_fn
    if isinstance(collate_fn, _GuardedCollate):
        collate_fn = collate_fn.collate_fn
    has_read_samples = "data" in fetch.f_locals
    if collate_fn is not collator or not has_read_samples or _is_indirect_call(fetch):
        return _IndirectCaller(fetch)
    return _DirectCaller(fetch)


def guard_stock_loader(dataset: object, stack: Callable[[Fetched], Tree]) -> Callable[[BaseException], Tree]:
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
    if read_by_fetcher:
        return capture_error
    return _IndirectCaller(fetch).fail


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
    variables = fetch.f_locals
    if "data" in variables and variables["self"].auto_collate_batch and not _is_stream(variables["self"]):
        return as_indices(variables["batch_indices"])
    return None


def _loop_variable(fetch: FrameType, name: str) -> Any:
    """A variable of the loop that fetches: the thread's, or the worker's."""
    if fetch.f_back is None:
        return None
    return fetch.f_back.f_locals.get(name)


def _is_indirect_call(fetch: FrameType) -> bool:
    """Whether the collator was called by something between it and the fetcher, such as the dataset."""
    frame: Any = sys._getframe(1)
    while frame is not fetch and frame.f_globals["__name__"].startswith("anybatch."):
        frame = frame.f_back
    return frame is not fetch


class _StockAllocator(QueueAllocator):
    def __init__(self) -> None:
        super().__init__()
        self.kept: set[int] = set()
        """The ids of the lists of kept fields."""

    def keep(self, values: list[Tree]) -> list[Tree]:
        self.kept.add(id(values))
        return super().keep(values)

    def allocate(self, specs: list[ArraySpec]) -> list[Array]:
        # Paddle copies the batch and drops it. Segments are used again, which spares the page faults of fresh memory.
        return BatchBuffer().allocate(specs, later=[])


class _DirectCaller(Caller):
    """`paddle.io.DataLoader` is calling, and takes what the collator returns."""

    def __init__(self, fetch: FrameType) -> None:
        allocator = _StockAllocator()
        self._allocator = allocator
        super().__init__(_indices(fetch), lambda: allocator, in_order=True)
        self._uses_shared_memory = bool(_loop_variable(fetch, "use_shared_memory"))
        self._array_count = 0

    def deliver(self, batch: Tree) -> Tree:
        return self._with_an_array(self._prepare(batch, (), kept=False))

    def deliver_unchecked(self, batch: Tree) -> Tree:
        """As `deliver`, for a batch that no collator of ours has made or checked."""
        if in_paddle_worker():
            _send_empty_arrays_by_value()
            map_nested(self._check_pickles, batch)
        return self._with_an_array(self._prepare(batch, (), kept=True))

    def _check_pickles(self, path: Path, value: object) -> object:
        try:
            self._allocator.keep([value])
        except UnpicklableValues as error:
            raise BatchError(
                f"Cannot batch {format_path(path)!r}: it cannot be pickled, so it cannot leave the worker: "
                f"{error.reasons[0]}.\nStore plain data in it, or load with num_workers=0."
            ) from error
        return value

    def _with_an_array(self, batch: Tree) -> Tree:
        """A batch with no array gets a dummy in place of its first field, which is restored on arrival."""
        if self._array_count:
            return batch
        if not (isinstance(batch, (dict, list)) and batch):
            raise BatchError(
                f"This batch is {batch!r}, which Paddle's loader takes for the end of the epoch. Use:\n"
                "  anybatch.paddle.DataLoader(dataset, ...)"
            )
        key = next(iter(batch)) if isinstance(batch, dict) else 0
        batch[key] = [_RestoringString.of(key, batch[key]), DUMMY_ARRAY]
        return batch

    def fail(self, error: BaseException) -> Tree:
        return [_RaisingString.of(error), DUMMY_ARRAY]

    def _prepare(self, node: Tree, path: Path, *, kept: bool) -> Tree:
        """Dicts and lists, as Paddle would make them, around values that it carries unharmed.

        This is no `TreeWalker`, because whether a dataclass is entered depends on the list that it is in.
        """
        if isinstance(node, str):
            return _EscapedString(node) if node.startswith(_PLACEHOLDER) else node
        if type(node) in PLAIN_TYPES:
            return node
        if isinstance(node, (np.ndarray, paddle.Tensor)):
            self._array_count += 1
            return self._array(node, path)
        check_depth(path)
        kept = kept or id(node) in self._allocator.kept
        # Paddle does not look inside a dataclass, so its arrays would stay NumPy.
        if isinstance(node, Mapping) or (is_dataclass(node) and not kept):
            items = children(node) or {}
            return {key: self._prepare(value, (*path, key), kept=kept) for key, value in items.items()}
        if isinstance(node, (list, tuple)):
            return [self._prepare(value, (*path, position), kept=kept) for position, value in enumerate(node)]
        return node

    def _array(self, array: Any, path: Path) -> Array | paddle.Tensor:
        if id(array) in self._allocator.written:
            if self._uses_shared_memory and array.nbytes >= _SMALLEST_UNCOPIED_BYTES:
                return _UncopiedTensor.of(array)
            return array
        if _PADDLE.owns(array) and not array.place.is_cpu_place():
            return array
        try:
            return as_queue_array(array)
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

    def __getitem__(self, index: object) -> Tree:
        try:
            return self._dataset[index]
        except BaseException as error:
            return capture_error(error)


class _GuardedCollate:
    """The loader's `collate_fn`, whose batch or error then gets through the queue as the collator's does."""

    def __init__(self, collate_fn: CollateFn, stack: Callable[[Fetched], Tree]) -> None:
        self.collate_fn = collate_fn
        self._stack = stack

    def __call__(self, samples: Tree) -> Tree:
        fetch = sys._getframe(1)
        caller = _DirectCaller(fetch)
        listed = samples if isinstance(samples, list) else [samples]
        for sample in listed:
            if isinstance(sample, CapturedError):
                return caller.fail(sample.error)
        if isinstance(self.collate_fn, Collator):
            return self.collate_fn(samples)
        try:
            return caller.deliver_unchecked(self._collate(Fetched(samples, _indices(fetch))))
        except BaseException as error:
            return caller.fail(error)

    def _collate(self, fetched: Fetched) -> Tree:
        if self.collate_fn is default_collate_fn:
            return self._stack(fetched)
        try:
            return self.collate_fn(fetched.samples)
        except Exception as error:
            add_note(error, f"Raised while collating {fetched.describe()}.")
            raise


class _UncopiedTensor(paddle.Tensor):  # type: ignore[misc]
    """A worker copies an array twice on its way to shared memory, but asks a tensor for what to put there."""

    array: Array

    @classmethod
    def of(cls, array: Array) -> _UncopiedTensor:
        tensor = cls()
        tensor.array = array
        return tensor

    def get_tensor(self) -> object:
        return _dense_tensor(self.array, copy=False)


class _EscapedString(str):
    """A user's string that only looks like a placeholder."""

    def startswith(self, prefix: Any, *bounds: Any) -> bool:
        return prefix != _PLACEHOLDER and super().startswith(prefix, *bounds)


class _RaisingString(str):
    """Raises an error in the training loop's thread."""

    captured: CapturedError

    @classmethod
    def of(cls, error: BaseException) -> _RaisingString:
        hook = cls(error)
        hook.captured = capture_error(error)
        return hook

    def startswith(self, *args: object) -> bool:
        # With workers, Paddle counts a batch only after this step, and would wait for it again at the end.
        iterator = sys._getframe(3).f_locals.get("self")
        if iterator is not None and hasattr(iterator, "_on_output_batch"):
            iterator._on_output_batch()
        # The traceback will hold the iterator in a cycle, which the next pass's workers must not collect.
        freeze_gc_in_forks()
        self.captured.reraise()


class _RestoringString(str):
    """Replaces the list that holds it and the dummy array with the field that belongs there."""

    item: tuple[Hashable, Tree]

    @classmethod
    def of(cls, key: Hashable, value: Tree) -> _RestoringString:
        hook = cls()
        hook.item = key, value
        return hook

    def startswith(self, *args: object) -> bool:
        key, value = self.item
        batch = sys._getframe(2).f_locals["structure"]
        batch[key] = value
        return False


class _IndirectCaller(Caller):
    """The user's code stands between Paddle and the collator, so errors are raised as anywhere else."""

    def __init__(self, fetch: FrameType) -> None:
        super().__init__(_indices(fetch))
        self._iterator = _loop_variable(fetch, "self")

    def fail(self, error: BaseException) -> Tree:
        # A worker reports its own errors. Without workers, one that nobody catches ends this thread.
        if hasattr(self._iterator, "_thread_done_event"):
            watched = hasattr(self._iterator, "_anybatch_error")
            self._iterator._anybatch_error = error
            if not watched:
                arguments = threading.current_thread(), self._iterator
                threading.Thread(target=_raise_in_loop_if_thread_dies, args=arguments, daemon=True).start()
        raise error


def _raise_in_loop_if_thread_dies(thread: threading.Thread, iterator: Any) -> None:
    """If the user's code does not catch the error, push a batch that raises it, in place of the dead thread."""
    thread.join()
    if iterator._thread_done_event.is_set():
        return
    with suppress(Exception):  # The loop may leave at any moment, and close the queue.
        arrays = DenseTensorArray()
        arrays.append(_dense_tensor(DUMMY_ARRAY))
        iterator._structure_infos.append([_RaisingString.of(iterator._anybatch_error)])
        iterator._blocking_queue.push(arrays)
    iterator._exit_thread_expectedly()


def _dense_tensor(array: Array, copy: bool = True) -> object:
    tensor = DenseTensor()
    tensor.set(array, paddle.CPUPlace(), not copy)
    return tensor


@cache
def _send_empty_arrays_by_value() -> None:
    """In this worker, send an array with no elements by value: shared memory drops its shape, and fails."""
    reduce_to_shared_memory = getattr(ForkingPickler, "_extra_reducers", {}).get(DenseTensor)
    if reduce_to_shared_memory is None:
        return

    def reduce(tensor: Any) -> Any:
        if 0 in tensor.shape():
            return _dense_tensor, (np.array(tensor),)
        return reduce_to_shared_memory(tensor)

    ForkingPickler.register(DenseTensor, reduce)
