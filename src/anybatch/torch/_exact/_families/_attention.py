"""Scaled dot-product attention, which `nn.MultiheadAttention` and the Transformer layers come down to."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch.torch._exact._padding import column, positions
from anybatch.torch._exact._rules import Call, rule
from anybatch.torch._exact._symbols import Expr
from anybatch.torch._exact._tape import Value, each


@rule(F.scaled_dot_product_attention)
def attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    tape = call.tape
    tape.require(query.rank == key.rank == value.rank)
    tape.require(not query.ragged([query.rank - 1]) and not key.ragged([key.rank - 1]))
    # With grouped queries the numbers of heads differ, and do not broadcast.
    own = 3 if enable_gqa else 2
    tape.require(not enable_gqa or not any(x.ragged([x.rank - 3]) for x in (query, key, value)))
    outer = tape.broadcast([x.shape[:-own] for x in (query, key, value)])
    keys = tape.common([key.shape[-2], value.shape[-2]])
    key, value = (tape.conform(x, [*x.shape[:-2], keys, x.shape[-1]]) for x in (key, value))
    query, key, value = (tape.towards(x, [*outer, *x.shape[-own:]]) for x in (query, key, value))
    shape, lead = [*outer, *query.shape[-own:-1]], int(outer[:1] != (1,))
    mask = None
    if attn_mask is not None:
        attn_mask = tape.towards(attn_mask, [*shape, keys])
        mask = (
            attn_mask.slot
            if attn_mask.shared
            else tape.filled(attn_mask, lead, attn_mask.dtype == torch.bool)
        )
    # A causal query sees no key after itself, and so no padding.
    unmasked = not isinstance(keys, Expr) or (is_causal and mask is None and shape[-1] == keys)
    slots = [tape.tensor(query, lead), *(tape.filled(x, lead, 0, [x.rank - 2]) for x in (key, value))]
    options = {"dropout_p": tape.weight(dropout_p), "scale": tape.weight(scale), "enable_gqa": enable_gqa}
    tape.repeatable &= not dropout_p
    slot = tape.emit(_attend, *slots, mask, None if unmasked else each(keys), is_causal, **options)
    return tape.value(slot, [*shape, value.shape[-1]], lead)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, keys: Any, causal: bool, **options: Any
) -> Tensor:
    if keys is not None:
        place = positions(query, query.ndim - 1, key.shape[-2])
        allowed = place < column(keys, query)
        if causal:
            allowed, causal = allowed & (place <= positions(query, query.ndim - 2, query.shape[-2])), False
        if mask is None:
            mask = allowed
        else:
            mask = mask & allowed if mask.dtype == torch.bool else torch.where(allowed, mask, -torch.inf)
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, **options)
