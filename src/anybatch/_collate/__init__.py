"""Turning samples into one batch, and back."""

from anybatch._collate._collator import Collate, collate
from anybatch._collate._layouts import Drop, Fields, Keep, Layout, Nested, Pack, Pad, Stack
from anybatch._collate._mask import mask
from anybatch._collate._uncollate import uncollate

__all__ = [
    "Collate",
    "Drop",
    "Fields",
    "Keep",
    "Layout",
    "Nested",
    "Pack",
    "Pad",
    "Stack",
    "collate",
    "mask",
    "uncollate",
]
