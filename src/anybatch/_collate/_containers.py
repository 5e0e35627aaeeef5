"""Converting the tables of pandas, Arrow and Polars, and PyG's graphs, to dicts and NumPy arrays.

None of those libraries is imported: their types are recognised by name. Their own conversions turn integers
into floats where a column has gaps or a table has mixed dtypes, so each column is converted by itself here.
`_unwrap.py` decides which conversion a field needs.
"""

from collections.abc import Hashable
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from anybatch._collate._values import NUMERIC_KINDS
from anybatch._core import Array, cast_exactly

ForeignContainer: TypeAlias = Any
"""A table, a column or a graph of a library that is not imported."""

_KIND_BY_CLASS = {
    ("pandas", "Series"): "series",
    ("pandas", "DataFrame"): "table",
    ("pyarrow", "Table"): "table",
    ("pyarrow", "RecordBatch"): "table",
    ("polars", "DataFrame"): "table",
    ("torch_geometric", "BaseData"): "graph",
}
# For Arrow, Polars and pandas: an attribute that identifies the library, and its call that lists the rows.
_CALLS_FOR_ROWS = {"to_pylist": "to_pylist()", "to_dicts": "to_dicts()", "iloc": 'to_dict("records")'}


def foreign_container_kind(value: object) -> str | None:
    """Which of another library's containers this is: "series", "table", "graph", or None."""
    value_type: type = type(value)
    return _kind_of_class(value_type)


@cache
def _kind_of_class(value_type: type) -> str | None:
    for base in value_type.__mro__:
        package = str(base.__module__).partition(".")[0]
        if kind := _KIND_BY_CLASS.get((package, base.__name__)):
            return kind
    return None


def refuse_table(dataset: object) -> None:
    """Raise if a dataset is a table. It has a length and can be indexed, but its indices give columns."""
    if foreign_container_kind(dataset) == "table":
        call = next(call for name, call in _CALLS_FOR_ROWS.items() if hasattr(type(dataset), name))
        raise TypeError(
            f"The dataset is a table, which is indexed by column. Pass its rows:\n  dataset.{call}"
        )


def has_names(series: ForeignContainer) -> bool:
    return len(series) > 0 and all(isinstance(label, str) for label in series.index)


def labels_of(value: ForeignContainer) -> tuple[Hashable, ...]:
    """The names that an array made of a Series or a table would lose."""
    if foreign_container_kind(value) != "series":
        return tuple(getattr(value, "column_names", None) or value.columns)
    if has_names(value):
        return tuple(value.index)
    return ()


def foreign_to_dict(value: ForeignContainer) -> dict[Hashable, Any]:
    """A graph's attributes, a Series's entries or a table's columns. Raises ValueError if two share a name."""
    kind = foreign_container_kind(value)
    if kind == "graph":
        return dict(value.to_dict())
    names = tuple(value.index) if kind == "series" else labels_of(value)
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"it has two entries named {repeated!r}")
    if kind == "series":
        return dict(zip(names, _column_to_numpy(value)))
    return {name: _column_to_numpy(value[name]) for name in names}


def rows_of(table: ForeignContainer) -> list[dict[Hashable, object]]:
    columns = foreign_to_dict(table)
    return [dict(zip(columns, row)) for row in zip(*columns.values())]


def as_array(value: ForeignContainer) -> Array:
    """A Series as `[rows]` and a table as `[rows, columns]`. Raises ValueError rather than round an integer."""
    if foreign_container_kind(value) == "series":
        return _column_to_numpy(value)
    columns = list(foreign_to_dict(value).values())
    if not columns:
        return np.zeros((len(value), 0), object)
    if any(column.dtype.kind not in NUMERIC_KINDS for column in columns):
        return np.stack(columns, 1, dtype=object)
    common = np.result_type(*columns).name
    return np.stack([cast_exactly(column, common) for column in columns], 1)


def _column_to_numpy(column: ForeignContainer) -> Array:
    """One column in its own dtype. With gaps it holds Python objects, since NumPy would make integers floats."""
    if hasattr(column, "iloc"):
        return _pandas_to_numpy(column)
    if hasattr(column, "to_pylist"):
        return _arrow_to_numpy(column)
    return _polars_to_numpy(column)


def _pandas_to_numpy(column: ForeignContainer) -> Array:
    array: Array
    if isinstance(column.dtype, np.dtype):
        is_time = column.dtype.kind in "mM"
        array = column.to_numpy(object if is_time else None)
    elif hasattr(column.dtype, "pyarrow_dtype"):
        array = _arrow_to_numpy(column.array.__arrow_array__())
    elif column.hasnans and column.dtype.kind != "f":
        array = column.astype(object).to_numpy()
    else:
        array = np.asarray(column)
    return array


def _arrow_to_numpy(column: ForeignContainer) -> Array:
    chunks = getattr(column, "chunks", [column])
    is_float = str(column.type) in ("halffloat", "float", "double")
    if not is_float and any(map(_has_nulls, chunks)):
        return _object_array(column.to_pylist())
    return np.asarray(column)


def _has_nulls(array: ForeignContainer) -> bool:
    """Whether an Arrow array has a null at any depth."""
    if array.null_count:
        return True
    if hasattr(array, "storage"):
        return _has_nulls(array.storage)
    if not hasattr(array, "flatten"):
        return False
    inner = array.flatten()
    if isinstance(inner, list):  # A struct gives one array for each member.
        return any(map(_has_nulls, inner))
    return _has_nulls(inner)


def _polars_to_numpy(column: ForeignContainer) -> Array:
    if column.dtype.is_float() or (column.dtype.is_integer() and not column.null_count()):
        return np.asarray(column)
    return _object_array(column.to_list())


def _object_array(entries: list[object]) -> Array:
    return np.fromiter(entries, object, len(entries))
