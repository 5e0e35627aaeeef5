"""A conditional of the trace, such as `lax.cond` or `tf.cond`.

If all samples share the index, one branch runs, as in the model. If samples can choose differently, all branches run on
the whole batch, and each sample takes its rows from its own. A branch then must have no effect and no batch statistics.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from anybatch._exact._ir import Spec, Tensor, Unsupported, respec
from anybatch._exact._traced._builder import Builder
from anybatch._exact._traced._kernels import Kernels
from anybatch._exact._traced._loops import per_sample_spec
from anybatch._exact._traced._operands import Computed, Known, Operand
from anybatch._exact._traced._routine import Routine
from anybatch._exact._traced._run_sizes import RunFrame

BranchReader = Callable[[Builder, list[Operand]], Sequence[Operand]]


def switch(
    builder: Builder, index: Operand, branches: Sequence[BranchReader], operands: Sequence[Operand]
) -> list[Operand]:
    """`branches[index](builder, operands)`. The index is an integer without axes."""
    if isinstance(index, Known) and index.shared:
        chosen = branches[int(index.numbers.item())]
        return list(chosen(builder, list(operands)))
    index = builder.tensor(index)
    computed = [x for x in operands if isinstance(x, Computed)]
    pooled_before = len(builder.pooled_places)
    inners = [builder.nested() for _ in branches]
    results = []
    for inner, branch in zip(inners, branches):
        results.append([inner.tensor(x) for x in branch(inner, inner.inputs_like(operands))])

    # Every branch must give each result in the same spec.
    alternatives = list(zip(*results))
    specs = [_common_spec(same_result, index) for same_result in alternatives]
    routines = []
    for inner, own in zip(inners, results):
        routines.append(inner.finish([inner.converted(x, spec) for x, spec in zip(own, specs)]))
    effect = any(routine.effect for routine in routines)
    if not index.shared and (effect or len(builder.pooled_places) > pooled_before):
        raise Unsupported

    if index.shared:
        run = partial(_run_one, builder.kernels, routines)
    else:
        run = partial(_run_all, builder.kernels, routines, computed)
    outputs: list[Operand] = []
    for x, same_result in zip(builder.step(run, [index, *computed], specs, effect=effect), alternatives):
        outputs.append(replace(x, pooled=any(result.pooled for result in same_result)))
    return outputs


def _common_spec(results: Sequence[Computed], index: Computed) -> Spec:
    spec = respec(results[0].spec, bounded=all(x.spec.bounded for x in results))
    if index.shared and all(x.shared for x in results):
        return spec
    return per_sample_spec(spec)


def _run_one(
    kernels: Kernels, routines: Sequence[Routine], frame: RunFrame, tensors: list[Tensor]
) -> list[Tensor]:
    index, *operands = tensors
    branches = [partial(routine.run, frame.sizes) for routine in routines]
    return kernels.arrays.switch(index, branches, operands)


def _run_all(
    kernels: Kernels,
    routines: Sequence[Routine],
    operands: Sequence[Computed],
    frame: RunFrame,
    tensors: list[Tensor],
) -> list[Tensor]:
    arrays = kernels.arrays
    index = tensors[0]
    chosen: list[Tensor] = []
    for number, routine in enumerate(routines):
        takes_branch = arrays.elementwise("equal", index, arrays.asarray(number, index.dtype))
        inputs = []
        for x, tensor in zip(operands, tensors[1:]):
            # The derivative of a branch that a sample does not take may be NaN.
            if not x.shared and x.category == "float":
                rows = kernels.column(takes_branch, len(tensor.shape))
                tensor = arrays.where(rows, tensor, arrays.stop_gradient(tensor))
            inputs.append(tensor)
        outputs = routine.run(frame.sizes, inputs)
        for position, earlier in enumerate(chosen):
            rows = kernels.column(takes_branch, len(earlier.shape))
            outputs[position] = arrays.where(rows, outputs[position], earlier)
        chosen = outputs
    return chosen
