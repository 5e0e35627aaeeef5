"""Adding an operation to the graph by its rule, and giving the model stand-ins for the results.

The first use of a rule from `register_rule` is compared with one sample run alone, which catches most wrong rules.
"""

import inspect
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch._core import Tree
from anybatch._exact import Lowering, Spec, Variable, lower_unary, respec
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
"""Views through which a write would not reach each element of the base once, and as it is."""

_TRAINING_POSITION = list(_BATCH_NORM.parameters).index("training")

_WRONG_RULE = "has a rule that gives a sample another result in the batch than alone"


class RuleApplier:
    def __init__(self, trace: TorchTrace, shared: SharedTensors, sync_points: SyncPoints) -> None:
        self._trace = trace
        self._shared = shared
        self._sync_points = sync_points

    def run(self, call: InterceptedCall) -> Tree:
        """What the model gets back for a call. If no rule covers its arguments, it runs for each sample."""
        trace, shared, info = self._trace, self._shared, call.info
        operands = [shared.variable(tensor) for tensor in call.tensors]
        if info.function is F.batch_norm:
            arguments = self.batch_norm_arguments(call)
            if arguments is not None:
                return self._batch_norm(call, operands, arguments)

        plan = plan_for(call, operands, trace)
        if plan.lowering is None:
            if not (call.has_stand_ins or info.is_noise or info.drops_out):
                return shared.run(call)
            return run_without_rule(call, trace, shared, None if plan.checked else _WRONG_RULE)
        if not plan.lowering.results:
            assert plan.returns is not None
            return call.tensors[plan.returns]

        if plan.draws:
            results = self._add_random(call, plan.lowering, operands)
        else:
            results = self._add(plan.lowering, operands)
        if not plan.checked and not _agrees_with_one_sample(call, plan, results, trace, shared):
            return run_without_rule(call, trace, shared, _WRONG_RULE)
        if info.name in _CHOOSE_A_KERNEL and kernel_choices() != trace.kernel_choices:
            # The model has chosen kernels for a block, and this must run inside it.
            trace.force(results)
        return self._wrap_results(call, plan, results)

    def draw_scalar(self, call: InterceptedCall) -> Tensor:
        """A stand-in for a single random number, such as `torch.rand(())`."""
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
            lowering = _new_leaf_lowering(variable.spec, trace.backend.mode())
            (leaf,) = trace.graph.add(lowering, [variable], trace.scope)
            leaf_stand_in = make_stand_in(trace, leaf)
            may_share(leaf_stand_in, alias_sets_of(alias))
            rebind(tensor, leaf_stand_in)
            tensor.requires_grad_()
        return tensor

    def _add(self, lowering: Lowering, operands: list[Variable]) -> list[Variable]:
        """Add an operation to the graph. Its results inherit the origins of its operands."""
        results = self._trace.graph.add(lowering, operands, self._trace.scope)
        origin = NOT_FROM_DATA
        for operand in operands:
            if operand.origin is None:
                return results
            origin |= operand.origin
        for result in results:
            result.origin = origin
        return results

    def _add_random(
        self, call: InterceptedCall, lowering: Lowering, operands: list[Variable]
    ) -> list[Variable]:
        """Noise is drawn now, and dropout is deferred. A later run for other samples reuses the result."""
        trace = self._trace
        key = (call.info.function, *[spec.elements for spec in lowering.specs])
        results = self._sync_points.earlier_noise(key)
        if results is not None:
            return results
        device = lowering.specs[0].elements.device
        if call.info.is_noise:
            trace.force(operands)
            with trace.drawing(device, call.kwargs.get("generator")):
                results = self._add(lowering, operands)
                trace.force(results, counts=False)
        else:
            trace.will_draw(device)
            results = self._add(lowering, operands)
        for result in results:
            if result.origin is not None:
                result.origin |= {RandomDraw(result, trace.evaluations, is_scalar=False)}
        self._sync_points.add_noise(key, results)
        return results

    def _wrap_results(self, call: InterceptedCall, plan: OperationPlan, results: list[Variable]) -> Tree:
        """The function's return value, with a stand-in for each result."""
        if plan.writes is not None:
            self._overwrite(call.tensors[0], results[0])
            return None if plan.returns is None else call.tensors[0]
        tensors = []
        for result_index, (variable, base) in enumerate(zip(results, plan.bases)):
            if base is None:
                tensors.append(make_stand_in(self._trace, variable))
            else:
                tensors.append(self._wrap_view(call, plan, variable, call.tensors[base], result_index))
        if plan.structure is Tensor:
            return tensors[0]
        return with_leaves(plan.structure, tensors)

    def _overwrite(self, tensor: Tensor, variable: Variable) -> None:
        alias = alias_of(tensor, self._trace)
        if alias is None:
            self._trace.fall_back_model("overwrites a tensor that all samples share")
        write_variable(alias, variable)
        if traits_of(variable.spec).requires_grad and not tensor.requires_grad:
            tensor.requires_grad_()

    def _wrap_view(
        self, call: InterceptedCall, plan: OperationPlan, variable: Variable, base: Tensor, result_index: int
    ) -> Tensor:
        trace, name = self._trace, call.info.name
        alias = alias_of(base, trace)
        writable = name not in _NOT_ONE_TO_ONE and base.dtype == variable.spec.elements.dtype
        is_only_operand = len(call.tensors) == 1 and call.args and call.args[0] is base
        if alias is None or plan.may_copy or not is_only_operand:
            # This view cannot be taken again from its base, so it is only known to possibly share memory.
            result = make_stand_in(trace, variable)
            overlaps = not writable or (alias is not None and may_overlap(alias))
            may_share(result, self._shared.alias_sets(base), overlaps=overlaps and name != "contiguous")
            return result
        if call.needs_copy:
            args, kwargs = call.with_tensors([None])
        else:
            args, kwargs = call.args, call.kwargs
        gradients = torch.is_grad_enabled() and name not in ("detach", "data")
        view = ViewStep(
            call.info.function, name, (tuple(args[1:]), kwargs), result_index, gradients, writable
        )
        return make_stand_in(trace, variable, alias, view)

    def batch_norm_arguments(self, call: InterceptedCall) -> tuple[Tree, ...] | None:
        """The arguments after the input, if this call of `F.batch_norm` takes statistics over the batch."""
        is_positional = len(call.args) > _TRAINING_POSITION
        training = call.args[_TRAINING_POSITION] if is_positional else call.kwargs.get("training")
        if not training:
            return None
        bound = _BATCH_NORM.bind(*call.args, **call.kwargs)
        bound.apply_defaults()
        running_mean = bound.arguments["running_mean"]
        has_running_statistics = (
            running_mean is not None
            and alias_of(running_mean, self._trace) is None
            and self._shared.is_older_than_the_call(running_mean)
        )
        module = self._trace.module_stack[-1].module
        if module.training and (has_running_statistics or is_batch_norm(module)):
            return tuple(bound.arguments.values())[1:]
        # Elsewhere the function is a way to normalise one sample.
        return None

    def _batch_norm(
        self, call: InterceptedCall, operands: list[Variable], arguments: tuple[Tree, ...]
    ) -> Tensor:
        """BatchNorm in training. `_batch_norm.py` explains how several runs share its statistics."""
        trace = self._trace
        x, *parameters = operands
        point = self._sync_points.next_batch_norm(id(trace.module_stack[-1].module))
        if point.whole is not None:
            self._sync_points.expect_same_input(point, x)
        elif not point.parts:
            plan = plan_for(call, operands, trace, pools=True)
            if plan.lowering is not None and trace.rows == trace.table.rows:
                point.input = x
                point.whole = self._add(plan.lowering, operands)
        if point.whole is None and not all(parameter.spec.shared for parameter in parameters):
            trace.stop(batch_norm_error("gives it weights of each sample's own, on different paths"))
        running_statistics = arguments[:2]
        point.statistics = [address_of(tensor) for tensor in running_statistics if tensor is not None]
        trace.shared_writes.update(point.statistics)
        if point.whole is not None:
            return make_stand_in(trace, point.whole[0])
        return make_stand_in(trace, self._sync_points.add_partial(point, x, arguments))


