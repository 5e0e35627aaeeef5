"""Samples whose field has another type, rank, dtype or number of channels than the rest."""

from __future__ import annotations

import numpy as np

from anybatch._collate import MOST_CHANNELS, NUMPY, SHORTEST_SOUND, channel_check, named
from anybatch._core import Array, dtype_kind, is_raw_dtype
from anybatch._doctor import _fixes as fixes
from anybatch._doctor._checks._channels import report_channels, report_colour_labels
from anybatch._doctor._context import CheckContext
from anybatch._doctor._scanning import ScannedField


def check_forms(context: CheckContext) -> None:
    for field in context.fields:
        if field.path in context.kept:
            continue
        if field.usual.kind == "sparse":
            _sparse(context, field)
        odd: dict[str, Array] = {}
        for group in field.groups:
            # A toolkit takes the numbers in a label, whether or not they have a palette.
            if (
                context.is_read_by_toolkit
                and field.role == "mask"
                and {group.form.mode, field.usual.mode} <= {"L", "P"}
            ):
                continue
            if reason := field.difference(group.form):
                odd.setdefault(reason, np.zeros(context.count, bool))[group.rows] = True
        if field.role == "boxes" and field.is_array and field.usual.rank == 2:
            _other_columns(context, field)
        elif (axis := _channel_axis(context, field)) is not None:
            channels = field.shapes[:, axis]
            votes = np.bincount(channels[field.has_shape], minlength=4) + np.array(
                [0, 0.2, 0, 0.5, *[0] * (channels.max() - 3)]
            )
            odd["channels"] = field.has_shape & (channels != votes.argmax())
        if "type" in odd:
            _other_type(context, field, np.flatnonzero(odd["type"]))
        if shaped := [odd[reason] for reason in ("mode", "rank", "channels") if reason in odd]:
            report_channels(context, field, np.any(shaped, axis=0))
        elif context.file_dataset and field.role == "mask" and field.usual.rank == 3:
            report_colour_labels(
                context, field, np.flatnonzero(field.has_shape), "has one channel of class numbers"
            )
        if "dtype" in odd and not getattr(context.user_layout(field.path), "dtype", None):
            _other_dtype(context, field, np.flatnonzero(odd["dtype"]))


def _channel_axis(context: CheckContext, field: ScannedField) -> int | None:
    """The axis that differs as channels do, by the collator's own rule."""
    layout, usual = context.user_layout(field.path), field.usual
    if not field.is_array or usual.kind == "picture" or (layout and getattr(layout, "axes", 0) is not None):
        return None
    table = field.shapes[field.has_shape]
    least, most = table.min(axis=0), table.max(axis=0)
    bounds = list(zip(least.tolist(), most.tolist()))
    column = context.column(field)
    for axis in np.flatnonzero((least < most) & (most <= MOST_CHANNELS)).tolist():
        check = channel_check(column, bounds, axis)
        if check is not None and check.find(NUMPY, lambda _: table).any():
            return int(axis)
    return None


def _other_type(context: CheckContext, field: ScannedField, rows: Array) -> None:
    def seen(row: int) -> str:
        libraries = [g.form.framework for g in field.groups if row in g.rows and g.form.framework]
        return " ".join([*map(str, libraries), field.describe(row)])

    usual = next(group for group in field.groups if group.form == field.usual)
    message = f"{field.name} has another type in {context.share(rows)}. The rest are like: {seen(int(usual.rows[0]))}."
    advice = "Return one type from the dataset."
    context.report("type", "error", field.path, rows, message, advice=advice, seen=seen, leave_out=True)


def _other_dtype(context: CheckContext, field: ScannedField, rows: Array) -> None:
    names = {group.form.dtype for group in field.groups if group.form.kind in ("array", "picture")} - {""}
    message = f"{field.name} has another dtype in {context.share(rows)}. The rest are {field.usual.dtype}."
    if widest := _common_dtype(field, names):
        context.layout_changes.setdefault(field.path, {})["dtype"] = widest
        advice = f"The loader call batches them all as {widest}, with their values as they are."
        context.report("dtype", "error", field.path, rows, message, advice=advice)
        return
    fix = ""
    if field.role == "mask" or named(field.path) == "label":
        advice = (
            "Return one dtype from the dataset. Classes are whole numbers, so check that those stored as "
            "floats were not divided by 255 or blended."
        )
    elif field.role == "image" and names == {"uint8", "uint16"} and field.usual.framework == "numpy":
        advice = (
            "White is 255 in 8 bits and 65,535 in 16. If these use their whole range, bring all to one scale:"
        )
        fix = fixes.to_depth(field.usual)
    else:
        advice = (
            "A cast alone may mix scales: integers fill the range of their type, and floats mostly end at 1. "
            "Divide each by the full scale of its source, and return one dtype."
        )
    context.report("dtype", "error", field.path, rows, message, advice=advice, fix=fix, leave_out=True)


def _common_dtype(field: ScannedField, names: set[str]) -> str | None:
    """The dtype that holds all of `names`, if a number means the same in each of them."""
    if any(is_raw_dtype(name) and name != "bfloat16" for name in names):
        return None
    widest = np.result_type(*("float32" if name == "bfloat16" else name for name in names)).name
    integers = {name for name in names if dtype_kind(name) in "biu"}
    is_classes = field.role == "mask" or named(field.path) == "label"
    if not integers or field.role == "boxes":
        return widest
    if integers == names and dtype_kind(widest) == "f":
        return None  # uint64 beside a signed type.
    if is_classes:
        return widest if integers == names else None
    if field.role == "image":
        return widest if names <= {"int32", "int64"} else None
    # Pixels and sound samples are stored in the narrow types, at the full scale of each.
    if integers == names:
        is_signal = "int16" in names and field.shapes.max(initial=0) >= SHORTEST_SOUND
        return None if is_signal or names == {"uint8", "uint16"} else widest
    return widest if integers <= {"int64", "bool"} else None


def _other_columns(context: CheckContext, field: ScannedField) -> None:
    rows = np.flatnonzero(field.has_shape & (field.shapes[:, 1] != 4) & (field.shapes[:, 0] > 0))
    if len(rows):
        message = f"{field.name} does not have four numbers a box in {context.share(rows)}."
        advice = "Correct these boxes. A class or a score belongs in a field of its own."
        context.report("boxes", "error", field.path, rows, message, advice=advice, leave_out=True)


def _sparse(context: CheckContext, field: ScannedField) -> None:
    for part, word in (("rank", "number of axes"), ("dtype", "dtype")):
        usual = getattr(field.usual, part)
        odd = [g.rows for g in field.groups if g.form.kind == "sparse" and getattr(g.form, part) != usual]
        if odd:
            rows = np.sort(np.concatenate(odd))
            message = f"{field.name} has another {word} in {context.share(rows)}. The rest have {usual}."
            advice = f"Return one {word} from the dataset."
            context.report(part, "warning", field.path, rows, message, advice=advice, leave_out=True)
    # tf.data batches its own. The collator would take others for dense tensors, or for dicts.
    if field.usual.framework != "tensorflow":
        context.kept.add(field.path)
        advice = "The loader call keeps it as a list. To have it padded, make it dense in the dataset."
        context.report("ragged", "note", field.path, (), f"{field.name} is a sparse tensor.", advice=advice)
