"""Exact batches in PyTorch: the reader and the array backend for `anybatch._exact`.

docs/exact-internals.md follows a call through these files.
"""

from anybatch.torch._exact._module import (
    Exact,
    estimate_of,
    exact,
    exact_with_known_axes,
    is_strict,
    lowerings_made,
    model_of,
    per_sample_with_axes,
)
from anybatch.torch._exact._nested import (
    IMMUTABLE_TYPES,
    close_objects,
    flatten,
    leaves_with_paths,
    map_nested,
    open_objects,
    tensors_in,
    with_leaves,
)
from anybatch.torch._exact._operations import register_rule
from anybatch.torch._exact._rates import rates_of

__all__ = [
    "IMMUTABLE_TYPES",
    "Exact",
    "close_objects",
    "estimate_of",
    "exact",
    "exact_with_known_axes",
    "flatten",
    "is_strict",
    "leaves_with_paths",
    "lowerings_made",
    "map_nested",
    "model_of",
    "open_objects",
    "per_sample_with_axes",
    "rates_of",
    "register_rule",
    "tensors_in",
    "with_leaves",
]
