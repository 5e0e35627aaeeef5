"""Views that reorder or stretch axes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anybatch.torch._exact._kernels._registry import KERNELS, kernel

KERNELS.update(permute=torch.permute, diagonal=torch.diagonal)


@kernel
def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.expand(shape)


@kernel
def unfold(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    return x.unfold(axis, size, step)


@kernel
def as_complex(x: Tensor) -> Tensor:
    # The view needs even strides and an even offset, which only a copy is sure to have.
    return torch.view_as_complex(x.clone(memory_format=torch.contiguous_format))
