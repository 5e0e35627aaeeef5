"""Finding a trace that can be lowered.

A table of sizes does not say which axes the model needs to be constant, nor which lengths it needs to agree. Attempts
find that out. For a U-Net on `[b, h, w, c]`:

    attempt 1    fails where c meets the weights                 so c is 3 from now on
    attempt 2    fails where h // 2 * 2 meets h                  so these are assumed to be equal
    attempt 3    ...

Whatever is assumed is a guard of the result. So a wrong assumption refuses a sample, and never changes its result.
"""

import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from anybatch._core import BatchError
from anybatch._exact._arguments import Arguments
from anybatch._exact._ir import (
    BATCH,
    Declined,
    Dim,
    Expr,
    Padding,
    apply,
    entering,
    leaving,
    seems_to_rise,
    spec_of,
    substitute,
    surely_nonnegative,
    surely_rises,
    symbols_in,
)
from anybatch._exact._traced._attempts import Attempt, with_a_doubt_assumed, with_last_guard_true
from anybatch._exact._traced._batch_sizes import BatchSizes, limit_of
from anybatch._exact._traced._builder import Builder
from anybatch._exact._traced._guards import Guard, Guards, NeedsConstants
from anybatch._exact._traced._operands import Computed
from anybatch._exact._traced._reader import Batched, NoRule, Reader, Reading
from anybatch._exact._traced._routine import Routine

_ATTEMPTS = 64
_REVISIONS = 4
_ROUND_LENGTHS = (256, 32, 8)


@dataclass(eq=False)
class TracePlan:
    """A lowered trace. The routine takes the batches and the shared arguments, and gives the outputs and the state."""

    conditions: dict[Expr, Guard]
    routine: Routine
    reading: Reading
    each: list[Expr]
    padded: list[Expr]
    """The formulas whose values a run needs."""
    pooled_place: object
    """Where statistics span the batch. None if they do nowhere."""
    compiled: Batched | None = None


@dataclass(eq=False)
class TraceFailure:
    """Why samples that pass these guards have no plan."""

    conditions: dict[Expr, Guard]
    reason: str
    error: Exception


