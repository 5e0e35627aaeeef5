"""Chooses the layouts of the loader call, with a comment for each fill that the user's code has to know of.

The loader call must run as it stands, so it cannot leave a blank as the fix in an error message does. It uses only
padding that cannot pass for data: a fill that is no class, or any fill beside a mask of what is real.

    a class map                  the ignore index; if none was given 255, or -100 where classes go beyond 255
    a map of 0 and 1             the same, and a mask for a loss that has no ignore index
    other class labels           -100
    tokens, boxes, anything else 0, with a mask
    indices such as edge_index   no padding: they are packed with the field that they index, and shifted

A field with no layout of its own follows the side and the multiples of a field that has its sizes. An item that is
a list of samples gets `Flatten()`, and PyTorch Geometric's graphs get that library's own `Batch`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from anybatch._collate import (
    COLOUR_MODES,
    MAX_CHANNELS,
    CollateContext,
    Flatten,
    Keep,
    Layout,
    Pad,
    aligned_layout,
    empty_shape_like,
    foreign_container_kind,
    foreign_to_dict,
    graph_layouts,
    key_matches,
    looks_like_indices,
    looks_like_tokens,
    role_from_key,
)
from anybatch._core import Array, BatchError, Path, Tree, dtype_kind, map_leaves
from anybatch._doctor._context import CheckContext
from anybatch._doctor._scanning import WHITE, ScannedField, spatial_axes

_NO_CLASS = -100
_MARKS_DATA = r"(attention|attn|pixel|image|img|valid)_mask$|^(is_)?valid$"
_MARKS_PADDING = r"special_tokens_mask$|(pad|padding|ignore)_mask$"


@dataclass
class ChosenLayouts:
    by_path: dict[Path, Layout]
    remarks: dict[Path, str] = dataclasses.field(default_factory=dict)
    for_pyg: bool = False
    """Whether the samples are PyTorch Geometric's and have no layouts. Its models take its own batches."""


class _ChosenFill(NamedTuple):
    value: int
    remark: str = ""
    marks_padding: bool = False
    """Whether the value cannot be data, so that the field needs no mask."""


def choose_layouts(context: CheckContext, samples: Mapping[int, Tree]) -> ChosenLayouts:
    """The user's own layouts, and one for each field that needs more than the default.

    `samples` are a few valid ones by index, for what shapes alone do not tell.
    """
    chosen = ChosenLayouts({field.path: Keep() for field in context.fields if field.path in context.kept})
    columns = {field.path: context.column(field) for field in context.arrays}
    packed: dict[Path, Layout] = {}
    if any(map(looks_like_indices, columns.values())) and not context.flattens:
        packed = _packed_layouts(context, samples)
    mask_keys: dict[Path, str] = {}
    for field in context.fields_images_first:
        path = field.path
        if path in context.kept or not (field.is_array or path in context.layout_changes):
            continue
        given = context.user_layout(path)
        # With no layout of its own, a field is padded as the one that it has to line up with.
        default = aligned_layout(columns[path], list(columns.values())) if path in columns else Pad()
        layout: Any = replace(given or packed.get(path) or default, **context.layout_changes.get(path, {}))
        if path in context.optional and hasattr(layout, "empty"):
            layout = replace(layout, empty=_empty_shape(context, field))

        follows_another = given is None and default != Pad()
        varies = bool(context.ragged_axes(field)) or path in context.optional
        is_padded = isinstance(layout, Pad) and (varies or follows_another)
        if is_padded:
            layout, remark = _complete(context, field, layout, mask_keys)
            if remark:
                chosen.remarks[path] = remark
        needs_a_layout = is_padded and given is None and not _has_default_fill(context, field)
        if needs_a_layout or layout != (given or Pad()):
            chosen.by_path[path] = layout

    user_layouts = context.collator._rules.layouts
    if context.flattens:
        # The doctor reads a list of crops by position, and the collator as one batch of them.
        by_path = {path[1:]: layout for path, layout in reversed(chosen.by_path.items()) if len(path) > 1}
        remarks = {path[1:]: remark for path, remark in chosen.remarks.items()}
        return ChosenLayouts({(): Flatten(), **user_layouts, **by_path}, remarks)
    for_pyg = not context.collator.layouts and "graph" in map(foreign_container_kind, samples.values())
    return ChosenLayouts({**user_layouts, **chosen.by_path}, chosen.remarks, for_pyg)


