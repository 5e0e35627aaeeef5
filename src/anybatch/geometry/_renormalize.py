"""Rescaling normalised coordinates after padding has made their image larger."""

import numpy as np

from anybatch._backends import Backend, NativeArray, backend_of
from anybatch._core import BatchError
from anybatch.geometry._arguments import NUMPY, parse_choice, parse_size
from anybatch.geometry._coordinates import (
    Coordinates,
    ScaleShift,
    apply_in_float64,
    move_boxes,
    move_keypoints,
)
from anybatch.geometry._record import (
    BOX_FORMATS,
    KEYPOINT_FORMATS,
    RECORD_LENGTH,
    GeometryRecord,
    check_one_entry_each,
    not_a_record,
    parse_records,
    records_to_numpy,
)


def renormalize(
    record: NativeArray,
    *,
    canvas: tuple[int, int] | NativeArray,
    boxes: Coordinates | None = None,
    keypoints: Coordinates | None = None,
    box_format: str | None = None,
) -> dict[str, NativeArray]:
    """Turn fractions of each resized image into fractions of the padded batch. It runs in a graph too.

    Padding a batch leaves pixel coordinates right, but makes normalised ones too large.

    Args:
        record: What `Resize(record=...)` added to the sample: `[12]`, or `[B, 12]` for a batch.
        canvas: The `(height, width)` of the padded batch.
        boxes: `[..., 4]`. For a batch, a padded array `[B, ..., 4]` or a list of B arrays.
        keypoints: `[..., 2]`, or `[..., 3]` with visibility, batched in the same way.
        box_format: How the boxes are written. By default, as `Resize` had them.

    Returns:
        A dict with `"boxes"` and `"keypoints"`, where they were given, in their own shapes.

    Examples:
        >>> import numpy as np
        >>> from anybatch.geometry import Resize
        >>> record = Resize(short=600, record="geometry")({"image": np.zeros((400, 500), np.uint8)})["geometry"]
        >>> renormalize(record, canvas=(1200, 1000), boxes=np.array([[0.0, 0.0, 1.0, 1.0]]))["boxes"].tolist()
        [[0.0, 0.0, 0.75, 0.5]]
    """
    ops = backend_of(record)
    if ops is not None and ops.is_symbolic(record):
        shape = ops.static_shape(record)
        if not shape or shape[-1] not in (RECORD_LENGTH, None):
            raise not_a_record(f"its shape is {shape}")
    else:
        ops = NUMPY
        record = records_to_numpy(record)
        canvas = parse_size("canvas", canvas)
        for parsed in parse_records(record):
            if parsed is not None:
                parsed.check_fits(canvas)
    if box_format is not None:
        box_format = parse_choice("box_format", box_format, BOX_FORMATS)

    results = {}
    for name, value in {"boxes": boxes, "keypoints": keypoints}.items():
        if value is None:
            continue
        try:
            results[name] = _rescale(name, value, record, canvas, box_format, ops)
        except BatchError as error:
            raise BatchError(f"Cannot renormalize {name}: {error}.") from error.__cause__
    return results


renormalize.autograph_info__ = None  # type: ignore[attr-defined]  # As for `Resize`.


def _rescale(
    name: str,
    value: Coordinates,
    records: NativeArray,
    canvas: NativeArray,
    box_format: str | None,
    ops: Backend,
) -> NativeArray:
    """Renormalize the "boxes" or the "keypoints" of one image or of a batch."""
    records_shape = ops.static_shape(records)
    is_batch = len(records_shape) == 2
    if is_batch and ops is NUMPY:
        backend = backend_of(value)
        if backend is not None and None in backend.static_shape(value):  # A ragged tensor.
            value = backend.unstack(value)
    if is_batch and isinstance(value, (list, tuple)):
        check_one_entry_each(len(value), records_shape[0])
        return [
            _rescale(name, entry, records[row], canvas, box_format, ops) for row, entry in enumerate(value)
        ]

    def rescale(values: NativeArray, ops: Backend) -> NativeArray:
        shape = ops.static_shape(values)
        rows: tuple[slice | None, ...] = ()
        if is_batch:
            check_one_entry_each(shape[0], records_shape[0])
            # Each column of the records gets the axes that broadcast it over its image's coordinates.
            rows = (slice(None),) + (np.newaxis,) * (len(shape) - 2)
        columns = [ops.asarray(records[(*rows, column)], "float64") for column in range(RECORD_LENGTH)]
        record = GeometryRecord(*columns)
        scale_y = record.canvas_height / ops.asarray(canvas[0], "float64")
        scale_x = record.canvas_width / ops.asarray(canvas[1], "float64")

        if name == "keypoints":
            y_first = record.keypoint_format == KEYPOINT_FORMATS.index("yx")
        elif box_format is None:
            y_first = record.box_format == BOX_FORMATS.index("yxyx")
        else:
            y_first = box_format == "yxyx"
        # In a graph the format is a tensor, so Python cannot branch on it. The scales are swapped instead.
        first_scale = ops.module.where(y_first, scale_y, scale_x)
        second_scale = ops.module.where(y_first, scale_x, scale_y)
        transform = ScaleShift(first_scale, second_scale, 0 * scale_x, 0 * scale_y)
        if name == "boxes":
            return move_boxes(values, transform, "xyxy", ops)
        return move_keypoints(values, transform, "xy", ops)

    return apply_in_float64(rescale, value, canvas=None)
