"""The kernels: the PyTorch code that the steps of the shared rules name. There is one module for each family of rules.

A rule emits `tape.emit("largest", x, axis)`, and the function of that name with `@kernel` is called on real
tensors. Axis 0 of each holds the samples, and the other axes are padded at their ends. Where a rule passes a length
as `each(n)`, the kernel gets a `SampleSize`: a tensor with one number for each sample, or an int if all agree.

    _registry         `KERNELS`, and the decorator that fills it
    _padding          what most kernels need: masks of the real elements, filling, cropping and padding
    _bit_masks        a fast way to fill the padding on a CPU
    _gathering        a `gather` that does not save its source
    _moving           moving rows between the padded batch, its groups and packed positions
    _batch_statistics, _packed_attention     the two kernels that see several groups at once

When you write one:

- Do not write to an operand, unless the rule has marked it as spare or writable.
- Save no operand for the backward pass that PyTorch's own function does not save, since the model may overwrite it.
  To gather, use `take` from `_padding` or `gather` from `_gathering`.
- Do not read a tensor's values in Python, which would wait for the device. A `HostFrame` has the lengths on the host.
- It may run under `torch.compile`. `is_traced()` says when work on the host would not be followed.
- If it is much slower than a pointwise function, list it in `../_rates.py`.
"""

from anybatch.torch._exact._kernels import (  # noqa: F401
    _attention,
    _axes,
    _batch_statistics,
    _convolution,
    _creation,
    _experts,
    _grid_sampling,
    _indexing,
    _joining,
    _losses,
    _moving,
    _normalisation,
    _packed_attention,
    _pointwise,
    _pooling,
    _products,
    _recurrent,
    _reductions,
    _resampling,
    _reshaping,
    _scattering,
    _selection,
    _sorting,
)
from anybatch.torch._exact._kernels._bit_masks import is_traced
from anybatch.torch._exact._kernels._moving import put, split
from anybatch.torch._exact._kernels._padding import crop, fit, on_device, pad_to, stack_padded
from anybatch.torch._exact._kernels._pointwise import fill_each, masked_fill_each
from anybatch.torch._exact._kernels._registry import KERNELS

__all__ = [
    "KERNELS",
    "crop",
    "fill_each",
    "fit",
    "is_traced",
    "masked_fill_each",
    "on_device",
    "pad_to",
    "put",
    "split",
    "stack_padded",
]
