"""Other libraries' containers, as the plain ones that the collator walks. None of those libraries is imported.

a table of one row, or a Series with names, as the sample    a dict
a Series or a table of numbers, as a field                   an array
any of these, or a graph, with a layout for a key inside     a dict
an array of objects, as Arrow gives for nested lists         a list
"""

from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np

from anybatch._core import Array, cast_exactly

_SORTS = {
    ("pandas", "Series"): "series",
    ("pandas", "DataFrame"): "table",
    ("pyarrow", "Table"): "table",
    ("pyarrow", "RecordBatch"): "table",
    ("polars", "DataFrame"): "table",
    ("torch_geometric", "BaseData"): "graph",
}


@cache
def _sort_of(kind: type) -> str | None:
    for base in kind.__mro__:
        if sort := _SORTS.get((str(base.__module__).partition(".")[0], base.__name__)):
            return sort
    return None


def container_of(value: object) -> str | None:
    """ "series", "table", "graph" or None."""
    kind: type = type(value)
    return _sort_of(kind)


def holds_objects(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "O" and value.ndim > 0


def is_nan(value: object) -> bool:
    """pandas writes NaN for a missing string or list."""
    return isinstance(value, (float, np.floating)) and value != value


def has_names(series: Any) -> bool:
    return len(series) > 0 and all(isinstance(label, str) for label in series.index)


def labels_of(value: Any) -> tuple[Hashable, ...]:
    """The names that an array made of a Series or a table would lose."""
    if container_of(value) == "series":
        return tuple(value.index) if has_names(value) else ()
    return tuple(getattr(value, "column_names", None) or value.columns)


def as_dict(value: Any) -> dict[Hashable, Any]:
    """A graph's attributes, a Series's entries or a table's columns. Raises ValueError if two share a name."""
    if container_of(value) == "graph":
        return dict(value.to_dict())
    names = tuple(value.index) if container_of(value) == "series" else labels_of(value)
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"it has two entries named {twice!r}")
    if container_of(value) == "series":
        return dict(zip(names, _values(value)))
    return {name: _values(value[name]) for name in names}


def rows_of(table: Any) -> list[dict[Hashable, Any]]:
    columns = as_dict(table)
    return [dict(zip(columns, row)) for row in zip(*columns.values())]


def as_array(value: Any) -> Array:
    """A Series as `[rows]` and a table as `[rows, columns]`. Raises ValueError rather than round an integer."""
    if container_of(value) == "series":
        return _values(value)
    columns = list(as_dict(value).values())
    if not columns or any(column.dtype.kind not in "biufc" for column in columns):
        return np.stack(columns, 1, dtype=object) if columns else np.zeros((len(value), 0), object)
    common = np.result_type(*columns).name
    return np.stack([cast_exactly(column, common) for column in columns], 1)


def _values(column: Any) -> Array:
    """One column in its own dtype. With gaps it holds Python's objects: NumPy would make integers floats."""
    if not hasattr(column, "iloc"):
        return _arrow_values(column) if hasattr(column, "to_pylist") else _polars_values(column)
    if isinstance(column.dtype, np.dtype):
        return column.to_numpy(object if column.dtype.kind in "mM" else None)  # type: ignore[no-any-return]
    if hasattr(column.dtype, "pyarrow_dtype"):
        return _arrow_values(column.array.__arrow_array__())
    if column.hasnans and column.dtype.kind != "f":
        return column.astype(object).to_numpy()  # type: ignore[no-any-return]
    return np.asarray(column)


def _arrow_values(column: Any) -> Array:
    chunks = getattr(column, "chunks", [column])
    floats = str(column.type) in ("halffloat", "float", "double")
    if not floats and any(map(_has_nulls, chunks)):
        return _objects(column.to_pylist())
    return np.asarray(column)


def _has_nulls(array: Any) -> bool:
    """Whether an Arrow array has a null at any depth."""
    if array.null_count:
        return True
    if hasattr(array, "storage"):
        return _has_nulls(array.storage)
    inner = array.flatten() if hasattr(array, "flatten") else []
    return any(map(_has_nulls, inner if isinstance(inner, list) else [inner]))


def _polars_values(column: Any) -> Array:
    if column.dtype.is_float() or (column.dtype.is_integer() and not column.null_count()):
        return np.asarray(column)
    return _objects(column.to_list())


def _objects(entries: list[Any]) -> Array:
    return np.fromiter(entries, object, len(entries))
