"""PyTorch's array backend: the kernels that steps name, one file for each family. Axis 0 holds the samples."""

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
