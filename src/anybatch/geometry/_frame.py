"""Where an original image lies on the resized one, and the record that says so."""

from typing import Any, NamedTuple

import numpy as np

from anybatch._core import Array, BatchError, newer_format

VERSION = 1
BOX_FORMATS = ("xyxy", "xywh", "cxcywh", "yxyx")
KEYPOINT_FORMATS = ("xy", "yx")


class Frame(NamedTuple):
    """The entries of a record, in order: integers, or tensors in a graph.

    ┌ canvas ────────────────┐
    │      top               │
    │ left ┌ new ──────┐     │      the original, height x width,
    │      │           │     │      is scaled to fill `new`
    │      └───────────┘     │
    └────────────────────────┘
    """

    version: Any
    height: Any
    width: Any
    new_height: Any
    new_width: Any
    top: Any
    left: Any
    canvas_height: Any
    canvas_width: Any
    box_format: Any
    keypoint_format: Any
    normalized: Any

    @property
    def original(self) -> tuple[Any, Any]:
        return self.height, self.width

    @property
    def new(self) -> tuple[Any, Any]:
        return self.new_height, self.new_width

    @property
    def corner(self) -> tuple[Any, Any]:
        return self.top, self.left

    @property
    def canvas(self) -> tuple[Any, Any]:
        return self.canvas_height, self.canvas_width


LENGTH = len(Frame._fields)


def not_a_record(found: str) -> BatchError:
    return BatchError(
        f"This is not a geometry record: {found}. A record is the {LENGTH} integers that "
        'Resize(record="geometry") adds to a sample; pass sample["geometry"] or batch["geometry"].'
    )


def read(records: Array) -> list[Frame | None]:
    """The frames of one record or a batch of them, with None for a filler row."""
    if records.ndim not in (1, 2) or not records.shape[-1] or records.dtype.kind not in "iuf":
        raise not_a_record(f"it is {records.dtype} {records.shape}")
    if not np.isfinite(records).all():
        raise not_a_record("it holds NaN or infinity")
    frames: list[Frame | None] = []
    for row in records.reshape(-1, records.shape[-1]).tolist():
        if len(row) == LENGTH and len(set(row)) == 1:
            frames.append(None)
            continue
        if row[0] > VERSION and len(row) >= LENGTH:
            raise newer_format("This geometry record", row[0], VERSION)
        if len(row) != LENGTH:
            raise not_a_record(f"its shape is {records.shape}")
        frame = Frame(*map(int, row))
        if not (
            list(frame) == row
            and frame.version == VERSION
            and min(*frame.original, *frame.new) > 0
            and all(0 <= at <= whole - part for at, whole, part in zip(frame.corner, frame.canvas, frame.new))
            and 0 <= frame.box_format < len(BOX_FORMATS)
            and 0 <= frame.keypoint_format < len(KEYPOINT_FORMATS)
        ):
            raise not_a_record(f"it holds {row}")
        frames.append(frame)
    return frames


def choice(name: str, value: Any, allowed: tuple[str, ...]) -> str:
    """Check an option that is one of a few words, in any letter case or as an enum."""
    word = getattr(value, "name", value)
    if not isinstance(word, str) or word.lower() not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}.")
    return word.lower()