class TracePlanner:
    def __init__(self, reader: Reader, arguments: Arguments, sizes: BatchSizes, *, pools: bool) -> None:
        self._reader = reader
        self._arguments = arguments
        self._sizes = sizes
        self._pools = pools

    def for_sample(self, row: int, fixed: frozenset[Expr]) -> TracePlan | TraceFailure:
        return self._search(Attempt(self._sizes.sample(row), fixed), invents=False)

    def for_any_sizes(self) -> TracePlan | TraceFailure:
        """For traced sizes. The first example is the padded input, with a round number for an unknown length."""
        first = self._from_example(_ROUND_LENGTHS[0])
        if all(isinstance(limit, int) for limit in self._sizes.limits.values()):
            return first
        # That number may be too long for the model, as for its table of positions.
        for length in _ROUND_LENGTHS[1:]:
            if isinstance(first, TraceFailure) and isinstance(first.error, Declined):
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
        first = self._search(Attempt(example, frozenset(fixed)), invents=True)
        for channels in self._possible_channels():
            if isinstance(first, TracePlan) or isinstance(first.error, NoRule):
                break
            if not channels <= fixed:
                found = self._search(Attempt(example, channels | fixed, why=first.reason), invents=True)
                if isinstance(found, TracePlan) or isinstance(found.error, NoRule):
                    return found
        return first

    def _possible_channels(self) -> Iterator[frozenset[Expr]]:
        """Python may need the number of channels in a way that shows us nothing but an error."""
        last, first = set(), set()
        for (index, axis), size in self._sizes.symbols.items():
            rank = len(self._arguments.batches[index].shape) - 1
            if rank > 1 and isinstance(self._sizes.limits[size], int):
                if axis == rank - 1:
                    last.add(size)
                elif axis == 0:
                    first.add(size)
        yield frozenset(last)
        yield frozenset(first)

    def _search(self, attempt: Attempt, *, invents: bool) -> TracePlan | TraceFailure:
        """With `invents`, the example is no real sample, and may be replaced by one that the model accepts."""
        failure = None
        asked: set[Expr] = set()
        waiting: Iterator[Attempt] = iter([attempt])
        for _ in range(_ATTEMPTS):
            revised = next(waiting, None)
            if revised is None:
                break
            guards = Guards(revised.example, revised.assumed)
            builder = Builder(self._reader.kernels, guards, pools=self._pools, shortest=self._reader.shortest)
            try:
                return self._plan(builder, revised)
            except BatchError:
                raise
            except Exception as error:
                latest = TraceFailure(guards.conditions, _reason(error, builder.place), error)
            cause = latest.error
            if isinstance(cause, NoRule):
                return latest
            if isinstance(cause, NeedsConstants) and not cause.symbols <= revised.fixed:
                failure, waiting = (
                    latest,
                    iter(
                        [
                            replace(
                                revised,
                                fixed=revised.fixed | cause.symbols,
                                why=revised.why or str(cause),
                            )
                        ]
                    ),
                )
            elif isinstance(cause, Declined):
                failure, waiting = latest, with_last_guard_true(revised, builder) if invents else iter(())
            elif (
                failure is None
                or _lines(cause) != _lines(failure.error)
                or not asked.issuperset(guards.doubted)
            ):
                # Otherwise the revision has changed nothing, and the next is tried in its place.
                failure, waiting = (
                    latest,
                    islice(with_a_doubt_assumed(revised, guards, self._sizes.rows, invents), _REVISIONS),
                )
                asked.update(guards.doubted)
        assert failure is not None
        return failure

    def _plan(self, builder: Builder, attempt: Attempt) -> TracePlan:
        arrays = builder.arrays
        batches = [self._input(builder, index) for index in range(len(self._arguments.batches))]
        shared = []
        for tensor in self._arguments.shared:
            # A length that a graph does not know stays None.
            shape: Any = arrays.static_shape(tensor)
            shared.append(
                builder.input(spec_of(shape, builder.elements(tensor.dtype), shared=True, bounded=True))
            )
        batches = [self._entered(builder, index, x, attempt) for index, x in enumerate(batches)]

        builder.place = "the model"
        reading = self._reader.read(builder, self._arguments, batches, shared)
        builder.place = "the model's output"
        outputs = []
        for operand in reading.outputs:
            x = builder.tensor(operand)
            if not (x.shared and (x.pooled or self._reader.keeps_shared_outputs)):
                (x,) = builder.add(leaving(x.spec, None), [x])
            outputs.append(x)
        state = []
        for x in map(builder.tensor, reading.state):
            # A running total, as in a codebook, takes that of the whole batch.
            if x.for_batch is not None and x.sums_batch:
                builder.pooled_places.append("a sum that goes into the model's state")
                x = x.for_batch
            state.append(x)
        if not all(x.shared for x in state):
            raise NoRule("the model writes one sample's values into its state")
        routine = builder.finish(outputs + state)

        each: dict[Expr, int] = {}
        padded: dict[Expr, int] = {}
        for part in builder.routines:
            each |= part.program.tables["ints"] | part.program.tables["reals"]
            padded |= part.program.tables["padded"]
        for formula in padded:
            _guard_padded_length(builder.guards, formula)
        pooled_place = builder.pooled_places[0] if builder.pooled_places else None
        return TracePlan(
            _open_conditions(builder.guards, builder.shortest),
            routine,
            reading,
            list(each),
            list(padded),
            pooled_place,
        )

    def _input(self, builder: Builder, index: int) -> Computed:
        tensor = self._arguments.batches[index]
        shape: list[Dim] = [BATCH]
        for axis, length in enumerate(builder.arrays.shape(tensor)[1:]):
            shape.append(self._sizes.symbols.get((index, axis), length))
        elements = builder.elements(tensor.dtype)
        is_exact = elements.category in ("bool", "int")
        return builder.input(spec_of(shape, elements, padding=Padding.ANYTHING, bounded=is_exact))

    def _entered(self, builder: Builder, index: int, x: Computed, attempt: Attempt) -> Computed:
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
        return builder.add(entering(x.spec, None), [x])[0]


def _lines(error: Exception) -> list[tuple[str, int]]:
    return [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]


def _reason(error: Exception, place: object) -> str:
    if isinstance(error, NoRule):
        return str(error)
    if isinstance(error, Declined):
        return f"no rule covers {place} for these operands"
    text = str(error).strip().partition("\n")[0]
    return f"{place} cannot be traced with unknown sizes ({type(error).__name__}: {text:.300})"


def _open_conditions(guards: Guards, shortest: int) -> dict[Expr, Guard]:
    """Without those that follow from the inputs' shortest length. Traced sizes would compute each in every run."""
    kept = {}
    for condition, guard in guards.conditions.items():
        if condition.op is np.greater_equal and condition.args[1] == 0 and not condition.args[0].real:
            margin = condition.args[0] if guard.expected else -condition.args[0] - 1
            is_of_input = getattr(margin + shortest, "op", None) == "symbol"
            if surely_nonnegative(margin, shortest) and not is_of_input:
                continue
        kept[condition] = guard
    return kept


def _guard_padded_length(guards: Guards, formula: Expr) -> None:
    """`TracedSizes` takes the padded input for the longest wherever a formula seems to rise."""
    if surely_rises(formula) or not seems_to_rise(formula):
        return
    at_limits = substitute(formula, {size: limit_of(size) for size in symbols_in([formula])})
    guards.add(
        apply(np.greater_equal, at_limits - formula, 0), True, "a length that shrinks as the input grows"
    )
