"""Measuring how much memory a step takes.

On a GPU, PyTorch's allocator counts the bytes, and `CudaMeter` asks it. The CPU's allocator keeps no count, so
`LiveTensorMeter` watches every operator and adds up the storages that are still alive:

    >>> meter = LiveTensorMeter(torch.device("cpu"), limit=2**20)
    >>> meter.peak(lambda: torch.ones(1000) + 1, held=[])  # The operand and the result, of 4,000 bytes each.
    8000
"""

import json
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.profiler import ProfilerActivity, profile

from anybatch._core import Tree, TreeWalker

_counting: ContextVar[bool] = ContextVar("counting", default=True)

_PROFILER_CPU = 0  # The "Device Type" of the CPU in the profiler's trace.


class _UnlimitedWalker(TreeWalker):
    limits_depth = False


_WALKER = _UnlimitedWalker()


@contextmanager
def uncounted() -> Iterator[None]:
    """Leave our own copies out of the live bytes."""
    token = _counting.set(False)
    try:
        yield
    finally:
        _counting.reset(token)


def tensor_leaves(tree: Tree) -> list[torch.Tensor]:
    return [leaf for leaf in _WALKER.leaves(tree) if isinstance(leaf, torch.Tensor)]


def format_bytes(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.1f} GiB"
    if size >= 2**20:
        return f"{size / 2**20:.1f} MiB"
    return f"{size / 2**10:.1f} KiB"


def autotunes(device: torch.device) -> bool:
    """Whether cuDNN times its algorithms on each new shape, in a workspace as large as it can get."""
    return device.type == "cuda" and torch.backends.cudnn.enabled and torch.backends.cudnn.benchmark


class CudaMeter:
    """The bytes that PyTorch's allocator has handed out on one GPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def available(self) -> int:
        """What this process holds and could still take, within its share of the device."""
        free, total = torch.cuda.mem_get_info(self.device)
        share = torch.cuda.get_per_process_memory_fraction(self.device) * total
        return int(min(free + torch.cuda.memory_reserved(self.device), share))

    def now(self, held: Iterable[torch.Tensor]) -> int:
        return torch.cuda.memory_allocated(self.device)

    def peak(self, work: Callable[[], object], held: Iterable[torch.Tensor]) -> int:
        torch.cuda.reset_peak_memory_stats(self.device)
        work()
        torch.cuda.synchronize(self.device)
        return torch.cuda.max_memory_allocated(self.device)


def allocator_growth(work: Callable[[], object], device_type: str) -> int:
    """The most bytes that `work` adds at any moment, from the profiler's log of allocations."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as log:
        work()
    with TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        log.export_chrome_trace(str(path))
        events = json.loads(path.read_bytes())["traceEvents"]
    allocations = [event for event in events if event["name"] == "[memory]"]
    allocations.sort(key=lambda event: event["ts"])
    growth = most = 0
    for event in allocations:
        is_on_cpu = event["args"]["Device Type"] == _PROFILER_CPU
        if is_on_cpu == (device_type == "cpu"):
            growth += event["args"]["Bytes"]  # Negative where memory is freed.
            most = max(most, growth)
    return most


def _watch_operators(on_operator: Callable[[Tree], None]) -> AbstractContextManager[object] | None:
    """A context that calls `on_operator` with the operands and result of each operator, backward ones too.

    Its base class is private in PyTorch 2.14, and the result is None if that is gone:
    test_the_private_mode_is_found_and_the_public_profiler_agrees.
    """
    try:
        base = import_module("torch.utils._python_dispatch").TorchDispatchMode
    except (ImportError, AttributeError):
        return None

    class OperatorWatcher(base):  # type: ignore[misc, valid-type]
        def __torch_dispatch__(
            self,
            func: Callable[..., object],
            types: Sequence[type],
            args: Sequence[object] = (),
            kwargs: Mapping[str, object] | None = None,
        ) -> object:
            result = func(*args, **(kwargs or {}))
            if _counting.get():
                on_operator((*args, result))
            return result

    return OperatorWatcher()


class LiveTensorMeter:
    """The bytes of live tensors, for a device whose allocator keeps no count.

    A storage counts from when it is first seen, as `held` or in an operator, until it is freed. Scratch
    space inside one kernel is not seen. Passing `limit` raises, as a full device would. Where operators
    cannot be watched, the profiler measures instead, and `limit` is checked only after the step.
    `unseen` is the bytes that are held where no tensor shows them.
    """

    def __init__(self, device: torch.device, limit: float, unseen: int = 0) -> None:
        self.device = device
        self.device_type = device.type
        self.limit = limit
        self._bytes = self._most = unseen
        self._storages: dict[
            int, tuple[weakref.ref[torch.UntypedStorage], int]
        ] = {}  # By id, with its bytes.

    def now(self, held: Iterable[torch.Tensor]) -> int:
        self._count(held)
        return self._bytes

    def peak(self, work: Callable[[], object], held: Iterable[torch.Tensor]) -> int:
        self._most = self.now(held)
        watcher = _watch_operators(lambda values: self._note_size(self.now(tensor_leaves(values))))
        if watcher is None:
            self._note_size(self._most + allocator_growth(work, self.device_type))
        else:
            with watcher:
                work()
        return self._most

    def _note_size(self, size: int) -> None:
        self._most = max(self._most, size)
        if size > self.limit:
            raise torch.OutOfMemoryError(f"Out of memory: live tensors take {format_bytes(size)}.")

    def _count(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor.device.type != self.device_type:
                continue
            if tensor.layout is torch.sparse_coo:
                # The private pair spares the copy that coalescing makes.
                if hasattr(tensor, "_values"):
                    self._count((tensor._values(), tensor._indices()))
                else:
                    whole = tensor.coalesce()
                    self._count((whole.values(), whole.indices()))
            elif tensor.layout is torch.jagged:
                self._count((tensor.values(),))
            elif tensor.layout is torch.strided:
                self._count_storage(tensor.untyped_storage())

    def _count_storage(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key in self._storages:
            reference, counted = self._storages[key]  # It may have been resized since.
        else:
            reference = weakref.ref(storage, lambda _: self._forget(key))
            counted = 0
        self._storages[key] = reference, storage.nbytes()
        self._bytes += storage.nbytes() - counted

    def _forget(self, key: int) -> None:
        self._bytes -= self._storages.pop(key)[1]
