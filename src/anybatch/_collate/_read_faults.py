"""The errors for a field whose values are not arrays of one dtype and rank."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from anybatch._backends import Shape
from anybatch._collate._advice import pad_fix, pad_fixes
from anybatch._collate._column import Column, empty_like, outline
from anybatch._collate._field import MISSING, Field
from anybatch._collate._kinds import describe, kind_of
from anybatch._collate._layouts import Keep, Pack, Pad, Stack
from anybatch._collate._names import key_has, named
from anybatch._collate._shape_rules import SHORTEST_SOUND, SMALLEST_SIDE
from anybatch._core import BatchError, cast_exactly, decode_raw, dtype_kind, storage_dtype


def unbatchable(field: Field, problem: str) -> BatchError:
    advice = f"Keep each sample's value as it is:\n{field.fix(Keep())}"
    seen, kinds = list(map(describe, field.values)), list(map(kind_of, field.values))
    return field.fault(problem, seen, advice, odd=True, by=kinds)


def not_numbers(field: Field) -> BatchError:
    return unbatchable(field, "its lists do not hold numbers alone, all at one depth")


def modes_differ(field: Field, seen: list[str], modes: set[str]) -> BatchError:
    deep = sorted(mode for mode in modes if mode.startswith(("I", "F")))
    unnamed_classes = named(field.path) == "position" and field.path != (0,) and "P" in modes
    if named(field.path) == "label" or unnamed_classes:
        advice = (
            "Save every label file with one channel of class numbers, in one mode. Pillow's conversions go by\n"
            "colour, so they would change the classes."
        )
    elif deep:
        advice = (
            f"Scale those in mode {' and '.join(deep)} to the range of the rest as they are opened, since Pillow's\n"
            "conversions clip them. Where 16 bits span 0 to 65,535, this gives mode L:\n"
            '  Image.fromarray((np.asarray(image) >> 8).astype("uint8"))'
        )
    else:
        advice = 'Convert photographs where the dataset opens them:\n  image.convert("RGB")'
    return field.fault("its images have different modes", seen, advice, odd=True)


def dtypes_differ(column: Column, names: set[str]) -> BatchError:
    field, backend, arrays = column.field, column.backend, column.arrays or []
    widest = np.result_type(*(decode_raw(np.zeros(0, storage_dtype(name)), name) for name in names)).name
    keep = f"keep each sample's own:\n{field.fix(Keep())}"
    if _may_differ_in_scale(column, names):
        advice = (
            "Each dtype has its own scale: 255 in uint8 is 65,535 in uint16, and often 1.0 in floats. Scale the\n"
            f"odd samples to the range of the rest in the dataset. Or {keep}"
        )
    elif _fit(column, widest):
        advice = (
            f"Convert them in the dataset, or here:\n{pad_fix(replace(column, dtype=widest), dtype=widest)}"
        )
    else:
        advice = f"No one dtype holds all their values. Mend the odd samples, or {keep}"
    seen, dtypes = list(map(describe, arrays)), list(map(backend.dtype_name, arrays))
    return field.fault("its dtype differs between samples", seen, advice, odd=True, by=dtypes)


def _may_differ_in_scale(column: Column, names: set[str]) -> bool:
    """Whether pixels or sound are integers of few bits in some samples, and something else in others."""
    path = column.field.path
    if not any(dtype_kind(name) in "biu" and storage_dtype(name).itemsize <= 2 for name in names):
        return False
    if key_has(path, "mask") and any(dtype_kind(name) in "bf" for name in names):
        return True
    if named(path) == "label" or key_has(path, "ids$|tokens$"):
        return False
    shape = max(column.shapes, key=prod)
    has_plane = sum(length >= SMALLEST_SIDE for length in shape) >= 2
    by_name = named(path) == "image" or key_has(path, "audio|wav|sound|speech")
    return by_name or has_plane or prod(shape) >= SHORTEST_SOUND


def _fit(column: Column, dtype: str) -> bool:
    try:
        for array in column.arrays or ():
            cast_exactly(decode_raw(column.backend.to_numpy(array), column.backend.dtype_name(array)), dtype)
    except ValueError:
        return False
    return True


def absent(field: Field) -> BatchError:
    lacking = any(value is MISSING for value in field.values)
    problem = "some samples lack it" if lacking else "it is None in some samples"
    advice = f"Keep it as a list, with None for those samples:\n{field.fix(Keep())}"
    if _can_be_empty(field):
        # Boxes and their labels go missing together, so one fix names them all.
        gaps = [kind_of(value) == "absent" for value in field.values]
        together = [field]
        for other in field.neighbours():
            same_gaps = gaps == [kind_of(value) == "absent" for value in other.values]
            if other.path != field.path and same_gaps and _can_be_empty(other):
                together.append(other)
        kept = field.fix_all({other.path: Keep() for other in together})
        advice = (
            f"If it has no entries there, give the shape that stands in for it:\n{_with_empty(together)}\n"
            f"Or keep it as a list, with None for those samples:\n{kept}"
        )
    if len(field.path) > 1:
        advice += f"\nOr keep everything around it:\n{field.fix_all({field.path[:-1]: Keep()})}"
    seen, kinds = list(map(describe, field.values)), list(map(kind_of, field.values))
    return field.fault(problem, seen, advice, odd=True, by=kinds)


def ranks_differ(field: Field, shapes: list[Shape]) -> BatchError:
    others = [tuple(shape) for shape in shapes if tuple(shape) != (0,)]
    if len(set(map(len, others))) == 1 and others[0] and not isinstance(field.layout, Stack):
        advice = f"Give the shape that an empty sample stands for:\n{_with_empty([field])}"
    else:
        advice = (
            "A missing channel axis is the usual cause: a grey image or 8-bit label among colour ones, or\n"
            "mono sound among stereo. Convert those samples in the dataset, or keep the field as it is:\n"
            + field.fix(Keep())
        )
    seen, ranks = list(map(describe, field.values)), list(map(len, shapes))
    return field.fault("its rank differs between samples", seen, advice, odd=True, by=ranks)


def _can_be_empty(field: Field) -> bool:
    return isinstance(field.layout, (Pad, Pack)) and field.empty is None and outline(field).rank > 0


def _with_empty(fields: Sequence[Field]) -> str:
    wanted = []
    for field in fields:
        column = outline(field)
        wanted.append((column, replace(field.own_layout, empty=empty_like(column.shapes[0]))))
    return pad_fixes(wanted)
