"""The layouts that suit a dataset, with a remark for each fill that the user's code has to know of.

The doctor's loader call must run as it stands, so it cannot leave a blank as an error's fix does. It uses only
fills that cannot pass for data: one that is no class, or any one beside a mask of what is real.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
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
from anybatch._doctor._case import Case
from anybatch._doctor._check_sizes import partners
from anybatch._doctor._masks import WHITE
from anybatch._doctor._roles import plane
from anybatch._doctor._track import Track

_NO_CLASS = -100
_MARKS_DATA = r"(attention|attn|pixel|image|img|valid)_mask$|^(is_)?valid$"
_MARKS_PADDING = r"special_tokens_mask$|(pad|padding|ignore)_mask$"


@dataclass
class Layouts:
    by_path: dict[Path, Layout]
    remarks: dict[Path, str] = field(default_factory=dict)
    for_pyg: bool = False
    """Whether the samples are PyTorch Geometric's and have no layouts. Its models take its own batches."""


def choose_layouts(case: Case, samples: Mapping[int, Any]) -> Layouts:
    """The user's own layouts, and one for each field that needs more than the default.

    `samples` are a few sound ones by index, for what shapes alone do not tell.
    """
    chosen = Layouts({track.path: Keep() for track in case.tracks if track.path in case.kept})
    columns = {track.path: case.column(track) for track in case.arrays}
    has_indices = any(map(is_indices, columns.values()))
    joined = _joined_graphs(case, samples) if has_indices and not case.flattens else {}
    masks: dict[Path, str] = {}
    for track in case.leaders_first:
        path = track.path
        if path in case.kept or not (track.is_array or path in case.changes):
            continue
        given = case.declared(path)
        changes = case.changes.get(path, {})
        # With no layout of its own, a field is padded as the one that it has to line up with.
        inherited = in_step(columns[path], [*columns.values()]) if path in columns else Pad()
        layout: Any = replace(given or joined.get(path) or inherited, **changes)
        if path in case.optional and hasattr(layout, "empty"):
            layout = replace(layout, empty=_empty_shape(case, track))
        grows = (
            bool(_ragged_axes(case, track)) or path in case.optional or (given is None and inherited != Pad())
        )
        is_padded = isinstance(layout, Pad) and grows
        if is_padded:
            layout, remark = _complete(case, track, layout, masks)
            if remark:
                chosen.remarks[path] = remark
        if layout != (given or Pad()) or (is_padded and given is None and not _has_default(case, track)):
            chosen.by_path[path] = layout

    if case.flattens:
        # The doctor reads a list of crops by position, and the collator as one batch of them.
        by_path = {path[1:]: layout for path, layout in reversed(chosen.by_path.items()) if len(path) > 1}
        remarks = {path[1:]: remark for path, remark in chosen.remarks.items()}
        return Layouts({(): Flatten(), **case.collator._rules.layouts, **by_path}, remarks)
    for_pyg = not case.collator.layouts and "graph" in map(container_of, samples.values())
    return Layouts({**case.collator._rules.layouts, **chosen.by_path}, chosen.remarks, for_pyg)


def _joined_graphs(case: Case, samples: Mapping[int, Any]) -> dict[Path, Layout]:
    """Packed layouts, if the samples show which field the indices point into."""
    with suppress(BatchError):
        opened = [map_leaves(_opened, sample) for sample in samples.values()]
        if batch := case.collator._read(opened, Context()):
            return graph_layouts(batch.columns)
    return {}


def _opened(path: Path, value: Any) -> Any:
    return as_dict(value) if container_of(value) == "graph" else value


def _ragged_axes(case: Case, track: Track) -> list[int]:
    return [axis for axis, (low, high) in enumerate(track.extent(~case.faulty)) if low < high]


def _empty_shape(case: Case, track: Track) -> tuple[int, ...]:
    ragged = _ragged_axes(case, track)
    longest = tuple(high for _, high in track.extent(~case.faulty))
    return tuple(0 if axis in ragged else length for axis, length in enumerate(empty_like(longest)))


def _is_typed_image(track: Track) -> bool:
    return track.usual.typed == "image" or track.usual.mode in COLOUR_MODES


def _has_default(case: Case, track: Track) -> bool:
    """Whether the collator is sure to pad this field with no layout."""
    if case.collator.fill is not None or _is_typed_image(track):
        return True
    others = [other for other in case.tracks if other.is_array and other is not track]
    if others and named(track.path) in ("label", "boxes"):
        return False
    sound = ~case.faulty
    own = track.table[sound].clip(min=0).prod(axis=1, dtype=np.float64)
    return all(
        (own > other.table[sound].clip(min=0).prod(axis=1, dtype=np.float64)).all() for other in others
    )


