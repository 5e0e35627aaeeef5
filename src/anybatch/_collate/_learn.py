"""What a few samples teach a collator, so that later batches do not depend on their own sizes."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from math import prod
from typing import Any, TypeVar

from anybatch._collate._arithmetic import NUMPY
from anybatch._collate._collator import Collator
from anybatch._collate._column import Column
from anybatch._collate._containers import is_nan
from anybatch._collate._context import Context
from anybatch._collate._field import Field, SampleOrigin
from anybatch._collate._items import flatten
from anybatch._collate._kinds import kind_of, kinds_of
from anybatch._collate._layouts import Drop, Keep
from anybatch._collate._numbers import NotNumbers
from anybatch._collate._objects import fields_of_objects
from anybatch._collate._read import read
from anybatch._collate._rules import Hint
from anybatch._collate._shape_checks import bounds_of, images_of, order_checks, sizes_of
from anybatch._collate._shape_rules import MOST_CHANNELS, fitting_share
from anybatch._collate._target import extents
from anybatch._collate._walk import Walk
from anybatch._core import BatchError

AnyCollator = TypeVar("AnyCollator", bound=Collator)

_ENOUGH = 4
_NEARLY_ALL = 0.75


def learn(collate: AnyCollator, samples: Sequence[Any]) -> AnyCollator:
    """A collator that knows the dtypes, empty shapes and ragged axes that these samples show."""
    samples = [sample for sample in samples if sample is not None]
    origin = SampleOrigin(range(len(samples)), None)
    try:
        if collate._rules.flattens:
            samples, origin = flatten(samples, origin)
        fields = Walk(samples, collate._rules, origin).fields if samples else []
    except BatchError:
        return collate
    hints, whole = {}, []
    for field in fields:
        hint, column = _read_telling(field)
        if hint is not None:
            hints[field.path] = hint
        if column is not None and len(column.shapes) == len(samples):
            whole.append(column)
    for column in whole:
        hints[column.field.path] = replace(hints[column.field.path], fits_image=_fits_image(column, whole))
    for field in fields_of_objects(fields):
        if field.path in hints and hints[field.path].empty:
            hints[field.path] = replace(hints[field.path], of_objects=True)
    return replace(collate, _hints={**hints, **collate._hints})


def rehearse(collate: Collator, samples: Sequence[Any], indices: Sequence[Hashable]) -> None:
    """Raise what batching these samples would, without writing the batch."""
    if batch := collate._read(list(samples), Context(indices)):
        batch.plan(collate.fill, real=bool(collate.real), with_sizes=True, limit_memory=False)


def _read_telling(field: Field) -> tuple[Hint | None, Column | None]:
    """What the samples that have something in this field show, and their column if they are arrays."""
    telling = [value for value in field.values if kind_of(value) != "absent" and not _is_empty_list(value)]
    if not telling or isinstance(field.layout, Drop) or all(map(is_nan, telling)):
        return None, None
    if isinstance(field.layout, Keep):
        return Hint(), None
    if kinds_of(telling) != {"number"}:
        telling = [value for value in telling if not is_nan(value)]
    try:
        column = read(Field(field.path, telling, field.layout, field.origin))
    except NotNumbers:
        return Hint(), None
    except BatchError:
        return None, None
    return (_array_hint(column), column) if any(map(prod, column.shapes)) else (None, None)


def _is_empty_list(value: Any) -> bool:
    kind = kind_of(value)
    return (kind == "list" and not value) or (kind == "array" and tuple(value.shape) == (0,))


def _array_hint(column: Column) -> Hint:
    largest, ragged = extents(column)
    counted = getattr(column.field.layout, "axis", 0) % max(len(largest), 1)
    empty = tuple(0 if axis == counted or axis in ragged else length for axis, length in enumerate(largest))
    # No image or sound has this many channels, so 1 and 3 along such an axis are counts.
    counts = tuple(axis for axis in ragged if largest[axis] > MOST_CHANNELS)
    for check in order_checks(column, bounds_of(column), ()):
        if check.find(NUMPY, sizes_of).any():
            counts = ()  # A sample with its channels elsewhere must not pass them off as a count.
    return Hint(column.dtype, empty or None, counts, column.framework)


def _fits_image(label: Column, columns: Sequence[Column]) -> bool | None:
    images = images_of(label, columns)
    if not images or len(label.shapes) < _ENOUGH:
        return None
    shares = fitting_share(NUMPY, sizes_of(label), [sizes_of(image) for image in images])
    if shares[0] >= _NEARLY_ALL:
        return True
    return False if shares.max() < 0.5 else None
