"""One call of `exact` in a framework that traces.

What happens depends on whether the sizes can be read while the call runs:

    on the host    Each sample gets a plan whose guards it passes, or else runs alone. The groups' outputs are joined.
    traced         No sample is known, so one plan must serve all. The run raises for a sample that fails its guards.

Plans are kept for the last few kinds of call, if the reader gives a `key` for the model's state.
"""

import warnings
from collections.abc import Hashable, Sequence

import numpy as np

from anybatch._core import Array, BatchError, BatchWarning, Tree, first_few
from anybatch._exact._arguments import Arguments
from anybatch._exact._ir import Tensor
from anybatch._exact._traced._alone import run_alone
from anybatch._exact._traced._batch_sizes import BatchSizes
from anybatch._exact._traced._grouping import PlanCache, PlanGroup, group_by_plan, with_own_shapes
from anybatch._exact._traced._guards import first_failed_guard
from anybatch._exact._traced._kernels import Kernels
from anybatch._exact._traced._outputs import BatchOutputs, join_outputs
from anybatch._exact._traced._plans import TraceFailure, TracePlan, TracePlanner
from anybatch._exact._traced._reader import BatchFunction, TraceReader
from anybatch._exact._traced._runs import outputs_on_host, run_on_host, run_traced, traced_outputs

_KEPT_CALLS = 16
_USER_FRAME = 6
"""How far up the stack a warning finds the caller of a framework's wrapper."""


