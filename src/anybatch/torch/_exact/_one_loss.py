"""One loss for the batch from a model's own loss for each sample."""

from collections.abc import MutableMapping
from typing import Any, Literal

import torch
from torch import Tensor

from anybatch._core import BatchError
from anybatch.torch._exact._inputs import Inputs
from anybatch.torch._exact._transformers import ItemCount

Reduction = Literal["sum", "mean"] | None


def with_one_loss(outputs: Any, asked: Reduction, count: ItemCount, inputs: Inputs) -> Any:
    """An output without a loss, as when no labels are given, stays as it is."""
    if asked is None and not count.is_given:
        return outputs
    adds_up = asked == "sum" and not count.is_given

    def reduced(losses: Tensor) -> Tensor:
        weights = count.weights(inputs)
        if weights is None or losses.shape != weights.shape:
            return losses.sum() if adds_up else losses.mean()
        weights = weights.to(losses.device)
        counted = torch.where(weights > 0, losses, 0)
        if adds_up:
            return counted.sum()
        return (counted * weights).sum() / weights.sum()

    if isinstance(outputs, MutableMapping):
        if isinstance(outputs.get("loss"), Tensor):
            outputs["loss"] = reduced(outputs["loss"])
    elif asked is None:
        # Without `return_dict`, Transformers puts the loss first.
        has_loss = type(outputs) is tuple and inputs.keyword("labels") is not None
        if has_loss and isinstance(outputs[0], Tensor) and outputs[0].shape == (inputs.rows,):
            return reduced(outputs[0]), *outputs[1:]
    elif isinstance(outputs, Tensor):
        return reduced(outputs)
    else:
        raise BatchError(
            f'loss={asked!r} needs an output with the key "loss", but the model returns a '
            f"{type(outputs).__name__}.\nLeave the option out, and reduce the losses yourself."
        )
    return outputs
