"""Measuring how much memory a step takes."""

import json
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from anybatch._core import children

_counting: ContextVar[bool] = ContextVar("counting", default=True)


@contextmanager
def uncounted() -> Iterator[None]:
    """Leave our own copies out of the live bytes."""
    token = _counting.set(False)
    try:
        yield
    finally:
        _counting.reset(token)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)
    elif inside := children(value):
        yield from tensors_in(list(inside.values()))


def in_units(size: float) -> str:
    unit, name = next(
        (unit, name) for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (0, "KiB")) if size >= unit
    )
    return f"{size / (unit or 2**10):.1f} {name}"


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
        log.export_chrome_trace(str(path := Path(folder, "trace.json")))
        events = [e for e in json.loads(path.read_bytes())["traceEvents"] if e["name"] == "[memory]"]
    own = [e for e in events if (e["args"]["Device Type"] == 0) == (device_type == "cpu")]
    return max(accumulate((e["args"]["Bytes"] for e in sorted(own, key=lambda e: e["ts"])), initial=0))


def _watching(see: Callable[[Any], None]) -> Any:
    """A context that shows `see` the operands and result of each operator, backward ones too, or None.

    Its base is private in PyTorch 2.14: test_the_private_mode_is_found_and_the_public_profiler_agrees.
    """
    try:
        base = import_module("torch.utils._python_dispatch").TorchDispatchMode
    except (ImportError, AttributeError):
        return None

    class Watching(base):  # type: ignore[misc, valid-type]
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            if _counting.get():
                see((args, result))
            return result

    return Watching()


class LiveBytes:
    """The bytes of live tensors, for a device whose allocator keeps no count.

    A storage counts from when it is first seen, as `held` or in an operator, until it is freed. Scratch
    space inside one kernel is not seen. Passing `limit` raises, as a full device would. Where operators
    cannot be watched, the profiler measures instead, and `limit` is checked only after the step.
    """

    def __init__(self, device: torch.device, limit: float, unseen: int = 0) -> None:
        self.device, self.device_type, self.limit = device, device.type, limit
        self._bytes = self._most = unseen
        self._storages: dict[int, tuple[weakref.ref[Any], int]] = {}

    def now(self, held: Iterable[torch.Tensor]) -> int:
        self._count(held)
        return self._bytes

    def peak(self, work: Callable[[], object], held: Iterable[torch.Tensor]) -> int:
        self._most = self.now(held)
        if (watching := _watching(lambda values: self._reach(self.now(tensors_in(values))))) is None:
            self._reach(self._most + allocator_growth(work, self.device_type))
        else:
            with watching:
                work()
        return self._most

    def _reach(self, size: int) -> None:
        self._most = max(self._most, size)
        if size > self.limit:
            raise torch.OutOfMemoryError(f"Out of memory: live tensors take {in_units(size)}.")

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
        reference, before = self._storages.get(key) or (weakref.ref(storage, lambda _: self._forget(key)), 0)
        self._storages[key] = reference, storage.nbytes()
        self._bytes += storage.nbytes() - before

    def _forget(self, key: int) -> None:
        self._bytes -= self._storages.pop(key)[1]
