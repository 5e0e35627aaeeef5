"""Operations that no rule covers, and those that hand a sample's values to Python.

They run at once on real tensors: through `torch.vmap` if the samples agree in shape, and else one at a time.
"""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from anybatch._exact import Variable
from anybatch.torch._exact._aliases import Family, alias_of, families_of, write
from anybatch.torch._exact._backend import differentiably
from anybatch.torch._exact._batch_axis import Axes
from anybatch.torch._exact._functions import SHAPED_BY_DATA, Role
from anybatch.torch._exact._kernels import crop
from anybatch.torch._exact._nested import flatten, refill
from anybatch.torch._exact._operations import RULES
from anybatch.torch._exact._request import Request
from anybatch.torch._exact._samples import PerSample, from_samples, stacked
from anybatch.torch._exact._shared import SharedTensors
from anybatch.torch._exact._size_stand_ins import NEEDS_NUMBER, expose
from anybatch.torch._exact._trace import Trace

READS_VALUES = "needs a sample's values in Python"
_MOST_REMEMBERED = 10_000

_vmap_works: dict[Hashable, bool] = {}
_accepted: dict[Hashable, bool] = {}
_batch_axes: dict[Hashable, Axes | None] = {}


def run_without_rule(request: Request, trace: Trace, shared: SharedTensors, why: str | None = None) -> Any:
    about = request.about
    if trace.on_trial:
        trace.fail(f"has no rule for {about.name}")
    real = [tensor for tensor in request.tensors if alias_of(tensor, trace) is None]
    shared.before(request, real)
    calls = PerSample(trace, shared, (request.args, request.kwargs))
    device = calls.tensors[0].device if calls.tensors else torch.device("cpu")
    with trace.drawing(device if about.is_noise else None, request.kwargs.get("generator")):
        if not _vectorised(request, calls, trace):
            calls.loop(about.function)
            has_rule = RULES.get(about.function) is not None
            reason = "has no rule for these arguments" if has_rule else "has no rule"
            trace.note(about.name, why or reason)
    calls.keep_alike(f"gets results of different kinds from {about.name}", integers_are_sizes=True)
    for at in sorted(calls.written):
        variable, alias = calls.variables[at], alias_of(calls.tensors[at], trace)
        if variable is not None and alias is not None:
            column = [operands[at] for operands in calls.operands]
            write(alias, from_samples(trace, column, calls.rows, variable.spec.shape))
    return calls.result(_axes(request, calls))


def run_on_empty(request: Request, trace: Trace, shared: SharedTensors) -> Any:
    """For samples of which an operand is empty. That is no fallback to report."""
    notes = len(trace.notes)
    result = run_without_rule(request, trace, shared)
    del trace.notes[notes:]
    return result


def run_on_one_sample(request: Request, trace: Trace, shared: SharedTensors) -> Any:
    """A write into a real tensor, once the trace has narrowed to the sample whose turn it is."""
    shared.before(request, [tensor for tensor in request.tensors if alias_of(tensor, trace) is None])
    calls = PerSample(trace, shared, (request.args, request.kwargs))
    calls.loop(request.about.function)
    return calls.result(_axes(request, calls))


def read_values(request: Request, trace: Trace, shared: SharedTensors) -> Any:
    """`item`, `bool`, `numpy` and the like."""
    about = request.about
    if about.role is Role.EXPORTS:
        trace.narrow([False] * len(trace.rows), READS_VALUES)
    if about.name in ("numpy", "__array__", "__dlpack__", "tolist"):
        trace.axes_known = False
    calls = PerSample(trace, shared, (request.args, request.kwargs))
    calls.loop(about.function)
    if about.role is Role.EXPORTS:
        _watch_export(trace, calls)
        return calls.outputs[0]
    reason: str | None = READS_VALUES
    if about.name in ("__int__", "__index__") and not request.tensors[0].is_floating_point():
        reason = NEEDS_NUMBER
    if isinstance(calls.outputs[0], bool):
        on_sizes = all(variable is None or variable.origin == frozenset() for variable in calls.variables)
        reason = None if on_sizes else "branches on the values of a sample"
    calls.keep_alike(reason, integers_are_sizes=about.name in ("item", "tolist"))
    if about.name == "item" and type(calls.outputs[0]) is int and len(calls.rows) > 1:
        # A symbol even if all are equal, since the next batch will have another number.
        formula = trace.table.formula_for(calls.outputs, calls.rows, calls.candidates())
        return expose(trace.table.add(calls.outputs, calls.rows) if type(formula) is int else formula, trace)
    return calls.result(None)


