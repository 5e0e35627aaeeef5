"""Samples whose field has another type, rank, dtype or number of channels than the rest."""

from __future__ import annotations

import numpy as np

from anybatch._collate import MAX_CHANNELS, MIN_AUDIO_LENGTH, NUMPY_SIZE_OPS, channel_check, role_from_key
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
            _check_sparse(context, field)
        odd = _odd_samples(context, field)
        if field.role == "boxes" and field.is_array and field.usual.rank == 2:
            _check_box_columns(context, field)
        elif (axis := _channel_axis(context, field)) is not None:
            channels = field.shapes[:, axis]
            odd["channels"] = field.has_shape & (channels != _usual_channels(channels[field.has_shape]))

        if "type" in odd:
            _report_type(context, field, np.flatnonzero(odd["type"]))
        other_shapes = [odd[reason] for reason in ("mode", "rank", "channels") if reason in odd]
        if other_shapes:
            report_channels(context, field, np.any(other_shapes, axis=0))
        elif context.file_dataset and field.role == "mask" and field.usual.rank == 3:
            rows = np.flatnonzero(field.has_shape)
            report_colour_labels(context, field, rows, "has one channel of class numbers")
        if "dtype" in odd and not getattr(context.user_layout(field.path), "dtype", None):
            _report_dtype(context, field, np.flatnonzero(odd["dtype"]))


def _odd_samples(context: CheckContext, field: ScannedField) -> dict[str, Array]:
    """For each way in which values differ from the usual form, a flag for each sample that does."""
    odd: dict[str, Array] = {}
    # A toolkit takes the numbers in a label, whether or not they have a palette.
    ignores_palette = context.is_read_by_toolkit and field.role == "mask"
    for group in field.groups:
        if ignores_palette and {group.form.mode, field.usual.mode} <= {"L", "P"}:
            continue
        if reason := field.difference(group.form):
            flags = odd.setdefault(reason, np.zeros(context.count, bool))
            flags[group.rows] = True
    return odd


def _usual_channels(channels: Array) -> int:
    """The commonest number of channels. A tie goes to colour, and then to grey."""
    votes = np.bincount(channels, minlength=4).astype(float)
    votes[3] += 0.5
    votes[1] += 0.2
    return int(votes.argmax())


def _channel_axis(context: CheckContext, field: ScannedField) -> int | None:
    """The axis that differs as channels do, by the collator's own rule."""
    if not field.is_array or field.usual.kind == "picture":
        return None
    layout = context.user_layout(field.path)
    if layout and (not hasattr(layout, "axes") or layout.axes is not None):
        return None  # The user has said which axes may vary.
    shapes = field.shapes[field.has_shape]
    least, most = shapes.min(axis=0), shapes.max(axis=0)
    bounds = list(zip(least.tolist(), most.tolist()))
    column = context.column(field)
    for axis in np.flatnonzero((least < most) & (most <= MAX_CHANNELS)).tolist():
        check = channel_check(column, bounds, axis)
        if check is not None and check.find(NUMPY_SIZE_OPS, lambda _: shapes).any():
            return int(axis)
    return None


def _report_type(context: CheckContext, field: ScannedField, rows: Array) -> None:
    def with_library(row: int) -> str:
        for group in field.groups:
            if group.form.framework and row in group.rows:
                return f"{group.form.framework} {field.describe(row)}"
        return field.describe(row)

    usual_group = next(group for group in field.groups if group.form == field.usual)
    example = with_library(int(usual_group.rows[0]))
    message = f"{field.name} has another type in {context.share(rows)}. The rest are like: {example}."
    advice = "Return one type from the dataset."
    context.report(
        "type", "error", field.path, rows, message, advice=advice, seen=with_library, leave_out=True
    )


def _report_dtype(context: CheckContext, field: ScannedField, rows: Array) -> None:
    names = {group.form.dtype for group in field.groups if group.form.kind in ("array", "picture")} - {""}
    message = f"{field.name} has another dtype in {context.share(rows)}. The rest are {field.usual.dtype}."
    if widest := _common_dtype(field, names):
        context.layout_changes.setdefault(field.path, {})["dtype"] = widest
        advice = f"The loader call batches them all as {widest}, with their values as they are."
        context.report("dtype", "error", field.path, rows, message, advice=advice)
        return
    fix = ""
    if field.role == "mask" or role_from_key(field.path) == "label":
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
    is_classes = field.role == "mask" or role_from_key(field.path) == "label"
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
        is_signal = "int16" in names and field.shapes.max(initial=0) >= MIN_AUDIO_LENGTH
        return None if is_signal or names == {"uint8", "uint16"} else widest
    return widest if integers <= {"int64", "bool"} else None


def _check_box_columns(context: CheckContext, field: ScannedField) -> None:
    rows = np.flatnonzero(field.has_shape & (field.shapes[:, 1] != 4) & (field.shapes[:, 0] > 0))
    if len(rows):
        message = f"{field.name} does not have four numbers a box in {context.share(rows)}."
        advice = "Correct these boxes. A class or a score belongs in a field of its own."
        context.report("boxes", "error", field.path, rows, message, advice=advice, leave_out=True)


def _check_sparse(context: CheckContext, field: ScannedField) -> None:
    groups = [group for group in field.groups if group.form.kind == "sparse"]
    for attribute, words in (("rank", "number of axes"), ("dtype", "dtype")):
        usual = getattr(field.usual, attribute)
        odd = [group.rows for group in groups if getattr(group.form, attribute) != usual]
        if odd:
            rows = np.sort(np.concatenate(odd))
            message = f"{field.name} has another {words} in {context.share(rows)}. The rest have {usual}."
            advice = f"Return one {words} from the dataset."
            context.report(attribute, "warning", field.path, rows, message, advice=advice, leave_out=True)
    # tf.data batches its own. The collator would take others for dense tensors, or for dicts.
    if field.usual.framework != "tensorflow":
        context.kept.add(field.path)
        advice = "The loader call keeps it as a list. To have it padded, make it dense in the dataset."
        context.report("ragged", "note", field.path, (), f"{field.name} is a sparse tensor.", advice=advice)