def _complete(case: Case, track: Track, layout: Pad, masks: dict[Path, str]) -> tuple[Pad, str]:
    """The layout with the fill, the axes and the mask that it lacks, and a remark.

    `masks` has, for each field so far that is marked, the key that marks it.
    """
    extent, ragged = track.extent(~case.faulty), _ragged_axes(case, track)
    dtype, remark = layout.dtype or track.usual.dtype or "float32", ""
    unfilled = layout.fill is None and case.collator.fill is None and not _is_typed_image(track)
    fill_marks = False
    if "fill" in case.changes.get(track.path, {}) or (unfilled and dtype_kind(dtype) in "iu"):
        fill, remark, fill_marks = _fill(case, track)
        fits = np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max
        layout = replace(layout, fill=fill, dtype=layout.dtype if fits else "int64")
    elif unfilled and key_has(track.path, _MARKS_PADDING) and dtype == "bool":
        layout, remark, fill_marks = replace(layout, fill=True), "True must mean padding here.", True

    has_a_count = len(extent) > 2 and any(extent[axis][0] <= MOST_CHANNELS for axis in ragged)
    if layout.axes is None and has_a_count and track.path not in case.optional:
        # A batch in which such an axis happens to hold only 1 and 3 must not be taken for grey and colour.
        layout = replace(layout, axes=tuple(ragged))
    if track.usual.kind == "numbers" and layout == Pad():
        layout = replace(layout, fill=0)
    if _sometimes_fits_image(case, track):
        layout = replace(layout, own_size=True)

    if case.declared(track.path) is not None or fill_marks:
        return layout, remark
    shared_axes = {axis for group in case.links for path, axis in group if path == track.path}
    if track.path in masks and shared_axes >= set(ragged) and not is_indices(case.column(track)):
        return layout, remark or f"{masks[track.path]!r} marks what is real."
    layout, key = _with_mask(case, track, layout)
    if key:
        masks.update(dict.fromkeys([track.path, *partners(case, track.path)], key))
    return layout, remark


def _with_mask(case: Case, track: Track, layout: Pad) -> tuple[Pad, str]:
    """The layout with a mask, unless the samples have one or it needs none, and the key that marks the field."""
    path = track.path
    for other in partners(case, path):
        if key_has(other, "attention_mask$") or other[-1:] == (f"{path[-1]}_mask",):
            return layout, str(other[-1])
    parent = case.all_tracks.get(path[:-1]) if path else None
    in_dict = parent is not None and parent.usual.kind == "mapping"
    is_whole = dtype_kind(layout.dtype or track.usual.dtype or "float32") in "iu"
    # In a tuple, a mask is one more value to unpack. An image or a sound does without.
    if not in_dict and (track.role == "image" or (not is_whole and _has_default(case, track))):
        return layout, ""

    key = f"{path[-1]}_mask" if path else "mask"
    if key_has(path, "input_ids$"):
        key = str(path[-1]).replace("input_ids", "attention_mask")
    while (*path[:-1], key) in case.all_tracks:
        key += "_"
    extent = track.extent(~case.faulty)
    axes = {*_ragged_axes(case, track)}
    if track.role in ("image", "mask") and len(extent) <= 3:
        axes.update(plane([high for _, high in extent]))
    if path in case.optional:
        axes.add(0)
    is_settled = layout.multiple_of is not None or layout.shapes is not None
    return replace(layout, axes=layout.axes if is_settled else tuple(sorted(axes)), mask=key), key


def _fill(case: Case, track: Track) -> tuple[int, str, bool]:
    """The fill for integers, a remark, and whether that fill marks the padding by itself."""
    path, usual = track.path, track.usual
    if key_has(path, _MARKS_DATA):
        return 0, "", True
    if key_has(path, _MARKS_PADDING):
        return 1, "1 must mean padding here.", True
    is_stack = usual.rank > 2 and (0 in track.extent(~case.faulty)[0] or key_has(path, "masks"))
    if track.role == "mask" and not is_stack:
        return _class_map_fill(case, track) if _holds_classes(case, track) else (0, "", False)
    # In a tuple, wide integers after another array are most likely its labels.
    is_later = named(path) == "position" and track is not case.arrays[0] and usual.rank == 1
    is_later = is_later and usual.dtype in ("int32", "int64")
    if is_later or (named(path) == "label" and not key_has(path, "mask|input_ids") and not is_stack):
        remark = f"Give your loss ignore_index={_NO_CLASS}."
        if is_later:
            remark += " If these are tokens to embed, put your padding id."
        return _NO_CLASS, remark, True
    if is_tokens(case.column(track)):
        return 0, 'The mask hides this token. Put your padding id, and side="left" to generate.', False
    return 0, "", False


def _contents(case: Case, track: Track) -> set[str]:
    return {detail for path, detail, _, _ in case.ledger.marked("mask") if path == track.path}


def _holds_classes(case: Case, track: Track) -> bool:
    """Whether a map is of classes. A target with no telling name may be a photograph or a depth map."""
    if track.usual.typed == "mask" or key_has(track.path, "label|mask|seg|class"):
        return True
    in_colour = track.usual.rank == 3 and 3 in (track.table[:, 0].max(), track.table[:, -1].max())
    is_deep = track.usual.dtype == "uint16"
    is_picture = "picture" in _contents(case, track) and track.usual.dtype == "uint8"
    return not (in_colour or is_deep or is_picture)


def _class_map_fill(case: Case, track: Track) -> tuple[int, str, bool]:
    if case.ignore_index_is_known:
        return case.ignore_index, "", True
    many_classes = any(path == track.path for path, _, _, _ in case.ledger.marked("many-classes"))
    fill = _NO_CLASS if many_classes else WHITE
    if _contents(case, track) <= {"zeros", "ones", "white", "noisy-white"}:
        return fill, f"Give your loss ignore_index={fill}, or the mask as its weights.", False
    return fill, f"Give your loss ignore_index={fill}, or put its own here.", True


def _sometimes_fits_image(case: Case, track: Track) -> bool:
    """Whether a label has its image's size in some sound samples only, which the collator would refuse."""
    if track.role != "mask" or case.image is None or track.usual.rank < 2:
        return False
    both = case.image.known & track.known & ~case.faulty & (track.table > 0).all(axis=1)
    fits = (track.sides()[both] == case.image.sides()[both]).all(axis=1)
    return bool(fits.any() and not fits.all())
