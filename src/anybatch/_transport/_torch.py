"""Where a batch is written under PyTorch's loader: a shared buffer in a worker, else pinned or private memory."""

import warnings
from math import prod
from typing import Any

import torch
from torch.utils.data import get_worker_info

from anybatch._backends import Backend
from anybatch._collate import Allocator, ArraySpec, UnpicklableValues
from anybatch._core import Array, BatchWarning, Tree
from anybatch._transport._batch_buffer import BatchBuffer
from anybatch._transport._torch_pickling import OutboundList, mark_outbound, measure_arrays, tie_memory

_MANY_SHAPES = 64
_shapes: set[tuple[int, ...]] = set()


def torch_allocator(*, pin: bool = False) -> Allocator:
    """The allocator for one batch in this process."""
    if get_worker_info() is not None:
        return _WorkerAllocator()
    if pin and torch.cuda.is_available():
        return _PinningAllocator()
    if torch.backends.cudnn.benchmark:
        return _ShapeCountingAllocator()
    return _IN_PROCESS


def _count_shapes(specs: list[ArraySpec]) -> None:
    """Count the shapes of each batch's largest field while cuDNN tunes itself for every new one."""
    if not torch.backends.cudnn.benchmark or len(_shapes) > _MANY_SHAPES:
        return
    convolvable = [tuple(shape) for shape, _ in specs if len(shape) > 2]
    if convolvable:
        _shapes.add(max(convolvable, key=prod))
    is_first_worker = getattr(get_worker_info(), "id", 0) == 0
    if len(_shapes) > _MANY_SHAPES and is_first_worker:
        message = (
            f"Batches have had over {_MANY_SHAPES} shapes while torch.backends.cudnn.benchmark is on. On a GPU, "
            "cuDNN then times every convolution again for each new shape. Turn it off, or give our loader few shapes:\n"
            '  max_shapes=8, real="real"'
        )
        warnings.warn(message, BatchWarning, stacklevel=2)


class _InProcessAllocator(Allocator):
    """Private memory, for a loader without workers."""

    adopts = True

    def adopt(self, array: Any, backend: Backend) -> object:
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

    def export(self, buffer: Array, dtype: str, backend: Backend) -> object:
        array = backend.from_numpy(buffer, dtype)
        if backend.module is torch:
            tie_memory(array, buffer)
        return array


_IN_PROCESS = _InProcessAllocator()


class _ShapeCountingAllocator(_InProcessAllocator):
    """The same, while cuDNN's autotuning is on."""

    adopts = False

    def allocate(self, specs: list[ArraySpec]) -> list[Array]:
        _count_shapes(specs)
        return super().allocate(specs)


class _WorkerAllocator(Allocator):
    """Writes the batch straight into the buffer that the main process will read."""

    carries_gradients = False

    def __init__(self) -> None:
        self._batch_buffer = BatchBuffer()
        self._kept_bytes: list[int] = []

    def keep(self, values: list[Tree]) -> list[Tree]:
        try:
            self._kept_bytes += measure_arrays(values)
        except Exception as error:
            # Left to the queue's own thread, this error would only be printed, and the loop would hang.
            raise UnpicklableValues(_pickling_errors(values) or {0: str(error)}) from error
        return OutboundList(values, self._batch_buffer)

    def allocate(self, specs: list[ArraySpec]) -> list[Array]:
        _count_shapes(specs)
        return self._batch_buffer.allocate(specs, self._kept_bytes)

    def export(self, buffer: Array, dtype: str, backend: Backend) -> object:
        return mark_outbound(super().export(buffer, dtype, backend), self._batch_buffer)


def _pickling_errors(values: list[Tree]) -> dict[int, str]:
    """Why each value that cannot be pickled cannot, by position."""
    reasons = {}
    for position, value in enumerate(values):
        try:
            measure_arrays([value])
        except Exception as error:
            reasons[position] = str(error) or type(error).__name__
    return reasons


class _PinningAllocator(Allocator):
    """Writes the batch into pinned memory, so that the loader's pinning step has nothing to copy."""

    def allocate(self, specs: list[ArraySpec]) -> list[Array]:
        _count_shapes(specs)
        self._tensors: dict[int, torch.Tensor] = {}
        buffers = []
        for shape, dtype in specs:
            tensor = torch.empty(shape, dtype=getattr(torch, dtype.name), pin_memory=True)
            buffer = tensor.numpy()
            self._tensors[id(buffer)] = tensor
            buffers.append(buffer)
        return buffers

    def export(self, buffer: Array, dtype: str, backend: Backend) -> object:
        if backend.module is not torch:
            return super().export(buffer, dtype, backend)
        # PyTorch's pinned allocator guards copies in flight only for its own tensors, not for ones made from NumPy.
        return self._tensors[id(buffer)].view(getattr(torch, dtype))
