"""Samples with other channels, another colour mode or another rank than the rest.

One difference of shape needs a different fix in each kind of field. A grey photograph can be repeated to
three channels and stereo mixed down, but neither is done to a class map, to keypoints or to a point cloud.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from anybatch._backends import Shape, backend_of
from anybatch._collate import MAX_CHANNELS, MIN_AUDIO_LENGTH, role_from_key
from anybatch._core import Array, dtype_kind
from anybatch._doctor import _fixes as fixes
from anybatch._doctor._context import CheckContext
from anybatch._doctor._results import Severity
from anybatch._doctor._scanning import ScannedField, channels_agree, spatial_axes
from anybatch._doctor._sources import LazyImage, is_8_bit_png

_MOST_CHECKED = 20
_AT_THE_FILE = (
    "Bring them to one colour mode where the files are opened. ab.doctor on their folder prints the code for "
    "the modes that it finds."
)


def report_channels(context: CheckContext, field: ScannedField, is_odd: Array) -> None:
    """`is_odd` flags the samples that differ."""
    rows = np.flatnonzero(is_odd)
    usual = field.usual
    example = _usual_example(field, is_odd)
    usual_shape = tuple(field.shapes[example].tolist())
    shapes = {usual_shape}
    for group in field.groups:
        odd_shapes = np.unique(group.shapes[is_odd[group.rows]], axis=0)
        shapes.update(map(tuple, odd_shapes.tolist()))
    ranks = set(map(len, shapes))
    of_highest_rank = [shape for shape in shapes if len(shape) == max(ranks)]
    has_channels = max(ranks) > 0 and all(min(shape) <= MAX_CHANNELS for shape in of_highest_rank)
    is_planar = ranks <= {2, 3}

    if field.role == "mask" and is_planar and (usual.kind == "picture" or (usual.rank == 2 and has_channels)):
        proper = "has one channel of class numbers"
        if usual.rank == 2:
            proper = f"is like: {field.describe(example)}"
        elif usual.rank == 3:
            rows = np.flatnonzero(field.rows("picture"))
        report_colour_labels(context, field, rows, proper)
        return

    kind = "channels"
    difference = "other channels"
    rest = f"The rest are like: {field.describe(example)}"
    advice = "Give every sample the same length on that axis, where the dataset loads it."
    fix = ""
    if usual.kind == "picture":
        difference = "another colour mode"
        rest = f"The rest are {usual.mode}"
        advice, fix = _one_mode(context, field)
    elif field.role == "image" and is_planar and has_channels:
        advice, fix = _same_channels(context, field, rows, usual_shape)
    elif _is_audio(field, shapes):
        difference = "other channels, as when mono and stereo are mixed,"
        advice, fix = _mono(field, shapes)
    elif len(ranks) > 1:
        kind = "rank"
        difference = "another number of axes"
        advice = (
            "Give every sample the same axes. A missing channel axis or a stray squeeze() is the usual cause."
        )

    severity: Severity = "error"
    if context.is_read_by_toolkit and field is context.image:
        severity = "warning"
        advice = "PaddleSeg reads them all with the same channels, and other readers do not. Save them like the rest."
        fix = ""
    message = f"{field.name} has {difference} in {context.share(rows)}. {rest}."
    seen = partial(_with_mode, context, field)
    context.report(
        kind, severity, field.path, rows, message, advice=advice, fix=fix, seen=seen, leave_out=True
    )


def _usual_example(field: ScannedField, is_odd: Array) -> int:
    """The first sample of the usual form."""
    rows = np.concatenate([group.rows for group in field.groups if group.form.has_type_of(field.usual)])
    return int(rows[~is_odd[rows]].min(initial=field.count - 1))


def _with_mode(context: CheckContext, field: ScannedField, row: int) -> str:
    """A description of the sample's value. For an array, it gives the mode of the file too."""
    description = field.describe(row)
    if field.usual.kind != "picture":
        header = context.header(context.file(row, field.path))
        if header:
            description += f", from a file in mode {header.mode}"
    return description


