"""Sizes as users give them, checked and laid out one row an axis."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from anybatch._core import Array, BatchError, first_few

Sizes: TypeAlias = ArrayLike | Mapping[Any, ArrayLike]
Multiples: TypeAlias = int | Sequence[int] | Mapping[Any, int | Sequence[int]]

Naming: TypeAlias = Callable[[Sequence[int]], str]
"""How an error names rows of a table."""

LONGEST_AXIS = 2**32 - 1


def dataset_indices(rows: Sequence[int]) -> str:
    return f"dataset {'index' if len(rows) == 1 else 'indices'} {first_few(rows)}"


@dataclass(frozen=True)
class Field:
    """Where one field's axes lie in a table. `flat` fields were given as `[N]`, not `[N, 1]`."""

    name: Hashable
    axes: slice
    flat: bool

    @property
    def ndim(self) -> int:
        return int(self.axes.stop - self.axes.start)


@dataclass(frozen=True)
class Schema:
    """The fields of a table. Its methods take shapes as `[axes, n]`."""

    fields: tuple[Field, ...]
    named: bool

    def volumes(self, shapes: Array) -> list[Array]:
        """Each field's number of elements, in floats, which cannot overflow."""
        return [shapes[field.axes].prod(axis=0, dtype=np.float64) for field in self.fields]

    def elements(self, shapes: Array) -> Array:
        first, *others = self.volumes(shapes)
        return sum(others, first)

    def as_given(self, shape: Sequence[Any] | Array) -> Any:
        """One value an axis, arranged like an entry of the user's sizes: a number, a tuple or a dict."""
        entries = {f.name: shape[f.axes][0] if f.flat else tuple(shape[f.axes]) for f in self.fields}
        return entries if self.named else entries[None]

    def per_axis(self, value: Multiples, option: str, *, default: int | None) -> Array:
        """Spread an option given for all axes, by axis or by field over the axes of the table."""
        names = [field.name for field in self.fields]
        if isinstance(value, Mapping):
            if not self.named:
                raise ValueError(f"{option} names fields, but sizes is one table and has none.")
            if unknown := [repr(name) for name in value if name not in names]:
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
                    f"{_of(field.name)}; got {given!r}."
                )
            spread += np.broadcast_to(entry, field.ndim).tolist()
        return np.array(spread, dtype=np.int64)


def read_table(sizes: Sizes, naming: Naming = dataset_indices) -> tuple[Schema, Array]:
    """Check `[N]`, `[N, D]` or a mapping of either, and copy it to `[axes, N]` in a narrow type."""
    named = isinstance(sizes, Mapping)
    given = dict(sizes) if isinstance(sizes, Mapping) else {None: sizes}
    if not given:
        raise BatchError("sizes is an empty mapping. Give at least one field: {'image': [(480, 640), ...]}")
    tables = {name: _checked(name, table, naming) for name, table in given.items()}
    if len({len(table) for table in tables.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(table):,}" for name, table in tables.items())
        raise BatchError(f"Every field of sizes needs one row a sample, but {lengths}.")
    fields: list[Field] = []
    rows: list[Array] = []
    for name, table in tables.items():
        axes = list(table.reshape(len(table), -1).T)
        fields.append(Field(name, slice(len(rows), len(rows) + len(axes)), flat=table.ndim == 1))
        rows += axes
    columns = np.empty((len(rows), len(rows[0])), _narrow(max(int(row.max()) for row in rows)))
    for column, row in zip(columns, rows):
        column[:] = row
    return Schema(tuple(fields), named), columns


def round_up(columns: Array, multiples: Array) -> Array:
    if (multiples == 1).all():
        return columns
    longest = max(-(-int(top) // int(step)) * int(step) for top, step in zip(columns.max(axis=1), multiples))
    if longest > LONGEST_AXIS:
        raise ValueError(f"multiple_of rounds an axis up to {longest:,}; the limit is {LONGEST_AXIS:,}.")
    rounded = np.empty(columns.shape, _narrow(longest))
    for out, column, step in zip(rounded, columns, multiples):
        out[:] = -(-column.astype(np.int64) // step) * step
    return rounded


def distinct(columns: Array) -> tuple[Array, Array]:
    """The different shapes as `[axes, n]`, in lexical order, and the position of each sample's among them."""
    order = np.lexsort(columns[::-1])
    ordered = columns.take(order, axis=1)
    first = np.append(True, (ordered[:, 1:] != ordered[:, :-1]).any(axis=0))
    which = np.empty(len(order), np.intp)
    which[order] = first.cumsum() - 1
    return ordered[:, first], which


def _narrow(longest: int) -> type[np.unsignedinteger[Any]]:
    # NumPy sorts 16-bit keys by radix, several times faster than wider ones.
    return np.uint16 if longest < 2**16 else np.uint32


def _of(name: Hashable) -> str:
    return "" if name is None else f" of {name!r}"


def _checked(name: Hashable, given: ArrayLike, naming: Naming) -> Array:
    what = f"The sizes{_of(name)}"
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
    faults = [("negative", table < 0, "")]
    if table.dtype.kind == "f":
        hint = (
            "\nCount frames or samples, not seconds: np.ceil(seconds * rate).astype(int)"
            "\nFor resized images, round as the transform does. With anybatch's Resize: resize.output_size(sizes)"
        )
        faults += [("NaN or infinite", ~np.isfinite(table), ""), ("fractional", table != table.round(), hint)]
    if table.dtype.itemsize >= 4:
        faults.append((f"above the limit of {LONGEST_AXIS:,}", table > np.float64(LONGEST_AXIS), ""))
    for fault, found_at, hint in faults:
        if found_at.any():
            rows = np.flatnonzero(found_at.reshape(len(table), -1).any(axis=1))
            raise BatchError(
                f"{what} are {fault} at {naming(rows.tolist())}; "
                f"the first is {table[rows[0]].tolist()}.{hint}"
            )
    return table
