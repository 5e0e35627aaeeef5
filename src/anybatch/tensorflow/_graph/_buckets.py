"""Choosing the buckets of a `tf.data` stream, over all varying axes together.

A stream has no indices, so its batches cannot be planned. Instead a few shapes are chosen beforehand, and each sample
goes to the first that holds it. Since a bucket bounds every axis, portrait and landscape images go apart:

    samples    (10, 40) (40, 10) (12, 38) (38, 12)
    buckets    (12, 40) (40, 12)

There are three sources of buckets:

    a layout's own `shapes`   They are the buckets, and nothing is read.
    `max_shapes`              Static buckets, which hold all samples. A batch is padded to its bucket's shape.
    neither                   Open-ended buckets, chosen from the first samples. A batch is padded to its largest.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from anybatch._collate import MAX_CHANNELS, Nested, Pack, Pad
from anybatch._core import Array, BatchWarning, Path, PathSpec, Shapes, format_path
from anybatch._loader import BatchSampler
from anybatch._plan import (
    Planner,
    PlanOptions,
    ShortBatches,
    fit_short_batches,
    make_batch_limits,
    read_size_table,
)
from anybatch._sizes import MINOR_SHARE, Axes, MeasuredField, ShapeSurvey, load_sizes
from anybatch.tensorflow._graph._fields import GraphField, find_field
from anybatch.tensorflow._graph._flat_samples import FlatSamples
from anybatch.tensorflow._graph._scan import scan_shapes
from anybatch.tensorflow._signature import round_up, sampler_rows, static_shapes

if TYPE_CHECKING:
    from anybatch._plan import Sizes

_MOST_BUCKETS = 16
_BATCHES_PER_BUCKET = 4
_GROWTH_FACTORS = 1.2 ** np.arange(1, 65)
"""The buckets for samples larger than any that was read, as multiples of the largest."""
_ANY_LENGTH = 2**40

FieldName = str | Path
"""A path as `format_path` gives it, which is how the planner names a field."""


class BucketedField(NamedTuple):
    """A field whose lengths along `axes` decide a sample's bucket."""

    field: GraphField
    axes: Axes


@dataclass(frozen=True)
class Buckets:
    """A sample goes to the first bucket that holds it."""

    fields: Sequence[BucketedField]
    shapes: Array
    """A row for each bucket, and a column for each axis of each of the `fields`."""
    rows: Array
    """The batch size of each bucket."""
    static: bool
    """Whether batches are padded to their bucket's shape. A sample that no bucket holds is then an error."""
    multiples: Sequence[Array]
    """For each field, what its axes are rounded up to before shapes are compared under `mixing=0`."""
    short_batches: ShortBatches | None = None


def choose_buckets(
    samples: FlatSamples,
    fields: Sequence[GraphField],
    bucket_by: Sequence[PathSpec],
    sizes: Sizes | str | os.PathLike[str] | None,
    options: PlanOptions,
    *,
    has_short_batches: bool,
) -> Buckets | None:
    """The buckets, or None if no shape varies. The fields' layouts are given the multiples and static shapes.

    Args:
        has_short_batches: Whether short batches get no filler rows, and so count towards `max_shapes`.
    """
    varying = [field for field in fields if _can_bucket_by(field)]
    named = _named_fields(fields, bucket_by)
    candidates = named or varying
    is_static = options.max_shapes is not None

    with_shapes = [field for field in candidates if getattr(field.layout, "shapes", None)]
    if with_shapes and not is_static:
        if sizes is not None:
            raise ValueError(
                "A layout's own shapes are the buckets, so sizes would not be used. Leave it out."
            )
        return _buckets_from_layouts(with_shapes, options)
    if not varying:
        _refuse_options_for_varying_axes(options)
        return None

    if sizes is None:
        vectors, has_all_samples = scan_shapes(samples, whole=is_static)
        if vectors is None:
            return None
        shapes = {}
        for field in varying:
            shapes[field.path] = vectors[:, samples.vector_columns(field, range(len(field.shape)))]
    else:
        shapes = _read_given_sizes(sizes, fields, candidates)
        has_all_samples = True
        missing = [format_path(field.path) for field in named if field.path not in shapes]
        if missing:
            raise ValueError(f"bucket_by names {missing}, but sizes has nothing of that name.")

    chosen = named or _large_fields(varying, shapes, options)
    bucketed = [BucketedField(field, _varying_axes(field, shapes[field.path])) for field in chosen]
    _add_multiples_to_layouts(bucketed, options)
    lengths = {}
    for field, axes in bucketed:
        lengths[format_path(field.path)] = _rounded_up(field, shapes[field.path][:, axes])
    if not is_static:
        return _open_ended_buckets(bucketed, lengths, options, has_all_samples=has_all_samples)

    short_batches = None
    if has_short_batches:
        count = int(samples.dataset.cardinality())
        short_batches = _fit_short_batches(lengths, options, count, was_scanned=sizes is None)
        options = short_batches.options
    buckets = replace(_static_buckets(bucketed, lengths, options), short_batches=short_batches)
    others = [field for field in varying if field not in chosen or not isinstance(field.layout, Pad)]
    _give_one_static_shape(others, shapes, buckets)
    return buckets


