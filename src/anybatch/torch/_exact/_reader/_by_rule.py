"""Adding an operation to the graph by its rule, and giving the model stand-ins for the results."""

import inspect
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch._exact import Lowering, Spec, Variable, lower_plainly, respec
from anybatch.torch._exact._backend import TorchMode
from anybatch.torch._exact._checkpoints import kernel_choices
from anybatch.torch._exact._internals import is_batch_norm
from anybatch.torch._exact._nested import with_leaves
from anybatch.torch._exact._reader._batch_norm import SyncPoints
from anybatch.torch._exact._reader._intercepted import InterceptedCall
from anybatch.torch._exact._reader._no_rule import run_without_rule
from anybatch.torch._exact._reader._plans import OperationPlan, plan_for
from anybatch.torch._exact._reader._scalar_draws import RandomDraw, draw_scalars
from anybatch.torch._exact._reader._shared import NOT_FROM_DATA, SharedTensors
from anybatch.torch._exact._stand_ins import (
    ALIAS,
    ViewStep,
    alias_of,
    alias_sets_of,
    make_stand_in,
    may_overlap,
    may_share,
    read_variable,
    rebind,
    samples_of,
    write_variable,
)
from anybatch.torch._exact._tensor_traits import TorchTraits, address_of, is_close, traits_of
from anybatch.torch._exact._tracing import TorchTrace, batch_norm_error

_BATCH_NORM = inspect.signature(F.batch_norm)
_CHOOSE_A_KERNEL = frozenset(["scaled_dot_product_attention", "lstm", "gru", "rnn_tanh", "rnn_relu"])
_NOT_ONE_TO_ONE = frozenset(["expand", "broadcast_to", "unfold", "conj"])


