"""Operations that no rule covers, and those that hand a sample's values to Python.

They run at once on real tensors: through `torch.vmap` if the samples agree in shape, and otherwise one sample at a
time. Their results become stand-ins again, so the rest of the model stays batched.
"""

import warnings
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
from torch import Tensor

from anybatch._core import Tree
from anybatch.torch._exact._batch_axis import BatchAxes
from anybatch.torch._exact._kernels import crop
from anybatch.torch._exact._nested import flatten, with_leaves
from anybatch.torch._exact._operations import REWRITES, RULES
from anybatch.torch._exact._reader._function_info import SHAPED_BY_DATA, FunctionRole
from anybatch.torch._exact._reader._intercepted import InterceptedCall
from anybatch.torch._exact._reader._per_sample import PerSampleCalls
from anybatch.torch._exact._reader._shared import NOT_FROM_DATA, SharedTensors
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

_CachedValue = TypeVar("_CachedValue")

_vmap_works: dict[Hashable, bool] = {}
_accepted: dict[Hashable, bool] = {}
_batch_axes: dict[Hashable, BatchAxes | None] = {}


def run_without_rule(
    call: InterceptedCall, trace: TorchTrace, shared: SharedTensors, reason: str | None = None
) -> Tree:
    """Run a function for every sample. `reason` replaces the usual words in the report of the fallback."""
    info = call.info
    if trace.requires_rules:
        trace.fall_back_model(f"has no rule for {info.name}")
    calls = _prepare_calls(call, trace, shared)
    noise_device = None
    if info.is_noise:
        noise_device = calls.tensors[0].device if calls.tensors else torch.device("cpu")
    with trace.drawing(noise_device, call.kwargs.get("generator")):
        if not _try_vmap(call, calls, trace):
            calls.loop(info.function)
            if reason is None:
                has_rule = RULES.get(info.function) is not None or info.function in REWRITES
                reason = "has no rule for these arguments" if has_rule else "has no rule"
            trace.report_per_sample(info.name, reason)
    calls.narrow_to_compatible(f"gets results of different kinds from {info.name}", integers_are_sizes=True)

    for index in sorted(calls.written):
        variable = calls.variables[index]
        alias = alias_of(calls.tensors[index], trace)
        if variable is not None and alias is not None:
            edited = [operands[index] for operands in calls.operands]
            write_variable(alias, from_samples(trace, edited, calls.rows, variable.spec.shape))
    return calls.result(_result_axes(call, calls))


def run_on_empty(call: InterceptedCall, trace: TorchTrace, shared: SharedTensors) -> Tree:
    """Run a function whose operand is empty for these samples. No work is lost, so no fallback is reported."""
    note_count = len(trace.notes)
    result = run_without_rule(call, trace, shared)
    del trace.notes[note_count:]
    return result


def run_on_one_sample(call: InterceptedCall, trace: TorchTrace, shared: SharedTensors) -> Tree:
    """Write into a real tensor, once the trace has narrowed to the sample whose turn it is."""
    calls = _prepare_calls(call, trace, shared)
    calls.loop(call.info.function)
    return calls.result(_result_axes(call, calls))


def _prepare_calls(call: InterceptedCall, trace: TorchTrace, shared: SharedTensors) -> PerSampleCalls:
    real_tensors = [tensor for tensor in call.tensors if alias_of(tensor, trace) is None]
    shared.prepare_for(call, real_tensors)
    return PerSampleCalls(trace, shared, (call.args, call.kwargs))


def read_values(call: InterceptedCall, trace: TorchTrace, shared: SharedTensors) -> Tree:
    """`item`, `bool`, `numpy` and the like. The trace narrows to the samples that can share the result."""
    info = call.info
    if info.role is FunctionRole.EXPORTS:
        trace.narrow_to_first(READS_VALUES)
    if info.name in ("numpy", "__array__", "__dlpack__", "tolist"):
        trace.axes_known = False
    calls = PerSampleCalls(trace, shared, (call.args, call.kwargs))
    calls.loop(info.function)
    if info.role is FunctionRole.EXPORTS:
        _watch_export(trace, calls)
        return calls.outputs[0]

    reason = _reason_for_narrowing(call, calls)
    calls.narrow_to_compatible(reason, integers_are_sizes=info.name in ("item", "tolist"))
    if info.name == "item" and type(calls.outputs[0]) is int and len(calls.rows) > 1:
        formula = trace.table.formula_for(calls.outputs, calls.rows, calls.candidates())
        if type(formula) is int:
            # It becomes a symbol even if all samples agree, since the next batch will have another number.
            formula = trace.table.add(calls.outputs, calls.rows)
        return wrap_size(formula, trace)
    return calls.result(None)


def _reason_for_narrowing(call: InterceptedCall, calls: PerSampleCalls) -> str | None:
    """What to report if the values that Python has read differ between samples."""
    if isinstance(calls.outputs[0], bool):
        depends_on_sizes_alone = all(
            variable.origin == NOT_FROM_DATA for variable in calls.stand_in_variables
        )
        return None if depends_on_sizes_alone else "branches on the values of a sample"
    if call.info.name in ("__int__", "__index__") and not call.tensors[0].is_floating_point():
        return NEEDS_NUMBER
    return READS_VALUES


