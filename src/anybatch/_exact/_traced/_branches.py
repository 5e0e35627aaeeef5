"""A conditional of the trace. If samples can choose differently, all branches run and each sample takes its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from anybatch._exact._ir import Declined, Tensor, respec
from anybatch._exact._traced._builder import Builder
from anybatch._exact._traced._loops import per_sample_spec
from anybatch._exact._traced._operands import Computed, Known, Operand
from anybatch._exact._traced._run_sizes import RunFrame

BranchReader = Callable[[Builder, list[Operand]], Sequence[Operand]]


def switch(
    builder: Builder, index: Operand, branches: Sequence[BranchReader], operands: Sequence[Operand]
) -> list[Operand]:
    """`branches[index](builder, operands)`. The index is an integer without axes."""
    if isinstance(index, Known) and index.shared:
        return list(branches[int(index.numbers.item())](builder, list(operands)))
    index = builder.tensor(index)
    given = [x for x in operands if isinstance(x, Computed)]
    pooled_before = len(builder.pooled_places)
    inners = [builder.nested() for _ in branches]
    results = []
    for inner, branch in zip(inners, branches):
        results.append([inner.tensor(x) for x in branch(inner, inner.inputs_like(operands))])
    specs = []
    for column in zip(*results):
        spec = respec(column[0].spec, bounded=all(x.spec.bounded for x in column))
        specs.append(spec if index.shared and all(x.shared for x in column) else per_sample_spec(spec))
    routines = []
    for inner, own in zip(inners, results):
        routines.append(inner.finish([inner.converted(x, spec) for x, spec in zip(own, specs)]))
    effect = any(routine.effect for routine in routines)
    if not index.shared and (effect or len(builder.pooled_places) > pooled_before):
        raise Declined
    kernels, arrays = builder.kernels, builder.arrays

    def for_all(frame: RunFrame, tensors: list[Tensor]) -> list[Tensor]:
        return arrays.switch(
            tensors[0], [partial(routine.run, frame.sizes) for routine in routines], tensors[1:]
        )

    def for_each(frame: RunFrame, tensors: list[Tensor]) -> list[Tensor]:
        chosen: list[Tensor] = []
        for number, routine in enumerate(routines):
            takes = arrays.elementwise("equal", tensors[0], arrays.asarray(number, tensors[0].dtype))
            inputs = []
            for x, tensor in zip(given, tensors[1:]):
                # The derivative of a branch that a sample does not take may be NaN.
                if not x.shared and x.category == "float":
                    tensor = arrays.where(
                        kernels.column(takes, len(tensor.shape)), tensor, arrays.stop_gradient(tensor)
                    )
                inputs.append(tensor)
            outputs = routine.run(frame.sizes, inputs)
            for place, earlier in enumerate(chosen):
                outputs[place] = arrays.where(
                    kernels.column(takes, len(earlier.shape)), outputs[place], earlier
                )
            chosen = outputs
        return chosen

    outputs = builder.step(for_all if index.shared else for_each, [index, *given], specs, effect=effect)
    return [replace(x, pooled=any(y.pooled for y in column)) for x, column in zip(outputs, zip(*results))]
