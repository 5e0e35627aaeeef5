"""For `_training`, until it imports from `anybatch.torch._loader`."""

from anybatch.torch._loader import TorchGenerator

__all__ = ["TorchGenerator"]
