"""The geometry record: 12 integers that say where an original image lies on the resized one.

Users store records, so this format is fixed. docs/geometry.md lists it.

A 400 x 500 image that was halved, and centred on a 250 x 250 canvas:

    >>> (record,) = parse_records(np.array([1, 400, 500, 200, 250, 25, 0, 250, 250, 0, 0, 0]))
    >>> record.original_size, record.resized_size, record.corner, record.canvas
    ((400, 500), (200, 250), (25, 0), (250, 250))
"""

from typing import NamedTuple

import numpy as np

from anybatch._backends import HeightWidth, Length, backend_of
from anybatch._core import Array, BatchError, newer_format

RECORD_VERSION = 1

# A record holds a position in each of these.
BOX_FORMATS = ("xyxy", "xywh", "cxcywh", "yxyx")
KEYPOINT_FORMATS = ("xy", "yx")


class GeometryRecord(NamedTuple):
    """The entries of a record, in their stored order.

    ┌ canvas ────────────────┐
    │      top               │
    │ left ┌ resized ──┐     │      The original image, height x width,
    │      │           │     │      is scaled to fill the inner rectangle.
    │      └───────────┘     │
    └────────────────────────┘
    """

    version: int
    height: Length
    width: Length
    resized_height: Length
    resized_width: Length
    top: Length
    left: Length
    canvas_height: Length
    canvas_width: Length
    box_format: int
    keypoint_format: int
    normalized: int

    @property
    def original_size(self) -> HeightWidth:
        return self.height, self.width

    @property
    def resized_size(self) -> HeightWidth:
        return self.resized_height, self.resized_width

    @property
    def corner(self) -> HeightWidth:
        return self.top, self.left

    @property
    def canvas(self) -> HeightWidth:
        return self.canvas_height, self.canvas_width

    def is_valid(self) -> bool:
        return bool(
            self.version == RECORD_VERSION
            and min(*self.original_size, *self.resized_size) > 0
            and 0 <= self.top <= self.canvas_height - self.resized_height
            and 0 <= self.left <= self.canvas_width - self.resized_width
            and 0 <= self.box_format < len(BOX_FORMATS)
            and 0 <= self.keypoint_format < len(KEYPOINT_FORMATS)
        )

    def check_fits(self, batch_canvas: HeightWidth) -> None:
        """Raise unless a batch of this height and width can hold the image's own canvas."""
        if batch_canvas[0] < self.canvas_height or batch_canvas[1] < self.canvas_width:
            raise BatchError(
                f"canvas={batch_canvas} is smaller than the resized image, {self.canvas}. "
                "It is the (height, width) of the padded batch that the model saw"
            )


RECORD_LENGTH = len(GeometryRecord._fields)


def records_to_numpy(records: object) -> Array:
    """One record or a batch of them, from an array of any library or a list."""
    if isinstance(records, (list, tuple)):
        if records and backend_of(records[0]):
            return np.stack([records_to_numpy(each) for each in records])
        return np.asarray(records)
    backend = backend_of(records)
    if backend is None:
        raise not_a_record(f"it is a {type(records).__name__}")
    if backend.is_symbolic(records):
        raise BatchError(
            "restore gives each image a result of its own size, so it cannot run in a graph. "
            "Call it on what the graph returns."
        )
    return backend.to_numpy_widened(records)


def parse_records(records: Array) -> list[GeometryRecord | None]:
    """Check one record or a batch of them. A filler row, which holds only the batch's fill, gives None."""
    if records.ndim not in (1, 2) or not records.shape[-1] or records.dtype.kind not in "iuf":
        raise not_a_record(f"it is {records.dtype} {records.shape}")
    if not np.isfinite(records).all():
        raise not_a_record("it holds NaN or infinity")
    parsed: list[GeometryRecord | None] = []
    for row in records.reshape(-1, records.shape[-1]).tolist():
        if len(row) == RECORD_LENGTH and len(set(row)) == 1:
            parsed.append(None)
            continue
        if row[0] > RECORD_VERSION and len(row) >= RECORD_LENGTH:
            raise newer_format("This geometry record", row[0], RECORD_VERSION)
        if len(row) != RECORD_LENGTH:
            raise not_a_record(f"its shape is {records.shape}")
        record = GeometryRecord(*map(int, row))
        holds_whole_numbers = list(record) == row
        if not holds_whole_numbers or not record.is_valid():
            raise not_a_record(f"it holds {row}")
        parsed.append(record)
    return parsed


def check_one_entry_each(entries: int | None, records: int | None) -> None:
    """Raise unless a batch has one entry for each record. None is a count that a graph does not know yet."""
    if entries is not None and records is not None and entries != records:
        raise BatchError(
            f"there are {records} records, but {entries} entries. Give one entry an image; "
            "`anybatch.uncollate` turns a packed field into such a list"
        )


def not_a_record(found: str) -> BatchError:
    return BatchError(
        f"This is not a geometry record: {found}. A record is the {RECORD_LENGTH} integers that "
        'Resize(record="geometry") adds to a sample; pass sample["geometry"] or batch["geometry"].'
    )
