"""Lists what was read and what was not. Without that, "no faults" would claim too much."""

from __future__ import annotations

from collections.abc import Iterator

from anybatch._collate import to_source
from anybatch._core import first_few, format_path
from anybatch._doctor._context import CheckContext
from anybatch._doctor._results import Skipped, pluralize
from anybatch._doctor._sources import CocoDataset, FileDataset


def list_checked(context: CheckContext) -> tuple[str, ...]:
    if context.file_dataset is not None:
        checked = context.file_dataset.checked(context.count)
        if ("label",) in context.all_fields:
            checked.append("the pixels of the label files")
        return tuple(checked)
    checked = ["types and shapes"]
    for role, words in (("mask", "the classes in"), ("boxes", "the boxes in")):
        names = [field.name for field in context.fields if field.role == role]
        if names:
            checked.append(f"{words} {first_few(names)}")
    checked.append("NaN and infinity in floats")
    return tuple(checked)


def list_skipped(context: CheckContext) -> tuple[Skipped, ...]:
    skipped = []
    if context.scan.stopped is not None:
        rest = "Any samples"
        if context.scan.total is not None:
            rest = f"The {pluralize(context.scan.total - context.count, 'sample')}"
        skipped.append(Skipped("samples", f"{rest} from index {context.count:,} on."))
    if context.file_dataset:
        skipped += _skipped_files(context, context.file_dataset)
    for path, _, rows, _ in context.log.marked("frames"):
        files = [context.file(row, path, load=False) for row in rows.tolist()]
        message = f"All but the first frame of the animations or stacks in {context.share(rows)}."
        skipped.append(Skipped("pixels", message, format_path(path), tuple(filter(None, files))))
    return (*skipped, *_skipped_fields(context), *context.skipped)


def _skipped_fields(context: CheckContext) -> Iterator[Skipped]:
    names = {field.path: field.name for field in context.fields}
    for path, reason in context.log.unread.items():
        if path in names:
            yield Skipped("field", f"The values of {names[path]}, which {reason}.", format_path(path))
    containers = {path[:-1] for path in context.all_fields if path}
    for path in sorted(context.kept, key=repr):
        if path in names and path in containers:
            message = f"The fields inside {names[path]}, which is kept as a list."
            yield Skipped("field", message, format_path(path))


def _skipped_files(context: CheckContext, dataset: FileDataset) -> Iterator[Skipped]:
    if isinstance(dataset, CocoDataset) and not dataset.root:
        message = (
            "The image files, which were not found. Name their folder: "
            f"ab.doctor({to_source(dataset.file)}, images=...), or --images."
        )
        yield Skipped("pixels", message, "image")
    elif not dataset.decode:
        message = f"{dataset.not_decoded()} Use decode=True, or --decode."
        yield Skipped("pixels", message, context.image.path_spec if context.image else "image")
    if isinstance(dataset, CocoDataset):
        is_annotated = any(record.annotations for record in dataset.records)
        if is_annotated and not dataset.content.has_objects:
            message = (
                "The content of the annotations, which are captions or panoptic segments and not objects."
            )
            yield Skipped("annotations", message, "annotations", (dataset.file,))
    if dataset.unused:
        message = f"{pluralize(len(dataset.unused), 'label file')} with no image."
        yield Skipped("files", message, "label", dataset.unused)
    yield from dataset.skipped
