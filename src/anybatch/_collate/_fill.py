"""The value that goes into a field's padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from anybatch._collate._column import Column
from anybatch._collate._layouts import Nested, Pad, Stack
from anybatch._collate._names import named
from anybatch._collate._numbers import to_array
from anybatch._dtypes import Array, encode, kind
from anybatch._paths import spell


@dataclass(frozen=True, slots=True)
class Filling:
    """What the collator's own options say about padding."""

    fill: Any
    rows: int
    """The batch size, filler rows included."""
    flagged: bool
    """Whether the batch marks its filler rows, so that their values do not matter."""
    columns: Sequence[Column] = ()
    """All fields of the batch, for an error to mention."""


def resolve_fill(column: Column, filling: Filling, *, padded: bool, axes: tuple[int, ...] = ()) -> Any:
    """`"edge"`, or an array in the column's storage that broadcasts over a sample; None if none is needed.

    `padded` says whether real samples get padding, and `axes` which of their axes.
    """
    own = getattr(column.field.layout, "fill", None)
    fillers = filling.rows > len(column.shapes)
    if own is None and not padded and not fillers:
        return None
    fill = filling.fill if own is None else own
    if own is None and not padded and filling.flagged:
        fill = 0
    if fill is None:
        if _has_no_default(column):
            raise _no_fill(column, filling, padded)
        fill = 0
    if isinstance(fill, str):
        return fill
    try:
        value = _encoded(fill, column.dtype)
    except ValueError as error:
        advice = f"Give this field a fill that fits, for example:\n{_with_fills(column)}"
        problem = f"the fill {fill!r} does not fit {column.dtype}"
        raise column.field.fault(problem, column.seen(), advice, verb="pad") from error
    return _per_channel(column, value, axes) if value.ndim else value


@lru_cache(maxsize=256, typed=True)
def _encoded(fill: Any, dtype: str) -> Array:
    if isinstance(fill, tuple):
        return encode(to_array(list(fill)), dtype)
    return encode(np.array([fill]) if dtype == "uint64" else to_array([fill]), dtype).reshape(())


def _per_channel(column: Column, value: Array, axes: tuple[int, ...]) -> Array:
    rank = len(column.shapes[0])
    fitting = [a for a in range(rank) if a not in axes and all(s[a] == len(value) for s in column.shapes)]
    if column.channel_axis is not None and column.channel_axis % rank in fitting:
        fitting = [column.channel_axis % rank]
    if len(fitting) != 1:
        problem = f"the fill has {len(value)} channels, and {len(fitting)} of the fixed axes have that length"
        advice = "Give one number for each channel, and name the padded axes with `axes`."
        raise column.field.fault(problem, column.seen(), advice, verb="pad")
    return value.reshape([-1 if axis == fitting[0] else 1 for axis in range(rank)])


def suggest_fill(column: Column) -> tuple[int, str]:
    """A likely fill, and what kind of value it is."""
    path, rank, unsigned = column.field.path, len(column.shapes[0]), kind(column.dtype) == "u"
    name, key = named(path), str(path[-1]).lower() if path else ""
    if kind(column.dtype) not in "iu" or ("mask" in key and rank == 1) or (key == "masks" and rank == 3):
        return 0, "the value that marks padding"
    if name == "image" or (name != "label" and unsigned and rank > 2 and path != (1,)):
        return 0, "the colour of the padding"
    if name != "label" and key.endswith(("ids", "tokens")):
        return 0, "your padding id"
    return 255 if unsigned or (rank > 1 and column.dtype != "int8") else -100, "the value your loss ignores"


def _with_fills(*columns: Column) -> str:
    layouts = {}
    for column in columns:
        own = column.field.layout
        layout = Pad() if isinstance(own, (Stack, Nested)) else own
        layouts[column.field.path] = replace(layout, fill=suggest_fill(column)[0])
    first = columns[0].field
    return first.fix(layouts.pop(first.path), also=layouts)


def _has_no_default(column: Column) -> bool:
    return kind(column.dtype) in "iu" and column.role != "image"


def _no_fill(column: Column, filling: Filling, padded: bool) -> Exception:
    """The fix covers every field that is about to raise this too, so that one paste mends the batch."""
    others = [
        other
        for other in filling.columns
        if other is not column and isinstance(other.field.layout, Pad) and other.field.layout.fill is None
        if _has_no_default(other) and len(set(other.shapes)) > 1
    ]
    problem = "it holds integers, and 0 may be a real class"
    advice = f"Give {suggest_fill(column)[1]}, for example:\n{_with_fills(column, *others)}"
    if others:
        needs = "; ".join(f"{spell(other.field.path)!r}, {suggest_fill(other)[1]}" for other in others)
        advice = f"Other fields need a fill too: {needs}.\n{advice}"
    if not padded:
        problem = f"the static batch size adds filler rows, but {problem}"
        advice += '\nOr have the filler rows marked, with Collate(..., real="real").'
    return column.field.fault(problem, column.seen(), advice, verb="pad")
