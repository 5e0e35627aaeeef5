"""One loss for the batch from a model's own loss for each sample."""

from collections.abc import MutableMapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anybatch._core import BatchError
from anybatch.torch._exact._inputs import BatchInputs
from anybatch.torch._exact._kernels import crop

Reduction = Literal["sum", "mean"] | None


_COUNT = "num_items_in_batch"
_IGNORED = -100
_DIVISIONS = frozenset(["div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__", "__idiv__"])


class ItemCount(TorchFunctionMode):
    """The `Trainer` passes `num_items_in_batch`, and wants one loss for the batch: a mean of the samples' losses.

    Each sample is given its even part of the count. A model that divides by it then gives losses whose plain mean
    is the mean over all items, and an auxiliary loss that it adds is averaged too. Where a model instead takes the
    mean cross entropy of its labels, each sample weighs as much as it has labels.
    """

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.is_given = False
        self._rows = rows
        self._counts: list[Tensor] = []
        self._divides = self._averages_labels = False

    def watching(self, kwargs: dict[str, Any]) -> AbstractContextManager[Any]:
        """For a call of the model with these keywords."""
        if kwargs.get(_COUNT) is None:
            return nullcontext()
        self.is_given = True
        kwargs[_COUNT] = torch.as_tensor(kwargs[_COUNT]) / self._rows
        self._counts = [kwargs[_COUNT]]
        return self

    def weights(self, inputs: BatchInputs) -> Tensor | None:
        """Each sample's weight in the mean. One whose labels are all ignored has a loss of NaN, and no weight."""
        found = inputs.keyword("labels")
        if found is None or self._divides or found[0].is_floating_point():
            return None
        labels, shapes = found
        counts = torch.stack(
            [(crop(row, shape) != _IGNORED).sum() for row, shape in zip(labels, shapes.tolist())]
        )
        return counts if self._averages_labels else counts.clamp(max=1)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self._averages_labels |= func is F.cross_entropy and kwargs.get("reduction", "mean") == "mean"
        if any(arg is count for arg in args for count in self._counts):
            if getattr(func, "__name__", "") in _DIVISIONS:
                self._divides = True
            elif isinstance(result, Tensor) and args[0] is self._counts[-1]:
                # The count on another device, or in another type.
                self._counts.append(result)
        return result


def with_one_loss(outputs: Any, asked: Reduction, count: ItemCount, inputs: BatchInputs) -> Any:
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
