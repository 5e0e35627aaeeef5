"""PyTorch's convolutions, and `F.unfold`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch._core import Tree
from anybatch._exact import OpCall, Value, rules
from anybatch.torch._exact._operations._arguments import Lengths, as_constants, as_lengths, per_axis
from anybatch.torch._exact._operations._table import rule

_MIN_ELEMENTS_TO_SKIP = 100_000
"""For an input with fewer elements, a real dry run is cheap enough."""


def _on_no_samples(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A dry run that checks the arguments and finds the result's shape and type, but multiplies nothing."""

    def dry_run(input: Tensor, weight: Tensor, *args: Tree, **kwargs: Tree) -> Tensor:
        if input.numel() < _MIN_ELEMENTS_TO_SKIP or (input.ndim, input.dtype) != (weight.ndim, weight.dtype):
            return function(input, weight, *args, **kwargs)
        empty = function(input[:0], weight, *args, **kwargs)
        return empty.new_empty((len(input), *empty.shape[1:]), requires_grad=empty.requires_grad)

    return dry_run


def convolution(
    call: OpCall,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Lengths = 1,
    padding: Lengths | str = 0,
    dilation: Lengths = 1,
    groups: int = 1,
) -> Value:
    count = weight.rank - 2
    call.tape.require(isinstance(groups, int))
    if padding == "valid":
        padding = 0
    return rules.convolution(
        call,
        input,
        weight,
        bias,
        strides=as_constants(stride, count),
        padding="same" if padding == "same" else as_constants(padding, count),
        dilations=as_constants(dilation, count),
        groups=groups,
    )


for _function in (torch.conv1d, torch.conv2d, torch.conv3d):
    rule(_function, dry_run=_on_no_samples(_function))(convolution)


@rule(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
def transposed_convolution(
    call: OpCall,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Lengths = 1,
    padding: Lengths = 0,
    output_padding: Lengths = 0,
    groups: int = 1,
    dilation: Lengths = 1,
) -> Value:
    count = weight.rank - 2
    call.tape.require(isinstance(groups, int))
    return rules.transposed_convolution(
        call,
        input,
        weight,
        bias,
        strides=as_constants(stride, count),
        padding=as_constants(padding, count),
        output_padding=as_lengths(per_axis(output_padding, count)),
        dilations=as_constants(dilation, count),
        groups=groups,
    )


@rule(F.unfold)
def unfold(
    call: OpCall,
    input: Value,
    kernel_size: Lengths,
    dilation: Lengths = 1,
    padding: Lengths = 0,
    stride: Lengths = 1,
) -> Value:
    return rules.image_patches(
        call,
        input,
        window=as_constants(kernel_size, 2),
        strides=as_constants(stride, 2),
        padding=as_constants(padding, 2),
        dilations=as_constants(dilation, 2),
    )
