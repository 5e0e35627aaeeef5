"""Scaled dot-product attention, which `nn.MultiheadAttention` and the Transformer layers come down to."""

import torch.nn.functional as F

from anybatch._exact import Expr, OpCall, Value, rules
from anybatch.torch._exact._operations._table import rule


@rule(F.scaled_dot_product_attention)
def attention(
    call: OpCall,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool | Expr = False,
    *,
    scale: float | Expr | None = None,
    enable_gqa: bool = False,
) -> Value:
    call.tape.require(isinstance(is_causal, bool | Expr) and isinstance(enable_gqa, bool))
    return rules.attention(
        call,
        query,
        key,
        value,
        attn_mask,
        causal=is_causal,
        scale=scale,
        dropout=dropout_p,
        grouped=enable_gqa,
    )
