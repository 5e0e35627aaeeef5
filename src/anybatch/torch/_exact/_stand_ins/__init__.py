"""What the model holds in place of values that differ between samples.

_tensors   tensors without data, and which of them share memory
_sizes     ragged lengths, which pass for integers
_lists     lists with an entry for each sample, such as file names
_values    converts between a variable and each sample's real tensor
_carried   batches that an earlier call has left in the model
"""

from anybatch.torch._exact._stand_ins._carried import (
    CARRIED,
    RefuseCarriedBatches,
    carried_stand_in,
    is_carried,
    register_carried,
)
from anybatch.torch._exact._stand_ins._lists import SampleList
from anybatch.torch._exact._stand_ins._sizes import (
    NEEDS_NUMBER,
    FloatSize,
    IntSize,
    ResolvedSize,
    SizeStandIn,
    wrap_size,
)
from anybatch.torch._exact._stand_ins._tensors import (
    ALIAS,
    Alias,
    AliasSet,
    ViewStep,
    alias_of,
    alias_sets_of,
    make_stand_in,
    make_untracked_stand_in,
    may_overlap,
    may_share,
    own_attributes,
    read_variable,
    rebind,
    write_variable,
)
from anybatch.torch._exact._stand_ins._values import from_samples, samples_of, shape_for, stacked_tensor

__all__ = [
    "ALIAS",
    "CARRIED",
    "NEEDS_NUMBER",
    "Alias",
    "AliasSet",
    "FloatSize",
    "IntSize",
    "RefuseCarriedBatches",
    "ResolvedSize",
    "SampleList",
    "SizeStandIn",
    "ViewStep",
    "alias_of",
    "alias_sets_of",
    "carried_stand_in",
    "from_samples",
    "is_carried",
    "make_stand_in",
    "make_untracked_stand_in",
    "may_overlap",
    "may_share",
    "own_attributes",
    "read_variable",
    "rebind",
    "register_carried",
    "samples_of",
    "shape_for",
    "stacked_tensor",
    "wrap_size",
    "write_variable",
]
