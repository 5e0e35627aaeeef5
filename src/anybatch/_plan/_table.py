"""Checking the sizes that users give, and laying them out with one row for each axis.

Users give `[N]` lengths, `[N, D]` shapes, or a mapping of either. The planner wants one array, so the fields' axes
are stacked, and a `SizeSchema` remembers which rows are whose:

    >>> schema, columns = read_size_table({"image": [(40, 50), (30, 20)], "boxes": [7, 2]})
    >>> columns.tolist()
    [[40, 30], [50, 20], [7, 2]]
    >>> schema.as_given(columns[:, 0].tolist())
    {'image': (40, 50), 'boxes': 7}
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from anybatch._core import Array, BatchError, first_few

Sizes: TypeAlias = ArrayLike | Mapping[Any, ArrayLike]
Multiples: TypeAlias = int | Sequence[int] | Mapping[Any, int | Sequence[int]]

RowNamer: TypeAlias = Callable[[Sequence[int]], str]
"""How an error names rows of a table."""

Integers = TypeVar("Integers", int, Array)

LONGEST_AXIS = 2**32 - 1


def name_dataset_indices(rows: Sequence[int]) -> str:
    noun = "index" if len(rows) == 1 else "indices"
    return f"dataset {noun} {first_few(rows)}"


@dataclass(frozen=True)
class SizeField:
    """Where one field's axes lie in a table. `flat` fields were given as `[N]`, not `[N, 1]`."""

    name: Hashable
    axes: slice
    flat: bool

    @property
    def ndim(self) -> int:
        return int(self.axes.stop - self.axes.start)


@dataclass(frozen=True)
class SizeSchema:
    """The fields of a table. Its methods take shapes as `[axes, n]`.

    `named` says that the sizes were a mapping. Otherwise there is one field, whose name is None.
    """

    fields: tuple[SizeField, ...]
    named: bool

    def volumes(self, shapes: Array) -> list[Array]:
        """Each field's number of elements, in floats, which cannot overflow."""
        return [shapes[field.axes].prod(axis=0, dtype=np.float64) for field in self.fields]

    def elements(self, shapes: Array) -> Array:
        """The number of elements in all fields together."""
        first, *others = self.volumes(shapes)
        return sum(others, first)

    def as_given(self, shape: Sequence[object] | Array) -> Any:
        """One value an axis, arranged like an entry of the user's sizes: a number, a tuple or a dict."""
        entries = {}
        for field in self.fields:
            lengths = shape[field.axes]
            entries[field.name] = lengths[0] if field.flat else tuple(lengths)
        return entries if self.named else entries[None]

    def per_axis(self, value: Multiples, option: str, *, default: int | None) -> Array:
        """Spread an option given for all axes, by axis or by field over the axes of the table."""
        names = [field.name for field in self.fields]
        if isinstance(value, Mapping):
            if not self.named:
                raise ValueError(f"{option} names fields, but sizes is one table and has none.")
            unknown = [repr(name) for name in value if name not in names]
            if unknown:
                raise ValueError(f"{option} names {first_few(unknown)}, but the sizes are those of {names}.")
        spread: list[int] = []
        for field in self.fields:
            given = value.get(field.name, default) if isinstance(value, Mapping) else value
            if given is None:
                raise ValueError(f"{option} has no entry for {field.name!r}. Give one for each of {names}.")
            entry = np.asarray(given)
            if entry.dtype.kind not in "iu" or entry.shape not in ((), (field.ndim,)) or entry.min() < 1:
                raise ValueError(
                    f"{option} takes a positive integer, or one for each of the {field.ndim} axes"
                    f"{_of_field(field.name)}; got {given!r}."
                )
            spread += np.broadcast_to(entry, field.ndim).tolist()
        return np.array(spread, dtype=np.int64)