@lru_cache(maxsize=256)
def _new_leaf_lowering(spec: Spec, mode: TorchMode) -> Lowering:
    result = respec(spec, traits=TorchTraits(requires_grad=True, contiguous=False))
    return lower_unary(lambda tape, value: tape.emit(_new_leaf, value.slot), spec, result, mode)


def _new_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


def _agrees_with_one_sample(
    call: InterceptedCall,
    plan: OperationPlan,
    results: list[Variable],
    trace: TorchTrace,
    shared: SharedTensors,
) -> bool:
    """Check a user's rule on the sample with the most padding. A plan that fails loses its lowering."""
    operands = [shared.variable(tensor) for tensor in call.tensors]
    sizes = trace.table.of(trace.rows)
    shape = operands[0].spec.shape
    sample_shapes = sizes.shapes(shape)
    smallest = int(sample_shapes.prod(axis=1).argmin())
    has_padding = sample_shapes[smallest].tolist() != [sizes.padded(length) for length in shape]
    if plan.draws or call.has_sizes or not has_padding:
        return True

    trace.force(operands)
    # On another route the rule might meet no padding.
    route = trace.graph.route
    trace.graph.route = "padded"
    try:
        trace.force(results)
    finally:
        trace.graph.route = route

    rows = (trace.rows[smallest],)
    tensors = []
    for operand in operands:
        if operand.spec.shared:
            tensors.append(operand.cell.tensor)
        else:
            tensors.append(samples_of(trace, operand, rows)[0])
    args, kwargs = call.with_tensors(tensors)
    with torch.no_grad():
        (in_batch,) = samples_of(trace, results[0], rows)
        alone = call.info.function(*args, **kwargs)
        plan.checked = is_close(in_batch, alone)
    if not plan.checked:
        plan.lowering = None
    return plan.checked
