"""The value that goes into a field's padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from anybatch._collate._advice import fill_fix, no_fill
from anybatch._collate._column import Column
from anybatch._collate._defaults import has_default, needs_fill
from anybatch._collate._layouts import Pack, Pad
from anybatch._collate._numbers import to_array
from anybatch._core import Array, BatchError, cast_exactly, dtype_kind, holds_every, storage_dtype


@dataclass(frozen=True, slots=True)
class Filling:
    """What the collator's own options say about padding."""

    fill: Any
    rows: int
    """The batch size, filler rows included."""
    flagged: bool
    """Whether the batch marks its filler rows, so that their values do not matter."""
    columns: Sequence[Column] = ()
    """All fields of the batch. The largest may have a default fill, and an error mentions the others."""
    in_graph: bool = False
    """If so, sizes are not known yet, and the graph finds the largest field by itself."""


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
        asks = padded and not filling.in_graph and not has_default(column, filling.columns)
        if asks or needs_fill(column):
            raise no_fill(column, filling.columns, for_filler_rows=not padded)
        fill = 0
    if isinstance(fill, str):
        return fill
    try:
        value = _encoded(fill, column.dtype)
    except ValueError as error:
        raise _does_not_fit(column, fill, is_own=own is not None) from error
    return _per_channel(column, value, axes) if value.ndim else value


@lru_cache(maxsize=256, typed=True)
def _encoded(fill: Any, dtype: str) -> Array:
    numbers = list(fill) if isinstance(fill, tuple) else [fill]
    if dtype_kind(dtype) == "f":
        # In floats, -10000 means what -10000.0 does, and may round as that would.
        numbers = [float(number) if isinstance(number, int) else number for number in numbers]
    value = cast_exactly(np.array(numbers) if dtype == "uint64" else to_array(numbers), dtype)
    return value if isinstance(fill, tuple) else value.reshape(())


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


def _does_not_fit(column: Column, fill: Any, *, is_own: bool) -> BatchError:
    """A field's own fill is what the user wants, so its dtype gives way first. A collator's may be meant for others."""
    field = column.field
    layout = field.own_layout if isinstance(field.layout, (Pad, Pack)) else Pad()
    choices = [("give this field a fill that fits", fill_fix(column, layout))]
    if dtype := _dtype_for(fill, column.dtype):
        widened = ("convert it to a dtype that holds this fill", field.fix(replace(layout, dtype=dtype)))
        choices.insert(0 if is_own else 1, widened)
    lines = [f"{words[0].upper()}{words[1:]}:\n{fix}" for words, fix in choices[:1]]
    lines += [f"Or {words}:\n{fix}" for words, fix in choices[1:]]
    problem = f"the fill {fill!r} does not fit {column.dtype}"
    return field.fault(problem, column.seen(), "\n".join(lines), verb="pad")


def _dtype_for(fill: Any, dtype: str) -> str | None:
    """A usual dtype that holds this fill and every value of `dtype`, if there is one."""
    for wider in ("int64", "float32", "float64"):
        if dtype_kind(dtype) == "f":
            holds = dtype_kind(wider) == "f" and storage_dtype(wider).itemsize > storage_dtype(dtype).itemsize
        elif dtype_kind(dtype) in "iu" and dtype_kind(wider) == "f":
            holds = holds_every(wider, dtype)
        else:
            holds = np.can_cast(dtype, wider)
        if not holds:
            continue
        try:
            _encoded(fill, wider)
        except ValueError:
            continue
        return wider
    return None
