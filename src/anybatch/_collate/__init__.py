"""Turning samples into one batch, and back. Nothing here knows which loader is calling.

`collate_samples` in `_collator.py` is the entry point. It drives a `Batch` (`_batch.py`) through five steps:

    1. _structure.py      samples -> their shared containers, and a `Field` at each leaf
    2. _read.py           Field -> `Column`, which holds arrays of one dtype and rank
    3. _shape_checks.py   refuses shapes that differ by mistake, by the arithmetic in `_shape_rules.py`
    4. _pad.py, _pack.py  Column -> a `PlannedArray` for the field, and one for each mask or offsets
    5. _write.py          allocates them all at once, and copies the samples in

`_split/` goes the other way. The steps share these modules:

    _layouts.py, _options.py             `Pad`, `Pack` and the others, and the validation of their options
    _rules.py, _hints.py                 which layout a path has, and what a loader learnt from other samples
    _values.py, _field.py                the kinds of values; `Field` and `Column`
    _containers.py, _unwrap.py           tables, Series and graphs of other libraries
    _fill.py, _static_shapes.py          what padding holds, and how far it reaches
    _size_tables.py, _memory_limit.py    the entries of `sizes`; the most that a batch may take
    _errors.py, _fixes.py, _names.py     error messages, the fixes in them, and what a key suggests
    _equal_shapes.py                     a shortcut around all five steps, for small samples of one shape

To add a layout whose field becomes an array:

1. Write the class in `_layouts.py`, as `Stack` is written. It needs a `dtype` option, which step 2 reads. An `empty`
   option lets the field be missing, and a `fill` option is found by `resolve_fill`. If it adds arrays beside its
   field, `_siblings` names them. Its docstring is its reference.
2. Write `plan_<name>(column, filling) -> list[PlannedArray]` in a module of its own, like `plan_pad`. It returns the
   field's array and then its siblings'. It must write `filling.rows` rows, of which those after the last sample are
   fillers. `resolve_fill(column, filling, padded=False)` gives their value, which may be `"edge"`. Handle or refuse
   two kinds of column: with `column.native` the arrays are on a device or have a gradient, and with `column.levels`
   they came from uneven nested lists. Raise errors with `column.field.error(...)`.
3. Call it from `Batch.plan`. In the same file, `_check_shapes` lists the layouts that get the shape checks, and
   `_plan_sizes` gives every layout but `Stack` a table of the samples' shapes.
4. Say which axes may vary in `Column.declared_axes`. The default is none. If the siblings need sizes of their own, or
   a sample does not lie at the start of its row, add tables in `_size_tables.py` and `Batch._compute_table`.
5. Splitting works as it is if the array has one row a sample, with the data first. Otherwise teach `BatchNode` in
   `_split/_collated.py` to recognise the layout, and add a branch to `_Uncollator._split_field` and
   `BatchSlicer._classify`. `exact` assumes the same form, and refuses what the tables of step 4 contradict.
6. Export the class here and in `anybatch/__init__.py` (the import, `__all__` and the lazy table). Add its name to
   `_LAYOUT_NAMES` in `_patching/_options.py`, for `anybatch run --layouts`. Then record the new API with
   `python -m tests.product.test_public_api`.
7. Other packages branch on the class of a layout. Search for `Pad`, `Pack` and `Stack`. Support it or refuse it in:
   - `tensorflow/`, whose `tf.data` graph is a second implementation of padding and packing. `_check_layout` in
     `tensorflow/_graph/_fields.py` refuses a layout. `tensorflow/_python/_spec.py` predicts a batch's signature.
   - `_sizes/`, which tells the planner which axes of a field are padded. `bucket=True` and `budget=` need this.
   - `_loader/` and `jax/`, which apply a plan's `max_shapes` and `multiple_of` only to `Pad` and `Pack`. If your
     layout pads, apply them to it too in `_loader/_fitting.py`, or refuse those options there.
8. Add it to the table in `docs/layouts.md`, to `docs/reference.md` and to `CHANGELOG.md`. Test it in
   `tests/collate/test_layouts.py`. In `tests/collate/test_laws.py`, add it to `fields` and to the names in the test
   of `repr`. Add a case to `CASES` in `tests/memory/test_splitting.py`.
"""

