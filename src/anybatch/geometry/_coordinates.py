"""Moving boxes, keypoints and polygons with their image.

Resizing scales and shifts each axis. A position takes both, and a length takes only the scale:

    >>> transform = ScaleShift(scale_x=2.0, scale_y=2.0, shift_x=0.0, shift_y=10.0)
    >>> move_boxes(np.array([[1.0, 1, 4, 4]]), transform, "xywh", NUMPY).tolist()
    [[2.0, 12.0, 8.0, 8.0]]

The arithmetic is in doubles, so a result is rounded only once. `ops` is the backend that does it: TensorFlow's in
a graph, and otherwise NumPy's, whatever library the coordinates came from.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from anybatch._backends import Backend, HeightWidth, Length, NativeArray, backend_of
from anybatch._core import Array, BatchError
from anybatch.geometry._arguments import NUMPY
from anybatch.geometry._record import GeometryRecord

Coordinates = NativeArray | Sequence[object]
"""An array of any library, or nested lists of numbers."""

PIXELS = (1, 1)
"""The unit of coordinates that are not normalised."""

# What each column of a format holds: a position (x, y) or a length (w, h).
_COLUMNS = {"xyxy": "xyxy", "xywh": "xywh", "cxcywh": "xywh", "yxyx": "yxyx", "xy": "xy", "yx": "yx"}


class ScaleShift(NamedTuple):
    """`x * scale_x + shift_x`, and likewise for y. Each entry is a float, or an array with one for each image."""

    scale_x: NativeArray
    scale_y: NativeArray
    shift_x: NativeArray
    shift_y: NativeArray

    def inverse(self) -> "ScaleShift":
        return ScaleShift(
            1 / self.scale_x, 1 / self.scale_y, -self.shift_x / self.scale_x, -self.shift_y / self.scale_y
        )

    def columns(self, format: str, ops: Backend) -> tuple[NativeArray, NativeArray]:
        """The scale and the shift of each column of a format, along a new last axis."""
        scale_of = {"x": self.scale_x, "w": self.scale_x, "y": self.scale_y, "h": self.scale_y}
        shift_of = {"x": self.shift_x, "y": self.shift_y}
        scales = []
        shifts = []
        for column in _COLUMNS[format]:
            scales.append(scale_of[column])
            shifts.append(shift_of.get(column, 0 * self.shift_x))
        if isinstance(self.scale_x, float):
            return np.array(scales), np.array(shifts)
        return ops.module.stack(scales, -1), ops.module.stack(shifts, -1)


def original_to_canvas(
    record: GeometryRecord, original_unit: HeightWidth, canvas_unit: HeightWidth, ops: Backend
) -> ScaleShift:
    """The transform from the original image to the canvas.

    Each unit is the number of pixels that a coordinate of 1 stands for: `PIXELS`, or the size it is a fraction of.
    """

    def along(*lengths: Length) -> tuple[NativeArray, NativeArray]:
        if ops is not NUMPY:
            lengths = tuple(ops.asarray(length, "float64") for length in lengths)
        original, resized, start, unit_before, unit_after = lengths
        return unit_before * resized / (original * unit_after), start / unit_after

    scale_y, shift_y = along(
        record.height, record.resized_height, record.top, original_unit[0], canvas_unit[0]
    )
    scale_x, shift_x = along(
        record.width, record.resized_width, record.left, original_unit[1], canvas_unit[1]
    )
    return ScaleShift(scale_x, scale_y, shift_x, shift_y)


def apply_in_float64(
    function: Callable[[NativeArray, Backend], NativeArray],
    coordinates: Coordinates,
    canvas: HeightWidth | None,
) -> NativeArray:
    """Call `function(doubles, ops)`, and return the result in the form that the coordinates came in.

    Lists stay lists, doubles stay doubles, and other arrays become float32. A subclass such as `BoundingBoxes`
    is kept if `canvas` gives the size of the image that the result belongs to.
    """
    backend = backend_of(coordinates)
    if backend is None:
        moved = function(_list_to_doubles(coordinates), NUMPY).tolist()
        return tuple(moved) if isinstance(coordinates, tuple) else moved

    dtype = "float64" if backend.dtype_name(coordinates) == "float64" else "float32"
    if backend.is_symbolic(coordinates):
        return backend.cast(function(backend.cast(coordinates, "float64"), backend), dtype)

    doubles = backend.to_numpy_widened(coordinates).astype(np.float64)
    values = function(doubles, NUMPY).astype(dtype, copy=False)
    result = backend.from_numpy_like(values, coordinates)
    if canvas is None:
        return result
    return backend.rewrap(result, coordinates, canvas)


def _list_to_doubles(coordinates: object) -> Array:
    try:
        values = np.array(coordinates, np.float64)
    except (TypeError, ValueError) as error:
        raise BatchError("it is neither an array nor a rectangular list of numbers") from error
    if not values.ndim:
        raise BatchError(f"it is {coordinates!r}, not an array or a list of numbers")
    return values


def declared_box_format(boxes: Coordinates) -> str | None:
    """The format that the type of the boxes records, as that of torchvision's `BoundingBoxes` does."""
    backend = backend_of(boxes)
    if backend is None:
        return None
    return backend.declared_box_format(boxes)


