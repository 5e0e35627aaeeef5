"""Convolutions. Zeros in the padding are the same zeros that the convolution would add to a sample alone.

For a window of 3 with one zero at each end, the last real output of the short sample reads the first padded element:

    alone       0 a b c 0            in the batch    0 a b c 0 0 0

Inputs are `[N, C, *spatial]` or `[C, *spatial]`. Weights may be shared, or each sample may have its own.
"""

from collections.abc import Iterable, Mapping, Sequence

from anybatch._exact._ir import (
    Dim,
    Expr,
    OpCall,
    Slot,
    Tape,
    Value,
    are_shared,
    lowering_rule,
    offset_for,
    padded_length,
    per_sample,
    product,
)

_NARROWEST_GROUP = 8
"""A group with fewer channels, as in a depthwise convolution, takes about as long as one with so many."""


@lowering_rule
def convolution(
    call: OpCall,
    x: Value,
    weight: Value,
    bias: Value | None,
    *,
    strides: Sequence[int],
    padding: str | Sequence[int],
    dilations: Sequence[int],
    groups: int,
) -> Value:
    """`weight` is `[outputs, inputs / groups, *window]`. `padding` is "same", or the zeros at each end."""
    tape = call.tape
    tape.require(not weight.ragged())
    first = x.rank - len(strides)
    x = tape.fixed(x, [first - 1])
    spatial = []
    # Where the convolution adds no zeros, no real output reads the padding.
    reads_padding = []
    for index, length in enumerate(x.shape[first:]):
        reach = dilations[index] * (weight.shape[2 + index] - 1)
        added = reach if isinstance(padding, str) else 2 * padding[index]
        spatial.append(window_count(tape, length, added - reach - 1, strides[index]))
        if added:
            reads_padding.append(first + index)
    options = {"stride": strides, "padding": padding, "dilation": dilations}
    slot, offset = _convolve(call, x, weight, bias, reads_padding, groups, options)
    shape = [*x.shape[: first - 1], weight.shape[0], *spatial]
    inputs = weight.shape[1]
    if groups != 1:
        inputs = max(tape.example(inputs), _NARROWEST_GROUP)
    tape.multiplies(*shape, inputs, *weight.shape[2:])
    # Along a sequence, a window of one is a linear layer. Packed pixels would have their channels turned around.
    is_linear = weight.shape[2:] == (1,) and groups == strides[0] == 1 and not reads_padding
    can_pack = is_linear and are_shared(weight, bias) and x.ragged() == (first,)
    if not can_pack:
        return tape.value(slot, shape, offset, refillable=True, bounded=True)
    packed = tape.emit("convolve_positions", tape.tensor(x, offset), weight.slot, tape.weight(bias))
    result = tape.value(tape.either(slot, packed=packed), shape, offset, refillable=True, bounded=True)
    return tape.by_position(result, x)


@lowering_rule
def transposed_convolution(
    call: OpCall,
    x: Value,
    weight: Value,
    bias: Value | None,
    *,
    strides: Sequence[int],
    padding: Sequence[int],
    output_padding: Sequence[Dim],
    dilations: Sequence[int],
    groups: int,
) -> Value:
    """`weight` is `[inputs, outputs / groups, *window]`. `output_padding` may differ between samples."""
    tape = call.tape
    tape.require(not weight.ragged())
    first = x.rank - len(strides)
    x = tape.fixed(x, [first - 1])
    spatial = []
    extras = []
    for index, extra in enumerate(output_padding):
        stride = strides[index]
        dilation = dilations[index]
        most = max(stride, dilation) - 1
        tape.require(tape.at_least(extra, 0) and tape.at_least(most, extra))
        reach = dilation * (weight.shape[2 + index] - 1)
        length = (x.shape[first + index] - 1) * stride - 2 * padding[index] + reach + extra + 1
        tape.require(tape.at_least(length, 1))
        spatial.append(length)
        # Where samples differ, the batch gets the most that any can have, and is cut afterwards.
        extras.append(most if isinstance(extra, Expr) else extra)
    options = {"stride": strides, "padding": padding, "output_padding": extras, "dilation": dilations}
    slot, offset = _convolve(call, x, weight, bias, range(first, x.rank), groups, options)
    if extras != list(output_padding):
        for axis, length in enumerate(spatial, start=first + offset):
            slot = tape.emit("fit", slot, axis, padded_length(length))
    shape = [*x.shape[: first - 1], weight.shape[1] * groups, *spatial]
    tape.multiplies(*x.shape, *weight.shape[1:])
    return tape.value(slot, shape, offset, refillable=True, bounded=True)


@lowering_rule
def image_patches(
    call: OpCall,
    x: Value,
    *,
    window: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
) -> Value:
    """The windows that a convolution would see: `[..., C, h, w]` gives `[..., C * window, windows]`."""
    tape = call.tape
    x = tape.fixed(x, [x.rank - 3])
    counts = []
    for index, length in enumerate(x.shape[-2:]):
        room = 2 * padding[index] - dilations[index] * (window[index] - 1) - 1
        counts.append(window_count(tape, length, room, strides[index]))
    offset = 1 if x.rank == 3 else offset_for(x)
    source = tape.filled(x, offset, 0, [x.rank - 2, x.rank - 1])
    slot = tape.emit("unfold_images", source, window, dilations, padding, strides)
    total = product(counts)
    if isinstance(counts[1], Expr):
        # The windows are flattened row by row, which leaves padding after each row.
        width = counts[1]
        slot = tape.emit(
            "close_rows",
            slot,
            per_sample(width),
            padded_length(width),
            padded_length(total),
            for_padding=True,
        )
    return tape.value(slot, [*x.shape[:-3], x.shape[-3] * product(window), total], offset)


def window_count(tape: Tape, length: Dim, room: Dim, stride: int) -> Dim:
    """How many windows fit along an axis, if the last may start at `length + room`. At least one must."""
    if isinstance(room, Expr) or room < -1 or length == 0:
        tape.require(length != 0 and tape.at_least(length + room, 0))
    return (length + room) // stride + 1


def _convolve(
    call: OpCall,
    x: Value,
    weight: Value,
    bias: Value | None,
    axes: Iterable[int],
    groups: int,
    options: Mapping[str, object],
) -> tuple[Slot, int]:
    """The result and its offset. `axes` are those whose padding the convolution reads."""
    tape = call.tape
    if are_shared(weight, bias):
        # Without a batch axis of its own, the samples' axis serves as one.
        offset = 1 if x.rank < weight.rank else offset_for(x)
        source = tape.filled(x, offset, 0, axes)
        return tape.emit("convolve", source, weight.slot, tape.weight(bias), groups, options), offset
    biases = None
    if bias is not None:
        biases = tape.tensor(tape.fixed(bias, [0]), 1)
    source = tape.filled(x, 1, 0, axes)
    return tape.emit("convolve_each", source, tape.tensor(weight, 1), biases, groups, options), 1
