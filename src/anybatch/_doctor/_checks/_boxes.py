"""Boxes that do not lie where their objects are: outside the image, at another scale, or with corners swapped."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial

from anybatch._core import Array, get_field
from anybatch._doctor import _fixes as fixes
from anybatch._doctor._checks._flaw_topics import report_topic
from anybatch._doctor._context import CheckContext
from anybatch._doctor._scanning import ScannedField
from anybatch._doctor._transforms import TransformCall, last_resize, trace_transforms

_MOVES = re.compile(r"crop|pad|letterbox|affine|rotat|perspective|zoom|mosaic", re.IGNORECASE)
"""Steps after which scaling alone does not put a box back on its object."""


def check_boxes(context: CheckContext) -> None:
    for field in context.fields:
        if field.path not in context.kept:
            _check_field(context, field)


def _check_field(context: CheckContext, field: ScannedField) -> None:
    """Weigh the flaws that `_scanning/_boxes.py` has marked, and whose meaning depends on the other samples."""

    def rows(topic: str) -> Array:
        return context.log.rows(("flaw", field.path, topic))

    def examples(topic: str) -> dict[int, str]:
        return context.log.examples(("flaw", field.path, topic))

    # Bare boxes may be listed as x, y or as y, x. The order that puts fewer outside is taken to be theirs.
    outside_in_own_order = min(("outside-xy", "outside-yx"), key=lambda topic: len(rows(topic)))
    for topic in ("stale", "outside", outside_in_own_order):
        if len(rows(topic)):
            _report_misplaced(context, field, rows(topic), examples(topic), stale=topic == "stale")

    # A box that runs backwards is wrong if many more samples show that the boxes are two corners.
    showing_corners = min(len(rows("not-from-a-corner")), len(rows("not-from-a-centre")))
    if 0 < 2 * len(rows("backwards")) <= showing_corners:
        seen = {
            row: f"{box}, where the other boxes are two corners" for row, box in examples("backwards").items()
        }
        report_topic(context, "negative", field.path, rows("backwards"), seen)


def _report_misplaced(
    context: CheckContext, field: ScannedField, rows: Array, examples: dict[int, str], *, stale: bool
) -> None:
    problem = "is not at the scale of its image" if stale else "reaches outside the image"
    message = f"{field.name} {problem} in {context.share(rows)}."
    details = []
    resize, move = _observe_transforms(context, int(rows[0]))
    if call := move or resize:
        message += f" {call.step} was observed to {'crop or move' if move else 'resize'} the image."
        details = [f"index {rows[0]}: {call}"]

    is_common = 2 * len(rows) > context.count
    fix = ""
    if move:
        advice = "That leaves the boxes behind. Use a transform that takes the image and its boxes together."
    elif resize or stale or (is_common and not context.file_dataset):
        advice, fix = _scaling_fix(context, field, int(rows[0]))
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


def _observe_transforms(context: CheckContext, row: int) -> tuple[TransformCall | None, TransformCall | None]:
    """The step that gave the image its size, and one that cropped, padded or turned it."""
    if context.image is None or context.stream or context.file_dataset:
        return None, None
    sample, calls = trace_transforms(partial(context.sample, row), context.pipeline.steps)
    if sample is None:
        return None, None
    shape = getattr(get_field(sample, context.image.path), "shape", tuple(context.image.shapes[row].tolist()))
    moves = (call for call in calls if _MOVES.search(call.step.name))
    return last_resize(calls, shape), next(moves, None)


def _scaling_fix(context: CheckContext, field: ScannedField, row: int) -> tuple[str, str]:
    """Advice and a fix that scale the boxes with their image."""
    advice = (
        "A resize of the image alone leaves its boxes behind. Resize them together, as anybatch.geometry.Resize "
        "does. Or, if the image was only resized, scale them by its height and width before and after"
    )
    value = context.value(row, field.path)
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        advice += ". Run lengths keep their own size, so resize the masks that they give:"
        return advice, fixes.scale_annotations()
    if value is None or not (field.usual.kind == "entries" or field.usual.rank == 2):
        return f"{advice}.", ""
    if hasattr(value, "canvas_size"):
        return f"{advice}:", fixes.scale_boxes(field.usual, typed=True)
    advice += ". Pass x_first=False for boxes that begin with y:"
    return advice, fixes.scale_boxes(field.usual, typed=False)
