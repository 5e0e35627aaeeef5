"""Reductions over physical axes whose padding is filled already, or is given as a `RealRegion`."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anybatch.torch._exact._kernels._padding import RealRegion, SampleSize, column, widened
from anybatch.torch._exact._kernels._registry import kernel

_TAKE_A_TYPE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "nansum": torch.nansum,
    "mean": torch.mean,
}
_KEEP_THEIR_TYPE: dict[str, Callable[..., Tensor]] = {
    "any": torch.any,
    "all": torch.all,
    "max": torch.amax,
    "min": torch.amin,
    "logsumexp": torch.logsumexp,
}


@kernel
def integer_limit(dtype: torch.dtype, largest: bool) -> int:
    limits = torch.iinfo(dtype)
    return limits.max if largest else limits.min


@kernel
def reduce_axes(x: Tensor, how: str, axes: list[int], keepdim: bool, dtype: torch.dtype) -> Tensor:
    if how in _TAKE_A_TYPE:
        return _TAKE_A_TYPE[how](x, axes, keepdim, dtype=dtype)
    if how == "count_nonzero":
        return torch.count_nonzero(x, axes)
    if how == "prod":
        for axis in reversed(axes):
            x = torch.prod(x, axis, keepdim, dtype=dtype)
        return x
    return _KEEP_THEIR_TYPE[how](x, axes, keepdim)


@kernel
def exclude_padding_from_ties(result: Tensor, fill: float, count: Tensor, lengths: Sequence[int]) -> Tensor:
    """Equal extremes share the gradient. Where they are the infinite `fill`, the padding has taken a share.

    A factor leaves an infinite result as it is, and gives that share back to the `count` real elements.
    """
    if not result.requires_grad:
        return result
    total = 1
    for length in lengths:
        total = total * length
    precise = torch.promote_types(result.dtype, torch.float32)
    ratio = total / column(count, result).to(precise)
    return result * torch.where(result == fill, ratio, 1).to(result.dtype)


@kernel
def ragged_mean(x: Tensor, axes: list[int], keepdim: bool, count: Tensor | int, dtype: torch.dtype) -> Tensor:
    total = x.sum(axes, keepdim, dtype=torch.promote_types(dtype, torch.float32))
    average: Tensor = total / column(count, total)
    return average.to(dtype)


@kernel
def extremes(x: Tensor, axis: int, largest: bool, keepdim: bool) -> list[Tensor]:
    values, indices = x.max(axis, keepdim) if largest else x.min(axis, keepdim)
    return [values, indices]


@kernel
def index_of_extreme(x: Tensor, axes: list[int], largest: bool, keepdim: bool) -> Tensor:
    """The axes are neighbours, and count as one."""
    flat = x.flatten(axes[0], axes[-1])
    index = flat.argmax(axes[0]) if largest else flat.argmin(axes[0])
    if keepdim:
        for axis in axes:
            index = index.unsqueeze(axis)
    return index


@kernel
def own_indices(index: Tensor, sizes: Sequence[Tensor | int], lengths: Sequence[int]) -> Tensor:
    """Turn flat indices into axes padded to `lengths` into flat indices into each sample's own `sizes`."""
    own = torch.zeros_like(index)
    stride: SampleSize = 1
    for size, length in zip(sizes[:0:-1], lengths[:0:-1]):
        own = own + index % length * stride
        index = index // length
        stride = stride * column(size, index)
    first: Tensor = index * stride
    return own + first


def centred(
    x: Tensor, where: RealRegion | None, axes: list[int], count: Tensor | int
) -> tuple[Tensor, Tensor]:
    """`x` less its mean, with zeros in the padding; and the mean. Both are at least float32."""
    x = widened(x)
    if where is not None:
        x = torch.where(where.real, x, 0)
    average = x.sum(axes, keepdim=True) / column(count, x)
    deviations = x - average
    if where is not None:
        deviations = torch.where(where.real, deviations, 0)
    return deviations, average


@kernel
def spread_and_mean(
    x: Tensor,
    where: RealRegion | None,
    axes: list[int],
    count: Tensor | int,
    correction: float,
    keepdim: bool,
    root: bool,
) -> list[Tensor]:
    deviations, average = centred(x, where, axes, count)
    if isinstance(count, Tensor):
        freedom = (column(count, x).to(average.dtype) - correction).clamp(min=0)
    else:
        freedom = average.new_full((), max(count - correction, 0))
    if root:
        # Unlike the root of a sum, the norm has a gradient where it is zero.
        spread = torch.linalg.vector_norm(deviations, dim=axes, keepdim=True) / freedom.sqrt()
    else:
        spread = deviations.square().sum(axes, keepdim=True) / freedom
    if keepdim:
        return [spread, average]
    return [spread.squeeze(axes), average.squeeze(axes)]


@kernel
def norm_of_axes(x: Tensor, order: float, axes: list[int], keepdim: bool, dtype: torch.dtype) -> Tensor:
    """`dtype` is that of the result, which is real also for a complex `x`."""
    working = torch.promote_types(x.dtype, dtype)
    norm: Tensor = torch.linalg.vector_norm(x, order, axes, keepdim, dtype=working)
    return norm


@kernel
def fill_logits(x: Tensor, everywhere: RealRegion, along: RealRegion) -> Tensor:
    return torch.where(everywhere.real, x, torch.where(along.real, 0, -math.inf).to(x.dtype))


@kernel
def softmax_of_axis(x: Tensor, axis: int, log: bool, dtype: torch.dtype) -> Tensor:
    if log:
        return torch.log_softmax(x, axis, dtype=dtype)
    return torch.softmax(x, axis, dtype=dtype)


@kernel
def call_along(function: Callable[..., Tensor], x: Tensor, axis: int, options: dict[str, object]) -> Tensor:
    return function(x, dim=axis, **options)
