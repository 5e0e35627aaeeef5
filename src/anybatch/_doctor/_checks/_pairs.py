"""Fields that belong together: an image and its label, boxes and their classes."""

from __future__ import annotations

from itertools import combinations

import numpy as np

from anybatch._collate import NUMPY, images_of, named, unlike_image
from anybatch._core import Array, Path
from anybatch._doctor._checks._rotation import report_swapped
from anybatch._doctor._context import CheckContext
from anybatch._doctor._scanning import ScannedField
from anybatch._doctor._sources import dataset_attribute

_MOST_AXES = 48
_NEARLY_ALL = 0.9
_PROBED_ROWS = 512


def check_labels(context: CheckContext) -> None:
    """Each mask against the image's height and width."""
    if (image := context.image) is None:
        return
    sizes = image.sides()
    for field in context.arrays:
        both = image.has_shape & field.has_shape & ~context.faulty
        of_another_crop = context.flattens and field.path[0] != image.path[0]
        if field.role != "mask" or of_another_crop or not both.any():
            continue
        pairs = (field.shapes[:, axis : axis + 2] for axis in range(field.usual.rank - 1))
        own = max([field.sides(), *pairs], key=lambda pair: (pair == sizes).all(axis=1).sum())
        both &= own.min(axis=1) > 0
        differ = both & (own != sizes).any(axis=1)
        swapped = differ & (own[:, ::-1] == sizes).all(axis=1)
        differ &= ~swapped

        def seen(row: int, own: Array = own) -> str:
            return "label {} x {}, image {} x {}".format(*own[row], *sizes[row])

        if len(rows := np.flatnonzero(swapped)):
            message = f"{field.name} and {image.name} have height and width swapped"
            report_swapped(context, field, rows, message, seen)
        rows = np.flatnonzero(differ)
        if len(rows) and not (2 * len(rows) > both.sum() and _by_design(context, own[both], sizes[both])):
            message = (
                f"{field.name} does not have the height and width of {image.name} in {context.share(rows)}."
            )
            advice = (
                "Export these labels again at their images' size. If they show the same view at another scale, "
                "resize them with nearest-neighbour, which keeps the classes."
            )
            context.report(
                "mismatch", "warning", field.path, rows, message, advice=advice, seen=seen, leave_out=True
            )


def check_volumes(context: CheckContext) -> None:
    """Each label of three or more axes against its image's, by the collator's own rule."""
    columns = {field.path: context.column(field) for field in context.arrays}
    for field in context.arrays:
        if field.role != "mask" or field.usual.rank < 3 or context.flattens:
            continue
        images = [
            context.all_fields[c.field.path] for c in images_of(columns[field.path], [*columns.values()])
        ]
        rows = np.flatnonzero(field.has_shape & ~context.faulty)
        if not images or not len(rows) or getattr(context.user_layout(field.path), "own_size", False):
            continue
        tables = [image.shapes[rows].astype(np.int64) for image in images]
        odd = unlike_image(
            NUMPY, field.shapes[rows].astype(np.int64), tables, known_to_fit=False, may_be_photo=True
        )
        if odd.any():
            message = (
                f"{field.name} does not have the size of {images[0].name} in {context.share(rows[odd])}."
            )
            advice = "Export these labels again at their images' size."
            context.report(
                "mismatch", "warning", field.path, rows[odd], message, advice=advice, leave_out=True
            )


def _by_design(context: CheckContext, labels: Array, images: Array) -> bool:
    """Labels at a fixed stride or size, or left at full size for evaluation as PaddleSeg does."""
    scale = np.median(labels / images.clip(min=1))
    strided = (np.abs(labels - images * scale) <= 1).all() and abs(np.log2(scale)) > 0.9
    fixed = len(labels) > 2 and (labels == labels[0]).all() and context.file_dataset is None
    return bool(strided or fixed) or dataset_attribute(context.dataset, "mode") == "val"


def check_counts(context: CheckContext) -> None:
    """Find the axes that vary together, and the samples in which such a pair disagrees."""
    valid, axes = ~context.faulty, []
    for field in context.fields:
        if field.path not in context.kept and (field.is_array or field.usual.kind == "entries"):
            extent = field.extent(valid)
            is_counted = field.role == "boxes" or _is_classes(field)
            axes += [
                (field, position, low < high)
                for position, (low, high) in enumerate(extent)
                if low < high or (is_counted and not position)
            ]
    reported: set[bytes] = set()
    for (first, a, varies), (second, b, too) in combinations(axes[:_MOST_AXES], 2):
        if first is second:
            continue
        one, other = first.shapes[:, a], second.shapes[:, b]
        both = np.flatnonzero((one >= 0) & (other >= 0) & valid)
        probed = both[:: len(both) // _PROBED_ROWS + 1]
        if not len(both) or (one[probed] == other[probed]).mean() < 0.4:
            continue
        rows = both[one[both] != other[both]]
        agree = 1 - len(rows) / len(both)
        boxes = a == b == 0 and first.path[:-1] == second.path[:-1] and _are_objects(first, second)
        by_chance = np.unique(one[probed], return_counts=True)[1].max() / len(probed)
        if len(rows) and not (agree >= 0.5 if boxes else agree >= _NEARLY_ALL and by_chance <= 0.5):
            continue
        if varies and too:
            _link(context, (first.path, a), (second.path, b))
        # A label against its image has been judged already.
        if (
            len(rows)
            and not {first.role, second.role} >= {"image", "mask"}
            and rows.tobytes() not in reported
        ):
            reported.add(rows.tobytes())
            _disagree(context, (first, a), (second, b), rows)


def _is_classes(field: ScannedField) -> bool:
    single = field.usual.rank == 1 or (field.usual.rank == 2 and field.shapes[:, 1].max() == 1)
    return single and named(field.path) in ("label", "position")


def _are_objects(first: ScannedField, second: ScannedField) -> bool:
    return any(
        boxes.role == "boxes" and _is_classes(other) for boxes, other in ((first, second), (second, first))
    )


def _link(context: CheckContext, one: tuple[Path, int], other: tuple[Path, int]) -> None:
    linked = next((group for group in context.linked_axes if one in group or other in group), None)
    if linked is None:
        context.linked_axes.append([one, other])
    else:
        linked += [axis for axis in (one, other) if all(axis[0] != path for path, _ in linked)]


def _disagree(
    context: CheckContext, first: tuple[ScannedField, int], second: tuple[ScannedField, int], rows: Array
) -> None:
    (one, a), (other, b) = first, second
    what = "numbers of entries" if a == b == 0 else f"lengths on axes {a} and {b}"
    context.report(
        "mismatch",
        "warning",
        other.path,
        rows,
        f"{one.name} and {other.name} have different {what} in {context.share(rows)}, and agree in the rest.",
        advice="Whatever filters or cuts one of them must do the same to the other.",
        seen=lambda row: f"{one.name} has {one.shapes[row, a]}, {other.name} has {other.shapes[row, b]}",
        leave_out=True,
    )
