"""Scaled dot-product attention. No query attends to a key in the padding."""

from dataclasses import replace
from typing import Any

import numpy as np

from anybatch._exact._ir import Call, Expr, Value, apply, per_sample, register_rule


@register_rule
def attention(
    call: Call,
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
    rank = query.rank
    features = tape.common([query.shape[-1], key.shape[-1]])
    query, key = (tape.conform(x, [*x.shape[:-1], features]) for x in (query, key))
    if scale is None and isinstance(features, Expr):
        scale = apply(np.power, features, -0.5, real=True)
    causal = tape.holds(np.not_equal, causal, 0)
    own = 2
    if grouped:
        # The numbers of heads differ, and do not broadcast.
        own = 3
        tape.require(not any(x.ragged([rank - 3]) for x in (query, key, value)))
    outer = tape.broadcast([x.shape[:-own] for x in (query, key, value)])
    keys = tape.common([key.shape[-2], value.shape[-2]])
    key, value = (tape.conform(x, [*x.shape[:-2], keys, x.shape[-1]]) for x in (key, value))
    query, key, value = (tape.towards(x, [*outer, *x.shape[-own:]]) for x in (query, key, value))
    queries = [*outer, *query.shape[-own:-1]]
    offset = int(outer[:1] != (1,))
    mask_slot = None
    if mask is not None:
        mask = tape.towards(mask, [*queries, keys])
        # A query in the padding may see every key, so that its result is finite.
        mask_slot = mask.slot if mask.shared else tape.filled(mask, offset, mask.category == "bool")
    # A causal query sees no key after itself, and so no padding.
    sees_padding = isinstance(keys, Expr) and not (causal and mask is None and queries[-1] == keys)
    operands = (
        tape.filled(query, offset, 0, [rank - 1]),
        tape.filled(key, offset, 0, [rank - 2, rank - 1]),
        tape.filled(value, offset, 0, [rank - 2]),
        mask_slot,
    )
    options: dict[str, Any] = {"causal": causal, "dropout": tape.weight(dropout), "grouped": grouped}
    if isinstance(scale, Expr):
        options.update(scale=None, scales=per_sample(scale))
    else:
        options.update(scale=tape.weight(scale))
    plain = tape.emit("attend", *operands, None, **options)
    masked = plain
    if sees_padding:
        scores = replace(query, shape=(*queries, keys))
        real_keys = tape.emit("mask_of", tape.region(scores, offset, [rank - 1]))
        masked = tape.emit("attend", *operands, real_keys, **options)
    tape.multiplies(*queries, keys, features + value.shape[-1])
    shape = [*queries, value.shape[-1]]
    if isinstance(scale, Expr) or not all(x.ragged() == (rank - 2,) for x in (query, key, value)):
        return tape.value(tape.either(masked, unpadded=plain), shape, offset, bounded=True)
    regions = [tape.region(x, offset, [rank - 2]) for x in (query, key)]
    packed = tape.emit("attend_packed", *operands, mask is not None and mask.shared, *regions, **options)
    result = tape.value(tape.either(masked, unpadded=plain, packed=packed), shape, offset, bounded=True)
    return tape.following(result, query, key, value)
