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
from anybatch.torch._exact._nested import flatten, map_nested
from anybatch.torch._exact._operations import RULES
from anybatch.torch._exact._reader._intercepted import InterceptedCall
from anybatch.torch._exact._tensor_traits import (
    TorchTraits,
    address_of,
    differentiably,
    elements_of,
    is_plain,
    traits_of,
)
from anybatch.torch._exact._tracing import TorchTrace, random_state_restored

_MOST_OPERATIONS = 50_000
_KEEP_ORDER = frozenset(["view", "reshape", "squeeze", "unsqueeze", "detach", "data"])
_ALWAYS_CONTIGUOUS = frozenset(["linear", "layer_norm", "softmax", "log_softmax"])


@dataclass(eq=False)
class OperationPlan:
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


_plans: dict[Hashable, list[OperationPlan]] = {}


def plan_for(
    call: InterceptedCall, operands: list[Variable], trace: TorchTrace, *, pools: bool = False
) -> OperationPlan:
    """The plan for the first of the current samples. The trace narrows to those that it also serves."""
    if not call.is_cacheable:
        return OperationPlan()
    device = None if operands else torch.get_default_device()
    specs = [operand.spec for operand in operands]
    key = (
        call.info.function,
        call.cache_key,
        trace.backend.mode(),
        device,
        pools,
        RULES.version,
        *specs,
    )
    plans = _plans.get(key, ())
    for plan in plans:
        if not plan.guards or plan in trace.valid_plans:
            return plan
        if all(bool(trace.example(condition)) == outcome for condition, outcome in plan.guards.items()):
            break
    else:
        if RULES.get(call.info.function) is None:
            return OperationPlan()
        try:
            dry_run = DryRun(call, operands, trace)
        except Exception:
            # The function may need real values. If it rejects this sample, it will do so again.
            return OperationPlan()
        plan = _plan(call, specs, dry_run, trace, pools)
        trace.lowerings += 1
        if len(_plans) >= _MOST_OPERATIONS:
            _plans.clear()
        _plans[key] = [*plans, plan]
    if plan.lowering is not None:
        for condition in plan.guards:
            trace.specialize(condition, None)
        trace.valid_plans.add(plan)
    return plan


class DryRun:
    """A run of the function on dummies, which leaves the model's tensors and the random numbers as they were."""

    def __init__(self, call: InterceptedCall, operands: Sequence[Variable], trace: TorchTrace) -> None:
        rule = RULES.get(call.info.function)
        function = (rule and rule.dry_run) or call.info.function
        self.operands = []
        with trace.without_model_hooks():
            with differentiably():
                for index, operand in enumerate(operands):
                    is_written = call.may_write_any or (call.writes_first and not index)
                    self.operands.append(_dummy(operand, trace, is_written))
            args, kwargs = call.with_tensors(self.operands, trace.example)
            kwargs.pop("generator", None)
            versions = [version_of(tensor) for tensor in self.operands]
            with ExitStack() as stack:
                drew = [False]
                if call.info.may_draw:
                    device = self.operands[0].device if self.operands else kwargs.get("device")
                    drew = stack.enter_context(
                        random_state_restored(torch.device(device or trace.backend.device))
                    )
                self.result = function(*args, **kwargs)
        self.draws = drew[0]
        self.written = [at for at, tensor in enumerate(self.operands) if version_of(tensor) != versions[at]]


def _dummy(operand: Variable, trace: TorchTrace, is_written: bool) -> Tensor:
    spec = operand.spec
    if spec.shared:
        real: Tensor = operand.cell.tensor
        return real.clone() if is_written else real
    dtype, category, device = spec.elements
    shape = [int(trace.example(length)) for length in spec.shape]
    dummy = torch.full(shape, int(category != "int"), dtype=dtype, device=device)
    # A leaf could not be overwritten.
    return dummy.requires_grad_().clone() if traits_of(spec).requires_grad else dummy


def _plan(
    call: InterceptedCall, specs: list[Spec], dry_run: DryRun, trace: TorchTrace, pools: bool
) -> OperationPlan:
    name, dummies, result = call.info.name, dry_run.operands, dry_run.result
    rule = RULES.get(call.info.function)
    plan = OperationPlan(draws=dry_run.draws, checked=rule.checked)
    plan.returns = next((index for index, dummy in enumerate(dummies) if dummy is result), None)
    if dry_run.written not in ([], [0]):
        return plan
    plan.writes = 0 if dry_run.written else None
    if name in ("reshape", "contiguous") or (name == "to" and "memory_format" in call.kwargs):
        keeps_format = call.kwargs.get("memory_format", torch.contiguous_format) == torch.contiguous_format
        plan.may_copy = not (traits_of(specs[0]).contiguous and keeps_format)
    if plan.may_copy:
        plan.returns = None
    elif plan.returns is not None and plan.writes is None and not call.has_sizes:
        # Such as dropout in evaluation. No step is needed.
        plan.lowering = Lowering([], [], [], [], {}, effect=False, movable=True)
        return plan
    tensors = dummies[:1] if dry_run.written else flatten(result)
    if not tensors or not all(isinstance(tensor, Tensor) and is_plain(tensor) for tensor in tensors):
        return plan
    plan.structure = map_nested(lambda _: Tensor, result)
    plan.bases = tuple([0 if plan.may_copy else _base_of(tensor, dummies) for tensor in tensors])

    outcomes = [Outcome(tuple(x.shape), elements_of(x.dtype, x.device)) for x in tensors]
    traits = []
    for tensor, base in zip(tensors, plan.bases):
        contiguous = (
            traits_of(specs[0]).contiguous
            if dry_run.written
            else _is_contiguous(call, specs, tensor, base, trace)
        )
        traits.append(TorchTraits(tensor.requires_grad, contiguous))
    is_view = plan.writes is None and None not in plan.bases
    reads_weights = any(spec.shared and spec.elements.category == "float" for spec in specs)
    known = Circumstances(
        trace.backend.mode(),
        outcomes,
        traits,
        differentiated=not is_view and torch.is_grad_enabled() and any(x.requires_grad for x in tensors),
        has_infinity=call.has_infinity,
        movable=call.info.is_noise or not (plan.draws or reads_weights),
    )

    def record(tape: Tape, values: list[Value]) -> list[Value]:
        rule_call = Call(tape, call.info.function, name, tuple(outcomes), plan.writes is not None, pools)
        args, kwargs = call.with_tensors(values)
        kwargs.pop("out", None)
        results = rule(rule_call, args, kwargs)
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
    call: InterceptedCall, specs: list[Spec], result: Tensor, base: int | None, trace: TorchTrace
) -> bool:
    """Whether a result would be contiguous for every sample. False is always safe."""
    name = call.info.name
    if "memory_format" in call.kwargs:
        return bool(call.kwargs["memory_format"] == torch.contiguous_format) and name != "to"
    if name == "contiguous" or name in _ALWAYS_CONTIGUOUS:
        return True
    if not (result.is_contiguous() and all(traits_of(spec).contiguous for spec in specs)):
        return False
    if base is not None:
        return name in _KEEP_ORDER or (name == "__getitem__" and isinstance(call.args[1], int | None))
    # An axis of length 1 hides the order of the axes around it.
    return all(trace.example(length) > 1 for spec in specs for length in spec.formulas)
