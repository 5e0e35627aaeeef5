"""Which samples an epoch holds, and in what random order."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from anybatch._core import Array, BatchError, first_few
from anybatch._plan._batches import ranges


def draw(samples: Array, count: int, weights: Array | None, rng: np.random.Generator) -> Array:
    """`count` of the samples, shuffled: each once, or as often as its weight says.

    Weighted draws are systematic: a sample due 2.4 times comes two or three times, never none or six.
    """
    samples = rng.permutation(samples)
    if weights is None:
        return samples
    due = weights[samples].cumsum()
    reached = np.minimum(due / due[-1] * count + rng.random(), count).astype(np.intp)
    copies = np.diff(reached, prepend=0)
    # Copies have equal sizes. Spread evenly, they fall in different pools and so in different batches.
    copy = ranges(np.zeros_like(copies), copies)
    place = (copy + np.repeat(rng.random(len(copies)), copies)) / np.repeat(copies, copies)
    return np.repeat(samples, copies)[np.argsort(place, kind="stable")]


def check_weights(weights: ArrayLike | None, count: int, *, shuffle: bool) -> Array | None:
    if weights is None:
        return None
    if not shuffle:
        raise ValueError("weights draw samples at random, so they need shuffle=True.")
    values = _one_each("weights", np.array(weights, dtype=np.float64), count)
    if (bad := np.flatnonzero(~np.isfinite(values) | (values < 0))).size:
        raise BatchError(
            f"weights are negative, NaN or infinite at dataset indices {first_few(bad.tolist())}."
        )
    if not values.any():
        raise BatchError("weights are all zero, so no sample can be drawn.")
    scaled: Array = values / values.max()
    return scaled


def check_groups(groups: ArrayLike | None, count: int) -> Array | None:
    """Labels of any kind as small integers."""
    if groups is None:
        return None
    return np.unique(_one_each("groups", np.asarray(groups), count), return_inverse=True)[1]


def _one_each(name: str, values: Array, count: int) -> Array:
    if values.shape != (count,):
        raise BatchError(
            f"{name} needs one value for each of {count:,} samples; it has shape {values.shape}."
        )
    return values