from anybatch._collate._batch import Batch, assemble_batch
from anybatch._collate._collator import (
    CollateContext,
    Collator,
    as_samples,
    collate_samples,
    collator_options,
)
from anybatch._collate._containers import foreign_container_kind, foreign_to_dict, refuse_table
from anybatch._collate._field import (
    Column,
    Field,
    SampleOrigin,
    approximate_column,
    column_extents,
    empty_shape_like,
)
from anybatch._collate._fill import is_largest_in_sample, must_be_largest
from anybatch._collate._fixes import (
    aligned_layout,
    fill_fix,
    graph_layouts,
    looks_like_indices,
    looks_like_tokens,
    masked_fix,
    no_fill_error,
    pad_fix,
)
from anybatch._collate._hints import check_batchable, with_inferred_hints
from anybatch._collate._layouts import (
    Drop,
    Fields,
    Flatten,
    Keep,
    Layout,
    Nested,
    Pack,
    Pad,
    Stack,
    to_source,
)
from anybatch._collate._names import key_matches, role_from_key
from anybatch._collate._pad import FillContext, resolve_fill
from anybatch._collate._rules import FieldHint
from anybatch._collate._shape_checks import (
    axis_order_checks,
    candidate_images,
    channel_check,
    shape_checks_for,
)
from anybatch._collate._shape_rules import (
    MAX_CHANNELS,
    MIN_AUDIO_LENGTH,
    MIN_IMAGE_SIDE,
    NUMPY_SIZE_OPS,
    SizeOps,
    mismatched_labels,
)
from anybatch._collate._size_tables import (
    DROPPED_BEFORE,
    LEFT_PADDING,
    PACKED_ROW,
    PLACEMENTS,
    SampleAxes,
    extra_size_tables,
)
from anybatch._collate._split import ALL_LISTS_WALKER, BatchSlicer, CannotSlice, mask, uncollate
from anybatch._collate._static_shapes import declared_shapes, static_shapes_of
from anybatch._collate._structure import SampleStructure
from anybatch._collate._unwrap import unwrap_foreign_containers
from anybatch._collate._values import (
    COLOUR_MODES,
    MISSING,
    NotNumbers,
    describe_value,
    is_nan,
    is_object_array,
    kind_of,
    numbers_to_array,
)
from anybatch._collate._write import (
    ALIGNMENT,
    PRIVATE_MEMORY,
    Allocator,
    ArraySpec,
    UnpicklableValues,
    aligned_empty,
)

__all__ = [  # noqa: RUF022 (grouped by who uses them)
    # The public API.
    "Drop",
    "Fields",
    "Flatten",
    "Keep",
    "Nested",
    "Pack",
    "Pad",
    "Stack",
    "mask",
    "uncollate",
    # For every loader: collating, and reading samples ahead.
    "Batch",
    "Collator",
    "CollateContext",
    "FieldHint",
    "Layout",
    "as_samples",
    "collate_samples",
    "with_inferred_hints",
    "collator_options",
    "refuse_table",
    "check_batchable",
    # For loaders that put a batch into shared or pinned memory.
    "ALIGNMENT",
    "PRIVATE_MEMORY",
    "Allocator",
    "ArraySpec",
    "UnpicklableValues",
    "aligned_empty",
    # For `exact` and `accumulate`, which take a finished batch apart.
    "ALL_LISTS_WALKER",
    "DROPPED_BEFORE",
    "LEFT_PADDING",
    "PACKED_ROW",
    "PLACEMENTS",
    "BatchSlicer",
    "CannotSlice",
    # For any package that words an error about a field, or a fix.
    "Column",
    "Field",
    "SampleOrigin",
    "describe_value",
    "empty_shape_like",
    "fill_fix",
    "masked_fix",
    "no_fill_error",
    "approximate_column",
    "pad_fix",
    "to_source",
    # For the `tf.data` graph, which repeats the collator's decisions on symbolic tensors.
    "MISSING",
    "SizeOps",
    "SampleAxes",
    "FillContext",
    "SampleStructure",
    "extra_size_tables",
    "assemble_batch",
    "shape_checks_for",
    "declared_shapes",
    "column_extents",
    "is_largest_in_sample",
    "is_nan",
    "must_be_largest",
    "resolve_fill",
    "static_shapes_of",
    # For the doctor: reading a value as the collator does.
    "COLOUR_MODES",
    "NotNumbers",
    "foreign_to_dict",
    "foreign_container_kind",
    "is_object_array",
    "kind_of",
    "numbers_to_array",
    "unwrap_foreign_containers",
    # For the doctor: judging shapes and suggesting layouts as the collator does.
    "MAX_CHANNELS",
    "NUMPY_SIZE_OPS",
    "MIN_AUDIO_LENGTH",
    "MIN_IMAGE_SIDE",
    "channel_check",
    "graph_layouts",
    "candidate_images",
    "aligned_layout",
    "looks_like_indices",
    "looks_like_tokens",
    "key_matches",
    "role_from_key",
    "axis_order_checks",
    "mismatched_labels",
]
