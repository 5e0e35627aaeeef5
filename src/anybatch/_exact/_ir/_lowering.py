"""Lowering: applying a rule to one operation of the model, which gives the steps for a padded batch.

A `Lowering` depends only on the operation's function, its plain arguments, the framework's mode and the `Spec` of
each operand. It holds no tensor and nothing else of the model's, so it can be kept from one call to the next and
never goes stale.

`lower` does what all rules have in common. Before the rule, it clears padding that could poison a backward pass.
After it, it works out what each result's padding holds, unless the rule has said so.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from anybatch._exact._ir._call import ResultInfo
from anybatch._exact._ir._spec import ElementType, PaddingContent, Spec, respec, spec_of
from anybatch._exact._ir._steps import KernelStep, Slot
from anybatch._exact._ir._symbols import UNIT, Dim, Expr
from anybatch._exact._ir._tape import Tape, Value


@dataclass(eq=False)
class Lowering:
    """The steps of one operation, with the variables that they read and write."""

    steps: list[KernelStep]
    operands: list[Slot]
    results: list[Slot]
    specs: list[Spec]
    """Those of the results."""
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
    sequential_calls: Dim = 0
    """`Tape` explains these two."""
    forms: "dict[Hashable, Lowering]" = field(default_factory=dict, init=False)
    """A cache of its versions for padded, unpadded and packed samples."""


Wiring = tuple[tuple[Lowering, tuple[int, ...]], ...]
"""Lowered operations, each with the numbers of its operands. Results count from 0 up, and inputs from -1 down."""


@dataclass(frozen=True)
class LoweringContext:
    """What a reader knows of an operation, beside its rule."""

    mode: Hashable
    outcomes: Sequence[ResultInfo]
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
    context: LoweringContext,
) -> Lowering:
    """Apply a rule, `record(tape, values)`, to operands of these specs. It may raise `Unsupported`."""
    slots = [Slot() for _ in operands]
    values = []
    for slot, spec in zip(slots, operands):
        value = value_of(slot, spec)
        if context.differentiated and spec.padding is PaddingContent.ANYTHING:
            value = tape.zeroed(value)
        values.append(value)
    recorded = record(tape, values)
    tape.require(len(recorded) == len(context.outcomes))

    are_bounded = not context.has_infinity and all(value.bounded for value in values)
    has_finite_padding = all(value.padding is not PaddingContent.ANYTHING for value in values)
    results = []
    specs = []
    for result, outcome, traits in zip(recorded, context.outcomes, context.traits):
        if context.has_example:
            tape.require(tuple(map(tape.example, result.shape)) == outcome.shape)
        result = tape.unshared(_without_empty_formulas(tape, result))
        results.append(result)
        specs.append(_result_spec(result, outcome.elements, traits, are_bounded, has_finite_padding))

    steps = [replace(step, mode=context.mode, differentiated=context.differentiated) for step in tape.steps]
    effect = any(step.effect for step in steps)
    return Lowering(
        steps=steps,
        operands=slots,
        results=[result.slot for result in results],
        specs=specs,
        guards=tape.guards,
        effect=effect,
        movable=context.movable and not effect,
        operand_specs=operands,
        mode=context.mode,
        packable=_packable(slots, results),
        products=tape.products,
        sequential_calls=tape.sequential_calls,
    )


def _result_spec(
    result: Value, elements: ElementType, traits: Hashable, are_bounded: bool, has_finite_padding: bool
) -> Spec:
    """What the rule has left open follows from the operands, which the two flags describe."""
    bounded = result.bounded
    if bounded is None:
        bounded = are_bounded
    padding = result.padding
    if padding is None:
        padding = PaddingContent.FINITE if bounded and has_finite_padding else PaddingContent.ANYTHING
    if elements.category in ("bool", "int"):
        bounded = True
        if padding is PaddingContent.ANYTHING:
            padding = PaddingContent.FINITE
    # Only a first axis can be UNIT.
    shape = list(result.shape)
    for axis in range(1, len(shape)):
        if shape[axis] is UNIT:
            shape[axis] = 1
    return spec_of(
        shape,
        elements,
        axis_offset=result.axis_offset,
        padding=padding,
        bounded=bounded,
        nonnegative=result.nonnegative,
        traits=traits,
    )


def value_of(slot: Slot, spec: Spec) -> Value:
    """An operand, as a rule sees it."""
    return Value(
        slot,
        spec.shape,
        spec.axis_offset,
        spec.elements,
        shared=spec.shared,
        padding=spec.padding,
        bounded=spec.bounded,
        nonnegative=spec.nonnegative,
        follows=frozenset([slot]),
    )


def _packable(operands: Sequence[Slot], results: Sequence[Value]) -> tuple[bool, ...]:
    followed: set[Slot] = set()
    for result in results:
        if result.follows is None or not result.ragged():
            return ()
        followed |= result.follows
    return tuple(slot in followed for slot in operands)


def _without_empty_formulas(tape: Tape, value: Value) -> Value:
    """Make a length of 0 a constant, with a guard. Rules rely on ragged lengths of at least `tape.shortest`."""
    empty = [axis for axis in value.ragged() if not tape.is_occupied(value.shape[axis])]
    return tape.fixed(value, empty)


def lower_unary(
    record: Callable[[Tape, Value], Slot], operand: Spec, result: Spec, mode: Hashable
) -> Lowering:
    """Lower a function of one tensor that is no operation of the model. Its steps must be right for all sizes."""
    tape = Tape(lambda size: size, operand.elements)
    slot = Slot()
    made = record(tape, value_of(slot, operand))
    steps = [replace(step, mode=mode) for step in tape.steps]
    return Lowering(
        steps, [slot], [made], [result], {}, effect=False, movable=True, operand_specs=[operand], mode=mode
    )


@lru_cache(maxsize=1024)
def lower_input(spec: Spec, mode: Hashable) -> Lowering:
    """The first operation on each input of the model. It writes zeros over whatever the padding holds."""
    result = respec(spec, padding=PaddingContent.ZEROS)
    return lower_unary(lambda tape, value: tape.zeroed(value).slot, spec, result, mode)


@lru_cache(maxsize=1024)
def lower_output(spec: Spec, mode: Hashable) -> Lowering:
    """The last operation on each output of the model. It gives zeros in the padding, and memory of its own."""
    offset = 1 if spec.shared else spec.axis_offset
    result = respec(spec, padding=PaddingContent.ZEROS, shared=False, axis_offset=offset)
    return lower_unary(lambda tape, value: tape.writable(tape.zeroed(value), offset), spec, result, mode)
