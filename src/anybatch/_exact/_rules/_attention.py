"""Scaled dot-product attention. No query attends to a key in the padding."""

from dataclasses import replace
from typing import Any

import numpy as np

from anybatch._exact._ir import Expr, OpCall, Value, lowering_rule, per_sample, symbolic
from anybatch._exact._rules._lengths import offset_for_shape, with_length


@lowering_rule
def attention(
    call: OpCall,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    *,
    causal: bool | Expr,
    scale: float | Expr | None,
    dropout: float,
    grouped: bool,
) -> Value:
    """Operands are `[..., heads, positions, features]`. A mask is True where allowed, or is added to the scores.

    `causal` aligns the first query with the first key. With `grouped`, several heads of queries share one of keys.
    """
    tape = call.tape
    tape.require(query.rank == key.rank == value.rank)
    position_axis = query.rank - 2
    feature_axis = query.rank - 1
    features = tape.common([query.shape[-1], key.shape[-1]])
    query = tape.conform(query, with_length(query.shape, -1, features))
    key = tape.conform(key, with_length(key.shape, -1, features))
    if scale is None and isinstance(features, Expr):
        scale = symbolic(np.power, features, -0.5, real=True)
    causal = tape.holds(np.not_equal, causal, 0)
    inner = 2
    if grouped:
        # The numbers of heads differ, and do not broadcast.
        inner = 3
        tape.require(not any(x.ragged([x.rank - 3]) for x in (query, key, value)))

    # Give the operands one formula for each length that they have in common.
    outer = tape.broadcast([x.shape[:-inner] for x in (query, key, value)])
    keys = tape.common([key.shape[-2], value.shape[-2]])
    key = tape.conform(key, with_length(key.shape, -2, keys))
    value = tape.conform(value, with_length(value.shape, -2, keys))
    query, key, value = [tape.broadcastable(x, [*outer, *x.shape[-inner:]]) for x in (query, key, value)]
    queries = [*outer, *query.shape[-inner:-1]]
    offset = offset_for_shape(outer)

    mask_slot = None
    if mask is not None:
        mask = tape.broadcastable(mask, [*queries, keys])
        # A query in the padding may see every key, so that its result is finite.
        mask_slot = mask.slot if mask.shared else tape.filled(mask, offset, mask.category == "bool")
    operands = (
        tape.filled(query, offset, 0, [feature_axis]),
        tape.filled(key, offset, 0, [position_axis, feature_axis]),
        tape.filled(value, offset, 0, [position_axis]),
        mask_slot,
    )
    options: dict[str, Any] = {"causal": causal, "dropout": tape.weight(dropout), "grouped": grouped}
    if isinstance(scale, Expr):
        options.update(scale=None, scales=per_sample(scale))
    else:
        options.update(scale=tape.weight(scale))

    unpadded = masked = tape.emit("attend", *operands, None, **options)
    # A causal query sees no key after itself, and so no padding.
    is_causal_self_attention = causal and mask is None and queries[-1] == keys
    if isinstance(keys, Expr) and not is_causal_self_attention:
        scores = replace(query, shape=(*queries, keys))
        real_keys = tape.emit("mask_of", tape.region(scores, offset, [scores.rank - 1]))
        masked = tape.emit("attend", *operands, real_keys, **options)
    tape.multiplies(*queries, keys, features + value.shape[-1])
    shape = [*queries, value.shape[-1]]

    can_pack = all(x.ragged() == (position_axis,) for x in (query, key, value))
    if isinstance(scale, Expr) or not can_pack:
        return tape.value(tape.either(masked, unpadded=unpadded), shape, offset, bounded=True)
    regions = [tape.region(x, offset, [position_axis]) for x in (query, key)]
    has_shared_mask = mask is not None and mask.shared
    packed = tape.emit("attend_packed", *operands, has_shared_mask, *regions, **options)
    result = tape.value(tape.either(masked, unpadded=unpadded, packed=packed), shape, offset, bounded=True)
    return tape.packs_with(result, query, key, value)
