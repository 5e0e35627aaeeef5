"""The shape that a field is padded to: multiples and static shapes."""

from collections.abc import Mapping, Sequence
from math import prod

from anybatch._backends import Shape
from anybatch._collate._column import Column
from anybatch._collate._layouts import Pad
from anybatch._core import Shapes, parse_path, path_matches

_SIZES_ARE_OFF = (
    "The shapes were planned for smaller sizes. Give the sizes after any resize:\n"
    "  sizes=ab.find_sizes(dataset, load_all=True)"
)


def extents(column: Column) -> tuple[Shape, tuple[int, ...]]:
    """The largest length along each axis, and the axes along which the samples differ."""
    shapes = column.shapes
    if shapes[0] == shapes[-1] and shapes.count(shapes[0]) == len(shapes):
        return tuple(shapes[0]), ()
    lengths = list(zip(*shapes))
    largest = tuple(map(max, lengths))
    return largest, tuple(axis for axis, most in enumerate(largest) if min(lengths[axis]) < most)


def target_shape(column: Column, largest: Shape, axes: tuple[int, ...], entry: int | None) -> Shape:
    """The padded shape of one sample. `entry` is the static shape that the batch as a whole has chosen."""
    layout: Pad = column.field.layout
    target = list(largest)
    if layout.shapes is not None:
        shapes = static_shapes_of(column, axes)
        if isinstance(declared_shapes(column), Shapes):
            assert entry is not None
            chosen = shapes[entry]
        else:
            chosen = min((shapes[at] for at in _fitting(column)), key=prod)
        for axis, length in zip(axes, chosen):
            target[axis] = length
    if layout.multiple_of is not None:
        steps = (
            [layout.multiple_of] * len(axes) if isinstance(layout.multiple_of, int) else layout.multiple_of
        )
        for axis, step in zip(axes, steps):
            target[axis] = -(-target[axis] // step) * step
    return tuple(target)


def choose_entry(columns: list[Column], count: int) -> tuple[int | None, int]:
    """The first of a sampler's static shapes that fits every field, and the batch size that goes with it."""
    planned = [
        (c, s)
        for c in columns
        if getattr(c.field.layout, "shapes", None)
        if isinstance(s := declared_shapes(c), Shapes)
    ]
    if not planned:
        return None, count
    entries = sorted(set.intersection(*(set(_fitting(column)) for column, _ in planned)))
    column, shapes = planned[0]
    for entry in entries:
        if shapes.rows is None or shapes.rows[entry] >= count:
            return entry, count if shapes.rows is None else shapes.rows[entry]
    problem = f"none of the sampler's static shapes holds these {count} samples in all of their fields"
    advice = "Batch with the sampler that gave the shapes, and give it the sizes that the dataset returns."
    raise column.field.fault(problem, column.seen(), advice, verb="pad")


def declared_shapes(column: Column) -> Sequence[Shape]:
    field = column.field
    shapes = field.layout.shapes
    if not isinstance(shapes, Mapping):
        return shapes  # type: ignore[no-any-return]
    for spelling, own in shapes.items():
        if path_matches(parse_path(spelling), field.path):
            return own  # type: ignore[no-any-return]
    advice = f"Pick the entry that it follows, for example shapes=sampler.shapes[{next(iter(shapes))!r}]."
    raise field.fault(f"shapes has entries for {list(shapes)} only", advice=advice, verb="pad")


def static_shapes_of(column: Column, axes: tuple[int, ...]) -> Sequence[Shape]:
    """The static shapes over `axes`. They may be given over those, or over all axes."""
    shapes = declared_shapes(column)
    if len(shapes[0]) == len(axes):
        return shapes
    if len(shapes[0]) == len(column.shapes[0]):
        return [tuple(shape[axis] for axis in axes) for shape in shapes]
    problem = f"the static shape {shapes[0]} does not have one length for each of {len(axes)} axes"
    raise column.field.fault(problem, column.seen(), verb="pad")


def _fitting(column: Column) -> list[int]:
    axes = column.absolute_axes(column.field.layout.axes)
    shapes = static_shapes_of(column, axes)

    def holding(sample: Shape) -> list[int]:
        return [at for at, shape in enumerate(shapes) if all(sample[a] <= n for a, n in zip(axes, shape))]

    if fitting := holding(extents(column)[0]):
        return fitting
    seen = ["" if holding(shape) else text for shape, text in zip(column.shapes, column.seen())]
    problem = "a sample is larger than every static shape" if any(seen) else "no static shape holds them all"
    needed = tuple(extents(column)[0][axis] for axis in axes)
    advice = _SIZES_ARE_OFF
    if not isinstance(declared_shapes(column), Shapes):
        fix = column.field.fix(column.field.layout, shapes=(*shapes, needed))
        advice = f"Resize such samples, or add a shape:\n{fix}"
    raise column.field.fault(problem, seen if any(seen) else column.seen(), advice, verb="pad")