def move_boxes(boxes: NativeArray, transform: ScaleShift, format: str, ops: Backend) -> NativeArray:
    shape = ops.static_shape(boxes)
    if shape == (0,):
        return boxes
    if not shape or shape[-1] not in (4, None):
        raise BatchError(
            f"boxes have 4 columns, but its shape is {shape}. "
            "Keep scores and labels in fields of their own, and pass only the coordinates: "
            "boxes[..., :4] if they come first, or boxes[..., -4:] if they come last"
        )
    scale, shift = transform.columns(format, ops)
    return boxes * scale + shift


def move_keypoints(
    points: NativeArray, transform: ScaleShift, format: str, ops: Backend, *, flat: bool = False
) -> NativeArray:
    """Move `[..., 2]` points, or `[..., 3]` with a visibility. `flat` allows COCO's `x0, y0, v0, x1, ...`."""
    shape = ops.static_shape(points)
    if shape == (0,):
        return points
    if flat and shape[-1] > 3 and shape[-1] % 3 == 0:
        triples = points.reshape(*shape[:-1], -1, 3)
        return move_keypoints(triples, transform, format, ops).reshape(shape)
    if not shape or shape[-1] not in (2, 3):
        raise BatchError(
            f"keypoints have 2 columns, or 3 with visibility, but its shape is {shape}. "
            "If they lie in one run, give them an axis, where POINTS is their number for each object and "
            "COLUMNS is 2 or 3: keypoints.reshape(*keypoints.shape[:-1], POINTS, COLUMNS)"
        )
    scale, shift = transform.columns(format, ops)
    moved = points[..., :2] * scale + shift
    if shape[-1] == 2:
        return moved
    # COCO writes (0, 0, 0) for a point that nobody labelled, so that is not a position.
    unlabelled = (points[..., :1] == 0) & (points[..., 1:2] == 0) & (points[..., 2:] == 0)
    moved = ops.module.where(unlabelled, points[..., :2], moved)
    return ops.module.stack([moved[..., 0], moved[..., 1], points[..., 2]], -1)


def move_polygon(polygon: NativeArray, transform: ScaleShift, ops: Backend) -> NativeArray:
    """Move `[..., 2]` points, or COCO's flat `x0, y0, x1, y1, ...`."""
    shape = ops.static_shape(polygon)
    scale, shift = transform.columns("xy", ops)
    if len(shape) > 1 and shape[-1] == 2:
        return polygon * scale + shift
    if not shape or (shape[-1] is not None and shape[-1] % 2):
        raise BatchError(f"a polygon is [x0, y0, x1, y1, ...] or [N, 2], but its shape is {shape}")
    points = ops.module.reshape(polygon, (-1, 2))
    return ops.module.reshape(points * scale + shift, ops.module.shape(polygon))


def to_xyxy(boxes: Array, format: str) -> Array:
    position, size = boxes[..., :2], boxes[..., 2:]
    if format == "xywh":
        return np.concatenate([position, position + size], -1)
    if format == "cxcywh":
        return np.concatenate([position - size / 2, position + size / 2], -1)
    if format == "yxyx":
        return boxes[..., [1, 0, 3, 2]]
    return boxes


def from_xyxy(boxes: Array, format: str) -> Array:
    low, high = boxes[..., :2], boxes[..., 2:]
    if format == "xywh":
        return np.concatenate([low, high - low], -1)
    if format == "cxcywh":
        return np.concatenate([(low + high) / 2, high - low], -1)
    if format == "yxyx":
        return boxes[..., [1, 0, 3, 2]]
    return boxes
