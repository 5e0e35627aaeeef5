"""Boxes that do not lie where their objects are: outside the image, at another scale, or with corners swapped."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial

from anybatch._core import Array, get_field
from anybatch._doctor import _fixes as fixes
from anybatch._doctor._case import Case
from anybatch._doctor._check_records import report_topic
from anybatch._doctor._ledger import Mark
from anybatch._doctor._trace import Call, last_resize, trace
from anybatch._doctor._track import Track

_TOPICS = (
    "stale",
    "outside",
    "outside-xy",
    "outside-yx",
    "backwards",
    "not-from-a-corner",
    "not-from-a-centre",
)
_MOVES = re.compile(r"crop|pad|letterbox|affine|rotat|perspective|zoom|mosaic", re.IGNORECASE)
"""Steps after which scaling alone does not put a box back on its object."""


def check_boxes(case: Case) -> None:
    for track in case.tracks:
        if track.path in case.kept:
            continue
        marks: dict[str, Mark] = {}
        for topic in _TOPICS:
            marks[topic] = "flaw", track.path, topic
        rows = {topic: case.ledger.rows(mark) for topic, mark in marks.items()}

        if len(rows["stale"]):
            _astray(case, track, rows["stale"], case.ledger.examples(marks["stale"]), stale=True)
        # Boxes may be listed as x, y or as y, x. They are outside only if they are so either way.
        order = min(("outside-xy", "outside-yx"), key=lambda topic: len(rows[topic]))
        for topic in ("outside", order):
            if len(rows[topic]):
                _astray(case, track, rows[topic], case.ledger.examples(marks[topic]), stale=False)
        as_corners = min(len(rows["not-from-a-corner"]), len(rows["not-from-a-centre"]))
        if 0 < 2 * len(rows["backwards"]) <= as_corners:
            examples = {}
            for row, box in case.ledger.examples(marks["backwards"]).items():
                examples[row] = f"{box}, where the other boxes are two corners"
            report_topic(case, "negative", track.path, rows["backwards"], examples)


def _astray(case: Case, track: Track, rows: Array, examples: dict[int, str], *, stale: bool) -> None:
    problem = "is not at the scale of its image" if stale else "reaches outside the image"
    message, details = f"{track.name} {problem} in {case.share(rows)}.", []
    resize, move = _observe(case, int(rows[0]))
    if call := move or resize:
        message += f" {call.step} was observed to {'crop or move' if move else 'resize'} the image."
        details = [f"index {rows[0]}: {call}"]

    is_common = 2 * len(rows) > case.count
    fix = ""
    if move:
        advice = "That leaves the boxes behind. Use a transform that takes the image and its boxes together."
    elif resize or stale or (is_common and not case.source):
        advice, fix = _scaling(case, track, int(rows[0]))
    else:
        advice = (
            "Check them against their images. A box that is cut off by the edge can be clipped. One that is far "
            "outside belongs to another image or another size, or has its far corner where its size should be."
        )
    case.report(
        "boxes",
        "warning",
        track.path,
        rows,
        message,
        advice=advice,
        fix=fix,
        seen=examples,
        details=details,
        leave_out=not fix and not move,
    )


def _observe(case: Case, row: int) -> tuple[Call | None, Call | None]:
    """The step that gave the image its size, and one that cropped, padded or turned it."""
    if case.image is None or case.stream or case.source:
        return None, None
    sample, calls = trace(partial(case.sample, row), case.pipeline.steps)
    if sample is None:
        return None, None
    shape = getattr(get_field(sample, case.image.path), "shape", tuple(case.image.table[row].tolist()))
    moves = (call for call in calls if _MOVES.search(call.step.name))
    return last_resize(calls, shape), next(moves, None)


def _scaling(case: Case, track: Track, row: int) -> tuple[str, str]:
    advice = (
        "A resize of the image alone leaves its boxes behind. Resize them together, as anybatch.geometry.Resize "
        "does. Or, if the image was only resized, scale them by its height and width before and after"
    )
    value = case.value(row, track.path)
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        return (
            f"{advice}. Run lengths keep their own size, so resize the masks that they give:",
            fixes.scale_annotations(),
        )
    if value is None or not (track.usual.kind == "entries" or track.usual.rank == 2):
        return f"{advice}.", ""
    if hasattr(value, "canvas_size"):
        return f"{advice}:", fixes.scale_boxes(track.usual, typed=True)
    return f"{advice}. Pass x_first=False for boxes that begin with y:", fixes.scale_boxes(
        track.usual, typed=False
    )
