"""The fixes that errors offer for a field that needs padding, written so that they are right when pasted.

Only the user knows which class their loss ignores, or their tokenizer's padding id. So a fix holds a number
only where any model takes it, and else a name in capitals, with a line that says what it must be:

    Collate({"input_ids": Pad(fill=PAD_ID), "attention_mask": Pad(fill=0), "labels": Pad(fill=IGNORE_INDEX)})

Pasted as it is, that raises NameError. It never trains on a wrong fill.

A fix must also not run into the next error. So it covers every field of the batch that lacks a fill, and a fix for
some other problem, such as the axes, includes the fill or the mask that the field will then need.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from anybatch._collate._field import Column
from anybatch._collate._fill import has_default_fill, needs_fill, wider_dtype_for
from anybatch._collate._layouts import Keep, Layout, Pack, Pad, Placeholder, Stack
from anybatch._collate._names import INDEX_KEYS, key_matches, role_from_key
from anybatch._collate._shape_rules import MAX_CHANNELS, MIN_IMAGE_SIDE
from anybatch._core import BatchError, Path, dtype_kind, format_path, parse_path, path_matches

_IGNORE_INDEX = Placeholder("IGNORE_INDEX", "the class that your loss ignores, its ignore_index")
_PAD_ID = Placeholder("PAD_ID", "your tokenizer's padding id")

_TOKEN_KEYS = r"(input|token|text|prompt)_ids$|tokens$|^(ids|text|prompt)$"
_PHOTOGRAPH_KEYS = r"^(images?|imgs?|photo|pixel_values|frames|video|rgb)$"
_CLASS_MAP_KEYS = r"semantic|instance|panoptic|lbl"
# Rows up to this long, such as boxes, get one flag a row in a mask.
_MAX_ROW_LENGTH = 8


class _Suggestion(NamedTuple):
    text: str
    layouts: Mapping[Path, Layout]


def pad_fix(column: Column, layout: Layout | None = None, **changes: Any) -> str:
    """A collator that pads this field with some other options, and with the fill or mask that it then needs."""
    return pad_fixes([(column, replace(layout or column.field.own_layout, **changes))])


def pad_fixes(wanted: Sequence[tuple[Column, Layout]]) -> str:
    """`pad_fix` for several fields at once."""
    layouts = {}
    for column, layout in wanted:
        if isinstance(layout, Pad) and layout.fill is None and _lacks_default_fill(column, ()):
            layout = _with_fill(column, layout) if needs_fill(column) else _with_mask(column, layout)
        elif isinstance(layout, Pad) and layout == Pad(dtype=layout.dtype) and _would_need_mask(column):
            layout = Stack(dtype=layout.dtype)  # A Pad would let a later, ragged batch go unmarked.
        layouts[column.field.path] = layout
    first_column, _ = wanted[0]
    return _format_fix(first_column, layouts)


def masked_fix(column: Column) -> str:
    """A collator that pads, with a mask, a field that had another kind of layout."""
    return pad_fix(column, _with_mask(column, Pad()))


def fill_fix(column: Column, layout: Layout | None = None) -> str:
    """A collator that gives this field a fill of its own."""
    return _format_fix(column, {column.field.path: _with_fill(column, layout or column.field.own_layout)})


def _format_fix(column: Column, layouts: Mapping[Path, Layout]) -> str:
    return "\n".join([column.field.fix_all(layouts), *_explain_placeholders(layouts.values())])


def _explain_placeholders(layouts: Iterable[Layout]) -> list[str]:
    lines = []
    for layout in layouts:
        fill = getattr(layout, "fill", None)
        if isinstance(fill, Placeholder) and fill.explanation() not in lines:
            lines.append(fill.explanation())
    return lines


def fill_does_not_fit(column: Column, fill: complex | tuple[complex, ...], *, is_own: bool) -> BatchError:
    """The error for a fill that the field's dtype cannot hold. `is_own` says that the field's layout gave it."""
    field = column.field
    layout = field.own_layout if isinstance(field.layout, (Pad, Pack)) else Pad()
    other_fill = f"this field a fill that fits:\n{fill_fix(column, layout)}"
    advice = f"Give {other_fill}"
    if dtype := wider_dtype_for(fill, column.dtype):
        other_dtype = f"it to a dtype that holds this fill:\n{field.fix(layout, dtype=dtype)}"
        # A field's own fill is what the user wants. The collator's fill may be meant for other fields.
        if is_own:
            advice = f"Convert {other_dtype}\nOr give {other_fill}"
        else:
            advice += f"\nOr convert {other_dtype}"
    return field.error(
        f"the fill {fill!r} does not fit {column.dtype}", column.descriptions(), advice, verb="pad"
    )


def no_fill_error(column: Column, columns: Sequence[Column], *, for_filler_rows: bool = False) -> BatchError:
    """The error for a field that has no default fill. Each suggestion covers every such field of the batch."""
    field = column.field
    if needs_fill(column):
        problem = "it holds integers, and 0 may be a real class, token or index"
    else:
        problem = "nothing would mark its padding, so the zeros would pass for data"
    if for_filler_rows:
        problem = f"the static batch size adds filler rows, but {problem}"

    unfilled = [other for other in columns if other.field is field or _is_unfilled(other, columns)]
    other_names = [repr(format_path(other.field.path)) for other in unfilled if other.field is not field]
    lines = []
    if other_names:
        lines.append(f"These fields need a choice too: {', '.join(other_names)}.")
    suggested_layouts: list[Layout] = []
    for number, (text, layouts) in enumerate(_suggestions(unfilled or [column], columns, for_filler_rows)):
        lines.append(f"Or {text}:" if number else f"{text[0].upper()}{text[1:]}:")
        lines.append(field.fix_all(layouts))
        suggested_layouts += layouts.values()
    lines += _explain_placeholders(suggested_layouts)
    if for_filler_rows:
        lines.append('Or have the filler rows marked, with the option real="real".')
    return field.error(problem, column.descriptions(), "\n".join(lines), verb="pad")


def _suggestions(
    unfilled: Sequence[Column], columns: Sequence[Column], for_filler_rows: bool
) -> list[_Suggestion]:
    """The ways to batch the `unfilled` fields, the likeliest first."""
    filled: dict[Path, Layout] = {}
    masked: dict[Path, Layout] = {}
    kept: dict[Path, Layout] = {}
    for column in unfilled:
        path = column.field.path
        layout = aligned_layout(column, columns) if isinstance(column.field.layout, (Pad, Pack)) else Pad()
        filled[path] = _with_fill(column, layout)
        masked[path] = filled[path] if needs_fill(column) else _with_mask(column, layout)
        kept[path] = filled[path] if _is_photograph(column) and len(unfilled) > 1 else Keep()

    field = unfilled[0].field
    suggestions = []
    packed = {} if for_filler_rows else graph_layouts(columns)
    if packed:
        text = "join the samples, shifting the indices, if shift_by names what they index"
        suggestions.append(_Suggestion(text, packed))
    if field.can_add_keys and not all(map(needs_fill, unfilled)):
        suggestions.append(_Suggestion("pad, with a mask that is True where data is real", masked))
    suggestions.append(_Suggestion("give a fill", filled))

    left_padded = _with_tokens_on_the_left(unfilled, filled)
    if left_padded != filled:
        suggestion = _Suggestion("pad on the left, if the model is to continue them", left_padded)
        if any(key_matches(column.field.path, "prompt") for column in unfilled):
            suggestions.insert(0, suggestion)
        else:
            suggestions.append(suggestion)
    if field.can_keep and not for_filler_rows:
        suggestions.append(_Suggestion("keep each sample's own", kept))
    return suggestions


def _with_tokens_on_the_left(unfilled: Sequence[Column], filled: Mapping[Path, Layout]) -> dict[Path, Layout]:
    """The same layouts, with left padding for tokens and for whatever has their lengths."""
    tokens = [
        column for column in unfilled if _suggested_fill(column) is _PAD_ID and not column.field.written
    ]
    prompts = [column for column in tokens if key_matches(column.field.path, "prompt")] or tokens
    layouts = dict(filled)
    for column in unfilled:
        layout = filled[column.field.path]
        if isinstance(layout, Pad) and any(column.shapes == prompt.shapes for prompt in prompts):
            layouts[column.field.path] = replace(layout, side="left")
    return layouts


def _is_unfilled(column: Column, columns: Sequence[Column]) -> bool:
    layout = column.field.layout
    return isinstance(layout, Pad) and layout.fill is None and _lacks_default_fill(column, columns)


def _lacks_default_fill(column: Column, columns: Sequence[Column]) -> bool:
    if column.field.options.get("fill") is not None or not column.ragged_axes():
        return False
    return not has_default_fill(column, columns)


def _would_need_mask(column: Column) -> bool:
    """Whether a field of floats that is not ragged in this batch would raise in a batch where it is."""
    if not column.rank or needs_fill(column) or column.field.options.get("fill") is not None:
        return False
    return not has_default_fill(column, ())


def _suggested_fill(column: Column) -> int | Placeholder:
    path = column.field.path
    if column.role == "image" or _is_photograph(column):
        return 0
    if dtype_kind(column.dtype) not in "iu":
        return _fill_placeholder(path, "a value that your model or loss knows for padding")
    if key_matches(path, r"attention_mask$|^(token_type|position)_ids$"):
        return 0  # A tokenizer's mask is 0 on padding, and the other two are never read there.
    if column.role == "mask":
        may_hold_weights = column.rank > 2
    else:
        may_hold_weights = key_matches(path, "mask|weight")
    if may_hold_weights:
        meaning = (
            "0 if the field holds weights or object masks, and the class that your loss ignores if classes"
        )
    elif role_from_key(path) == "label" or column.role == "mask":
        return _IGNORE_INDEX
    elif looks_like_tokens(column):
        return _PAD_ID
    elif looks_like_indices(column):
        meaning = "a value that is no real index, and that your model leaves out"
    else:
        meaning = "what your model takes for padding: its padding id in tokens, the ignored class in labels"
    return _fill_placeholder(path, meaning)


def _fill_placeholder(path: Path, meaning: str) -> Placeholder:
    """A valid Python name made from the field's key, such as BOXES_FILL or FILL_1."""
    key = str(path[-1]) if path else ""
    key = re.sub(r"[^A-Z0-9]+", "_", key.upper()).strip("_")
    if key[:1].isalpha():
        return Placeholder(f"{key}_FILL", meaning)
    return Placeholder(f"FILL_{key}".rstrip("_"), meaning)


