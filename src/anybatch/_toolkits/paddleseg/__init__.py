"""PaddleSeg under `anybatch run`: padded training batches, and evaluation above batch size 1."""

from anybatch._toolkits.paddleseg._install import install

__all__ = ["install"]