def _channel_position(shape: Sequence[int]) -> int:
    """The channel axis of an image of rank 3."""
    return 2 if spatial_axes(shape) == (0, 1) else 0


def _one_mode(context: CheckContext, field: ScannedField) -> tuple[str, str]:
    """Advice and a fix that give PIL images one mode. Files that may be class maps get no code."""
    modes = {group.form.mode for group in field.groups if group.form.kind == "picture"}
    in_colour = bool(modes & {"RGB", "RGBA", "CMYK", "YCbCr"})
    has_labels = (
        context.file_dataset is not None
        and bool(context.file_dataset.unpaired)
        and bool(modes & {"P", "L", "1"})
    )
    if has_labels or ("P" in modes and (not in_colour or field is not context.image)):
        return (
            "If these are class maps, take the numbers with np.asarray(image): convert() would replace a "
            'palette\'s classes by their colours. If they are pictures, use image.convert("RGB").'
        ), ""
    target = {"P": "RGB", "1": "L"}.get(field.usual.mode, field.usual.mode)
    fix = fixes.to_mode(target, modes)
    if not fix:
        return (
            "Modes I and F do not say which value is white, and convert() clips at 255. Divide each image by "
            "the white of its source, so that all are on one scale."
        ), ""
    advice = "Convert every image where its file is opened."
    if any(map(fixes.is_16_bit, modes)):
        advice += " This takes 16-bit files to use their whole range."
    if in_colour and (target in ("L", "LA") or fixes.is_16_bit(target)):
        advice += " The colour ones lose their colour."
    if "background" in fix:
        advice += " Transparent pixels get the colour `background`."
    return advice[:-1] + ":", fix


def _same_channels(context: CheckContext, field: ScannedField, rows: Array, shape: Shape) -> tuple[str, str]:
    """Advice and a fix that give image arrays the channels of `shape`, where that loses nothing hidden."""
    if len(shape) != 3 or len(field.dtypes) > 1 or not fixes.can_index(field.usual):
        return _AT_THE_FILE, ""
    axis = _channel_position(shape)
    for group in field.groups:
        if group.form.rank == 3 and (group.shapes[:, axis] > MAX_CHANNELS).any():
            return "Put the channels on the same axis in every sample.", ""
    for row in rows[:_MOST_CHECKED].tolist():
        header = context.header(context.file(row, field.path))
        if header and header.mode in ("CMYK", "P"):
            return _AT_THE_FILE, ""
        if _has_varying_alpha(_to_numpy(context.value(row, field.path)), axis):
            return _AT_THE_FILE, ""
    fix = fixes.to_channels(field.usual, axis, shape[axis])
    if not fix:
        return _AT_THE_FILE, ""
    question = f"Whether the other channels of {field.name} hide a palette or transparency"
    context.note_partial_check(rows, _MOST_CHECKED, question)
    action = "repeat grey" if shape[axis] == 3 else "average the colours"
    return f"Bring them to one colour mode where the files are opened. Or {action} and drop alpha:", fix


def _has_varying_alpha(image: Array | None, axis: int) -> bool:
    """Whether a second or fourth channel varies, so that it is transparency, black ink or another band."""
    if image is None or image.ndim != 3 or image.shape[axis] not in (2, 4):
        return False
    last = image.take(-1, axis)
    return bool(last.size and last.min() != last.max())


def _to_numpy(value: object) -> Array | None:
    with suppress(Exception):
        if isinstance(value, LazyImage):
            value = value.open()
        if backend := backend_of(value):
            return backend.to_numpy(value)
        if value is not None:
            return np.asarray(value)
    return None


def _is_audio(field: ScannedField, shapes: set[tuple[int, ...]]) -> bool:
    """Long signals of which some have one channel, unlike points, which all have several coordinates."""
    if field.role or role_from_key(field.path) == "label" or not set(map(len, shapes)) <= {1, 2}:
        return False
    channels = {min(shape) if len(shape) == 2 else 1 for shape in shapes}
    return 1 in channels and max(channels) <= 2 and max(map(max, shapes)) >= MIN_AUDIO_LENGTH


