"""Fixes that pad a field, written so that they are right when pasted.

Only the user knows which class their loss ignores, or their tokenizer's padding id. So a fix holds a number
only where any model takes it, and else a name in capitals, with a line that says what it must be:

    Collate({"input_ids": Pad(fill=PAD_ID), "attention_mask": Pad(fill=0), "labels": Pad(fill=IGNORE_INDEX)})

Pasted as it is, that raises NameError. It never trains on a wrong fill.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from anybatch._collate._column import Column
from anybatch._collate._defaults import has_default, needs_fill
from anybatch._collate._layouts import Blank, Keep, Layout, Pack, Pad, Stack
from anybatch._collate._names import key_has, named
from anybatch._collate._shape_rules import MOST_CHANNELS, SMALLEST_SIDE
from anybatch._core import BatchError, Path, dtype_kind, format_path, parse_path, path_matches

IGNORE_INDEX = Blank("IGNORE_INDEX", "the class that your loss ignores, its ignore_index")
PAD_ID = Blank("PAD_ID", "your tokenizer's padding id")

_INDICES = r"edge_?index|^edges$|^faces?$|triangles|senders|receivers|(^|_)(index|indices|idxs?)$"
_TOKENS = r"(input|token|text|prompt)_ids$|tokens$|^(ids|text|prompt)$"
_PHOTOGRAPHS = r"^(images?|imgs?|photo|pixel_values|frames|video|rgb)$"
_CLASS_MAPS = r"semantic|instance|panoptic|lbl"
_MOST_NUMBERS_A_ROW = 8


def fill_for(column: Column) -> int | Blank:
    """The fill to print for a field."""
    path, whole = column.field.path, dtype_kind(column.dtype) in "iu"
    if column.role == "image" or is_photograph(column):
        return 0
    if whole and key_has(path, r"attention_mask$|^(token_type|position)_ids$"):
        return 0  # A tokenizer's mask is 0 on padding, and the other two are never read there.
    may_be_stack = column.role == "mask" and column.rank > 2
    if whole and (may_be_stack or (key_has(path, "mask|weight") and column.role != "mask")):
        meaning = (
            "0 if the field holds weights or object masks, and the class that your loss ignores if classes"
        )
    elif whole and (named(path) == "label" or column.role == "mask"):
        return IGNORE_INDEX
    elif is_tokens(column):
        return PAD_ID
    elif is_indices(column):
        meaning = "a value that is no real index, and that your model leaves out"
    elif whole:
        meaning = "what your model takes for padding: its padding id in tokens, the ignored class in labels"
    else:
        meaning = "a value that your model or loss knows for padding"
    key = re.sub(r"[^A-Z0-9]+", "_", str(path[-1] if path else "").upper()).strip("_")
    return Blank(f"{key}_FILL" if key[:1].isalpha() else f"FILL_{key}".rstrip("_"), meaning)


def is_photograph(column: Column) -> bool:
    """Whether unsigned integers are pixels, by their name or by being the first field and in colour."""
    path, shape = column.field.path, column.shapes[0]
    sides = [length for length in shape if length is None or length >= SMALLEST_SIDE]
    if dtype_kind(column.dtype) != "u" or len(sides) < 2:
        return False
    in_colour = column.rank > 2 and 3 in (shape[-1], shape[-3])
    if key_has(path, _PHOTOGRAPHS):
        return True
    return in_colour and (path in ((), (0,)) or (named(path) == "image" and not key_has(path, _CLASS_MAPS)))


def is_tokens(column: Column) -> bool:
    return dtype_kind(column.dtype) in "iu" and key_has(column.field.path, _TOKENS)


def is_indices(column: Column) -> bool:
    path = column.field.path
    is_classes = named(path) == "label" and not key_has(path, "^edge")
    return dtype_kind(column.dtype) in "iu" and column.rank > 0 and key_has(path, _INDICES) and not is_classes


def pad_fix(column: Column, layout: Layout | None = None, **changes: Any) -> str:
    """A collator that pads this field with some other options, and with the fill or mask that it then needs."""
    return pad_fixes([(column, replace(layout or column.field.own_layout, **changes))])


def pad_fixes(wanted: Sequence[tuple[Column, Any]]) -> str:
    """`pad_fix` for several fields at once."""
    layouts = {}
    for column, layout in wanted:
        if isinstance(layout, Pad) and layout.fill is None and _lacks_default(column, ()):
            layout = _filled(column, layout) if needs_fill(column) else _masked(column, layout)
        elif layout == Pad(dtype=layout.dtype) and _would_ask_later(column):
            layout = Stack(dtype=layout.dtype)  # A Pad would let a later, ragged batch go unmarked.
        layouts[column.field.path] = layout
    return _fix(wanted[0][0], layouts)


def masked_fix(column: Column) -> str:
    """A collator that pads, with a mask, a field that had another kind of layout."""
    return pad_fix(column, _masked(column, Pad()))


def fill_fix(column: Column, layout: Layout | None = None) -> str:
    """A collator that gives this field a fill of its own."""
    return _fix(column, {column.field.path: _filled(column, layout or column.field.own_layout)})


def no_fill(column: Column, columns: Sequence[Column], *, for_filler_rows: bool = False) -> BatchError:
    """The error for a field that has no default fill. Each choice settles every such field of the batch."""
    field = column.field
    waiting = [other for other in columns if other.field is field or _is_waiting(other, columns)] or [column]
    if needs_fill(column):
        problem = "it holds integers, and 0 may be a real class, token or index"
    else:
        problem = "nothing would mark its padding, so the zeros would pass for data"
    if for_filler_rows:
        problem = f"the static batch size adds filler rows, but {problem}"

    lines = []
    if others := [repr(format_path(other.field.path)) for other in waiting if other.field is not field]:
        lines.append(f"These fields need a choice too: {', '.join(others)}.")
    choices = _choices(waiting, columns, for_filler_rows)
    for at, (words, layouts) in enumerate(choices):
        lines.append(f"Or {words}:" if at else f"{words[0].upper()}{words[1:]}:")
        lines.append(field.fix_all(layouts))
    lines += _meanings([layout for _, layouts in choices for layout in layouts.values()])
    if for_filler_rows:
        lines.append('Or have the filler rows marked, with the option real="real".')
    return field.fault(problem, column.seen(), "\n".join(lines), verb="pad")


def _choices(
    waiting: Sequence[Column], columns: Sequence[Column], for_filler_rows: bool
) -> list[tuple[str, dict[Path, Layout]]]:
    choices = []
    if not for_filler_rows and (packed := graph_layouts(columns)):
        choices.append(("join the samples, shifting the indices, if shift_by names what they index", packed))

    filled, masked, kept = {}, {}, {}
    for column in waiting:
        path, layout = column.field.path, column.field.layout
        layout = in_step(column, columns) if isinstance(layout, (Pad, Pack)) else Pad()
        filled[path] = _filled(column, layout)
        masked[path] = filled[path] if needs_fill(column) else _masked(column, layout)
        kept[path] = filled[path] if is_photograph(column) and len(waiting) > 1 else Keep()
    if not all(map(needs_fill, waiting)) and waiting[0].field.can_add_keys:
        choices.append(("pad, with a mask that is True where data is real", masked))
    choices.append(("give a fill", filled))
    if prompts := _on_the_left(waiting, filled):
        first = any(key_has(column.field.path, "prompt") for column in waiting)
        choices.insert(
            0 if first else len(choices), ("pad on the left, if the model is to continue them", prompts)
        )
    if waiting[0].field.can_keep and not for_filler_rows:
        choices.append(("keep each sample's own", kept))
    return choices


def _on_the_left(waiting: Sequence[Column], filled: Mapping[Path, Any]) -> dict[Path, Layout]:
    """The same fills, with tokens and whatever has their lengths on the left; none if there are no tokens."""
    tokens = [column for column in waiting if fill_for(column) is PAD_ID and not column.field.written]
    prompts = [column for column in tokens if key_has(column.field.path, "prompt")] or tokens
    layouts = dict(filled)
    for column in waiting:
        if isinstance(filled[column.field.path], Pad) and any(column.shapes == p.shapes for p in prompts):
            layouts[column.field.path] = replace(filled[column.field.path], side="left")
    return layouts if layouts != filled else {}


def graph_layouts(columns: Sequence[Column]) -> dict[Path, Layout]:
    """Layouts that join samples in which some field holds indices into another; none if there is no such pair."""
    ragged = [column for column in columns if len(column.ragged_axes()) == 1]
    indices = [column for column in columns if is_indices(column)]
    candidates = [column for column in ragged if not is_indices(column) and column.ragged_axes() == (0,)]
    candidates = [column for column in candidates if not key_has(column.field.path, "^edge|^face")]
    nodes = next((c for c in candidates if all(_can_index(own, c) for own in indices)), None)
    if not indices or nodes is None or not nodes.field.can_add_keys:
        return {}
    layouts: dict[Path, Layout] = {}
    for column in columns:
        axes = column.ragged_axes()
        if is_indices(column) and not axes:
            # Indices of a fixed number need shifting too. Pairs stand in two rows, as edges do.
            axes = (1,) if column.rank == 2 and column.shapes[0][0] == 2 else (0,)
        if len(axes) != 1:
            continue
        (axis,) = axes
        if is_indices(column):
            layouts[column.field.path] = Pack(axis=axis, shift_by=format_path(nodes.field.path))
        elif column is nodes:
            own = column.field.written if isinstance(column.field.written, Pack) else Pack()
            layouts[column.field.path] = replace(own, segments=own.segments or _free_key(column, "segments"))
        elif not column.field.written:
            layouts[column.field.path] = Pack(axis=axis)
    return layouts


def _can_index(indices: Column, nodes: Column) -> bool:
    if (named_already := getattr(indices.field.layout, "shift_by", None)) is not None:
        return path_matches(parse_path(named_already), nodes.field.path)
    if indices.levels or (indices.arrays is None and indices.flat is None):
        return not indices.levels
    for sample, shape in zip(indices.samples(), nodes.shapes):
        if 0 not in sample.shape and not 0 <= int(sample.min()) <= int(sample.max()) < shape[0]:
            return False
    return True


def _lacks_default(column: Column, columns: Sequence[Column]) -> bool:
    if column.field.options.get("fill") is not None or not column.ragged_axes():
        return False
    return not has_default(column, columns)


def _would_ask_later(column: Column) -> bool:
    if not column.rank or needs_fill(column) or column.field.options.get("fill") is not None:
        return False
    return not has_default(column, ())


def _is_waiting(column: Column, columns: Sequence[Column]) -> bool:
    layout = column.field.layout
    return isinstance(layout, Pad) and layout.fill is None and _lacks_default(column, columns)


def _filled(column: Column, layout: Any) -> Layout:
    fill = fill_for(column)
    if fill is IGNORE_INDEX and dtype_kind(column.dtype) == "u" and not _is_map(column):
        layout = replace(layout, dtype="int64")  # The ignored class of tokens and objects is negative.
    unmarked = isinstance(layout, Pad) and layout.mask is None and column.field.can_add_keys
    if fill is PAD_ID and unmarked and not _has_a_mask(column):
        prefix, found, _ = str(column.field.path[-1]).partition("input_ids")
        layout = replace(layout, mask=f"{prefix}attention_mask" if found else _free_key(column, "mask"))
    return replace(layout, fill=fill)  # type: ignore[no-any-return]


def _has_a_mask(tokens: Column) -> bool:
    """Whether the batch has a mask for these tokens already. Without one, a model attends to their padding."""
    prefix = re.sub(r"(input_ids|ids|tokens)$", "", str(tokens.field.path[-1]))
    keys = {f"{prefix}attention_mask", f"{prefix}mask"}
    for field in tokens.field.neighbours():
        beside = field.path[:-1] == tokens.field.path[:-1]
        if beside and keys & {*field.path[-1:], *getattr(field.layout, "_siblings", ())}:
            return True
    return False


def _is_map(column: Column) -> bool:
    return sum(length is None or length > MOST_CHANNELS for length in column.shapes[0]) >= 2


def _masked(column: Column, layout: Any) -> Layout:
    if not isinstance(layout, Pad) or layout.mask is not None:
        return layout  # type: ignore[no-any-return]
    if not column.field.can_add_keys:
        return _filled(column, layout)
    rows = column.rank == 2 and column.ragged_axes() == (0,) and column.shapes[0][1] <= _MOST_NUMBERS_A_ROW
    axes = 0 if rows and layout.axes is None else layout.axes
    return replace(layout, axes=axes, mask=_free_key(column, "mask"))


def _free_key(column: Column, suffix: str) -> str:
    """A key beside the field that no other field has."""
    path = column.field.path
    taken = {field.path[-1] for field in column.field.neighbours() if field.path}
    key = f"{path[-1]}_{suffix}" if path else suffix
    while key in taken:
        key += "_"
    return key


def in_step(column: Column, columns: Sequence[Column]) -> Any:
    """The field's layout, padded as a field is that has the same lengths and a layout of the user's."""
    field = column.field
    if field.written:
        return field.own_layout
    for other in columns:
        theirs = other.field.written
        if isinstance(theirs, Pad) and (axes := _same_axes(other, column)):
            shaped = theirs.multiple_of is not None or theirs.shapes is not None
            shapes = theirs.shapes
            if isinstance(shapes, Mapping):
                shapes = shapes.get(format_path(other.field.path))
            if shaped or theirs.side == "left":
                axes = axes if shaped else ()
                return Pad(axes=axes or None, multiple_of=theirs.multiple_of, shapes=shapes, side=theirs.side)
    return Pad()


def _same_axes(theirs: Column, own: Column) -> tuple[int, ...]:
    """For each axis on which one field is padded, the axis of another that has the same lengths."""
    found: list[int] = []
    lengths = list(zip(*own.shapes))
    for axis in theirs.declared_axes() or theirs.ragged_axes():
        wanted = tuple(shape[axis] for shape in theirs.shapes)
        same = [at for at in range(own.rank) if lengths[at] == wanted and at not in found]
        if not same:
            return ()
        found.append(same[0])
    return tuple(found) if set(own.ragged_axes()) <= set(found) else ()


def _fix(column: Column, layouts: Mapping[Path, Layout]) -> str:
    return "\n".join([column.field.fix_all(layouts), *_meanings(list(layouts.values()))])


def _meanings(layouts: Sequence[Layout]) -> list[str]:
    fills = [getattr(layout, "fill", None) for layout in layouts]
    return list(dict.fromkeys(fill.explained() for fill in fills if isinstance(fill, Blank)))
