"""Values that batch without complaint and then spoil training."""

from __future__ import annotations

from typing import Any

from anybatch._collate import named
from anybatch._core import Array
from anybatch._doctor._case import Case
from anybatch._doctor._track import Track


def check_values(case: Case) -> None:
    tracks = {track.path: track for track in case.tracks}
    for path, what, rows, examples in case.ledger.marked("nan"):
        if path in tracks:
            message = f"{tracks[path].name} holds {what} in {case.share(rows)}."
            advice = (
                "Look for a division by zero or a logarithm of zero, as when a blank image is normalised. If the "
                "values mark what was not measured, keep them out of the loss with a mask."
            )
            case.report("nan", "warning", path, rows, message, advice=advice, seen=examples, leave_out=True)
    for path, _, rows, examples in case.ledger.marked("astray"):
        # If most do so, the nodes are not in the sample.
        if path in tracks and 2 * len(rows) <= case.count:
            message = f"{tracks[path].name} points to nodes that its sample lacks in {case.share(rows)}."
            advice = "Number each graph's nodes from 0, and renumber its edges when nodes are taken out."
            case.report(
                "mismatch", "warning", path, rows, message, advice=advice, seen=examples, leave_out=True
            )
    for path, _, rows, examples in case.ledger.marked("fill"):
        if path in tracks and path not in case.kept:
            _real_fill(case, tracks[path], rows, examples)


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