def read_size_table(sizes: Sizes, name_rows: RowNamer = name_dataset_indices) -> tuple[SizeSchema, Array]:
    """Check `[N]`, `[N, D]` or a mapping of either, and copy it to `[axes, N]` in a narrow type."""
    given: dict[Hashable, ArrayLike] = dict(sizes) if isinstance(sizes, Mapping) else {None: sizes}
    if not given:
        raise BatchError("sizes is an empty mapping. Give at least one field: {'image': [(480, 640), ...]}")
    tables = {name: _read_field(name, table, name_rows) for name, table in given.items()}
    if len({len(table) for table in tables.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(table):,}" for name, table in tables.items())
        raise BatchError(f"Every field of sizes needs one row a sample, but {lengths}.")

    fields: list[SizeField] = []
    axes: list[Array] = []
    for name, table in tables.items():
        first_axis = len(axes)
        axes.extend(table.reshape(len(table), -1).T)
        fields.append(SizeField(name, slice(first_axis, len(axes)), flat=table.ndim == 1))
    longest = max(int(axis.max()) for axis in axes)
    columns = np.empty((len(axes), len(axes[0])), _narrowest_dtype(longest))
    for column, axis in zip(columns, axes):
        column[:] = axis
    return SizeSchema(tuple(fields), named=isinstance(sizes, Mapping)), columns


def ceil_div(dividend: Integers, divisor: Integers | int) -> Integers:
    """Division that rounds up. An array must have a signed dtype."""
    return -(-dividend // divisor)


def round_up_sizes(columns: Array, multiples: Array) -> Array:
    """Round each axis up to its own multiple."""
    if (multiples == 1).all():
        return columns
    longest = 0
    for length, multiple in zip(columns.max(axis=1).tolist(), multiples.tolist()):
        longest = max(longest, ceil_div(length, multiple) * multiple)
    if longest > LONGEST_AXIS:
        raise ValueError(f"multiple_of rounds an axis up to {longest:,}; the limit is {LONGEST_AXIS:,}.")
    rounded = np.empty(columns.shape, _narrowest_dtype(longest))
    for out, column, multiple in zip(rounded, columns, multiples):
        out[:] = ceil_div(column.astype(np.int64), multiple) * multiple
    return rounded


def distinct_shapes(columns: Array) -> tuple[Array, Array]:
    """The different shapes as `[axes, n]`, in lexical order, and the position of each sample's among them."""
    order = np.lexsort(columns[::-1])
    ordered = columns.take(order, axis=1)
    differs_from_previous = np.append(True, (ordered[:, 1:] != ordered[:, :-1]).any(axis=0))
    shape_of_sample = np.empty(len(order), np.intp)
    shape_of_sample[order] = differs_from_previous.cumsum() - 1
    return ordered[:, differs_from_previous], shape_of_sample


def _narrowest_dtype(longest: int) -> type[np.uint16 | np.uint32]:
    # NumPy sorts 16-bit keys by radix, several times faster than wider ones.
    return np.uint16 if longest < 2**16 else np.uint32


def _of_field(name: Hashable) -> str:
    return "" if name is None else f" of {name!r}"


def _read_field(name: Hashable, given: ArrayLike, name_rows: RowNamer) -> Array:
    """One field's sizes as an array, `[N]` or `[N, D]`."""
    what = f"The sizes{_of_field(name)}"
    expected = "Give one length a sample, [N], or one shape a sample, [N, D]."
    try:
        table = np.asarray(given)
    except ValueError as error:
        raise BatchError(f"{what} do not all have the same number of axes. {expected}") from error
    if table.ndim not in (1, 2):
        found = f"have shape {table.shape}" if table.ndim else f"are a {type(given).__name__}"
        raise BatchError(f"{what} {found}. {expected}")
    if table.size == 0:
        raise BatchError(f"{what} are empty, so there is nothing to batch. {expected}")
    if table.dtype.kind == "O" and all(isinstance(size, (int, float)) for size in table.flat):
        table = table.astype(np.float64)
    if table.dtype.kind not in "iuf":
        raise BatchError(f"{what} must be integers, but they are {table.dtype}. {expected}")

    def refuse(problem: str, invalid: Array, hint: str = "") -> None:
        if invalid.any():
            rows = np.flatnonzero(invalid.reshape(len(table), -1).any(axis=1)).tolist()
            raise BatchError(
                f"{what} are {problem} at {name_rows(rows)}; the first is {table[rows[0]].tolist()}.{hint}"
            )

    refuse("negative", table < 0)
    if table.dtype.kind == "f":
        refuse("NaN or infinite", ~np.isfinite(table))
        refuse(
            "fractional",
            table != table.round(),
            "\nCount frames or samples, not seconds: np.ceil(seconds * rate).astype(int)"
            "\nFor resized images, round as the transform does. With anybatch's Resize: resize.output_size(sizes)",
        )
    if table.dtype.itemsize >= 4:
        refuse(f"above the limit of {LONGEST_AXIS:,}", table > np.float64(LONGEST_AXIS))
    return table
