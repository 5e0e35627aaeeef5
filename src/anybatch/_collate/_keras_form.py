"""Batches in the form that Keras reads by position: `x`, `(x, y)` or `(x, y, sample_weight)`.

No such batch can hide a row from Keras. Its `metrics=`, its `predict` and its batch normalisation take no
sample weight, and its mean loss counts the rows that weigh nothing. So the TensorFlow and JAX loaders add no
filler rows to this form, unless they are asked to.
"""

from collections.abc import Sequence

from anybatch._collate._column import Column
from anybatch._collate._containers import container_of
from anybatch._collate._walk import Branch, Walk
from anybatch._core import children, is_namedtuple

_MOST_ITEMS = 3


def has_keras_form(sample: object) -> bool:
    """Whether a sample is a short tuple, a list or one array. Keys and attribute names make it none of these."""
    if isinstance(sample, tuple) and not is_namedtuple(sample):
        return len(sample) <= _MOST_ITEMS
    return children(sample) is None and container_of(sample) is None


def has_room_for_flag(walk: Walk, columns: Sequence[Column]) -> bool:
    """Whether Keras could read a batch with one flag a row at its end, which it takes for the sample weight.

    A third item is that weight already. And a `[B]` weight does not broadcast over a loss for each element.
    """
    items = len(walk.root.children) if isinstance(walk.root, Branch) else 1
    if items != 2:
        return items != _MOST_ITEMS
    return not any(column.rank for column in columns if column.field.path[0] == 1)