def _packed_layouts(context: CheckContext, samples: Mapping[int, Tree]) -> dict[Path, Layout]:
    """The layouts that join graphs, if the samples show which field the indices point into."""
    with suppress(BatchError):
        opened = [map_leaves(_graph_as_dict, sample) for sample in samples.values()]
        if batch := context.collator._read(opened, CollateContext()):
            return graph_layouts(batch.columns)
    return {}


def _graph_as_dict(path: Path, value: object) -> object:
    return foreign_to_dict(value) if foreign_container_kind(value) == "graph" else value


def _empty_shape(context: CheckContext, field: ScannedField) -> tuple[int, ...]:
    longest = tuple(high for _, high in context.extent(field))
    shape = list(empty_shape_like(longest))
    for axis in context.ragged_axes(field):
        shape[axis] = 0
    return tuple(shape)


def _is_typed_image(field: ScannedField) -> bool:
    return field.usual.typed == "image" or field.usual.mode in COLOUR_MODES


def _has_default_fill(context: CheckContext, field: ScannedField) -> bool:
    """Whether the collator is sure to pad this field with no layout, as it does the largest of every sample."""
    if context.collator.fill is not None or _is_typed_image(field):
        return True
    others = [other for other in context.fields if other.is_array and other is not field]
    if others and role_from_key(field.path) in ("label", "boxes"):
        return False

    def elements(of: ScannedField) -> Array:
        counts: Array = of.shapes[~context.faulty].clip(min=0).prod(axis=1, dtype=np.float64)
        return counts

    own = elements(field)
    return all((own > elements(other)).all() for other in others)


def _complete(
    context: CheckContext, field: ScannedField, layout: Pad, mask_keys: dict[Path, str]
) -> tuple[Pad, str]:
    """The layout with the fill, the axes and the mask that it lacks, and a remark.

    `mask_keys` has, for each field so far whose real entries are marked, the key of that mask. It is added to.
    """
    path = field.path
    layout, fill = _with_fill(context, field, layout)
    extent = context.extent(field)
    ragged = context.ragged_axes(field)
    has_short_ragged_axis = len(extent) > 2 and any(extent[axis][0] <= MAX_CHANNELS for axis in ragged)
    if layout.axes is None and has_short_ragged_axis and path not in context.optional:
        # A batch in which such an axis happens to hold only 1 and 3 must not be taken for grey and colour.
        layout = replace(layout, axes=tuple(ragged))
    if field.usual.kind == "numbers" and layout == Pad():
        layout = replace(layout, fill=0)
    if _sometimes_fits_image(context, field):
        layout = replace(layout, own_size=True)
    if context.user_layout(path) is not None or fill.marks_padding:
        return layout, fill.remark

    shares_ragged_axes = all(context.is_linked(path, axis) for axis in ragged)
    if path in mask_keys and shares_ragged_axes and not looks_like_indices(context.column(field)):
        return layout, fill.remark or f"{mask_keys[path]!r} marks what is real."
    layout, key = _with_mask(context, field, layout)
    if key:
        for marked in (path, *context.partners(path)):
            mask_keys[marked] = key
    return layout, fill.remark


def _with_fill(context: CheckContext, field: ScannedField, layout: Pad) -> tuple[Pad, _ChosenFill]:
    dtype = layout.dtype or field.usual.dtype or "float32"
    has_no_fill = layout.fill is None and context.collator.fill is None and not _is_typed_image(field)
    fill_was_rejected = "fill" in context.layout_changes.get(field.path, {})
    if fill_was_rejected or (has_no_fill and dtype_kind(dtype) in "iu"):
        fill = _integer_fill(context, field)
        if not np.iinfo(dtype).min <= fill.value <= np.iinfo(dtype).max:
            return replace(layout, fill=fill.value, dtype="int64"), fill
        return replace(layout, fill=fill.value), fill
    if has_no_fill and dtype == "bool" and key_matches(field.path, _MARKS_PADDING):
        return replace(layout, fill=True), _ChosenFill(
            True, "True must mean padding here.", marks_padding=True
        )
    return layout, _ChosenFill(0)


