"""Where a batch is written under PyTorch's loader: a shared buffer in a worker, else pinned or private memory."""

import warnings
from math import prod
from typing import Any

import torch
from torch.utils.data import get_worker_info

from anybatch._backends import Backend
from anybatch._collate import Allocator, ArraySpec, Unsendable
from anybatch._core import Array, BatchWarning
from anybatch._transport._shipment import Shipment
from anybatch._transport._torch_pickling import OutboundList, outbound, survey, tie_memory

_MANY_SHAPES = 64
_shapes: set[tuple[int, ...]] = set()


def torch_allocator(*, pin: bool = False) -> Allocator:
    """The allocator for one batch in this process."""
    if get_worker_info() is not None:
        return WorkerAllocator()
    if pin and torch.cuda.is_available():
        return PinningAllocator()
    if torch.backends.cudnn.benchmark:
        return WatchingAllocator()
    return _IN_PROCESS


def _watch(specs: list[ArraySpec]) -> None:
    """Count the shapes of each batch's largest field while cuDNN tunes itself for every new one."""
    if not torch.backends.cudnn.benchmark or len(_shapes) > _MANY_SHAPES:
        return
    if dense := [tuple(shape) for shape, _ in specs if len(shape) > 2]:
        _shapes.add(max(dense, key=prod))
    if len(_shapes) > _MANY_SHAPES and getattr(get_worker_info(), "id", 0) == 0:
        message = (
            f"Batches have had over {_MANY_SHAPES} shapes while torch.backends.cudnn.benchmark is on. On a GPU, "
            "cuDNN then times every convolution again for each new shape. Turn it off, or give our loader few shapes:\n"
            '  max_shapes=8, real="real"'
        )
        warnings.warn(message, BatchWarning, stacklevel=2)


class InProcessAllocator(Allocator):
    """The caller's own process."""

    adopts = True

    def adopt(self, array: Any, backend: Backend) -> Any:
        if backend.module is not torch:
            return array
        try:
            buffer = array.numpy()
        except (TypeError, RuntimeError):
            return array  # Its device, dtype or gradient allows no NumPy view.
        # A second storage over the same bytes. A queue then moves that one, and the first keeps the bytes.
        tensor = torch.from_numpy(buffer)
        tie_memory(tensor, buffer)
        return tensor

    def export(self, buffer: Array, dtype: str, backend: Backend) -> Any:
        array = backend.from_numpy(buffer, dtype)
        if backend.module is torch:
            tie_memory(array, buffer)
        return array


_IN_PROCESS = InProcessAllocator()


class WatchingAllocator(InProcessAllocator):
    """The caller's own process, while cuDNN's autotuning is on."""

    adopts = False

    def allocate(self, specs: list[ArraySpec]) -> list[Array]:
        _watch(specs)
        return super().allocate(specs)


class WorkerAllocator(Allocator):
    """Writes the batch straight into the buffer that the caller will read."""

    carries_gradients = False

    def __init__(self) -> None:
        self._shipment = Shipment()
        self._kept_bytes: list[int] = []

    def keep(self, values: list[Any]) -> list[Any]:
        try:
            self._kept_bytes += survey(values)
        except Exception as error:
            # Left to the queue's own thread, this error would only be printed, and the caller would hang.
            reasons = {at: reason for at, value in enumerate(values) if (reason := _why_unsendable(value))}
            raise Unsendable(reasons or {0: str(error)}) from error
        return OutboundList(values, self._shipment)

    def allocate(self, specs: list[ArraySpec]) -> list[Array]:
        _watch(specs)
        return self._shipment.allocate(specs, self._kept_bytes)

    def export(self, buffer: Array, dtype: str, backend: Backend) -> Any:
        return outbound(super().export(buffer, dtype, backend), self._shipment)


def _why_unsendable(value: Any) -> str:
    try:
        survey([value])
    except Exception as error:
        return str(error) or type(error).__name__
    return ""


class PinningAllocator(Allocator):
    """Writes the batch into pinned memory, so that the loader's pinning step has nothing to copy."""

    def allocate(self, specs: list[ArraySpec]) -> list[Array]:
        _watch(specs)
        pinned = [
            torch.empty(shape, dtype=getattr(torch, dtype.name), pin_memory=True) for shape, dtype in specs
        ]
        buffers = [tensor.numpy() for tensor in pinned]
        self._tensors = {id(buffer): tensor for buffer, tensor in zip(buffers, pinned)}
        return buffers

    def export(self, buffer: Array, dtype: str, backend: Backend) -> Any:
        if backend.module is not torch:
            return super().export(buffer, dtype, backend)
        # The allocator guards copies in flight only for its own tensors, not for ones made from NumPy.
        return self._tensors[id(buffer)].view(getattr(torch, dtype))
