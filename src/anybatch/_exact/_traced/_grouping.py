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
    """The plans of calls that differ only in sizes and values."""

    plans: list[TracePlan | TraceFailure] = field(default_factory=list)
    constants: dict[Expr, int] | None = None
    """The lengths that all samples have had so far. A trace takes them for constants."""


def group_by_plan(planner: TracePlanner, cache: PlanCache, sizes: BatchSizes, real: Array) -> list[PlanGroup]:
    """Each real row with the first plan whose guards it passes. New plans are made for the largest samples first."""
    constants = _constant_lengths(cache, sizes, real)
    if constants != cache.constants:
        cache.constants = constants
        cache.plans = []

    values = sizes.values()
    waiting = real.copy()
    groups: list[PlanGroup] = []
    # The plan that serves the most samples chooses first.
    served = [(passes_guards(plan.conditions, values, len(real)) & real, plan) for plan in cache.plans]
    served.sort(key=lambda entry: -int(entry[0].sum()))
    for fitting, plan in served:
        if (fitting & waiting).any():
            groups.append((np.flatnonzero(fitting & waiting), plan))
            waiting &= ~fitting

    while waiting.any():
        elements = np.prod([np.ones(len(real)), *sizes.columns.values()], axis=0)
        row = int(np.where(waiting, elements, -1).argmax())
        plan = planner.for_sample(row, frozenset(constants))
        fitting = passes_guards(plan.conditions, values, len(real)) & waiting
        if fitting[row]:
            cache.plans = [*cache.plans, plan][-_KEPT_PLANS:]
        else:
            reason = f"a sample does not fit {first_failed_guard(plan.conditions, sizes.sample(row))}"
            plan = TraceFailure({}, reason, ValueError(reason))
            fitting = np.arange(len(real)) == row
        groups.append((np.flatnonzero(fitting), plan))
        waiting &= ~fitting
    return groups


def _constant_lengths(cache: PlanCache, sizes: BatchSizes, real: Array) -> dict[Expr, int]:
    """The symbols that have had one value in this call and in all earlier ones."""
    constants = {}
    for size, column in sizes.columns.items():
        lengths = column[real]
        length = int(lengths[0])
        was_constant = cache.constants is None or cache.constants.get(size) == length
        if was_constant and (lengths == length).all():
            constants[size] = length
    return constants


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
