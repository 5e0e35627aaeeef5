"""Running a plan on a batch.

A filler row runs as a copy of a real row, and its results are dropped. Zeros would not do: a model may divide by
them, and a gradient of zero times an infinite derivative would put NaN into the weights' gradients.

With traced sizes, the guards are computed inside the framework's graph, which raises for a sample that fails one.
Such a sample runs as a filler. Its float outputs are NaN, in case a compiler drops the check.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from anybatch._core import Array
from anybatch._exact._ir import Dim, Expr, Memo, Spec, Tensor, batch_axis, evaluate
from anybatch._exact._traced._batch_sizes import BatchSizes
from anybatch._exact._traced._guards import Guard, first_failed_guard
from anybatch._exact._traced._kernels import Kernels
from anybatch._exact._traced._outputs import BatchOutput, BatchOutputs
from anybatch._exact._traced._plans import TracePlan
from anybatch._exact._traced._run_sizes import HostSizes, TracedSizes, as_numbers

_SHOWN = 5
_REFUSED = (
    "exact cannot run some samples of this batch: their sizes do not fit the tensor or the model's trace."
)
_ADVICE = (
    "A sample that the model rejects fails alone too. If the model's Python branches on a length, make that step "
    "unconditional, or pass the sizes on the host, outside of a compiled function, or use predict."
)


def run_on_host(
    kernels: Kernels,
    plan: TracePlan,
    batches: list[Tensor],
    shared: list[Tensor],
    sizes: BatchSizes,
    real: Array,
) -> list[Tensor]:
    """The outputs and then the state. All real samples pass the plan's guards."""
    arrays = kernels.arrays
    sources = np.where(real, np.arange(len(real)), real.argmax())
    values = {size: np.append(column[sources], sizes.limits[size]) for size, column in sizes.columns.items()}
    is_real = None
    if not real.all():
        is_real = arrays.asarray(real)
        batches = [arrays.take(batch, kernels.integers(sources), 0) for batch in batches]
    run_sizes = HostSizes(arrays, len(real), is_real, values)
    run_sizes.compute(plan.each, plan.padded)
    results = plan.routine.run(run_sizes, [*batches, *shared])
    return [_as_batch(kernels, x, spec, is_real, None) for x, spec in zip(results, plan.routine.specs)]


def run_traced(
    kernels: Kernels,
    plan: TracePlan,
    batches: list[Tensor],
    shared: list[Tensor],
    sizes: BatchSizes,
    *,
    checks: bool,
) -> tuple[list[Tensor], TracedSizes]:
    """The outputs and then the state. With `checks`, the run raises for a sample that does not pass the guards."""
    arrays = kernels.arrays
    real = _traced_real_rows(kernels, sizes)
    refused = None
    if checks:
        passes = _check_guards(kernels, plan, sizes, real)
        refused = ~passes
        real = real & passes

    # Fillers copy the first real row. If there is none, they are ones at the padded size.
    first = arrays.cast(arrays.argmax(kernels.cast(real, arrays.index_dtype), 0, True), arrays.index_dtype)
    is_source = real & arrays.elementwise("equal", arrays.arange(sizes.rows), first)
    values = {}
    for size, column in sizes.columns.items():
        values[size] = kernels.with_copies(column, real, is_source, kernels.integers(sizes.limits[size]))
    inputs = []
    for batch in batches:
        inputs.append(kernels.with_copies(batch, real, is_source, arrays.asarray(1, batch.dtype)))

    run_sizes = TracedSizes(arrays, sizes.rows, real, values, sizes.limits)
    run_sizes.compute(plan.each, plan.padded)
    results = plan.routine.run(run_sizes, [*inputs, *shared])
    outputs = [_as_batch(kernels, x, spec, real, refused) for x, spec in zip(results, plan.routine.specs)]
    return outputs, run_sizes


def _traced_real_rows(kernels: Kernels, sizes: BatchSizes) -> Tensor:
    """What `BatchSizes.real_rows` gives on the host."""
    arrays = kernels.arrays
    real = arrays.broadcast_to(arrays.asarray(not sizes.given), [sizes.rows])
    for size in sizes.given:
        real = real | arrays.elementwise("not_equal", sizes.columns[size], kernels.integers(0))
    if sizes.flags is not None:
        real = real | arrays.asarray(sizes.flags)
    return real


