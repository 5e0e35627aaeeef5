"""Adding an operation to the graph by its rule, and giving the model stand-ins for the results."""

import inspect
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch._exact import Lowering, Spec, Variable, lower_plainly, respec
from anybatch.torch._exact._aliases import (
    ALIAS,
    View,
    alias_of,
    families_of,
    may_overlap,
    may_share,
    read,
    rebind,
    stand_in,
    write,
)
from anybatch.torch._exact._backend import Mode, Traits, address_of, traits_of
from anybatch.torch._exact._batch_norm import Sites
from anybatch.torch._exact._choices import Draw, draw
from anybatch.torch._exact._internals import is_batch_norm
from anybatch.torch._exact._kernel_choices import kernel_choices
from anybatch.torch._exact._nested import refill
from anybatch.torch._exact._no_rule import run_without_rule
from anybatch.torch._exact._rehearsal import Plan, plan_for
from anybatch.torch._exact._request import Request
from anybatch.torch._exact._rule_check import WRONG_RULE, agrees_with_one_sample
from anybatch.torch._exact._shared import NOT_FROM_DATA, SharedTensors
from anybatch.torch._exact._trace import Trace, apart

_BATCH_NORM = inspect.signature(F.batch_norm)
_CHOOSE_A_KERNEL = frozenset(["scaled_dot_product_attention", "lstm", "gru", "rnn_tanh", "rnn_relu"])
_NOT_ONE_TO_ONE = frozenset(["expand", "broadcast_to", "unfold", "conj"])