def _watch_export(trace: TorchTrace, calls: PerSampleCalls) -> None:
    """NumPy got a copy of the sample. A later write to either one must be noticed, as the other misses it."""
    alias = alias_of(calls.tensors[0], trace)
    assert alias is not None
    # The storage also needs a set of its own, for the views that are taken later.
    alias_sets_of(alias)
    alias.storage.alias_sets[AliasSet(alias.storage.created_at, real=True)] = 0
    exported = calls.operands[0][0]
    trace.exports.append((exported, exported.clone()))


def _cache_key(call: InterceptedCall, calls: PerSampleCalls) -> Hashable:
    key: list[Hashable] = [call.info.function, call.cache_key]
    for tensor, variable in zip(calls.tensors, calls.variables):
        key.append(tensor.shape if variable is None else variable.spec)
    return tuple(key)


def _store(table: dict[Hashable, _CachedValue], key: Hashable, value: _CachedValue) -> None:
    if len(table) >= _MOST_REMEMBERED:
        table.clear()
    table[key] = value


def _result_axes(call: InterceptedCall, calls: PerSampleCalls) -> BatchAxes | None:
    if call.writes_first:
        # Its result is its operand.
        return None
    if call.info.name in SHAPED_BY_DATA and call.info.name != "__getitem__":
        return None
    if call.info.name == "__getitem__" and any(x.dtype == torch.bool for x in calls.tensors[1:]):
        return _axes_before_a_mask(call, calls)
    key = _cache_key(call, calls)
    if _batch_axes.get(key) is None or not call.is_cacheable:
        _store(_batch_axes, key, calls.batch_axes(call.info.function))
    return _batch_axes[key]


def _axes_before_a_mask(call: InterceptedCall, calls: PerSampleCalls) -> BatchAxes | None:
    """`x[:, mask]` keeps a first axis. What a mask picks is a count, even where that is 1."""
    index, variable = call.args[1], calls.variables[0]
    keeps_first = isinstance(index, tuple) and (index[0] is ... or type(index[0]) is slice)
    if keeps_first and variable is not None and variable.spec.axis_offset == 0:
        return {(): 0}
    return None


def _try_vmap(call: InterceptedCall, calls: PerSampleCalls, trace: TorchTrace) -> bool:
    """Run the function through `vmap`, if that can batch it. Returns whether it did."""
    if call.has_sizes or call.writes_first or call.may_write_any or not call.is_cacheable:
        return False
    key = _cache_key(call, calls)
    if not calls.stand_in_variables or _vmap_works.get(key) is False:
        return False
    if not _have_equal_shapes(calls, trace):
        return False
    operands = _stacked_operands(calls, trace)
    in_dims = tuple(None if variable is None else 0 for variable in calls.variables)

    def run_one(*tensors: Tensor) -> Tree:
        args, kwargs = call.with_tensors(tensors)
        return call.info.function(*args, **kwargs)

    def operands_of(index: int) -> list[Tensor]:
        return [x if in_dim is None else x[index] for x, in_dim in zip(operands, in_dims)]

    mapped = torch.vmap(run_one, in_dims, randomness="different")
    if not (call.info.may_draw or _is_accepted(run_one, operands_of(0), key)):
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
        # A function that vmap has batched before may only have failed on these values.
        _store(_vmap_works, key, _vmap_works.get(key, False))
        return False
    _store(_vmap_works, key, True)
    with differentiably():
        columns = [tensor.unbind() for tensor in flatten(result)]
        for index in range(len(calls.rows)):
            calls.outputs.append(with_leaves(result, [column[index] for column in columns]))
            calls.operands.append(operands_of(index))
    return True


def _have_equal_shapes(calls: PerSampleCalls, trace: TorchTrace) -> bool:
    sizes = trace.table.of(calls.rows)
    for variable in calls.stand_in_variables:
        for length in variable.spec.formulas:
            if len(set(sizes.of_each(length))) > 1:
                return False
    return True


def _stacked_operands(calls: PerSampleCalls, trace: TorchTrace) -> list[Tensor]:
    """Each stand-in as `[samples, *shape]` without padding, and each real tensor as it is."""
    sizes = trace.table.of(calls.rows)
    operands = []
    with differentiably():
        for tensor, variable in zip(calls.tensors, calls.variables):
            if variable is not None:
                sample_shape = sizes.shapes(variable.spec.shape)[0].tolist()
                tensor = crop(stacked_tensor(trace, variable, calls.rows), [len(calls.rows), *sample_shape])
                if tensor.requires_grad:
                    # What vmap runs in a function's place may save an operand that the model then overwrites.
                    tensor = tensor.clone()
            operands.append(tensor)
    return operands


def _is_accepted(function: Callable[..., Tree], sample: list[Tensor], key: Hashable) -> bool:
    """Whether PyTorch takes one sample of these shapes. `vmap` leaves out some of its checks."""
    key = key, *[tensor.shape for tensor in sample]
    if key not in _accepted:
        try:
            with torch.no_grad():
                function(*sample)
        except Exception:
            return False
        _store(_accepted, key, True)
    return True
