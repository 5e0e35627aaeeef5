"""The kernels that Paddle adds to the shared ones, or does faster. Axes here are physical: axis 0 holds the samples."""

from anybatch.paddle._exact._kernels._layers import PaddleLayerKernels, convolved, pooled
from anybatch.paddle._exact._kernels._resampling import ASYMMETRIC, PaddleResamplingKernels

__all__ = ["ASYMMETRIC", "PaddleKernels", "convolved", "pooled"]


class PaddleKernels(PaddleLayerKernels, PaddleResamplingKernels):
    """All the kernels: `_padding` fills, `_copying` moves blocks, and `_layers` and `_resampling` build on those."""
