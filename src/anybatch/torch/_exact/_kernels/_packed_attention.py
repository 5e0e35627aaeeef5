"""Attention over packed samples: by a kernel for variable lengths where the device has one, and else in groups.

    lengths 2, 7 and 3     packed: a a b b b b b b b c c c     in groups: [a a 0] [c c c]   [b b b b b b b]

Groups are padded to their own longest sample. Where each sample is a group of its own, as long ones are on a CPU,
the groups are slices of the packed rows and nothing is copied.
"""

import inspect
import math
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anybatch._core import Array
from anybatch._exact import CandidateGroups, as_one_group, tight_groups
from anybatch.torch._exact._kernels._attention import attend
from anybatch.torch._exact._kernels._moving import pick_rows, place_rows, split
from anybatch.torch._exact._kernels._padding import RealRegion, on_device
from anybatch.torch._exact._kernels._registry import kernel
from anybatch.torch._exact._rates import rates_of

_CALLS_FOR_A_GROUP = 6
_SLOWER_THAN_A_PRODUCT = 2
_PASSES_TO_REGROUP = 16
_WIDEST_HEAD = 128
"""Wider ones have a backward pass on only some GPUs."""
_VARLEN = "torch.nn.attention.varlen"


@kernel
def attend_packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    mask_is_shared: bool,
    queries: RealRegion,
    keys: RealRegion,
    **options: Any,
) -> Tensor:
    """Operands are `[positions, ..., 1, features]`. The mask is padded, and the options are those of `attend`."""
    query, key, value = query.squeeze(-2), key.squeeze(-2), value.squeeze(-2)
    if mask is None and _has_flash_attention(query.device):
        result = with_variable_lengths(query, key, value, queries, keys, **options)
        if result is not None:
            return result.unsqueeze(-2)

    width = math.prod(query.shape[1:-1]) * (query.shape[-1] + value.shape[-1])
    name = "groups", keys.keys, width
    if name not in queries.cache:
        queries.cache[name] = _groups(np.array(queries.lengths() + keys.lengths()), width, query)
    groups: _AttentionGroups = queries.cache[name]
    masks: list[Tensor | None] = [mask] * len(groups.rows)
    if mask is not None and not mask_is_shared:
        masks[:] = split(mask, [groups.portion(index, mask) for index in range(len(groups.rows))])
    # A causal query sees no key after itself, and so no padding.
    sees_no_padding = options["causal"] and mask is None and queries.keys == keys.keys
    operands = (
        groups.queries.to_groups(query),
        groups.keys.to_groups(key),
        groups.keys.to_groups(value),
        masks,
    )
    results = []
    for own_query, own_key, own_value, own_mask, real in zip(*operands, groups.real_keys):
        results.append(
            attend(own_query, own_key, own_value, own_mask, None if sees_no_padding else real, **options)
        )
    return groups.queries.to_packed(results).unsqueeze(-2)


class _GroupLayout(NamedTuple):
    """Where packed rows lie when the groups are laid end to end."""

    shapes: list[tuple[int, int]]
    """For each group, its samples and its padded length."""
    indices: Tensor | None
    """None if every row stays where it is."""

    def to_groups(self, x: Tensor) -> list[Tensor]:
        sizes = [count * length for count, length in self.shapes]
        if self.indices is not None:
            x = place_rows(x, self.indices, sum(sizes))
        return [part.unflatten(0, shape).movedim(1, -2) for part, shape in zip(x.split(sizes), self.shapes)]

    def to_packed(self, parts: list[Tensor]) -> Tensor:
        rows = [part.movedim(-2, 1).flatten(0, 1) for part in parts]
        x = rows[0] if len(rows) == 1 else torch.cat(rows)
        return x if self.indices is None else pick_rows(x, self.indices)


class _AttentionGroups(NamedTuple):
    rows: list[list[int]]
    queries: _GroupLayout
    keys: _GroupLayout
    real_keys: list[Tensor | None]
    """None for a group whose keys have no padding."""

    def portion(self, index: int, mask: Tensor) -> tuple[list[int], dict[int, int]]:
        lengths = {}
        for axis, layout in ((mask.ndim - 2, self.queries), (mask.ndim - 1, self.keys)):
            lengths[axis] = min(mask.shape[axis], layout.shapes[index][1])
        return self.rows[index], lengths


def _groups(lengths: Array, width: int, like: Tensor) -> _AttentionGroups:
    """`lengths` has a row for the queries and one for the keys. A pair of them takes `width` multiplications."""
    chosen = _cheapest_groups(lengths, width, like)
    masks: list[Tensor | None] = []
    for rows in chosen:
        key_counts = lengths[1, rows].reshape(-1, *[1] * like.ndim)
        real = np.arange(key_counts.max()) < key_counts
        masks.append(None if real.all() else on_device(real, like.device))
    query_layout, key_layout = (_layout(side, chosen, like.device) for side in lengths)
    return _AttentionGroups([rows.tolist() for rows in chosen], query_layout, key_layout, masks)


