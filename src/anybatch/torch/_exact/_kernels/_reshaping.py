"""Moving the real elements of flattened axes from one padded layout to another."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from anybatch.torch._exact._kernels._padding import column, positions, take
from anybatch.torch._exact._kernels._registry import KERNELS, kernel

KERNELS.update(reshape=torch.reshape)

PaddedAxes = Sequence[tuple[Tensor | int, int]]
"""Axes as (sizes, padded length)."""


@kernel
def merge_axes(x: Tensor, groups: Sequence[Sequence[int]]) -> Tensor:
    return x.reshape([x.shape[0]] + [math.prod(group) for group in groups])


@kernel
def reflatten(x: Tensor, axis: int, before: PaddedAxes, after: PaddedAxes) -> Tensor:
    """Change what one axis is a flattening of."""
    place = positions(x, axis, math.prod([length for _, length in after]))
    rank = _rebase(place, [length for _, length in after], [column(size, x) for size, _ in after])
    index = _rebase(rank, [column(size, x) for size, _ in before], [length for _, length in before])
    return take(x, axis, index)


def _rebase(index: Tensor, old: Sequence[Tensor | int], new: Sequence[Tensor | int]) -> Tensor:
    """Read flat indices as digits for one shape, and flatten those for another."""
    total: Tensor | int = 0
    stride: Tensor | int = 1
    for source, target in zip(old[:0:-1], new[:0:-1]):
        total = total + index % source * stride
        stride = stride * target
        index = index // source
    return total + index * stride
