"""Lowering one operation, and keeping the result for later calls.

A rule gives the steps. PyTorch itself gives the rest: its own function runs once on dummy tensors of one sample's
sizes, and shows the types of the results, which operand it overwrites, and which results are views.
"""

from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from anybatch._exact import (
    Call,
    Circumstances,
    Declined,
    Expr,
    Lowering,
    Outcome,
    Spec,
    Tape,
    Value,
    Variable,
    lower,
)
from anybatch.torch._edits import version_of
from anybatch.torch._exact._backend import (
    Traits,
    address_of,
    differentiably,
    elements_of,
    is_plain,
    traits_of,
)
from anybatch.torch._exact._nested import flatten, map_nested
from anybatch.torch._exact._operations import RULES
from anybatch.torch._exact._randomness import taken_back
from anybatch.torch._exact._request import Request
from anybatch.torch._exact._trace import Trace

_MOST_OPERATIONS = 50_000
_KEEP_ORDER = frozenset(["view", "reshape", "squeeze", "unsqueeze", "detach", "data"])
_ALWAYS_CONTIGUOUS = frozenset(["linear", "layer_norm", "softmax", "log_softmax"])


@dataclass(eq=False)
class Plan:
    """How to do an operation for the samples that meet the guards. Without a lowering, no rule covers it."""

    guards: dict[Expr, bool] = field(default_factory=dict)
    lowering: Lowering | None = None
    structure: Any = None
    """The result, with `Tensor` in place of each tensor."""
    returns: int | None = None
    """The operand that the function gives back."""
    writes: int | None = None
    bases: tuple[int | None, ...] = ()
    """For each result, the operand that it is a view of."""
    may_copy: bool = False
    """Whether it depends on a sample's strides that the result is a view."""
    draws: bool = False
    checked: bool = True
    """False until a user's rule has given a sample its own result."""


_plans: dict[Hashable, list[Plan]] = {}


def plan_for(request: Request, operands: list[Variable], trace: Trace, *, pools: bool = False) -> Plan:
    """The plan for the first of the current samples. The trace narrows to those that it also serves."""
    if not request.is_cacheable:
        return Plan()
    device = None if operands else torch.get_default_device()
    specs = [operand.spec for operand in operands]
    key = (
        request.about.function,
        request.outline,
        trace.backend.mode(),
        device,
        pools,
        RULES.version,
        *specs,
    )
    plans = _plans.get(key, ())
    for plan in plans:
        if not plan.guards or plan in trace.admitted:
            return plan
        if all(bool(trace.example(condition)) == outcome for condition, outcome in plan.guards.items()):
            break
    else:
        if RULES.get(request.about.function) is None:
            return Plan()
        try:
            rehearsal = Rehearsal(request, operands, trace)
        except Exception:
            # The function may need real values. If it rejects this sample, it will do so again.
            return Plan()
        plan = _plan(request, specs, rehearsal, trace, pools)
        trace.lowerings += 1
        if len(_plans) >= _MOST_OPERATIONS:
            _plans.clear()
        _plans[key] = [*plans, plan]
    if plan.lowering is not None:
        for condition in plan.guards:
            trace.agree(condition, None)
        trace.admitted.add(plan)
    return plan


class Rehearsal:
    """A run of the function on dummies, which leaves the model's tensors and the random numbers as they were."""

    def __init__(self, request: Request, operands: Sequence[Variable], trace: Trace) -> None:
        rule = RULES.get(request.about.function)
        function = (rule and rule.rehearse) or request.about.function
        self.operands = []
        with trace.unhooked():
            with differentiably():
                for index, operand in enumerate(operands):
                    is_written = request.may_write_any or (request.writes_first and not index)
                    self.operands.append(_dummy(operand, trace, is_written))
            args, kwargs = request.holding(self.operands, trace.example)
            kwargs.pop("generator", None)
            versions = [version_of(tensor) for tensor in self.operands]
            with ExitStack() as stack:
                drew = [False]
                if request.about.may_draw:
                    device = self.operands[0].device if self.operands else kwargs.get("device")
                    drew = stack.enter_context(taken_back(torch.device(device or trace.backend.device)))
                self.result = function(*args, **kwargs)
        self.draws = drew[0]
        self.written = [at for at, tensor in enumerate(self.operands) if version_of(tensor) != versions[at]]


