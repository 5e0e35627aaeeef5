"""The kernels that the rules name, written once on `Arrays`. Axes here are physical: axis 0 holds the samples."""

from anybatch._exact._traced._kernels._padding import Region
from anybatch._exact._traced._kernels._reducing import ReducingKernels
from anybatch._exact._traced._kernels._resampling import InterpolationKernels

__all__ = ["Kernels", "Region"]


class Kernels(ReducingKernels, InterpolationKernels):
    """Each method is the kernel of its name. A framework adds those that its own functions do, such as `convolve`."""
