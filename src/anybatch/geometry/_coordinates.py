"""Moving boxes and points. The arithmetic is in doubles, so a result is rounded only once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from anybatch._core import Array, BatchError
from anybatch.geometry._frame import Frame
from anybatch.geometry._libraries import HOST, Library, library_of

# What each column holds: a position (x, y) or a length (w, h).
_COLUMNS = {"xyxy": "xyxy", "xywh": "xywh", "cxcywh": "xywh", "yxyx": "yxyx", "xy": "xy", "yx": "yx"}


class Move(NamedTuple):
    """`x * scale_x + shift_x`, and likewise for y."""

    scale_x: Any
    scale_y: Any
    shift_x: Any
    shift_y: Any

    def inverse(self) -> "Move":
        return Move(
            1 / self.scale_x, 1 / self.scale_y, -self.shift_x / self.scale_x, -self.shift_y / self.scale_y
        )

    def columns(self, format: str, math: Library) -> tuple[Any, Any]:
        """The scale and the shift of each column of a format, along a new last axis."""
        scales = [self.scale_x if column in "xw" else self.scale_y for column in _COLUMNS[format]]
        moves = {"x": self.shift_x, "y": self.shift_y}
        shifts = [moves.get(column, 0 * self.shift_x) for column in _COLUMNS[format]]
        if isinstance(self.scale_x, float):
            return np.array(scales), np.array(shifts)
        return math.xp.stack(scales, -1), math.xp.stack(shifts, -1)


def onto_canvas(frame: Frame, source: tuple[Any, Any], target: tuple[Any, Any], math: Library) -> Move:
    """From the original to the canvas. `source` and `target` are what a coordinate of 1 means on each."""

    def along(old: Any, new: Any, start: Any, before: Any, after: Any) -> tuple[Any, Any]:
        if math is not HOST:
            old, new, start, before, after = (
                math.cast(n, "float64") for n in (old, new, start, before, after)
            )
        return before * new / (old * after), start / after

    (scale_y, shift_y), (scale_x, shift_x) = map(
        along, frame.original, frame.new, frame.corner, source, target
    )
    return Move(scale_x, scale_y, shift_x, shift_y)


def rewrite(coordinates: Any, change: Callable[[Any, Library], Any], canvas: tuple[Any, Any] | None) -> Any:
    """Apply `change` in doubles. Lists stay lists, doubles stay doubles, and the rest become float32."""
    library = library_of(coordinates)
    if library is None:
        try:
            values = np.array(coordinates, np.float64)
        except (TypeError, ValueError) as error:
            raise BatchError("it is neither an array nor a rectangular list of numbers") from error
        if not values.ndim:
            raise BatchError(f"it is {coordinates!r}, not an array or a list of numbers")
        moved = change(values, HOST).tolist()
        return tuple(moved) if isinstance(coordinates, tuple) else moved
    dtype = "float64" if library.dtype_name(coordinates) == "float64" else "float32"
    if library.is_symbolic(coordinates):
        return library.cast(change(library.cast(coordinates, "float64"), library), dtype)
    values = change(library.to_numpy(coordinates).astype(np.float64), HOST).astype(dtype, copy=False)
    return library.rewrap(library.from_numpy(values, coordinates), coordinates, canvas)


def move_boxes(boxes: Any, move: Move, format: str, math: Library) -> Any:
    shape = math.shape(boxes)
    if shape == (0,):
        return boxes
    if shape[-1:] not in ((4,), (None,)):
        raise BatchError(
            f"boxes have 4 columns, but its shape is {shape}. "
            "Keep scores and labels in fields of their own, and pass only the coordinates: "
            "boxes[..., :4] if they come first, or boxes[..., -4:] if they come last"
        )
    scale, shift = move.columns(format, math)
    return boxes * scale + shift


def move_keypoints(points: Any, move: Move, format: str, math: Library, *, flat: bool = False) -> Any:
    """Move `[..., 2]` points, or `[..., 3]` with a visibility. `flat` allows COCO's runs of triples."""
    shape = math.shape(points)
    if shape == (0,):
        return points
    if flat and shape[-1] > 3 and shape[-1] % 3 == 0:
        return move_keypoints(points.reshape(*shape[:-1], -1, 3), move, format, math).reshape(shape)
    if shape[-1:] not in ((2,), (3,)):
        raise BatchError(
            f"keypoints have 2 columns, or 3 with visibility, but its shape is {shape}. "
            "If they lie in one run, give them an axis, where POINTS is their number for each object and "
            "COLUMNS is 2 or 3: keypoints.reshape(*keypoints.shape[:-1], POINTS, COLUMNS)"
        )
    xp = math.xp
    scale, shift = move.columns(format, math)
    moved = points[..., :2] * scale + shift
    if shape[-1] == 2:
        return moved
    # (0, 0, 0) is COCO's point that nobody labelled, and is no position.
    unlabelled = (points[..., :1] == 0) & (points[..., 1:2] == 0) & (points[..., 2:] == 0)
    moved = xp.where(unlabelled, points[..., :2], moved)
    return xp.stack([moved[..., 0], moved[..., 1], points[..., 2]], -1)


def move_polygon(polygon: Any, move: Move, math: Library) -> Any:
    """Move `[..., 2]` points, or COCO's flat `x0, y0, x1, y1, ...`."""
    shape = math.shape(polygon)
    scale, shift = move.columns("xy", math)
    if len(shape) > 1 and shape[-1] == 2:
        return polygon * scale + shift
    if not shape or (shape[-1] or 0) % 2:
        raise BatchError(f"a polygon is [x0, y0, x1, y1, ...] or [N, 2], but its shape is {shape}")
    xp = math.xp
    return xp.reshape(xp.reshape(polygon, (-1, 2)) * scale + shift, xp.shape(polygon))


def to_corners(boxes: Array, format: str) -> Array:
    """Boxes as xyxy."""
    first, second = boxes[..., :2], boxes[..., 2:]
    if format == "xywh":
        return np.concatenate([first, first + second], -1)
    if format == "cxcywh":
        return np.concatenate([first - second / 2, first + second / 2], -1)
    return boxes[..., [1, 0, 3, 2]] if format == "yxyx" else boxes


def from_corners(boxes: Array, format: str) -> Array:
    """The reverse of `to_corners`."""
    low, high = boxes[..., :2], boxes[..., 2:]
    if format == "xywh":
        return np.concatenate([low, high - low], -1)
    if format == "cxcywh":
        return np.concatenate([(low + high) / 2, high - low], -1)
    return to_corners(boxes, format)