def _dummy(operand: Variable, trace: Trace, is_written: bool) -> Tensor:
    spec = operand.spec
    if spec.shared:
        real: Tensor = operand.cell.tensor
        return real.clone() if is_written else real
    dtype, category, device = spec.elements
    shape = [int(trace.example(length)) for length in spec.shape]
    dummy = torch.full(shape, int(category != "int"), dtype=dtype, device=device)
    # A leaf could not be overwritten.
    return dummy.requires_grad_().clone() if traits_of(spec).requires_grad else dummy


def _plan(request: Request, specs: list[Spec], rehearsal: Rehearsal, trace: Trace, pools: bool) -> Plan:
    name, dummies, result = request.about.name, rehearsal.operands, rehearsal.result
    rule = RULES.get(request.about.function)
    plan = Plan(draws=rehearsal.draws, checked=rule.checked)
    plan.returns = next((index for index, dummy in enumerate(dummies) if dummy is result), None)
    if rehearsal.written not in ([], [0]):
        return plan
    plan.writes = 0 if rehearsal.written else None
    if name in ("reshape", "contiguous") or (name == "to" and "memory_format" in request.kwargs):
        keeps_format = request.kwargs.get("memory_format", torch.contiguous_format) == torch.contiguous_format
        plan.may_copy = not (traits_of(specs[0]).contiguous and keeps_format)
    if plan.may_copy:
        plan.returns = None
    elif plan.returns is not None and plan.writes is None and not request.has_sizes:
        # Such as dropout in evaluation. No step is needed.
        plan.lowering = Lowering([], [], [], [], {}, effect=False, movable=True)
        return plan
    tensors = dummies[:1] if rehearsal.written else flatten(result)
    if not tensors or not all(isinstance(tensor, Tensor) and is_plain(tensor) for tensor in tensors):
        return plan
    plan.structure = map_nested(lambda _: Tensor, result)
    plan.bases = tuple([0 if plan.may_copy else _base_of(tensor, dummies) for tensor in tensors])

    outcomes = [Outcome(tuple(x.shape), elements_of(x.dtype, x.device)) for x in tensors]
    traits = []
    for tensor, base in zip(tensors, plan.bases):
        contiguous = (
            traits_of(specs[0]).contiguous
            if rehearsal.written
            else _is_contiguous(request, specs, tensor, base, trace)
        )
        traits.append(Traits(tensor.requires_grad, contiguous))
    is_view = plan.writes is None and None not in plan.bases
    reads_weights = any(spec.shared and spec.elements.category == "float" for spec in specs)
    known = Circumstances(
        trace.backend.mode(),
        outcomes,
        traits,
        differentiated=not is_view and torch.is_grad_enabled() and any(x.requires_grad for x in tensors),
        has_infinity=request.has_infinity,
        movable=request.about.is_noise or not (plan.draws or reads_weights),
    )

    def record(tape: Tape, values: list[Value]) -> list[Value]:
        call = Call(tape, request.about.function, name, tuple(outcomes), plan.writes is not None, pools)
        args, kwargs = request.holding(values)
        kwargs.pop("out", None)
        results = rule(call, args, kwargs)
        return [results] if isinstance(results, Value) else list(results)

    tape = Tape(trace.example, outcomes[0].elements)
    plan.guards = tape.guards
    try:
        plan.lowering = lower(record, specs, tape, known)
    except Declined:
        plan.lowering = None
    return plan


def _base_of(tensor: Tensor, operands: list[Tensor]) -> int | None:
    address = address_of(tensor)
    return next((index for index, x in enumerate(operands) if address and address_of(x) == address), None)


def _is_contiguous(
    request: Request, specs: list[Spec], result: Tensor, base: int | None, trace: Trace
) -> bool:
    """Whether a result would be contiguous for every sample. False is always safe."""
    name = request.about.name
    if "memory_format" in request.kwargs:
        return bool(request.kwargs["memory_format"] == torch.contiguous_format) and name != "to"
    if name == "contiguous" or name in _ALWAYS_CONTIGUOUS:
        return True
    if not (result.is_contiguous() and all(traits_of(spec).contiguous for spec in specs)):
        return False
    if base is not None:
        return name in _KEEP_ORDER or (name == "__getitem__" and isinstance(request.args[1], int | None))
    # An axis of length 1 hides the order of the axes around it.
    return all(trace.example(length) > 1 for spec in specs for length in spec.formulas)
