"""The last resort: the model itself, on each sample's real tensors."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from anybatch._core import BatchError
from anybatch.torch._exact._batch_axis import is_ambiguous, probe
from anybatch.torch._exact._carried import CARRIED, RefusingCarried
from anybatch.torch._exact._inputs import Inputs
from anybatch.torch._exact._nested import flatten, open_objects
from anybatch.torch._exact._outputs import ASK_FOR_A_LIST, Part, split
from anybatch.torch._exact._transformers import ItemCount
from anybatch.torch._out_of_memory import is_out_of_memory


class RejectedSample(BatchError, RuntimeError):
    """The model raises for one sample. PyTorch's own errors about sizes are of the second class."""


def run_alone(model: nn.Module, inputs: Inputs, row: int, count: ItemCount) -> Any:
    args, kwargs = inputs.alone(row)
    try:
        with RefusingCarried() if CARRIED else nullcontext(), count.watching(kwargs):
            return model(*args, **kwargs)
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, BatchError):
            raise
        named = rejection(error, inputs, row)
        raise named from named.__cause__


def rejection(error: Exception, inputs: Inputs, row: int) -> Exception:
    """The model's own error, with the sample's position at the start of its message."""
    message = f"{inputs.describe(row)}, fails in the model, as it would alone:\n  {error}"
    if type(error) in (RuntimeError, ValueError):
        rejected = RejectedSample(message)
        rejected.__cause__ = error
        return rejected
    error.args = (message, *error.args[1:])
    return error


def find_axes(parts: list[Part], model: nn.Module, inputs: Inputs, *, may_run: bool) -> None:
    """Learn the batch axes of the outputs in which the reader could not follow them."""
    unknown = [part for part in parts if part.axes is None]
    outputs = [open_objects(output) for output in split(unknown)]
    if not is_ambiguous(outputs):
        return
    arguments = inputs.alone(min(part.rows[0] for part in unknown))
    tensors = [leaf for leaf in flatten(arguments) if isinstance(leaf, Tensor)]
    axes = [0 if tensor.shape[:1] == (1,) else None for tensor in tensors]
    found = probe(model, arguments, axes, outputs[0], inputs.device, model) if may_run else None
    if found is None and any(part.untouched for part in unknown):
        raise BatchError(
            "The model runs one sample at a time and fails on two, so nothing tells whether an axis of "
            f"length 1 in its output is the batch's.\n{ASK_FOR_A_LIST}"
        )
    for part in unknown:
        part.axes = found or part.tracked
