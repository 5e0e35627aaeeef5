"""Loops of the trace, as in a recurrent layer. Each sample stops at its own length.

All samples take the steps of the longest. In a step past its end a sample keeps its carries, so a reversed loop
begins at the sample's own last item:

    lengths 3 and 2      forward  a0 a1 a2      reversed  a2 a1 a0
                                  b0 b1 --                -- b1 b0

A carry must have the same `Spec` before and after a step, but one that starts as shared zeros is a sample's own after
the first. So the body is read again, with specs that promise less, until they no longer change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from anybatch._exact import _rules as rules
from anybatch._exact._ir import (
    BATCH,
    Dim,
    Expr,
    OpCall,
    PaddingContent,
    Slot,
    Spec,
    Tensor,
    Unsupported,
    Value,
    respec,
    spec_of,
)
from anybatch._exact._traced._builder import Builder
from anybatch._exact._traced._kernels import Kernels
from anybatch._exact._traced._operands import Computed, Operand
from anybatch._exact._traced._routine import Routine
from anybatch._exact._traced._run_sizes import RunFrame

ScanBody = Callable[
    [Builder, list[Operand], list[Computed], list[Computed]], tuple[Sequence[Operand], Sequence[Operand]]
]
"""`carries, outputs = body(inner_builder, constants, carries, items)`. It may be read several times."""


def scan(
    builder: Builder,
    body: ScanBody,
    constants: Sequence[Operand],
    carries: Sequence[Operand],
    sequences: Sequence[Operand],
    length: Dim,
    *,
    reverse: bool = False,
) -> tuple[list[Computed], list[Computed]]:
    """The last carries, and the outputs of all steps along a new first axis.

    `length` is that of the first axis of each sequence. `constants` are all else that the body reads.
    """
    # Along the batch axis, each sample takes one step.
    is_ragged = isinstance(length, Expr) or length is BATCH
    first = [builder.tensor(x) for x in carries]
    items = [_as_sequence(builder, x, length) for x in sequences]
    specs = [_loop_spec(x, is_ragged) for x in first]
    pooled_before = len(builder.pooled_places)
    routine = None
    while routine is None:
        routine, specs = _read_body(builder, body, constants, specs, items, is_ragged)
    if is_ragged and len(builder.pooled_places) > pooled_before:
        raise Unsupported

    operands = [x for x in constants if isinstance(x, Computed)]
    constant_count = len(operands)
    operands += [builder.converted(x, spec) for x, spec in zip(first, specs)]
    operands += items
    if isinstance(length, Expr):
        operands.append(builder.apply(_real_steps, length, dtype=builder.arrays.asarray(True).dtype))
    stacked = [_stacked_spec(spec, length) for spec in routine.specs[len(specs) :]]
    loop = _ScanStep(
        builder.kernels, routine, constant_count, len(specs), [x.shared for x in items], length, reverse
    )
    results = builder.step(loop.run, operands, [*specs, *stacked], effect=routine.effect)
    return results[: len(specs)], results[len(specs) :]


def while_loop(
    builder: Builder,
    test: Callable[[Builder, list[Operand], list[Computed]], Operand],
    body: Callable[[Builder, list[Operand], list[Computed]], Sequence[Operand]],
    constants: Sequence[Operand],
    carries: Sequence[Operand],
) -> list[Computed]:
    """The last carries. Each sample stops when `test(inner_builder, constants, carries)` is false for it."""

    def scan_body(
        inner: Builder, own_constants: list[Operand], own_carries: list[Computed], _items: list[Computed]
    ) -> tuple[Sequence[Operand], Sequence[Operand]]:
        return body(inner, own_constants, own_carries), []

    first = [builder.tensor(x) for x in carries]
    specs = [_loop_spec(x, is_ragged=False) for x in first]
    pooled_before = len(builder.pooled_places)
    while True:
        routine, specs = _read_body(builder, scan_body, constants, specs, [], is_ragged=False)
        if routine is None:
            continue
        tester = builder.nested()
        test_constants = tester.inputs_like(constants)
        answer = tester.tensor(test(tester, test_constants, [tester.input(spec) for spec in specs]))
        if answer.shared or not any(spec.shared for spec in specs):
            break
        # Samples stop at different steps, so they can share no carry.
        specs = [per_sample_spec(spec) for spec in specs]
    if not answer.shared and len(builder.pooled_places) > pooled_before:
        raise Unsupported

    operands = [x for x in constants if isinstance(x, Computed)]
    loop = _WhileStep(builder.kernels, tester.finish([answer]), routine, len(operands), answer.shared)
    operands += [builder.converted(x, spec) for x, spec in zip(first, specs)]
    return builder.step(loop.run, operands, specs, effect=routine.effect)


def _where_stepping(
    kernels: Kernels, takes_step: Tensor, new: list[Tensor], old: list[Tensor]
) -> list[Tensor]:
    """The new carries of the samples that take this step, and the old ones of the others."""
    carries = []
    for new_carry, old_carry in zip(new, old):
        rows = kernels.column(takes_step, len(old_carry.shape))
        carries.append(kernels.arrays.where(rows, new_carry, old_carry))
    return carries


def per_sample_spec(spec: Spec) -> Spec:
    """The spec of such a tensor with a row for each sample, which any tensor of its shape can be converted to."""
    return respec(spec, shared=False, axis_offset=1, padding=PaddingContent.FINITE)


def _loop_spec(carry: Computed, is_ragged: bool) -> Spec:
    """A carry stays shared only if all samples take the same number of steps."""
    if carry.shared and not is_ragged:
        return carry.spec
    return per_sample_spec(carry.spec)


def _as_sequence(builder: Builder, x: Operand, length: Dim) -> Computed:
    x = builder.conform(x, [length, *x.shape[1:]])
    if x.shared:
        return x
    return builder.apply(_with_safe_steps, x)


def _with_safe_steps(call: OpCall, x: Value) -> Value:
    """The steps past a sample's end read its first item again, which the body is sure to accept."""
    return call.tape.value(rules.with_first_repeated(call.tape, x, x.ragged([0])), x.shape, 1)