def _is_photograph(column: Column) -> bool:
    """Whether unsigned integers are pixels, by their name or by being the first field and in colour."""
    path = column.field.path
    shape = column.shapes[0]
    sides = [length for length in shape if length is None or length >= MIN_IMAGE_SIDE]
    if dtype_kind(column.dtype) != "u" or len(sides) < 2:
        return False
    if key_matches(path, _PHOTOGRAPH_KEYS):
        return True
    in_colour = column.rank > 2 and 3 in (shape[-1], shape[-3])
    is_first_field = path in ((), (0,))
    is_named_image = role_from_key(path) == "image" and not key_matches(path, _CLASS_MAP_KEYS)
    return in_colour and (is_first_field or is_named_image)


def looks_like_tokens(column: Column) -> bool:
    """Whether the field's key and dtype suggest token ids."""
    return dtype_kind(column.dtype) in "iu" and key_matches(column.field.path, _TOKEN_KEYS)


def looks_like_indices(column: Column) -> bool:
    """Whether the field's key and dtype suggest indices into another field."""
    path = column.field.path
    if role_from_key(path) == "label" and not key_matches(path, "^edge"):
        return False
    return dtype_kind(column.dtype) in "iu" and column.rank > 0 and key_matches(path, INDEX_KEYS)


def _with_fill(column: Column, layout: Any) -> Layout:
    """A `Pad` or `Pack` with the suggested fill, and with the dtype or the mask that goes with that fill."""
    fill = _suggested_fill(column)
    changes: dict[str, object] = {"fill": fill}
    if fill is _IGNORE_INDEX and dtype_kind(column.dtype) == "u" and not _is_label_map(column):
        changes["dtype"] = "int64"  # The ignored class of tokens and objects is negative.
    can_gain_mask = isinstance(layout, Pad) and layout.mask is None and column.field.can_add_keys
    if fill is _PAD_ID and can_gain_mask and not _has_attention_mask(column):
        prefix, is_input_ids, _ = str(column.field.path[-1]).partition("input_ids")
        changes["mask"] = f"{prefix}attention_mask" if is_input_ids else _unused_key(column, "mask")
    filled: Layout = replace(layout, **changes)
    return filled


