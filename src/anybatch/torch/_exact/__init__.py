"""Exact batches in PyTorch: the reader and the array backend for `anybatch._exact`.

docs/exact-internals.md follows a call through these files.
"""

from anybatch.torch._exact._module import (
    Exact,
    estimate_of,
    exact,
    exact_as_before,
    is_strict,
    lowerings_made,
    model_of,
    per_sample_with_axes,
)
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
from anybatch.torch._exact._rates import rates_of

__all__ = [
    "PLAIN",
    "Exact",
    "close_objects",
    "estimate_of",
    "exact",
    "exact_as_before",
    "flatten",
    "is_strict",
    "lowerings_made",
    "map_nested",
    "model_of",
    "open_objects",
    "per_sample_with_axes",
    "rates_of",
    "refill",
    "register_rule",
    "tensors_in",
    "walk",
]
