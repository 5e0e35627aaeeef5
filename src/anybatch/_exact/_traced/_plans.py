"""Finding a trace that can be lowered.

A table of sizes does not say which axes the model needs to be constant, nor which lengths it needs to agree. Attempts
find that out. For a U-Net on `[b, h, w, c]`:

    attempt 1    fails where c meets the weights                 so c is 3 from now on
    attempt 2    fails where h // 2 * 2 meets h                  so these are assumed to be equal
    attempt 3    ...

Whatever is assumed is a guard of the result. So a wrong assumption refuses a sample, and never changes its result.
"""

import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from anybatch._core import BatchError
from anybatch._exact._arguments import Arguments
from anybatch._exact._ir import (
    BATCH,
    Dim,
    Expr,
    PaddingContent,
    Tensor,
    Unsupported,
    lower_input,
    lower_output,
    seems_to_rise,
    spec_of,
    substitute,
    surely_nonnegative,
    surely_rises,
    symbolic,
    symbols_in,
)
from anybatch._exact._traced._attempts import Attempt, with_an_equality_assumed, with_last_guard_true
from anybatch._exact._traced._batch_sizes import BatchSizes, limit_of
from anybatch._exact._traced._builder import Builder
from anybatch._exact._traced._guards import Guard, Guards, NeedsConstants
from anybatch._exact._traced._operands import Computed, Operand
from anybatch._exact._traced._reader import BatchFunction, LoweredTrace, NoRule, TraceReader
from anybatch._exact._traced._routine import Routine

_ATTEMPTS = 64
_REVISIONS = 4
"""How many assumptions are tried for one error."""
_ROUND_LENGTHS = (256, 32, 8)
"""The example's length for an axis whose padded length a graph does not know."""


@dataclass(eq=False)
class TracePlan:
    """A lowered trace. The routine takes the batches and the shared arguments, and gives the outputs and the state."""

    conditions: dict[Expr, Guard]
    routine: Routine
    reading: LoweredTrace
    each: list[Expr]
    padded: list[Expr]
    """The formulas whose values a run needs."""
    pooled_place: object
    """Where statistics span the batch. None if they do nowhere."""
    compiled: BatchFunction | None = None


@dataclass(eq=False)
class TraceFailure:
    """Why samples that pass these guards have no plan."""

    conditions: dict[Expr, Guard]
    reason: str
    error: Exception


