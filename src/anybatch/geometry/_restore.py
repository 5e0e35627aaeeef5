"""Mapping a model's results back to each original image.

Coordinates take the inverse of the transform that `Resize` applied. A map (masks or logits) is cropped to its
image before it is resized, so that the padding cannot bleed in. If the map has a stride, it takes two steps:

    map on the batch's canvas, at a stride
      -> crop the cells that cover the image, and scale them up to the canvas's resolution
      -> crop the image's own pixels, and resize them to the original size
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from anybatch._backends import (
    Backend,
    HeightWidth,
    ImageBackend,
    NativeArray,
    NativeImage,
    backend_of,
    image_backend_of,
)
from anybatch._core import Array, BatchError
from anybatch.geometry._arguments import NUMPY, parse_choice, parse_size
from anybatch.geometry._coordinates import (
    PIXELS,
    Coordinates,
    ScaleShift,
    apply_in_float64,
    declared_box_format,
    from_xyxy,
    move_boxes,
    move_keypoints,
    original_to_canvas,
    to_xyxy,
)
from anybatch.geometry._images import HEIGHT_AXES, ambiguous_channels, possible_height_axes
from anybatch.geometry._record import (
    BOX_FORMATS,
    KEYPOINT_FORMATS,
    GeometryRecord,
    check_one_entry_each,
    parse_records,
    records_to_numpy,
)

_RestoreOne = Callable[[NativeArray, GeometryRecord], NativeArray]


def restore(
    record: NativeArray,
    *,
    boxes: Coordinates | None = None,
    keypoints: Coordinates | None = None,
    masks: NativeImage | None = None,
    logits: NativeImage | None = None,
    canvas: Sequence[int] | None = None,
    box_format: str | None = None,
    normalized: bool | None = None,
    to_format: str | None = None,
    clip: bool = False,
    channels: str | None = None,
) -> dict[str, NativeArray]:
    """Map results on a resized, padded image back to the original image's pixels.

    With one record, each value is one image's. With a batch of records `[B, 12]`, each value is a
    `[B, ...]` array or a list of B entries; masks and logits then come back as lists, since their
    sizes differ. Filler rows give empty results.

    Args:
        record: What `Resize(record=...)` added to the sample.
        boxes: `[..., 4]`.
        keypoints: `[..., 2]`, or `[..., 3]` with a score that is left as it is.
        masks: Label maps or instance masks. The padding is cropped, then the nearest pixel is taken.
        logits: Scores per pixel. The padding is cropped, then they are interpolated.
        canvas: The `(height, width)` of the padded batch that the model saw. Give it if coordinates
            are fractions of that batch and not of each image, or if maps are at another resolution.
        box_format: How the boxes are written. By default, as `Resize` had them.
        normalized: Whether the coordinates are fractions. By default, as `Resize` had them.
        to_format: The format of the boxes returned. By default, the one they came in.
        clip: Keep boxes and keypoints within the original image.
        channels: "first" for maps `[..., H, W]`, "last" for `[..., H, W, C]`, where both would fit.

    Returns:
        A dict of the results that were given, each in its own library and on its own device.

    Examples:
        >>> import numpy as np
        >>> from anybatch.geometry import Resize
        >>> record = Resize(short=600, record="geometry")({"image": np.zeros((400, 500), np.uint8)})["geometry"]
        >>> restore(record, boxes=np.array([[0, 0, 150, 300]]))["boxes"].tolist()
        [[0.0, 0.0, 100.0, 200.0]]
        >>> restore(record, logits=np.zeros((21, 608, 768), np.float32))["logits"].shape
        (21, 400, 500)
    """
    restorer = _Restorer(
        canvas=None if canvas is None else parse_size("canvas", canvas),
        box_format=box_format and parse_choice("box_format", box_format, BOX_FORMATS),
        normalized=normalized,
        to_format=to_format and parse_choice("to_format", to_format, BOX_FORMATS),
        clip=clip,
        channels=channels and parse_choice("channels", channels, tuple(HEIGHT_AXES)),
    )
    record_array = records_to_numpy(record)
    records = parse_records(record_array)
    results = {}
    for name, value in {"boxes": boxes, "keypoints": keypoints, "masks": masks, "logits": logits}.items():
        if value is None:
            continue
        restore_one = getattr(restorer, f"restore_{name}")
        try:
            if record_array.ndim == 1:
                results[name] = _restore_entry(restore_one, value, records[0])
            else:
                results[name] = _restore_batch(
                    restore_one, value, records, is_map=name in ("masks", "logits")
                )
        except BatchError as error:
            raise BatchError(f"Cannot restore {name}: {error}.") from error.__cause__
    return results


def _restore_batch(
    restore_one: _RestoreOne, batch: NativeArray, records: list[GeometryRecord | None], *, is_map: bool
) -> NativeArray:
    """Restore each image's entry. A padded array of coordinates stays one array, and the rest become lists."""
    backend = backend_of(batch)
    if backend is None:
        if not isinstance(batch, (list, tuple)):
            raise BatchError(f"it is a {type(batch).__name__}, not an array or a list")
        return _restore_entries(restore_one, batch, records)
    is_ragged = not all(isinstance(length, int) for length in backend.static_shape(batch))
    if is_map or is_ragged:
        return _restore_entries(restore_one, backend.unstack(batch), records)

    def restore_rows(values: Array, _: Backend) -> Array:
        # The whole batch makes one trip to the host. Its filler rows keep their place and their fill.
        restored = _restore_entries(restore_one, list(values), records)
        for row, record in enumerate(records):
            if record is not None:
                values[row] = restored[row]
        return values

    return apply_in_float64(restore_rows, batch, canvas=None)


