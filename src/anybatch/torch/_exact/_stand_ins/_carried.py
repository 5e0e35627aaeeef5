"""Batches that a call has left in the model, such as a recurrent state, and that a later call reads.

They look like any tensor that all samples share, so they are remembered by their memory, which `detach` keeps.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anybatch._core import Array, BatchError, Tree
from anybatch._exact import BATCH
from anybatch.torch._exact._kernels import crop
from anybatch.torch._exact._nested import flatten
from anybatch.torch._exact._stand_ins._tensors import ALIAS, AliasSet, make_stand_in, may_share
from anybatch.torch._exact._stand_ins._values import from_samples, shape_for
from anybatch.torch._exact._tensor_traits import address_of
from anybatch.torch._exact._tracing import BEFORE_THE_CALL, TorchTrace


class CarriedBatch(NamedTuple):
    shape: torch.Size
    shapes: Array
    """The shape of each sample."""
    axis: int | None
    """The model's own batch axis. None if it has none, or if the batch holds only some of the call's samples."""


CARRIED: dict[int, CarriedBatch] = {}
"""The batches that are still alive, by address."""


def register_carried(batch: Tensor, shapes: Array, axis: int | None) -> None:
    """Remember that this tensor is a batch, for as long as its memory lives."""
    address = address_of(batch)
    if address:
        CARRIED[address] = CarriedBatch(batch.shape, shapes, axis)
        weakref.finalize(batch.untyped_storage(), CARRIED.pop, address, None)


def is_carried(leaf: object) -> bool:
    if not isinstance(leaf, Tensor) or ALIAS in leaf.__dict__:
        return False
    carried = CARRIED.get(address_of(leaf))
    return carried is not None and carried.shape == leaf.shape


def carried_stand_in(tensor: Tensor, trace: TorchTrace) -> Tensor:
    """A stand-in that gives each sample its own row."""
    carried, rows = CARRIED[address_of(tensor)], trace.table.rows
    if carried.axis is None or len(carried.shapes) != len(rows):
        trace.stop(_missing_rows_error(tensor))
    batch = tensor.movedim(carried.axis, 0).unsqueeze(carried.axis + 1)
    shapes = carried.shapes.tolist()
    shape = shape_for(trace, shapes, rows, trace.input_symbols)
    shape[carried.axis] = BATCH
    result = make_stand_in(trace, from_samples(trace, list(map(crop, batch.unbind(), shapes)), rows, shape))
    may_share(result, [AliasSet(BEFORE_THE_CALL, real=True)])
    return result


class RefuseCarriedBatches(TorchFunctionMode):
    """For a plain call on one sample, which would take such a batch for its own."""

    def __torch_function__(
        self,
        func: Callable[..., Tree],
        types: Sequence[type],
        args: tuple[Tree, ...] = (),
        kwargs: dict[str, Tree] | None = None,
    ) -> Tree:
        for leaf in flatten((args, kwargs)):
            if is_carried(leaf):
                raise _missing_rows_error(leaf)
        return func(*args, **(kwargs or {}))


def _missing_rows_error(tensor: Tensor) -> BatchError:
    return BatchError(
        f"The model reads a tensor of shape {tuple(tensor.shape)} that it kept from other samples, and it has no "
        "row for each of these.\nPass that state in as an argument, and return it. If samples should update it one "
        "after another, make it a buffer:\n  self.register_buffer(NAME, INITIAL_VALUE)"
    )
