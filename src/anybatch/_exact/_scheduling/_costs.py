"""How long a run of operations would take, for any group of samples and in each form.

Time is taken to be a sum of terms. One is fixed: preparing and starting the kernels, and reading the weights. Each
other is some seconds for each place of an *extent*, a product of ragged lengths such as `(h // 2, w // 2)` or `(t, t)`.
A padded operation pays for the largest extent of the group once for each sample, and a packed one for the real places.

Nothing is timed, so equal batches always take the same route, and get the same rounding and the same dropout.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from anybatch._core import Array
from anybatch._exact._codegen import BatchForm
from anybatch._exact._ir import (
    Dim,
    Expr,
    HostKey,
    Lowering,
    Memo,
    PaddedLength,
    PerSample,
    arguments_of,
    evaluate,
    symbols_in,
)
from anybatch._exact._scheduling._backend import ExactBackend, Rates
from anybatch._exact._scheduling._groups import Candidates
from anybatch._exact._scheduling._sizes import SampleSizes

Extent = tuple[Expr, ...]

_WITH_BACKWARD = 3
"""A backward pass costs about two forward passes."""
_GRADIENT_OF_A_WEIGHT = 4
"""Each group writes a gradient as large as the weight, and adds it to the others'."""
_TO_SET_UP_A_GROUP = 4e-4
"""Seconds of Python to find a group, work out its sizes and move its rows."""


class _Paid(IntEnum):
    """How often a group pays for an extent."""

    PADDED = 0
    REAL = 1
    ONCE = 2


class _Tally:
    """The terms of some operations."""

    def __init__(self) -> None:
        self.fixed = self.setup = 0.0
        self.seconds: dict[tuple[Extent, _Paid], float] = defaultdict(float)
        self.tensors: Counter[tuple[Extent, _Paid, int]] = Counter()
        """How many tensors are made, by their extent and their bytes for each place."""
        self.formulas: set[Expr] = set()

    def add(self, other: "_Tally", times: int) -> None:
        self.fixed += times * other.fixed
        # Equal operations share a kernel.
        self.setup += other.setup
        for term, seconds in other.seconds.items():
            self.seconds[term] += times * seconds
        for tensor, count in other.tensors.items():
            self.tensors[tensor] += times * count
        self.formulas |= other.formulas


class _Terms(NamedTuple):
    """A `_Tally` as arrays, whose places are rows of `Costs._places`."""

    fixed: float
    seconds: Array
    tensor_places: Array
    tensor_bytes: Array
    tensor_counts: Array


class LoopCost(NamedTuple):
    fixed: float
    """The seconds for each run, of one sample or of many."""
    work: float
    """The other seconds, for all the samples."""
    largest: float
    """The bytes of the largest tensor, for all the samples."""


