"""From what a loader hands over to a list of samples: columns, tables, and items that are lists of samples."""

from collections.abc import Iterable, Mapping
from typing import Any

from anybatch._backends import backend_of
from anybatch._collate._containers import as_array, container_of, rows_of
from anybatch._collate._field import Field, SampleOrigin
from anybatch._collate._kinds import describe, kind_of
from anybatch._core import BatchError


def as_samples(given: Iterable[Any] | Mapping[Any, Any]) -> list[Any]:
    """The samples in a list, in a table, or in a dict of columns, as Hugging Face datasets give a slice."""
    if type(given) is list:
        return list(given)
    if container_of(given) == "table":
        return _rows(given)
    return _from_columns(given) if isinstance(given, Mapping) else list(given)


def refuse_table(dataset: object) -> None:
    """A table has a length and can be indexed, but what its indices give are columns."""
    if container_of(dataset) == "table":
        methods = {"to_pylist": "to_pylist()", "to_dicts": "to_dicts()", "iloc": 'to_dict("records")'}
        call = next(call for name, call in methods.items() if hasattr(type(dataset), name))
        raise TypeError(
            f"The dataset is a table, which is indexed by column. Pass its rows:\n  dataset.{call}"
        )


def flatten(items: list[Any], origin: SampleOrigin) -> tuple[list[Any], SampleOrigin]:
    """The samples inside each item, and for each the origin of its item."""
    samples: list[Any] = []
    owners: list[int] = []
    for at, item in enumerate(items):
        if container_of(item) == "table":
            item = _rows(item)
        elif kind_of(item) not in ("list", "tuple"):
            seen = [describe(other) if other is item else "" for other in items]
            advice = "Return a list from the dataset, even for one sample, or leave Flatten() out."
            raise Field((), items, None, origin).fault("Flatten() takes lists of samples", seen, advice)
        samples += item
        owners += [at] * len(item)
    return samples, origin.select(owners)


def _rows(table: Any) -> list[Any]:
    try:
        return rows_of(table)
    except ValueError as error:
        raise BatchError(f"Cannot batch the rows of this table: {error}. Rename one of them.") from error


def _from_columns(columns: Mapping[Any, Any]) -> list[dict[Any, Any]]:
    lists = {}
    for key, column in columns.items():
        if isinstance(column, Mapping) or container_of(column) == "table":
            column = as_samples(column)
        elif container_of(column) == "series":
            column = as_array(column)
        elif (backend := backend_of(column)) and (rows := backend.unnest(column)) is not None:
            column = rows
        if (
            isinstance(column, (str, bytes))
            or not hasattr(column, "__len__")
            or getattr(column, "ndim", 1) == 0
        ):
            raise BatchError(
                f"Expected a list of samples or a dict of columns, but {key!r} holds {describe(column)}.\n"
                "One sample goes in a list: collate([sample])"
            )
        lists[key] = list(column)
    if len(set(map(len, lists.values()))) > 1:
        lengths = ", ".join(f"{key!r} has {len(column)}" for key, column in lists.items())
        raise BatchError(
            f"A dict of columns needs one entry a sample in each, but {lengths}.\n"
            "One sample goes in a list: collate([sample])"
        )
    return [dict(zip(lists, row)) for row in zip(*lists.values())]
