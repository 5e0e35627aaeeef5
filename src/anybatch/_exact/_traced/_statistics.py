"""Batch statistics in a trace that spells BatchNorm as plain arithmetic.

    mean = x.sum((0, 1, 2)) / (b * h * w)

A mean over the batch axis that keeps other axes is *pooled*: it spans the real elements of all samples, which must
agree in the lengths that it keeps. Any other reduction is each sample's own, as in a loop.

So a sum over the batch axis has two meanings until it is divided by a count, and so has a count, since
`x.sum() / (b * h * w * c)` is one sample's mean. Each carries both, and steps that nothing reads are dropped later.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import permutations

from anybatch._exact import _rules as rules
from anybatch._exact._ir import BATCH, Declined, Dim, DType, Expr, Tensor, product, spec_of, substitute
from anybatch._exact._traced._builder import Builder
from anybatch._exact._traced._guards import NeedsConstants
from anybatch._exact._traced._operands import SAMPLES, Computed, Known, Operand, Source, counts_samples
from anybatch._exact._traced._run_sizes import RunFrame

Read = Callable[[list[Operand]], Sequence[Operand]]


def read_operation(builder: Builder, place: object, operands: Sequence[Operand], read: Read) -> list[Operand]:
    """`read(operands)`, for one operation of the trace. A reader passes each through here, but for calls and loops.

    `read` may be called with other operands than these, and twice.
    """
    builder.place = place
    own = [x for x in operands if not x.shared]
    is_pooled = any(isinstance(x, Computed) and x.pooled for x in operands)
    has_twins = builder.pools and bool(own) and all(map(_has_batch_meaning, own))
    are_sums = builder.pools and bool(own) and all(_is_sum(x) or _is_count(x) for x in own)
    if are_sums and (is_pooled or _make_a_mean(own)):
        lengths = [length for x in own for length in x.shape if isinstance(length, Expr)]
        if lengths:
            raise NeedsConstants(lengths, f"{place} takes statistics of the batch")
        if not has_twins:
            raise Declined
        builder.pooled_places.append(place)
        operands, is_pooled = [_for_batch(builder, x) for x in operands], True
    elif (
        is_pooled and all(map(_is_one_value, own)) and any(isinstance(x, Computed) or not x.rank for x in own)
    ):
        # A statistic of the batch meets a number of one sample, and nothing says how the model means that.
        raise Declined

    results = list(read(list(operands)))
    twins: Sequence[Operand | None] = [None] * len(results)
    if has_twins and not is_pooled and all(isinstance(x, Computed) and not x.spec.formulas for x in results):
        twins = read([_for_batch(builder, x) for x in operands])
    source = max(map(_source, operands), default=Source.SIZES)
    is_scaled_sum = any(map(_is_sum, own)) and all(_is_sum(x) or _is_one_value(x) for x in own)
    for index, (x, twin) in enumerate(zip(results, twins)):
        if not isinstance(x, Computed):
            continue
        if x.shared:
            results[index] = replace(x, pooled=x.pooled or is_pooled)
            continue
        x = replace(x, source=min(source, Source.FLAGS) if x.category == "bool" else source)
        if isinstance(twin, Computed) and twin.shared:
            x = replace(x, for_batch=twin)
        if is_scaled_sum and (x.for_batch is not None or not has_twins):
            x = replace(x, sums_batch=True)
        results[index] = x
    return results


def _source(x: Operand) -> Source:
    if isinstance(x, Known):
        return Source.SIZES
    if x.shared:
        is_weight = x.category == "float" and any(length != 1 for length in x.shape)
        return Source.DATA if is_weight else Source.SIZES
    if x.source is not None:
        return x.source
    return Source.FLAGS if x.category in ("bool", "int") else Source.DATA


def _is_sum(x: Operand) -> bool:
    return isinstance(x, Computed) and x.sums_batch


def _is_count(x: Operand) -> bool:
    if isinstance(x, Known):
        return not x.rank and counts_samples(x.numbers.item())
    return x.for_batch is not None


def _make_a_mean(operands: Sequence[Operand]) -> bool:
    """Whether one is a sum over the batch, and another counts elements: by sizes, or by a mask."""
    for total, count in permutations(operands, 2):
        if _is_sum(total) and (_source(count) is Source.SIZES or _source(count) < _source(total)):
            return True
    return False


def reduce_axes(
    builder: Builder,
    x: Computed,
    how: str,
    axes: Sequence[int],
    *,
    keepdim: bool,
    batch_axes: Sequence[int] | None = None,
) -> Computed:
    """`rules.reduce` or, for "mean", `rules.mean`; pooled where that is meant. `x` is not shared.

    `batch_axes` are those that hold the samples, for a reader that knows them.
    """
    if how == "mean":
        own = builder.apply(rules.mean, x, axes, keepdim=keepdim)
    else:
        own = builder.apply(rules.reduce, x, axes, how=how, keepdim=keepdim)
    if how not in ("sum", "mean") or not (builder.pools and spans_batch(x, axes, batch_axes)):
        return own
    keeps_axes = len(axes) < x.rank
    if how == "sum":
        return as_sum_over_batch(builder, own, keeps_axes=keeps_axes)
    if own.spec.formulas:
        raise NeedsConstants(own.spec.formulas, f"{builder.place} takes statistics of the batch")
    pooled = _pooled_mean(builder, x, axes, own, _without_batch(own))
    if not keeps_axes:
        return replace(own, for_batch=pooled)
    builder.pooled_places.append(builder.place)
    return replace(pooled, pooled=True)


def spans_batch(x: Computed, axes: Sequence[int], batch_axes: Sequence[int] | None = None) -> bool:
    """Whether these axes include all that the samples lie along."""
    found = {axis for axis in range(x.rank) if x.shape[axis] is BATCH}
    if batch_axes is not None:
        found.update(batch_axes)
    elif x.holds_batch:
        found.add(0)
    return bool(found) and found <= set(axes)


def as_sum_over_batch(builder: Builder, own: Computed, *, keeps_axes: bool) -> Computed:
    """Each sample's part of a sum that spans the batch axis, with the meaning that it has for the whole batch."""
    total = None if own.spec.formulas else _over_samples(builder, own, _without_batch(own))
    return replace(own, for_batch=total, sums_batch=keeps_axes)


