"""Choosing a route: the groups in which some samples run, and the form of each group.

    "padded"    one padded batch, as it came
    "packed"    one batch, with every operation packed that can be
    "groups"    at least two groups of similar size
    "fastest"   whatever the cost model expects to take the least time

All routes give the same results. With "fastest", the search for groups is skipped if the batch as it came is already
about as cheap as its samples' own work.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np

from anybatch._core import Array
from anybatch._exact._codegen import BatchForm
from anybatch._exact._scheduling._costs import Costs, LoopCost
from anybatch._exact._scheduling._groups import CandidateGroups, as_one_group, tight_groups
from anybatch._exact._scheduling._sizes import SampleSizes

RouteName = Literal["fastest", "padded", "packed", "groups"]
ROUTES: tuple[RouteName, ...] = get_args(RouteName)

_WORTH_A_CHANGE = 0.97
"""The costs are rough, so the batch stays as it came unless another route promises to take less than this part."""


class RouteGroup(NamedTuple):
    positions: Sequence[int]
    """Its samples, by their positions among those that run."""
    form: BatchForm


class Route(NamedTuple):
    groups: list[RouteGroup]
    is_as_given: bool = False
    """Whether one group has all the samples, with the padding that they came with."""
    packs_everything: bool = False


@dataclass
class CostEstimate:
    """What the cost model makes of one call, summed over its samples."""

    operations: int = 0
    """How many the model issued."""
    own_calls: int = 0
    """How often a function or a submodule was called for one sample."""
    fixed: float = 0
    """The seconds that a loop would spend on starting kernels and reading weights."""
    shared: float = 0
    """Those of them that samples which run together could save."""
    work: float = 0
    """The other seconds of a loop."""
    largest: float = 0
    """The bytes of the largest tensor, without padding."""

    def add(self, loop: LoopCost, samples: int) -> None:
        self.fixed += samples * loop.fixed
        self.shared += (samples - 1) * loop.fixed
        self.work += loop.work
        self.largest = max(self.largest, loop.largest)


def choose_route(costs: Costs, sizes: SampleSizes, name: RouteName, estimate: CostEstimate) -> Route:
    """The route for these samples. What a loop over them would cost is added to `estimate`."""
    count = len(sizes.rows)
    everyone = range(count)
    lengths, extents = costs.measure(sizes)
    # The last column is that of the padded input.
    padded_lengths = lengths[:, -1:]
    lengths = lengths[:, :-1]
    extents = extents[:, :-1]
    loop = costs.loop_cost(extents)
    estimate.add(loop, count)
    if name == "padded":
        return Route([RouteGroup(everyone, BatchForm.PADDED)], is_as_given=True)
    if name == "packed":
        return Route([RouteGroup(everyone, BatchForm.PACKED)], is_as_given=True, packs_everything=True)

    forms = costs.forms
    if name == "groups":
        forms = [form for form in forms if form is not BatchForm.PACKED]
    is_even = np.array([(lengths == padded_lengths).all()])
    as_given = CandidateGroups(padded_lengths, extents.sum(axis=1)[:, None], np.array([count]), is_even)
    seconds, form = _best_form(costs, as_given, forms)
    unchanged = Route([RouteGroup(everyone, form)], is_as_given=True)
    is_near_the_limit = _WORTH_A_CHANGE * seconds <= loop.work + loop.fixed
    if name == "fastest" and (is_near_the_limit or costs.rates.keeps_shapes):
        return unchanged

    groups, group_seconds = _split(costs, lengths, extents, forms, must_split=name == "groups")
    if name == "groups" or group_seconds < _WORTH_A_CHANGE * seconds:
        return Route(groups)
    return unchanged


def _split(
    costs: Costs, lengths: Array, extents: Array, forms: Sequence[BatchForm], *, must_split: bool
) -> tuple[list[RouteGroup], float]:
    """The best groups that the search finds, and the seconds that they take together."""

    def price(groups: CandidateGroups) -> tuple[Array, Array]:
        uncut, at_best = costs.seconds(groups, forms)
        return uncut.min(axis=0), at_best.min(axis=0)

    groups = []
    total = 0.0
    for positions in tight_groups(lengths, extents, price, must_split=must_split):
        seconds, form = _best_form(costs, as_one_group(lengths[:, positions], extents[:, positions]), forms)
        groups.append(RouteGroup(positions.tolist(), form))
        total += seconds
    return groups, total


def _best_form(costs: Costs, group: CandidateGroups, forms: Sequence[BatchForm]) -> tuple[float, BatchForm]:
    if group.is_even[0]:
        forms = [BatchForm.UNPADDED]
    uncut, _ = costs.seconds(group, forms)
    seconds = uncut[:, 0]
    return float(seconds.min()), forms[int(seconds.argmin())]
