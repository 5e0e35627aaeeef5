"""Choosing among the static shapes of `Pad(shapes=...)`, which keep a compiler from seeing a new shape each batch.

There are two kinds:

    Pad(axes=0, shapes=[64, 128])          The field takes the smallest shape that fits, whatever other fields do.
    Pad(axes=0, shapes=sampler.shapes)     The sampler's `Shapes` of all fields are aligned. The batch takes the
                                           first entry that fits every field, and that entry's batch size.
"""

from collections.abc import Mapping, Sequence
from math import prod

from anybatch._backends import Shape
from anybatch._collate._field import Column, column_extents
from anybatch._core import BatchError, Shapes, parse_path, path_matches


def choose_sampler_entry(columns: list[Column], count: int) -> tuple[int | None, int]:
    """The first entry of a sampler's shapes that fits every field, and its batch size. None if there are none."""
    planned = []
    for column in columns:
        if getattr(column.field.layout, "shapes", None):
            shapes = declared_shapes(column)
            if isinstance(shapes, Shapes):
                planned.append((column, shapes))
    if not planned:
        return None, count

    fitting_each = [set(_fitting_entries(column)) for column, _ in planned]
    column, shapes = planned[0]
    for entry in sorted(set.intersection(*fitting_each)):
        if shapes.rows is None:
            return entry, count
        if shapes.rows[entry] >= count:
            return entry, shapes.rows[entry]
    problem = f"none of the sampler's static shapes holds these {count} samples in all of their fields"
    advice = "Batch with the sampler that gave the shapes, and give it the sizes that the dataset returns."
    raise column.field.error(problem, column.descriptions(), advice, verb="pad")


def choose_static_shape(column: Column, axes: tuple[int, ...], sampler_entry: int | None) -> Shape:
    """The lengths that this field's `axes` are padded to."""
    shapes = static_shapes_of(column, axes)
    if isinstance(declared_shapes(column), Shapes):
        assert sampler_entry is not None
        return shapes[sampler_entry]
    return min((shapes[entry] for entry in _fitting_entries(column)), key=prod)


def declared_shapes(column: Column) -> Sequence[Shape]:
    """The static shapes that the field's layout gives. From a sampler's dict, the entry for this field."""
    field = column.field
    shapes: Sequence[Shape] | Mapping[str, Sequence[Shape]] = field.layout.shapes
    if not isinstance(shapes, Mapping):
        return shapes
    for spec, field_shapes in shapes.items():
        if path_matches(parse_path(spec), field.path):
            return field_shapes
    advice = f"Pick the entry that it follows, for example shapes=sampler.shapes[{next(iter(shapes))!r}]."
    raise field.error(f"shapes has entries for {list(shapes)} only", advice=advice, verb="pad")


def static_shapes_of(column: Column, axes: tuple[int, ...]) -> Sequence[Shape]:
    """The static shapes over `axes`. The layout may give them over those, or over all axes."""
    shapes = declared_shapes(column)
    if len(shapes[0]) == len(axes):
        return shapes
    if len(shapes[0]) == column.rank:
        return [tuple(shape[axis] for axis in axes) for shape in shapes]
    problem = f"the static shape {shapes[0]} does not have one length for each of {len(axes)} axes"
    raise column.field.error(problem, column.descriptions(), verb="pad")


def _fitting_entries(column: Column) -> list[int]:
    """The positions of the static shapes that hold every sample. Raises if there is none."""
    axes = column.absolute_axes(column.field.layout.axes)
    shapes = static_shapes_of(column, axes)
    largest, _ = column_extents(column)
    entries = [entry for entry, shape in enumerate(shapes) if _holds(shape, largest, axes)]
    if not entries:
        raise _too_large(column, shapes, axes)
    return entries


def _holds(static_shape: Shape, sample_shape: Shape, axes: tuple[int, ...]) -> bool:
    return all(sample_shape[axis] <= length for axis, length in zip(axes, static_shape))


def _too_large(column: Column, shapes: Sequence[Shape], axes: tuple[int, ...]) -> BatchError:
    descriptions = column.descriptions()
    for item, sample_shape in enumerate(column.shapes):
        if any(_holds(shape, sample_shape, axes) for shape in shapes):
            descriptions[item] = ""
    problem = "a sample is larger than every static shape"
    if not any(descriptions):
        problem = "no static shape holds them all"
        descriptions = column.descriptions()

    if isinstance(declared_shapes(column), Shapes):
        advice = (
            "The shapes were planned for smaller sizes. Give the sizes after any resize:\n"
            "  sizes=ab.find_sizes(dataset, load_all=True)"
        )
    else:
        largest, _ = column_extents(column)
        needed = tuple(largest[axis] for axis in axes)
        fix = column.field.fix(column.field.layout, shapes=(*shapes, needed))
        advice = f"Resize such samples, or add a shape:\n{fix}"
    return column.field.error(problem, descriptions, advice, verb="pad")
