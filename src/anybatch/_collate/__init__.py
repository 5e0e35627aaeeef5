"""Turning samples into one batch, and back. Nothing here knows which loader is calling."""

from anybatch._collate._batch import Batch
from anybatch._collate._collator import Collator, collate_samples, options_of
from anybatch._collate._context import (
    ALIGNMENT,
    PRIVATE_MEMORY,
    Allocator,
    Context,
    Spec,
    Unsendable,
    aligned_empty,
)
from anybatch._collate._field import Field, Origin
from anybatch._collate._items import as_samples, refuse_table
from anybatch._collate._kinds import describe
from anybatch._collate._layouts import Drop, Fields, Flatten, Keep, Layout, Nested, Pack, Pad, Stack
from anybatch._collate._learn import learn, rehearse
from anybatch._collate._mask import mask
from anybatch._collate._rules import Hint
from anybatch._collate._shape_rules import MOST_CHANNELS, SHORTEST_SOUND, SMALLEST_SIDE
from anybatch._collate._size_keys import (
    DROPPED_BEFORE,
    LEFT_PADDING,
    PACKED_ROW,
    FieldAxes,
    added_tables,
    is_placement,
)
from anybatch._collate._uncollate import uncollate

__all__ = [
    "ALIGNMENT",
    "DROPPED_BEFORE",
    "LEFT_PADDING",
    "MOST_CHANNELS",
    "PACKED_ROW",
    "PRIVATE_MEMORY",
    "SHORTEST_SOUND",
    "SMALLEST_SIDE",
    "Allocator",
    "Batch",
    "Collator",
    "Context",
    "Drop",
    "Field",
    "FieldAxes",
    "Fields",
    "Flatten",
    "Hint",
    "Keep",
    "Layout",
    "Nested",
    "Origin",
    "Pack",
    "Pad",
    "Spec",
    "Stack",
    "Unsendable",
    "added_tables",
    "aligned_empty",
    "as_samples",
    "collate_samples",
    "describe",
    "is_placement",
    "learn",
    "mask",
    "options_of",
    "refuse_table",
    "rehearse",
    "uncollate",
]
