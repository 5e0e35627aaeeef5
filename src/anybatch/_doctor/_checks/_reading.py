"""Samples that could not be read, and fields that are not there."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from functools import partial

import numpy as np

from anybatch._core import Array, Path, first_few
from anybatch._doctor._context import CheckContext
from anybatch._doctor._scanning import CONTAINER_KINDS, ScannedField
from anybatch._doctor._sources import LazyImage, refuse_huge_images
from anybatch._sizes import is_image_path

_FAILURES = {
    "unreadable": ("cannot be read: a file is missing, cut short or damaged", "Replace these files."),
    "bomb": (
        "would decode to more pixels than Pillow allows",
        "Shrink these files or, if you trust them, raise PIL.Image.MAX_IMAGE_PIXELS.",
    ),
    "raises": ("raised {cause}", "Read one, as dataset[{row}], for the whole traceback."),
}
_MOST_OPTIONAL_KEYS = 6


def check_failures(context: CheckContext) -> None:
    for kind, (problem, advice) in _FAILURES.items():
        for path, cause, rows, examples in context.log.marked(kind):
            reported = "Mend the code that reads them." if context.stream else advice.format(row=rows[0])
            if cause == "misspelt":
                reported = (
                    "Their names have the backslashes, the drive or the letter case of another machine. Write "
                    "them as the files are named here, with forward slashes."
                )
            context.report(
                kind,
                "error",
                path,
                rows,
                f"{context.share(rows)} {problem.format(cause=cause)}.",
                advice=reported,
                seen=examples,
                file=partial(_broken_file, context, path),
                leave_out=True,
            )


def _broken_file(context: CheckContext, path: Path, row: int) -> str:
    """Of a sample's files, the one that does not open."""
    files = context.files(row)
    for file in filter(is_image_path, files if len(files) > 1 else ()):
        with suppress(Exception), refuse_huge_images():
            LazyImage(file).header()
            continue
        return file
    return context.file(row, path)


def check_structure(context: CheckContext) -> None:
    """Structures that cannot be lined up, and are better kept whole."""
    for path in context.log.overflowing & context.all_fields.keys():
        _keep(context, context.all_fields[path], "has more different keys than can be followed")
    gaps = Counter(
        field.path[:-1] for field in context.fields if field.path and _lacking(context, field).any()
    )
    for field in context.fields:
        if field.path in context.kept or field not in context.fields:
            continue
        if field.usual.kind == "tuple" and len(lengths := np.unique(field.shapes[field.has_shape])) > 1:
            if field.path:
                _keep(
                    context,
                    field,
                    f"is a tuple of {lengths[0]} to {lengths[-1]} values, which do not line up",
                )
            elif not context.flattens:
                _other_lengths(context, field)
        elif field.path and gaps[field.path] > _MOST_OPTIONAL_KEYS:
            _keep(context, field, f"has {gaps[field.path]} keys that only some samples have")


def _keep(context: CheckContext, field: ScannedField, problem: str) -> None:
    context.kept.add(field.path)
    advice = "Keep it as a list with one entry a sample."
    context.report("ragged", "note", field.path, (), f"{field.name} {problem}.", advice=advice)


def _other_lengths(context: CheckContext, field: ScannedField) -> None:
    lengths = field.shapes[:, 0]
    usual = np.bincount(lengths[field.has_shape]).argmax()
    rows = np.flatnonzero(field.has_shape & (lengths != usual))
    if 2 * len(rows) > context.count:
        return _keep(context, field, "is a sequence whose length varies")
    message = f"{context.share(rows)} do not have the {usual} values that the others have."
    return context.report(
        "type", "error", (), rows, message, advice="Return the same fields from every sample.", leave_out=True
    )


def _lacking(context: CheckContext, field: ScannedField) -> Array:
    if len(field.path) <= context.flattens or field.path[:-1] not in context.all_fields:
        return np.zeros(context.count, bool)
    flags: Array = (
        context.all_fields[field.path[:-1]].rows(*CONTAINER_KINDS) & ~field.rows() & ~context.faulty
    )
    return flags


def check_gaps(context: CheckContext) -> None:
    for field in context.fields:
        if field.path in context.kept or (field.stays_list and field.path):
            continue
        gaps = {
            "missing": (_lacking(context, field), "is missing from"),
            "none": (field.rows("none"), "is None in"),
            "empty": (field.rows("empty") & (field.usual.rank > 1), "is an empty list or (0,) array in"),
        }
        for kind, (flags, problem) in gaps.items():
            if flags.any():
                rows = np.flatnonzero(flags)
                _gap(context, field, kind, rows, f"{field.name} {problem} {context.share(rows)}.")
    if context.file_dataset and (unused := context.file_dataset.unused):
        message = f"No image has the name of {len(unused):,} of the label files: {first_few(unused, 3)}."
        context.report("unused", "note", ("label",), (), message, advice="They are not read.", seen={})


def _gap(context: CheckContext, field: ScannedField, kind: str, rows: Array, message: str) -> None:
    if getattr(context.user_layout(field.path), "empty", None):
        return
    is_counted = field.is_array and field.usual.kind != "picture" and field.role != "image"
    is_counted &= field.role != "mask" or field.usual.rank > 2
    if is_counted and kind == "missing" and _has_no_objects(context, field, rows):
        context.optional.add(field.path)
        advice = "These images have no objects, so it is batched as empty."
        context.report(kind, "note", field.path, rows, message, advice=advice)
        return
    if is_counted and field.path:
        context.optional.add(field.path)
        advice, leave_out = "Let an empty array stand in for it.", False
    elif field.path and not field.is_array and field.usual.kind not in CONTAINER_KINDS:
        context.kept.add(field.path)
        advice, leave_out = "Give it a value in the dataset, or keep it as a list with None for these.", False
    else:
        advice, leave_out = "Find out why the dataset has nothing for these.", True
    context.report(kind, "error", field.path, rows, message, advice=advice, leave_out=leave_out)


def _has_no_objects(context: CheckContext, field: ScannedField, rows: Array) -> bool:
    """Whether typed boxes beside this field are missing from the same samples, as in torchvision's wrapper."""
    for other in context.fields:
        is_typed = other.usual.typed == "boxes" and other.path[:-1] == field.path[:-1]
        if is_typed and np.array_equal(np.flatnonzero(_lacking(context, other)), rows):
            return True
    return False