class TracePlanner:
    """Makes plans for the arguments of one call."""

    def __init__(self, reader: TraceReader, arguments: Arguments, sizes: BatchSizes, *, pools: bool) -> None:
        self._reader = reader
        self._arguments = arguments
        self._sizes = sizes
        self._pools = pools

    def for_sample(self, row: int, fixed: frozenset[Expr]) -> TracePlan | TraceFailure:
        """A plan whose example is this sample, with the `fixed` symbols as constants."""
        return self._search(Attempt(self._sizes.sample(row), fixed), may_change_example=False)

    def for_any_sizes(self) -> TracePlan | TraceFailure:
        """For traced sizes. The first example is the padded input, with a round number for an unknown length."""
        first = self._from_example(_ROUND_LENGTHS[0])
        if all(isinstance(limit, int) for limit in self._sizes.limits.values()):
            return first
        # That number may be too long for the model, as for its table of positions.
        for length in _ROUND_LENGTHS[1:]:
            if isinstance(first, TraceFailure) and isinstance(first.error, Unsupported):
                found = self._from_example(length)
                if isinstance(found, TracePlan):
                    return found
        return first

    def _from_example(self, unknown_length: int) -> TracePlan | TraceFailure:
        example = {}
        for size, limit in self._sizes.limits.items():
            example[size] = limit if isinstance(limit, int) else unknown_length
        fixed = {size for size, length in example.items() if length <= 1}
        for axis, length in self._reader.fixed_axes(self._arguments).items():
            if axis in self._sizes.symbols:
                example[self._sizes.symbols[axis]] = length
                fixed.add(self._sizes.symbols[axis])
        first = self._search(Attempt(example, frozenset(fixed)), may_change_example=True)
        for channels in self._possible_channels():
            if isinstance(first, TracePlan) or isinstance(first.error, NoRule):
                break
            if not channels <= fixed:
                attempt = Attempt(example, channels | fixed, why=first.reason)
                found = self._search(attempt, may_change_example=True)
                if isinstance(found, TracePlan) or isinstance(found.error, NoRule):
                    return found
        return first

    def _possible_channels(self) -> Iterator[frozenset[Expr]]:
        """Python may need the number of channels in a way that shows us nothing but an error."""
        last = set()
        first = set()
        for (index, axis), size in self._sizes.symbols.items():
            rank = len(self._arguments.batches[index].shape) - 1
            if rank > 1 and isinstance(self._sizes.limits[size], int):
                if axis == rank - 1:
                    last.add(size)
                elif axis == 0:
                    first.add(size)
        yield frozenset(last)
        yield frozenset(first)

    def _search(self, first: Attempt, *, may_change_example: bool) -> TracePlan | TraceFailure:
        """Trace until an attempt works. An example that is no real sample may change into one that fits."""
        failure = None
        questions_seen: set[Expr] = set()
        waiting: Iterator[Attempt] = iter([first])
        for _ in range(_ATTEMPTS):
            attempt = next(waiting, None)
            if attempt is None:
                break
            guards = Guards(attempt.example, attempt.assumed)
            builder = Builder(self._reader.kernels, guards, pools=self._pools, shortest=self._reader.shortest)
            try:
                return self._plan(builder, attempt)
            except BatchError:
                raise
            except Exception as error:
                latest = TraceFailure(guards.conditions, _reason(error, builder.place), error)

            cause = latest.error
            if isinstance(cause, NoRule):
                return latest
            if isinstance(cause, NeedsConstants) and not cause.symbols <= attempt.fixed:
                fixed = attempt.fixed | cause.symbols
                waiting = iter([replace(attempt, fixed=fixed, why=attempt.why or str(cause))])
            elif isinstance(cause, Unsupported):
                waiting = with_last_guard_true(attempt, builder) if may_change_example else iter(())
            elif _is_same_error(cause, failure) and questions_seen.issuperset(guards.denied):
                # This assumption has changed nothing, so the next one for the earlier error is tried in its place.
                continue
            else:
                revisions = with_an_equality_assumed(
                    attempt, guards, self._sizes.rows, may_change_example=may_change_example
                )
                waiting = islice(revisions, _REVISIONS)
                questions_seen.update(guards.denied)
            failure = latest
        assert failure is not None
        return failure

    def _plan(self, builder: Builder, attempt: Attempt) -> TracePlan:
        """One attempt: trace the model, and lower it from its inputs to its outputs."""
        batches = [self._batch_input(builder, index) for index in range(len(self._arguments.batches))]
        shared = [_shared_input(builder, tensor) for tensor in self._arguments.shared]
        batches = [self._guarded_input(builder, index, x, attempt) for index, x in enumerate(batches)]
        builder.place = "the model"
        reading = self._reader.read(builder, self._arguments, batches, shared)
        builder.place = "the model's output"
        outputs = [self._output(builder, operand) for operand in reading.outputs]
        routine = builder.finish(outputs + _new_state(builder, reading.state))

        each: dict[Expr, int] = {}
        padded: dict[Expr, int] = {}
        for part in builder.routines:
            each |= part.program.tables["ints"] | part.program.tables["reals"]
            padded |= part.program.tables["padded"]
        for formula in padded:
            _guard_padded_length(builder.guards, formula)
        conditions = _unproven_conditions(builder.guards, builder.shortest)
        pooled_place = builder.pooled_places[0] if builder.pooled_places else None
        return TracePlan(conditions, routine, reading, list(each), list(padded), pooled_place)

    def _output(self, builder: Builder, operand: Operand) -> Computed:
        x = builder.tensor(operand)
        if x.shared and (x.pooled or self._reader.keeps_shared_outputs):
            return x
        return builder.add(lower_output(x.spec, None), [x])[0]

    def _batch_input(self, builder: Builder, index: int) -> Computed:
        tensor = self._arguments.batches[index]
        shape: list[Dim] = [BATCH]
        for axis, length in enumerate(builder.arrays.shape(tensor)[1:]):
            shape.append(self._sizes.symbols.get((index, axis), length))
        elements = builder.elements(tensor.dtype)
        is_exact = elements.category in ("bool", "int")
        return builder.input(spec_of(shape, elements, padding=PaddingContent.ANYTHING, bounded=is_exact))

    def _guarded_input(self, builder: Builder, index: int, x: Computed, attempt: Attempt) -> Computed:
        """The input with constants for the attempt's fixed lengths, and with zeros in its padding."""
        name = self._arguments.names[index]
        for axis, size in enumerate(x.shape[1:]):
            if size in attempt.fixed:
                length = attempt.example[size]
                because = f", because {attempt.why}" if attempt.why else ""
                builder.place = f"axis {axis} of {name}, which was traced with the length {length}{because}"
                x = builder.conform(x, [length if own is size else own for own in x.shape])
            elif isinstance(size, Expr):
                builder.place = f"axis {axis} of {name}, whose length must be at least {builder.shortest}"
                if not builder.holds(np.greater_equal, size - builder.shortest, 0):
                    raise NoRule(f"axis {axis} of {name} is empty")
        return builder.add(lower_input(x.spec, None), [x])[0]


