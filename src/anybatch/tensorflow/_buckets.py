"""Choosing the buckets of a `tf.data` stream, over all varying axes together."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._collate import MOST_CHANNELS, Nested, Pack, Pad
from anybatch._core import Array, BatchWarning, Path, format_path, no_such_path, parse_path, path_matches
from anybatch._loader import BatchSampler
from anybatch._plan import Planner, PlanOptions, ShortBatches, fit_short_batches, make_limits, read_table
from anybatch._sizes import MINOR_SHARE, Axes, Seen, Survey, load_sizes
from anybatch.tensorflow._carry import Carrier
from anybatch.tensorflow._fields import GraphField
from anybatch.tensorflow._scan import scan_shapes
from anybatch.tensorflow._signature import planned_rows, round_up, static_shapes

_MOST_BUCKETS = 16
_BATCHES_A_BUCKET = 4
_RUNGS = 1.2 ** np.arange(1, 65)
_ANY_LENGTH = 2**40

Planned = list[tuple[GraphField, Axes]]


@dataclass(frozen=True)
class Buckets:
    """A sample goes to the first row of `shapes` that holds the `fields`' axes, where `rows` make a batch.

    If `static`, batches are padded to that shape, and a sample that none holds is an error. `multiples` has,
    for each field, what its axes are rounded up to before shapes are compared under `mixing=0`.
    """

    fields: Planned
    shapes: Array
    rows: Array
    static: bool
    multiples: Sequence[Array]
    short_batches: ShortBatches | None = None


def choose_buckets(
    carrier: Carrier,
    fields: Sequence[GraphField],
    bucket_by: Sequence[Any],
    sizes: Any,
    options: PlanOptions,
    *,
    short: bool,
) -> Buckets | None:
    """The buckets, or None if no shape varies. The fields' layouts get the multiples and static shapes.

    `short` says that short batches get no filler rows, and so count towards `max_shapes`.
    """
    named = [_find(fields, spelling) for spelling in bucket_by]
    varying = [f for f in fields if f.unknown and isinstance(f.example, tf.Tensor)]
    varying = [f for f in varying if isinstance(f.layout, (Pad, Pack, Nested))]
    if odd := [field for field in named if field.unknown and field not in varying]:
        raise odd[0].fault("buckets follow a dense field that is padded, packed or nested", verb="bucket by")
    named = [field for field in named if field.unknown]
    shaped = [field for field in named or varying if getattr(field.layout, "shapes", None)]
    if shaped and options.max_shapes is None:
        if sizes is not None:
            raise ValueError(
                "A layout's own shapes are the buckets, so sizes would not be used. Leave it out."
            )
        return _from_layouts(shaped, options)
    if not varying:
        if options.budget is not None:
            raise ValueError(
                "A budget counts the axes that vary, and this dataset has none. Give batch_size."
            )
        if options.multiple_of != 1:
            raise ValueError(
                "multiple_of rounds up the axes that vary, and this dataset has none. Name the axes in a "
                "layout, for example:\n  layouts={...: Pad(axes=(0, 1), multiple_of=32)}"
            )
        return None
    if sizes is None:
        vectors, complete = scan_shapes(carrier, whole=options.max_shapes is not None)
        if vectors is None:
            return None
        tables = {f.path: vectors[:, carrier.columns(f, range(len(f.shape)))] for f in varying}
    else:
        tables, complete = _given(sizes, fields, named or varying), True
        if missing := [format_path(field.path) for field in named if field.path not in tables]:
            raise ValueError(f"bucket_by names {missing}, but sizes has nothing of that name.")
    known = [field for field in varying if field.path in tables]
    survey = Survey(tables, {f.path: Seen(f.shape, f.layout, ()) for f in known})  # type: ignore[arg-type]
    static = options.max_shapes is not None
    chosen = survey.choose(minor=static, only=Pad if static else None)
    if options.mixing == 0:
        # A field may have one shape in the samples that were read, and another later.
        least = MINOR_SHARE * sum(map(survey.weight, tables))
        chosen |= {path: () for path in tables if survey.weight(path) >= least}
    leading = [f for f in named if f.path in tables] or [f for f in known if f.path in chosen] or known
    planned = [(field, _axes(field, tables[field.path])) for field in leading]
    table = {format_path(field.path): tables[field.path][:, axes] for field, axes in planned}
    _set_multiples(planned, table, options)
    table = {format_path(field.path): _rounded(field, table[format_path(field.path)]) for field, _ in planned}
    if not static:
        count = len(tables[planned[0][0].path])
        return _loose(planned, table, options, count if complete else None)
    short_batches = None
    if short:
        short_batches = _fit_short_batches(
            table, options, int(carrier.dataset.cardinality()), scanned=sizes is None
        )
        options = short_batches.options
    buckets = replace(_static(planned, table, options), short_batches=short_batches)
    _fix_the_rest([f for f in varying if f not in leading or not isinstance(f.layout, Pad)], tables, buckets)
    return buckets


def fit_one_shape(options: PlanOptions, count: int) -> ShortBatches:
    """For samples that all get one static shape. `count` is the dataset's cardinality."""
    if count <= 0:
        return ShortBatches(options, bounded=options.max_shapes != 1)
    return _fit_short_batches({"": np.ones((1, 1), np.int64)}, options, count, scanned=False)


