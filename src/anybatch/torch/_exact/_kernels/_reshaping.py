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
    """One axis is a flattening of the padded axes `before`. Make it one of the padded axes `after`."""
    old_sizes = [column(size, x) for size, _ in before]
    old_lengths = [length for _, length in before]
    new_sizes = [column(size, x) for size, _ in after]
    new_lengths = [length for _, length in after]
    position = positions(x, axis, math.prod(new_lengths))
    unpadded_index = _rebase(position, new_lengths, new_sizes)
    return take(x, axis, _rebase(unpadded_index, old_sizes, old_lengths))


def _rebase(index: Tensor, old: Sequence[Tensor | int], new: Sequence[Tensor | int]) -> Tensor:
    """Read flat indices as digits for one shape, and flatten those for another."""
    total: Tensor | int = 0
    stride: Tensor | int = 1
    for source, target in zip(old[:0:-1], new[:0:-1]):
        total = total + index % source * stride
        stride = stride * target
        index = index // source
    return total + index * stride
