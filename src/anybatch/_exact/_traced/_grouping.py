"""Which plan each sample gets, where the sizes are on the host.

Usually one plan serves all. A model with `if h % 2:` gets one for odd heights and one for even ones.
"""

from dataclasses import dataclass, field

import numpy as np

from anybatch._core import Array
from anybatch._exact._ir import Expr
from anybatch._exact._traced._batch_sizes import BatchSizes
from anybatch._exact._traced._guards import first_failed_guard, passes_guards
from anybatch._exact._traced._plans import TraceFailure, TracePlan, TracePlanner

_KEPT_PLANS = 32

PlanGroup = tuple[Array, TracePlan | TraceFailure]
"""Some rows, and how they run."""


@dataclass
class PlanCache:
    """What is kept for calls that differ only in sizes and values."""

    plans: list[TracePlan | TraceFailure] = field(default_factory=list)
    constants: dict[Expr, int] | None = None
    """The lengths that all samples have had so far. A trace takes them for constants."""


def group_by_plan(
    planner: TracePlanner, traces: PlanCache, sizes: BatchSizes, real: Array
) -> list[PlanGroup]:
    """Each real row with the first plan whose guards it passes. New plans are made for the largest samples first."""
    constants = {}
    for size, column in sizes.columns.items():
        length = int(column[real][0])
        if (column[real] == length).all() and (
            traces.constants is None or traces.constants.get(size) == length
        ):
            constants[size] = length
    if constants != traces.constants:
        traces.constants, traces.plans = constants, []

    values, waiting = sizes.values(), real.copy()
    accepted = [passes_guards(plan.conditions, values, len(real)) & real for plan in traces.plans]
    groups: list[PlanGroup] = []
    for index in sorted(range(len(accepted)), key=lambda index: -int(accepted[index].sum())):
        if (accepted[index] & waiting).any():
            groups.append((np.flatnonzero(accepted[index] & waiting), traces.plans[index]))
            waiting &= ~accepted[index]
    while waiting.any():
        elements = np.prod([np.ones(len(real)), *sizes.columns.values()], axis=0)
        row = int(np.where(waiting, elements, -1).argmax())
        plan = planner.for_sample(row, frozenset(constants))
        fitting = passes_guards(plan.conditions, values, len(real)) & waiting
        if fitting[row]:
            traces.plans = [*traces.plans[1 - _KEPT_PLANS :], plan]
        else:
            reason = f"a sample does not fit {first_failed_guard(plan.conditions, sizes.sample(row))}"
            plan, fitting = TraceFailure({}, reason, ValueError(reason)), np.arange(len(real)) == row
        groups.append((np.flatnonzero(fitting), plan))
        waiting &= ~fitting
    return groups


def with_own_shapes(planner: TracePlanner, groups: list[PlanGroup], sizes: BatchSizes) -> list[PlanGroup]:
    """Samples without a plan get one for their very shape, if the model can be traced at all."""
    result: list[PlanGroup] = []
    for rows, plan in groups:
        if isinstance(plan, TracePlan):
            result.append((rows, plan))
            continue
        by_shape: dict[tuple[int, ...], list[int]] = {}
        for row in rows.tolist():
            by_shape.setdefault(tuple(sizes.sample(row).values()), []).append(row)
        for equal in by_shape.values():
            result.append((np.array(equal), planner.for_sample(equal[0], frozenset(sizes.columns))))
    return result
