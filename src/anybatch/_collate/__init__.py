"""Turning samples into one batch, and back. Nothing here knows which loader is calling."""

from anybatch._collate._advice import (
    fill_fix,
    graph_layouts,
    in_step,
    is_indices,
    is_tokens,
    masked_fix,
    no_fill,
    pad_fix,
)
from anybatch._collate._arithmetic import NUMPY, Arithmetic
from anybatch._collate._batch import Batch, assemble
from anybatch._collate._collator import Collator, collate_samples, options_of
from anybatch._collate._column import COLOUR_MODES, Column, empty_like, outline
from anybatch._collate._containers import as_dict, container_of, holds_objects, is_nan
from anybatch._collate._context import (
    ALIGNMENT,
    PRIVATE_MEMORY,
    Allocator,
    ArraySpec,
    Context,
    Unsendable,
    aligned_empty,
)
from anybatch._collate._defaults import is_largest, must_be_largest
from anybatch._collate._field import MISSING, Field, SampleOrigin
from anybatch._collate._fill import Filling, resolve_fill
from anybatch._collate._items import as_samples, refuse_table
from anybatch._collate._kinds import describe, kind_of
from anybatch._collate._layouts import Drop, Fields, Flatten, Keep, Layout, Nested, Pack, Pad, Stack, source
from anybatch._collate._learn import learn, rehearse
from anybatch._collate._mask import mask
from anybatch._collate._names import key_has, named
from anybatch._collate._numbers import NotNumbers, to_array
from anybatch._collate._rules import Hint, Rules
from anybatch._collate._shape_checks import channel_check, checks, images_of, order_checks
from anybatch._collate._shape_rules import MOST_CHANNELS, SHORTEST_SOUND, SMALLEST_SIDE, unlike_image
from anybatch._collate._size_keys import (
    DROPPED_BEFORE,
    LEFT_PADDING,
    PACKED_ROW,
    FieldAxes,
    added_tables,
    is_placement,
)
from anybatch._collate._target import declared_shapes, extents, static_shapes_of
from anybatch._collate._uncollate import uncollate
from anybatch._collate._unwrap import unwrap
from anybatch._collate._walk import Walk

__all__ = [
    "ALIGNMENT",
    "COLOUR_MODES",
    "DROPPED_BEFORE",
    "LEFT_PADDING",
    "MISSING",
    "MOST_CHANNELS",
    "NUMPY",
    "PACKED_ROW",
    "PRIVATE_MEMORY",
    "SHORTEST_SOUND",
    "SMALLEST_SIDE",
    "Allocator",
    "Arithmetic",
    "ArraySpec",
    "Batch",
    "Collator",
    "Column",
    "Context",
    "Drop",
    "Field",
    "FieldAxes",
    "Fields",
    "Filling",
    "Flatten",
    "Hint",
    "Keep",
    "Layout",
    "Nested",
    "NotNumbers",
    "Pack",
    "Pad",
    "Rules",
    "SampleOrigin",
    "Stack",
    "Unsendable",
    "Walk",
    "added_tables",
    "aligned_empty",
    "as_dict",
    "as_samples",
    "assemble",
    "channel_check",
    "checks",
    "collate_samples",
    "container_of",
    "declared_shapes",
    "describe",
    "empty_like",
    "extents",
    "fill_fix",
    "graph_layouts",
    "holds_objects",
    "images_of",
    "in_step",
    "is_indices",
    "is_largest",
    "is_nan",
    "is_placement",
    "is_tokens",
    "key_has",
    "kind_of",
    "learn",
    "mask",
    "masked_fix",
    "must_be_largest",
    "named",
    "no_fill",
    "options_of",
    "order_checks",
    "outline",
    "pad_fix",
    "refuse_table",
    "rehearse",
    "resolve_fill",
    "source",
    "static_shapes_of",
    "to_array",
    "uncollate",
    "unlike_image",
    "unwrap",
]