def _mono(field: ScannedField, shapes: set[Shape]) -> tuple[str, str]:
    channel_axes = {int(np.argmin(shape)) for shape in shapes if len(shape) == 2}
    are_floats = all(dtype_kind(dtype) == "f" for dtype in field.dtypes)
    if len(channel_axes) > 1 or not are_floats or not fixes.can_index(field.usual):
        return (
            "If these are sounds, load each as floats, with its channels on one axis, and average them.",
            "",
        )
    fix = fixes.to_mono(channel_axes.pop(), keep_axis=field.usual.rank == 2)
    return "If these are sounds, mix every one down to mono:", fix


def report_colour_labels(context: CheckContext, field: ScannedField, rows: Array, proper: str) -> None:
    advice, fix = _one_channel(context, field, rows)
    message = (
        f"{field.name} is saved in another mode or with channels in {context.share(rows)}. Such files look like "
        f"the others in a viewer. A proper label {proper}."
    )
    context.report(
        "channels",
        "error",
        field.path,
        rows,
        message,
        advice=advice,
        fix=fix,
        seen=partial(_with_mode, context, field),
        leave_out=len(rows) < context.count,
    )


def _one_channel(context: CheckContext, field: ScannedField, rows: Array) -> tuple[str, str]:
    """Advice and a fix that give labels one channel: by rewriting their files if that is safe, or else on loading."""
    if len(context.log.rows(("coloured", field.path, ""))):
        return "Their channels differ, so map each colour to its class and save them with one channel.", ""
    forms = [group.form for group in field.groups if group.form.kind in ("array", "picture")]
    if "P" in {form.mode for form in forms} and any(form.rank == 3 for form in forms):
        return "The others hold palette indices and these hold colours, so map each colour to its index.", ""
    advice = "One channel holds the numbers of each."
    if len(rows) <= _MOST_CHECKED or context.is_read_by_toolkit:
        files = [_grey_png(context, field, row) for row in rows.tolist()]
        if all(files):
            preamble, expression = context.label_files_code("channels", files)
            return f"{advice} This rewrites the files:", fixes.resave_labels(preamble, expression)
    if context.is_read_by_toolkit:
        return f"{advice} Save that one alone, as PNG.", ""
    axes = set()
    for group in field.groups:
        if group.form.rank == 3:
            axes.add(_channel_position(group.shapes.max(axis=0).tolist()))
    if len(axes) > 1 or not (field.usual.kind == "picture" or fixes.can_index(field.usual)):
        return f"{advice} Take it as the label is loaded.", ""
    dtype = "uint8"
    if field.usual.kind == "picture":
        dtype = np.result_type("uint8", *(form.dtype for form in forms if form.dtype)).name
    fix = fixes.to_one_channel(field.usual, max(axes, default=0), dtype)
    return f"{advice} Apply this to every label as it is loaded:", fix


def _grey_png(context: CheckContext, field: ScannedField, row: int) -> str:
    """The sample's label file, if it is surely that and can be rewritten with one channel without loss."""
    file = context.file(row, field.path)
    header = context.header(file)
    if len(context.files(row)) < 2 or header is None or header.has_frames:
        return ""
    if header.format != "PNG" or header.mode not in ("RGB", "RGBA"):
        return ""
    # Pillow reads only the upper byte of 16-bit colour.
    if not is_8_bit_png(file):
        return ""
    stored, loaded = _to_numpy(LazyImage(file)), _to_numpy(context.value(row, field.path))
    if stored is None or loaded is None or not channels_agree(stored):
        return ""
    # Which of a sample's files is its label is a guess, and a grey photograph must not be rewritten for it.
    classes = np.setdiff1d(loaded, [0, context.ignore_index])
    same = np.isin(classes, stored).all() and len(np.unique(stored[..., 0])) <= 2 * len(classes) + 8
    return file if context.file_dataset or same else ""