class Costs:
    def __init__(
        self, forms: Mapping[BatchForm, Iterable[Lowering]], rates: Rates, backend: ExactBackend
    ) -> None:
        self.rates, self.forms = rates, list(forms)
        tallies = {form: _total(lowerings, rates, backend) for form, lowerings in forms.items()}
        self._extents = list(dict.fromkeys(term[0] for tally in tallies.values() for term in tally.seconds))
        self.symbols = symbols_in(formula for tally in tallies.values() for formula in tally.formulas)
        self._terms = {form: self._as_arrays(tally) for form, tally in tallies.items()}
        # Kernels are set up only for new shapes. That speaks against more groups, and is too unsure to decide a form.
        self._setup = tallies[BatchForm.PADDED].setup + _TO_SET_UP_A_GROUP

    def measure(self, sizes: SampleSizes) -> tuple[Array, Array]:
        """The symbols and the extents, with a column for each sample and a last one for the padded input."""
        count = len(sizes.rows) + 1
        lengths = np.array([sizes.values(symbol) for symbol in self.symbols]).reshape(-1, count)
        return lengths, self._evaluate(sizes.memo, count)

    def seconds(self, groups: Candidates, forms: Sequence[BatchForm]) -> tuple[Array, Array]:
        """A `Price` with a row for each form. A group that overflows the cache may do better in several runs."""
        places = self._places(groups)
        as_it_is, at_best = np.empty((2, len(forms), len(groups.counts)))
        for row, form in enumerate(forms):
            terms = self._terms[form]
            once = terms.fixed + self._setup
            seconds = once + terms.seconds @ places
            if form is BatchForm.UNPADDED:
                seconds[~groups.is_even] = math.inf
            as_it_is[row] = at_best[row] = seconds
            sizes = terms.tensor_bytes * places[terms.tensor_places]
            largest = sizes.max(axis=0, initial=0)
            if largest.max() > self.rates.cache:
                spilled = self.rates.spill * (terms.tensor_counts @ (sizes * (sizes > self.rates.cache)))
                runs = np.clip(np.ceil(largest / self.rates.cache), 1, groups.counts)
                as_it_is[row] += spilled
                at_best[row] += np.minimum(spilled, (runs - 1) * once)
        return as_it_is, at_best

    def looped(self, extents: Array) -> LoopCost:
        """For samples that run one at a time. `extents` has a column for each."""
        terms, totals = self._terms[BatchForm.UNPADDED], extents.sum(axis=1)
        padded, _, once = terms.seconds.reshape(len(_Paid), -1)
        largest = (terms.tensor_bytes[:, 0] * totals[terms.tensor_places]).max(initial=0)
        return LoopCost(
            terms.fixed + float(once @ totals) / extents.shape[1], float(padded @ totals), float(largest)
        )

    def _places(self, groups: Candidates) -> Array:
        """For each way of paying and each extent, how many places each group pays for."""
        memo = {}
        for symbol, values in zip(self.symbols, groups.longest):
            memo[symbol] = values if symbol.real else values.astype(np.int64)
        longest = self._evaluate(memo, len(groups.counts))
        return np.concatenate([longest * groups.counts, groups.totals, longest])

    def _evaluate(self, memo: Memo, count: int) -> Array:
        extents = np.ones((len(self._extents), count))
        # Guards keep a sample from a division by zero, but not the padded input.
        with np.errstate(all="ignore"):
            for row, extent in zip(extents, self._extents):
                for length in extent:
                    row *= evaluate(length, memo)
        return np.abs(extents)

    def _as_arrays(self, tally: _Tally) -> _Terms:
        count, rows = len(self._extents), {extent: row for row, extent in enumerate(self._extents)}
        seconds = np.zeros(len(_Paid) * count)
        for (extent, paid), amount in tally.seconds.items():
            seconds[paid * count + rows[extent]] = amount
        places = np.array([paid * count + rows[extent] for extent, paid, _ in tally.tensors], np.int64)
        sizes = np.array([size for *_, size in tally.tensors], np.float64).reshape(-1, 1)
        return _Terms(tally.fixed, seconds, places, sizes, np.array(list(tally.tensors.values())))


def _total(lowerings: Iterable[Lowering], rates: Rates, backend: ExactBackend) -> _Tally:
    total = _Tally()
    for lowering, times in Counter(lowerings).items():
        total.add(_tally(lowering, rates, backend), times)
    return total


def _tally(lowering: Lowering, rates: Rates, backend: ExactBackend) -> _Tally:
    tally, paid = _Tally(), _Paid.REAL if lowering.is_packed else _Paid.PADDED
    is_differentiated = any(step.differentiated for step in lowering.steps)
    times = _WITH_BACKWARD if is_differentiated else 1
    efforts = [backend.effort(step.function) for step in lowering.steps]
    tally.fixed = times * rates.call * sum(effort.calls for effort in efforts)
    tally.setup = times * sum(effort.setup for effort in efforts)
    passes = times * sum(effort.passes for effort in efforts)

    for place, spec in enumerate([*lowering.specs, *lowering.operand_specs]):
        extent, size = _apart(spec.shape)
        size *= backend.itemsize(spec.elements.dtype)
        tally.formulas.update(extent)
        if spec.shared:
            reads = times * bool(lowering.products) + _GRADIENT_OF_A_WEIGHT * is_differentiated
            tally.fixed += reads * size * rates.weight
            continue
        tally.seconds[extent, paid] += passes * size * rates.byte
        if passes and place < len(lowering.specs):
            tally.tensors[extent, paid, size] += times
    for factors in lowering.products:
        extent, count = _apart(factors)
        itemsize = backend.itemsize(lowering.specs[0].elements.dtype)
        tally.seconds[extent, paid] += times * count * rates.multiply[min(itemsize // 4, 2)]
        tally.formulas.update(extent)
    if lowering.turns != 0:
        extent, count = _apart([lowering.turns])
        tally.seconds[extent, _Paid.ONCE] += times * count * rates.call
    for step in lowering.steps:
        tally.formulas.update(
            item.size for item in arguments_of(step) if isinstance(item, (PerSample, PaddedLength, HostKey))
        )
    return tally


def _apart(factors: Iterable[Dim]) -> tuple[Extent, int]:
    """The ragged factors, and the product of the others."""
    ragged, constant = [], 1
    for factor in factors:
        if isinstance(factor, Expr):
            ragged.append(factor)
        else:
            constant *= factor
    return tuple(sorted(ragged, key=lambda factor: factor.serial)), constant
