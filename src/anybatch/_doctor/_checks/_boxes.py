"""Boxes that do not lie where their objects are: outside the image, at another scale, or with corners swapped."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial

from anybatch._core import Array, get_field
from anybatch._doctor import _fixes as fixes
from anybatch._doctor._checks._records import report_topic
from anybatch._doctor._context import CheckContext
from anybatch._doctor._scanning import MarkKey, ScannedField
from anybatch._doctor._transforms import TransformCall, last_resize, trace_transforms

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


def check_boxes(context: CheckContext) -> None:
    for field in context.fields:
        if field.path in context.kept:
            continue
        marks: dict[str, MarkKey] = {}
        for topic in _TOPICS:
            marks[topic] = "flaw", field.path, topic
        rows = {topic: context.log.rows(mark) for topic, mark in marks.items()}

        if len(rows["stale"]):
            _report_misplaced(context, field, rows["stale"], context.log.examples(marks["stale"]), stale=True)
        # Boxes may be listed as x, y or as y, x. They are outside only if they are so either way.
        order = min(("outside-xy", "outside-yx"), key=lambda topic: len(rows[topic]))
        for topic in ("outside", order):
            if len(rows[topic]):
                _report_misplaced(
                    context, field, rows[topic], context.log.examples(marks[topic]), stale=False
                )
        as_corners = min(len(rows["not-from-a-corner"]), len(rows["not-from-a-centre"]))
        if 0 < 2 * len(rows["backwards"]) <= as_corners:
            examples = {}
            for row, box in context.log.examples(marks["backwards"]).items():
                examples[row] = f"{box}, where the other boxes are two corners"
            report_topic(context, "negative", field.path, rows["backwards"], examples)


def _report_misplaced(
    context: CheckContext, field: ScannedField, rows: Array, examples: dict[int, str], *, stale: bool
) -> None:
    problem = "is not at the scale of its image" if stale else "reaches outside the image"
    message, details = f"{field.name} {problem} in {context.share(rows)}.", []
    resize, move = _observe(context, int(rows[0]))
    if call := move or resize:
        message += f" {call.step} was observed to {'crop or move' if move else 'resize'} the image."
        details = [f"index {rows[0]}: {call}"]

    is_common = 2 * len(rows) > context.count
    fix = ""
    if move:
        advice = "That leaves the boxes behind. Use a transform that takes the image and its boxes together."
    elif resize or stale or (is_common and not context.file_dataset):
        advice, fix = _scaling(context, field, int(rows[0]))
    else:
        advice = (
            "Check them against their images. A box that is cut off by the edge can be clipped. One that is far "
            "outside belongs to another image or another size, or has its far corner where its size should be."
        )
    context.report(
        "boxes",
        "warning",
        field.path,
        rows,
        message,
        advice=advice,
        fix=fix,
        seen=examples,
        details=details,
        leave_out=not fix and not move,
    )


def _observe(context: CheckContext, row: int) -> tuple[TransformCall | None, TransformCall | None]:
    """The step that gave the image its size, and one that cropped, padded or turned it."""
    if context.image is None or context.stream or context.file_dataset:
        return None, None
    sample, calls = trace_transforms(partial(context.sample, row), context.pipeline.steps)
    if sample is None:
        return None, None
    shape = getattr(get_field(sample, context.image.path), "shape", tuple(context.image.shapes[row].tolist()))
    moves = (call for call in calls if _MOVES.search(call.step.name))
    return last_resize(calls, shape), next(moves, None)


def _scaling(context: CheckContext, field: ScannedField, row: int) -> tuple[str, str]:
    advice = (
        "A resize of the image alone leaves its boxes behind. Resize them together, as anybatch.geometry.Resize "
        "does. Or, if the image was only resized, scale them by its height and width before and after"
    )
    value = context.value(row, field.path)
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        return (
            f"{advice}. Run lengths keep their own size, so resize the masks that they give:",
            fixes.scale_annotations(),
        )
    if value is None or not (field.usual.kind == "entries" or field.usual.rank == 2):
        return f"{advice}.", ""
    if hasattr(value, "canvas_size"):
        return f"{advice}:", fixes.scale_boxes(field.usual, typed=True)
    return f"{advice}. Pass x_first=False for boxes that begin with y:", fixes.scale_boxes(
        field.usual, typed=False
    )
