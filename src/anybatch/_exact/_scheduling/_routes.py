"""The chooser: in which groups some samples run, and each group in which form. All routes give the same results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np

from anybatch._core import Array
from anybatch._exact._codegen import BatchForm
from anybatch._exact._scheduling._costs import Costs, LoopCost
from anybatch._exact._scheduling._groups import Candidates, candidate, tight_groups
from anybatch._exact._scheduling._sizes import SampleSizes

RouteName = Literal["fastest", "padded", "packed", "groups"]
ROUTES: tuple[RouteName, ...] = get_args(RouteName)

_WORTH_A_CHANGE = 0.97
"""The costs are rough, so the batch stays as it came unless another route promises to take less than this part."""


class RouteGroup(NamedTuple):
    places: Sequence[int]
    """Its samples, by their places among those that run."""
    form: BatchForm


class Route(NamedTuple):
    groups: list[RouteGroup]
    is_as_given: bool = False
    """Whether one group has all the samples, with the padding that they came with."""
    packs_everything: bool = False


@dataclass
class Estimate:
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


def choose_route(costs: Costs, sizes: SampleSizes, name: RouteName, estimate: Estimate) -> Route:
    count = len(sizes.rows)
    lengths, extents = costs.measure(sizes)
    totals = extents[:, :-1].sum(axis=1)
    loop = costs.looped(extents[:, :-1])
    estimate.add(loop, count)
    if name == "padded":
        return Route([RouteGroup(range(count), BatchForm.PADDED)], is_as_given=True)
    if name == "packed":
        return Route([RouteGroup(range(count), BatchForm.PACKED)], is_as_given=True, packs_everything=True)

    forms = [form for form in costs.forms if name == "fastest" or form is not BatchForm.PACKED]
    is_even = np.array([(lengths == lengths[:, -1:]).all()])
    as_given = Candidates(lengths[:, -1:], totals[:, None], np.array([count]), is_even)
    seconds, form = _best_form(costs, as_given, forms)
    unchanged = Route([RouteGroup(range(count), form)], is_as_given=True)
    is_near_the_limit = _WORTH_A_CHANGE * seconds <= loop.work + loop.fixed
    if name == "fastest" and (is_near_the_limit or costs.rates.keeps_shapes):
        return unchanged

    def price(groups: Candidates) -> tuple[Array, Array]:
        as_it_is, at_best = costs.seconds(groups, forms)
        return as_it_is.min(axis=0), at_best.min(axis=0)

    lengths, extents = lengths[:, :-1], extents[:, :-1]
    groups, total = [], 0.0
    for places in tight_groups(lengths, extents, price, must_split=name == "groups"):
        own, form = _best_form(costs, candidate(lengths[:, places], extents[:, places]), forms)
        groups.append(RouteGroup(places.tolist(), form))
        total += own
    return Route(groups) if name == "groups" or total < _WORTH_A_CHANGE * seconds else unchanged


def _best_form(costs: Costs, group: Candidates, forms: Sequence[BatchForm]) -> tuple[float, BatchForm]:
    if group.is_even[0]:
        forms = [BatchForm.UNPADDED]
    seconds = costs.seconds(group, forms)[0][:, 0]
    return float(seconds.min()), forms[int(seconds.argmin())]
