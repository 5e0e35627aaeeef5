"""Samples that could not be read, and fields that are not there."""

from __future__ import annotations

from collections import Counter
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
    """Samples that raised during the scan."""
    for kind, (problem, usual_advice) in _FAILURES.items():
        for path, cause, rows, examples in context.log.marked(kind):
            if cause == "misspelt":
                advice = (
                    "Their names have the backslashes, the drive or the letter case of another machine. Write "
                    "them as the files are named here, with forward slashes."
                )
            elif context.stream:
                advice = "Correct the code that reads them."
            else:
                advice = usual_advice.format(row=rows[0])
            message = f"{context.share(rows)} {problem.format(cause=cause)}."
            file = partial(_broken_file, context, path)
            context.report(
                kind, "error", path, rows, message, advice=advice, seen=examples, file=file, leave_out=True
            )


def _broken_file(context: CheckContext, path: Path, row: int) -> str:
    """Of a sample's files, the one that does not open."""
    files = context.files(row)
    if len(files) > 1:
        for file in filter(is_image_path, files):
            try:
                with refuse_huge_images():
                    LazyImage(file).header()
            except Exception:
                return file
    return context.file(row, path)


def check_structure(context: CheckContext) -> None:
    """Containers that cannot be lined up, and are better kept whole."""
    for path in context.log.overflowing & context.all_fields.keys():
        _keep(context, context.all_fields[path], "has more different keys than can be followed")
    optional_keys: Counter[Path] = Counter()
    for field in context.fields:
        if field.path and _is_missing(context, field).any():
            optional_keys[field.path[:-1]] += 1
    for field in context.fields:
        # This loop keeps fields, which takes what lies inside them out of `context.fields`.
        if field.path in context.kept or field not in context.fields:
            continue
        lengths = []
        if field.usual.kind == "tuple":
            lengths = np.unique(field.shapes[field.has_shape]).tolist()
        if len(lengths) > 1 and field.path:
            _keep(context, field, f"is a tuple of {lengths[0]} to {lengths[-1]} values, which do not line up")
        elif len(lengths) > 1 and not context.flattens:
            _report_other_lengths(context, field)
        elif field.path and optional_keys[field.path] > _MOST_OPTIONAL_KEYS:
            _keep(context, field, f"has {optional_keys[field.path]} keys that only some samples have")


def _keep(context: CheckContext, field: ScannedField, problem: str) -> None:
    context.kept.add(field.path)
    advice = "Keep it as a list with one entry a sample."
    context.report("ragged", "note", field.path, (), f"{field.name} {problem}.", advice=advice)


def _report_other_lengths(context: CheckContext, sample: ScannedField) -> None:
    """Samples that are tuples of different lengths."""
    lengths = sample.shapes[:, 0]
    usual = np.bincount(lengths[sample.has_shape]).argmax()
    rows = np.flatnonzero(sample.has_shape & (lengths != usual))
    if 2 * len(rows) > context.count:
        _keep(context, sample, "is a sequence whose length varies")
        return
    message = f"{context.share(rows)} do not have the {usual} values that the others have."
    advice = "Return the same fields from every sample."
    context.report("type", "error", (), rows, message, advice=advice, leave_out=True)


def _is_missing(context: CheckContext, field: ScannedField) -> Array:
    """A flag for each valid sample that has the field's container, but not the field."""
    depth_of_samples = 1 if context.flattens else 0
    parent = context.all_fields.get(field.path[:-1])
    if len(field.path) <= depth_of_samples or parent is None:
        return np.zeros(context.count, bool)
    flags: Array = parent.rows(*CONTAINER_KINDS) & ~field.rows() & ~context.faulty
    return flags


def check_gaps(context: CheckContext) -> None:
    """Fields that are missing, None or empty in some samples."""
    for field in context.fields:
        if field.path in context.kept or (field.stays_list and field.path):
            continue
        gaps = {
            "missing": (_is_missing(context, field), "is missing from"),
            "none": (field.rows("none"), "is None in"),
        }
        if field.usual.rank > 1:
            gaps["empty"] = field.rows("empty"), "is an empty list or (0,) array in"
        for kind, (flags, problem) in gaps.items():
            if flags.any():
                rows = np.flatnonzero(flags)
                _report_gap(context, field, kind, rows, f"{field.name} {problem} {context.share(rows)}.")
    if context.file_dataset and context.file_dataset.unused:
        unused = context.file_dataset.unused
        message = f"No image has the name of {len(unused):,} of the label files: {first_few(unused, 3)}."
        context.report("unused", "note", ("label",), (), message, advice="They are not read.", seen={})


def _report_gap(context: CheckContext, field: ScannedField, kind: str, rows: Array, message: str) -> None:
    if getattr(context.user_layout(field.path), "empty", None):
        return
    # No boxes, or a stack of no masks, is a proper value. An image or a class map cannot be empty.
    is_picture = field.usual.kind == "picture" or field.role == "image"
    is_class_map = field.role == "mask" and field.usual.rank <= 2
    may_be_empty = field.is_array and not is_picture and not is_class_map
    if may_be_empty and kind == "missing" and _has_no_objects(context, field, rows):
        context.optional.add(field.path)
        advice = "These images have no objects, so it is batched as empty."
        context.report(kind, "note", field.path, rows, message, advice=advice)
    elif may_be_empty and field.path:
        context.optional.add(field.path)
        context.report(kind, "error", field.path, rows, message, advice="Let an empty array stand in for it.")
    elif field.path and not field.is_array and field.usual.kind not in CONTAINER_KINDS:
        context.kept.add(field.path)
        advice = "Give it a value in the dataset, or keep it as a list with None for these."
        context.report(kind, "error", field.path, rows, message, advice=advice)
    else:
        advice = "Find out why the dataset has nothing for these."
        context.report(kind, "error", field.path, rows, message, advice=advice, leave_out=True)


def _has_no_objects(context: CheckContext, field: ScannedField, rows: Array) -> bool:
    """Whether typed boxes beside this field are missing from the same samples, as in torchvision's wrapper."""
    for other in context.fields:
        is_typed = other.usual.typed == "boxes" and other.path[:-1] == field.path[:-1]
        if is_typed and np.array_equal(np.flatnonzero(_is_missing(context, other)), rows):
            return True
    return False
