"""Deciding what another library's container is in a batch, or asking where that is not clear."""

from typing import Any

from anybatch._collate import _containers as containers
from anybatch._collate._containers import container_of, holds_objects
from anybatch._collate._field import Field
from anybatch._collate._kinds import describe, kind_of
from anybatch._collate._layouts import Fields, Flatten, Keep, Pad
from anybatch._core import BatchError


def unwrap(field: Field) -> None:
    """Replace the field's values by plain containers and arrays, where their types and its layout say how."""
    values = field.values
    if isinstance(field.layout, Fields):
        values = field.values = [list(value) if holds_objects(value) else value for value in values]
    present = [value for value in values if container_of(value)]
    if not present:
        return
    sort = container_of(present[0])
    opened = isinstance(field.layout, Fields) or (
        field.layout is None and field.rules.reaches_into(field.path)
    )
    whole_sample = not field.path and field.layout is None

    convert: Any
    if sort == "table" and whole_sample:
        convert = _only_row
        if any(len(table) != 1 for table in present):
            raise _several_rows(field)
    elif opened or (sort == "series" and whole_sample and containers.has_names(present[0])):
        convert = containers.as_dict
    elif sort == "graph" or (field.layout is None and not all(map(_is_numeric, present))):
        return
    else:
        convert = _without_gaps
        _require_same_labels(field)
    try:
        field.values = [convert(value) if container_of(value) else value for value in values]
    except ValueError as error:
        advice = f"Mend it in the dataset, or keep it as it is:\n{field.fix(Keep())}"
        raise field.fault(str(error), list(map(describe, values)), advice) from error


def refuse_crops(root: Field) -> None:
    """MONAI's random crops come as a list of samples. Read by position, they would make a list of batches."""
    first: Any = next((value[0] for value in root.values if kind_of(value) == "list" and value), None)
    arrays = first.values() if kind_of(first) == "mapping" else [first]
    if any(kind_of(array) == "array" and "patch_index" in getattr(array, "meta", ()) for array in arrays):
        advice = (
            f"Put the crops of all items in one batch, as MONAI does:\n{root.fix(Flatten())}\n"
            "For a batch of the first crops, one of the second and so on, return a tuple from the dataset."
        )
        raise root.fault("each is a list of crops", list(map(describe, root.values)), advice)


def _only_row(table: Any) -> Any:
    """Hugging Face datasets give a sample as a table of one row, in their pandas and Arrow formats."""
    return containers.rows_of(table)[0]


def _without_gaps(value: Any) -> Any:
    array = containers.as_array(value)
    if holds_objects(array) and any(kind_of(entry) == "absent" for entry in array.flat):
        raise ValueError("it has missing values, which an array cannot hold")
    return array


def _is_numeric(value: Any) -> bool:
    """Whether a Series or a table holds numbers, and at most gaps between them."""
    try:
        array = containers.as_array(value)
    except ValueError:
        return True  # The conversion itself will say what it would round.
    if not holds_objects(array):
        return array.dtype.kind in "biufc"
    return all(kind_of(entry) in ("number", "absent") for entry in array.flat)


def _require_same_labels(field: Field) -> None:
    labels = [containers.labels_of(value) if container_of(value) else None for value in field.values]
    if len(set(labels) - {None}) > 1:
        seen = ["" if own is None else str(list(own)) for own in labels]
        advice = f"Select the same ones in the same order in the dataset, or keep them:\n{field.fix(Keep())}"
        raise field.fault("its columns differ between samples", seen, advice, odd=True)


def _several_rows(root: Field) -> BatchError:
    seen = [
        f"table of {len(value)} rows" if container_of(value) else describe(value) for value in root.values
    ]
    advice = (
        f"Batch each column as a field:\n{root.fix(Fields())}\n"
        f"Or each table as one matrix of numbers:\n{root.fix(Pad(axes=0, mask='mask'))}\n"
        f"Or take every row as a sample:\n{root.fix(Flatten())}\n"
        f"Or keep the tables as they are:\n{root.fix(Keep())}"
    )
    return root.fault("they are tables of several rows, which can be batched in several ways", seen, advice)
