"""Lowering one operation, and caching the result for later calls.

The rule gives the steps. PyTorch itself gives the rest: its own function runs once on dummy tensors of one sample's
sizes, and that *dry run* shows the types of the results, which operand is overwritten, and which results are views.

A plan is found by the function, its other arguments, the mode, and each operand's `Spec`. It serves every sample that
meets its guards, the tests on sizes that the rule made. So `conv2d` on `[1, 3, h, w]` is lowered once for all images
that are at least as large as the kernel.
"""

from collections.abc import Hashable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from anybatch._core import Tree
from anybatch._exact import (
    Expr,
    Lowering,
    LoweringContext,
    OpCall,
    ResultInfo,
    Spec,
    Tape,
    Unsupported,
    Value,
    Variable,
    lower,
)
from anybatch.torch._edits import version_of
from anybatch.torch._exact._nested import flatten, map_nested
from anybatch.torch._exact._operations import RULES, TorchRule
from anybatch.torch._exact._reader._intercepted import InterceptedCall
from anybatch.torch._exact._tensor_traits import (
    TorchTraits,
    address_of,
    differentiably,
    elements_of,
    is_plain,
    traits_of,
    written_operands,
)
from anybatch.torch._exact._tracing import DrawReport, TorchTrace, random_state_restored

_MOST_OPERATIONS = 50_000
_KEEP_ORDER = frozenset(["view", "reshape", "squeeze", "unsqueeze", "detach", "data"])
_ALWAYS_CONTIGUOUS = frozenset(["linear", "layer_norm", "softmax", "log_softmax"])


@dataclass(eq=False)
class OperationPlan:
    """How to do an operation for the samples that meet the guards."""

    guards: dict[Expr, bool] = field(default_factory=dict)
    """Tests on sizes, each with the answer that the plan relies on."""
    lowering: Lowering | None = None
    """None if no rule covers the call."""
    structure: Tree = None
    """The function's result, with the class `Tensor` in place of each tensor."""
    returns: int | None = None
    """The index of the operand that the function gives back."""
    writes: int | None = None
    """The index of the operand that it overwrites."""
    bases: tuple[int | None, ...] = ()
    """For each result, the index of the operand that it is a view of."""
    may_copy: bool = False
    """Whether a sample's strides decide if the result is a view or a copy."""
    draws: bool = False
    checked: bool = True
    """False until a user's rule has been compared with one sample run alone."""


_plans: dict[Hashable, list[OperationPlan]] = {}


def plan_for(
    call: InterceptedCall, operands: list[Variable], trace: TorchTrace, *, pools: bool = False
) -> OperationPlan:
    """The plan for the first of the current samples. The trace narrows to those that it also serves.

    With `pools`, the operation takes statistics over the whole batch.
    """
    if not call.is_cacheable:
        return OperationPlan()
    default_device = None if operands else torch.get_default_device()
    specs = [operand.spec for operand in operands]
    mode = trace.backend.mode()
    key = (call.info.function, call.cache_key, mode, default_device, pools, RULES.version, *specs)
    cached_plans = _plans.get(key, ())
    for plan in cached_plans:
        if not plan.guards or plan in trace.valid_plans:
            return plan
        if all(bool(trace.example(condition)) == outcome for condition, outcome in plan.guards.items()):
            break
    else:
        # No cached plan serves the first sample.
        rule = RULES.get(call.info.function)
        if rule is None:
            return OperationPlan()
        try:
            dry_run = DryRun(call, operands, trace)
        except Exception:
            # The function may need real values. If it rejects this sample, it will do so again.
            return OperationPlan()
        plan = _make_plan(call, rule, specs, dry_run, trace, pools)
        trace.lowerings += 1
        if len(_plans) >= _MOST_OPERATIONS:
            _plans.clear()
        _plans[key] = [*cached_plans, plan]
    if plan.lowering is not None:
        for condition in plan.guards:
            trace.specialize(condition, None)
        trace.valid_plans.add(plan)
    return plan


class DryRun:
    """A run of the function on dummies, which leaves the model's tensors and the random numbers as they were.

    Attributes:
        operands: The dummies.
        result: What the function returned.
        draws: Whether it drew random numbers.
        written: The indices of the operands that it overwrote.
    """

    def __init__(self, call: InterceptedCall, operands: Sequence[Variable], trace: TorchTrace) -> None:
        function = call.info.function
        rule = RULES.get(function)
        if rule is not None and rule.dry_run is not None:
            function = rule.dry_run
        self.operands: list[Tensor] = []
        with trace.without_model_hooks(), ExitStack() as stack:
            with differentiably():
                for index, operand in enumerate(operands):
                    is_written = call.may_write_any or (call.writes_first and index == 0)
                    self.operands.append(_dummy_for(operand, trace, is_written))
            args, kwargs = call.with_tensors(self.operands, trace.example)
            kwargs.pop("generator", None)
            versions = [version_of(tensor) for tensor in self.operands]
            report = DrawReport()
            if call.info.may_draw:
                device = self.operands[0].device if self.operands else kwargs.get("device")
                device = torch.device(device or trace.backend.device)
                report = stack.enter_context(random_state_restored(device))
            self.result = function(*args, **kwargs)
        self.draws = report.has_drawn
        self.written = written_operands(self.operands, versions)


