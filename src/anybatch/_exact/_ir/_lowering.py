"""One operation as steps on a padded batch. This is all that `exact` keeps from one call to the next."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from anybatch._exact._ir._call import Outcome
from anybatch._exact._ir._spec import Padding, Spec, respec, spec_of
from anybatch._exact._ir._steps import Slot, Step
from anybatch._exact._ir._symbols import UNIT, Dim, Expr
from anybatch._exact._ir._tape import Tape, Value


@dataclass(eq=False)
class Lowering:
    steps: list[Step]
    operands: list[Slot]
    results: list[Slot]
    specs: list[Spec]
    guards: dict[Expr, bool]
    """What must be true of a sample's sizes."""
    effect: bool
    """Whether it must run even if nothing reads its results."""
    movable: bool
    """Whether it may run ahead of the operations that were issued before it."""
    operand_specs: Sequence[Spec] = ()
    mode: Hashable = None
    packable: tuple[bool, ...] = ()
    """For each operand, whether it is packed when the operation is. Empty if the operation cannot be."""
    is_packed: bool = False
    """Whether its results are packed."""
    products: Sequence[tuple[Dim, ...]] = ()
    turns: Dim = 0
    """`Tape` explains these two."""
    derived: dict[Hashable, Any] = field(default_factory=dict, init=False)
    """What has been worked out from it, such as its steps in each form."""


@dataclass(frozen=True)
class Circumstances:
    """What a reader knows of an operation, beside its rule."""

    mode: Hashable
    outcomes: Sequence[Outcome]
    traits: Sequence[Hashable]
    """For each outcome, the `Spec.traits` to give it."""
    differentiated: bool = False
    """Whether a backward pass may compute with the operands. It would multiply their padding by zero."""
    has_infinity: bool = False
    """Whether a plain argument is infinite, or so large that a sum of two is."""
    movable: bool = True
    has_example: bool = True
    """Whether the framework's function has run on the example, so that the rule must agree with the outcomes."""


def lower(
    record: Callable[[Tape, list[Value]], Sequence[Value]],
    operands: Sequence[Spec],
    tape: Tape,
    known: Circumstances,
) -> Lowering:
    """Apply a rule to operands of these specs. Raises `Declined` if it does not cover them."""
    slots = [Slot() for _ in operands]
    values = []
    for slot, spec in zip(slots, operands):
        value = value_of(slot, spec)
        if known.differentiated and spec.padding is Padding.ANYTHING:
            value = tape.zeroed(value)
        values.append(value)
    results = list(record(tape, values))
    tape.require(len(results) == len(known.outcomes))

    bounded = not known.has_infinity and all(value.bounded for value in values)
    spoiled = any(value.padding is Padding.ANYTHING for value in values)
    specs = []
    for index, (outcome, traits) in enumerate(zip(known.outcomes, known.traits)):
        if known.has_example:
            tape.require(tuple(map(tape.example, results[index].shape)) == outcome.shape)
        result = results[index] = _without_empty_formulas(tape, results[index])
        if result.shared:
            result = results[index] = tape.view(result, tape.tensor(result, 1), result.shape, 1)
        is_bounded = bounded if result.bounded is None else result.bounded
        padding = result.padding or (Padding.FINITE if is_bounded and not spoiled else Padding.ANYTHING)
        if outcome.elements.category in ("bool", "int"):
            is_bounded = True
            padding = Padding.FINITE if padding is Padding.ANYTHING else padding
        options: dict[str, Any] = {"lead": result.lead, "padding": padding, "bounded": is_bounded}
        options["nonnegative"] = result.nonnegative
        specs.append(spec_of(_marked(result.shape), outcome.elements, traits=traits, **options))

    steps = [replace(step, mode=known.mode, differentiated=known.differentiated) for step in tape.steps]
    effect = any(step.effect for step in steps)
    return Lowering(
        steps,
        slots,
        [result.slot for result in results],
        specs,
        tape.guards,
        effect,
        known.movable and not effect,
        operands,
        known.mode,
        _packable(slots, results),
        products=tape.products,
        turns=tape.turns,
    )


def value_of(slot: Slot, spec: Spec) -> Value:
    known = spec.shared, spec.padding, spec.bounded, spec.nonnegative
    return Value(slot, spec.shape, spec.lead, spec.elements, *known, follows=frozenset([slot]))


def _packable(operands: Sequence[Slot], results: Sequence[Value]) -> tuple[bool, ...]:
    followed: set[Slot] = set()
    for result in results:
        if result.follows is None or not result.ragged():
            return ()
        followed |= result.follows
    return tuple(slot in followed for slot in operands)


def _without_empty_formulas(tape: Tape, value: Value) -> Value:
    """Rules rely on ragged lengths of at least `tape.shortest`. Other samples go their own way."""
    empty = [axis for axis in value.ragged() if not tape.is_occupied(value.shape[axis])]
    return tape.fixed(value, empty)


def _marked(shape: Sequence[Dim]) -> list[Dim]:
    return [1 if length is UNIT and axis else length for axis, length in enumerate(shape)]


def lower_plainly(
    record: Callable[[Tape, Value], Slot], operand: Spec, result: Spec, mode: Hashable
) -> Lowering:
    """Steps of our own on one tensor, which are right for all sizes."""
    tape, slot = Tape(lambda size: size, operand.elements), Slot()
    made = record(tape, value_of(slot, operand))
    steps = [replace(step, mode=mode) for step in tape.steps]
    return Lowering(
        steps, [slot], [made], [result], {}, effect=False, movable=True, operand_specs=[operand], mode=mode
    )


@lru_cache(maxsize=1024)
def entering(spec: Spec, mode: Hashable) -> Lowering:
    """An input gets zeros in place of whatever its padding holds."""
    result = respec(spec, padding=Padding.ZEROS)
    return lower_plainly(lambda tape, value: tape.zeroed(value).slot, spec, result, mode)


@lru_cache(maxsize=1024)
def leaving(spec: Spec, mode: Hashable) -> Lowering:
    """An output gets zeros in its padding, and memory of its own."""
    lead = 1 if spec.shared else spec.lead
    result = respec(spec, padding=Padding.ZEROS, shared=False, lead=lead)
    return lower_plainly(lambda tape, value: tape.writable(tape.zeroed(value), lead), spec, result, mode)
