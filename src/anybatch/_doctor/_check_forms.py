"""Samples whose field has another type, rank, dtype or number of channels than the rest."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from anybatch._backends import backend_of
from anybatch._collate._arithmetic import NUMPY
from anybatch._collate._column import Column
from anybatch._collate._field import Field, Origin
from anybatch._collate._shape_checks import channel_check
from anybatch._doctor import _mends as mends
from anybatch._doctor._case import Case
from anybatch._doctor._roles import MOST_CHANNELS, plane
from anybatch._doctor._sources import OnDisk
from anybatch._doctor._track import Track
from anybatch._dtypes import Array, decode, storage

_MOST_CHECKED = 20
_COLOUR = 'Convert them where the files are opened, with image.convert("RGB")'


def check_forms(case: Case) -> None:
    for track in case.tracks:
        if track.path in case.kept:
            continue
        odd: dict[str, Array] = {}
        for group in track.groups:
            if reason := track.difference(group.form):
                odd.setdefault(reason, np.zeros(case.count, bool))[group.rows] = True
        if (axis := _channel_axis(case, track)) is not None:
            channels = track.table[:, axis]
            votes = np.bincount(channels[track.known], minlength=4) + np.array(
                [0, 0.2, 0, 0.5, *[0] * (channels.max() - 3)]
            )
            odd["channels"] = track.known & (channels != votes.argmax())
        if "type" in odd:
            _other_type(case, track, np.flatnonzero(odd["type"]))
        if shaped := [odd[reason] for reason in ("mode", "rank", "channels") if reason in odd]:
            _other_channels(case, track, np.any(shaped, axis=0))
        elif case.source and track.role == "mask" and track.usual.rank == 3:
            _colour_labels(case, track, np.flatnonzero(track.known), "has one channel of class numbers")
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
    column = Column(Field(track.path, [], layout, Origin((), None)), [], usual.dtype or "float32")
    column.role, column.channel_axis = usual.typed, -3 if usual.typed == "image" else None
    for axis in np.flatnonzero((least < most) & (most <= MOST_CHANNELS)).tolist():
        check = channel_check(column, bounds, axis)
        if check is not None and check.find(NUMPY, lambda _: table).any():
            return int(axis)
    return None


def _like_the_rest(track: Track, odd: Array) -> int:
    """A sample of the usual form."""
    rows = np.concatenate([group.rows for group in track.groups if group.form[:4] == track.usual[:4]])
    return int(rows[~odd[rows]].min(initial=track.count - 1))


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
    widest = np.result_type(
        *(decode(np.zeros(0, storage(n)), n) if n == "bfloat16" else storage(n) for n in names)
    ).name
    case.changes.setdefault(track.path, {})["dtype"] = widest
    message = f"{track.name} has another dtype in {case.share(rows)}. The rest are {track.usual.dtype}."
    advice = (
        f"Check that their values are on the same scale as the rest. Batches can hold them all as {widest}."
    )
    case.report("dtype", "error", track.path, rows, message, advice=advice)


def _other_channels(case: Case, track: Track, flags: Array) -> None:
    rows, usual, like = np.flatnonzero(flags), track.usual, _like_the_rest(track, flags)
    rest, shape = f"The rest are like: {track.describe(like)}", tuple(track.table[like].tolist())
    theirs = [(g.form, g.shapes[flags[g.rows]]) for g in track.groups if flags[g.rows].any()]
    ranks = {form.rank for form, _ in theirs} | {usual.rank}
    few = all(
        (shapes.min(axis=1) <= MOST_CHANNELS).all() for form, shapes in theirs if form.rank == max(ranks) > 0
    )
    if track.role == "mask" and usual.rank == 2 and ranks <= {2, 3} and few:
        return _colour_labels(case, track, rows, f"is like: {track.describe(like)}")
    kind, what, fix = "channels", "other channels", ""
    advice = f"{_COLOUR}."
    if usual.kind == "picture":
        rest = f"The rest are {usual.mode}"
        what, advice, fix = (
            "another colour mode",
            "Convert every image where its file is opened:",
            mends.to_mode("RGB" if usual.mode == "P" else usual.mode),
        )
    elif ranks <= {2, 3} and usual.rank == 3 and few and min(shape) <= MOST_CHANNELS:
        axis = 2 if plane(shape) == (0, 1) else 0
        modes = {
            getattr(case.header(case.file(row, track.path)), "mode", "")
            for row in rows[:_MOST_CHECKED].tolist()
        }
        if mends.can_index(usual) and not modes & {"CMYK", "P"}:
            advice, fix = (
                f"{_COLOUR}. Or repeat grey and drop alpha:",
                mends.to_channels(axis, 3, shape[axis]),
            )
    elif ranks <= {1, 2} and 2 in ranks and few and max(shape) >= 1000:
        what, advice = "other channels, as when mono and stereo are mixed,", "Mix every sound down to mono."
        wide = next((shapes[0] for form, shapes in theirs if form.rank == 2), shape)
        if mends.can_index(usual) and usual.dtype.startswith("float"):
            advice, fix = advice[:-1] + ":", mends.to_mono(int(np.argmin(wide)), usual.rank == 2)
    elif len(ranks) > 1:
        kind, what = "rank", "another number of axes"
        advice = (
            "Give every sample the same axes. A missing channel axis or a stray squeeze() is the usual cause."
        )
    message = f"{track.name} has {what} in {case.share(rows)}. {rest}."
    return case.report(
        kind,
        "error",
        track.path,
        rows,
        message,
        advice=advice,
        fix=fix,
        seen=lambda row: _with_mode(case, track, row),
        leave_out=True,
    )


def _with_mode(case: Case, track: Track, row: int) -> str:
    header = None if track.usual.kind == "picture" else case.header(case.file(row, track.path))
    return track.describe(row) + (f", from a file in mode {header.mode}" if header else "")


def _colour_labels(case: Case, track: Track, rows: Array, proper: str) -> None:
    checked = rows[:_MOST_CHECKED].tolist()
    axes = {_repeated_axis(case.value(row, track.path)) for row in checked}
    files = [case.file(row, track.path) for row in checked]
    advice, fix = (
        "Their channels differ, so map each colour to its class and save them with one 8-bit channel.",
        "",
    )
    if None not in axes:
        advice = "Each holds the same numbers in every channel, so one channel is enough."
        if len(rows) <= _MOST_CHECKED and all(_is_grey_png(case, file) for file in files):
            advice, fix = f"{advice} This rewrites the files:", mends.resave_labels(files)
        elif len(axes - {-1}) <= 1 and (track.usual.kind == "picture" or mends.can_index(track.usual)):
            advice, fix = (
                f"{advice} Apply this to every label as it is loaded:",
                mends.to_one_channel(track.usual, max(axis or 0 for axis in axes)),
            )
    message = (
        f"{track.name} is saved in another mode or with channels in {case.share(rows)}. Such files look like "
        f"the others in a viewer. A proper label {proper}."
    )
    case.report(
        "channels",
        "error",
        track.path,
        rows,
        message,
        advice=advice,
        fix=fix,
        seen=lambda row: _with_mode(case, track, row),
        leave_out=len(rows) < case.count,
    )


def _repeated_axis(label: Any) -> int | None:
    """The channel axis if all channels are equal, -1 if there is none, and None if they differ."""
    with suppress(Exception):
        label = label.open() if isinstance(label, OnDisk) else label
        values = backend.to_numpy(label) if (backend := backend_of(label)) else np.asarray(label)
        if values.ndim == 2:
            return -1
        axis = 2 if plane(values.shape) == (0, 1) else 0
        colours = np.moveaxis(values, axis, 0)[: 3 if values.shape[axis] > 2 else 1]
        return axis if (colours == colours[0]).all() else None
    return None


def _is_grey_png(case: Case, file: str) -> bool:
    header = case.header(file)
    return (
        header is not None
        and header.format == "PNG"
        and _repeated_axis(OnDisk(file)) == 2
        and header.mode in ("RGB", "RGBA")
    )
