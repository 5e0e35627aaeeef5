"""Targets whose keys are missing because the image has no objects.

torchvision's wrapper gives `{"image_id": 7}` for such an image, and `boxes` and `labels` as well for any other.
A missing key is a fault in general. But a field typed as boxes or as a stack of masks lists objects, and so does
a field beside it that has as many entries in every sample. Where all of those are missing, they are empty.
"""

from collections.abc import Sequence
from typing import Any

from anybatch._backends import backend_of
from anybatch._collate._column import empty_like, outline
from anybatch._collate._field import MISSING, Field
from anybatch._collate._kinds import kind_of
from anybatch._collate._layouts import Nested, Pack, Pad


def mark_objects(siblings: Sequence[Field]) -> None:
    """Let the fields of one container be empty in the samples that have no objects."""
    for field in fields_of_objects(siblings):
        if isinstance(field.layout, (Pad, Pack, Nested)):
            field.no_objects = empty_like(outline(field).shapes[0])
    learnt = [field for field in siblings if field.hint and field.hint.of_objects]
    if all(value is MISSING for field in learnt for value in field.values):
        for field in learnt:
            field.no_objects = field.hint.empty if field.hint else None


def fields_of_objects(fields: Sequence[Field]) -> list[Field]:
    """The fields that have an entry for each object, and are missing only where there is none."""
    found = []
    for typed in fields:
        learnt = typed.hint and typed.hint.of_objects and any(v is not MISSING for v in typed.values)
        if not any(map(_lists_objects, typed.values)) and not (learnt and _is_mask(typed)):
            continue
        counts = list(map(_entries, typed.values))
        for field in fields:
            if field.path[:-1] == typed.path[:-1] and list(map(_entries, field.values)) == counts:
                found.append(field)
    return found


def _lists_objects(value: Any) -> bool:
    backend = backend_of(value)
    role = backend.role(value) if backend else None
    return role == "boxes" or (role == "mask" and len(value.shape) == 3 and value.shape[0] > 1)


def _is_mask(field: Field) -> bool:
    """One mask alone may be a class map, unless other samples have shown stacks of them."""
    return outline(field).role == "mask"


def _entries(value: Any) -> int:
    """The length of a list or an array: 0 if it is missing, and -1 for anything else."""
    if value is MISSING:
        return 0
    if kind_of(value) == "list" or (kind_of(value) == "array" and len(value.shape)):
        return len(value)
    return -1