class RuleApplier:
    def __init__(self, trace: TorchTrace, shared: SharedTensors, sync_points: SyncPoints) -> None:
        self._trace, self._shared, self._sync_points = trace, shared, sync_points

    def run(self, call: InterceptedCall) -> Any:
        trace, shared, info = self._trace, self._shared, call.info
        operands = [shared.variable(tensor) for tensor in call.tensors]
        if info.function is F.batch_norm and (arguments := self.batch_statistics(call)):
            return self._batch_norm(call, operands, arguments)
        plan = plan_for(call, operands, trace)
        if plan.lowering is None:
            if not (call.has_stand_ins or info.is_noise or info.drops_out):
                return shared.run(call)
            return run_without_rule(call, trace, shared, None if plan.checked else WRONG_RULE)
        if not plan.lowering.results:
            assert plan.returns is not None
            return call.tensors[plan.returns]
        add = self._draw if plan.draws else self._add
        results = add(call, plan.lowering, operands)
        if not plan.checked and not agrees_with_one_sample(call, plan, results, trace, shared):
            return run_without_rule(call, trace, shared, WRONG_RULE)
        if info.name in _CHOOSE_A_KERNEL and kernel_choices() != trace.kernel_choices:
            # The model has chosen kernels for a block, and this must run inside it.
            trace.force(results)
        return self._wrap_results(call, plan, results)

    def draw_scalar(self, call: InterceptedCall) -> Tensor:
        """A number such as `torch.rand(())`."""
        trace, key = self._trace, (call.info.function, call.cache_key)
        results = self._sync_points.earlier_noise(key)
        if results is None:
            results = [draw_scalars(call, trace)]
            self._sync_points.add_noise(key, results)
        else:
            trace.draw_index += 1
        return make_stand_in(trace, results[0])

    def require_grad(self, tensor: Tensor, requires_grad: bool = True) -> Tensor:
        """`requires_grad_`, which Transformers calls on frozen embeddings for checkpointing."""
        trace, alias = self._trace, tensor.__dict__[ALIAS]
        variable = read_variable(alias)
        if traits_of(variable.spec).requires_grad != requires_grad:
            if not requires_grad or not tensor.is_floating_point():
                trace.fall_back_model("uses requires_grad_")
            lowering = _requiring_grad(variable.spec, trace.backend.mode())
            (leaf,) = trace.graph.add(lowering, [variable], trace.scope)
            twin = make_stand_in(trace, leaf)
            may_share(twin, alias_sets_of(alias))
            rebind(tensor, twin)
            tensor.requires_grad_()
        return tensor

    def _add(self, call: InterceptedCall, lowering: Lowering, operands: list[Variable]) -> list[Variable]:
        results = self._trace.graph.add(lowering, operands, self._trace.scope)
        origin = NOT_FROM_DATA
        for operand in operands:
            if operand.origin is None:
                return results
            origin |= operand.origin
        for result in results:
            result.origin = origin
        return results

    def _draw(self, call: InterceptedCall, lowering: Lowering, operands: list[Variable]) -> list[Variable]:
        trace, key = self._trace, (call.info.function, *[spec.elements for spec in lowering.specs])
        results = self._sync_points.earlier_noise(key)
        if results is not None:
            return results
        device = lowering.specs[0].elements.device
        if call.info.is_noise:
            trace.force(operands)
            with trace.drawing(device, call.kwargs.get("generator")):
                results = self._add(call, lowering, operands)
                trace.force(results, counts=False)
        else:
            trace.will_draw(device)
            results = self._add(call, lowering, operands)
        for result in results:
            if result.origin is not None:
                result.origin |= {RandomDraw(result, trace.evaluations, is_scalar=False)}
        self._sync_points.add_noise(key, results)
        return results

    def _wrap_results(self, call: InterceptedCall, plan: OperationPlan, results: list[Variable]) -> Any:
        if plan.writes is not None:
            self._overwrite(call.tensors[0], results[0])
            return None if plan.returns is None else call.tensors[0]
        tensors = []
        for place, (variable, base) in enumerate(zip(results, plan.bases)):
            if base is None:
                tensors.append(make_stand_in(self._trace, variable))
            else:
                tensors.append(self._view(call, plan, variable, call.tensors[base], place))
        return tensors[0] if plan.structure is Tensor else with_leaves(plan.structure, tensors)

    def _overwrite(self, tensor: Tensor, variable: Variable) -> None:
        alias = alias_of(tensor, self._trace)
        if alias is None:
            self._trace.fall_back_model("overwrites a tensor that all samples share")
        write_variable(alias, variable)
        if traits_of(variable.spec).requires_grad and not tensor.requires_grad:
            tensor.requires_grad_()

    def _view(
        self, call: InterceptedCall, plan: OperationPlan, variable: Variable, base: Tensor, place: int
    ) -> Tensor:
        trace, name = self._trace, call.info.name
        alias = alias_of(base, trace)
        writable = name not in _NOT_ONE_TO_ONE and base.dtype == variable.spec.elements.dtype
        is_one_operand = len(call.tensors) == 1 and call.args and call.args[0] is base
        if alias is None or plan.may_copy or not is_one_operand:
            result = make_stand_in(trace, variable)
            overlaps = not writable or (alias is not None and may_overlap(alias))
            may_share(result, self._shared.alias_sets(base), overlaps=overlaps and name != "contiguous")
            return result
        args, kwargs = call.with_tensors([None]) if call.needs_copy else (call.args, call.kwargs)
        gradients = torch.is_grad_enabled() and name not in ("detach", "data")
        view = ViewStep(call.info.function, name, (tuple(args[1:]), kwargs), place, gradients, writable)
        return make_stand_in(trace, variable, alias, view)

    def batch_statistics(self, call: InterceptedCall) -> tuple[Any, ...] | None:
        """The arguments after the input, if this `batch_norm` takes statistics over the batch."""
        if not (call.kwargs.get("training") or (len(call.args) > 5 and call.args[5])):
            return None
        bound = _BATCH_NORM.bind(*call.args, **call.kwargs)
        bound.apply_defaults()
        arguments = tuple(bound.arguments.values())[1:]
        module, running_mean = self._trace.module_stack[-1].module, arguments[0]
        tracks = running_mean is not None and alias_of(running_mean, self._trace) is None
        tracks = tracks and self._shared.is_older_than_the_call(running_mean)
        # Elsewhere the function is a way to normalise one sample.
        return arguments if module.training and (tracks or is_batch_norm(module)) else None

    def _batch_norm(
        self, call: InterceptedCall, operands: list[Variable], arguments: tuple[Any, ...]
    ) -> Tensor:
        trace = self._trace
        point = self._sync_points.next_batch_norm(id(trace.module_stack[-1].module))
        if point.whole is not None:
            self._sync_points.expect_same_input(point, operands[0])
        elif not point.parts:
            plan = plan_for(call, operands, trace, pools=True)
            if plan.lowering is not None and trace.rows == trace.table.rows:
                point.input, point.whole = operands[0], self._add(call, plan.lowering, operands)
        if point.whole is None and not all(operand.spec.shared for operand in operands[1:]):
            trace.stop(batch_norm_error("gives it weights of each sample's own, on different paths"))
        point.statistics = [address_of(tensor) for tensor in arguments[:2] if tensor is not None]
        trace.shared_writes.update(point.statistics)
        if point.whole is not None:
            return make_stand_in(trace, point.whole[0])
        return make_stand_in(trace, self._sync_points.leave_at(point, operands[0], arguments))


@lru_cache(maxsize=256)
def _requiring_grad(spec: Spec, mode: TorchMode) -> Lowering:
    result = respec(spec, traits=TorchTraits(requires_grad=True, contiguous=False))
    return lower_plainly(lambda tape, value: tape.emit(_new_leaf, value.slot), spec, result, mode)


def _new_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


WRONG_RULE = "has a rule that gives a sample another result in the batch than alone"


def agrees_with_one_sample(
    call: InterceptedCall,
    plan: OperationPlan,
    results: list[Variable],
    trace: TorchTrace,
    shared: SharedTensors,
) -> bool:
    """Try the sample with the most padding. A plan that fails loses its lowering."""
    operands = [shared.variable(tensor) for tensor in call.tensors]
    sizes, shape = trace.table.of(trace.rows), operands[0].spec.shape
    shapes = sizes.shapes(shape)
    smallest = int(shapes.prod(axis=1).argmin())
    if plan.draws or call.has_sizes or shapes[smallest].tolist() == [sizes.padded(n) for n in shape]:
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
    args, kwargs = call.with_tensors(tensors)
    with torch.no_grad():
        plan.checked = is_close(samples_of(trace, results[0], rows)[0], call.info.function(*args, **kwargs))
    if not plan.checked:
        plan.lowering = None
    return plan.checked