def _fit_short_batches(
    table: Mapping[Any, Array], options: PlanOptions, count: int, *, scanned: bool
) -> ShortBatches:
    """Unless it was `scanned`, the table may hold any samples, and does not tell how many have each shape."""
    if not scanned and options.max_shapes == 1 and options.mixing != 0 and count > 0:
        # All samples get the one shape, so their number is enough.
        table, scanned = {name: np.tile(rows.max(axis=0), (count, 1)) for name, rows in table.items()}, True
    # The table is rounded up already.
    planner = Planner(table, replace(options, multiple_of=1))
    return fit_short_batches(planner, counted=scanned)


def _multiples(planned: Planned) -> list[Array]:
    return [np.array(getattr(field.layout, "multiple_of", None) or 1, np.int64) for field, _ in planned]


def _find(fields: Sequence[GraphField], spelling: Any) -> GraphField:
    for field in fields:
        if path_matches(parse_path(spelling), field.path):
            return field
    raise no_such_path(parse_path(spelling), [field.path for field in fields])


def _given(sizes: Any, fields: Sequence[GraphField], candidates: Sequence[GraphField]) -> dict[Path, Array]:
    """The user's sizes as whole shapes by field. They may be of any samples, in any order."""
    schema, columns = read_table(load_sizes(sizes) if isinstance(sizes, (str, os.PathLike)) else sizes)
    if not schema.named and len(candidates) > 1:
        names = [format_path(field.path) for field in candidates]
        raise ValueError(f"sizes could describe any of {names}. Name the field:\n  bucket_by={names[0]!r}")
    tables = {}
    for entry in schema.fields:
        field = _find(fields, entry.name) if schema.named else candidates[0]
        ways = (field.declared or (), field.unknown, tuple(range(len(field.shape))))
        axes = next((axes for axes in ways if len(axes) == entry.ndim), None)
        if axes is None:
            advice = (
                f"Name the axes that they describe, for example:\n{field.fix(Pad(axes=range(entry.ndim)))}"
            )
            raise field.fault(f"sizes has {entry.ndim} lengths a sample", field.column.seen(), advice)
        tables[field.path] = np.tile([length or 1 for length in field.shape], (columns.shape[1], 1))
        tables[field.path][:, axes] = columns[entry.axes].T
    return tables


def _axes(field: GraphField, table: Array) -> Axes:
    """The axes that the layout declares, or else the unknown ones that are not plainly channels."""
    padded = [a for a in field.unknown if np.ptp(table[:, a]) or table[0, a] > MOST_CHANNELS]
    return field.declared or tuple(padded) or field.unknown


def _set_multiples(planned: Planned, table: Mapping[Any, Array], options: PlanOptions) -> None:
    schema = read_table({name: rows[:1] for name, rows in table.items()})[0]
    steps = schema.per_axis(options.multiple_of, "multiple_of", default=1)
    for (field, axes), entry in zip(planned, schema.fields):
        if isinstance(field.layout, Pad) and (steps[entry.axes] > 1).any():
            both = np.lcm(steps[entry.axes], field.layout.multiple_of or 1)
            field.layout = replace(field.layout, axes=axes, multiple_of=both.tolist())


def _rounded(field: GraphField, lengths: Any) -> Any:
    return round_up(lengths, field.layout) if isinstance(field.layout, Pad) else lengths


def _capacities(planned: Planned, shapes: Array, options: PlanOptions) -> Array:
    """How many samples of each shape a batch may hold; 0 where one is over the budget."""
    ends = np.cumsum([len(axes) for _, axes in planned])
    parts = np.split(np.ones_like(shapes[:1]), ends[:-1], axis=1)
    schema = read_table({format_path(field.path): part for (field, _), part in zip(planned, parts)})[0]
    return make_limits(schema, shapes.T, options.batch_size, options.budget, None).capacity(shapes.T)


