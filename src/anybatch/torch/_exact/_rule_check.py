"""Comparing the first use of a user's rule with one sample run alone, which catches most wrong rules."""

import torch
from torch import Tensor

from anybatch._exact import Variable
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
    trace.force([*operands, *results])
    rows = trace.rows[smallest : smallest + 1]
    tensors = [v.cell.tensor if v.spec.shared else samples_of(trace, v, rows)[0] for v in operands]
    args, kwargs = request.holding(tensors)
    with torch.no_grad():
        plan.checked = _agree(samples_of(trace, results[0], rows)[0], request.about.function(*args, **kwargs))
    if not plan.checked:
        plan.lowering = None
    return plan.checked


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Whether two results differ by no more than another order of summation explains."""
    if found.dtype != expected.dtype or found.shape != expected.shape:
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        # A near tie may fall the other way.
        return int((found != expected).sum()) <= expected.numel() // 50
    finite = expected.isfinite()
    if not finite.any():
        return True
    is_coarse = expected.element_size() < 4 or torch.is_autocast_enabled(expected.device.type)
    # GPUs multiply float32 with a 10-bit mantissa by default.
    tolerance = 0.1 if is_coarse else 1e-3 if expected.is_cpu else 2e-2
    scale = float(expected[finite].abs().max())
    return float((found - expected)[finite].abs().max()) <= tolerance * max(scale, 1e-3)
