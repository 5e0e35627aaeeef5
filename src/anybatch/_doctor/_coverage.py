"""The account of what was read and what was not, without which "no faults" would claim too much."""

from __future__ import annotations

from anybatch._collate import source
from anybatch._core import first_few, format_path
from anybatch._doctor._case import Case
from anybatch._doctor._coco import Coco
from anybatch._doctor._scan import STREAM_SAMPLES, STREAM_SECONDS
from anybatch._doctor._skipped import Skipped, counted
from anybatch._doctor._sources import Source

STOPS = {
    "limit": "as far as the limit",
    "interrupted": "until interrupted",
    "failing": "until the stream failed",
    "unbounded": "as the stream may be endless: without a limit, reading ends at "
    f"{STREAM_SAMPLES:,} samples or {STREAM_SECONDS} s",
}


def what_was_checked(case: Case) -> tuple[str, ...]:
    if case.source is None:
        checked = ["types and shapes"]
        for role, words in (("mask", "the classes in"), ("boxes", "the boxes in")):
            if names := [track.name for track in case.tracks if track.role == role]:
                checked.append(f"{words} {first_few(names)}")
        checked.append("NaN and infinity in floats")
        return tuple(checked)
    checked = case.source.checked(case.count)
    if ("label",) in case.all_tracks:
        checked.append("the pixels of the label files")
    return tuple(checked)


def what_was_skipped(case: Case) -> tuple[Skipped, ...]:
    skipped = []
    if case.scan.stopped is not None:
        rest = "Any samples"
        if case.scan.total is not None:
            rest = f"The {counted(case.scan.total - case.count, 'sample')}"
        skipped.append(Skipped("samples", f"{rest} from index {case.count:,} on."))
    if case.source:
        skipped += _of_files(case, case.source)
    for path, _, rows, _ in case.ledger.marked("frames"):
        files = tuple(filter(None, (case.file(row, path, load=False) for row in rows.tolist())))
        message = f"All but the first frame of the animations or stacks in {case.share(rows)}."
        skipped.append(Skipped("pixels", message, format_path(path), files))
    visible = {track.path: track for track in case.tracks}
    for path, reason in case.ledger.unread.items():
        if path in visible:
            skipped.append(
                Skipped("field", f"The values of {visible[path].name}, which {reason}.", format_path(path))
            )
    for path in sorted(case.kept, key=repr):
        has_parts = any(other[:-1] == path for other in case.all_tracks if other)
        if path in visible and has_parts:
            message = f"The fields inside {visible[path].name}, which is kept as a list."
            skipped.append(Skipped("field", message, format_path(path)))
    return (*skipped, *case.skipped)


def _of_files(case: Case, files: Source) -> list[Skipped]:
    skipped = []
    if isinstance(files, Coco) and not files.root:
        message = (
            "The image files, which were not found. Name their folder: "
            f"ab.doctor({source(files.file)}, images=...), or --images."
        )
        skipped.append(Skipped("pixels", message, "image"))
    elif not files.decode:
        message = f"{files.not_decoded()} Use decode=True, or --decode."
        skipped.append(Skipped("pixels", message, case.image.spelling if case.image else "image"))
    is_annotated = isinstance(files, Coco) and any(record.annotations for record in files.records)
    if isinstance(files, Coco) and is_annotated and not files.content.has_objects:
        message = "The content of the annotations, which are captions or panoptic segments and not objects."
        skipped.append(Skipped("annotations", message, "annotations", (files.file,)))
    if files.unused:
        message = f"{counted(len(files.unused), 'label file')} with no image."
        skipped.append(Skipped("files", message, "label", files.unused))
    return [*skipped, *files.skipped]
