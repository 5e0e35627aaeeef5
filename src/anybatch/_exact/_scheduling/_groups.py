"""Splitting samples into groups of similar size, where that saves more than another call costs.

A group is sorted along each of its ragged axes in turn, and cut where the two sides together are cheapest. Then
each side is tried in the same way. So portraits and landscapes part first, and large samples end up alone.

Here a call costs as much as 50 positions, and a group pays for its longest sample once for each sample:

    >>> def price(groups):
    ...     seconds = 50 + groups.longest[0] * groups.counts
    ...     return seconds, seconds
    >>> lengths = np.array([[10, 200, 12, 9]])
    >>> [group.tolist() for group in tight_groups(lengths, lengths, price)]
    [[1], [0, 2, 3]]
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from anybatch._core import Array


class CandidateGroups(NamedTuple):
    """Groups to be priced. The last axis of each array counts through them."""

    longest: Array
    """For each symbol, its largest value in the group."""
    totals: Array
    """For each amount, its sum over the group."""
    counts: Array
    is_even: Array
    """Whether all its samples have the same sizes."""


Price = Callable[[CandidateGroups], tuple[Array, Array]]
"""Gives the seconds for each group as one batch, and the least that it could take if it were cut further."""

_PREFERENCE_FOR_EVEN_CUTS = 1e-4


def tight_groups(lengths: Array, amounts: Array, price: Price, *, must_split: bool = False) -> list[Array]:
    """The samples of each group, in rising order.

    `lengths` has a row for each symbol, and `amounts` one for each quantity that `price` needs the sum of. Both have
    a column for each sample. With `must_split`, the first cut is made whatever it costs.
    """
    waiting = [np.arange(lengths.shape[1])]
    groups = []
    while waiting:
        rows = waiting.pop()
        sides = []
        if len(rows) > 1:
            sides = _best_cut(lengths[:, rows], amounts[:, rows], price, must_split)
        must_split = False
        if sides:
            waiting += [rows[side] for side in sides]
        else:
            groups.append(np.sort(rows))
    return groups


def as_one_group(lengths: Array, amounts: Array) -> CandidateGroups:
    """These samples as one group."""
    longest = lengths.max(axis=1, keepdims=True)
    is_even = np.array([(lengths == longest).all()])
    return CandidateGroups(longest, amounts.sum(axis=1, keepdims=True), np.array([lengths.shape[1]]), is_even)


def _best_cut(lengths: Array, amounts: Array, price: Price, must_split: bool) -> list[Array]:
    """The smaller samples and the larger ones, or nothing if they are best left together."""
    count = lengths.shape[1]
    orders = _orders(lengths)
    both_ways = np.concatenate([orders, orders[:, ::-1]])
    # Every prefix of every order is a candidate. The two sides of a cut are prefixes of opposite orders.
    longest = np.maximum.accumulate(lengths[:, both_ways], axis=2)
    shortest = np.minimum.accumulate(lengths[:, both_ways], axis=2)
    candidates = CandidateGroups(
        longest.reshape(len(lengths), both_ways.size),
        amounts[:, both_ways].cumsum(axis=2).reshape(len(amounts), both_ways.size),
        np.tile(np.arange(1, count + 1), len(both_ways)),
        (longest == shortest).all(axis=0).ravel(),
    )
    uncut, at_best = price(candidates)
    fronts, backs = at_best.reshape(2, len(orders), count)
    # Of cuts that cost about the same, the most even needs the fewest further ones.
    unevenness = np.abs(np.arange(1, count) / count - 0.5)
    seconds = (fronts[:, :-1] + backs[:, -2::-1]) * (1 + _PREFERENCE_FOR_EVEN_CUTS * unevenness)
    order, last = np.unravel_index(seconds.argmin(), seconds.shape)
    if not (must_split or seconds[order, last] < uncut[count - 1]):
        return []
    return [orders[order, : last + 1], orders[order, last + 1 :]]


def _orders(lengths: Array) -> Array:
    """The samples by each length that differs, and by their product. Equal samples are always neighbours."""
    varying = lengths[lengths.min(axis=1) < lengths.max(axis=1)]
    if not len(varying):
        return np.arange(lengths.shape[1])[None]
    if len(varying) == 1:
        return np.argsort(varying, axis=1, kind="stable")
    keys = [*varying, varying.prod(axis=0, dtype=np.float64)]
    return np.array([np.lexsort([*varying, key]) for key in keys])