class ByRule:
    def __init__(self, trace: Trace, shared: SharedTensors, sites: Sites) -> None:
        self._trace, self._shared, self._sites = trace, shared, sites

    def run(self, request: Request) -> Any:
        trace, shared, function = self._trace, self._shared, request.about
        operands = [shared.variable(tensor) for tensor in request.tensors]
        if function.function is F.batch_norm and (arguments := self.batch_statistics(request)):
            return self._batch_norm(request, operands, arguments)
        plan = plan_for(request, operands, trace)
        if plan.lowering is None:
            if not (request.varies or function.is_noise or function.drops_out):
                return shared.run(request)
            return run_without_rule(request, trace, shared, None if plan.checked else WRONG_RULE)
        if not plan.lowering.results:
            assert plan.returns is not None
            return request.tensors[plan.returns]
        add = self._draw if plan.draws else self._add
        results = add(request, plan.lowering, operands)
        if not plan.checked and not agrees_with_one_sample(request, plan, results, trace, shared):
            return run_without_rule(request, trace, shared, WRONG_RULE)
        if function.name in _CHOOSE_A_KERNEL and kernel_choices() != trace.kernel_choices:
            # The model has chosen kernels for a block, and this must run inside it.
            trace.force(results)
        return self._deliver(request, plan, results)

    def draw_single(self, request: Request) -> Tensor:
        """A number such as `torch.rand(())`."""
        trace, key = self._trace, (request.about.function, request.outline)
        results = self._sites.earlier_noise(key)
        if results is None:
            results = [draw(request, trace)]
            self._sites.add_noise(key, results)
        else:
            trace.choice += 1
        return stand_in(trace, results[0])

    def require_grad(self, tensor: Tensor, requires_grad: bool = True) -> Tensor:
        """`requires_grad_`, which Transformers calls on frozen embeddings for checkpointing."""
        trace, alias = self._trace, tensor.__dict__[ALIAS]
        variable = read(alias)
        if traits_of(variable.spec).requires_grad != requires_grad:
            if not requires_grad or not tensor.is_floating_point():
                trace.fail("uses requires_grad_")
            lowering = _requiring_grad(variable.spec, trace.backend.mode())
            (leaf,) = trace.graph.add(lowering, [variable], trace.scope)
            twin = stand_in(trace, leaf)
            may_share(twin, families_of(alias))
            rebind(tensor, twin)
            tensor.requires_grad_()
        return tensor

    def _add(self, request: Request, lowering: Lowering, operands: list[Variable]) -> list[Variable]:
        results = self._trace.graph.add(lowering, operands, self._trace.scope)
        origin = NOT_FROM_DATA
        for operand in operands:
            if operand.origin is None:
                return results
            origin |= operand.origin
        for result in results:
            result.origin = origin
        return results

    def _draw(self, request: Request, lowering: Lowering, operands: list[Variable]) -> list[Variable]:
        trace, key = self._trace, (request.about.function, *[spec.elements for spec in lowering.specs])
        results = self._sites.earlier_noise(key)
        if results is not None:
            return results
        device = lowering.specs[0].elements.device
        if request.about.is_noise:
            trace.force(operands)
            with trace.drawing(device, request.kwargs.get("generator")):
                results = self._add(request, lowering, operands)
                trace.force(results, counts=False)
        else:
            trace.will_draw(device)
            results = self._add(request, lowering, operands)
        for result in results:
            if result.origin is not None:
                result.origin |= {Draw(result, trace.runs, is_single=False)}
        self._sites.add_noise(key, results)
        return results

    def _deliver(self, request: Request, plan: Plan, results: list[Variable]) -> Any:
        if plan.writes is not None:
            self._overwrite(request.tensors[0], results[0])
            return None if plan.returns is None else request.tensors[0]
        tensors = []
        for place, (variable, base) in enumerate(zip(results, plan.bases)):
            if base is None:
                tensors.append(stand_in(self._trace, variable))
            else:
                tensors.append(self._view(request, plan, variable, request.tensors[base], place))
        return tensors[0] if plan.structure is Tensor else refill(plan.structure, tensors)

    def _overwrite(self, tensor: Tensor, variable: Variable) -> None:
        alias = alias_of(tensor, self._trace)
        if alias is None:
            self._trace.fail("overwrites a tensor that all samples share")
        write(alias, variable)
        if traits_of(variable.spec).requires_grad and not tensor.requires_grad:
            tensor.requires_grad_()

    def _view(self, request: Request, plan: Plan, variable: Variable, base: Tensor, place: int) -> Tensor:
        trace, name = self._trace, request.about.name
        alias = alias_of(base, trace)
        writable = name not in _NOT_ONE_TO_ONE and base.dtype == variable.spec.elements.dtype
        is_one_operand = len(request.tensors) == 1 and request.args and request.args[0] is base
        if alias is None or plan.may_copy or not is_one_operand:
            result = stand_in(trace, variable)
            overlaps = not writable or (alias is not None and may_overlap(alias))
            may_share(result, self._shared.families(base), overlaps=overlaps and name != "contiguous")
            return result
        args, kwargs = request.holding([None]) if request.needs_copy else (request.args, request.kwargs)
        gradients = torch.is_grad_enabled() and name not in ("detach", "data")
        view = View(request.about.function, name, (tuple(args[1:]), kwargs), place, gradients, writable)
        return stand_in(trace, variable, alias, view)

    def batch_statistics(self, request: Request) -> tuple[Any, ...] | None:
        """The arguments after the input, if this `batch_norm` takes statistics over the batch."""
        if not (request.kwargs.get("training") or (len(request.args) > 5 and request.args[5])):
            return None
        bound = _BATCH_NORM.bind(*request.args, **request.kwargs)
        bound.apply_defaults()
        arguments = tuple(bound.arguments.values())[1:]
        module, running_mean = self._trace.visits[-1].module, arguments[0]
        tracks = running_mean is not None and alias_of(running_mean, self._trace) is None
        tracks = tracks and self._shared.is_older_than_the_call(running_mean)
        # Elsewhere the function is a way to normalise one sample.
        return arguments if module.training and (tracks or is_batch_norm(module)) else None

    def _batch_norm(self, request: Request, operands: list[Variable], arguments: tuple[Any, ...]) -> Tensor:
        trace = self._trace
        site = self._sites.next_batch_norm(id(trace.visits[-1].module))
        if site.whole is not None:
            self._sites.expect_same_input(site, operands[0])
        elif not site.parts:
            plan = plan_for(request, operands, trace, pools=True)
            if plan.lowering is not None and trace.rows == trace.table.rows:
                site.input, site.whole = operands[0], self._add(request, plan.lowering, operands)
        if site.whole is None and not all(operand.spec.shared for operand in operands[1:]):
            trace.stop(apart("gives it weights of each sample's own, on different paths"))
        site.statistics = [address_of(tensor) for tensor in arguments[:2] if tensor is not None]
        trace.shared_writes.update(site.statistics)
        if site.whole is not None:
            return stand_in(trace, site.whole[0])
        return stand_in(trace, self._sites.leave_at(site, operands[0], arguments))


@lru_cache(maxsize=256)
def _requiring_grad(spec: Spec, mode: Mode) -> Lowering:
    result = respec(spec, traits=Traits(requires_grad=True, contiguous=False))
    return lower_plainly(lambda tape, value: tape.emit(_new_leaf, value.slot), spec, result, mode)


def _new_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()
