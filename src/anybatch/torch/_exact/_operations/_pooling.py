"""PyTorch's pooling functions. Their names give the number of spatial axes."""

import torch
import torch.nn.functional as F

from anybatch._exact import Expr, OpCall, Value, rules
from anybatch.torch._exact._operations._arguments import Lengths, as_constants, as_lengths, per_axis
from anybatch.torch._exact._operations._table import functions_named, rule


def _spatial_rank(call: OpCall) -> int:
    """2 for `max_pool2d`."""
    _, _, suffix = call.name.partition("pool")
    return int(suffix[0])


def _is_global(call: OpCall, x: Value, kernel_size: Lengths, padding: Lengths) -> bool:
    """Whether the window is as large as the sample, by the model's own arithmetic."""
    tape = call.tape
    count = _spatial_rank(call)
    window = as_lengths(per_axis(kernel_size, count))
    if not any(isinstance(size, Expr) for size in window):
        return False
    tape.require(not any(as_constants(padding, count)))
    tape.require(all(map(tape.equal, window, x.shape[-count:])))
    return True


@rule(*functions_named("max_pool1d max_pool2d max_pool3d", F, torch))
@rule(*functions_named("max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices", F, torch))
def max_pool(
    call: OpCall,
    input: Value,
    kernel_size: Lengths,
    stride: Lengths | None = None,
    padding: Lengths = 0,
    dilation: Lengths = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value | list[Value]:
    count = _spatial_rank(call)
    with_indices = len(call.results) == 2
    dilations = as_constants(dilation, count)
    if _is_global(call, input, kernel_size, padding):
        call.tape.require(not with_indices and set(dilations) == {1})
        return rules.adaptive_pool(call, input, [1] * count, average=False)
    return rules.max_pool(
        call,
        input,
        window=as_constants(kernel_size, count),
        strides=as_constants(stride or kernel_size, count),
        padding=as_constants(padding, count),
        dilations=dilations,
        ceil_mode=ceil_mode,
        with_indices=with_indices,
    )


@rule(F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)
def avg_pool(
    call: OpCall,
    input: Value,
    kernel_size: Lengths,
    stride: Lengths | None = None,
    padding: Lengths = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    tape = call.tape
    count = _spatial_rank(call)
    if divisor_override is None and _is_global(call, input, kernel_size, padding):
        return rules.adaptive_pool(call, input, [1] * count, average=True)
    window = as_constants(kernel_size, count)
    if count == 3:
        # In three dimensions PyTorch wants the window to fit without the padding.
        tape.require(all(map(tape.at_least, input.shape[-3:], window)))
    return rules.average_pool(
        call,
        input,
        window=window,
        strides=as_constants(stride or kernel_size, count),
        padding=as_constants(padding, count),
        ceil_mode=ceil_mode,
        count_padding=count_include_pad,
        divisor=tape.weight(divisor_override),
    )


@rule(*functions_named("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", F))
@rule(*functions_named("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d", F))
def adaptive_pool(call: OpCall, input: Value, output_size: Lengths, return_indices: bool = False) -> Value:
    count = _spatial_rank(call)
    call.tape.require(not return_indices)
    wanted = []
    for old, new in zip(input.shape[-count:], per_axis(output_size, count)):
        wanted.append(old if new is None else new)
    return rules.adaptive_pool(call, input, as_lengths(wanted), average="avg" in call.name)
