"""Inferring hints from a few samples, so that a batch's structure and dtypes do not depend on its own samples.

A batch in which every sample has `"boxes": []` does not show whether that field holds floats of shape `(n, 4)` or
strings. Our loaders therefore read a few samples first, and give the collator a `FieldHint` for each field:

    samples   {"boxes": np.ones((2, 4), "float32")}, {"boxes": []}
    hint      dtype="float32", empty=(0, 4)

Hints also let the shape checks judge a batch of one sample.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from math import prod
from typing import TypeVar

from anybatch._collate._collator import CollateContext, Collator
from anybatch._collate._field import Column, Field, SampleOrigin, column_extents
from anybatch._collate._layouts import Drop, Keep
from anybatch._collate._read import read_column
from anybatch._collate._rules import FieldHint
from anybatch._collate._shape_checks import axis_order_checks, candidate_images, length_ranges, sizes_of
from anybatch._collate._shape_rules import MAX_CHANNELS, NUMPY_SIZE_OPS, fitting_share
from anybatch._collate._structure import SampleStructure, per_object_fields
from anybatch._collate._unwrap import flatten_items
from anybatch._collate._values import NotNumbers, is_nan, kind_of, kinds_of
from anybatch._core import BatchError, Tree

CollatorT = TypeVar("CollatorT", bound=Collator)

# To decide whether a field has the size of its image: the samples needed, and the shares that say yes and no.
_MIN_SAMPLES = 4
_FITS_FROM = 0.75
_UNRELATED_BELOW = 0.5


def with_inferred_hints(collator: CollatorT, samples: Sequence[Tree]) -> CollatorT:
    """The collator with hints from these samples. Faulty samples give no hints, and raise when they are batched."""
    samples = [sample for sample in samples if sample is not None]
    origin = SampleOrigin(range(len(samples)), None)
    fields = []
    try:
        if collator._rules.flattens:
            samples, origin = flatten_items(samples, origin)
        if samples:
            fields = SampleStructure(samples, collator._rules, origin).fields
    except BatchError:
        return collator

    hints = {}
    complete_columns = []
    for field in fields:
        hint, column = _infer_hint(field)
        if hint is not None:
            hints[field.path] = hint
        if column is not None and len(column.shapes) == len(samples):
            complete_columns.append(column)
    for column in complete_columns:
        path = column.field.path
        hints[path] = replace(hints[path], fits_image=_fits_image(column, complete_columns))
    for field in per_object_fields(fields):
        if field.path in hints and hints[field.path].empty:
            hints[field.path] = replace(hints[field.path], per_object=True)
    return replace(collator, _hints={**hints, **collator._hints})


def check_batchable(collator: Collator, samples: Sequence[Tree], indices: Sequence[Hashable]) -> None:
    """Raise what batches of these samples would, without writing one. There may be more than one batch holds."""
    batch = collator._read(list(samples), CollateContext(indices))
    if batch is not None:
        batch.plan(collator.fill, real=bool(collator.real), with_sizes=True, trial=True)


def _infer_hint(field: Field) -> tuple[FieldHint | None, Column | None]:
    """The hint from the samples that have something in this field, and their column if they are arrays."""
    values = [value for value in field.values if not _is_absent_or_empty(value)]
    if not values or isinstance(field.layout, Drop) or all(map(is_nan, values)):
        return None, None
    if isinstance(field.layout, Keep):
        return FieldHint(), None
    if kinds_of(values) != {"number"}:
        values = [value for value in values if not is_nan(value)]
    try:
        column = read_column(Field(field.path, values, field.layout, field.origin))
    except NotNumbers:
        return FieldHint(), None
    except BatchError:
        return None, None
    if not any(map(prod, column.shapes)):
        return None, None
    return _array_hint(column), column


def _is_absent_or_empty(value: Tree) -> bool:
    kind = kind_of(value)
    if kind == "list":
        return not value
    if kind == "array":
        return tuple(value.shape) == (0,)
    return kind == "absent"


def _array_hint(column: Column) -> FieldHint:
    largest, ragged = column_extents(column)
    empty = None
    if largest:
        entry_axis = getattr(column.field.layout, "axis", 0) % len(largest)
        empty = tuple(0 if axis in (entry_axis, *ragged) else length for axis, length in enumerate(largest))
    # No image or sound has this many channels, so 1 and 3 along such an axis are counts.
    not_channels = tuple(axis for axis in ragged if largest[axis] > MAX_CHANNELS)
    for check in axis_order_checks(column, length_ranges(column), ()):
        if check.find(NUMPY_SIZE_OPS, sizes_of).any():
            not_channels = ()  # A sample with its channels elsewhere must not pass them off as a count.
    return FieldHint(column.dtype, empty, not_channels, column.framework)


def _fits_image(label: Column, columns: Sequence[Column]) -> bool | None:
    images = candidate_images(label, columns)
    if not images or len(label.shapes) < _MIN_SAMPLES:
        return None
    share_by_stride = fitting_share(NUMPY_SIZE_OPS, sizes_of(label), [sizes_of(image) for image in images])
    if share_by_stride[0] >= _FITS_FROM:
        return True
    if share_by_stride.max() < _UNRELATED_BELOW:
        return False
    return None
