"""The arguments of a call of `exact`, and what its `sizes` says about them.

All four frameworks use these, in this order:

    _conventions    how a framework's tensors and containers are recognised and read
    _given_sizes    which entry of `sizes` belongs to which argument
    _tables         checking each entry against the shape of its tensor
    _misreading     refusing left padding, and masks, that the sizes do not mention

The rest is for JAX, TensorFlow and Paddle. PyTorch has its own in `anybatch.torch._exact`.

    _containers     their `Conventions`
    _left_padding   moving left padding to the end
    _real_rows      the flags that tell filler rows from empty samples
    _call           all of the above for one call, which gives batches, shared arrays and a template of the rest
"""

from anybatch._exact._arguments._call import Arguments
from anybatch._exact._arguments._containers import with_items
from anybatch._exact._arguments._conventions import Conventions, is_due
from anybatch._exact._arguments._given_sizes import (
    EACH,
    PAD_FIX,
    SHARED,
    GivenSizes,
    no_batch_error,
    take_sizes,
)
from anybatch._exact._arguments._misreading import refuse_misread
from anybatch._exact._arguments._tables import checked_shapes, checked_starts, left_padding_without_sizes

__all__ = [
    "EACH",
    "PAD_FIX",
    "SHARED",
    "Arguments",
    "Conventions",
    "GivenSizes",
    "checked_shapes",
    "checked_starts",
    "is_due",
    "left_padding_without_sizes",
    "no_batch_error",
    "refuse_misread",
    "take_sizes",
    "with_items",
]
