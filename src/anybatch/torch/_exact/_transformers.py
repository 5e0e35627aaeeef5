"""The two conventions of Transformers that `exact` knows. Neither imports it."""

from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anybatch.torch._exact._inputs import Inputs
from anybatch.torch._exact._kernels import crop

_COUNT = "num_items_in_batch"
_IGNORED = -100
_DIVISIONS = frozenset(["div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__", "__idiv__"])


def memo_of(frame: FrameType) -> Any:
    """The `lru_cache`, if this is the wrapper through which DETR and its kin memoise tables of positions by shape.

    The hash of a size is that of its number, which would split the batch there. A cache may always miss, so in this
    wrapper a size is hashed as an object, and the cache is emptied afterwards. Should the wrapper change, those
    models run in groups of equal size.
    """
    if frame.f_globals.get("__name__") != "transformers.pytorch_utils":
        return None
    return frame.f_locals.get("func_with_cache")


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

    def weights(self, inputs: Inputs) -> Tensor | None:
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
