"""One grouped product for the rows of all samples."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anybatch.torch._exact._kernels._padding import SampleSize, column
from anybatch.torch._exact._kernels._registry import kernel


@kernel
def grouped_product(
    function: Callable[..., Tensor], x: Tensor, size: SampleSize, weight: Tensor, ends: Tensor, **options: Any
) -> Tensor:
    """Sort the rows of all samples by expert, multiply them in one call, and put them back in their order."""
    samples, length = x.shape[:2]
    experts = weight.shape[0]
    position = torch.arange(length, dtype=ends.dtype, device=x.device).repeat(samples, 1)
    expert = torch.searchsorted(ends.contiguous(), position, right=True)
    # The padding joins the rows after the last end, which belong to no expert.
    expert = torch.where(position < column(size, position), expert, experts)
    expert, order = expert.flatten().sort(stable=True)
    batch_ends = torch.searchsorted(expert, torch.arange(experts, device=x.device), right=True)
    # The product leaves such rows uninitialised, in its result and in its gradient.
    used = (expert < experts)[:, None]
    rows = torch.where(used, x.flatten(0, 1).index_select(0, order), 0)
    product = torch.where(used, function(rows, weight, offs=batch_ends.to(ends.dtype), **options), 0)
    restored = torch.empty_like(product).index_copy(0, order, product)
    return restored.view(samples, length, product.shape[1])
