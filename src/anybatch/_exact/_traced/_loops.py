"""A loop along an axis, as in a recurrent layer. Each sample stops at its own length.

All samples take the steps of the longest. In a step past its end a sample keeps its carries, so a reversed loop
begins at the sample's own last item:

    lengths 3 and 2      forward  a0 a1 a2      reversed  a2 a1 a0
                                  b0 b1 --                -- b1 b0
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from anybatch._exact import _rules as rules
from anybatch._exact._ir import (
    BATCH,
    Call,
    Declined,
    Dim,
    Expr,
    Padding,
    Slot,
    Spec,
    Tensor,
    Value,
    respec,
    spec_of,
)
from anybatch._exact._traced._builder import Builder
from anybatch._exact._traced._kernels import Kernels
from anybatch._exact._traced._operands import Computed, Operand
from anybatch._exact._traced._routine import Routine
from anybatch._exact._traced._run_sizes import RunFrame

Body = Callable[
    [Builder, list[Operand], list[Computed], list[Computed]], tuple[Sequence[Operand], Sequence[Operand]]
]
"""`carries, outputs = body(inner_builder, constants, carries, items)`. It may be read several times."""


def scan(
    builder: Builder,
    body: Body,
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
    specs = [x.spec if x.shared and not is_ragged else per_sample_spec(x.spec) for x in first]
    pooled_before = len(builder.pooled_places)
    # A carry that starts as shared zeros is a sample's own after one step.
    while True:
        routine, wider = _read_body(builder, body, constants, specs, items, is_ragged)
        if routine is not None:
            break
        specs = wider
    if is_ragged and len(builder.pooled_places) > pooled_before:
        raise Declined

    operands = [x for x in constants if isinstance(x, Computed)]
    count = len(operands)
    operands += [builder.converted(x, spec) for x, spec in zip(first, specs)]
    operands += items
    if isinstance(length, Expr):
        operands.append(builder.apply(_real_steps, length, dtype=builder.arrays.asarray(True).dtype))
    stacked = [_stacked_spec(spec, length) for spec in routine.specs[len(specs) :]]
    loop = _ScanStep(builder, routine, count, specs, [x.shared for x in items], length, reverse)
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
    first = [builder.tensor(x) for x in carries]
    specs = [x.spec if x.shared else per_sample_spec(x.spec) for x in first]
    pooled_before = len(builder.pooled_places)
    while True:
        routine, wider = _read_body(
            builder, lambda *inner: (body(*inner[:3]), []), constants, specs, [], False
        )
        if routine is not None:
            tester = builder.nested()
            own_constants = tester.inputs_like(constants)
            answer = tester.tensor(test(tester, own_constants, [tester.input(spec) for spec in specs]))
            if answer.shared or not any(spec.shared for spec in specs):
                break
            wider = [per_sample_spec(spec) for spec in specs]
        specs = wider
    if not answer.shared and len(builder.pooled_places) > pooled_before:
        raise Declined
    testing, kernels = tester.finish([answer]), builder.kernels
    fixed = [x for x in constants if isinstance(x, Computed)]

    def run(frame: RunFrame, tensors: list[Tensor]) -> list[Tensor]:
        given = tensors[: len(fixed)]

        def goes_on(values: list[Tensor]) -> Tensor:
            (answers,) = testing.run(frame.sizes, [*given, *values])
            return answers if answer.shared else kernels.arrays.reduce(answers, "any", [0])

        def step(values: list[Tensor]) -> list[Tensor]:
            if answer.shared:
                return routine.run(frame.sizes, [*given, *values])
            (answers,) = testing.run(frame.sizes, [*given, *values])
            # A sample that has stopped takes its first step again, since its counter may be out of bounds by now.
            safe = _kept(kernels, answers, values, tensors[len(fixed) :])
            return _kept(kernels, answers, routine.run(frame.sizes, [*given, *safe]), values)

        return kernels.arrays.while_loop(goes_on, step, tensors[len(fixed) :])

    operands = fixed + [builder.converted(x, spec) for x, spec in zip(first, specs)]
    return builder.step(run, operands, specs, effect=routine.effect)


def _kept(kernels: Kernels, takes_step: Tensor, new: list[Tensor], old: list[Tensor]) -> list[Tensor]:
    """The new carries of the samples that take this step, and the old ones of the others."""
    return [kernels.arrays.where(kernels.column(takes_step, len(b.shape)), a, b) for a, b in zip(new, old)]


def per_sample_spec(spec: Spec) -> Spec:
    """That of such a tensor for each sample, in a form that any tensor of its shape can be given."""
    return respec(spec, shared=False, lead=1, padding=Padding.FINITE)


def _as_sequence(builder: Builder, x: Operand, length: Dim) -> Computed:
    x = builder.conform(x, [length, *x.shape[1:]])
    return x if x.shared else builder.apply(_with_safe_steps, x)


def _with_safe_steps(call: Call, x: Value) -> Value:
    return call.tape.value(rules.with_first_repeated(call.tape, x, x.ragged([0])), x.shape, 1)


def _real_steps(call: Call, length: Expr) -> Value:
    tape = call.tape
    tape.require(tape.is_occupied(length))
    steps = tape.value(Slot(), [length], 1)
    return replace(steps, slot=tape.emit("mask_of", tape.region(steps, 1, [0])))


def _read_body(
    builder: Builder,
    body: Body,
    constants: Sequence[Operand],
    specs: list[Spec],
    items: list[Computed],
    is_ragged: bool,
) -> tuple[Routine | None, list[Spec]]:
    """The routine, or else None and carries' specs that promise less."""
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
        results.append(x if x.shared and not is_ragged else inner.converted(x, per_sample_spec(x.spec)))
    return inner.finish(results), specs


def _stacked_spec(spec: Spec, length: Dim) -> Spec:
    padding = Padding.FINITE if spec.bounded else Padding.ANYTHING
    shape = [length, *spec.shape]
    return spec_of(
        shape, spec.elements, lead=spec.lead, shared=spec.shared, padding=padding, bounded=spec.bounded
    )


class _ScanStep:
    """The step that runs a loop on physical tensors."""

    def __init__(
        self,
        builder: Builder,
        routine: Routine,
        constants: int,
        carries: Sequence[Spec],
        shared_items: Sequence[bool],
        length: Dim,
        reverse: bool,
    ) -> None:
        self._kernels = builder.kernels
        self._routine = routine
        self._constants = constants
        self._carries = len(carries)
        self._shared_items = shared_items
        self._length = length
        self._reverse = reverse

    def run(self, frame: RunFrame, tensors: list[Tensor]) -> list[Tensor]:
        kernels, count = self._kernels, self._carries
        constants, rest = tensors[: self._constants], tensors[self._constants :]
        sequences = []
        for tensor, shared in zip(rest[count:], [*self._shared_items, False]):
            sequences.append(tensor if shared else kernels.moved_axis(tensor, 1, 0))
        is_ragged = isinstance(self._length, Expr)
        length = kernels.arrays.shape(sequences[-1])[0] if is_ragged else int(self._length)  # type: ignore[arg-type]

        def step(carries: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            results = self._routine.run(
                frame.sizes, [*constants, *carries, *items[: len(self._shared_items)]]
            )
            if not is_ragged:
                return results[:count], results[count:]
            return _kept(kernels, items[-1], results[:count], carries), results[count:]

        carries, outputs = kernels.arrays.scan(step, rest[:count], sequences, length, self._reverse)
        results = list(carries)
        for tensor, spec in zip(outputs, self._routine.specs[count:]):
            results.append(tensor if spec.shared else kernels.moved_axis(tensor, 0, 1))
        return results
