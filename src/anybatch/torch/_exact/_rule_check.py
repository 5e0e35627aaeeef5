"""Comparing the first use of a user's rule with one sample run alone, which catches most wrong rules."""

import torch

from anybatch._exact import Variable
from anybatch.torch._exact._backend import is_close
from anybatch.torch._exact._rehearsal import Plan
from anybatch.torch._exact._request import Request
from anybatch.torch._exact._samples import samples_of
from anybatch.torch._exact._shared import SharedTensors
from anybatch.torch._exact._trace import Trace

WRONG_RULE = "has a rule that gives a sample another result in the batch than alone"


def agrees_with_one_sample(
    request: Request, plan: Plan, results: list[Variable], trace: Trace, shared: SharedTensors
) -> bool:
    """Try the sample with the most padding. A plan that fails loses its lowering."""
    operands = [shared.variable(tensor) for tensor in request.tensors]
    sizes, shape = trace.table.of(trace.rows), operands[0].spec.shape
    shapes = sizes.shapes(shape)
    smallest = int(shapes.prod(axis=1).argmin())
    if plan.draws or request.has_sizes or shapes[smallest].tolist() == [sizes.padded(n) for n in shape]:
        return True
    trace.force(operands)
    # On another route the rule might meet no padding.
    route, trace.graph.route = trace.graph.route, "padded"
    try:
        trace.force(results)
    finally:
        trace.graph.route = route
    rows = trace.rows[smallest : smallest + 1]
    tensors = [v.cell.tensor if v.spec.shared else samples_of(trace, v, rows)[0] for v in operands]
    args, kwargs = request.holding(tensors)
    with torch.no_grad():
        plan.checked = is_close(
            samples_of(trace, results[0], rows)[0], request.about.function(*args, **kwargs)
        )
    if not plan.checked:
        plan.lowering = None
    return plan.checked
