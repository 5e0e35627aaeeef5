"""Samples that could not be read, and fields that are not there."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from functools import partial

import numpy as np

from anybatch._core import Array, Path, first_few
from anybatch._doctor._case import Case
from anybatch._doctor._ledger import BRANCHES
from anybatch._doctor._scan import guarded
from anybatch._doctor._sources import OnDisk
from anybatch._doctor._track import Track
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


def check_failures(case: Case) -> None:
    for kind, (problem, advice) in _FAILURES.items():
        for path, cause, rows, examples in case.ledger.marked(kind):
            told = "Mend the code that reads them." if case.stream else advice.format(row=rows[0])
            if cause == "misspelt":
                told = (
                    "Their names have the backslashes, the drive or the letter case of another machine. Write "
                    "them as the files are named here, with forward slashes."
                )
            case.report(
                kind,
                "error",
                path,
                rows,
                f"{case.share(rows)} {problem.format(cause=cause)}.",
                advice=told,
                seen=examples,
                file=partial(_broken_file, case, path),
                leave_out=True,
            )


def _broken_file(case: Case, path: Path, row: int) -> str:
    """Of a sample's files, the one that does not open."""
    files = case.files(row)
    for file in filter(is_image_path, files if len(files) > 1 else ()):
        with suppress(Exception), guarded():
            OnDisk(file).header()
            continue
        return file
    return case.file(row, path)


def check_structure(case: Case) -> None:
    """Structures that cannot be lined up, and are better kept whole."""
    for path in case.ledger.crowded & case.all_tracks.keys():
        _keep(case, case.all_tracks[path], "has more different keys than can be followed")
    gaps = Counter(track.path[:-1] for track in case.tracks if track.path and _lacking(case, track).any())
    for track in case.tracks:
        if track.path in case.kept or track not in case.tracks:
            continue
        if track.usual.kind == "tuple" and len(lengths := np.unique(track.table[track.known])) > 1:
            if track.path:
                _keep(
                    case, track, f"is a tuple of {lengths[0]} to {lengths[-1]} values, which do not line up"
                )
            elif not case.flattens:
                _other_lengths(case, track)
        elif track.path and gaps[track.path] > _MOST_OPTIONAL_KEYS:
            _keep(case, track, f"has {gaps[track.path]} keys that only some samples have")


def _keep(case: Case, track: Track, problem: str) -> None:
    case.kept.add(track.path)
    advice = "Keep it as a list with one entry a sample."
    case.report("ragged", "note", track.path, (), f"{track.name} {problem}.", advice=advice)


def _other_lengths(case: Case, track: Track) -> None:
    lengths = track.table[:, 0]
    usual = np.bincount(lengths[track.known]).argmax()
    rows = np.flatnonzero(track.known & (lengths != usual))
    if 2 * len(rows) > case.count:
        return _keep(case, track, "is a sequence whose length varies")
    message = f"{case.share(rows)} do not have the {usual} values that the others have."
    return case.report(
        "type", "error", (), rows, message, advice="Return the same fields from every sample.", leave_out=True
    )


def _lacking(case: Case, track: Track) -> Array:
    if len(track.path) <= case.flattens or track.path[:-1] not in case.all_tracks:
        return np.zeros(case.count, bool)
    flags: Array = case.all_tracks[track.path[:-1]].rows(*BRANCHES) & ~track.rows() & ~case.faulty
    return flags


def check_gaps(case: Case) -> None:
    for track in case.tracks:
        if track.path in case.kept or (track.kept and track.path):
            continue
        gaps = {
            "missing": (_lacking(case, track), "is missing from"),
            "none": (track.rows("none"), "is None in"),
            "empty": (track.rows("empty") & (track.usual.rank > 1), "is an empty list or (0,) array in"),
        }
        for kind, (flags, problem) in gaps.items():
            if flags.any():
                rows = np.flatnonzero(flags)
                _gap(case, track, kind, rows, f"{track.name} {problem} {case.share(rows)}.")
    if case.source and (unused := case.source.unused):
        message = f"No image has the name of {len(unused):,} of the label files: {first_few(unused, 3)}."
        case.report("unused", "note", ("label",), (), message, advice="They are not read.", seen={})


def _gap(case: Case, track: Track, kind: str, rows: Array, message: str) -> None:
    if getattr(case.declared(track.path), "empty", None):
        return
    counted = track.is_array and track.usual.kind != "picture" and track.role != "image"
    counted &= track.role != "mask" or track.usual.rank > 2
    if counted and kind == "missing" and _has_no_objects(case, track, rows):
        case.optional.add(track.path)
        advice = "These images have no objects, so it is batched as empty."
        case.report(kind, "note", track.path, rows, message, advice=advice)
        return
    if counted and track.path:
        case.optional.add(track.path)
        advice, leave_out = "Let an empty array stand in for it.", False
    elif track.path and not track.is_array and track.usual.kind not in BRANCHES:
        case.kept.add(track.path)
        advice, leave_out = "Give it a value in the dataset, or keep it as a list with None for these.", False
    else:
        advice, leave_out = "Find out why the dataset has nothing for these.", True
    case.report(kind, "error", track.path, rows, message, advice=advice, leave_out=leave_out)


def _has_no_objects(case: Case, track: Track, rows: Array) -> bool:
    """Whether typed boxes beside this field are missing from the same samples, as in torchvision's wrapper."""
    for other in case.tracks:
        is_typed = other.usual.typed == "boxes" and other.path[:-1] == track.path[:-1]
        if is_typed and np.array_equal(np.flatnonzero(_lacking(case, other)), rows):
            return True
    return False
