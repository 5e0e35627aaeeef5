"""The rule of every kind of operation, one file for each family. No rule imports a framework."""

from anybatch._exact._rules._attention import attention
from anybatch._exact._rules._axes import (
    alias,
    as_complex,
    diagonal,
    expand,
    permute,
    squeeze,
    unfold,
    unsqueeze,
)
from anybatch._exact._rules._convolution import convolution, image_patches, transposed_convolution
from anybatch._exact._rules._creation import (
    arange,
    draw,
    from_numbers,
    full,
    identity_matrix,
    line,
    normal,
    random_integers,
    uniform,
)
from anybatch._exact._rules._declared import declared
from anybatch._exact._rules._experts import grouped_product
from anybatch._exact._rules._grid_sampling import grid_sample
from anybatch._exact._rules._indexing import embedding, gather, lookup, one_hot
from anybatch._exact._rules._joining import concatenate, pad, split, unbind
from anybatch._exact._rules._losses import alignment_loss, class_loss, pointwise_loss
from anybatch._exact._rules._normalisation import batch_norm, group_norm, layer_norm
from anybatch._exact._rules._pointwise import (
    DIVISIONS,
    SAFE_AT,
    Elementwise,
    classify,
    convert,
    drop_channels,
    pointwise,
    prelu,
    triangle,
)
from anybatch._exact._rules._pooling import adaptive_pool, average_pool, max_pool
from anybatch._exact._rules._positions import each_position, with_first_repeated
from anybatch._exact._rules._products import distances, einsum, linear, matmul
from anybatch._exact._rules._recurrent import recurrent
from anybatch._exact._rules._reductions import (
    extremum,
    extremum_index,
    fourier_transform,
    logsumexp,
    mean,
    reduce,
    scan,
    softmax,
    variance,
    vector_norm,
)
from anybatch._exact._rules._resampling import resample, scaled_length
from anybatch._exact._rules._reshaping import reshape, tile
from anybatch._exact._rules._scattering import masked_scatter, put, scatter
from anybatch._exact._rules._selection import histogram, nonzero
from anybatch._exact._rules._slicing import flip, narrow, read_slice, roll, write_slice
from anybatch._exact._rules._sorting import sort, top
from anybatch._exact._rules._windows import Window, windows

__all__ = [
    "DIVISIONS",
    "SAFE_AT",
    "Elementwise",
    "Window",
    "adaptive_pool",
    "alias",
    "alignment_loss",
    "arange",
    "as_complex",
    "attention",
    "average_pool",
    "batch_norm",
    "class_loss",
    "classify",
    "concatenate",
    "convert",
    "convolution",
    "declared",
    "diagonal",
    "distances",
    "draw",
    "drop_channels",
    "each_position",
    "einsum",
    "embedding",
    "expand",
    "extremum",
    "extremum_index",
    "flip",
    "fourier_transform",
    "from_numbers",
    "full",
    "gather",
    "grid_sample",
    "group_norm",
    "grouped_product",
    "histogram",
    "identity_matrix",
    "image_patches",
    "layer_norm",
    "line",
    "linear",
    "logsumexp",
    "lookup",
    "masked_scatter",
    "matmul",
    "max_pool",
    "mean",
    "narrow",
    "nonzero",
    "normal",
    "one_hot",
    "pad",
    "permute",
    "pointwise",
    "pointwise_loss",
    "prelu",
    "put",
    "random_integers",
    "read_slice",
    "recurrent",
    "reduce",
    "resample",
    "reshape",
    "roll",
    "scaled_length",
    "scan",
    "scatter",
    "softmax",
    "sort",
    "split",
    "squeeze",
    "tile",
    "top",
    "transposed_convolution",
    "triangle",
    "unbind",
    "unfold",
    "uniform",
    "unsqueeze",
    "variance",
    "vector_norm",
    "windows",
    "with_first_repeated",
    "write_slice",
]