def _can_bucket_by(field: GraphField) -> bool:
    return bool(field.unknown_axes) and field.is_dense and isinstance(field.layout, (Pad, Pack, Nested))


def _named_fields(fields: Sequence[GraphField], bucket_by: Sequence[PathSpec]) -> list[GraphField]:
    """The fields that `bucket_by` names, without those of fixed shape."""
    named = [find_field(fields, name) for name in bucket_by]
    varying = [field for field in named if field.unknown_axes]
    for field in varying:
        if not _can_bucket_by(field):
            raise field.error(
                "buckets follow a dense field that is padded, packed or nested", verb="bucket by"
            )
    return varying


def _refuse_options_for_varying_axes(options: PlanOptions) -> None:
    if options.budget is not None:
        raise ValueError("A budget counts the axes that vary, and this dataset has none. Give batch_size.")
    if options.multiple_of != 1:
        raise ValueError(
            "multiple_of rounds up the axes that vary, and this dataset has none. Name the axes in a "
            "layout, for example:\n  layouts={...: Pad(axes=(0, 1), multiple_of=32)}"
        )


def _read_given_sizes(
    sizes: Sizes | str | os.PathLike[str], fields: Sequence[GraphField], candidates: Sequence[GraphField]
) -> dict[Path, Array]:
    """The user's sizes as whole shapes by field. They may be of any samples, in any order."""
    if isinstance(sizes, (str, os.PathLike)):
        sizes = load_sizes(sizes)
    schema, columns = read_size_table(sizes)
    if not schema.named and len(candidates) > 1:
        names = [format_path(field.path) for field in candidates]
        raise ValueError(f"sizes could describe any of {names}. Name the field:\n  bucket_by={names[0]!r}")
    shapes = {}
    for entry in schema.fields:
        field = candidates[0]
        if schema.named:
            field = find_field(fields, entry.name)
        table = np.tile([length or 1 for length in field.shape], (columns.shape[1], 1))
        table[:, _described_axes(field, entry.ndim)] = columns[entry.axes].T
        shapes[field.path] = table
    return shapes


def _described_axes(field: GraphField, count: int) -> Axes:
    """Which axes of a field the user means by `count` lengths for each sample."""
    all_axes = tuple(range(len(field.shape)))
    for axes in (field.declared_axes or (), field.unknown_axes, all_axes):
        if len(axes) == count:
            return axes
    advice = f"Name the axes that they describe, for example:\n{field.fix(Pad(axes=range(count)))}"
    raise field.error(f"sizes has {count} lengths a sample", field.column.descriptions(), advice)


def _large_fields(
    varying: Sequence[GraphField], shapes: Mapping[Path, Array], options: PlanOptions
) -> list[GraphField]:
    """The fields to group by when the user names none."""
    measured = [field for field in varying if field.path in shapes]
    seen = {field.path: MeasuredField(field.shape, field.layout, ()) for field in measured}  # type: ignore[arg-type]
    survey = ShapeSurvey(dict(shapes), seen)
    if options.max_shapes is None:
        large = set(survey.choose(minor=False, only=None))
    else:
        large = set(survey.choose(minor=True, only=Pad))
    if options.mixing == 0:
        # A field may have one shape in the samples that were read, and another later.
        least_weight = MINOR_SHARE * sum(map(survey.weight, shapes))
        large.update(path for path in shapes if survey.weight(path) >= least_weight)
    return [field for field in measured if field.path in large] or measured