def _dummy_for(operand: Variable, trace: TorchTrace, is_written: bool) -> Tensor:
    spec = operand.spec
    if spec.shared:
        real: Tensor = operand.cell.tensor
        return real.clone() if is_written else real
    dtype, category, device = spec.elements
    shape = [int(trace.example(length)) for length in spec.shape]
    # Zero is a valid index, and one is a valid argument of most functions of floats.
    value = 0 if category == "int" else 1
    dummy = torch.full(shape, value, dtype=dtype, device=device)
    if traits_of(spec).requires_grad:
        # Autograd would not let a leaf be overwritten.
        return dummy.requires_grad_().clone()
    return dummy


def _make_plan(
    call: InterceptedCall, rule: TorchRule, specs: list[Spec], dry_run: DryRun, trace: TorchTrace, pools: bool
) -> OperationPlan:
    """Read what the dry run shows about memory, and then lower the call if a rule can express that."""
    plan = OperationPlan(draws=dry_run.draws, checked=rule.checked)
    if dry_run.written not in ([], [0]):
        # A rule can overwrite only the first operand.
        return plan
    if dry_run.written:
        plan.writes = 0
    plan.may_copy = _may_copy(call, specs)
    if not plan.may_copy:
        plan.returns = _returned_operand(dry_run)
    if plan.returns is not None and plan.writes is None and not call.has_sizes:
        # The function does nothing, as dropout in evaluation, so no step is needed.
        plan.lowering = Lowering([], [], [], [], {}, effect=False, movable=True)
        return plan

    results = dry_run.operands[:1] if dry_run.written else flatten(dry_run.result)
    if not results or not all(isinstance(result, Tensor) and is_plain(result) for result in results):
        return plan
    plan.structure = map_nested(lambda _: Tensor, dry_run.result)
    if plan.may_copy:
        plan.bases = (0,) * len(results)
    else:
        plan.bases = tuple(_viewed_operand(result, dry_run.operands) for result in results)
    _lower_into(plan, call, rule, specs, results, trace, pools)
    return plan


def _may_copy(call: InterceptedCall, specs: list[Spec]) -> bool:
    """Whether the function gives a view for some strides and a copy for others, and the strides are not known."""
    name = call.info.name
    if name not in ("reshape", "contiguous") and not (name == "to" and "memory_format" in call.kwargs):
        return False
    wants_contiguous = call.kwargs.get("memory_format", torch.contiguous_format) == torch.contiguous_format
    return not (traits_of(specs[0]).contiguous and wants_contiguous)


def _returned_operand(dry_run: DryRun) -> int | None:
    for index, operand in enumerate(dry_run.operands):
        if operand is dry_run.result:
            return index
    return None


def _lower_into(
    plan: OperationPlan,
    call: InterceptedCall,
    rule: TorchRule,
    specs: list[Spec],
    results: list[Tensor],
    trace: TorchTrace,
    pools: bool,
) -> None:
    """Run the rule, and set the plan's guards. Its lowering stays None if the rule declines the arguments."""
    writes = plan.writes is not None
    outcomes = []
    traits = []
    for result, base in zip(results, plan.bases):
        outcomes.append(ResultInfo(tuple(result.shape), elements_of(result.dtype, result.device)))
        if writes:
            contiguous = traits_of(specs[0]).contiguous
        else:
            contiguous = _is_contiguous(call, specs, result, base, trace)
        traits.append(TorchTraits(result.requires_grad, contiguous))
    is_view = not writes and None not in plan.bases
    needs_gradient = torch.is_grad_enabled() and any(result.requires_grad for result in results)
    reads_weights = any(spec.shared and spec.elements.category == "float" for spec in specs)
    context = LoweringContext(
        trace.backend.mode(),
        outcomes,
        traits,
        differentiated=needs_gradient and not is_view,
        has_infinity=call.has_infinity,
        movable=call.info.is_noise or not (plan.draws or reads_weights),
    )

    def record(tape: Tape, values: list[Value]) -> list[Value]:
        rule_call = OpCall(tape, call.info.function, call.info.name, tuple(outcomes), writes, pools)
        args, kwargs = call.with_tensors(values)
        kwargs.pop("out", None)
        returned = rule(rule_call, args, kwargs)
        return [returned] if isinstance(returned, Value) else list(returned)

    tape = Tape(trace.example, outcomes[0].elements)
    plan.guards = tape.guards
    with suppress(Unsupported):
        plan.lowering = lower(record, specs, tape, context)


def _viewed_operand(result: Tensor, operands: list[Tensor]) -> int | None:
    """The index of the operand whose memory the result shares."""
    address = address_of(result)
    for index, operand in enumerate(operands):
        if address and address_of(operand) == address:
            return index
    return None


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
