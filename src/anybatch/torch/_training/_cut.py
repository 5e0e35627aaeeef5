"""Slicing a batch that ran out of memory. `BatchSlicer` reads the batch, and this adds PyTorch's own tensor types."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from anybatch._collate import BatchSlicer, CannotSlice, Layout
from anybatch._core import BatchError, Tree


class TorchBatchSlicer(BatchSlicer):
    """Slices nested tensors and `tv_tensors` too, and says in its errors how to call `accumulate`."""

    def __init__(self, batch: Tree, layouts: Mapping[Any, Layout] | None) -> None:
        try:
            super().__init__(batch, layouts)
        except CannotSlice as error:
            raise BatchError(
                f"{error} Say how it was built, or split it yourself:\n"
                "  accumulate(..., layouts=collate.layouts)\n"
                "  accumulate(..., split=lambda batch: [first_half, second_half])"
            ) from error

    def slice_samples(self, values: torch.Tensor | Sequence[Tree], start: int, stop: int) -> Tree:
        if isinstance(values, torch.Tensor) and values.is_nested:
            return _slice_jagged(values, start, stop)
        part = values[start:stop]
        if type(values).__module__.startswith("torchvision."):  # Indexing a `tv_tensor` gives a plain tensor.
            from torchvision.tv_tensors import wrap

            return wrap(part, like=values)
        return part


def _slice_jagged(tensor: Any, start: int, stop: int) -> torch.Tensor:
    """PyTorch does not export the class of jagged tensors, which alone has `offsets`."""
    ragged_axis = next(axis for axis, length in enumerate(tensor.shape) if not isinstance(length, int))
    offsets = tensor.offsets()[start : stop + 1]
    values = tensor.values().narrow(ragged_axis - 1, int(offsets[0]), int(offsets[-1] - offsets[0]))
    return torch.nested.nested_tensor_from_jagged(values, offsets - offsets[0], jagged_dim=ragged_axis)
