"""The errors for samples that disagree in structure, dtype or rank, each with the fix that suits the case.

`_structure.py` and `_read.py` detect these cases. The errors about shapes are in `_shape_checks.py`.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from anybatch._backends import Shape
from anybatch._collate._field import Column, Field, approximate_column, empty_shape_like
from anybatch._collate._fixes import pad_fix, pad_fixes
from anybatch._collate._layouts import Flatten, Keep, Layout, Pack, Pad, Placeholder, Stack
from anybatch._collate._names import key_matches, role_from_key
from anybatch._collate._shape_rules import MIN_AUDIO_LENGTH, MIN_IMAGE_SIDE
from anybatch._collate._values import MISSING, describe_value, holds_only_numbers, kind_of, kinds_of
from anybatch._core import BatchError, cast_exactly, decode_raw, dtype_kind, storage_dtype

_DTYPE = Placeholder("DTYPE", 'the dtype that it has in other batches, such as "int64" or "float32"')


def structure_differs(field: Field, problem: str) -> BatchError:
    keep = f"each sample's value as it is:\n{field.fix(Keep())}"
    if all(kind_of(value) == "tuple" and holds_only_numbers(value) for value in field.values):
        advice = f"Keep {keep}\nOr pad it as one array:\n{pad_fix(approximate_column(field), Pad())}"
    elif not field.path and kinds_of(field.values) == {"list"}:
        advice = f"If each item is a list of samples, batch them all:\n{field.fix(Flatten())}\nOr keep {keep}"
    else:
        advice = f"Keep {keep}"
    return _error_by_kind(field, problem, advice)


def not_numeric(field: Field, problem: str) -> BatchError:
    return _error_by_kind(field, problem, f"Keep each sample's value as it is:\n{field.fix(Keep())}")


def _error_by_kind(field: Field, problem: str, advice: str) -> BatchError:
    """An error that shows first the samples whose kind of value is the rarest."""
    descriptions = list(map(describe_value, field.values))
    return field.error(
        problem, descriptions, advice, bad_data=True, group_by=list(map(kind_of, field.values))
    )


def modes_differ(field: Field, descriptions: list[str], modes: set[str]) -> BatchError:
    """For PIL images."""
    high_depth_modes = sorted(mode for mode in modes if mode.startswith(("I", "F")))
    is_unnamed_label = role_from_key(field.path) == "position" and field.path != (0,) and "P" in modes
    if role_from_key(field.path) == "label" or is_unnamed_label:
        advice = (
            "Save every label file with one channel of class numbers, in one mode. Pillow's conversions go by\n"
            "colour, so they would change the classes."
        )
    elif high_depth_modes:
        listed = " and ".join(high_depth_modes)
        advice = (
            f"Scale those in mode {listed} to the range of the rest as they are opened, since Pillow's\n"
            "conversions clip them. Where 16 bits span 0 to 65,535, this gives mode L:\n"
            '  Image.fromarray((np.asarray(image) >> 8).astype("uint8"))'
        )
    else:
        advice = 'Convert photographs where the dataset opens them:\n  image.convert("RGB")'
    return field.error("its images have different modes", descriptions, advice, bad_data=True)


def dtypes_differ(column: Column, dtypes: set[str]) -> BatchError:
    field = column.field
    examples = [decode_raw(np.zeros(0, storage_dtype(dtype)), dtype) for dtype in dtypes]
    widest = np.result_type(*examples).name
    keep = f"keep each sample's own:\n{field.fix(Keep())}"
    if _may_differ_in_scale(column, dtypes):
        advice = (
            "Each dtype has its own scale: 255 in uint8 is 65,535 in uint16, and often 1.0 in floats. Scale the\n"
            f"odd samples to the range of the rest in the dataset. Or {keep}"
        )
    elif _all_values_fit(column, widest):
        fix = pad_fix(replace(column, dtype=widest), dtype=widest)
        advice = f"Convert them in the dataset, or here:\n{fix}"
    else:
        advice = f"No one dtype holds all their values. Correct the odd samples, or {keep}"
    arrays = column.arrays or []
    descriptions = list(map(describe_value, arrays))
    dtype_of_each = list(map(column.backend.dtype_name, arrays))
    return field.error(
        "its dtype differs between samples", descriptions, advice, bad_data=True, group_by=dtype_of_each
    )


def _may_differ_in_scale(column: Column, dtypes: set[str]) -> bool:
    """Whether pixels or sound are integers of few bits in some samples, and something else in others."""
    path = column.field.path
    if not any(dtype_kind(dtype) in "biu" and storage_dtype(dtype).itemsize <= 2 for dtype in dtypes):
        return False
    if key_matches(path, "mask") and any(dtype_kind(dtype) in "bf" for dtype in dtypes):
        return True
    if role_from_key(path) == "label" or key_matches(path, "ids$|tokens$"):
        return False
    if role_from_key(path) == "image" or key_matches(path, "audio|wav|sound|speech"):
        return True
    shape = max(column.shapes, key=prod)
    has_plane = sum(length >= MIN_IMAGE_SIDE for length in shape) >= 2
    return has_plane or prod(shape) >= MIN_AUDIO_LENGTH


def _all_values_fit(column: Column, dtype: str) -> bool:
    backend = column.backend
    try:
        for array in column.arrays or ():
            cast_exactly(decode_raw(backend.to_numpy(array), backend.dtype_name(array)), dtype)
    except ValueError:
        return False
    return True


def unknown_dtype(field: Field, layout: Layout) -> BatchError:
    problem = "it is empty in this whole batch, and no other sample could be read to learn its dtype"
    advice = (
        f"Name its dtype:\n{field.fix(layout, dtype=_DTYPE)}\n{_DTYPE.explanation()}\n"
        f"Or keep it as a list:\n{field.fix(Keep())}"
    )
    return field.error(problem, list(map(describe_value, field.values)), advice)


def absent_in_some(field: Field) -> BatchError:
    if any(value is MISSING for value in field.values):
        problem = "some samples lack it"
    else:
        problem = "it is None in some samples"
    if _can_be_empty(field):
        # Boxes and their labels go missing together, so one fix names them all.
        together = [field]
        for other in field.all_fields():
            if other.path != field.path and _gaps(other) == _gaps(field) and _can_be_empty(other):
                together.append(other)
        keep_fix = field.fix_all({other.path: Keep() for other in together})
        advice = (
            f"If it has no entries there, give the shape that stands in for it:\n{_empty_fix(together)}\n"
            f"Or keep it as a list, with None for those samples:\n{keep_fix}"
        )
    else:
        advice = f"Keep it as a list, with None for those samples:\n{field.fix(Keep())}"
    if len(field.path) > 1:
        advice += f"\nOr keep everything around it:\n{field.fix_all({field.path[:-1]: Keep()})}"
    return _error_by_kind(field, problem, advice)


def ranks_differ(field: Field, shapes: Sequence[Shape]) -> BatchError:
    other_ranks = {len(shape) for shape in shapes if tuple(shape) != (0,)}
    only_empties_differ = len(other_ranks) == 1 and other_ranks != {0}
    if only_empties_differ and not isinstance(field.layout, Stack):
        advice = f"Give the shape that an empty sample stands for:\n{_empty_fix([field])}"
    else:
        advice = (
            "A missing channel axis is the usual cause: a grey image or 8-bit label among colour ones, or\n"
            "mono sound among stereo. Convert those samples in the dataset, or keep the field as it is:\n"
            + field.fix(Keep())
        )
    descriptions = list(map(describe_value, field.values))
    ranks = list(map(len, shapes))
    return field.error(
        "its rank differs between samples", descriptions, advice, bad_data=True, group_by=ranks
    )


def _gaps(field: Field) -> list[bool]:
    return [kind_of(value) == "absent" for value in field.values]


def _can_be_empty(field: Field) -> bool:
    return (
        isinstance(field.layout, (Pad, Pack)) and field.empty is None and approximate_column(field).rank > 0
    )


def _empty_fix(fields: Sequence[Field]) -> str:
    """A collator that gives each of these fields an `empty=` shape."""
    layouts = []
    for field in fields:
        column = approximate_column(field)
        layouts.append((column, replace(field.own_layout, empty=empty_shape_like(column.shapes[0]))))
    return pad_fixes(layouts)