def _with_mask(context: CheckContext, field: ScannedField, layout: Pad) -> tuple[Pad, str]:
    """The layout with a mask, unless the samples have one or it needs none, and the key of the field's mask."""
    path = field.path
    for other in context.partners(path):
        if key_matches(other, "attention_mask$") or other[-1:] == (f"{path[-1]}_mask",):
            return layout, str(other[-1])
    parent = context.all_fields.get(path[:-1]) if path else None
    is_in_dict = parent is not None and parent.usual.kind == "mapping"
    is_integer = dtype_kind(layout.dtype or field.usual.dtype or "float32") in "iu"
    # In a tuple, a mask is one more value to unpack. An image or a sound does without.
    if not is_in_dict and (field.role == "image" or (not is_integer and _has_default_fill(context, field))):
        return layout, ""

    key = f"{path[-1]}_mask" if path else "mask"
    if key_matches(path, "input_ids$"):
        key = str(path[-1]).replace("input_ids", "attention_mask")
    while (*path[:-1], key) in context.all_fields:
        key += "_"
    if layout.multiple_of is not None or layout.shapes is not None:
        return replace(layout, mask=key), key  # These options are given for the axes as they are.

    extent = context.extent(field)
    axes = set(context.ragged_axes(field))
    if field.role in ("image", "mask") and len(extent) <= 3:
        axes.update(spatial_axes([high for _, high in extent]))
    if path in context.optional:
        axes.add(0)
    return replace(layout, axes=tuple(sorted(axes)), mask=key), key


def _integer_fill(context: CheckContext, field: ScannedField) -> _ChosenFill:
    path, usual = field.path, field.usual
    if key_matches(path, _MARKS_DATA):
        return _ChosenFill(0, marks_padding=True)
    if key_matches(path, _MARKS_PADDING):
        return _ChosenFill(1, "1 must mean padding here.", marks_padding=True)
    is_stack_of_masks = usual.rank > 2 and (0 in context.extent(field)[0] or key_matches(path, "masks"))
    if field.role == "mask" and not is_stack_of_masks:
        return _class_map_fill(context, field) if _holds_classes(context, field) else _ChosenFill(0)

    remark = f"Give your loss ignore_index={_NO_CLASS}."
    # In a tuple, wide integers after another array are most likely its labels.
    is_later_in_tuple = role_from_key(path) == "position" and field is not context.arrays[0]
    if is_later_in_tuple and usual.rank == 1 and usual.dtype in ("int32", "int64"):
        remark += " If these are tokens to embed, put your padding id."
        return _ChosenFill(_NO_CLASS, remark, marks_padding=True)
    if role_from_key(path) == "label" and not key_matches(path, "mask|input_ids") and not is_stack_of_masks:
        return _ChosenFill(_NO_CLASS, remark, marks_padding=True)
    if looks_like_tokens(context.column(field)):
        return _ChosenFill(0, 'The mask hides this token. Put your padding id, and side="left" to generate.')
    return _ChosenFill(0)


def _mask_contents(context: CheckContext, field: ScannedField) -> set[str]:
    """Each `MaskContent` that some sample has in this field."""
    return {marked.detail for marked in context.log.marked("mask") if marked.path == field.path}


def _holds_classes(context: CheckContext, field: ScannedField) -> bool:
    """Whether a map is of classes. A target with another name may be a photograph or a depth map."""
    if field.usual.typed == "mask" or key_matches(field.path, "label|mask|seg|class"):
        return True
    in_colour = field.usual.rank == 3 and 3 in (field.shapes[:, 0].max(), field.shapes[:, -1].max())
    is_depth = field.usual.dtype == "uint16"
    is_picture = "picture" in _mask_contents(context, field) and field.usual.dtype == "uint8"
    return not (in_colour or is_depth or is_picture)


def _class_map_fill(context: CheckContext, field: ScannedField) -> _ChosenFill:
    if context.ignore_index_is_known:
        return _ChosenFill(context.ignore_index, marks_padding=True)
    has_many_classes = len(context.log.rows(("many-classes", field.path, ""))) > 0
    fill = _NO_CLASS if has_many_classes else WHITE
    if _mask_contents(context, field) <= {"zeros", "ones", "white", "noisy-white"}:
        return _ChosenFill(fill, f"Give your loss ignore_index={fill}, or the mask as its weights.")
    return _ChosenFill(fill, f"Give your loss ignore_index={fill}, or put its own here.", marks_padding=True)


def _sometimes_fits_image(context: CheckContext, field: ScannedField) -> bool:
    """Whether a label has its image's size in some valid samples only, which the collator would refuse."""
    if field.role != "mask" or context.image is None or field.usual.rank < 2:
        return False
    both = context.image.has_shape & field.has_shape & ~context.faulty & (field.shapes > 0).all(axis=1)
    fits = (field.sides()[both] == context.image.sides()[both]).all(axis=1)
    return bool(fits.any() and not fits.all())
