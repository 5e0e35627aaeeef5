"""Products and distances of tensors that have zeros in the padding of the axes that are summed over."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch.torch._exact._kernels._padding import column, pad_to
from anybatch.torch._exact._kernels._registry import KERNELS, kernel

KERNELS.update(affine=F.linear, matrix_product=torch.matmul)

_BY_PRODUCTS = "use_mm_for_euclid_dist"
_BY_DIFFERENCES = "donot_use_mm_for_euclid_dist"


@kernel
def add_bias(x: Tensor, bias: Tensor) -> Tensor:
    # Under autocast, a linear layer lowers the precision of its bias too.
    return x + bias.to(x.dtype)


@kernel
def contract(equation: str, factors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """An einsum in the type that the model's own function works in, which autocast may or may not have lowered."""
    factors = [factor.to(dtype) for factor in factors]
    device = factors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return torch.einsum(equation, *factors)
    with torch.autocast(device, enabled=False):
        return torch.einsum(equation, *factors)


@kernel
def row_distances(
    a: Tensor, b: Tensor, order: float, rows: Sequence[Tensor | int], products_above: float
) -> Tensor:
    """Each sample gets the method that its own numbers of `rows` select, whatever the padded ones are."""
    result: Tensor
    if order != 2 or products_above == math.inf or max(a.shape[-2], b.shape[-2]) <= products_above:
        result = torch.cdist(a, b, order, _BY_DIFFERENCES)
        return result
    result = torch.cdist(a, b, order, _BY_PRODUCTS)
    limit = int(products_above)
    if limit == 0 or any(not isinstance(count, Tensor) and count > limit for count in rows):
        return result
    small = torch.cdist(a[..., :limit, :], b[..., :limit, :], order, _BY_DIFFERENCES)
    is_large = (column(rows[0], result) > limit) | (column(rows[1], result) > limit)
    return torch.where(is_large, result, pad_to(small, result.shape))
