"""Reading and writing by slices, integers, masks and tensors of indices.

`x[index]` comes here with Python's own index, since a program would express it as several operations. An entry is None,
an ellipsis, an operand, or an integer or a slice, whose numbers may be formulas.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from anybatch._core import Array
from anybatch._exact import BATCH, Expr, rules, traced
from anybatch.paddle._exact._operations._pointwise import converted, select_where
from anybatch.paddle._exact._operations._table import (
    Builder,
    Computed,
    Known,
    Operand,
    PirOperation,
    Tensor,
    constant_shape,
    numbers_in,
    reads,
    require,
)

_WHOLE = slice(None)


class OutOfBounds(IndexError):
    """Python ends a loop over a tensor at this error, so it does not end the trace."""


def read_index(builder: Builder, x: Operand, index: Sequence[Any]) -> Operand:
    entries = _for_every_axis(x, index)
    _check_bounds(builder, x, entries)
    if all(map(_is_constant, entries)) and (x.shared or isinstance(x, Known)):
        return _index_shared(builder, x, tuple(entries))
    # Slices and integers come first. The tensors of indices then apply to the axes that are left.
    basic = [_WHOLE if isinstance(entry, Operand) else entry for entry in entries]
    x = _sliced(builder, x, basic)
    kept = [entry for entry in entries if not isinstance(entry, (int, Expr))]
    axes = [axis for axis, entry in enumerate(kept) if isinstance(entry, Operand)]
    if not axes:
        return x
    require(all(kept[axis].dtype != paddle.bool for axis in axes))
    return lookup(builder, x, axes, [kept[axis] for axis in axes])


def lookup(
    builder: Builder, x: Operand, axes: list[int], indices: list[Operand], *, wraps: bool = True
) -> Operand:
    if not all(operand.shared for operand in (x, *indices)):
        return builder.apply(rules.lookup, x, axes, indices, wraps=wraps)

    def pick(table: Tensor, *tensors: Tensor) -> Tensor:
        by_axis = dict(zip(axes, tensors))
        return table[tuple(by_axis.get(axis, _WHOLE) for axis in range(x.rank))]

    shape = pick(_dummy(x), *map(_dummy, indices)).shape
    return builder.shared(lambda *tensors: [pick(*tensors)], [x, *indices], [(shape, x.dtype)])[0]


def write_index(builder: Builder, x: Operand, index: Sequence[Any], value: Any) -> Operand:
    """`x` after `x[index] = value`, which is an operand, a number or a formula."""
    if isinstance(value, Operand):
        value = converted(builder, value, x.dtype)
    if len(index) == 1 and isinstance(index[0], Operand) and index[0].dtype == paddle.bool:
        (mask,) = index
        if not isinstance(value, Operand):
            value = Known(value, x.dtype)
        require(mask.rank <= x.rank and value.rank <= x.rank - mask.rank)
        new_axes = [None] * (x.rank - mask.rank)
        mask = read_index(builder, mask, [..., *new_axes])
        return select_where(builder, mask, value, x)
    entries = _for_every_axis(x, index)
    require(not any(isinstance(entry, Operand) for entry in entries))
    _check_bounds(builder, x, entries)
    return builder.apply(rules.write_slice, x, entries, value)


def _for_every_axis(x: Operand, index: Sequence[Any]) -> list[Any]:
    """The index without an ellipsis, and with numbers or formulas in place of known scalars."""
    named = sum(entry is not None and entry is not ... for entry in index)
    if named > x.rank:
        raise IndexError(f"Too many indices ({named}) for a tensor of {x.rank} axes.")
    if not any(entry is ... for entry in index):
        index = [*index, ...]
    entries = []
    for entry in index:
        if entry is ...:
            entries += [_WHOLE] * (x.rank - named)
        elif isinstance(entry, slice):
            entries.append(slice(*map(_number, (entry.start, entry.stop, entry.step))))
        elif isinstance(entry, Known) and not entry.rank:
            require(entry.dtype != paddle.bool)
            entries.append(_number(entry))
        else:
            require(not isinstance(entry, bool))
            entries.append(traced.for_one_sample(entry))
    return entries


def _number(entry: object) -> Any:
    if entry is None:
        return None
    (number,) = numbers_in(entry)
    return traced.for_one_sample(number)


def _check_bounds(builder: Builder, x: Operand, entries: Sequence[Any]) -> None:
    on_axes = [entry for entry in entries if entry is not None]
    for entry, length in zip(on_axes, x.shape):
        if isinstance(entry, int) and not builder.holds(np.greater, length, max(entry, -entry - 1)):
            raise OutOfBounds(f"Index {entry} is out of bounds.")


def _is_constant(entry: object) -> bool:
    if isinstance(entry, slice):
        return all(map(_is_constant, (entry.start, entry.stop, entry.step)))
    return entry is None or (isinstance(entry, int) and entry is not BATCH)


def _dummy(x: Operand) -> Array:
    return np.broadcast_to(0, constant_shape(x.shape))


def _index_shared(builder: Builder, x: Operand, index: tuple[Any, ...]) -> Operand:
    if isinstance(x, Known):
        return Known(x.numbers[index], x.dtype)
    shape = _dummy(x)[index].shape
    return builder.shared(lambda tensor: [tensor[index]], [x], [(shape, x.dtype)])[0]


def _sliced(builder: Builder, x: Operand, entries: Sequence[Any]) -> Operand:
    """A slice that runs backward is one that runs forward on the flipped axis."""
    forward = []
    axis = 0
    for entry in entries:
        if isinstance(entry, slice) and isinstance(entry.step, int) and entry.step < 0:
            x = builder.apply(rules.flip, x, [axis])
            entry = slice(_mirrored(entry.start), _mirrored(entry.stop), -entry.step)
        forward.append(entry)
        if entry is not None:
            axis += 1
    if all(entry == _WHOLE for entry in forward):
        return x
    return builder.apply(rules.read_slice, x, forward)


def _mirrored(position: int | Expr | None) -> int | Expr | None:
    return None if position is None else -1 - position


@reads("slice strided_slice")
def read_slice(builder: Builder, operation: PirOperation) -> Operand:
    is_strided = operation.name == "strided_slice"
    x = operation["x" if is_strided else "input"]
    axes = operation.axes("axes", x.rank)
    steps = operation.constants("strides") if is_strided else [1] * len(axes)
    require(all(step > 0 for step in steps))
    entries: list[Any] = [_WHOLE] * x.rank
    for axis, *span in zip(axes, operation.numbers("starts"), operation.numbers("ends"), steps):
        entries[axis] = slice(*span)
    x = _sliced(builder, x, entries)
    if is_strided or not operation["decrease_axis"]:
        return x
    return builder.apply(rules.squeeze, x, operation.axes("decrease_axis", x.rank))


@reads("gather index_select")
def select(builder: Builder, operation: PirOperation) -> Operand:
    x, index = operation["x"], operation["index"]
    if index.rank == 2:
        index = builder.apply(rules.reshape, index, index.shape[:1])
    return lookup(builder, x, [operation.axis("axis", x.rank)], [index])


@reads("gather_nd")
def select_by_coordinates(builder: Builder, operation: PirOperation) -> Operand:
    index = operation["index"]
    count = index.shape[-1]
    require(isinstance(count, int) and count > 0)
    columns = [read_index(builder, index, [..., axis]) for axis in range(count)]
    return lookup(builder, operation["x"], list(range(count)), columns)


@reads("take_along_axis")
def take_along_axis(builder: Builder, operation: PirOperation) -> Operand:
    x = operation["arr"]
    return builder.apply(rules.gather, x, operation.axis("axis", x.rank), operation["indices"])


@reads("index_sample")
def take_from_rows(builder: Builder, operation: PirOperation) -> Operand:
    return builder.apply(rules.gather, operation["x"], 1, operation["index"])


@reads("embedding")
def embedding(builder: Builder, operation: PirOperation) -> Operand:
    table = operation["weight"]
    options = {"padding_idx": operation["padding_idx"], "sparse": operation["sparse"]}
    if options["padding_idx"] == -1:
        options["padding_idx"] = None
    function = paddle.nn.functional.embedding
    return builder.apply(
        rules.embedding, operation["x"], table, function=function, dtype=table.dtype, **options
    )


@reads("one_hot")
def one_hot(builder: Builder, operation: PirOperation) -> Computed:
    classes = int(operation.constant("num_classes"))
    require(classes > 0)
    function = paddle.nn.functional.one_hot
    return builder.apply(rules.one_hot, operation["x"], classes, function=function, dtype=operation.dtype)
