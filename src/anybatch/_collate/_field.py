"""One field across the samples of a batch, in the two forms that the pipeline hands on.

    samples   [{"ids": [5]}, {"ids": [6, 7]}]
    Field     path=("ids",), values=[[5], [6, 7]], layout=Pad()       from `_structure.py`
    Column    shapes=[(1,), (2,)], dtype="int64", flat=[5, 6, 7]      from `_read.py`

A field also words its own errors, because it knows its path, its samples' indices and the user's collator.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from anybatch._backends import Backend, NativeArray, Shape, backend_of, get_backend
from anybatch._collate._layouts import Drop, Keep, Layout, Nested, Pack, Pad, Stack, to_source
from anybatch._collate._rules import FieldHint, LayoutRules
from anybatch._collate._values import COLOUR_MODES, is_object_array, kind_of
from anybatch._core import Array, BatchError, Path, Tree, first_few, format_path, parse_path

NUMPY_BACKEND = get_backend("numpy")
MAX_LIST_DEPTH = 8
"""How far nested lists are followed where nothing else would stop at one that contains itself."""

_NO_RULES = LayoutRules({}, {})
_RUN_THE_DOCTOR = "To find every such sample and its cause: print(anybatch.doctor(dataset))"
_MAX_EXAMPLES = 4


@dataclass(slots=True)
class SampleOrigin:
    """Where the samples came from: their batch positions and, if the loader gives them, their dataset indices.

    The methods take `items`, which count the samples that are left after `skip_none` and `Flatten()`.
    """

    positions: Sequence[int]
    indices: Sequence[Hashable] | None
    fillers: frozenset[int] = frozenset()
    """The batch positions of repeated samples, which only give a rank something to do."""

    def name(self, items: Sequence[int]) -> str:
        """Such as "batch items 0, 3" or "dataset index 17"."""
        # The crops of one dataset item share its position, and are named once.
        by_position = {self.positions[item]: item for item in items}
        many = len(by_position) > 1
        if self.indices is None:
            noun = "batch items" if many else "batch item"
            return f"{noun} {first_few(list(by_position))}"
        noun = "dataset indices" if many else "dataset index"
        return f"{noun} {first_few([self.indices[item] for item in by_position.values()])}"

    def name_one(self, item: int) -> str:
        if self.indices is None:
            return self.name([item])
        return f"{self.name([item])} (batch item {self.positions[item]})"

    def select(self, items: Sequence[int]) -> "SampleOrigin":
        """The origin of some of these samples, which may repeat."""
        indices = self.indices
        if indices:
            indices = [indices[item] for item in items]
        return SampleOrigin([self.positions[item] for item in items], indices, self.fillers)


class _HasFields(Protocol):
    fields: list["Field"]


@dataclass(slots=True)
class Field:
    """The values that the samples have at one path."""

    path: Path
    values: list[Tree]
    """One for each sample. `MISSING` stands for a key that a sample lacks."""
    layout: Any
    """A `Layout`, or None until the default is chosen. Each stage knows which class it has been handed."""
    origin: SampleOrigin
    hint: FieldHint | None = None
    rules: LayoutRules = _NO_RULES
    walk: Callable[[], _HasFields | None] | None = None
    """A weak reference to the structure of the samples. A cycle would keep them alive after their batch."""
    shape_without_objects: Shape | None = None
    """Its shape in a sample that has no objects, if types say that it has an entry for each object."""

    @property
    def written(self) -> Layout | None:
        """The layout that the user wrote for this field."""
        return self.rules.written(self.path)

    @property
    def own_layout(self) -> Any:
        """The layout without what a loader has added to it for its plan. A fix starts from this."""
        if isinstance(self.written, type(self.layout)):
            return self.written
        if isinstance(self.layout, Pad):
            return Pad()
        return self.layout

    @property
    def options(self) -> Mapping[str, object]:
        """The collator's options that are not at their defaults."""
        return self.rules.arguments.options

    @property
    def empty(self) -> Shape | None:
        """The shape that stands in for a missing value, if one may be missing."""
        return getattr(self.layout, "empty", None) or self.shape_without_objects

    @property
    def can_keep(self) -> bool:
        """Whether the loader can hand over a list of arrays of different shapes."""
        return self.rules.arguments.loader not in ("tensorflow", "padded")

    @property
    def can_add_keys(self) -> bool:
        """Whether the batch can gain a mask or offsets."""
        return self.rules.arguments.loader != "padded"

    def all_fields(self) -> Sequence["Field"]:
        """All fields of the samples, including this one."""
        structure = self.walk() if self.walk else None
        if structure is None:
            return [self]
        return structure.fields

    def fix(self, layout: Layout | None = None, **changes: Any) -> str:
        """A collator to paste, with another layout for this field or with changes to its own."""
        return self.fix_all({self.path: replace(layout or self.own_layout, **changes)})

    def fix_all(self, changed: Mapping[Path, Layout]) -> str:
        """A collator to paste: the user's own, with these layouts."""
        # Nothing inside a kept or dropped value is a field, so a layout for it would match nothing.
        opaque = [path for path, layout in changed.items() if isinstance(layout, (Keep, Drop))]
        layouts = {}
        for spec, layout in self.rules.user_layouts.items():
            path = parse_path(spec)
            if not any(outer != path and path[: len(outer)] == outer for outer in opaque):
                layouts[path] = layout
        layouts.update(changed)

        entries = ", ".join(f"{to_source(format_path(path))}: {layout!r}" for path, layout in layouts.items())
        if self.rules.arguments.loader:
            return f"  layouts={{{entries}}}"
        options = "".join(f", {name}={to_source(value)}" for name, value in self.options.items())
        return f"  Collate({{{entries}}}{options})"

    def error(
        self,
        problem: str,
        descriptions: Sequence[str] = (),
        advice: str = "",
        *,
        verb: str = "batch",
        bad_data: bool = False,
        group_by: Sequence[Hashable] = (),
    ) -> BatchError:
        """The error for this field: "Cannot <verb> <path>: <problem>.", some samples, then the advice.

        Args:
            descriptions: One for each sample. A sample whose description is "" is not shown.
            bad_data: Whether the data is wrong, rather than the options. The error then points to the doctor.
            group_by: For each sample, the property in which all should agree. Samples from the smallest
                group are shown first, so that they appear even if all sizes differ too.
        """
        name = repr(format_path(self.path)) if self.path else "the samples"
        lines = [f"Cannot {verb} {name}: {problem}."]
        lines += self._offenders(descriptions, group_by or descriptions)
        if advice:
            lines.append(advice)
        if bad_data:
            lines.append(_RUN_THE_DOCTOR)
        return BatchError("\n".join(lines))

    def _offenders(self, seen: Sequence[str], by: Sequence[Hashable]) -> list[str]:
        """One line for each of the rarest descriptions in `seen`, and one for the commonest to compare with."""
        counts = Counter(text for text in seen if text)
        group_sizes = Counter(by)
        group_of = dict(zip(seen, by))
        smallest_first = sorted(group_sizes, key=group_sizes.__getitem__)
        rank_of = {group: rank for rank, group in enumerate(smallest_first)}
        shown = sorted(counts, key=lambda text: (rank_of[group_of[text]], counts[text]))
        if len(shown) > _MAX_EXAMPLES:
            shown = [*shown[: _MAX_EXAMPLES - 1], shown[-1]]

        lines = []
        for text in shown:
            items = [item for item, other in enumerate(seen) if other == text]
            if len(items) > 1:
                lines.append(f"  {self.origin.name(items)}: {text}")
            else:
                lines.append(f"  {self.origin.name_one(items[0])}: {text}")
        hidden = counts.total() - sum(counts[text] for text in shown)
        if hidden:
            lines.append(f"  and {hidden:,} more")
        return lines


