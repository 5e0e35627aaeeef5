"""The kernels that Paddle adds to the shared ones, or does faster. Axes here are physical: axis 0 holds the samples."""

from anybatch.paddle._exact._kernels._layers import LayerKernels, convolved, pooled
from anybatch.paddle._exact._kernels._resampling import ASYMMETRIC, ResamplingKernels

__all__ = ["ASYMMETRIC", "PaddleKernels", "convolved", "pooled"]


class PaddleKernels(LayerKernels, ResamplingKernels):
    pass
