"""PyTorch's loader as a host: dataset indices, pinned memory, and one shared buffer a batch from workers."""

import sys
import warnings
from collections.abc import Hashable, Sequence
from math import prod
from typing import Any

import torch
from torch.utils.data import get_worker_info

from anybatch._backends import Backend
from anybatch._dtypes import Array
from anybatch._errors import BatchWarning
from anybatch._hosts._base import Fetched, Host, Spec, Unsendable
from anybatch._hosts._outbound import OutboundList, outbound, survey
from anybatch._hosts._shipment import Shipment

_MANY_SHAPES = 64
_shapes: set[tuple[int, ...]] = set()


def find_host(collator: object, fetched: Fetched | None) -> Host | None:
    indices = fetcher_call(collator)[1] if fetched is None else fetched.indices
    if get_worker_info() is not None:
        return WorkerHost(indices)
    if fetched is not None and fetched.pin and torch.cuda.is_available():
        return PinningHost(indices)
    if indices is None:
        return None
    return WatchingHost(indices) if torch.backends.cudnn.benchmark else Host(indices)


def fetcher_call(collate_fn: object) -> tuple[bool, Sequence[Hashable] | None]:
    """Whether PyTorch itself is calling `collate_fn`, and if so, the dataset indices of the samples.

    PyTorch has no public way to ask, and wrapping the dataset would change what `loader.dataset` and
    `get_worker_info().dataset` are. So this reads a local of its private fetcher (torch 2.13 and 2.14;
    test_errors_name_dataset_indices). If that is not found, errors name batch positions instead.
    """
    frame: Any = sys._getframe(1)
    for _ in range(5):
        if frame is None:
            break
        if frame.f_code.co_name == "fetch":
            names = frame.f_locals
            fetcher, indices = names.get("self"), names.get("possibly_batched_index")
            direct = getattr(fetcher, "collate_fn", None) is collate_fn
            indexed = direct and not hasattr(fetcher, "dataset_iter") and getattr(indices, "ndim", 1) == 1
            if indexed and hasattr(indices, "__len__"):
                return True, indices.tolist() if hasattr(indices, "tolist") else list(indices)
            return direct, None
        frame = frame.f_back
    return False, None


def _watch(specs: list[Spec]) -> None:
    """Count the shapes of each batch's largest field while cuDNN tunes itself for every new one."""
    if not torch.backends.cudnn.benchmark or len(_shapes) > _MANY_SHAPES:
        return
    if dense := [tuple(shape) for shape, _ in specs if len(shape) > 2]:
        _shapes.add(max(dense, key=prod))
    if len(_shapes) > _MANY_SHAPES and getattr(get_worker_info(), "id", 0) == 0:
        message = (
            f"Batches have had over {_MANY_SHAPES} shapes while torch.backends.cudnn.benchmark is on. On a GPU, "
            "cuDNN then times every convolution again for each new shape. Turn it off, or use few shapes:\n"
            '  anybatch.torch.DataLoader(dataset, batch_size=16, max_shapes=8, real="real")'
        )
        warnings.warn(message, BatchWarning, stacklevel=2)


class WatchingHost(Host):
    """The caller's own process, while cuDNN's autotuning is on."""

    def allocate(self, specs: list[Spec]) -> list[Array]:
        _watch(specs)
        return super().allocate(specs)


class WorkerHost(Host):
    """Writes the batch straight into the buffer that the caller will read."""

    carries_gradients = False

    def __init__(self, indices: Sequence[Hashable] | None) -> None:
        super().__init__(indices)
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

    def allocate(self, specs: list[Spec]) -> list[Array]:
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


class PinningHost(Host):
    """Writes the batch into pinned memory, so that the loader's pinning step has nothing to copy."""

    def allocate(self, specs: list[Spec]) -> list[Array]:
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