class TracedExact:
    """A model on padded batches. Without `pools`, batch statistics too are each sample's own."""

    def __init__(
        self, reader: TraceReader, *, strict: bool = False, with_sizes: bool = False, pools: bool = True
    ) -> None:
        self.reader = reader
        self.strict = strict
        self.with_sizes = with_sizes
        self.pools = pools
        self.warns = True
        """Whether samples that run one at a time give a `BatchWarning`."""
        self.fallbacks: list[str] = []
        """Why samples of the last call did not run as one batch."""
        self._caches: dict[Hashable, PlanCache] = {}
        self._warned: set[str] = set()

    def __call__(self, /, *args: Tree, **kwargs: Tree) -> Tree:
        outputs = self.run(args, kwargs)
        if self.with_sizes:
            return outputs.whole(), outputs.sizes(self.reader.kernels)
        return outputs.whole()

    def per_sample(self, /, *args: Tree, **kwargs: Tree) -> list[Tree]:
        """What each sample would get as a batch of one. Filler rows get None."""
        arguments, sizes = self._read_arguments(args, kwargs)
        if not sizes.on_host:
            raise BatchError(
                "per_sample needs the sizes on the host, but they are traced. Call it outside of the compiled "
                "function, or crop the outputs later with the sizes from exact(model, with_sizes=True)."
            )
        real = sizes.real_rows()
        results: list[Tree] = [None] * len(real)
        for rows, outputs in self._run_groups(arguments, sizes, real):
            for position, row in enumerate(rows.tolist()):
                if real[row]:
                    results[row] = outputs.of_sample(position)
        return results

    def run(self, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> BatchOutputs:
        """Traced sizes give outputs with tables of shapes only under `with_sizes`."""
        arguments, sizes = self._read_arguments(args, kwargs)
        if not sizes.on_host:
            return self._run_traced(arguments, sizes)
        real = sizes.real_rows()
        if not real.any():
            return self._run_fillers(arguments, real)
        parts = self._run_groups(arguments, sizes, real)
        rows, outputs = parts[0]
        if len(parts) == 1 and len(rows) == sizes.rows:
            return outputs
        return join_outputs(self.reader.kernels, parts, sizes.rows)

    def _run_fillers(self, arguments: Arguments, real: Array) -> BatchOutputs:
        """For a batch without a real row. Ones at the padded size stand in for it."""
        kernels = self.reader.kernels
        arrays = kernels.arrays
        no_row = arrays.asarray(real)
        batches = []
        tables = []
        for batch, table in zip(arguments.batches, arguments.tables):
            shape = arrays.shape(batch)
            if 0 not in shape:
                batch = kernels.with_copies(batch, no_row, no_row, arrays.asarray(1, batch.dtype))
            batches.append(batch)
            tables.append(None if table is None else np.full_like(table, shape[1:]))
        sizes = BatchSizes.of(arrays, batches, tables)
        plan = TracePlanner(self.reader, arguments, sizes, pools=self.pools).for_any_sizes()
        if isinstance(plan, TraceFailure):
            raise BatchError(
                f"exact cannot run this model on a batch of filler rows alone: {plan.reason}."
            ) from plan.error
        with self.reader.running():
            results = run_on_host(kernels, plan, batches, arguments.shared, sizes, real)
        return outputs_on_host(plan, results, sizes, real)

    def run_groups(
        self, args: tuple[Tree, ...], kwargs: dict[str, Tree], real: Array
    ) -> list[tuple[Array, BatchOutputs]]:
        """The outputs of each group of rows, for sizes on the host. `real` tells fillers from empty samples."""
        return self._run_groups(*self._read_arguments(args, kwargs), real)

    def _read_arguments(
        self, args: tuple[Tree, ...], kwargs: dict[str, Tree]
    ) -> tuple[Arguments, BatchSizes]:
        self.fallbacks = []
        arrays = self.reader.kernels.arrays
        arguments = Arguments(args, kwargs, arrays)
        return arguments, BatchSizes.of(arrays, arguments.batches, arguments.tables, arguments.real_rows)

    def _cache_for(self, arguments: Arguments, sizes: BatchSizes) -> PlanCache | None:
        """The plans of earlier calls like this one. None if the reader keeps no trace."""
        model_key = self.reader.key(arguments)
        if model_key is None:
            return None
        arrays = self.reader.kernels.arrays
        signatures: list[Hashable] = [(x.dtype, arrays.static_shape(x)) for x in arguments.shared]
        for x, table in zip(arguments.batches, arguments.tables):
            if table is not None and sizes.on_host:
                # A plan for sizes on the host serves any padded lengths.
                signatures.append((x.dtype, False, len(x.shape)))
            else:
                signatures.append((x.dtype, table is None, arrays.static_shape(x)[1:]))
        key = model_key, arguments.key, tuple(signatures), sizes.on_host
        # The most recent comes last.
        cache = self._caches.pop(key, None) or PlanCache()
        self._caches[key] = cache
        for old in list(self._caches)[:-_KEPT_CALLS]:
            self._caches.pop(old, None)
        return cache

    def _run_traced(self, arguments: Arguments, sizes: BatchSizes) -> BatchOutputs:
        cache = self._cache_for(arguments, sizes) or PlanCache()
        if not cache.plans:
            planner = TracePlanner(self.reader, arguments, sizes, pools=self.pools)
            cache.plans.append(planner.for_any_sizes())
        plan = cache.plans[0]
        if isinstance(plan, TraceFailure):
            raise BatchError(
                f"exact cannot run this model with traced sizes: {plan.reason}.\n"
                "With the sizes on the host, outside of a compiled function, it runs such a model one sample at a time."
            ) from plan.error
        kernels = self.reader.kernels
        with self.reader.running():
            results, run_sizes = run_traced(
                kernels, plan, arguments.batches, arguments.shared, sizes, checks=True
            )
        return traced_outputs(kernels, plan, results, run_sizes if self.with_sizes else None)

    def _run_groups(
        self, arguments: Arguments, sizes: BatchSizes, real: Array
    ) -> list[tuple[Array, BatchOutputs]]:
        if not real.any():
            return []
        cache = self._cache_for(arguments, sizes)
        planner = TracePlanner(self.reader, arguments, sizes, pools=self.pools)
        first_groups = group_by_plan(planner, cache or PlanCache(), sizes, real)
        failed = [(rows, plan) for rows, plan in first_groups if isinstance(plan, TraceFailure)]
        if self.strict and failed:
            rows, failure = failed[0]
            raise BatchError(
                f"Batch items {first_few(rows.tolist())} cannot run as a batch: {failure.reason}.\n"
                "Without strict=True they run one at a time."
            ) from failure.error
        groups = first_groups
        if self.reader.traces_each_shape:
            groups = with_own_shapes(planner, groups, sizes)

        _, plan = groups[0]
        if len(groups) == 1 and isinstance(plan, TracePlan):
            is_kept = cache is not None and plan in cache.plans
            outputs = self._run_plan(
                plan, arguments.batches, arguments.tables, arguments.shared, sizes, real, is_kept
            )
            parts = [(np.arange(len(real)), outputs)]
        else:
            if self.pools:
                self._refuse_split_statistics(arguments, sizes, groups, first_groups)
            parts = self._run_apart(arguments, groups, real)
        # The warning comes only now, since the samples might have failed alone too.
        self._report([failure.reason for _, failure in failed])
        return parts

    def _run_apart(
        self, arguments: Arguments, groups: list[PlanGroup], real: Array
    ) -> list[tuple[Array, BatchOutputs]]:
        """First the samples that have no plan, one at a time, and then each plan on its own rows."""
        alone: list[int] = []
        for rows, plan in groups:
            if isinstance(plan, TraceFailure):
                alone += rows.tolist()
        parts = []
        for row, outputs in zip(alone, run_alone(self.reader, arguments, alone)):
            parts.append((np.array([row]), outputs))
        for rows, plan in groups:
            if isinstance(plan, TracePlan):
                batches, tables = self._take_rows(arguments, rows)
                sizes = BatchSizes.of(self.reader.kernels.arrays, batches, tables)
                outputs = self._run_plan(
                    plan, batches, tables, arguments.shared, sizes, real[rows], is_kept=False
                )
                parts.append((rows, outputs))
        return parts

    def _take_rows(self, arguments: Arguments, rows: Array) -> tuple[list[Tensor], list[Array | None]]:
        """Some rows of each batch, padded only as far as they need, and their sizes."""
        kernels = self.reader.kernels
        batches = []
        tables = []
        for batch, table in zip(arguments.batches, arguments.tables):
            batch = kernels.arrays.take(batch, kernels.integers(rows), 0)
            if table is not None:
                table = table[rows]
                for axis, length in enumerate(table.max(0).tolist(), start=1):
                    batch = kernels.fit(batch, axis, length)
            batches.append(batch)
            tables.append(table)
        return batches, tables

    def _run_plan(
        self,
        plan: TracePlan,
        batches: list[Tensor],
        tables: list[Array | None],
        shared: list[Tensor],
        sizes: BatchSizes,
        real: Array,
        is_kept: bool,
    ) -> BatchOutputs:
        """A plan that `is_kept` for later calls is worth compiling, if the framework can do that."""
        kernels = self.reader.kernels
        if is_kept and plan.compiled is None:
            has_tables = [table is not None for table in tables]
            plan.compiled = self.reader.compiled(_with_traced_sizes(kernels, plan, has_tables))
        # The compiled function gets only the sizes, which cannot tell an empty sample from a filler.
        if plan.compiled is None or not sizes.given or (real != sizes.rows_with_a_size()).any():
            with self.reader.running():
                results = run_on_host(kernels, plan, batches, shared, sizes, real)
        else:
            given = [table.astype(np.int32) for table in tables if table is not None]
            results = plan.compiled(batches, shared, given)
        return outputs_on_host(plan, results, sizes, real)

    def _refuse_split_statistics(
        self, arguments: Arguments, sizes: BatchSizes, groups: list[PlanGroup], first_groups: list[PlanGroup]
    ) -> None:
        """Raise if the model takes statistics of the batch. `first_groups` show why the batch is split."""
        plans = [plan for _, plan in groups if isinstance(plan, TracePlan)]
        is_pooled = any(plan.pooled_place is not None for plan in plans)
        if not is_pooled and len(plans) < len(groups):
            is_pooled = self.reader.takes_batch_statistics(arguments)
        if not is_pooled:
            return
        failed = [(rows, plan.reason) for rows, plan in first_groups if isinstance(plan, TraceFailure)]
        if failed:
            rows, reason = failed[0]
        else:
            _, main_plan = first_groups[0]
            rows, _ = first_groups[-1]
            reason = (
                f"they take another path at {first_failed_guard(main_plan.conditions, sizes.sample(rows[0]))}"
            )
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


def _with_traced_sizes(kernels: Kernels, plan: TracePlan, has_tables: Sequence[bool]) -> BatchFunction:
    """The plan as a function to compile. Its guards have been checked on the host."""

    def batched(batches: list[Tensor], shared: list[Tensor], given: list[Tensor]) -> list[Tensor]:
        remaining = iter(given)
        tables = [next(remaining) if has_table else None for has_table in has_tables]
        sizes = BatchSizes.of(kernels.arrays, batches, tables)
        results, _ = run_traced(kernels, plan, batches, shared, sizes, checks=False)
        return results

    return batched
