"""Batch statistics in a trace where BatchNorm is plain arithmetic.

    mean = x.sum((0, 1, 2)) / (b * h * w)

A mean over the batch axis that keeps other axes is *pooled*: it spans the real elements of all samples, which must
agree in the lengths that it keeps. Any other reduction is each sample's own, as in a loop.

So a sum over the batch axis has two meanings until it is divided by a count, and so has a count, since
`x.sum() / (b * h * w * c)` is one sample's mean. Both meanings are computed: a `Computed` is each sample's own value,
and its `for_batch` is that of the whole batch. When a sum that has kept other axes meets a count, the operation takes
the `for_batch` of both. The steps that nothing reads are dropped later.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import permutations

from anybatch._exact import _rules as rules
from anybatch._exact._ir import BATCH, Dim, Expr, Tensor, Unsupported, product, spec_of, substitute
from anybatch._exact._traced._builder import Builder
from anybatch._exact._traced._guards import NeedsConstants
from anybatch._exact._traced._operands import SAMPLES, Computed, Dependency, Known, Operand, counts_samples
from anybatch._exact._traced._run_sizes import RunFrame

OperationReader = Callable[[list[Operand]], Sequence[Operand]]


def read_operation(
    builder: Builder, place: object, operands: Sequence[Operand], read: OperationReader
) -> list[Operand]:
    """`read(operands)`, for one operation of the trace. A reader passes each through here, but for calls and loops.

    `read` may be called with other operands than these, and twice.
    """
    builder.place = place
    own = [x for x in operands if not x.shared]
    is_pooled = any(isinstance(x, Computed) and x.pooled for x in operands)
    may_pool = builder.pools and bool(own)
    have_batch_meanings = may_pool and all(map(_has_batch_meaning, own))
    are_sums_and_counts = may_pool and all(_is_sum(x) or _is_count(x) for x in own)
    if are_sums_and_counts and (is_pooled or _make_a_mean(own)):
        _require_constant_shapes(own, place)
        if not have_batch_meanings:
            raise Unsupported
        builder.pooled_places.append(place)
        operands = [_batch_meaning(builder, x) for x in operands]
        is_pooled = True
    elif is_pooled and _are_numbers_of_one_sample(own):
        # A statistic of the batch meets a number of one sample, and nothing says how the model means that.
        raise Unsupported

    results = list(read(list(operands)))
    batch_results: Sequence[Operand | None] = [None] * len(results)
    are_not_ragged = all(isinstance(x, Computed) and not x.spec.formulas for x in results)
    if have_batch_meanings and not is_pooled and are_not_ragged:
        batch_results = read([_batch_meaning(builder, x) for x in operands])

    dependency = max(map(_dependency, operands), default=Dependency.SIZES)
    is_scaled_sum = any(map(_is_sum, own)) and all(_is_sum(x) or _is_one_value(x) for x in own)
    for index, (x, for_batch) in enumerate(zip(results, batch_results)):
        if not isinstance(x, Computed):
            continue
        if x.shared:
            results[index] = replace(x, pooled=x.pooled or is_pooled)
            continue
        x = replace(x, source=dependency)
        if x.category == "bool":
            x.source = min(dependency, Dependency.FLAGS)
        if isinstance(for_batch, Computed) and for_batch.shared:
            x.for_batch = for_batch
        if is_scaled_sum and (x.for_batch is not None or not have_batch_meanings):
            x.sums_batch = True
        results[index] = x
    return results


def _require_constant_shapes(operands: Sequence[Operand], place: object) -> None:
    ragged: list[Expr] = []
    for x in operands:
        ragged += [length for length in x.shape if isinstance(length, Expr)]
    if ragged:
        raise NeedsConstants(ragged, f"{place} takes statistics of the batch")


def _are_numbers_of_one_sample(operands: Sequence[Operand]) -> bool:
    """A list of lengths does not count, since it is a shape, as for a broadcast."""
    has_number = any(isinstance(x, Computed) or not x.rank for x in operands)
    return has_number and all(map(_is_one_value, operands))


def _dependency(x: Operand) -> Dependency:
    if isinstance(x, Known):
        return Dependency.SIZES
    if x.shared:
        is_weight = x.category == "float" and any(length != 1 for length in x.shape)
        return Dependency.DATA if is_weight else Dependency.SIZES
    if x.source is not None:
        return x.source
    return Dependency.FLAGS if x.category in ("bool", "int") else Dependency.DATA


def _is_sum(x: Operand) -> bool:
    return isinstance(x, Computed) and x.sums_batch


def _is_count(x: Operand) -> bool:
    if isinstance(x, Known):
        return not x.rank and counts_samples(x.numbers.item())
    return x.for_batch is not None


def _make_a_mean(operands: Sequence[Operand]) -> bool:
    """Whether one is a sum over the batch, and another counts elements: by sizes, or by a mask."""
    for total, count in permutations(operands, 2):
        if _is_sum(total) and (
            _dependency(count) is Dependency.SIZES or _dependency(count) < _dependency(total)
        ):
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
    """The mean of the samples' `means`, each weighted by its number of elements."""
    kernels = builder.kernels
    dtype = builder.arrays.widened(x.dtype)
    if x.category != "float":
        raise Unsupported
    count = Known(product(x.shape[axis] for axis in axes), dtype)
    totals = builder.pointwise("mul", lambda mean, n: kernels.widened(mean) * n, [means, count], dtype)
    parts = [_over_samples(builder, totals, shape), _over_samples(builder, builder.tensor(count), ())]

    def divide(total: Tensor, elements: Tensor) -> Tensor:
        # A batch of filler rows alone has no elements.
        return kernels.cast(total / builder.arrays.where(elements < 1, 1, elements), x.dtype)

    return builder.pointwise("div", divide, parts, x.dtype)


def _over_samples(builder: Builder, x: Computed, shape: Sequence[Dim]) -> Computed:
    """The sum over the real samples of a tensor that is not ragged."""
    own = builder.converted(x, spec_of(x.shape, x.spec.elements, axis_offset=1, bounded=x.spec.bounded))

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
    """For a count of the form `b * n + c`, such as `b * h * w - 1`: `n` and `c`. None for any other."""
    if not counts_samples(count) or count.real:
        return None
    constant = substitute(count, {SAMPLES: 0})
    per_sample_count = substitute(count, {SAMPLES: 1}) - constant
    if isinstance(constant, Expr) or count is not SAMPLES * per_sample_count + constant:
        return None
    return per_sample_count, constant


def _batch_meaning(builder: Builder, x: Operand) -> Operand:
    if x.shared:
        return x
    if isinstance(x, Computed):
        assert x.for_batch is not None
        return x.for_batch
    parts = _parts_of_count(x.numbers.item())
    assert parts is not None
    per_sample_count, constant = parts
    total = _over_samples(builder, builder.tensor(Known(per_sample_count, x.dtype)), ())
    # A batch of filler rows alone has no elements.
    return builder.pointwise("add", lambda n: builder.arrays.where(n < 1, 1, n) + constant, [total])
