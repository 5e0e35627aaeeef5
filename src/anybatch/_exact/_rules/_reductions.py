"""Reductions, softmax and other operations along axes. The padding is filled with what the reduction ignores.

    sum     [a b 0 0]           max, softmax    [a b -inf -inf]           mean    the sum, over the sample's own count

`axes` may count from the end, and None means all of them.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from anybatch._exact._ir import (
    UNIT,
    Dim,
    OpCall,
    PaddingContent,
    Slot,
    Tape,
    Value,
    lowering_rule,
    offset_for,
    padded_length,
    per_sample,
    product,
)


class Reduction:
    """What all reductions share: which axes go, their physical numbers, and the shape that is left."""

    def __init__(self, call: OpCall, x: Value, axes: Sequence[int] | None, keepdim: bool) -> None:
        self._call = call
        if x.rank == 0:
            # A scalar is reduced as a vector of one element.
            x = call.tape.view(x, call.tape.emit("unsqueeze", call.tape.tensor(x, 1), 1), [1], 1)
            keepdim = False
        self.x = x
        self.keepdim = keepdim
        if axes is None:
            axes = range(x.rank)
        self.axes = sorted(map(x.axis, axes))
        self.offset = offset_for(x, axes=self.axes)
        self.physical = [axis + self.offset for axis in self.axes]
        self.count = product(x.shape[axis] for axis in self.axes)
        self.shape: list[Dim] = []
        for axis, length in enumerate(x.shape):
            if axis not in self.axes or (keepdim and length == 1):
                self.shape.append(length)
            elif keepdim:
                self.shape.append(1 if axis else UNIT)

    def filled(self, fill: float | Slot) -> Slot:
        return self._call.tape.filled(self.x, self.offset, fill, self.axes)

    def result(self, slot: Slot, index: int = 0) -> Value:
        tape = self._call.tape
        elements = self._call.results[index].elements
        return tape.by_position(tape.value(slot, self.shape, self.offset, elements=elements), self.x)


def extreme(tape: Tape, x: Value, *, largest: bool) -> float | Slot:
    """The largest or the smallest value that an element of `x` can have, as an argument of a step."""
    if x.category == "bool":
        return largest
    if x.category == "int":
        return tape.emit("integer_limit", x.dtype, largest, reusable=True)
    return math.inf if largest else -math.inf


@lowering_rule
def reduce(call: OpCall, x: Value, axes: Sequence[int] | None, *, how: str, keepdim: bool) -> Value:
    """`how` is "sum", "nansum", "prod", "any", "all", "max", "min" or "count_nonzero"."""
    tape = call.tape
    reduction = Reduction(call, x, axes, keepdim)
    is_extreme = how in ("max", "min")
    if is_extreme:
        fill = extreme(tape, x, largest=how == "min")
    elif how in ("prod", "all"):
        fill = 1
    else:
        fill = 0
    options = reduction.physical, reduction.keepdim, call.result.elements.dtype
    slot = tape.emit("reduce_axes", reduction.filled(fill), how, *options)
    if is_extreme and x.category == "float" and reduction.x.ragged(reduction.axes):
        lengths = [padded_length(x.shape[axis]) for axis in reduction.axes]
        slot = tape.emit(
            "exclude_padding_from_ties", slot, fill, per_sample(reduction.count), lengths, for_padding=True
        )
    return reduction.result(slot)


@lowering_rule
def mean(call: OpCall, x: Value, axes: Sequence[int] | None, *, keepdim: bool) -> Value:
    reduction = Reduction(call, x, axes, keepdim)
    return reduction.result(averaged(call, reduction.x, reduction.offset, reduction.axes, reduction.keepdim))


def averaged(call: OpCall, x: Value, offset: int, axes: Sequence[int], keepdim: bool) -> Slot:
    """The physical mean of each sample's real elements along some axes."""
    tape = call.tape
    physical = [axis + offset for axis in axes]
    dtype = call.result.elements.dtype
    unpadded = tape.emit("reduce_axes", tape.tensor(x, offset), "mean", physical, keepdim, dtype)
    if not x.ragged(axes):
        return unpadded
    count = product(x.shape[axis] for axis in axes)
    ragged = tape.emit(
        "ragged_mean", tape.filled(x, offset, 0, axes), physical, keepdim, per_sample(count), dtype
    )
    return tape.either(ragged, unpadded=unpadded)


@lowering_rule
def extremum(call: OpCall, x: Value, axis: int, *, largest: bool, keepdim: bool) -> list[Value]:
    """The extreme values along one axis, and their indices. The first of equals wins, so never the padding."""
    tape = call.tape
    reduction = Reduction(call, x, [axis], keepdim)
    source = reduction.filled(extreme(tape, x, largest=not largest))
    slot = tape.emit("extremes", source, reduction.physical[0], largest, reduction.keepdim)
    values, indices = tape.unpack(slot, 2)
    return [reduction.result(values), reduction.result(indices, 1)]


