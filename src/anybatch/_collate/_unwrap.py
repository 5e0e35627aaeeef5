"""Turning what other libraries hand over into plain samples and fields, or asking where that is ambiguous.

a table, or a dict of columns, in place of the samples      its rows
an item that is a list of samples, under `Flatten()`        those samples
a table of one row, or a Series with names, as the sample   a dict
a Series or a table of numbers, as a field                  an array
any of these, or a graph, with a layout for a key inside    a dict
"""

from collections.abc import Callable, Hashable, Mapping

from anybatch._backends import backend_of
from anybatch._collate._containers import (
    ForeignContainer,
    as_array,
    foreign_container_kind,
    foreign_to_dict,
    has_names,
    labels_of,
    rows_of,
)
from anybatch._collate._field import Field, SampleOrigin
from anybatch._collate._layouts import Fields, Flatten, Keep, Pad
from anybatch._collate._values import NUMERIC_KINDS, describe_value, is_object_array, kind_of
from anybatch._core import Array, BatchError, Tree


def samples_from_table(table: ForeignContainer) -> list[Tree]:
    try:
        return rows_of(table)
    except ValueError as error:
        raise BatchError(f"Cannot batch the rows of this table: {error}. Rename one of them.") from error


def samples_from_columns(columns: Mapping[Hashable, Tree]) -> list[Tree]:
    """The rows of a dict of columns, which is how a Hugging Face dataset gives a slice."""
    lists = {key: _column_as_list(key, column) for key, column in columns.items()}
    if len(set(map(len, lists.values()))) > 1:
        lengths = ", ".join(f"{key!r} has {len(column)}" for key, column in lists.items())
        raise BatchError(
            f"A dict of columns needs one entry a sample in each, but {lengths}.\n"
            "One sample goes in a list: collate([sample])"
        )
    return [dict(zip(lists, row)) for row in zip(*lists.values())]


def _column_as_list(key: Hashable, column: Tree) -> list[Tree]:
    if foreign_container_kind(column) == "table":
        return samples_from_table(column)
    if foreign_container_kind(column) == "series":
        return list(as_array(column))
    if isinstance(column, Mapping):
        return samples_from_columns(column)
    if backend := backend_of(column):
        rows = backend.unnest(column)
        if rows is not None:
            return list(rows)
    if isinstance(column, (str, bytes)) or not hasattr(column, "__len__") or getattr(column, "ndim", 1) == 0:
        raise BatchError(
            f"Expected a list of samples or a dict of columns, but {key!r} holds {describe_value(column)}.\n"
            "One sample goes in a list: collate([sample])"
        )
    return list(column)


def flatten_items(items: list[Tree], origin: SampleOrigin) -> tuple[list[Tree], SampleOrigin]:
    """For `Flatten()`: the samples inside all items, each with the origin of its item."""
    samples: list[Tree] = []
    owners: list[int] = []
    for position, item in enumerate(items):
        if foreign_container_kind(item) == "table":
            item = samples_from_table(item)
        elif kind_of(item) not in ("list", "tuple"):
            descriptions = [describe_value(other) if other is item else "" for other in items]
            advice = "Return a list from the dataset, even for one sample, or leave Flatten() out."
            raise Field((), items, None, origin).error(
                "Flatten() takes lists of samples", descriptions, advice
            )
        samples += item
        owners += [position] * len(item)
    return samples, origin.select(owners)


def refuse_crops(root: Field) -> None:
    """MONAI's random crops come as a list of samples. Read by position, they would make a list of batches."""
    for item in root.values:
        if kind_of(item) == "list" and item:
            break
    else:
        return
    crop = item[0]
    values = crop.values() if kind_of(crop) == "mapping" else [crop]
    if any(kind_of(value) == "array" and "patch_index" in getattr(value, "meta", ()) for value in values):
        advice = (
            f"Put the crops of all items in one batch, as MONAI does:\n{root.fix(Flatten())}\n"
            "For a batch of the first crops, one of the second and so on, return a tuple from the dataset."
        )
        raise root.error("each is a list of crops", list(map(describe_value, root.values)), advice)


def unwrap_foreign_containers(field: Field) -> None:
    """Replace the field's values by plain containers and arrays, where their types and its layout say how."""
    if isinstance(field.layout, Fields):
        field.values = [list(value) if is_object_array(value) else value for value in field.values]
    containers = [value for value in field.values if foreign_container_kind(value)]
    if not containers:
        return
    convert = _choose_conversion(field, containers)
    if convert is None:
        return
    try:
        field.values = [convert(value) if foreign_container_kind(value) else value for value in field.values]
    except ValueError as error:
        advice = f"Correct it in the dataset, or keep it as it is:\n{field.fix(Keep())}"
        raise field.error(str(error), list(map(describe_value, field.values)), advice) from error


def _choose_conversion(
    field: Field, containers: list[ForeignContainer]
) -> Callable[[ForeignContainer], Tree] | None:
    """The function that converts each of a field's containers, or None if they are kept as they are."""
    kind = foreign_container_kind(containers[0])
    has_layout = field.layout is not None
    is_whole_sample = not field.path and not has_layout
    if kind == "table" and is_whole_sample:
        if any(len(table) != 1 for table in containers):
            raise _several_rows(field)
        return _only_row
    if isinstance(field.layout, Fields) or (not has_layout and field.rules.reaches_into(field.path)):
        return foreign_to_dict
    if kind == "series" and is_whole_sample and has_names(containers[0]):
        return foreign_to_dict
    if kind == "graph" or (not has_layout and not all(map(_is_numeric, containers))):
        return None
    _require_same_labels(field)
    return _array_without_gaps


def _only_row(table: ForeignContainer) -> Tree:
    """Hugging Face datasets give a sample as a table of one row, in their pandas and Arrow formats."""
    return rows_of(table)[0]


def _array_without_gaps(value: ForeignContainer) -> Array:
    array = as_array(value)
    if is_object_array(array) and any(kind_of(entry) == "absent" for entry in array.flat):
        raise ValueError("it has missing values, which an array cannot hold")
    return array


def _is_numeric(value: ForeignContainer) -> bool:
    """Whether a Series or a table holds only numbers and gaps."""
    try:
        array = as_array(value)
    except ValueError:
        return True  # The conversion itself will say what it would round.
    if not is_object_array(array):
        return array.dtype.kind in NUMERIC_KINDS
    return all(kind_of(entry) in ("number", "absent") for entry in array.flat)


def _require_same_labels(field: Field) -> None:
    all_labels = [labels_of(value) if foreign_container_kind(value) else None for value in field.values]
    if len(set(all_labels) - {None}) > 1:
        descriptions = ["" if labels is None else str(list(labels)) for labels in all_labels]
        advice = f"Select the same ones in the same order in the dataset, or keep them:\n{field.fix(Keep())}"
        raise field.error("its columns differ between samples", descriptions, advice, bad_data=True)


def _several_rows(root: Field) -> BatchError:
    descriptions = []
    for value in root.values:
        descriptions.append(
            f"table of {len(value)} rows" if foreign_container_kind(value) else describe_value(value)
        )
    advice = (
        f"Batch each column as a field:\n{root.fix(Fields())}\n"
        f"Or each table as one matrix of numbers:\n{root.fix(Pad(axes=0, mask='mask'))}\n"
        f"Or take every row as a sample:\n{root.fix(Flatten())}\n"
        f"Or keep the tables as they are:\n{root.fix(Keep())}"
    )
    problem = "they are tables of several rows, which can be batched in several ways"
    return root.error(problem, descriptions, advice)
