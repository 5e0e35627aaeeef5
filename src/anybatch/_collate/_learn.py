"""What a few samples teach a collator, so that later batches do not depend on their own sizes."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from math import prod
from typing import Any, TypeVar

from anybatch._collate._collator import Collator
from anybatch._collate._column import Column, read
from anybatch._collate._context import Context
from anybatch._collate._field import Field, Origin
from anybatch._collate._kinds import kind_of
from anybatch._collate._layouts import Drop, Keep
from anybatch._collate._numbers import NotNumbers
from anybatch._collate._rules import Hint
from anybatch._collate._target import extents
from anybatch._collate._walk import Walk
from anybatch._errors import BatchError

AnyCollator = TypeVar("AnyCollator", bound=Collator)


def learn(collate: AnyCollator, samples: Sequence[Any]) -> AnyCollator:
    """A collator that knows the dtypes, empty shapes and ragged axes that these samples show."""
    samples = [sample for sample in samples if sample is not None]
    try:
        fields = Walk(samples, collate._rules, Origin(range(len(samples)), None)).fields if samples else []
    except BatchError:
        return collate
    hints = {field.path: hint for field in fields if (hint := _hint(field))}
    return replace(collate, _hints={**hints, **collate._hints})


def rehearse(collate: Collator, samples: Sequence[Any], indices: Sequence[Hashable]) -> None:
    """Raise what batching these samples would, without writing the batch."""
    if batch := collate._read(list(samples), Context(indices)):
        batch.plan(collate.fill, real=bool(collate.real), with_sizes=True, limit_memory=False)


def _hint(field: Field) -> Hint | None:
    telling = [value for value in field.values if kind_of(value) != "absent" and not _is_empty_list(value)]
    if not telling or isinstance(field.layout, Drop):
        return None
    if isinstance(field.layout, Keep):
        return Hint()
    try:
        column = read(Field(field.path, telling, field.layout, field.origin))
    except NotNumbers:
        return Hint()
    except BatchError:
        return None
    return _array_hint(column) if any(map(prod, column.shapes)) else None


def _is_empty_list(value: Any) -> bool:
    kind = kind_of(value)
    return (kind == "list" and not value) or (kind == "array" and tuple(value.shape) == (0,))


def _array_hint(column: Column) -> Hint:
    largest, ragged = extents(column)
    counted = getattr(column.field.layout, "axis", 0) % max(len(largest), 1)
    empty = tuple(0 if axis == counted or axis in ragged else length for axis, length in enumerate(largest))
    # No image or sound has this many channels, so 1 and 3 along such an axis are counts.
    counts = tuple(axis for axis in ragged if largest[axis] > 4)
    return Hint(column.dtype, empty or None, counts, column.framework)