def _has_attention_mask(tokens: Column) -> bool:
    """Whether the batch has a mask for these tokens already. Without one, a model attends to their padding."""
    prefix = re.sub(r"(input_ids|ids|tokens)$", "", str(tokens.field.path[-1]))
    mask_keys = {f"{prefix}attention_mask", f"{prefix}mask"}
    for field in tokens.field.all_fields():
        in_same_container = field.path[:-1] == tokens.field.path[:-1]
        keys = {*field.path[-1:], *getattr(field.layout, "_siblings", ())}
        if in_same_container and keys & mask_keys:
            return True
    return False


def _is_label_map(column: Column) -> bool:
    return sum(length is None or length > MAX_CHANNELS for length in column.shapes[0]) >= 2


def _with_mask(column: Column, layout: Layout) -> Layout:
    if not isinstance(layout, Pad) or layout.mask is not None:
        return layout
    if not column.field.can_add_keys:
        return _with_fill(column, layout)
    has_short_rows = (
        column.rank == 2 and column.ragged_axes() == (0,) and column.shapes[0][1] <= _MAX_ROW_LENGTH
    )
    axes = layout.axes
    if has_short_rows and axes is None:
        axes = 0
    return replace(layout, axes=axes, mask=_unused_key(column, "mask"))


def _unused_key(column: Column, suffix: str) -> str:
    """A key beside the field that no other field has."""
    path = column.field.path
    taken = {field.path[-1] for field in column.field.all_fields() if field.path}
    key = f"{path[-1]}_{suffix}" if path else suffix
    while key in taken:
        key += "_"
    return key


