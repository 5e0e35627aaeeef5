"""One call of `exact` in a framework that traces.

With sizes on the host, each sample gets a plan whose guards it passes, or else runs alone. With traced sizes there is
one plan, and the run raises for a sample that does not pass its guards.
"""

import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np

from anybatch._core import Array, BatchError, BatchWarning, first_few
from anybatch._exact._arguments import Arguments
from anybatch._exact._ir import Tensor
from anybatch._exact._traced._alone import run_alone
from anybatch._exact._traced._batch_sizes import BatchSizes
from anybatch._exact._traced._grouping import PlanCache, PlanGroup, group_by_plan, with_own_shapes
from anybatch._exact._traced._guards import first_failed_guard
from anybatch._exact._traced._outputs import Outputs, join_outputs
from anybatch._exact._traced._plans import TraceFailure, TracePlan, TracePlanner
from anybatch._exact._traced._reader import Reader
from anybatch._exact._traced._runs import outputs_on_host, run_on_host, run_traced, traced_outputs

_KEPT_CALLS = 16
_USER_FRAME = 6
"""How far up the stack a warning finds the caller of a framework's wrapper."""


class Exact:
    """A model on padded batches. Without `pools`, batch statistics too are each sample's own."""

    def __init__(
        self, reader: Reader, *, strict: bool = False, with_sizes: bool = False, pools: bool = True
    ) -> None:
        self.reader = reader
        self.strict = strict
        self.with_sizes = with_sizes
        self.pools = pools
        self.warns = True
        self.fallbacks: list[str] = []
        """Why samples of the last call did not run as one batch."""
        self._traces: dict[Hashable, PlanCache] = {}
        self._warned: set[str] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outputs = self.run(args, kwargs)
        if self.with_sizes:
            return outputs.whole(), outputs.sizes(self.reader.kernels)
        return outputs.whole()

    def per_sample(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        """What each sample would get as a batch of one. Filler rows get None."""
        arguments, sizes = self._read(args, kwargs)
        if not sizes.on_host:
            raise BatchError(
                "per_sample needs the sizes on the host, but they are traced. Call it outside of the compiled "
                "function, or crop the outputs later with the sizes from exact(model, with_sizes=True)."
            )
        real = sizes.real_rows()
        results: list[Any] = [None] * len(real)
        for rows, outputs in self._run_groups(arguments, sizes, real):
            for place, row in enumerate(rows.tolist()):
                if real[row]:
                    results[row] = outputs.of_sample(place)
        return results

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outputs:
        """Traced sizes give outputs with tables of shapes only under `with_sizes`."""
        arguments, sizes = self._read(args, kwargs)
        if not sizes.on_host:
            return self._run_traced(arguments, sizes, checks=True)
        real = sizes.real_rows()
        if not real.any():
            # No sample can serve as the example.
            arrays = self.reader.kernels.arrays
            tables = [None if table is None else arrays.asarray(table) for table in arguments.tables]
            return self._run_traced(arguments, BatchSizes.of(arrays, arguments.batches, tables), checks=False)
        parts = self._run_groups(arguments, sizes, real)
        if len(parts) == 1 and len(parts[0][0]) == sizes.rows:
            return parts[0][1]
        return join_outputs(self.reader.kernels, parts, sizes.rows)

    def run_groups(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], real: Array
    ) -> list[tuple[Array, Outputs]]:
        """The outputs of each group of rows, for sizes on the host. `real` tells fillers from empty samples."""
        return self._run_groups(*self._read(args, kwargs), real)

    def _read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Arguments, BatchSizes]:
        self.fallbacks = []
        arrays = self.reader.kernels.arrays
        arguments = Arguments(args, kwargs, arrays)
        return arguments, BatchSizes.of(arrays, arguments.batches, arguments.tables)

    def _traces_for(self, arguments: Arguments, sizes: BatchSizes) -> PlanCache | None:
        own = self.reader.key(arguments)
        if own is None:
            return None
        arrays = self.reader.kernels.arrays
        forms: list[Hashable] = [(x.dtype, arrays.static_shape(x)) for x in arguments.shared]
        for x, table in zip(arguments.batches, arguments.tables):
            has_free_sizes = table is not None and sizes.on_host
            forms.append(
                (x.dtype, table is None, len(x.shape) if has_free_sizes else arrays.static_shape(x)[1:])
            )
        key = own, arguments.key, tuple(forms), sizes.on_host
        traces = self._traces.pop(key, None) or PlanCache()
        self._traces[key] = traces
        for old in list(self._traces)[:-_KEPT_CALLS]:
            self._traces.pop(old, None)
        return traces

    def _run_traced(self, arguments: Arguments, sizes: BatchSizes, *, checks: bool) -> Outputs:
        traces = self._traces_for(arguments, sizes) or PlanCache()
        if not traces.plans:
            traces.plans.append(TracePlanner(self.reader, arguments, sizes, pools=self.pools).for_any_sizes())
        plan = traces.plans[0]
        if isinstance(plan, TraceFailure):
            raise BatchError(
                f"exact cannot run this model with traced sizes: {plan.reason}.\n"
                "With the sizes on the host, outside of a compiled function, it runs such a model one sample at a time."
            ) from plan.error
        kernels = self.reader.kernels
        with self.reader.running():
            results, run_sizes = run_traced(
                kernels, plan, arguments.batches, arguments.shared, sizes, checks=checks
            )
        return traced_outputs(kernels, plan, results, run_sizes if self.with_sizes else None)

    def _run_groups(
        self, arguments: Arguments, sizes: BatchSizes, real: Array
    ) -> list[tuple[Array, Outputs]]:
        if not real.any():
            return []
        traces = self._traces_for(arguments, sizes)
        planner = TracePlanner(self.reader, arguments, sizes, pools=self.pools)
        groups = group_by_plan(planner, traces or PlanCache(), sizes, real)
        failed = [(rows, plan) for rows, plan in groups if isinstance(plan, TraceFailure)]
        if self.strict and failed:
            rows, why = failed[0]
            raise BatchError(
                f"Batch items {first_few(rows.tolist())} cannot run as a batch: {why.reason}.\n"
                "Without strict=True they run one at a time."
            ) from why.error
        reported = list(groups)
        if self.reader.traces_each_shape:
            groups = with_own_shapes(planner, groups, sizes)
        parts = []
        is_split = len(groups) > 1 or isinstance(groups[0][1], TraceFailure)
        if is_split and self.pools:
            self._refuse_split_statistics(arguments, sizes, groups, reported)
        alone = [row for rows, plan in groups if isinstance(plan, TraceFailure) for row in rows.tolist()]
        for row, outputs in zip(alone, run_alone(self.reader, arguments, alone)):
            parts.append((np.array([row]), outputs))
        for rows, plan in groups:
            if isinstance(plan, TraceFailure):
                continue
            batches, tables, own_sizes = arguments.batches, arguments.tables, sizes
            if is_split:
                batches, tables = self._picked(arguments, rows)
                own_sizes = BatchSizes.of(self.reader.kernels.arrays, batches, tables)
            else:
                rows = np.arange(len(real))
            is_kept = not is_split and traces is not None and plan in traces.plans
            outputs = self._run_plan(plan, batches, tables, arguments.shared, own_sizes, real[rows], is_kept)
            parts.append((rows, outputs))
        # Only now, since the samples might have failed alone too.
        self._report([why.reason for _, why in failed])
        return parts

    def _picked(self, arguments: Arguments, rows: Array) -> tuple[list[Tensor], list[Any]]:
        """Some rows, padded only as far as they need."""
        kernels = self.reader.kernels
        batches, tables = [], []
        for batch, table in zip(arguments.batches, arguments.tables):
            batch = kernels.arrays.take(batch, kernels.integers(rows), 0)
            for axis, length in enumerate([] if table is None else table[rows].max(0).tolist(), start=1):
                batch = kernels.fit(batch, axis, length)
            batches.append(batch)
            tables.append(None if table is None else table[rows])
        return batches, tables

    def _run_plan(
        self,
        plan: TracePlan,
        batches: list[Tensor],
        tables: list[Any],
        shared: list[Tensor],
        sizes: BatchSizes,
        real: Array,
        is_kept: bool,
    ) -> Outputs:
        kernels = self.reader.kernels
        has_tables = [table is not None for table in tables]

        def batched(batches: list[Tensor], shared: list[Tensor], given: list[Tensor]) -> list[Tensor]:
            waiting = iter(given)
            traced = BatchSizes.of(
                kernels.arrays, batches, [next(waiting) if has else None for has in has_tables]
            )
            return run_traced(kernels, plan, batches, shared, traced, checks=False)[0]

        if is_kept and plan.compiled is None:
            plan.compiled = self.reader.compiled(batched)
        if plan.compiled is None or not sizes.given or (real != sizes.real_rows()).any():
            with self.reader.running():
                results = run_on_host(kernels, plan, batches, shared, sizes, real)
        else:
            results = plan.compiled(
                batches, shared, [table.astype(np.int32) for table in tables if table is not None]
            )
        return outputs_on_host(plan, results, sizes, real)

    def _refuse_split_statistics(
        self, arguments: Arguments, sizes: BatchSizes, groups: list[PlanGroup], first: list[PlanGroup]
    ) -> None:
        plans = [plan for _, plan in groups if isinstance(plan, TracePlan)]
        is_pooled = any(plan.pooled_place is not None for plan in plans)
        if not is_pooled and (len(plans) == len(groups) or not self.reader.takes_batch_statistics(arguments)):
            return
        rows, plan = next((group for group in first if isinstance(group[1], TraceFailure)), first[-1])
        if isinstance(plan, TraceFailure):
            reason = plan.reason
        else:
            reason = f"they take another path at {first_failed_guard(first[0][1].conditions, sizes.sample(rows[0]))}"
        raise BatchError(
            "BatchNorm in training needs all the samples in one batch, but batch items "
            f"{first_few(rows.tolist())} cannot run in it: {reason}.\n"
            "Run the model in evaluation mode, or change that part of it."
        )

    def _report(self, reasons: list[str]) -> None:
        self.fallbacks = reasons
        for reason in reasons:
            if self.warns and reason not in self._warned:
                self._warned.add(reason)
                message = f"exact runs samples one at a time, which is slower: {reason}."
                warnings.warn(message, BatchWarning, stacklevel=_USER_FRAME)
