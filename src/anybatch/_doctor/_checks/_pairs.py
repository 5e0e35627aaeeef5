"""Fields that belong together: an image and its label, boxes and their classes."""

from __future__ import annotations

from itertools import combinations
from typing import NamedTuple

import numpy as np

from anybatch._collate import NUMPY_SIZE_OPS, candidate_images, mismatched_labels, role_from_key
from anybatch._core import Array
from anybatch._doctor._checks._rotation import report_swapped
from anybatch._doctor._context import CheckContext, FieldAxis
from anybatch._doctor._scanning import ScannedField
from anybatch._doctor._sources import dataset_attribute

_MOST_AXES = 48
_PROBED_ROWS = 512
_WORTH_COMPARING = 0.4
"""Two axes that agree in a smaller share of the probed samples are unrelated."""
_NEARLY_ALL = 0.9


def check_labels(context: CheckContext) -> None:
    """Each mask against the image's height and width."""
    image = context.image
    if image is None:
        return
    for field in context.arrays:
        is_of_another_crop = context.flattens and field.path[0] != image.path[0]
        if field.role == "mask" and not is_of_another_crop:
            _compare_with_image(context, field, image)


def _compare_with_image(context: CheckContext, label: ScannedField, image: ScannedField) -> None:
    comparable = image.has_shape & label.has_shape & ~context.faulty
    if not comparable.any():
        return
    image_sizes = image.sides()
    # The label's height and width are the two neighbouring axes that match the image most often.
    candidates = [label.sides()]
    for axis in range(label.usual.rank - 1):
        candidates.append(label.shapes[:, axis : axis + 2])
    label_sizes = max(candidates, key=lambda sizes: (sizes == image_sizes).all(axis=1).sum())
    comparable &= label_sizes.min(axis=1) > 0
    differs = comparable & (label_sizes != image_sizes).any(axis=1)
    is_swapped = differs & (label_sizes[:, ::-1] == image_sizes).all(axis=1)

    def seen(row: int) -> str:
        return "label {} x {}, image {} x {}".format(*label_sizes[row], *image_sizes[row])

    if is_swapped.any():
        message = f"{label.name} and {image.name} have height and width swapped"
        report_swapped(context, label, np.flatnonzero(is_swapped), message, seen)
    rows = np.flatnonzero(differs & ~is_swapped)
    if not len(rows):
        return
    most_differ = 2 * len(rows) > comparable.sum()
    if most_differ and _differ_on_purpose(context, label_sizes[comparable], image_sizes[comparable]):
        return
    message = f"{label.name} does not have the height and width of {image.name} in {context.share(rows)}."
    advice = (
        "Export these labels again at their images' size. If they show the same view at another scale, "
        "resize them with nearest-neighbour, which keeps the classes."
    )
    context.report("mismatch", "warning", label.path, rows, message, advice=advice, seen=seen, leave_out=True)


def _differ_on_purpose(context: CheckContext, labels: Array, images: Array) -> bool:
    """Labels at a fixed stride or size, or left at full size for evaluation as PaddleSeg does."""
    scale = np.median(labels / images.clip(min=1))
    has_one_scale = (np.abs(labels - images * scale) <= 1).all()
    if has_one_scale and abs(np.log2(scale)) > 0.9:  # A stride is a factor of about 2 or more.
        return True
    if len(labels) > 2 and (labels == labels[0]).all() and context.file_dataset is None:
        return True
    return bool(dataset_attribute(context.dataset, "mode") == "val")


def check_volumes(context: CheckContext) -> None:
    """Each label of three or more axes against its image's, by the collator's own rule."""
    columns = {field.path: context.column(field) for field in context.arrays}
    for field in context.arrays:
        if field.role != "mask" or field.usual.rank < 3 or context.flattens:
            continue
        image_columns = candidate_images(columns[field.path], list(columns.values()))
        images = [context.all_fields[column.field.path] for column in image_columns]
        rows = context.valid_rows(field)
        if not images or not len(rows) or getattr(context.user_layout(field.path), "own_size", False):
            continue
        label_shapes = field.shapes[rows].astype(np.int64)
        image_shapes = [image.shapes[rows].astype(np.int64) for image in images]
        is_odd = mismatched_labels(
            NUMPY_SIZE_OPS, label_shapes, image_shapes, known_to_fit=False, may_be_photo=True
        )
        if is_odd.any():
            rows = rows[is_odd]
            message = f"{field.name} does not have the size of {images[0].name} in {context.share(rows)}."
            advice = "Export these labels again at their images' size."
            context.report("mismatch", "warning", field.path, rows, message, advice=advice, leave_out=True)


