"""A field's samples as arrays of one dtype and rank."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from anybatch._backends import Backend, Shape, backend_of, get_backend
from anybatch._collate._containers import holds_objects
from anybatch._collate._field import Field
from anybatch._collate._kinds import kind_of
from anybatch._collate._layouts import Nested, Pack, Pad, Stack
from anybatch._core import Array

COLOUR_MODES = frozenset({"RGB", "RGBA", "RGBX", "RGBa", "CMYK", "YCbCr", "LAB", "HSV"})
_NUMPY = get_backend("numpy")


@dataclass(slots=True)
class Column:
    """A field's samples, either as one array each in `arrays` or as all their elements in `flat`.

    In a `tf.data` graph it has neither, and one shape, with None for each length that is not yet known.
    """

    field: Field
    shapes: list[Shape]
    dtype: str
    arrays: list[Any] | None = None
    flat: Array | None = None
    backend: Backend = _NUMPY
    """The library that `arrays` belong to."""
    framework: str | None = None
    """The library that the samples used, if any."""
    native: bool = False
    """Whether the arrays must stay in their library, for their device or gradient."""
    role: str | None = None
    """What the samples' type says that they are: "image", "mask" or "boxes"."""
    channel_axis: int | None = None
    levels: list[list[int]] | None = None
    """The lengths at each level of nested lists that do not fill their own shapes."""
    numbers: bool = False

    @property
    def rank(self) -> int:
        return len(self.shapes[0])

    @property
    def from_lists(self) -> bool:
        return self.flat is not None

    def samples(self) -> list[Any]:
        """One array a sample: in NumPy, unless the column is native."""
        if self.arrays is not None:
            return self.arrays if self.native else self.backend.to_numpy_all(self.arrays)
        assert self.flat is not None
        parts = np.split(self.flat, np.cumsum([prod(shape) for shape in self.shapes[:-1]], dtype=np.int64))
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes)]

    def seen(self) -> list[str]:
        return [f"{self.dtype} {tuple(shape)}" for shape in self.shapes]

    def ragged_axes(self) -> tuple[int, ...]:
        """The axes along which the samples differ, or in a graph may differ."""
        ragged = []
        for axis, lengths in enumerate(zip(*self.shapes)):
            uneven_lists = self.levels is not None and len(set(self.levels[axis])) > 1
            if uneven_lists or None in lengths or len(set(lengths)) > 1:
                ragged.append(axis)
        return tuple(ragged)

    def declared_axes(self) -> tuple[int, ...] | None:
        """The axes that its layout lets vary, or None if it does not say."""
        layout = self.field.layout
        if isinstance(layout, (Pack, Nested)):
            return self.absolute_axes([layout.axis])
        if not isinstance(layout, Pad):
            return ()
        return None if layout.axes is None else self.absolute_axes(layout.axes)

    def absolute_axes(self, axes: Any) -> tuple[int, ...]:
        """Axes as a user gave them, counted from the first."""
        rank = self.rank
        if all(-rank <= axis < rank for axis in axes) and len({axis % rank for axis in axes}) == len(axes):
            return tuple(axis % rank for axis in axes)
        problem = (
            f"{tuple(axes)} are not distinct axes of a sample with {rank} (the batch axis is not counted)"
        )
        advice = "" if rank else f"It is one number a sample, so stack it:\n{self.field.fix(Stack())}"
        raise self.field.fault(problem, self.seen(), advice)


def outline(field: Field) -> Column:
    """A column with no data, to word a fix for a field that could not be read. Odd samples count as empty."""
    found = [_outline_of(value) for value in field.values]
    telling = [entry for entry in found if 0 not in entry[0]] or found
    shape, dtype, role = max(telling, key=lambda entry: len(entry[0]))
    if field.hint and field.hint.empty and 0 in shape:
        shape, dtype = field.hint.empty, field.hint.dtype or dtype
    shapes = [own if len(own) == len(shape) and 0 not in own else empty_like(shape) for own, _, _ in found]
    return Column(field, shapes, getattr(field.layout, "dtype", None) or dtype, role=role)


def _outline_of(value: Any) -> tuple[Shape, str, str | None]:
    """A value's shape, dtype and role. Of nested lists, only the first entries are read."""
    lengths: list[int] = []
    while len(lengths) < 8 and (kind_of(value) in ("list", "tuple") or holds_objects(value)):
        lengths.append(len(value))
        if not len(value):
            return tuple(lengths), "float32", None
        value = value[0]
    if kind_of(value) == "picture":
        role = "image" if value.mode in COLOUR_MODES else None
        pixel = np.asarray(value.crop((0, 0, 1, 1)))
        return (*lengths, value.height, value.width, *pixel.shape[2:]), pixel.dtype.name, role
    if backend := backend_of(value):
        return (*lengths, *value.shape), backend.dtype_name(value), backend.role(value)
    if kind_of(value) == "number":
        return tuple(lengths), {bool: "bool", int: "int64"}.get(type(value), "float64"), None
    return (0,), "float32", None


def empty_like(shape: Shape) -> Shape:
    """The shape of a sample with no entries, such as (0, 4) for boxes."""
    return (0, *shape[1:]) if 0 < len(shape) < 3 else (0,) * len(shape)
