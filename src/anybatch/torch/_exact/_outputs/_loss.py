"""One loss for the batch, from a model that computes a loss for each sample.

The option `loss=` asks for that, and so does the `Trainer` of Transformers by passing `num_items_in_batch`.
Transformers is not imported.
"""

from collections.abc import Callable, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anybatch._core import BatchError, Tree
from anybatch.torch._exact._inputs import BatchInputs
from anybatch.torch._exact._kernels import crop

Reduction = Literal["sum", "mean"] | None


_COUNT_KEYWORD = "num_items_in_batch"
_IGNORED_LABEL = -100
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
        """The count that the model got, and its copies on other devices or in other types."""
        self._divides = False
        self._averages_labels = False

    def watching(self, kwargs: dict[str, Tree]) -> AbstractContextManager[object]:
        """A context for a call of the model. It replaces the count in `kwargs` with one sample's share of it."""
        if kwargs.get(_COUNT_KEYWORD) is None:
            return nullcontext()
        self.is_given = True
        kwargs[_COUNT_KEYWORD] = torch.as_tensor(kwargs[_COUNT_KEYWORD]) / self._rows
        self._counts = [kwargs[_COUNT_KEYWORD]]
        return self

    def weights(self, inputs: BatchInputs) -> Tensor | None:
        """Each sample's weight in the mean. One whose labels are all ignored has a loss of NaN, and no weight."""
        found = inputs.keyword("labels")
        if found is None or self._divides:
            return None
        labels, shapes = found
        if labels.is_floating_point():
            return None
        label_counts = []
        for row, shape in zip(labels, shapes.tolist()):
            label_counts.append((crop(row, shape) != _IGNORED_LABEL).sum())
        counts = torch.stack(label_counts)
        return counts if self._averages_labels else counts.clamp(max=1)

    def __torch_function__(
        self,
        func: Callable[..., Tree],
        types: Sequence[type],
        args: tuple[Tree, ...] = (),
        kwargs: dict[str, Tree] | None = None,
    ) -> Tree:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is F.cross_entropy and kwargs.get("reduction", "mean") == "mean":
            self._averages_labels = True
        if any(arg is count for arg in args for count in self._counts):
            if getattr(func, "__name__", "") in _DIVISIONS:
                self._divides = True
            elif isinstance(result, Tensor) and args[0] is self._counts[-1]:
                self._counts.append(result)
        return result


def with_one_loss(outputs: Tree, reduction: Reduction, count: ItemCount, inputs: BatchInputs) -> Tree:
    """`outputs` with one number for its loss. An output without a loss, as without labels, stays as it is."""
    if reduction is None and not count.is_given:
        return outputs
    if isinstance(outputs, MutableMapping):
        if isinstance(outputs.get("loss"), Tensor):
            outputs["loss"] = _reduce(outputs["loss"], reduction, count, inputs)
        return outputs
    if reduction is None:
        # Without `return_dict`, Transformers puts the loss first.
        has_loss = type(outputs) is tuple and inputs.keyword("labels") is not None
        if has_loss and isinstance(outputs[0], Tensor) and outputs[0].shape == (inputs.rows,):
            return _reduce(outputs[0], reduction, count, inputs), *outputs[1:]
        return outputs
    if isinstance(outputs, Tensor):
        return _reduce(outputs, reduction, count, inputs)
    raise BatchError(
        f'loss={reduction!r} needs an output with the key "loss", but the model returns a '
        f"{type(outputs).__name__}.\nLeave the option out, and reduce the losses yourself."
    )


def _reduce(losses: Tensor, reduction: Reduction, count: ItemCount, inputs: BatchInputs) -> Tensor:
    is_sum = reduction == "sum" and not count.is_given
    weights = count.weights(inputs)
    if weights is None or losses.shape != weights.shape:
        return losses.sum() if is_sum else losses.mean()
    weights = weights.to(losses.device)
    counted = torch.where(weights > 0, losses, 0)
    if is_sum:
        return counted.sum()
    return (counted * weights).sum() / weights.sum()