class _ComparedAxis(NamedTuple):
    field: ScannedField
    axis: int
    varies: bool

    @property
    def lengths(self) -> Array:
        return self.field.shapes[:, self.axis]


def check_counts(context: CheckContext) -> None:
    """Find the axes that vary together, and the samples in which such a pair disagrees."""
    valid = ~context.faulty
    reported: set[bytes] = set()
    for first, second in combinations(_axes_to_compare(context)[:_MOST_AXES], 2):
        if first.field is second.field:
            continue
        rows = _disagreements(first, second, valid)
        if rows is None:
            continue
        if first.varies and second.varies:
            _link(context, (first.field.path, first.axis), (second.field.path, second.axis))
        # `check_labels` has compared a label with its image.
        is_label_and_image = {first.field.role, second.field.role} == {"image", "mask"}
        if len(rows) and not is_label_and_image and rows.tobytes() not in reported:
            reported.add(rows.tobytes())
            _report_counts(context, first, second, rows)


def _axes_to_compare(context: CheckContext) -> list[_ComparedAxis]:
    """The axes that vary, and those that count boxes or their classes."""
    axes = []
    for field in context.fields:
        if field.path in context.kept or not (field.is_array or field.usual.kind == "entries"):
            continue
        counts_objects = field.role == "boxes" or _is_classes(field)
        for axis, (low, high) in enumerate(context.extent(field)):
            if low < high or (counts_objects and axis == 0):
                axes.append(_ComparedAxis(field, axis, low < high))
    return axes


def _disagreements(first: _ComparedAxis, second: _ComparedAxis, valid: Array) -> Array | None:
    """The samples in which two related axes differ in length. None if the axes are not related."""
    one, other = first.lengths, second.lengths
    compared = np.flatnonzero((one >= 0) & (other >= 0) & valid)
    probed = compared[:: len(compared) // _PROBED_ROWS + 1]
    if not len(compared) or (one[probed] == other[probed]).mean() < _WORTH_COMPARING:
        return None
    rows: Array = compared[one[compared] != other[compared]]
    if not len(rows):
        return rows
    agreement = 1 - len(rows) / len(compared)
    if _are_boxes_and_classes(first, second):
        return rows if agreement >= 0.5 else None
    # Axes that mostly have one length agree by chance.
    commonest_share = np.unique(one[probed], return_counts=True)[1].max() / len(probed)
    return rows if agreement >= _NEARLY_ALL and commonest_share <= 0.5 else None


def _is_classes(field: ScannedField) -> bool:
    is_vector = field.usual.rank == 1 or (field.usual.rank == 2 and field.shapes[:, 1].max() == 1)
    return is_vector and role_from_key(field.path) in ("label", "position")


def _are_boxes_and_classes(first: _ComparedAxis, second: _ComparedAxis) -> bool:
    one, other = first.field, second.field
    if first.axis != 0 or second.axis != 0 or one.path[:-1] != other.path[:-1]:
        return False
    return (one.role == "boxes" and _is_classes(other)) or (other.role == "boxes" and _is_classes(one))


def _link(context: CheckContext, one: FieldAxis, other: FieldAxis) -> None:
    """Put two axes in one group. A group holds at most one axis of each field."""
    for group in context.linked_axes:
        if one in group or other in group:
            paths = {path for path, _ in group}
            group.extend((path, axis) for path, axis in (one, other) if path not in paths)
            return
    context.linked_axes.append([one, other])


def _report_counts(context: CheckContext, first: _ComparedAxis, second: _ComparedAxis, rows: Array) -> None:
    one, other = first.field.name, second.field.name
    difference = f"lengths on axes {first.axis} and {second.axis}"
    if first.axis == second.axis == 0:
        difference = "numbers of entries"
    context.report(
        "mismatch",
        "warning",
        second.field.path,
        rows,
        f"{one} and {other} have different {difference} in {context.share(rows)}, and agree in the rest.",
        advice="Whatever filters or cuts one of them must do the same to the other.",
        seen=lambda row: f"{one} has {first.lengths[row]}, {other} has {second.lengths[row]}",
        leave_out=True,
    )
