"""Fields that belong together: an image and its label, boxes and their classes."""

from __future__ import annotations

from itertools import combinations

import numpy as np

from anybatch._collate import NUMPY, images_of, named, unlike_image
from anybatch._core import Array, Path
from anybatch._doctor._case import Case
from anybatch._doctor._check_rotation import report_swapped
from anybatch._doctor._names import inherited
from anybatch._doctor._track import Track

_MOST_AXES = 48
_NEARLY_ALL = 0.9
_GLANCE = 512


def check_labels(case: Case) -> None:
    """Each mask against the image's height and width."""
    if (image := case.image) is None:
        return
    sizes = image.sides()
    for track in case.arrays:
        both = image.known & track.known & ~case.faulty
        of_another_crop = case.flattens and track.path[0] != image.path[0]
        if track.role != "mask" or of_another_crop or not both.any():
            continue
        pairs = (track.table[:, axis : axis + 2] for axis in range(track.usual.rank - 1))
        own = max([track.sides(), *pairs], key=lambda pair: (pair == sizes).all(axis=1).sum())
        both &= own.min(axis=1) > 0
        differ = both & (own != sizes).any(axis=1)
        swapped = differ & (own[:, ::-1] == sizes).all(axis=1)
        differ &= ~swapped

        def seen(row: int, own: Array = own) -> str:
            return "label {} x {}, image {} x {}".format(*own[row], *sizes[row])

        if len(rows := np.flatnonzero(swapped)):
            message = f"{track.name} and {image.name} have height and width swapped"
            report_swapped(case, track, rows, message, seen)
        rows = np.flatnonzero(differ)
        if len(rows) and not (2 * len(rows) > both.sum() and _by_design(case, own[both], sizes[both])):
            message = (
                f"{track.name} does not have the height and width of {image.name} in {case.share(rows)}."
            )
            advice = (
                "Export these labels again at their images' size. If they show the same view at another scale, "
                "resize them with nearest-neighbour, which keeps the classes."
            )
            case.report(
                "mismatch", "warning", track.path, rows, message, advice=advice, seen=seen, leave_out=True
            )


def check_volumes(case: Case) -> None:
    """Each label of three or more axes against its image's, by the collator's own rule."""
    columns = {track.path: case.column(track) for track in case.arrays}
    for track in case.arrays:
        if track.role != "mask" or track.usual.rank < 3 or case.flattens:
            continue
        images = [case.all_tracks[c.field.path] for c in images_of(columns[track.path], [*columns.values()])]
        rows = np.flatnonzero(track.known & ~case.faulty)
        if not images or not len(rows) or getattr(case.declared(track.path), "own_size", False):
            continue
        tables = [image.table[rows].astype(np.int64) for image in images]
        odd = unlike_image(
            NUMPY, track.table[rows].astype(np.int64), tables, known_to_fit=False, may_be_photo=True
        )
        if odd.any():
            message = f"{track.name} does not have the size of {images[0].name} in {case.share(rows[odd])}."
            advice = "Export these labels again at their images' size."
            case.report("mismatch", "warning", track.path, rows[odd], message, advice=advice, leave_out=True)


def _by_design(case: Case, labels: Array, images: Array) -> bool:
    """Labels at a fixed stride or size, or left at full size for evaluation as PaddleSeg does."""
    scale = np.median(labels / images.clip(min=1))
    strided = (np.abs(labels - images * scale) <= 1).all() and abs(np.log2(scale)) > 0.9
    fixed = len(labels) > 2 and (labels == labels[0]).all() and case.source is None
    return bool(strided or fixed) or inherited(case.dataset, "mode") == "val"


def check_counts(case: Case) -> None:
    """Find the axes that vary together, and the samples in which such a pair disagrees."""
    sound, axes = ~case.faulty, []
    for track in case.tracks:
        if track.path not in case.kept and (track.is_array or track.usual.kind == "entries"):
            extent = track.extent(sound)
            counted = track.role == "boxes" or _is_classes(track)
            axes += [
                (track, at, low < high)
                for at, (low, high) in enumerate(extent)
                if low < high or (counted and not at)
            ]
    told: set[bytes] = set()
    for (first, a, varies), (second, b, too) in combinations(axes[:_MOST_AXES], 2):
        if first is second:
            continue
        one, other = first.table[:, a], second.table[:, b]
        both = np.flatnonzero((one >= 0) & (other >= 0) & sound)
        glance = both[:: len(both) // _GLANCE + 1]
        if not len(both) or (one[glance] == other[glance]).mean() < 0.4:
            continue
        rows = both[one[both] != other[both]]
        agree = 1 - len(rows) / len(both)
        boxes = a == b == 0 and first.path[:-1] == second.path[:-1] and _are_objects(first, second)
        by_chance = np.unique(one[glance], return_counts=True)[1].max() / len(glance)
        if len(rows) and not (agree >= 0.5 if boxes else agree >= _NEARLY_ALL and by_chance <= 0.5):
            continue
        if varies and too:
            _link(case, (first.path, a), (second.path, b))
        # A label against its image has been judged already.
        if len(rows) and not {first.role, second.role} >= {"image", "mask"} and rows.tobytes() not in told:
            told.add(rows.tobytes())
            _disagree(case, (first, a), (second, b), rows)


def _is_classes(track: Track) -> bool:
    single = track.usual.rank == 1 or (track.usual.rank == 2 and track.table[:, 1].max() == 1)
    return single and named(track.path) in ("label", "position")


def _are_objects(first: Track, second: Track) -> bool:
    return any(
        boxes.role == "boxes" and _is_classes(other) for boxes, other in ((first, second), (second, first))
    )


def _link(case: Case, one: tuple[Path, int], other: tuple[Path, int]) -> None:
    linked = next((group for group in case.links if one in group or other in group), None)
    if linked is None:
        case.links.append([one, other])
    else:
        linked += [axis for axis in (one, other) if all(axis[0] != path for path, _ in linked)]


def _disagree(case: Case, first: tuple[Track, int], second: tuple[Track, int], rows: Array) -> None:
    (one, a), (other, b) = first, second
    what = "numbers of entries" if a == b == 0 else f"lengths on axes {a} and {b}"
    case.report(
        "mismatch",
        "warning",
        other.path,
        rows,
        f"{one.name} and {other.name} have different {what} in {case.share(rows)}, and agree in the rest.",
        advice="Whatever filters or cuts one of them must do the same to the other.",
        seen=lambda row: f"{one.name} has {one.table[row, a]}, {other.name} has {other.table[row, b]}",
        leave_out=True,
    )