def aligned_layout(column: Column, columns: Sequence[Column]) -> Any:
    """The `Pad` or `Pack` to start a fix from, so that the field stays aligned with the others.

    That is the user's own layout for it. Without one, it copies the side, multiples and static shapes from the
    user's layout for a field that has the same lengths, as labels follow their image.
    """
    if column.field.written:
        return column.field.own_layout
    for other in columns:
        layout = other.field.written
        if not isinstance(layout, Pad):
            continue
        axes = _matching_axes(other, column)
        if not axes:
            continue
        if layout.multiple_of is not None or layout.shapes is not None:
            shapes = layout.shapes
            if isinstance(shapes, Mapping):
                shapes = shapes.get(format_path(other.field.path))
            return Pad(axes=axes, multiple_of=layout.multiple_of, shapes=shapes, side=layout.side)
        if layout.side == "left":
            return Pad(side="left")
    return Pad()


def _matching_axes(padded: Column, column: Column) -> tuple[int, ...]:
    """For each padded axis of one field, the axis of `column` that has the same lengths. Empty if one has none."""
    lengths_by_axis = list(zip(*column.shapes))
    found: list[int] = []
    for padded_axis in padded.declared_axes() or padded.ragged_axes():
        wanted = tuple(shape[padded_axis] for shape in padded.shapes)
        for axis, lengths in enumerate(lengths_by_axis):
            if lengths == wanted and axis not in found:
                found.append(axis)
                break
        else:
            return ()
    if not set(column.ragged_axes()) <= set(found):
        return ()
    return tuple(found)


def graph_layouts(columns: Sequence[Column]) -> dict[Path, Layout]:
    """Layouts that join graphs or meshes, in which one field holds indices into another. Empty for other samples."""
    nodes = _indexed_column(columns)
    if nodes is None or not nodes.field.can_add_keys:
        return {}
    layouts: dict[Path, Layout] = {}
    for column in columns:
        field = column.field
        axes = column.ragged_axes()
        if looks_like_indices(column) and not axes:
            # Indices of a fixed number need shifting too. Pairs stand in two rows, as edges do.
            is_pairs = column.rank == 2 and column.shapes[0][0] == 2
            axes = (1,) if is_pairs else (0,)
        if len(axes) != 1:
            continue
        if looks_like_indices(column):
            layouts[field.path] = Pack(axis=axes[0], shift_by=format_path(nodes.field.path))
        elif column is nodes:
            layout = field.written if isinstance(field.written, Pack) else Pack()
            layouts[field.path] = replace(layout, segments=layout.segments or _unused_key(column, "segments"))
        elif not field.written:
            layouts[field.path] = Pack(axis=axes[0])
    return layouts


def _indexed_column(columns: Sequence[Column]) -> Column | None:
    """The first field that all fields of indices may point into."""
    index_columns = [column for column in columns if looks_like_indices(column)]
    if not index_columns:
        return None
    for column in columns:
        if (
            looks_like_indices(column)
            or column.ragged_axes() != (0,)
            or key_matches(column.field.path, "^edge|^face")
        ):
            continue
        if all(_can_index(indices, column) for indices in index_columns):
            return column
    return None


def _can_index(indices: Column, nodes: Column) -> bool:
    shift_by = getattr(indices.field.layout, "shift_by", None)
    if shift_by is not None:
        return path_matches(parse_path(shift_by), nodes.field.path)
    if indices.levels:
        return False
    if indices.arrays is None and indices.flat is None:
        return True  # A `tf.data` graph has no values to check.
    for sample, shape in zip(indices.samples(), nodes.shapes):
        if 0 not in sample.shape and not 0 <= int(sample.min()) <= int(sample.max()) < shape[0]:
            return False
    return True