def _without_batch(x: Computed) -> list[Dim]:
    """The batch axis has gone, though it leaves a length of 1 under `keepdim`."""
    return [1 if length is BATCH else length for length in x.shape]


def _pooled_mean(
    builder: Builder, x: Computed, axes: Sequence[int], means: Computed, shape: Sequence[Dim]
) -> Computed:
    kernels, dtype = builder.kernels, builder.arrays.widened(x.dtype)
    if x.category != "float":
        raise Declined
    count = Known(product(x.shape[axis] for axis in axes), dtype)
    totals = builder.pointwise("mul", lambda mean, n: kernels.widened(mean) * n, [means, count], dtype)
    parts = [_over_samples(builder, totals, shape), _over_samples(builder, builder.tensor(count), ())]
    # A batch of filler rows alone has no elements.
    return builder.pointwise(
        "div",
        lambda total, n: kernels.cast(total / builder.arrays.where(n < 1, 1, n), x.dtype),
        parts,
        x.dtype,
    )


def _over_samples(builder: Builder, x: Computed, shape: Sequence[Dim]) -> Computed:
    """The sum over the real samples of a tensor that is not ragged."""
    own = builder.converted(x, spec_of(x.shape, x.spec.elements, lead=1, bounded=x.spec.bounded))

    def total(frame: RunFrame, tensors: list[Tensor]) -> list[Tensor]:
        return [builder.kernels.sum_of_samples(tensors[0], frame)]

    spec = spec_of(shape, x.spec.elements, shared=True, bounded=x.spec.bounded)
    return builder.step(total, [own], [spec])[0]


def _is_one_value(x: Operand) -> bool:
    """Whether it is a sample's own, and yet has no axis for the samples or their elements."""
    if isinstance(x, Known):
        return not x.shared
    if x.shared or x.spec.formulas:
        return False
    return x.for_batch is not None or not (x.holds_batch or any(length is BATCH for length in x.shape))


def _has_batch_meaning(x: Operand) -> bool:
    if isinstance(x, Computed):
        return x.for_batch is not None
    return not x.rank and _parts_of_count(x.numbers.item()) is not None


def _parts_of_count(count: Expr) -> tuple[Dim, int] | None:
    """What each sample adds to a count, and what it is with none. None unless it grows in that way."""
    if not counts_samples(count) or count.real:
        return None
    none = substitute(count, {SAMPLES: 0})
    each = substitute(count, {SAMPLES: 1}) - none
    if isinstance(none, Expr) or count is not SAMPLES * each + none:
        return None
    return each, none


def _for_batch(builder: Builder, x: Operand) -> Operand:
    if x.shared:
        return x
    if isinstance(x, Computed):
        assert x.for_batch is not None
        return x.for_batch
    parts = _parts_of_count(x.numbers.item())
    assert parts is not None
    each, none = parts
    dtype: DType = x.dtype
    total = _over_samples(builder, builder.tensor(Known(each, dtype)), ())
    # A batch of filler rows alone has no elements.
    return builder.pointwise("add", lambda n: builder.arrays.where(n < 1, 1, n) + none, [total])