def _varying_axes(field: GraphField, shapes: Array) -> Axes:
    """The axes that the layout declares, or else the unknown ones that are not plainly channels."""
    axes = []
    for axis in field.unknown_axes:
        if np.ptp(shapes[:, axis]) or shapes[0, axis] > MAX_CHANNELS:
            axes.append(axis)
    return field.declared_axes or tuple(axes) or field.unknown_axes


def _placeholder_sizes(bucketed: Sequence[BucketedField]) -> dict[FieldName, Array]:
    """The sizes of one made-up sample, from which the planner reads the fields' names and numbers of axes."""
    return {format_path(field.path): np.ones((1, len(axes)), np.int64) for field, axes in bucketed}


def _add_multiples_to_layouts(bucketed: Sequence[BucketedField], options: PlanOptions) -> None:
    schema, _ = read_size_table(_placeholder_sizes(bucketed))
    all_multiples = schema.per_axis(options.multiple_of, "multiple_of", default=1)
    for (field, axes), entry in zip(bucketed, schema.fields):
        multiples = all_multiples[entry.axes]
        if isinstance(field.layout, Pad) and (multiples > 1).any():
            combined = np.lcm(multiples, field.layout.multiple_of or 1)
            field.layout = replace(field.layout, axes=axes, multiple_of=combined.tolist())


def _multiples_of(bucketed: Sequence[BucketedField]) -> list[Array]:
    return [np.array(getattr(field.layout, "multiple_of", None) or 1, np.int64) for field, _ in bucketed]


def _rounded_up(field: GraphField, lengths: Array) -> Array:
    if isinstance(field.layout, Pad):
        return round_up(lengths, field.layout)
    return lengths


def _batch_sizes(bucketed: Sequence[BucketedField], shapes: Array, options: PlanOptions) -> Array:
    """How many samples of each shape a batch may hold. It is 0 where one sample is over the budget."""
    schema, _ = read_size_table(_placeholder_sizes(bucketed))
    return make_batch_limits(schema, shapes.T, options.batch_size, options.budget, None).capacity(shapes.T)


def _choose_shapes(
    lengths: Mapping[FieldName, Array], max_shapes: int | None, batch_size: int | None, budget: float | None
) -> list[Shapes]:
    """The static shapes that the planner would choose, for each field."""
    sampler = BatchSampler(
        lengths, batch_size=batch_size, budget=budget, max_shapes=max_shapes, rank=0, world_size=1
    )
    by_field = sampler.shapes
    assert isinstance(by_field, dict)
    return list(by_field.values())


def _buckets_from_layouts(fields: Sequence[GraphField], options: PlanOptions) -> Buckets:
    """A sampler's shapes are aligned across fields. Of plain lists of shapes, the first field's are the buckets."""
    if options.multiple_of != 1:
        raise ValueError("multiple_of does not apply to a layout's own shapes. Put it in that Pad.")
    from_sampler = [field for field in fields if sampler_rows(field.column)]
    chosen = from_sampler or fields[:1]
    bucketed = [BucketedField(field, field.declared_axes or ()) for field in chosen]
    shapes = np.hstack([static_shapes(field.column) for field in chosen])
    padded = np.hstack([round_up(static_shapes(field.column), field.layout) for field in chosen])

    rows = _batch_sizes(bucketed, padded, options)
    if from_sampler:
        rows = np.minimum(rows, sampler_rows(from_sampler[0].column) or ())
    if not rows.all() and options.oversize != "alone":
        largest = tuple(padded[rows.argmin()].tolist())
        problem = f"one sample of the static shape {largest} is over the budget of {options.budget:,.0f}"
        raise chosen[0].error(problem, advice="Raise the budget, or allow it: oversize='alone'")
    return Buckets(bucketed, shapes, rows.clip(min=1), static=True, multiples=_multiples_of(bucketed))


