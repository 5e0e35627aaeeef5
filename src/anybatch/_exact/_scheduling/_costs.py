"""The cost model: how long a run of operations would take, for any group of samples and in each form.

Time is taken to be a sum of terms. One is fixed: preparing and starting the kernels, and reading the weights. Each
other term is some seconds for each position of an *extent*, a product of ragged lengths such as `(h // 2, w // 2)`
or `(t, t)`. For a linear layer on samples of 3, 5 and 20 tokens, the extent is `(t,)`, and the group pays for

    3 * 20 positions if it is padded,     3 + 5 + 20 positions if it is packed.

The terms are added up once for a run of operations. Pricing a group is then one product of a vector and a matrix, so
the search can price hundreds at a time.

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
    PerSampleSize,
    evaluate,
    leaves_of,
    symbols_in,
)
from anybatch._exact._scheduling._backend import DeviceRates, ExactBackend
from anybatch._exact._scheduling._groups import CandidateGroups
from anybatch._exact._scheduling._sizes import SampleSizes

Extent = tuple[Expr, ...]

_WITH_BACKWARD = 3
"""A backward pass costs about two forward passes."""
_GRADIENT_OF_A_WEIGHT = 4
"""Each group writes a gradient as large as the weight, and adds it to the others'."""
_TO_SET_UP_A_GROUP = 4e-4
"""Seconds of Python to find a group, work out its sizes and move its rows."""


class _Charge(IntEnum):
    """For how many positions of an extent a group pays."""

    PADDED = 0
    """For those of its largest sample, once for each sample."""
    REAL = 1
    """For each sample's own."""
    ONCE = 2
    """For those of its largest sample, once: the steps of a recurrent layer serve all samples."""


class _CostTerms:
    """The terms of some operations."""

    def __init__(self) -> None:
        self.fixed = 0.0
        """The seconds that depend on no size."""
        self.setup = 0.0
        """The seconds to prepare kernels for a new shape."""
        self.seconds: dict[tuple[Extent, _Charge], float] = defaultdict(float)
        """The seconds for each position of an extent."""
        self.tensors: Counter[tuple[Extent, _Charge, int]] = Counter()
        """How many tensors are made, by their extent and their bytes for each position."""
        self.formulas: set[Expr] = set()

    def add(self, other: "_CostTerms", times: int) -> None:
        self.fixed += times * other.fixed
        # Equal operations share a kernel.
        self.setup += other.setup
        for term, seconds in other.seconds.items():
            self.seconds[term] += times * seconds
        for tensor, count in other.tensors.items():
            self.tensors[tensor] += times * count
        self.formulas |= other.formulas


class _TermArrays(NamedTuple):
    """`_CostTerms` as arrays. `seconds` and `tensor_rows` refer to the rows of `Costs._positions`."""

    fixed: float
    seconds: Array
    tensor_rows: Array
    tensor_bytes: Array
    tensor_counts: Array


class LoopCost(NamedTuple):
    """What it costs to run samples one at a time."""

    fixed: float
    """The seconds for each run, of one sample or of many."""
    work: float
    """The other seconds, for all the samples."""
    largest: float
    """The bytes of the largest tensor, for all the samples."""