def _check_guards(kernels: Kernels, plan: TracePlan, sizes: BatchSizes, real: Tensor) -> Tensor:
    """For each row, whether it passes the guards or is a filler. Computing this raises unless all are true."""
    arrays = kernels.arrays
    memo: Memo = {size: as_numbers(arrays, value) for size, value in sizes.values().items()}
    passes = real
    for size in sizes.given:
        passes = passes & (sizes.columns[size] <= sizes.limits[size])
    for condition, guard in plan.conditions.items():
        answer = evaluate(condition, memo).tensor
        passes = passes & (answer if guard.expected else ~answer)
    tables = [kernels.integers(value) for value in sizes.values().values()]
    explain = partial(_refusal_message, plan.conditions, list(sizes.values()), len(sizes.symbols))
    return arrays.checked(passes | ~real, f"{_REFUSED}\n{_ADVICE}", explain, tables)


def _refusal_message(
    conditions: dict[Expr, Guard],
    order: list[Expr],
    count: int,
    passes: Array,
    *tables: Array,
) -> str:
    """`tables` hold the values of the symbols in `order`: first `count` lengths, and then their limits."""
    limits = {size: int(np.max(table)) for size, table in zip(order[count:], tables[count:])}
    lines = []
    for row, lengths in enumerate(np.stack(tables[:count], axis=-1).reshape(-1, count).tolist()):
        values = dict(zip(order, lengths))
        if np.ravel(passes)[row]:
            continue
        place = first_failed_guard(conditions, values | limits)
        if any(length > limit for length, limit in zip(lengths, limits.values())):
            place = f"the padded lengths {tuple(limits.values())}"
        if place is not None:
            lines.append(f"\n  batch item {row}, of sizes {tuple(lengths)}, does not fit {place}")
    if len(lines) > _SHOWN:
        lines[_SHOWN:] = [f"\n  and {len(lines) - _SHOWN:,} more"]
    return f"{_REFUSED}{''.join(lines)}\n{_ADVICE}"


def _as_batch(kernels: Kernels, x: Tensor, spec: Spec, real: Tensor | None, refused: Tensor | None) -> Tensor:
    """The samples along the model's batch axis, with zeros for the fillers."""
    if spec.shared:
        return x
    arrays = kernels.arrays
    rank = len(x.shape)
    if real is not None:
        other = arrays.asarray(0, x.dtype)
        if refused is not None and spec.elements.category == "float":
            # A compiler may drop the check.
            other = arrays.where(kernels.column(refused, rank), math.nan, other)
        x = arrays.where(kernels.column(real, rank), x, other)
    axis = batch_axis(spec.shape)
    if not spec.axis_offset:
        if axis == 0:
            return x
        x = kernels.unsqueeze(x, 1)
    if axis is None:
        return x
    return kernels.moved_axis(kernels.squeeze(x, axis + 1), 0, axis)


def outputs_on_host(
    plan: TracePlan, results: Sequence[Tensor], sizes: BatchSizes, real: Array
) -> BatchOutputs:
    memo: Memo = dict(sizes.columns)

    def table(lengths: Sequence[Dim]) -> Array:
        shapes = np.zeros((len(real), len(lengths)), np.int64)
        with np.errstate(all="ignore"):
            for axis, length in enumerate(lengths):
                shapes[:, axis] = evaluate(length, memo) * real
        return shapes

    return _outputs(plan, results, table)


def traced_outputs(
    kernels: Kernels, plan: TracePlan, results: Sequence[Tensor], sizes: TracedSizes | None
) -> BatchOutputs:
    """With tables of shapes only if `sizes` is given."""
    arrays = kernels.arrays

    def table(lengths: Sequence[Dim]) -> Tensor:
        if sizes is None:
            return None
        sizes.compute([length for length in lengths if isinstance(length, Expr)], [])
        # The first column is dropped again. It is there for an output without axes, whose table has no column.
        numbers = [0]
        for length in lengths:
            numbers.append(sizes.each[length] if isinstance(length, Expr) else length)
        shapes = kernels.from_numbers(numbers, [sizes.rows, len(numbers)], arrays.index_dtype, None)
        return arrays.where(kernels.column(sizes.real, 2), shapes[:, 1:], 0)

    return _outputs(plan, results, table)


def _outputs(
    plan: TracePlan, results: Sequence[Tensor], table: Callable[[Sequence[Dim]], Tensor]
) -> BatchOutputs:
    """Write the model's state, and give its outputs."""
    count = len(plan.reading.outputs)
    if plan.reading.write_state is not None:
        plan.reading.write_state(results[count:])
    leaves = []
    for x, spec in zip(results[:count], plan.routine.specs):
        if spec.shared:
            leaves.append(BatchOutput(x, None))
            continue
        axis = batch_axis(spec.shape)
        lengths = [length for own, length in enumerate(spec.shape) if own != axis]
        leaves.append(BatchOutput(x, axis or 0, axis is not None, table(lengths)))
    return BatchOutputs(leaves, plan.reading.structure)
