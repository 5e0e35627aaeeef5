"""Exact batches in PyTorch: the reader and the array backend for `anybatch._exact`.

docs/exact-internals.md follows a call through these files.
"""

from anybatch.torch._exact._module import Exact, exact, lowerings_made, model_of, per_sample_with_axes
from anybatch.torch._exact._nested import (
    PLAIN,
    close_objects,
    flatten,
    map_nested,
    open_objects,
    refill,
    tensors_in,
    walk,
)
from anybatch.torch._exact._operations import register_rule

__all__ = [
    "PLAIN",
    "Exact",
    "close_objects",
    "exact",
    "flatten",
    "lowerings_made",
    "map_nested",
    "model_of",
    "open_objects",
    "per_sample_with_axes",
    "refill",
    "register_rule",
    "tensors_in",
    "walk",
]
