"""The arguments of a call of `exact`, and what its `sizes` says about them.

_conventions  what a framework is asked        _given_sizes  which entry of sizes belongs to which argument
_tables       checks of an entry               _misreading   left padding and masks that sizes do not mention
_containers   the conventions for `Arrays`     _call         all of it, for a framework that traces its models
_left_padding moving samples to the start
"""

from anybatch._exact._arguments._call import Arguments
from anybatch._exact._arguments._containers import with_items
from anybatch._exact._arguments._conventions import Conventions, is_due
from anybatch._exact._arguments._given_sizes import EACH, PAD_FIX, SHARED, GivenSizes, no_tensor, take_sizes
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
    "no_tensor",
    "refuse_misread",
    "take_sizes",
    "with_items",
]