def _open_ended_buckets(
    bucketed: Sequence[BucketedField],
    lengths: Mapping[FieldName, Array],
    options: PlanOptions,
    *,
    has_all_samples: bool,
) -> Buckets:
    """Buckets for the sizes that were read, and then ever larger ones for whatever comes later."""
    seen = np.hstack(list(lengths.values()))
    bucket_count = _MOST_BUCKETS
    if has_all_samples:
        # Each bucket ends the pass with a short batch, so a small dataset gets few.
        batch_size = np.median(_batch_sizes(bucketed, seen, options)).clip(min=1)
        bucket_count = int(np.clip(len(seen) // (batch_size * _BATCHES_PER_BUCKET), 2, _MOST_BUCKETS))
    chosen = np.hstack(_choose_shapes(lengths, bucket_count, batch_size=1, budget=None))

    larger = []
    for field, _ in bucketed:
        largest = lengths[format_path(field.path)].max(axis=0).clip(min=1)
        grown = np.ceil(largest * _GROWTH_FACTORS[:, None]).astype(np.int64)
        larger.append(_rounded_up(field, grown))
    unbounded = np.full(seen.shape[1], _ANY_LENGTH)

    shapes = np.vstack((chosen, np.hstack(larger), unbounded))
    rows = _batch_sizes(bucketed, shapes, options).clip(min=1)
    return Buckets(bucketed, shapes, rows, static=False, multiples=_multiples_of(bucketed))


def _static_buckets(
    bucketed: Sequence[BucketedField], lengths: Mapping[FieldName, Array], options: PlanOptions
) -> Buckets:
    chosen = _choose_shapes(lengths, options.max_shapes, options.batch_size, options.budget)
    multiples = _multiples_of(bucketed)
    for (field, axes), shapes in zip(bucketed, chosen):
        if isinstance(field.layout, Pad):
            field.layout = replace(field.layout, axes=axes, multiple_of=None, shapes=shapes)
    return Buckets(bucketed, np.hstack(chosen), np.array(chosen[-1].rows), static=True, multiples=multiples)


def _give_one_static_shape(
    fields: Sequence[GraphField], shapes: Mapping[Path, Array], buckets: Buckets
) -> None:
    """Give each field whose shape the bucket does not fix one static shape, which holds the worst case."""
    still_varying = []
    for field in fields:
        layout = field.layout
        own_shapes = getattr(layout, "shapes", None) or getattr(layout, "_lengths", ())
        if len(own_shapes) == 1:
            continue
        table = shapes.get(field.path)
        if table is None or isinstance(layout, Nested) or getattr(layout, "length", None):
            still_varying.append(format_path(field.path))
        elif isinstance(layout, Pack):
            field.layout = replace(layout, length=_largest_total(field, table[:, layout.axis], buckets))
        else:
            axes = _varying_axes(field, table)
            field.layout = replace(layout, axes=axes, shapes=[table[:, axes].max(axis=0).tolist()])
    if still_varying:
        message = f"The shapes of {still_varying} will vary despite max_shapes. Pad or pack them, and give their sizes."
        warnings.warn(message, BatchWarning, stacklevel=6)


def _largest_total(field: GraphField, lengths: Array, buckets: Buckets) -> int:
    """The most entries that a packed field can have in one batch."""
    total = np.sort(lengths)[-buckets.rows.max() :].sum()
    end = 0
    for other, axes in buckets.fields:
        end += len(axes)
        if other.path == field.path:
            total = min(total, (buckets.rows * buckets.shapes[:, end - 1]).max())
    return max(int(total), 1)


def fit_one_shape(options: PlanOptions, count: int) -> ShortBatches:
    """The short batches of samples that all get one static shape. `count` is the dataset's cardinality."""
    if count <= 0:
        return ShortBatches(options, bounded=options.max_shapes != 1)
    return _fit_short_batches({"": np.ones((1, 1), np.int64)}, options, count, was_scanned=False)


def _fit_short_batches(
    lengths: Mapping[FieldName, Array], options: PlanOptions, count: int, *, was_scanned: bool
) -> ShortBatches:
    """Unless the dataset was scanned, `lengths` may be of any samples, and do not tell how many have each shape."""
    are_counts_known = was_scanned
    if not was_scanned and options.max_shapes == 1 and options.mixing != 0 and count > 0:
        # All samples get the one shape, so their number is enough.
        lengths = {name: np.tile(table.max(axis=0), (count, 1)) for name, table in lengths.items()}
        are_counts_known = True
    # The lengths are rounded up already.
    planner = Planner(lengths, replace(options, multiple_of=1))
    return fit_short_batches(planner, counted=are_counts_known)