def _restore_entries(
    restore_one: _RestoreOne, entries: Sequence[NativeArray], records: list[GeometryRecord | None]
) -> list[NativeArray]:
    check_one_entry_each(len(entries), len(records))
    results = []
    for row, (entry, record) in enumerate(zip(entries, records)):
        try:
            results.append(_restore_entry(restore_one, entry, record))
        except BatchError as error:
            raise BatchError(f"in batch item {row}, {error}") from error.__cause__
    return results


def _restore_entry(
    restore_one: _RestoreOne, entry: NativeArray, record: GeometryRecord | None
) -> NativeArray:
    if record is not None:
        return restore_one(entry, record)
    # A filler row has no image, so its result is empty.
    if not hasattr(entry, "__getitem__"):
        raise BatchError(f"it is a {type(entry).__name__}, not an array")
    return entry[:0]


@dataclass(frozen=True)
class _Restorer:
    """The options of `restore`, with a method for each kind of result of one image."""

    canvas: HeightWidth | None
    box_format: str | None
    normalized: bool | None
    to_format: str | None
    clip: bool
    channels: str | None

    def restore_boxes(self, boxes: Coordinates, record: GeometryRecord) -> Coordinates:
        declared = declared_box_format(boxes)
        source_format = self.box_format or declared or BOX_FORMATS[record.box_format]
        source_format = parse_choice("box_format", source_format, BOX_FORMATS)
        target_format = self.to_format or source_format
        transform = self._canvas_to_original(record)

        def move(values: Array, _: Backend) -> Array:
            values = move_boxes(values, transform, source_format, NUMPY)
            if values.size and (self.clip or target_format != source_format):
                corners = to_xyxy(values, source_format)
                if self.clip:
                    corners = corners.clip(0, (record.width, record.height, record.width, record.height))
                values = from_xyxy(corners, target_format)
            return np.ascontiguousarray(values)

        if declared not in (None, target_format):
            # A `BoundingBoxes` would still claim its old format, so a plain tensor is returned.
            return apply_in_float64(move, boxes, canvas=None)
        return apply_in_float64(move, boxes, record.original_size)

    def restore_keypoints(self, points: Coordinates, record: GeometryRecord) -> Coordinates:
        format = KEYPOINT_FORMATS[record.keypoint_format]
        transform = self._canvas_to_original(record)
        flat = isinstance(points, (list, tuple))

        def move(values: Array, _: Backend) -> NativeArray:
            values = move_keypoints(values, transform, format, NUMPY, flat=flat)
            if not self.clip or not values.size:
                return values
            limits = (record.height, record.width) if format == "yx" else (record.width, record.height)
            one_point_a_row = values.reshape(-1, min(values.shape[-1], 3))
            one_point_a_row[:, :2] = one_point_a_row[:, :2].clip(0, limits)
            return one_point_a_row.reshape(values.shape)

        return apply_in_float64(move, points, record.original_size)

    def restore_masks(self, masks: NativeImage, record: GeometryRecord) -> NativeImage:
        return self._restore_map(masks, record, interpolate=False)

    def restore_logits(self, logits: NativeImage, record: GeometryRecord) -> NativeImage:
        return self._restore_map(logits, record, interpolate=True)

    def _canvas_to_original(self, record: GeometryRecord) -> ScaleShift:
        if self.canvas:
            record.check_fits(self.canvas)
        normalized = record.normalized if self.normalized is None else self.normalized
        canvas_unit: HeightWidth = PIXELS
        if normalized:
            canvas_unit = self.canvas or record.canvas
        return original_to_canvas(record, PIXELS, canvas_unit, NUMPY).inverse()

    def _restore_map(self, array: NativeImage, record: GeometryRecord, *, interpolate: bool) -> NativeImage:
        backend = image_backend_of(array)
        if backend is None:
            raise BatchError(f"it is a {type(array).__name__}, not an array")
        if interpolate and "float" not in backend.dtype_name(array):
            raise BatchError(
                f"it holds {backend.dtype_name(array)}, and a value between two classes is no class. "
                "Pass it as masks="
            )
        axes = self._fitting_axes(array, backend, record)
        if len(axes) > 1 and interpolate:
            raise ambiguous_channels(backend.static_shape(array))
        axis = axes[0]

        def crop_and_resize(
            image: NativeImage, corner: HeightWidth, size: HeightWidth, new_size: HeightWidth
        ) -> NativeImage:
            cropped = backend.crop(image, axis, corner, size)
            if interpolate:
                return backend.interpolate(cropped, axis, new_size, "bilinear", antialias=False)
            return backend.resize_nearest(cropped, axis, new_size)

        result = array
        corner = record.corner
        map_height, map_width = backend.image_size(array, axis)
        if self.canvas and (map_height, map_width) != self.canvas:
            rows = _covering_cells(record.top, record.resized_height, map_height, self.canvas[0])
            columns = _covering_cells(record.left, record.resized_width, map_width, self.canvas[1])
            result = crop_and_resize(
                result,
                (rows.first, columns.first),
                (rows.cells, columns.cells),
                (rows.pixels, columns.pixels),
            )
            corner = (rows.offset, columns.offset)
        result = crop_and_resize(result, corner, record.resized_size, record.original_size)
        return backend.rewrap(result, array, record.original_size)

    def _fitting_axes(self, array: NativeImage, backend: ImageBackend, record: GeometryRecord) -> list[int]:
        """The positions of the height at which the map fits the canvas. There is at least one."""
        shape = backend.static_shape(array)
        declared = backend.declared_height_axis(array)
        if declared:
            axes = [declared]
        elif self.channels and len(shape) > 2:
            axes = [HEIGHT_AXES[self.channels]]
        else:
            axes = possible_height_axes(len(shape))
        sizes = {axis: backend.image_size(array, axis) for axis in axes}

        if self.canvas:
            record.check_fits(self.canvas)
            fitting = [axis for axis in axes if _is_at_one_stride(sizes[axis], self.canvas)]
            if not fitting:
                raise BatchError(f"its shape {shape} is not canvas={self.canvas} at any one stride")
        else:
            fitting = [axis for axis in axes if _covers(sizes[axis], record.canvas)]
            if not fitting:
                raise BatchError(
                    f"its shape {shape} is smaller than the resized image, {record.canvas}. If the model's output "
                    "has a stride, give the height and width of its input: canvas=images.shape[-2:] if channels "
                    "come first, or canvas=images.shape[-3:-1] if they come last"
                )
        canvas = self.canvas or record.canvas
        exactly_fitting = [axis for axis in fitting if sizes[axis] == canvas]
        return exactly_fitting or fitting


def _covers(size: HeightWidth, canvas: HeightWidth) -> bool:
    return bool(size[0] >= canvas[0] and size[1] >= canvas[1])


def _is_at_one_stride(size: HeightWidth, canvas: HeightWidth) -> bool:
    """Whether one stride gives both lengths, each rounded up or down."""
    return min(size) > 0 and bool(abs(size[0] * canvas[1] - size[1] * canvas[0]) < canvas[0] + canvas[1])


class _CoveringCells(NamedTuple):
    """The cells of a strided map that cover an image, along one axis."""

    first: int
    cells: int
    pixels: int  # How many pixels of the canvas they span.
    offset: int  # Where the image begins among those pixels.


def _covering_cells(start: int, length: int, map_length: int, canvas_length: int) -> _CoveringCells:
    first = start * map_length // canvas_length
    stop = math.ceil((start + length) * map_length / canvas_length)
    first_pixel = round(first * canvas_length / map_length)
    stop_pixel = round(stop * canvas_length / map_length)
    return _CoveringCells(first, stop - first, stop_pixel - first_pixel, start - first_pixel)
