"""Convolutions. Zeros in the padding are the same zeros that the convolution would add to a sample alone."""

from typing import Any

import torch

from anybatch.torch._exact._padding import fit
from anybatch.torch._exact._rules import Call, constants, lengths, per_axis, rule
from anybatch.torch._exact._symbols import Expr
from anybatch.torch._exact._tape import Slot, Value, form, padded


def _convolve(call: Call, x: Value, weight: Value, axes: Any, *args: Any) -> tuple[Slot, int]:
    tape = call.tape
    if x.rank < weight.rank:
        # Without a batch axis of its own, the samples' axis serves as one.
        return call.on_batch(tape.filled(x, 1, 0, axes), 0, weight, *args), 1
    return call.on_batch(tape.filled(x, form(x), 0, axes), form(x), weight, *args), form(x)


@rule(torch.conv1d, torch.conv2d, torch.conv3d)
def convolution(
    call: Call,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    count = weight.rank - 2
    first = input.rank - count
    x = call.tape.fixed(input, [first - 1])
    reach = [d * (k - 1) for k, d in zip(constants(weight.shape[2:], count), constants(dilation, count))]
    if isinstance(padding, str):
        added = reach if padding == "same" else [0] * count
    else:
        added = [2 * amount for amount in constants(padding, count)]
    steps = constants(stride, count)
    spatial = [
        (n + extra - span - 1) // step + 1
        for n, extra, span, step in zip(x.shape[first:], added, reach, steps)
    ]
    # Where the convolution adds no zeros, no real output reads the padding.
    axes = [first + axis for axis in range(count) if added[axis]]
    slot, lead = _convolve(call, x, weight, axes, bias, stride, padding, dilation, groups)
    return call.tape.value(slot, [*x.shape[: first - 1], weight.shape[0], *spatial], lead, fresh=True)


@rule(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
def transposed_convolution(
    call: Call,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    tape, count = call.tape, weight.rank - 2
    first = input.rank - count
    x = tape.fixed(input, [first - 1])
    options = [constants(option, count) for option in (weight.shape[2:], stride, padding, dilation)]
    spatial, extras = [], []
    for n, extra, k, s, p, d in zip(x.shape[first:], lengths(per_axis(output_padding, count)), *options):
        tape.require(tape.at_least(extra, 0) and tape.at_least(max(s, d) - 1, extra))
        spatial.append((n - 1) * s - 2 * p + d * (k - 1) + extra + 1)
        extras.append(max(s, d) - 1 if isinstance(extra, Expr) else extra)
    slot, lead = _convolve(
        call, x, weight, range(first, x.rank), bias, stride, padding, extras, groups, dilation
    )
    if extras != per_axis(output_padding, count):
        for axis, length in enumerate(spatial, start=first + lead):
            slot = tape.emit(fit, slot, axis, padded(length))
    return tape.value(slot, [*x.shape[: first - 1], weight.shape[1] * groups, *spatial], lead, fresh=True)