def _real_steps(call: OpCall, length: Expr) -> Value:
    """For each sample and each step, whether the sample takes it."""
    tape = call.tape
    tape.require(tape.is_occupied(length))
    steps = tape.value(Slot(), [length], 1)
    return replace(steps, slot=tape.emit("mask_of", tape.region(steps, 1, [0])))


def _read_body(
    builder: Builder,
    body: ScanBody,
    constants: Sequence[Operand],
    specs: list[Spec],
    items: list[Computed],
    is_ragged: bool,
) -> tuple[Routine | None, list[Spec]]:
    """The routine and the same specs, or else None and the weaker specs with which to read the body again."""
    inner = builder.nested()
    own_constants = inner.inputs_like(constants)
    carries = [inner.input(spec) for spec in specs]
    own_items = [inner.input(respec(x.spec, shape=x.shape[1:])) for x in items]
    new_carries, outputs = body(inner, own_constants, carries, own_items)
    results = [inner.tensor(x) for x in new_carries]
    wider = []
    for spec, x in zip(specs, results):
        if spec.shared and not x.shared:
            spec = per_sample_spec(spec)
        wider.append(respec(spec, bounded=spec.bounded and x.spec.bounded))
    if wider != [respec(spec) for spec in specs]:
        return None, wider
    results = [inner.converted(x, spec) for x, spec in zip(results, specs)]
    for output in outputs:
        x = inner.tensor(output)
        results.append(inner.converted(x, _loop_spec(x, is_ragged)))
    return inner.finish(results), specs


def _stacked_spec(spec: Spec, length: Dim) -> Spec:
    padding = PaddingContent.FINITE if spec.bounded else PaddingContent.ANYTHING
    shape = [length, *spec.shape]
    return spec_of(
        shape,
        spec.elements,
        axis_offset=spec.axis_offset,
        shared=spec.shared,
        padding=padding,
        bounded=spec.bounded,
    )


@dataclass(eq=False)
class _ScanStep:
    """Runs a scan on physical tensors: the constants, the carries, the sequences, and the mask of real steps."""

    kernels: Kernels
    body: Routine
    constant_count: int
    carry_count: int
    shared_sequences: Sequence[bool]
    length: Dim
    reverse: bool

    def run(self, frame: RunFrame, tensors: list[Tensor]) -> list[Tensor]:
        kernels = self.kernels
        count = self.carry_count
        constants = tensors[: self.constant_count]
        rest = tensors[self.constant_count :]
        # The framework scans along the first axis, where the samples are.
        sequences = []
        for tensor, shared in zip(rest[count:], [*self.shared_sequences, False]):
            sequences.append(tensor if shared else kernels.moved_axis(tensor, 1, 0))
        if isinstance(self.length, Expr):
            length = kernels.arrays.shape(sequences[-1])[0]
        else:
            length = int(self.length)

        def step(carries: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            results = self.body.run(frame.sizes, [*constants, *carries, *items[: len(self.shared_sequences)]])
            new_carries = results[:count]
            if isinstance(self.length, Expr):
                new_carries = _where_stepping(kernels, items[-1], new_carries, carries)
            return new_carries, results[count:]

        carries, outputs = kernels.arrays.scan(step, rest[:count], sequences, length, self.reverse)
        results = list(carries)
        for tensor, spec in zip(outputs, self.body.specs[count:]):
            results.append(tensor if spec.shared else kernels.moved_axis(tensor, 0, 1))
        return results


@dataclass(eq=False)
class _WhileStep:
    """Runs a while loop on physical tensors: the constants, and then the carries."""

    kernels: Kernels
    test: Routine
    body: Routine
    constant_count: int
    stops_together: bool

    def run(self, frame: RunFrame, tensors: list[Tensor]) -> list[Tensor]:
        kernels = self.kernels
        constants = tensors[: self.constant_count]
        first = tensors[self.constant_count :]

        def any_continues(carries: list[Tensor]) -> Tensor:
            (continues,) = self.test.run(frame.sizes, [*constants, *carries])
            if self.stops_together:
                return continues
            return kernels.arrays.reduce(continues, "any", [0])

        def step(carries: list[Tensor]) -> list[Tensor]:
            if self.stops_together:
                return self.body.run(frame.sizes, [*constants, *carries])
            (continues,) = self.test.run(frame.sizes, [*constants, *carries])
            # A sample that has stopped takes its first step again, since its counter may be out of bounds by now.
            safe = _where_stepping(kernels, continues, carries, first)
            new_carries = self.body.run(frame.sizes, [*constants, *safe])
            return _where_stepping(kernels, continues, new_carries, carries)

        return kernels.arrays.while_loop(any_continues, step, first)
