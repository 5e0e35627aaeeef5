"""Samples whose field has another type, rank, dtype or number of channels than the rest."""

from __future__ import annotations

import numpy as np

from anybatch._collate import MOST_CHANNELS, NUMPY, SHORTEST_SOUND, channel_check, named
from anybatch._core import Array, dtype_kind, is_raw_dtype
from anybatch._doctor import _fixes as fixes
from anybatch._doctor._case import Case
from anybatch._doctor._check_channels import report_channels, report_colour_labels
from anybatch._doctor._track import Track


def check_forms(case: Case) -> None:
    for track in case.tracks:
        if track.path in case.kept:
            continue
        if track.usual.kind == "sparse":
            _sparse(case, track)
        odd: dict[str, Array] = {}
        for group in track.groups:
            # A toolkit takes the numbers in a label, whether or not they have a palette.
            if (
                case.is_read_by_toolkit
                and track.role == "mask"
                and {group.form.mode, track.usual.mode} <= {"L", "P"}
            ):
                continue
            if reason := track.difference(group.form):
                odd.setdefault(reason, np.zeros(case.count, bool))[group.rows] = True
        if track.role == "boxes" and track.is_array and track.usual.rank == 2:
            _other_columns(case, track)
        elif (axis := _channel_axis(case, track)) is not None:
            channels = track.table[:, axis]
            votes = np.bincount(channels[track.known], minlength=4) + np.array(
                [0, 0.2, 0, 0.5, *[0] * (channels.max() - 3)]
            )
            odd["channels"] = track.known & (channels != votes.argmax())
        if "type" in odd:
            _other_type(case, track, np.flatnonzero(odd["type"]))
        if shaped := [odd[reason] for reason in ("mode", "rank", "channels") if reason in odd]:
            report_channels(case, track, np.any(shaped, axis=0))
        elif case.source and track.role == "mask" and track.usual.rank == 3:
            report_colour_labels(case, track, np.flatnonzero(track.known), "has one channel of class numbers")
        if "dtype" in odd and not getattr(case.declared(track.path), "dtype", None):
            _other_dtype(case, track, np.flatnonzero(odd["dtype"]))


def _channel_axis(case: Case, track: Track) -> int | None:
    """The axis that differs as channels do, by the collator's own rule."""
    layout, usual = case.declared(track.path), track.usual
    if not track.is_array or usual.kind == "picture" or (layout and getattr(layout, "axes", 0) is not None):
        return None
    table = track.table[track.known]
    least, most = table.min(axis=0), table.max(axis=0)
    bounds = list(zip(least.tolist(), most.tolist()))
    column = case.column(track)
    for axis in np.flatnonzero((least < most) & (most <= MOST_CHANNELS)).tolist():
        check = channel_check(column, bounds, axis)
        if check is not None and check.find(NUMPY, lambda _: table).any():
            return int(axis)
    return None


def _other_type(case: Case, track: Track, rows: Array) -> None:
    def seen(row: int) -> str:
        libraries = [g.form.framework for g in track.groups if row in g.rows and g.form.framework]
        return " ".join([*map(str, libraries), track.describe(row)])

    usual = next(group for group in track.groups if group.form == track.usual)
    message = (
        f"{track.name} has another type in {case.share(rows)}. The rest are like: {seen(int(usual.rows[0]))}."
    )
    advice = "Return one type from the dataset."
    case.report("type", "error", track.path, rows, message, advice=advice, seen=seen, leave_out=True)


def _other_dtype(case: Case, track: Track, rows: Array) -> None:
    names = {group.form.dtype for group in track.groups if group.form.kind in ("array", "picture")} - {""}
    message = f"{track.name} has another dtype in {case.share(rows)}. The rest are {track.usual.dtype}."
    if widest := _common_dtype(track, names):
        case.changes.setdefault(track.path, {})["dtype"] = widest
        advice = f"The loader call batches them all as {widest}, with their values as they are."
        case.report("dtype", "error", track.path, rows, message, advice=advice)
        return
    fix = ""
    if track.role == "mask" or named(track.path) == "label":
        advice = (
            "Return one dtype from the dataset. Classes are whole numbers, so check that those stored as "
            "floats were not divided by 255 or blended."
        )
    elif track.role == "image" and names == {"uint8", "uint16"} and track.usual.framework == "numpy":
        advice = (
            "White is 255 in 8 bits and 65,535 in 16. If these use their whole range, bring all to one scale:"
        )
        fix = fixes.to_depth(track.usual)
    else:
        advice = (
            "A cast alone may mix scales: integers fill the range of their type, and floats mostly end at 1. "
            "Divide each by the full scale of its source, and return one dtype."
        )
    case.report("dtype", "error", track.path, rows, message, advice=advice, fix=fix, leave_out=True)


def _common_dtype(track: Track, names: set[str]) -> str | None:
    """The dtype that holds all of `names`, if a number means the same in each of them."""
    if any(is_raw_dtype(name) and name != "bfloat16" for name in names):
        return None
    widest = np.result_type(*("float32" if name == "bfloat16" else name for name in names)).name
    integers = {name for name in names if dtype_kind(name) in "biu"}
    is_classes = track.role == "mask" or named(track.path) == "label"
    if not integers or track.role == "boxes":
        return widest
    if integers == names and dtype_kind(widest) == "f":
        return None  # uint64 beside a signed type.
    if is_classes:
        return widest if integers == names else None
    if track.role == "image":
        return widest if names <= {"int32", "int64"} else None
    # Pixels and sound samples are stored in the narrow types, at the full scale of each.
    if integers == names:
        is_signal = "int16" in names and track.table.max(initial=0) >= SHORTEST_SOUND
        return None if is_signal or names == {"uint8", "uint16"} else widest
    return widest if integers <= {"int64", "bool"} else None


def _other_columns(case: Case, track: Track) -> None:
    rows = np.flatnonzero(track.known & (track.table[:, 1] != 4) & (track.table[:, 0] > 0))
    if len(rows):
        message = f"{track.name} does not have four numbers a box in {case.share(rows)}."
        advice = "Correct these boxes. A class or a score belongs in a field of its own."
        case.report("boxes", "error", track.path, rows, message, advice=advice, leave_out=True)


def _sparse(case: Case, track: Track) -> None:
    for part, word in (("rank", "number of axes"), ("dtype", "dtype")):
        usual = getattr(track.usual, part)
        odd = [g.rows for g in track.groups if g.form.kind == "sparse" and getattr(g.form, part) != usual]
        if odd:
            rows = np.sort(np.concatenate(odd))
            message = f"{track.name} has another {word} in {case.share(rows)}. The rest have {usual}."
            advice = f"Return one {word} from the dataset."
            case.report(part, "warning", track.path, rows, message, advice=advice, leave_out=True)
    # tf.data batches its own. The collator would take others for dense tensors, or for dicts.
    if track.usual.framework != "tensorflow":
        case.kept.add(track.path)
        advice = "The loader call keeps it as a list. To have it padded, make it dense in the dataset."
        case.report("ragged", "note", track.path, (), f"{track.name} is a sparse tensor.", advice=advice)
