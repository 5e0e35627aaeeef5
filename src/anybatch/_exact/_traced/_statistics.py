"""Batch statistics in a trace that spells BatchNorm as plain arithmetic.

    mean = x.sum((0, 1, 2)) / (b * h * w)

A sum over the batch axis that keeps other axes is *pooled*: it spans the real elements of all samples, which must
agree in the lengths that it keeps. Any other reduction is each sample's own, as in a loop. So the count above has two
meanings, since `x.sum() / (b * h * w * c)` is one sample's mean. It carries both, and the sum that it meets chooses.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from anybatch._exact import _rules as rules
from anybatch._exact._spec import spec_of
from anybatch._exact._symbols import BATCH, Dim, Expr, product, substitute
from anybatch._exact._tape import Declined
from anybatch._exact._traced._arrays import DType, Tensor
from anybatch._exact._traced._builder import Builder
from anybatch._exact._traced._guards import NeedsConstants
from anybatch._exact._traced._operands import SAMPLES, Computed, Known, Operand, counts_samples
from anybatch._exact._traced._run_sizes import RunFrame

Read = Callable[[list[Operand]], Sequence[Operand]]


def read_operation(builder: Builder, place: object, operands: Sequence[Operand], read: Read) -> list[Operand]:
    """`read(operands)`, for one operation of the trace. A reader passes each through here, but for calls and loops.

    `read` may be called with other operands than these, and twice.
    """
    builder.place = place
    own = [x for x in operands if not x.shared]
    is_pooled = any(isinstance(x, Computed) and x.pooled for x in operands)
    are_counts = builder.pools and bool(own) and all(map(_has_batch_meaning, own))
    are_numbers = all(map(_is_one_value, own)) and any(isinstance(x, Computed) or not x.rank for x in own)
    if is_pooled and are_numbers and not are_counts:
        # A statistic of the batch meets a number of one sample, and nothing says how the model means that.
        raise Declined
    if is_pooled and are_counts:
        operands = [_for_batch(builder, x) for x in operands]
    results = list(read(list(operands)))
    if is_pooled:
        return [replace(x, pooled=True) if isinstance(x, Computed) and x.shared else x for x in results]
    if are_counts and all(isinstance(x, Computed) and _is_one_value(x) for x in results):
        for index, twin in enumerate(read([_for_batch(builder, x) for x in operands])):
            result = results[index]
            if isinstance(result, Computed) and isinstance(twin, Computed) and twin.shared:
                results[index] = replace(result, for_batch=twin)
    return results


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
    if batch_axes is None:
        batch_axes = [
            axis for axis in range(x.rank) if x.shape[axis] is BATCH or (x.holds_batch and not axis)
        ]
    spans_batch = bool(batch_axes) and set(batch_axes) <= set(axes)
    if not (builder.pools and how in ("sum", "mean") and spans_batch):
        return own
    if own.spec.formulas:
        raise NeedsConstants(own.spec.formulas, f"{builder.place} takes statistics of the batch")
    # The batch axis has gone, though it leaves a length of 1 under `keepdim`.
    shape = [1 if length is BATCH else length for length in own.shape]
    pooled = (
        _over_samples(builder, own, shape) if how == "sum" else _pooled_mean(builder, x, axes, own, shape)
    )
    if len(axes) == x.rank:
        return replace(own, for_batch=pooled)
    builder.pooled_places.append(builder.place)
    return replace(pooled, pooled=True)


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

    return builder.step(total, [own], [spec_of(shape, x.spec.elements, shared=True, bounded=x.spec.bounded)])[
        0
    ]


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
