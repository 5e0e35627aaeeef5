"""The last resort: the model itself, on each sample's real tensors."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from anybatch._core import BatchError
from anybatch.torch._exact._batch_axis import may_have_batch_axis, probe_batch_axes
from anybatch.torch._exact._inputs import BatchInputs
from anybatch.torch._exact._nested import flatten, open_objects
from anybatch.torch._exact._outputs import ASK_FOR_A_LIST, GroupOutput, ItemCount, split_outputs
from anybatch.torch._exact._stand_ins import CARRIED, RefuseCarriedBatches
from anybatch.torch._out_of_memory import is_out_of_memory


class RejectedSample(BatchError, RuntimeError):
    """The model raises for one sample. PyTorch's own errors about sizes are of the second class."""


def run_alone(model: nn.Module, inputs: BatchInputs, row: int, count: ItemCount) -> Any:
    args, kwargs = inputs.arguments_of_sample(row)
    try:
        with RefuseCarriedBatches() if CARRIED else nullcontext(), count.watching(kwargs):
            return model(*args, **kwargs)
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, BatchError):
            raise
        named = with_sample_named(error, inputs, row)
        raise named from named.__cause__


def with_sample_named(error: Exception, inputs: BatchInputs, row: int) -> Exception:
    """The model's own error, with the sample's position at the start of its message."""
    message = f"{inputs.describe(row)}, fails in the model, as it would alone:\n  {error}"
    if type(error) in (RuntimeError, ValueError):
        rejected = RejectedSample(message)
        rejected.__cause__ = error
        return rejected
    error.args = (message, *error.args[1:])
    return error


def find_axes(parts: list[GroupOutput], model: nn.Module, inputs: BatchInputs, *, may_run: bool) -> None:
    """Learn the batch axes of the outputs in which the reader could not follow them."""
    unknown = [part for part in parts if part.axes is None]
    outputs = [open_objects(output) for output in split_outputs(unknown)]
    if not may_have_batch_axis(outputs):
        return
    arguments = inputs.arguments_of_sample(min(part.rows[0] for part in unknown))
    tensors = [leaf for leaf in flatten(arguments) if isinstance(leaf, Tensor)]
    axes = [0 if tensor.shape[:1] == (1,) else None for tensor in tensors]
    found = probe_batch_axes(model, arguments, axes, outputs[0], inputs.device, model) if may_run else None
    if found is None and any(part.plain_output for part in unknown):
        raise BatchError(
            "The model runs one sample at a time and fails on two, so nothing tells whether an axis of "
            f"length 1 in its output is the batch's.\n{ASK_FOR_A_LIST}"
        )
    for part in unknown:
        part.axes = found or part.tracked