class Costs:
    """The cost model of one run of operations, given their lowerings in each form."""

    def __init__(
        self, forms: Mapping[BatchForm, Iterable[Lowering]], rates: DeviceRates, backend: ExactBackend
    ) -> None:
        self.rates = rates
        self.forms = list(forms)
        by_form = {form: _summed_terms(lowerings, rates, backend) for form, lowerings in forms.items()}
        extents: list[Extent] = []
        formulas: set[Expr] = set()
        for terms in by_form.values():
            extents += [extent for extent, _ in terms.seconds]
            formulas |= terms.formulas
        self._extents = list(dict.fromkeys(extents))
        self.symbols = symbols_in(formulas)
        self._terms = {form: self._as_arrays(terms) for form, terms in by_form.items()}
        # Kernels are set up only for new shapes. That speaks against more groups, and is too unsure to decide a form.
        self._setup = by_form[BatchForm.PADDED].setup + _TO_SET_UP_A_GROUP

    def measure(self, sizes: SampleSizes) -> tuple[Array, Array]:
        """The symbols and the extents, with a column for each sample and a last one for the padded input."""
        count = len(sizes.rows) + 1
        lengths = np.array([sizes.values(symbol) for symbol in self.symbols]).reshape(-1, count)
        return lengths, self._evaluate(sizes.memo, count)

    def seconds(self, groups: CandidateGroups, forms: Sequence[BatchForm]) -> tuple[Array, Array]:
        """A `Price` with a row for each form. A group that overflows the cache may do better in several runs."""
        positions = self._positions(groups)
        uncut, at_best = np.empty((2, len(forms), len(groups.counts)))
        for row, form in enumerate(forms):
            terms = self._terms[form]
            once = terms.fixed + self._setup
            seconds = once + terms.seconds @ positions
            if form is BatchForm.UNPADDED:
                seconds[~groups.is_even] = math.inf
            uncut[row] = at_best[row] = seconds
            sizes = terms.tensor_bytes * positions[terms.tensor_rows]
            largest = sizes.max(axis=0, initial=0)
            if largest.max() > self.rates.cache:
                spilled = self.rates.spill * (terms.tensor_counts @ (sizes * (sizes > self.rates.cache)))
                runs = np.clip(np.ceil(largest / self.rates.cache), 1, groups.counts)
                uncut[row] += spilled
                at_best[row] += np.minimum(spilled, (runs - 1) * once)
        return uncut, at_best

    def loop_cost(self, extents: Array) -> LoopCost:
        """`extents` has a column for each sample."""
        terms = self._terms[BatchForm.UNPADDED]
        totals = extents.sum(axis=1)
        seconds = terms.seconds.reshape(len(_Charge), -1)
        fixed = terms.fixed + float(seconds[_Charge.ONCE] @ totals) / extents.shape[1]
        work = float(seconds[_Charge.PADDED] @ totals)
        largest = (terms.tensor_bytes[:, 0] * totals[terms.tensor_rows]).max(initial=0)
        return LoopCost(fixed, work, float(largest))

    def _positions(self, groups: CandidateGroups) -> Array:
        """How many positions each group pays for, with a row for each `_Charge` and each extent."""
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

    def _as_arrays(self, terms: _CostTerms) -> _TermArrays:
        def row_of(extent: Extent, charge: _Charge) -> int:
            return charge * len(self._extents) + self._extents.index(extent)

        seconds = np.zeros(len(_Charge) * len(self._extents))
        for (extent, charge), amount in terms.seconds.items():
            seconds[row_of(extent, charge)] = amount
        rows = np.array([row_of(extent, charge) for extent, charge, _ in terms.tensors], np.int64)
        sizes = np.array([size for _, _, size in terms.tensors], np.float64).reshape(-1, 1)
        counts = np.array(list(terms.tensors.values()))
        return _TermArrays(terms.fixed, seconds, rows, sizes, counts)


def _summed_terms(lowerings: Iterable[Lowering], rates: DeviceRates, backend: ExactBackend) -> _CostTerms:
    total = _CostTerms()
    for lowering, times in Counter(lowerings).items():
        total.add(_terms_of(lowering, rates, backend), times)
    return total


def _terms_of(lowering: Lowering, rates: DeviceRates, backend: ExactBackend) -> _CostTerms:
    terms = _CostTerms()
    charge = _Charge.REAL if lowering.is_packed else _Charge.PADDED
    is_differentiated = any(step.differentiated for step in lowering.steps)
    times = _WITH_BACKWARD if is_differentiated else 1
    kernel_costs = [backend.kernel_cost(step.function) for step in lowering.steps]
    terms.fixed = times * rates.call * sum(cost.calls for cost in kernel_costs)
    terms.setup = times * sum(cost.setup for cost in kernel_costs)

    # Memory traffic.
    passes = times * sum(cost.passes for cost in kernel_costs)
    weight_reads = 0
    if lowering.products:
        weight_reads += times
    if is_differentiated:
        weight_reads += _GRADIENT_OF_A_WEIGHT
    for index, spec in enumerate([*lowering.specs, *lowering.operand_specs]):
        extent, size = _split_constant(spec.shape)
        size *= backend.itemsize(spec.elements.dtype)
        terms.formulas.update(extent)
        if spec.shared:
            terms.fixed += weight_reads * size * rates.weight
            continue
        terms.seconds[extent, charge] += passes * size * rates.byte
        is_result = index < len(lowering.specs)
        if passes and is_result:
            terms.tensors[extent, charge, size] += times

    # Arithmetic.
    for factors in lowering.products:
        extent, count = _split_constant(factors)
        itemsize = backend.itemsize(lowering.specs[0].elements.dtype)
        precision = min(itemsize // 4, 2)  # Half, single or double.
        terms.seconds[extent, charge] += times * count * rates.multiply[precision]
        terms.formulas.update(extent)
    if lowering.sequential_calls != 0:
        extent, count = _split_constant([lowering.sequential_calls])
        terms.seconds[extent, _Charge.ONCE] += times * count * rates.call

    # Samples count as being of one size only if they also agree in every formula that a step reads.
    for step in lowering.steps:
        for argument in leaves_of((step.args, step.kwargs)):
            if isinstance(argument, (PerSampleSize, PaddedLength, HostKey)):
                terms.formulas.add(argument.size)
    return terms


def _split_constant(factors: Iterable[Dim]) -> tuple[Extent, int]:
    """The ragged factors, and the product of the others."""
    ragged = []
    constant = 1
    for factor in factors:
        if isinstance(factor, Expr):
            ragged.append(factor)
        else:
            constant *= factor
    return tuple(sorted(ragged, key=lambda factor: factor.serial)), constant
