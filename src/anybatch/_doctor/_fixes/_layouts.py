"""The layouts that suit a dataset, with a remark for each fill that the user's code has to know of.

The doctor's loader call must run as it stands, so it cannot leave a blank as an error's fix does. It uses only
fills that cannot pass for data: one that is no class, or any one beside a mask of what is real.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anybatch._collate import (
    COLOUR_MODES,
    MOST_CHANNELS,
    Context,
    Flatten,
    Keep,
    Layout,
    Pad,
    as_dict,
    container_of,
    empty_like,
    graph_layouts,
    in_step,
    is_indices,
    is_tokens,
    key_has,
    named,
)
from anybatch._core import BatchError, Path, dtype_kind, map_leaves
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


def choose_layouts(context: CheckContext, samples: Mapping[int, Any]) -> ChosenLayouts:
    """The user's own layouts, and one for each field that needs more than the default.

    `samples` are a few sound ones by index, for what shapes alone do not tell.
    """
    chosen = ChosenLayouts({field.path: Keep() for field in context.fields if field.path in context.kept})
    columns = {field.path: context.column(field) for field in context.arrays}
    has_indices = any(map(is_indices, columns.values()))
    joined = _joined_graphs(context, samples) if has_indices and not context.flattens else {}
    masks: dict[Path, str] = {}
    for field in context.fields_images_first:
        path = field.path
        if path in context.kept or not (field.is_array or path in context.layout_changes):
            continue
        given = context.user_layout(path)
        changes = context.layout_changes.get(path, {})
        # With no layout of its own, a field is padded as the one that it has to line up with.
        default = in_step(columns[path], [*columns.values()]) if path in columns else Pad()
        layout: Any = replace(given or joined.get(path) or default, **changes)
        if path in context.optional and hasattr(layout, "empty"):
            layout = replace(layout, empty=_empty_shape(context, field))
        grows = (
            bool(_ragged_axes(context, field))
            or path in context.optional
            or (given is None and default != Pad())
        )
        is_padded = isinstance(layout, Pad) and grows
        if is_padded:
            layout, remark = _complete(context, field, layout, masks)
            if remark:
                chosen.remarks[path] = remark
        if layout != (given or Pad()) or (is_padded and given is None and not _has_default(context, field)):
            chosen.by_path[path] = layout

    if context.flattens:
        # The doctor reads a list of crops by position, and the collator as one batch of them.
        by_path = {path[1:]: layout for path, layout in reversed(chosen.by_path.items()) if len(path) > 1}
        remarks = {path[1:]: remark for path, remark in chosen.remarks.items()}
        return ChosenLayouts({(): Flatten(), **context.collator._rules.layouts, **by_path}, remarks)
    for_pyg = not context.collator.layouts and "graph" in map(container_of, samples.values())
    return ChosenLayouts({**context.collator._rules.layouts, **chosen.by_path}, chosen.remarks, for_pyg)


def _joined_graphs(context: CheckContext, samples: Mapping[int, Any]) -> dict[Path, Layout]:
    """Packed layouts, if the samples show which field the indices point into."""
    with suppress(BatchError):
        opened = [map_leaves(_opened, sample) for sample in samples.values()]
        if batch := context.collator._read(opened, Context()):
            return graph_layouts(batch.columns)
    return {}


def _opened(path: Path, value: Any) -> Any:
    return as_dict(value) if container_of(value) == "graph" else value


def _ragged_axes(context: CheckContext, field: ScannedField) -> list[int]:
    return [axis for axis, (low, high) in enumerate(field.extent(~context.faulty)) if low < high]


def _empty_shape(context: CheckContext, field: ScannedField) -> tuple[int, ...]:
    ragged = _ragged_axes(context, field)
    longest = tuple(high for _, high in field.extent(~context.faulty))
    return tuple(0 if axis in ragged else length for axis, length in enumerate(empty_like(longest)))


def _is_typed_image(field: ScannedField) -> bool:
    return field.usual.typed == "image" or field.usual.mode in COLOUR_MODES


def _has_default(context: CheckContext, field: ScannedField) -> bool:
    """Whether the collator is sure to pad this field with no layout."""
    if context.collator.fill is not None or _is_typed_image(field):
        return True
    others = [other for other in context.fields if other.is_array and other is not field]
    if others and named(field.path) in ("label", "boxes"):
        return False
    valid = ~context.faulty
    own = field.shapes[valid].clip(min=0).prod(axis=1, dtype=np.float64)
    return all(
        (own > other.shapes[valid].clip(min=0).prod(axis=1, dtype=np.float64)).all() for other in others
    )


def _complete(
    context: CheckContext, field: ScannedField, layout: Pad, masks: dict[Path, str]
) -> tuple[Pad, str]:
    """The layout with the fill, the axes and the mask that it lacks, and a remark.

    `masks` has, for each field so far that is marked, the key that marks it.
    """
    extent, ragged = field.extent(~context.faulty), _ragged_axes(context, field)
    dtype, remark = layout.dtype or field.usual.dtype or "float32", ""
    unfilled = layout.fill is None and context.collator.fill is None and not _is_typed_image(field)
    fill_marks = False
    if "fill" in context.layout_changes.get(field.path, {}) or (unfilled and dtype_kind(dtype) in "iu"):
        fill, remark, fill_marks = _fill(context, field)
        fits = np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max
        layout = replace(layout, fill=fill, dtype=layout.dtype if fits else "int64")
    elif unfilled and key_has(field.path, _MARKS_PADDING) and dtype == "bool":
        layout, remark, fill_marks = replace(layout, fill=True), "True must mean padding here.", True

    has_a_count = len(extent) > 2 and any(extent[axis][0] <= MOST_CHANNELS for axis in ragged)
    if layout.axes is None and has_a_count and field.path not in context.optional:
        # A batch in which such an axis happens to hold only 1 and 3 must not be taken for grey and colour.
        layout = replace(layout, axes=tuple(ragged))
    if field.usual.kind == "numbers" and layout == Pad():
        layout = replace(layout, fill=0)
    if _sometimes_fits_image(context, field):
        layout = replace(layout, own_size=True)

    if context.user_layout(field.path) is not None or fill_marks:
        return layout, remark
    shared_axes = {axis for group in context.linked_axes for path, axis in group if path == field.path}
    if field.path in masks and shared_axes >= set(ragged) and not is_indices(context.column(field)):
        return layout, remark or f"{masks[field.path]!r} marks what is real."
    layout, key = _with_mask(context, field, layout)
    if key:
        masks.update(dict.fromkeys([field.path, *context.partners(field.path)], key))
    return layout, remark


def _with_mask(context: CheckContext, field: ScannedField, layout: Pad) -> tuple[Pad, str]:
    """The layout with a mask, unless the samples have one or it needs none, and the key that marks the field."""
    path = field.path
    for other in context.partners(path):
        if key_has(other, "attention_mask$") or other[-1:] == (f"{path[-1]}_mask",):
            return layout, str(other[-1])
    parent = context.all_fields.get(path[:-1]) if path else None
    in_dict = parent is not None and parent.usual.kind == "mapping"
    is_whole = dtype_kind(layout.dtype or field.usual.dtype or "float32") in "iu"
    # In a tuple, a mask is one more value to unpack. An image or a sound does without.
    if not in_dict and (field.role == "image" or (not is_whole and _has_default(context, field))):
        return layout, ""

    key = f"{path[-1]}_mask" if path else "mask"
    if key_has(path, "input_ids$"):
        key = str(path[-1]).replace("input_ids", "attention_mask")
    while (*path[:-1], key) in context.all_fields:
        key += "_"
    extent = field.extent(~context.faulty)
    axes = {*_ragged_axes(context, field)}
    if field.role in ("image", "mask") and len(extent) <= 3:
        axes.update(spatial_axes([high for _, high in extent]))
    if path in context.optional:
        axes.add(0)
    is_settled = layout.multiple_of is not None or layout.shapes is not None
    return replace(layout, axes=layout.axes if is_settled else tuple(sorted(axes)), mask=key), key


def _fill(context: CheckContext, field: ScannedField) -> tuple[int, str, bool]:
    """The fill for integers, a remark, and whether that fill marks the padding by itself."""
    path, usual = field.path, field.usual
    if key_has(path, _MARKS_DATA):
        return 0, "", True
    if key_has(path, _MARKS_PADDING):
        return 1, "1 must mean padding here.", True
    is_stack = usual.rank > 2 and (0 in field.extent(~context.faulty)[0] or key_has(path, "masks"))
    if field.role == "mask" and not is_stack:
        return _class_map_fill(context, field) if _holds_classes(context, field) else (0, "", False)
    # In a tuple, wide integers after another array are most likely its labels.
    is_later = named(path) == "position" and field is not context.arrays[0] and usual.rank == 1
    is_later = is_later and usual.dtype in ("int32", "int64")
    if is_later or (named(path) == "label" and not key_has(path, "mask|input_ids") and not is_stack):
        remark = f"Give your loss ignore_index={_NO_CLASS}."
        if is_later:
            remark += " If these are tokens to embed, put your padding id."
        return _NO_CLASS, remark, True
    if is_tokens(context.column(field)):
        return 0, 'The mask hides this token. Put your padding id, and side="left" to generate.', False
    return 0, "", False


def _contents(context: CheckContext, field: ScannedField) -> set[str]:
    return {detail for path, detail, _, _ in context.log.marked("mask") if path == field.path}


def _holds_classes(context: CheckContext, field: ScannedField) -> bool:
    """Whether a map is of classes. A target with no telling name may be a photograph or a depth map."""
    if field.usual.typed == "mask" or key_has(field.path, "label|mask|seg|class"):
        return True
    in_colour = field.usual.rank == 3 and 3 in (field.shapes[:, 0].max(), field.shapes[:, -1].max())
    is_deep = field.usual.dtype == "uint16"
    is_picture = "picture" in _contents(context, field) and field.usual.dtype == "uint8"
    return not (in_colour or is_deep or is_picture)


def _class_map_fill(context: CheckContext, field: ScannedField) -> tuple[int, str, bool]:
    if context.ignore_index_is_known:
        return context.ignore_index, "", True
    many_classes = any(path == field.path for path, _, _, _ in context.log.marked("many-classes"))
    fill = _NO_CLASS if many_classes else WHITE
    if _contents(context, field) <= {"zeros", "ones", "white", "noisy-white"}:
        return fill, f"Give your loss ignore_index={fill}, or the mask as its weights.", False
    return fill, f"Give your loss ignore_index={fill}, or put its own here.", True


def _sometimes_fits_image(context: CheckContext, field: ScannedField) -> bool:
    """Whether a label has its image's size in some sound samples only, which the collator would refuse."""
    if field.role != "mask" or context.image is None or field.usual.rank < 2:
        return False
    both = context.image.has_shape & field.has_shape & ~context.faulty & (field.shapes > 0).all(axis=1)
    fits = (field.sides()[both] == context.image.sides()[both]).all(axis=1)
    return bool(fits.any() and not fits.all())
