"""Operations that no rule covers, and those that hand a sample's values to Python.

They run at once on real tensors: through `torch.vmap` if the samples agree in shape, and else one at a time.
"""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from anybatch._exact import Variable
from anybatch.torch._exact._batch_axis import BatchAxes
from anybatch.torch._exact._kernels import crop
from anybatch.torch._exact._nested import flatten, with_leaves
from anybatch.torch._exact._operations import RULES
from anybatch.torch._exact._reader._function_info import SHAPED_BY_DATA, FunctionRole
from anybatch.torch._exact._reader._intercepted import InterceptedCall
from anybatch.torch._exact._reader._per_sample import PerSampleCalls
from anybatch.torch._exact._reader._shared import SharedTensors
from anybatch.torch._exact._stand_ins import (
    NEEDS_NUMBER,
    AliasSet,
    alias_of,
    alias_sets_of,
    from_samples,
    stacked_tensor,
    wrap_size,
    write_variable,
)
from anybatch.torch._exact._tensor_traits import differentiably
from anybatch.torch._exact._tracing import TorchTrace

READS_VALUES = "needs a sample's values in Python"
_MOST_REMEMBERED = 10_000

_vmap_works: dict[Hashable, bool] = {}
_accepted: dict[Hashable, bool] = {}
_batch_axes: dict[Hashable, BatchAxes | None] = {}


def run_without_rule(
    call: InterceptedCall, trace: TorchTrace, shared: SharedTensors, why: str | None = None
) -> Any:
    info = call.info
    if trace.requires_rules:
        trace.fall_back_model(f"has no rule for {info.name}")
    real = [tensor for tensor in call.tensors if alias_of(tensor, trace) is None]
    shared.before(call, real)
    calls = PerSampleCalls(trace, shared, (call.args, call.kwargs))
    device = calls.tensors[0].device if calls.tensors else torch.device("cpu")
    with trace.drawing(device if info.is_noise else None, call.kwargs.get("generator")):
        if not _try_vmap(call, calls, trace):
            calls.loop(info.function)
            has_rule = RULES.get(info.function) is not None
            reason = "has no rule for these arguments" if has_rule else "has no rule"
            trace.report_per_sample(info.name, why or reason)
    calls.narrow_to_compatible(f"gets results of different kinds from {info.name}", integers_are_sizes=True)
    for at in sorted(calls.written):
        variable, alias = calls.variables[at], alias_of(calls.tensors[at], trace)
        if variable is not None and alias is not None:
            column = [operands[at] for operands in calls.operands]
            write_variable(alias, from_samples(trace, column, calls.rows, variable.spec.shape))
    return calls.result(_axes(call, calls))


def run_on_empty(call: InterceptedCall, trace: TorchTrace, shared: SharedTensors) -> Any:
    """For samples of which an operand is empty. That is no fallback to report."""
    notes = len(trace.notes)
    result = run_without_rule(call, trace, shared)
    del trace.notes[notes:]
    return result


def run_on_one_sample(call: InterceptedCall, trace: TorchTrace, shared: SharedTensors) -> Any:
    """A write into a real tensor, once the trace has narrowed to the sample whose turn it is."""
    shared.before(call, [tensor for tensor in call.tensors if alias_of(tensor, trace) is None])
    calls = PerSampleCalls(trace, shared, (call.args, call.kwargs))
    calls.loop(call.info.function)
    return calls.result(_axes(call, calls))


def read_values(call: InterceptedCall, trace: TorchTrace, shared: SharedTensors) -> Any:
    """`item`, `bool`, `numpy` and the like."""
    info = call.info
    if info.role is FunctionRole.EXPORTS:
        trace.narrow([False] * len(trace.rows), READS_VALUES)
    if info.name in ("numpy", "__array__", "__dlpack__", "tolist"):
        trace.axes_known = False
    calls = PerSampleCalls(trace, shared, (call.args, call.kwargs))
    calls.loop(info.function)
    if info.role is FunctionRole.EXPORTS:
        _watch_export(trace, calls)
        return calls.outputs[0]
    reason: str | None = READS_VALUES
    if info.name in ("__int__", "__index__") and not call.tensors[0].is_floating_point():
        reason = NEEDS_NUMBER
    if isinstance(calls.outputs[0], bool):
        on_sizes = all(variable is None or variable.origin == frozenset() for variable in calls.variables)
        reason = None if on_sizes else "branches on the values of a sample"
    calls.narrow_to_compatible(reason, integers_are_sizes=info.name in ("item", "tolist"))
    if info.name == "item" and type(calls.outputs[0]) is int and len(calls.rows) > 1:
        # A symbol even if all are equal, since the next batch will have another number.
        formula = trace.table.formula_for(calls.outputs, calls.rows, calls.candidates())
        return wrap_size(
            trace.table.add(calls.outputs, calls.rows) if type(formula) is int else formula, trace
        )
    return calls.result(None)