def _shared_input(builder: Builder, tensor: Tensor) -> Computed:
    # A length that a graph does not know stays None.
    shape: Any = builder.arrays.static_shape(tensor)
    return builder.input(spec_of(shape, builder.elements(tensor.dtype), shared=True, bounded=True))


def _new_state(builder: Builder, operands: Sequence[Operand]) -> list[Computed]:
    """What the model writes into its state, which cannot hold a value for each sample."""
    state = []
    for operand in operands:
        x = builder.tensor(operand)
        # A running total, as in a codebook, takes that of the whole batch.
        if x.for_batch is not None and x.sums_batch:
            builder.pooled_places.append("a sum that goes into the model's state")
            x = x.for_batch
        state.append(x)
    if not all(x.shared for x in state):
        raise NoRule("the model writes one sample's values into its state")
    return state


def _is_same_error(error: Exception, earlier: TraceFailure | None) -> bool:
    return earlier is not None and _lines(error) == _lines(earlier.error)


def _lines(error: Exception) -> list[tuple[str, int]]:
    return [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]


def _reason(error: Exception, place: object) -> str:
    if isinstance(error, NoRule):
        return str(error)
    if isinstance(error, Unsupported):
        return f"no rule covers {place} for these operands"
    text = str(error).strip().partition("\n")[0]
    return f"{place} cannot be traced with unknown sizes ({type(error).__name__}: {text:.300})"


def _unproven_conditions(guards: Guards, shortest: int) -> dict[Expr, Guard]:
    """The guards without those that always hold. Traced sizes would compute each in every run."""
    kept = {}
    for condition, guard in guards.conditions.items():
        if not _follows_from_shortest(condition, guard.expected, shortest):
            kept[condition] = guard
    return kept


def _follows_from_shortest(condition: Expr, expected: bool, shortest: int) -> bool:
    """Whether a guard holds for all inputs whose lengths are at least `shortest`."""
    if condition.op is not np.greater_equal:
        return False
    left, right = condition.args
    if right != 0 or left.real:
        return False
    margin = left if expected else -left - 1
    # The guard on an input's own length is what the others follow from.
    is_of_input = getattr(margin + shortest, "op", None) == "symbol"
    return surely_nonnegative(margin, shortest) and not is_of_input


def _guard_padded_length(guards: Guards, formula: Expr) -> None:
    """`TracedSizes` takes the padded input for the longest wherever a formula seems to rise."""
    if surely_rises(formula) or not seems_to_rise(formula):
        return
    at_limits = substitute(formula, {size: limit_of(size) for size in symbols_in([formula])})
    fits = symbolic(np.greater_equal, at_limits - formula, 0)
    guards.add(fits, True, "a length that shrinks as the input grows")
