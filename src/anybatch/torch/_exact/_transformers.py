"""The two conventions of Transformers that `exact` knows. Neither imports it."""

from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Reduction = Literal["sum", "mean"] | None

_COUNT = "num_items_in_batch"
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
    """The `Trainer` passes `num_items_in_batch`, and wants one loss for the batch.

    A model that divides by that count gives each sample its share of the loss, and the shares add up. One that
    ignores it gives each sample a mean of its own, and the batch's loss is the mean of those.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reduction: Reduction = None
        self._counts: list[Tensor] = []

    def watching(self, kwargs: dict[str, Any]) -> AbstractContextManager[Any]:
        """For a call of the model with these keywords."""
        if kwargs.get(_COUNT) is None:
            return nullcontext()
        self.reduction = self.reduction or "mean"
        if not isinstance(kwargs[_COUNT], Tensor):
            kwargs[_COUNT] = torch.tensor(kwargs[_COUNT])
        self._counts = [kwargs[_COUNT]]
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(arg is count for arg in args for count in self._counts):
            if getattr(func, "__name__", "") in _DIVISIONS:
                self.reduction = "sum"
            elif isinstance(result, Tensor) and args[0] is self._counts[-1]:
                # The count on another device, or in another type.
                self._counts.append(result)
        return result
