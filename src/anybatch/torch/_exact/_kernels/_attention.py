"""Attention over a padded batch, by PyTorch's fused function and a mask of each sample's real keys."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch.torch._exact._kernels._padding import column, positions, widened
from anybatch.torch._exact._kernels._registry import kernel


@kernel
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    real_keys: Tensor | None,
    *,
    causal: bool,
    scale: float | None,
    dropout: float,
    grouped: bool,
    scales: Tensor | None = None,
) -> Tensor:
    """`real_keys` broadcasts against the scores. `scales` has a number for each sample, in place of `scale`."""
    if scales is not None:
        precise = widened(query)
        query = (precise * column(scales, query).to(precise.dtype)).to(query.dtype)
        scale = 1.0
    if real_keys is not None:
        allowed = real_keys
        if causal:
            place = positions(query, query.ndim - 1, key.shape[-2])
            allowed = allowed & (place <= positions(query, query.ndim - 2, query.shape[-2]))
            causal = False
        if mask is None:
            mask = allowed
        elif mask.dtype == torch.bool:
            mask = mask & allowed
        else:
            mask = torch.where(allowed, mask, -torch.inf)
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout_p=dropout, is_causal=causal, scale=scale, enable_gqa=grouped
    )
