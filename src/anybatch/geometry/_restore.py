"""Mapping a model's results back to each original image, and targets onto a batch's canvas."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anybatch._core import Array, BatchError
from anybatch.geometry._axes import AXES
from anybatch.geometry._coordinates import (
    Move,
    from_corners,
    move_boxes,
    move_keypoints,
    onto_canvas,
    rewrite,
    to_corners,
)
from anybatch.geometry._frame import BOX_FORMATS, KEYPOINT_FORMATS, LENGTH, Frame, choice, not_a_record, read
from anybatch.geometry._libraries import HOST, Library, library_of
from anybatch.geometry._libraries._base import Size
from anybatch.geometry._rule import height_and_width


def restore(
    record: Any,
    *,
    boxes: Any = None,
    keypoints: Any = None,
    masks: Any = None,
    logits: Any = None,
    canvas: Sequence[int] | None = None,
    box_format: str | None = None,
    normalized: bool | None = None,
    to_format: str | None = None,
    clip: bool = False,
    channels: str | None = None,
) -> dict[str, Any]:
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
        box_format, normalized: How the coordinates are written. By default, as `Resize` had them.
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
    way = _WayBack(
        None if canvas is None else height_and_width(canvas, "canvas"),
        box_format and choice("box_format", box_format, BOX_FORMATS),
        normalized,
        to_format and choice("to_format", to_format, BOX_FORMATS),
        clip,
        channels and choice("channels", channels, tuple(AXES)),
    )
    records = _on_host(record)
    frames = read(records)
    results = {}
    for name, value in {"boxes": boxes, "keypoints": keypoints, "masks": masks, "logits": logits}.items():
        if value is not None:
            try:
                back = getattr(way, name)
                results[name] = (
                    back(value, frames[0]) if records.ndim == 1 else _each(name, back, value, frames)
                )
            except BatchError as error:
                raise BatchError(f"Cannot restore {name}: {error}.") from error.__cause__
    return results


def renormalize(
    record: Any, *, canvas: Any, boxes: Any = None, keypoints: Any = None, box_format: str | None = None
) -> dict[str, Any]:
    """Turn fractions of each resized image into fractions of the padded batch. It runs in a graph too.

    Padding a batch leaves pixel coordinates right, and normalised ones too large. `canvas` is the
    batch's `(height, width)`; `boxes` and `keypoints` are padded arrays `[B, ...]` or lists of B.

    Examples:
        >>> import numpy as np
        >>> from anybatch.geometry import Resize
        >>> record = Resize(short=600, record="geometry")({"image": np.zeros((400, 500), np.uint8)})["geometry"]
        >>> renormalize(record, canvas=(1200, 1000), boxes=np.array([[0.0, 0.0, 1.0, 1.0]]))["boxes"].tolist()
        [[0.0, 0.0, 0.75, 0.5]]
    """
    library = library_of(record)
    if library is not None and library.is_symbolic(record):
        if library.shape(record)[-1:] not in ((LENGTH,), (None,)):
            raise not_a_record(f"its shape is {library.shape(record)}")
    else:
        library, record, canvas = HOST, _on_host(record), height_and_width(canvas, "canvas")
        for frame in filter(None, read(record)):
            _check_canvas(canvas, frame)
    swapped = None if box_format is None else choice("box_format", box_format, BOX_FORMATS) == "yxyx"
    results = {}
    for name, value in {"boxes": boxes, "keypoints": keypoints}.items():
        if value is not None:
            try:
                results[name] = _shrink(name, value, record, canvas, swapped, library)
            except BatchError as error:
                raise BatchError(f"Cannot renormalize {name}: {error}.") from error.__cause__
    return results


renormalize.autograph_info__ = None  # type: ignore[attr-defined]  # As for `Resize`.


def _shrink(name: str, value: Any, record: Any, canvas: Any, swapped: bool | None, ops: Library) -> Any:
    batched = len(ops.shape(record)) == 2
    if batched and ops is HOST and (library := library_of(value)) and None in library.shape(value):
        value = library.rows(value)
    if batched and isinstance(value, (list, tuple)):
        _check_count(len(value), ops.shape(record)[0])
        return [_shrink(name, each, record[row], canvas, swapped, ops) for row, each in enumerate(value)]

    def change(values: Any, ops: Library) -> Any:
        rank = len(ops.shape(values))
        if batched:
            _check_count(ops.shape(values)[0], ops.shape(record)[0])
        lead = (slice(None), *(None,) * (rank - 2)) if batched else ()
        frame = Frame(*(ops.cast(record[(*lead, column)], "float64") for column in range(LENGTH)))
        y, x = (own / ops.cast(canvas[at], "float64") for at, own in enumerate(frame.canvas))
        # The format is data in a graph, so the factors swap rather than the code.
        if name == "keypoints":
            swap = frame.keypoint_format == KEYPOINT_FORMATS.index("yx")
        else:
            swap = frame.box_format == BOX_FORMATS.index("yxyx") if swapped is None else swapped
        move = Move(ops.xp.where(swap, y, x), ops.xp.where(swap, x, y), 0 * x, 0 * y)
        return (
            move_boxes(values, move, "xyxy", ops)
            if name == "boxes"
            else move_keypoints(values, move, "xy", ops)
        )

    return rewrite(value, change, None)


def _on_host(record: Any) -> Array:
    if isinstance(record, (list, tuple)) and record and library_of(record[0]):
        return np.stack([_on_host(each) for each in record])
    library = library_of(record)
    if library is None:
        if not isinstance(record, (list, tuple)):
            raise not_a_record(f"it is a {type(record).__name__}")
        return np.asarray(record)
    if library.is_symbolic(record):
        raise BatchError(
            "restore gives each image a result of its own size, so it cannot run in a graph. "
            "Call it on what the graph returns."
        )
    return library.to_numpy(record)


def _check_count(values: int | None, records: int | None) -> None:
    if None not in (values, records) and values != records:
        raise BatchError(
            f"there are {records} records, but {values} entries. Give one entry an image; "
            "`anybatch.uncollate` turns a packed field into such a list"
        )


def _check_canvas(canvas: Size, frame: Frame) -> None:
    if canvas[0] < frame.canvas_height or canvas[1] < frame.canvas_width:
        raise BatchError(
            f"canvas={canvas} is smaller than the resized image, {frame.canvas}. "
            "It is the (height, width) of the padded batch that the model saw"
        )


def _each(name: str, back: Callable[[Any, Frame | None], Any], value: Any, frames: list[Frame | None]) -> Any:
    def rows(entries: Sequence[Any]) -> list[Any]:
        _check_count(len(entries), len(frames))
        results = []
        for row, (entry, frame) in enumerate(zip(entries, frames)):
            try:
                results.append(back(entry, frame))
            except BatchError as error:
                raise BatchError(f"in batch item {row}, {error}") from error.__cause__
        return results

    library = library_of(value)
    if library is None:
        if not isinstance(value, (list, tuple)):
            raise BatchError(f"it is a {type(value).__name__}, not an array or a list")
        return rows(value)
    if name in ("masks", "logits") or not all(isinstance(length, int) for length in library.shape(value)):
        return rows(library.rows(value))

    def whole(values: Array, _: Library) -> Array:
        # One trip to the host for the batch. Its filler rows keep their place and their fill.
        for row, (result, frame) in enumerate(zip(rows(list(values)), frames)):
            if frame is not None:
                values[row] = result
        return values

    return rewrite(value, whole, None)


@dataclass(frozen=True)
class _WayBack:
    """The options of `restore`, applied to one image's results."""

    canvas: Size | None
    box_format: str | None
    normalized: bool | None
    to_format: str | None
    clip: bool
    channels: str | None

    def boxes(self, boxes: Any, frame: Frame | None) -> Any:
        if frame is None:
            return boxes[:0]
        library = library_of(boxes)
        declared = library.declared_format(boxes) if library else None
        source = choice(
            "box_format", self.box_format or declared or BOX_FORMATS[frame.box_format], BOX_FORMATS
        )
        target, move = self.to_format or source, self._move(frame)

        def change(values: Array, _: Library) -> Array:
            values = move_boxes(values, move, source, HOST)
            if values.size and (self.clip or target != source):
                corners = to_corners(values, source)
                limit = (frame.width, frame.height) * 2
                values = from_corners(corners.clip(0, limit) if self.clip else corners, target)
            return np.ascontiguousarray(values)

        # A `BoundingBoxes` in another format would lie about itself, so a plain tensor is returned.
        return rewrite(boxes, change, frame.original if declared in (None, target) else None)

    def keypoints(self, points: Any, frame: Frame | None) -> Any:
        if frame is None:
            return points[:0]
        format, move = KEYPOINT_FORMATS[frame.keypoint_format], self._move(frame)

        def change(values: Array, _: Library) -> Any:
            values = move_keypoints(values, move, format, HOST, flat=isinstance(points, (list, tuple)))
            if self.clip and values.size:
                columns = values.reshape(-1, min(values.shape[-1], 3))
                columns[:, :2] = columns[:, :2].clip(
                    0, frame.original if format == "yx" else frame.original[::-1]
                )
                return columns.reshape(values.shape)
            return values

        return rewrite(points, change, frame.original)

    def masks(self, masks: Any, frame: Frame | None) -> Any:
        return self._map(masks, frame, smooth=False)

    def logits(self, logits: Any, frame: Frame | None) -> Any:
        return self._map(logits, frame, smooth=True)

    def _move(self, frame: Frame) -> Move:
        if self.canvas:
            _check_canvas(self.canvas, frame)
        normalized = frame.normalized if self.normalized is None else self.normalized
        return onto_canvas(
            frame, (1, 1), (self.canvas or frame.canvas) if normalized else (1, 1), HOST
        ).inverse()

    def _map(self, array: Any, frame: Frame | None, *, smooth: bool) -> Any:
        library = library_of(array)
        if library is None:
            raise BatchError(f"it is a {type(array).__name__}, not an array")
        if frame is None:
            return array[:0]
        if smooth and "float" not in library.dtype_name(array):
            raise BatchError(
                f"it holds {library.dtype_name(array)}, and a value between two classes is no class. "
                "Pass it as masks="
            )
        axis = self._axis(array, library, frame, smooth)

        def resized(values: Any, size: Size) -> Any:
            if smooth:
                return library.resample(values, axis, size, "bilinear", False)
            return library.nearest(values, axis, size)

        out, corner, size = array, frame.corner, library.size(array, axis)
        if self.canvas and size != self.canvas:
            # Only the cells that cover the image are scaled to the canvas, so padding cannot bleed in.
            start, count, scaled, inset = zip(*map(_cells, corner, frame.new, size, self.canvas))
            out, corner = resized(library.crop(out, axis, start, count), scaled), inset
        out = resized(library.crop(out, axis, corner, frame.new), frame.original)
        return library.rewrap(out, array, frame.original)

    def _axis(self, array: Any, library: Library, frame: Frame, smooth: bool) -> int:
        shape = library.shape(array)
        declared = library.declared_axis(array) or (self.channels and len(shape) > 2 and AXES[self.channels])
        axes = [declared] if declared else [-2, -3][: max(len(shape) - 1, 0)]
        sizes = {axis: library.size(array, axis) for axis in axes}
        if self.canvas:
            _check_canvas(self.canvas, frame)
            fitting = [axis for axis in axes if _same_aspect(sizes[axis], self.canvas)]
            problem = f"its shape {shape} is not canvas={self.canvas} at any one stride"
        else:
            fitting = [axis for axis in axes if all(a >= b for a, b in zip(sizes[axis], frame.canvas))]
            problem = (
                f"its shape {shape} is smaller than the resized image, {frame.canvas}. If the model's output "
                "has a stride, give the height and width of its input: canvas=images.shape[-2:] if channels "
                "come first, or canvas=images.shape[-3:-1] if they come last"
            )
        fitting = [axis for axis in fitting if sizes[axis] == (self.canvas or frame.canvas)] or fitting
        if not fitting:
            raise BatchError(problem)
        if len(fitting) > 1 and smooth:
            raise BatchError(
                f"its channel order is ambiguous in shape {shape}. Say which it is: "
                'channels="first" for [..., H, W], or channels="last" for [..., H, W, C]'
            )
        return int(fitting[0])


def _same_aspect(size: Size, canvas: Size) -> bool:
    """Whether one stride gives both lengths, each rounded up or down."""
    return min(size) > 0 and bool(abs(size[0] * canvas[1] - size[1] * canvas[0]) < canvas[0] + canvas[1])


def _cells(start: int, length: int, cells: int, canvas: int) -> tuple[int, int, int, int]:
    """The first cell under a span of the canvas, how many there are, their pixels, and the span's inset."""
    first, stop = start * cells // canvas, math.ceil((start + length) * cells / canvas)
    low, high = round(first * canvas / cells), round(stop * canvas / cells)
    return first, stop - first, high - low, start - low