@dataclass(slots=True)
class Column:
    """A field's values as arrays of one dtype and rank: one array each in `arrays`, or all elements in `flat`.

    In a `tf.data` graph it has neither, and one shape, with None for each length that is not yet known.
    """

    field: Field
    shapes: list[Shape]
    dtype: str
    arrays: list[NativeArray] | None = None
    flat: Array | None = None
    backend: Backend = NUMPY_BACKEND
    """The library that `arrays` belong to."""
    framework: str | None = None
    """The library that the samples used, if any."""
    native: bool = False
    """Whether the arrays must stay in their library, to keep their device or their gradient."""
    role: str | None = None
    """What the samples' type says that they are: "image", "mask" or "boxes"."""
    channel_axis: int | None = None
    levels: list[list[int]] | None = None
    """The lengths at each level of nested lists, if the lists within one sample differ in length."""
    numbers: bool = False
    """Whether each sample is one Python or NumPy number."""

    @property
    def rank(self) -> int:
        return len(self.shapes[0])

    def samples(self) -> list[NativeArray]:
        """One array for each sample: in NumPy, unless the column is native."""
        if self.arrays is not None:
            if self.native:
                return self.arrays
            return self.backend.to_numpy_all(self.arrays)
        assert self.flat is not None
        ends = np.cumsum([prod(shape) for shape in self.shapes[:-1]], dtype=np.int64)
        return [part.reshape(shape) for part, shape in zip(np.split(self.flat, ends), self.shapes)]

    def descriptions(self) -> list[str]:
        """Each sample's dtype and shape, for an error message."""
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
        """The axes that its layout lets vary, or None if the layout does not say."""
        layout = self.field.layout
        if isinstance(layout, (Pack, Nested)):
            return self.absolute_axes([layout.axis])
        if not isinstance(layout, Pad):
            return ()
        if layout.axes is None:
            return None
        return self.absolute_axes(layout.axes)

    def absolute_axes(self, axes: Any) -> tuple[int, ...]:
        """A layout's axes, which may be negative, counted from 0."""
        rank = self.rank
        if all(-rank <= axis < rank for axis in axes):
            absolute = tuple([axis % rank for axis in axes])
            if len(set(absolute)) == len(absolute):
                return absolute
        problem = (
            f"{tuple(axes)} are not distinct axes of a sample with {rank} (the batch axis is not counted)"
        )
        advice = ""
        if not rank:
            advice = f"It is one number a sample, so stack it:\n{self.field.fix(Stack())}"
        raise self.field.error(problem, self.descriptions(), advice)


