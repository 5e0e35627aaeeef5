"""Values that batch without complaint and then spoil training."""

from __future__ import annotations

from functools import partial
from typing import Any

from anybatch._collate._names import named
from anybatch._doctor import _mends as mends
from anybatch._doctor._case import Case
from anybatch._doctor._trace import last_resize, trace
from anybatch._doctor._track import Track
from anybatch._dtypes import Array
from anybatch._tree import get

WHITE = 255


def check_values(case: Case) -> None:
    tracks = {track.path: track for track in case.tracks if track.path not in case.kept}
    for path, what, rows, examples in case.ledger.marked("nan"):
        if path in tracks:
            message = f"{tracks[path].name} holds {what} in {case.share(rows)}."
            advice = (
                "Look for a division by zero or a logarithm of zero, as when a blank image is normalised."
            )
            case.report("nan", "warning", path, rows, message, advice=advice, seen=examples, leave_out=True)
    for path, _, rows, examples in case.ledger.marked("white"):
        if path in tracks and path not in case.ledger.multiclass and case.ignore_index == WHITE:
            message = (
                f"{tracks[path].name} holds only 0 and 255. With an ignore index of 255, the usual one, the "
                "foreground gets no gradient and the model learns background alone."
            )
            advice = "Make the foreground class 1 as each label is loaded, before any padding:"
            fix = mends.white_to_one(tracks[path].usual)
            case.report("mask-values", "warning", path, rows, message, advice=advice, fix=fix, seen=examples)
    for path, _, rows, examples in case.ledger.marked("fill"):
        if path in tracks:
            _real_fill(case, tracks[path], rows, examples)
    boxes = [(len(rows), path, rows, seen) for path, _, rows, seen in case.ledger.marked("outside")]
    for path, track in tracks.items():
        for _, _, rows, examples in (mark for mark in case.ledger.marked("stale") if mark[0] == path):
            _astray(case, track, rows, examples, "is not at the scale of its image in")
        # Boxes may be listed as x, y or as y, x. They are outside only if they are so either way.
        orders = [order for marked, order, _, _ in case.ledger.marked("outside") if marked == path]
        if "" in orders or len(orders) == 2:
            _, _, rows, examples = min((mark for mark in boxes if mark[1] == path), key=lambda mark: mark[0])
            _astray(case, track, rows, examples, "reaches outside the image in")


def _real_fill(case: Case, track: Track, rows: Array, examples: dict[int, str]) -> None:
    layout = case.declared(track.path)
    fill: Any = case.collator.fill if getattr(layout, "fill", None) is None else layout.fill
    is_label = track.role == "mask" or (named(track.path) == "label" and "mask" not in str(track.path[-1]))
    padded = any(low < high for low, high in track.extent(~case.faulty))
    if is_label and padded and fill != case.ignore_index and fill >= 0 and not getattr(layout, "mask", None):
        case.changes.setdefault(track.path, {})["fill"] = None
        message = (
            f"The fill of {track.name}, {fill}, is also a real class in {case.share(rows)}, so padding would "
            "be learnt as that class."
        )
        advice = "Fill it with the value that your loss ignores."
        case.report("fill", "warning", track.path, rows, message, advice=advice, seen=examples)


def _astray(case: Case, track: Track, rows: Array, examples: dict[int, str], problem: str) -> None:
    message, details = f"{track.name} {problem} {case.share(rows)}.", []
    if case.image is not None and not case.stream and not case.source:
        sample, calls = trace(partial(case.sample, int(rows[0])), case.pipeline.steps)
        shape = tuple(case.image.table[rows[0]].tolist())
        if sample is not None and (
            call := last_resize(calls, getattr(get(sample, case.image.path), "shape", shape))
        ):
            message += f" {call.step} was observed to resize the image."
            details = [f"index {rows[0]}: {call}"]
    advice = (
        "A resize of the image alone leaves its boxes behind. Resize them together, as "
        "anybatch.geometry.Resize does, or scale the boxes by the image's height and width before and after:"
    )
    fix = mends.scale_boxes(track.usual.kind == "entries" and named(track.path) != "boxes")
    case.report(
        "boxes", "warning", track.path, rows, message, advice=advice, fix=fix, seen=examples, details=details
    )