def _watch_export(trace: TorchTrace, calls: PerSampleCalls) -> None:
    """NumPy got a copy of the sample. If either is written to, the other should have changed too."""
    alias, copy = alias_of(calls.tensors[0], trace), calls.operands[0][0]
    assert alias is not None
    alias_set = AliasSet(alias.storage.created_at, real=True)
    alias_sets_of(alias)
    alias.storage.alias_sets[alias_set] = 0
    trace.exports.append((copy, copy.clone()))


def _key(call: InterceptedCall, calls: PerSampleCalls) -> Hashable:
    specs = [tensor.shape if v is None else v.spec for tensor, v in zip(calls.tensors, calls.variables)]
    return call.info.function, call.cache_key, *specs


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(table) >= _MOST_REMEMBERED:
        table.clear()
    table[key] = value


def _axes(call: InterceptedCall, calls: PerSampleCalls) -> BatchAxes | None:
    if call.writes_first:
        # Its result is its operand.
        return None
    if call.info.name in SHAPED_BY_DATA and call.info.name != "__getitem__":
        return None
    if call.info.name == "__getitem__" and any(x.dtype == torch.bool for x in calls.tensors[1:]):
        return _axes_before_a_mask(call, calls)
    key = _key(call, calls)
    if _batch_axes.get(key) is None or not call.is_cacheable:
        _remember(_batch_axes, key, calls.batch_axes(call.info.function))
    return _batch_axes[key]


def _axes_before_a_mask(call: InterceptedCall, calls: PerSampleCalls) -> BatchAxes | None:
    """`x[:, mask]` keeps a first axis. What a mask picks is a count, even where that is 1."""
    index, variable = call.args[1], calls.variables[0]
    keeps_first = isinstance(index, tuple) and (index[0] is ... or type(index[0]) is slice)
    if keeps_first and variable is not None and variable.spec.lead == 0:
        return {(): 0}
    return None


def _try_vmap(call: InterceptedCall, calls: PerSampleCalls, trace: TorchTrace) -> bool:
    """Run through `vmap`, if that can batch the function. Returns whether it did."""
    variables: list[Variable] = list(filter(None, calls.variables))
    if call.has_sizes or call.writes_first or call.may_write_any or not call.is_cacheable:
        return False
    key, sizes = _key(call, calls), trace.table.of(calls.rows)
    if not variables or _vmap_works.get(key) is False:
        return False
    if any(len(set(sizes.of_each(length))) > 1 for v in variables for length in v.spec.formulas):
        return False
    operands = []
    with differentiably():
        for tensor, variable in zip(calls.tensors, calls.variables):
            if variable is not None:
                shape = [len(calls.rows), *sizes.shapes(variable.spec.shape)[0].tolist()]
                tensor = crop(stacked_tensor(trace, variable, calls.rows), shape)
                if tensor.requires_grad:
                    # What vmap runs in a function's place may keep an operand that the model then overwrites.
                    tensor = tensor.clone()
            operands.append(tensor)

    def one(*tensors: Tensor) -> Any:
        args, kwargs = call.with_tensors(tensors)
        return call.info.function(*args, **kwargs)

    axes = tuple(None if variable is None else 0 for variable in calls.variables)
    mapped = torch.vmap(one, axes, randomness="different")

    def operands_of(index: int) -> list[Tensor]:
        return [x if axis is None else x[index] for x, axis in zip(operands, axes)]

    if not (call.info.may_draw or _is_accepted(one, operands_of(0), key)):
        return False
    try:
        with trace.without_model_hooks():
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
            calls.outputs.append(with_leaves(result, [column[index] for column in columns]))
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