def column_extents(column: Column) -> tuple[Shape, tuple[int, ...]]:
    """The largest length along each axis, and the axes along which the samples differ."""
    shapes = column.shapes
    if shapes[0] == shapes[-1] and shapes.count(shapes[0]) == len(shapes):
        return tuple(shapes[0]), ()
    lengths = list(zip(*shapes))
    largest = tuple(map(max, lengths))
    ragged = [axis for axis, longest in enumerate(largest) if min(lengths[axis]) < longest]
    return largest, tuple(ragged)


def empty_shape_like(shape: Shape) -> Shape:
    """The shape of a sample with no entries: (0, 4) for boxes, and (0, 0, 0) for a stack of masks."""
    if len(shape) in (1, 2):
        return (0, *shape[1:])
    return (0,) * len(shape)


class _ValueSummary(NamedTuple):
    shape: Shape
    dtype: str
    role: str | None = None


def approximate_column(field: Field) -> Column:
    """A column with likely shapes and no data, to word a fix for a field that could not be read.

    The value of the highest rank stands for the field. Values of any other rank count as empty.
    """
    summaries = [_summarize(value) for value in field.values]
    non_empty = [summary for summary in summaries if 0 not in summary.shape]
    shape, dtype, role = max(non_empty or summaries, key=lambda summary: len(summary.shape))
    if field.hint and field.hint.empty and 0 in shape:
        shape = field.hint.empty
        dtype = field.hint.dtype or dtype

    shapes = []
    for summary in summaries:
        if len(summary.shape) == len(shape) and 0 not in summary.shape:
            shapes.append(summary.shape)
        else:
            shapes.append(empty_shape_like(shape))
    return Column(field, shapes, getattr(field.layout, "dtype", None) or dtype, role=role)


def _summarize(value: Tree) -> _ValueSummary:
    """Of nested lists, only the first entries are read."""
    lengths: Shape = ()
    while len(lengths) < MAX_LIST_DEPTH and (kind_of(value) in ("list", "tuple") or is_object_array(value)):
        lengths += (len(value),)
        if not len(value):
            return _ValueSummary(lengths, "float32")
        value = value[0]
    if kind_of(value) == "picture":
        role = "image" if value.mode in COLOUR_MODES else None
        pixel = np.asarray(value.crop((0, 0, 1, 1)))
        return _ValueSummary((*lengths, value.height, value.width, *pixel.shape[2:]), pixel.dtype.name, role)
    if backend := backend_of(value):
        return _ValueSummary((*lengths, *value.shape), backend.dtype_name(value), backend.role(value))
    if kind_of(value) == "number":
        return _ValueSummary(lengths, {bool: "bool", int: "int64"}.get(type(value), "float64"))
    return _ValueSummary((0,), "float32")
