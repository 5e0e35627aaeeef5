"""Values that batch without complaint and then spoil training."""

from __future__ import annotations

from typing import Any

from anybatch._collate import role_from_key
from anybatch._core import Array
from anybatch._doctor._context import CheckContext
from anybatch._doctor._scanning import ScannedField


def check_values(context: CheckContext) -> None:
    fields = {field.path: field for field in context.fields}
    for path, what, rows, examples in context.log.marked("nan"):
        if path in fields:
            message = f"{fields[path].name} holds {what} in {context.share(rows)}."
            advice = (
                "Look for a division by zero or a logarithm of zero, as when a blank image is normalised. If the "
                "values mark what was not measured, keep them out of the loss with a mask."
            )
            context.report(
                "nan", "warning", path, rows, message, advice=advice, seen=examples, leave_out=True
            )
    for path, _, rows, examples in context.log.marked("bad-edges"):
        # If most do so, the nodes are not in the sample.
        if path in fields and 2 * len(rows) <= context.count:
            message = f"{fields[path].name} points to nodes that its sample lacks in {context.share(rows)}."
            advice = "Number each graph's nodes from 0, and renumber its edges when nodes are taken out."
            context.report(
                "mismatch", "warning", path, rows, message, advice=advice, seen=examples, leave_out=True
            )
    for path, _, rows, examples in context.log.marked("fill"):
        if path in fields and path not in context.kept:
            _check_fill(context, fields[path], rows, examples)


def _check_fill(context: CheckContext, field: ScannedField, rows: Array, examples: dict[int, str]) -> None:
    """Report labels that hold the user's fill as a real class, unless the loss ignores it or a mask hides it."""
    layout = context.user_layout(field.path)
    fill: Any = getattr(layout, "fill", None)
    if fill is None:
        fill = context.collator.fill
    is_label = field.role == "mask" or (
        role_from_key(field.path) == "label" and "mask" not in str(field.path[-1])
    )
    if not is_label or not context.ragged_axes(field):
        return
    if fill == context.ignore_index or fill < 0 or getattr(layout, "mask", None):
        return
    context.layout_changes.setdefault(field.path, {})["fill"] = None
    message = (
        f"The fill of {field.name}, {fill}, is also a real class in {context.share(rows)}, so padding would "
        "be learnt as that class."
    )
    advice = "Fill it with the value that your loss ignores."
    context.report("fill", "warning", field.path, rows, message, advice=advice, seen=examples)
