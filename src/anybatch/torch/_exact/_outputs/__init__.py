"""From the stand-ins that the model returns or stores, to the real tensors that the user gets.

_returned   what the model returned for one group of samples becomes a `GroupOutput`
_retained   stand-ins that the model has stored become real tensors
_joining    the groups are joined into one output, or split into one for each sample
_loss       the samples' losses become one, where the user or a `Trainer` asks for that
"""

from anybatch.torch._exact._outputs._joining import (
    ASK_FOR_A_LIST,
    GroupOutput,
    join_outputs,
    plain_call_output,
    split_outputs,
)
from anybatch.torch._exact._outputs._loss import ItemCount, Reduction, with_one_loss
from anybatch.torch._exact._outputs._retained import RetainedStandIns
from anybatch.torch._exact._outputs._returned import (
    group_output_for,
    is_computed,
    opaque_type,
    resolve_tensors,
)

__all__ = [
    "ASK_FOR_A_LIST",
    "GroupOutput",
    "ItemCount",
    "Reduction",
    "RetainedStandIns",
    "group_output_for",
    "is_computed",
    "join_outputs",
    "opaque_type",
    "plain_call_output",
    "resolve_tensors",
    "split_outputs",
    "with_one_loss",
]