def _cheapest_groups(lengths: Array, width: int, like: Tensor) -> list[Array]:
    """Groups of similar length, or each sample alone if that is faster, since it needs no copies."""
    rates = rates_of(like.device)
    half_single_or_double = min(like.itemsize // 4, 2)
    seconds_per_pair = _SLOWER_THAN_A_PRODUCT * width * rates.multiply[half_single_or_double]
    seconds_per_group = _CALLS_FOR_A_GROUP * rates.call

    def price(groups: CandidateGroups) -> tuple[Array, Array]:
        seconds = seconds_per_group + seconds_per_pair * groups.counts * groups.longest.prod(axis=0)
        return seconds, seconds

    groups = tight_groups(lengths, lengths, price)
    grouped_seconds = 0.0
    for rows in groups:
        seconds, _ = price(as_one_group(lengths[:, rows], lengths[:, rows]))
        grouped_seconds += seconds[0]
    grouped_seconds += (
        _PASSES_TO_REGROUP * lengths.mean(axis=0).sum() * width * like.itemsize * rates.byte / 2
    )
    separate_seconds = (seconds_per_group + seconds_per_pair * lengths.prod(axis=0)).sum()
    if separate_seconds < grouped_seconds:
        return list(np.arange(lengths.shape[1])[:, None])
    return groups


def _layout(lengths: Array, groups: list[Array], device: torch.device) -> _GroupLayout:
    shapes = []
    starts = np.empty_like(lengths)
    total = 0
    for rows in groups:
        longest = int(lengths[rows].max())
        shapes.append((len(rows), longest))
        starts[rows] = total + longest * np.arange(len(rows))
        total += len(rows) * longest
    shifts = starts - (lengths.cumsum() - lengths)
    if total == lengths.sum() and not shifts.any():
        return _GroupLayout(shapes, None)
    return _GroupLayout(shapes, on_device(np.arange(lengths.sum()) + shifts.repeat(lengths), device))


def with_variable_lengths(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: RealRegion,
    keys: RealRegion,
    *,
    causal: bool,
    scale: float | None,
    dropout: float,
    grouped: bool,
) -> Tensor | None:
    """PyTorch's `varlen_attn` on `[positions, heads, features]`, or None where it does not cover the call."""
    function, parameters = _varlen_attn()
    device_type = query.device.type
    features = query.shape[-1]
    dtype = query.dtype
    if (
        torch.amp.is_autocast_available(device_type)
        and torch.is_autocast_enabled(device_type)
        and dtype != torch.float64
    ):
        dtype = torch.get_autocast_dtype(device_type)
    fits = query.ndim == 3 and features % 8 == 0 and 0 < features == value.shape[-1] <= _WIDEST_HEAD
    if function is None or not fits or dropout or dtype not in (torch.float16, torch.bfloat16):
        return None
    heads = query.shape[1]
    if key.shape[1] != value.shape[1] or (key.shape[1] != heads and not grouped):
        return None
    # It aligns the last query with the last key, where the model's function aligns the first ones.
    if causal and queries.keys != keys.keys:
        return None
    options: dict[str, object] = {}
    if "window_size" in parameters:
        options.update(scale=scale, window_size=(-1, 0) if causal else (-1, -1))
    elif scale is None or math.isclose(scale, features**-0.5):
        # PyTorch 2.10.
        options.update(is_causal=causal)
    else:
        return None
    if key.shape[1] != heads:
        key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    operands = [x.to(dtype).contiguous() for x in (query, key, value)]
    longest = [max(side.lengths()[0]) for side in (queries, keys)]
    result: Tensor = function(*operands, _offsets(queries), _offsets(keys), *longest, **options)
    if result.requires_grad:
        # Its kernels may read the gradient by the strides of the result.
        result.register_hook(lambda gradient: None if gradient is None else gradient.contiguous())
    return result


def _offsets(where: RealRegion) -> Tensor:
    if "offsets" not in where.cache:
        ends = np.cumsum([0, *where.lengths()[0]], dtype=np.int32)
        where.cache["offsets"] = on_device(ends, where.real.device)
    offsets: Tensor = where.cache["offsets"]
    return offsets


@cache
def _varlen_attn() -> tuple[Callable[..., Tensor] | None, frozenset[str]]:
    if find_spec(_VARLEN) is None:
        return None, frozenset()
    function = import_module(_VARLEN).varlen_attn
    return function, frozenset(inspect.signature(function).parameters)


def _has_flash_attention(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip or torch.are_deterministic_algorithms_enabled():
        return False
    cuda = torch.backends.cuda
    is_allowed: bool = cuda.flash_sdp_enabled() and cuda.is_flash_attention_available()
    return is_allowed and torch.cuda.get_device_capability(device) >= (8, 0)
