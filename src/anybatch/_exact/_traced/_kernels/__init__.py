"""The kernels that the rules name, written once on `Arrays` for JAX, TensorFlow and Paddle.

`tape.emit("fill", ...)` in a rule calls `Kernels.fill`. Tensors and axes here are physical: axis 0 holds the samples.
A size is a `[B]` tensor with each sample's length, or an int if they share it.

    _padding      masks, fills, views and new tensors
    _moving       moving elements to places that differ between samples
    _reducing     reductions, normalisations and products
    _resampling   interpolation and pooling
"""

from anybatch._exact._traced._kernels._padding import RegionMask
from anybatch._exact._traced._kernels._reducing import ReducingKernels
from anybatch._exact._traced._kernels._resampling import InterpolationKernels

__all__ = ["Kernels", "RegionMask"]


class Kernels(ReducingKernels, InterpolationKernels):
    """Each method is the kernel of its name. A framework adds those that its own functions do, such as `convolve`."""
