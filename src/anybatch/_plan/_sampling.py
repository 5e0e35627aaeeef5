"""Which samples an epoch holds, and in what random order.

Weighted draws are systematic: a sample that is due 2.4 times comes two or three times, never none or six.

    >>> drawn = draw_samples(np.arange(3), 8, np.array([2.0, 1, 1]), np.random.default_rng(0))
    >>> np.bincount(drawn).tolist()
    [4, 2, 2]
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from anybatch._core import Array, BatchError, first_few
from anybatch._plan._batches import IndexBatches, positions_within_runs


class SampleGroup(NamedTuple):
    """Samples that may share a batch, and how many draws an epoch takes from them."""

    samples: Array
    draws: int


def split_into_groups(samples: Array, weights: Array | None, groups: Array | None) -> list[SampleGroup]:
    """One group for each label in `groups`. An epoch has about one draw for each of `samples`."""
    draws = len(samples)
    if weights is not None:
        samples = samples[weights[samples] > 0]
    if groups is None:
        return [SampleGroup(samples, draws)]
    members = list(IndexBatches.by_label(groups[samples]).index_into(samples))
    if weights is None:
        return [SampleGroup(group, len(group)) for group in members]
    group_weights = np.array([weights[group].sum() for group in members])
    shares = group_weights / group_weights.sum()
    return [SampleGroup(group, max(1, round(draws * share))) for group, share in zip(members, shares)]


def draw_samples(samples: Array, count: int, weights: Array | None, rng: np.random.Generator) -> Array:
    """`count` of the samples, shuffled: each once, or as often as its weight says."""
    samples = rng.permutation(samples)
    if weights is None:
        return samples
    cumulative = weights[samples].cumsum()
    drawn_so_far = np.minimum(cumulative / cumulative[-1] * count + rng.random(), count).astype(np.intp)
    copies = np.diff(drawn_so_far, prepend=0)

    # Copies have equal sizes. Spread evenly, they fall in different pools and so in different batches.
    offsets = np.repeat(rng.random(len(copies)), copies)
    place_in_epoch = (positions_within_runs(copies) + offsets) / np.repeat(copies, copies)
    return np.repeat(samples, copies)[np.argsort(place_in_epoch, kind="stable")]


def check_weights(weights: ArrayLike | None, count: int, *, shuffle: bool) -> Array | None:
    """The weights, scaled so that the largest is 1."""
    if weights is None:
        return None
    if not shuffle:
        raise ValueError("weights draw samples at random, so they need shuffle=True.")
    values = _check_one_per_sample("weights", np.array(weights, dtype=np.float64), count)
    invalid = np.flatnonzero(~np.isfinite(values) | (values < 0))
    if len(invalid):
        raise BatchError(
            f"weights are negative, NaN or infinite at dataset indices {first_few(invalid.tolist())}."
        )
    if not values.any():
        raise BatchError("weights are all zero, so no sample can be drawn.")
    scaled: Array = values / values.max()
    return scaled


def check_groups(groups: ArrayLike | None, count: int) -> Array | None:
    """Labels of any kind as small integers."""
    if groups is None:
        return None
    labels = _check_one_per_sample("groups", np.asarray(groups), count)
    _, numbered = np.unique(labels, return_inverse=True)
    return numbered


def _check_one_per_sample(name: str, values: Array, count: int) -> Array:
    if values.shape != (count,):
        raise BatchError(
            f"{name} needs one value for each of {count:,} samples; it has shape {values.shape}."
        )
    return values