@lowering_rule
def extremum_index(call: OpCall, x: Value, axis: int | None, *, largest: bool, keepdim: bool) -> Value:
    """Where the first extreme value is: along one axis, or in the flattened sample."""
    tape = call.tape
    reduction = Reduction(call, x, None if axis is None else [axis], keepdim)
    source = reduction.filled(extreme(tape, x, largest=not largest))
    slot = tape.emit("index_of_extreme", source, reduction.physical, largest, reduction.keepdim)
    if axis is None and x.ragged(range(1, x.rank)):
        slot = tape.emit("own_indices", slot, [*map(per_sample, x.shape)], [*map(padded_length, x.shape)])
    return reduction.result(slot)


@lowering_rule
def variance(
    call: OpCall, x: Value, axes: Sequence[int] | None, *, correction: float, keepdim: bool, root: bool
) -> list[Value]:
    """The variance, or with `root` the standard deviation; and the mean."""
    tape = call.tape
    tape.require(x.category == "float")
    reduction = Reduction(call, x, axes, keepdim)
    x = reduction.x
    offset = reduction.offset
    where = tape.region_if_ragged(x, offset, reduction.axes)
    options = (
        reduction.physical,
        per_sample(reduction.count),
        tape.weight(correction),
        reduction.keepdim,
        root,
    )
    both = tape.emit("spread_and_mean", tape.tensor(x, offset), where, *options)
    return [tape.zeroed(reduction.result(call.cast_to_result(slot))) for slot in tape.unpack(both, 2)]


@lowering_rule
def vector_norm(call: OpCall, x: Value, axes: Sequence[int] | None, *, order: float, keepdim: bool) -> Value:
    tape = call.tape
    # Zeros are not neutral for a negative order.
    tape.require(order >= 0)
    reduction = Reduction(call, x, axes, keepdim)
    options = order, reduction.physical, reduction.keepdim, call.result.elements.dtype
    return reduction.result(tape.emit("norm_of_axes", reduction.filled(0), *options))


def logits(tape: Tape, x: Value, offset: int, axes: Iterable[int]) -> Slot:
    """The physical tensor with -inf in the padding of some axes, and no line of padding that is all -inf."""
    along = x.ragged(axes)
    if not along:
        return tape.filled(x, offset, 0)
    if along == x.ragged():
        return tape.filled(x, offset, -math.inf)
    regions = tape.region(x, offset, x.ragged()), tape.region(x, offset, along)
    return tape.emit("fill_logits", tape.tensor(x, offset), *regions, for_padding=True)


@lowering_rule
def softmax(call: OpCall, x: Value, axis: int, *, log: bool) -> Value:
    tape = call.tape
    tape.require(x.category == "float")
    axis = x.axis(axis)
    offset = offset_for(x, axes=[axis])
    source = logits(tape, x, offset, [axis])
    slot = tape.emit("softmax_of_axis", source, axis + offset, log, call.result.elements.dtype)
    result = tape.value(slot, x.shape, offset, bounded=not log)
    if not x.ragged([axis]):
        return tape.by_position(result, x)
    if log:
        return tape.zeroed(result)
    if x.bounded:
        return result
    # A line that the model masks entirely is NaN, in the padding too, and the model repairs only the real part.
    return replace(result, padding=PaddingContent.ANYTHING)


@lowering_rule
def logsumexp(call: OpCall, x: Value, axes: Sequence[int] | None, *, keepdim: bool) -> Value:
    tape = call.tape
    tape.require(x.category == "float")
    reduction = Reduction(call, x, axes, keepdim)
    source = logits(tape, reduction.x, reduction.offset, reduction.axes)
    options = reduction.physical, reduction.keepdim, call.result.elements.dtype
    return reduction.result(tape.emit("reduce_axes", source, "logsumexp", *options))


@lowering_rule
def scan(call: OpCall, x: Value, axis: int, *, neutral: int, options: dict[str, Any]) -> Value | list[Value]:
    """A running total, `function(x, axis, **options)`. The padding comes last, so no real result reads it."""
    tape = call.tape
    axis = x.axis(axis)
    offset = offset_for(x, axes=[axis])
    slot = tape.emit(call.function, tape.filled(x, offset, neutral), axis + offset, **options)
    if len(call.results) == 1:
        return tape.value(slot, x.shape, offset)
    results = []
    for part, outcome in zip(tape.unpack(slot, len(call.results)), call.results):
        results.append(tape.value(part, x.shape, offset, elements=outcome.elements))
    return results


@lowering_rule
def fourier_transform(call: OpCall, x: Value, axis: int, *, options: dict[str, Any]) -> Value:
    """The model's function along one axis, which must not be ragged. It may change the length of that axis."""
    tape = call.tape
    axis = x.axis(axis)
    tape.require(not x.ragged([axis]))
    offset = offset_for(x, axes=[axis])
    options = {name: tape.weight(option) for name, option in options.items()}
    slot = tape.emit("call_along", call.function, tape.tensor(x, offset), axis + offset, options)
    shape = list(x.shape)
    if shape[axis] != call.result.shape[axis]:
        shape[axis] = call.result.shape[axis]
    return tape.value(slot, shape, offset)