def _from_layouts(fields: Sequence[GraphField], options: PlanOptions) -> Buckets:
    """A sampler's shapes are aligned across fields. Of plain lists, the first field's are the buckets."""
    if options.multiple_of != 1:
        raise ValueError("multiple_of does not apply to a layout's own shapes. Put it in that Pad.")
    aligned = [field for field in fields if planned_rows(field.column)]
    planned = [(field, field.declared or ()) for field in aligned or fields[:1]]
    shapes = np.hstack([static_shapes(field.column) for field, _ in planned])
    padded = np.hstack([round_up(static_shapes(field.column), field.layout) for field, _ in planned])
    rows = _capacities(planned, padded, options)
    if aligned:
        rows = np.minimum(rows, planned_rows(aligned[0].column) or ())
    if not rows.all() and options.oversize != "alone":
        largest = tuple(padded[rows.argmin()].tolist())
        problem = f"one sample of the static shape {largest} is over the budget of {options.budget:,.0f}"
        raise planned[0][0].fault(problem, advice="Raise the budget, or allow it: oversize='alone'")
    return Buckets(planned, shapes, rows.clip(min=1), static=True, multiples=_multiples(planned))


def _loose(planned: Planned, table: Mapping[Any, Array], options: PlanOptions, count: int | None) -> Buckets:
    """Buckets for the sizes seen, and then ever larger ones for whatever comes later."""
    seen = np.hstack(list(table.values()))
    typical = np.median(_capacities(planned, seen, options)).clip(min=1)
    # Each bucket ends the pass with a short batch, so a small dataset gets few.
    most = (
        _MOST_BUCKETS if count is None else np.clip(count // (typical * _BATCHES_A_BUCKET), 2, _MOST_BUCKETS)
    )
    chosen: Any = BatchSampler(table, batch_size=1, max_shapes=int(most), rank=0, world_size=1).shapes
    rungs = np.ceil(seen.max(axis=0).clip(min=1) * _RUNGS[:, None]).astype(np.int64)
    parts = np.split(rungs, np.cumsum([len(axes) for _, axes in planned])[:-1], axis=1)
    rungs = np.hstack([_rounded(field, part) for (field, _), part in zip(planned, parts)])
    shapes = np.vstack((np.hstack(list(chosen.values())), rungs, np.full(seen.shape[1], _ANY_LENGTH)))
    rows = _capacities(planned, shapes, options).clip(min=1)
    return Buckets(planned, shapes, rows, static=False, multiples=_multiples(planned))


def _static(planned: Planned, table: Mapping[Any, Array], options: PlanOptions) -> Buckets:
    limits = {name: getattr(options, name) for name in ("batch_size", "budget", "max_shapes")}
    chosen: Any = BatchSampler(table, **limits, rank=0, world_size=1).shapes
    multiples = _multiples(planned)
    for (field, axes), shapes in zip(planned, chosen.values()):
        if isinstance(field.layout, Pad):
            field.layout = replace(field.layout, axes=axes, multiple_of=None, shapes=shapes)
    return Buckets(
        planned, np.hstack(list(chosen.values())), np.array(shapes.rows), static=True, multiples=multiples
    )


def _fix_the_rest(fields: Sequence[GraphField], tables: Mapping[Path, Array], buckets: Buckets) -> None:
    """Give each field that does not choose the bucket one shape, which holds the worst case."""
    loose = []
    bounds = dict(zip((field.path for field, axes in buckets.fields for _ in axes), buckets.shapes.T))
    for field in fields:
        layout, table = field.layout, tables.get(field.path)
        if len(getattr(layout, "shapes", None) or getattr(layout, "_lengths", ())) == 1:
            continue
        if table is None or isinstance(layout, Nested) or getattr(layout, "length", None):
            loose.append(format_path(field.path))
        elif isinstance(layout, Pack):
            total = np.sort(table[:, layout.axis])[-buckets.rows.max() :].sum()
            if field.path in bounds:
                total = min(total, (buckets.rows * bounds[field.path]).max())
            field.layout = replace(layout, length=max(int(total), 1))
        else:
            axes = _axes(field, table)
            field.layout = replace(layout, axes=axes, shapes=[table[:, axes].max(axis=0).tolist()])
    if loose:
        message = (
            f"The shapes of {loose} will vary despite max_shapes. Pad or pack them, and give their sizes."
        )
        warnings.warn(message, BatchWarning, stacklevel=5)