def _watch_export(trace: Trace, calls: PerSample) -> None:
    """NumPy got a copy of the sample. If either is written to, the other should have changed too."""
    alias, copy = alias_of(calls.tensors[0], trace), calls.operands[0][0]
    assert alias is not None
    family = Family(alias.storage.born, real=True)
    families_of(alias)
    alias.storage.families[family] = 0
    trace.exports.append((copy, copy.clone()))


def _key(request: Request, calls: PerSample) -> Hashable:
    specs = [tensor.shape if v is None else v.spec for tensor, v in zip(calls.tensors, calls.variables)]
    return request.about.function, request.outline, *specs


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(table) >= _MOST_REMEMBERED:
        table.clear()
    table[key] = value


def _axes(request: Request, calls: PerSample) -> Axes | None:
    if request.writes_first:
        # Its result is its operand.
        return None
    if request.about.name in SHAPED_BY_DATA and request.about.name != "__getitem__":
        return None
    if request.about.name == "__getitem__" and any(x.dtype == torch.bool for x in calls.tensors[1:]):
        return _axes_before_a_mask(request, calls)
    key = _key(request, calls)
    if _batch_axes.get(key) is None or not request.is_cacheable:
        _remember(_batch_axes, key, calls.batch_axes(request.about.function))
    return _batch_axes[key]


def _axes_before_a_mask(request: Request, calls: PerSample) -> Axes | None:
    """`x[:, mask]` keeps a first axis. What a mask picks is a count, even where that is 1."""
    index, variable = request.args[1], calls.variables[0]
    keeps_first = isinstance(index, tuple) and (index[0] is ... or type(index[0]) is slice)
    if keeps_first and variable is not None and variable.spec.lead == 0:
        return {(): 0}
    return None


def _vectorised(request: Request, calls: PerSample, trace: Trace) -> bool:
    """Run through `vmap`, if that can batch the function. Returns whether it did."""
    variables: list[Variable] = list(filter(None, calls.variables))
    if request.has_sizes or request.writes_first or request.may_write_any or not request.is_cacheable:
        return False
    key, sizes = _key(request, calls), trace.table.of(calls.rows)
    if not variables or _vmap_works.get(key) is False:
        return False
    if any(len(set(sizes.of_each(length))) > 1 for v in variables for length in v.spec.formulas):
        return False
    operands = []
    with differentiably():
        for tensor, variable in zip(calls.tensors, calls.variables):
            if variable is not None:
                shape = [len(calls.rows), *sizes.shapes(variable.spec.shape)[0].tolist()]
                tensor = crop(stacked(trace, variable, calls.rows), shape)
                if tensor.requires_grad:
                    # What vmap runs in a function's place may keep an operand that the model then overwrites.
                    tensor = tensor.clone()
            operands.append(tensor)

    def one(*tensors: Tensor) -> Any:
        args, kwargs = request.holding(tensors)
        return request.about.function(*args, **kwargs)

    axes = tuple(None if variable is None else 0 for variable in calls.variables)
    mapped = torch.vmap(one, axes, randomness="different")

    def operands_of(index: int) -> list[Tensor]:
        return [x if axis is None else x[index] for x, axis in zip(operands, axes)]

    if not (request.about.may_draw or _is_accepted(one, operands_of(0), key)):
        return False
    try:
        with trace.unhooked():
            if key in _vmap_works:
                result = mapped(*operands)
            else:
                # vmap warns where it would loop, and raises where the shape depends on the data.
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", "There is a performance drop")
                    result = mapped(*operands)
    except Exception:
        _remember(_vmap_works, key, _vmap_works.get(key, False))
        return False
    _remember(_vmap_works, key, True)
    with differentiably():
        columns = [tensor.unbind() for tensor in flatten(result)]
        for index in range(len(calls.rows)):
            calls.outputs.append(refill(result, [column[index] for column in columns]))
            calls.operands.append(operands_of(index))
    return True


def _is_accepted(function: Callable[..., Any], sample: list[Tensor], key: Hashable) -> bool:
    """Whether PyTorch takes one sample of these shapes. `vmap` leaves out some of its checks."""
    key = key, *[tensor.shape for tensor in sample]
    if key not in _accepted:
        try:
            with torch.no_grad():
                function(*sample)
        except Exception:
            return False
        _remember(_accepted, key, True)
    return True
