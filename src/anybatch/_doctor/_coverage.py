"""The account of what was read and what was not, without which "no faults" would claim too much."""

from __future__ import annotations

from anybatch._collate import source
from anybatch._core import first_few, format_path
from anybatch._doctor._context import CheckContext
from anybatch._doctor._results import Skipped, pluralize
from anybatch._doctor._sources import CocoDataset, FileDataset


def list_checked(context: CheckContext) -> tuple[str, ...]:
    if context.file_dataset is None:
        checked = ["types and shapes"]
        for role, words in (("mask", "the classes in"), ("boxes", "the boxes in")):
            if names := [field.name for field in context.fields if field.role == role]:
                checked.append(f"{words} {first_few(names)}")
        checked.append("NaN and infinity in floats")
        return tuple(checked)
    checked = context.file_dataset.checked(context.count)
    if ("label",) in context.all_fields:
        checked.append("the pixels of the label files")
    return tuple(checked)


def list_skipped(context: CheckContext) -> tuple[Skipped, ...]:
    skipped = []
    if context.scan.stopped is not None:
        rest = "Any samples"
        if context.scan.total is not None:
            rest = f"The {pluralize(context.scan.total - context.count, 'sample')}"
        skipped.append(Skipped("samples", f"{rest} from index {context.count:,} on."))
    if context.file_dataset:
        skipped += _of_files(context, context.file_dataset)
    for path, _, rows, _ in context.log.marked("frames"):
        files = tuple(filter(None, (context.file(row, path, load=False) for row in rows.tolist())))
        message = f"All but the first frame of the animations or stacks in {context.share(rows)}."
        skipped.append(Skipped("pixels", message, format_path(path), files))
    visible = {field.path: field for field in context.fields}
    for path, reason in context.log.unread.items():
        if path in visible:
            skipped.append(
                Skipped("field", f"The values of {visible[path].name}, which {reason}.", format_path(path))
            )
    for path in sorted(context.kept, key=repr):
        has_parts = any(other[:-1] == path for other in context.all_fields if other)
        if path in visible and has_parts:
            message = f"The fields inside {visible[path].name}, which is kept as a list."
            skipped.append(Skipped("field", message, format_path(path)))
    return (*skipped, *context.skipped)


def _of_files(context: CheckContext, files: FileDataset) -> list[Skipped]:
    skipped = []
    if isinstance(files, CocoDataset) and not files.root:
        message = (
            "The image files, which were not found. Name their folder: "
            f"ab.doctor({source(files.file)}, images=...), or --images."
        )
        skipped.append(Skipped("pixels", message, "image"))
    elif not files.decode:
        message = f"{files.not_decoded()} Use decode=True, or --decode."
        skipped.append(Skipped("pixels", message, context.image.path_spec if context.image else "image"))
    is_annotated = isinstance(files, CocoDataset) and any(record.annotations for record in files.records)
    if isinstance(files, CocoDataset) and is_annotated and not files.content.has_objects:
        message = "The content of the annotations, which are captions or panoptic segments and not objects."
        skipped.append(Skipped("annotations", message, "annotations", (files.file,)))
    if files.unused:
        message = f"{pluralize(len(files.unused), 'label file')} with no image."
        skipped.append(Skipped("files", message, "label", files.unused))
    return [*skipped, *files.skipped]
