"""The last resort: the model itself is called on each sample's real tensors, as a loop would call it."""

from contextlib import nullcontext

from torch import nn

from anybatch._core import BatchError, Tree
from anybatch.torch._exact._batch_axis import leading_unit_axis, may_have_batch_axis, probe_batch_axes
from anybatch.torch._exact._inputs import BatchInputs
from anybatch.torch._exact._nested import open_objects, tensor_leaves
from anybatch.torch._exact._outputs import ASK_FOR_A_LIST, GroupOutput, ItemCount, split_outputs
from anybatch.torch._exact._stand_ins import CARRIED, RefuseCarriedBatches
from anybatch.torch._out_of_memory import is_out_of_memory


class RejectedSample(BatchError, RuntimeError):
    """The model raises for one sample. It is a `RuntimeError` too, as PyTorch's own errors about sizes are."""


def run_alone(model: nn.Module, inputs: BatchInputs, row: int, count: ItemCount) -> Tree:
    """The model's output for one sample. An error names the sample."""
    args, kwargs = inputs.arguments_of_sample(row)
    carried_check = RefuseCarriedBatches() if CARRIED else nullcontext()
    try:
        with carried_check, count.watching(kwargs):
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


def find_batch_axes(
    parts: list[GroupOutput], model: nn.Module, inputs: BatchInputs, *, may_run: bool
) -> None:
    """Fill in the batch axes of the outputs in which the rules could not track them."""
    unknown = [part for part in parts if part.axes is None]
    outputs = [open_objects(output) for output in split_outputs(unknown)]
    if not may_have_batch_axis(outputs):
        return
    found = None
    if may_run:
        first_row = min(part.rows[0] for part in unknown)
        arguments = inputs.arguments_of_sample(first_row)
        input_axes = [leading_unit_axis(tensor) for tensor in tensor_leaves(arguments)]
        found = probe_batch_axes(model, arguments, input_axes, outputs[0], inputs.device, model)
    if found is None and any(part.plain_output for part in unknown):
        raise BatchError(
            "The model runs one sample at a time and fails on two, so nothing tells whether an axis of "
            f"length 1 in its output is the batch's.\n{ASK_FOR_A_LIST}"
        )
    for part in unknown:
        part.axes = found or part.tracked
