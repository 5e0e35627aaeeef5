"""Label masks that batch without complaint and teach the wrong thing: 0 and 255, noise, or nothing at all."""

from __future__ import annotations

import re
from contextlib import suppress

import numpy as np

from anybatch._core import Array
from anybatch._doctor import _fixes as fixes
from anybatch._doctor._context import CheckContext
from anybatch._doctor._scanning import WHITE, MaskContent, ScannedField
from anybatch._doctor._sources import LazyImage, is_8_bit_png, refuse_huge_images

_MOSTLY = 0.6
"""Rough masks count as noisy if, with the noisy ones, they are this share of the masks that are not empty."""
_FEW, _NEARLY_ALL = 0.25, 0.9
"""Empty masks are a warning if their share is outside these bounds."""
_MOST_OPENED = 20
_CLASS_MAP = re.compile(r"label|mask|seg|annot|class")
_NO_LABEL = re.compile(r"pad|attention|attn|ignore|valid|crowd|pixel_mask|image_mask|img_mask")
"""Masks of what to leave out, which are rightly empty."""


def check_masks(context: CheckContext) -> None:
    for field in context.arrays:
        if field.role != "mask":
            continue
        key = str(field.path[-1:]).lower()
        is_coloured = len(context.log.rows(("coloured", field.path, ""))) > 0
        # A "target" in colour is a photograph to restore, for which JPEG is no fault.
        if _CLASS_MAP.search(key) or not is_coloured:
            _check_values(context, field)
        if not _NO_LABEL.search(key):
            _check_blank(context, field)


def _rows_holding(context: CheckContext, field: ScannedField, *contents: MaskContent) -> Array:
    rows = [context.log.rows(("mask", field.path, content)) for content in contents]
    return np.unique(np.concatenate(rows))


def _check_values(context: CheckContext, field: ScannedField) -> None:
    filled = _rows_holding(
        context, field, "ones", "white", "noisy-white", "noisy", "rough", "classes", "picture"
    )
    noisy = _rows_holding(context, field, "noisy-white", "noisy", "rough")
    if len(noisy) < max(_MOSTLY * len(filled), 2):
        noisy = _rows_holding(context, field, "noisy-white", "noisy")
    jpegs = context.log.rows(("jpeg", field.path, ""))
    harmless = _rows_holding(context, field, "zeros", "white", "picture")
    noisy = np.union1d(noisy, np.setdiff1d(jpegs, harmless))

    white = _rows_holding(context, field, "white", "noisy-white")
    ones = _rows_holding(context, field, "ones")
    two_classes = len(white) > 0 and not len(
        _rows_holding(context, field, "noisy", "rough", "classes", "picture")
    )
    if two_classes and (len(noisy) or len(ones) or context.ignore_index == WHITE):
        _report_white(context, field, white, noisy, ones)
    elif len(noisy):
        message = (
            f"{field.name} has values along its edges that nobody drew in {context.share(noisy)}. JPEG, or a "
            "resize that is not nearest-neighbour, blends class numbers into other classes."
        )
        advice = (
            "Export the labels again as PNG, and resize them with nearest-neighbour only. No code can tell the "
            "blended values from real classes. If they are soft targets, this is no fault."
        )
        seen = dict.fromkeys(np.intersect1d(noisy, jpegs).tolist(), "a JPEG file")
        context.report(
            "mask-values",
            "warning",
            field.path,
            noisy,
            message,
            advice=advice,
            seen=lambda row: seen.get(row) or field.describe(row),
            leave_out=True,
        )


def _report_white(
    context: CheckContext, field: ScannedField, white: Array, noisy: Array, ones: Array
) -> None:
    message = f"{field.name} holds only 0 and 255"
    if len(noisy):
        message += f", with noise from JPEG or a smooth resize in {context.share(noisy)}"
    if len(ones):
        message += f". In {context.share(ones)} it holds 0 and 1 instead"
    if context.ignore_index == WHITE:
        cause = (
            "The dataset's ignore_index is 255, so"
            if context.split
            else "With an ignore index of 255, the usual one,"
        )
        message += f". {cause} the foreground gets no gradient and the model learns background alone"
    fix = fixes.white_to_one(field.usual, some_are_ones=len(ones) > 0)
    advice = "If 255 is the foreground, make it class 1 as each label is loaded, before any padding"
    advice += ":" if fix else "."
    rows = white if context.ignore_index == WHITE or len(ones) else noisy
    if context.is_read_by_toolkit:
        advice, fix = white_label_files_fix(context, "mask-values", rows, is_clean=not len(noisy))
    context.report("mask-values", "warning", field.path, rows, f"{message}.", advice=advice, fix=fix)


def white_label_files_fix(
    context: CheckContext, kind: str, rows: Array, *, is_clean: bool
) -> tuple[str, str]:
    """Advice and a fix for label files in which 255 stands for class 1."""
    files = [context.file(row, ("label",), load=False) for row in rows.tolist()]
    if not is_clean or not all(file and is_8_bit_png(file) for file in files):
        return "If 255 is the foreground, save the labels again as PNG, with 1 for every value above 127.", ""
    advice = "If 255 is the foreground, make it class 1. This rewrites the files:"
    return advice, fixes.resave_white_as_one(*context.label_files_code(kind, files))


def _check_blank(context: CheckContext, field: ScannedField) -> None:
    rows = zeros = _rows_holding(context, field, "zeros")
    masks = int(field.rows("array", "picture").sum())
    # Where 255 is the foreground, a mask that is full of it is not empty.
    if context.ignore_index != WHITE or len(_rows_holding(context, field, "classes", "picture", "ones")):
        rows = np.union1d(rows, context.log.rows(("constant", field.path, str(context.ignore_index))))
    if not len(rows):
        return
    message = f"{field.name} has nothing in it in {context.share(rows)}."
    emptied = _emptied_on_loading(context, field, rows)
    if len(rows) >= _NEARLY_ALL * masks and masks > 1:
        is_fault = True
        advice = (
            "Look at how the labels are exported and loaded. ToTensor() divides class numbers by 255, and a cast "
            "to integers then makes them 0; a wrong threshold or channel does the same."
        )
        if emptied:
            message += " Their files are not empty."
    elif emptied:
        is_fault = False
        advice = "Their files are not empty, so a crop or another transform missed the objects."
    else:
        # Many empty masks among full ones are a dataset with negative examples.
        is_fault = len(rows) <= max(_FEW * masks, 1)
        advice = (
            "If these images show no object, that is right. If they were never annotated, leave them out."
        )

    def seen(row: int) -> str:
        return (
            "every pixel is 0" if row in zeros else f"every pixel is {context.ignore_index}, the ignore index"
        )

    context.report(
        "blank", "warning" if is_fault else "note", field.path, rows, message, advice=advice, seen=seen
    )


def _emptied_on_loading(context: CheckContext, field: ScannedField, rows: Array) -> bool:
    """Whether the first of these masks come from label files that have something in them."""
    if context.file_dataset or context.stream:
        return False
    for row in rows[:_MOST_OPENED].tolist():
        files = context.files_on_disk(row)
        varied = False
        with suppress(Exception), refuse_huge_images():
            values = np.asarray(LazyImage(files[-1]).open())
            varied = len(files) > 1 and bool((values != values[0, 0]).any())
        if not varied:
            return False
    context.note_partial_check(
        rows, _MOST_OPENED, f"Whether the files behind the empty {field.name} are empty"
    )
    return True
