"""Rows that may be fillers or empty samples.

A filler's sizes are all 0. So are those of an empty sample, if each padded input has one axis:

    sizes                 [3]    [0]
    x.sum(1) + bias       ...    bias     an empty sample gets this, and it does a filler no harm
    x.mean(1)             ...    0        alone it would get NaN, so the row is taken for a filler

A plan runs such a row as a filler, so that it counts in no statistic. Then the reader calls the model plainly on an
empty sample, and that result replaces the row's zeros unless the model rejects the sample or gives NaN.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anybatch._core import Array
from anybatch._exact._arguments import Arguments
from anybatch._exact._ir import Tensor
from anybatch._exact._traced._batch_sizes import BatchSizes
from anybatch._exact._traced._kernels import Kernels
from anybatch._exact._traced._outputs import BatchOutput, BatchOutputs
from anybatch._exact._traced._reader import EmptyResults, TraceReader


def ambiguous_rows(kernels: Kernels, arguments: Arguments, sizes: BatchSizes) -> Array | Tensor | None:
    """For each row, whether it may be a filler or an empty sample. None if no row can be."""
    ranks = {len(x.shape) for x, table in zip(arguments.batches, arguments.tables) if table is not None}
    if ranks != {2}:
        return None
    if sizes.on_host:
        is_empty = ~sizes.real_rows()
        return is_empty if is_empty.any() else None
    total = sum(sizes.columns[size] for size in sizes.given)
    return kernels.arrays.elementwise("equal", total, kernels.integers(0))


def empty_samples(reader: TraceReader, arguments: Arguments, is_empty: Array) -> dict[int, BatchOutputs]:
    """For sizes on the host: the output of each row that the model takes as an empty sample."""
    results = reader.call_on_empty(arguments, is_empty)
    if results is None:
        return {}
    arrays = reader.kernels.arrays
    # Under a JAX transform the values are unknown.
    accepted = arrays.on_host(_accepted_rows(reader.kernels, results, is_empty))
    samples = {}
    for row in np.flatnonzero(is_empty if accepted is None else accepted).tolist():
        leaves = []
        for x in results.tensors:
            own = x[min(row, x.shape[0] - 1)]
            leaves.append(BatchOutput(_without_nan(reader.kernels, own), None))
        samples[row] = BatchOutputs(leaves, results.structure)
    return samples


def with_empty_samples(
    reader: TraceReader, arguments: Arguments, outputs: BatchOutputs, is_empty: Array | Tensor
) -> BatchOutputs:
    """The outputs, with an empty sample's result in each of these rows where the model gives one."""
    results = reader.call_on_empty(arguments, is_empty)
    if results is None or list(results.structure.paths) != list(outputs.structure.paths):
        return outputs
    if not all(map(_fits, outputs.leaves, results.tensors)):
        return outputs
    accepted = _accepted_rows(reader.kernels, results, is_empty)
    leaves = []
    for path, leaf, x in zip(outputs.structure.paths, outputs.leaves, results.tensors):
        if leaf.axis is not None and not reader.is_for_loss(path):
            leaf = _with_rows(reader.kernels, leaf, x, accepted)
        leaves.append(leaf)
    return BatchOutputs(leaves, outputs.structure)


def rows_without_nan(kernels: Kernels, tensors: Sequence[Tensor], rows: Tensor) -> Tensor:
    """Those of the `rows` in which every tensor is finite. A tensor with one row stands for all."""
    arrays = kernels.arrays
    for x in tensors:
        if arrays.category(x.dtype) == "float" and 0 not in arrays.static_shape(x):
            finite = _is_finite(kernels, kernels.unsqueeze(x, 1))
            rows = rows & arrays.reduce(finite, "all", list(range(1, len(finite.shape))))
    return rows


def _accepted_rows(kernels: Kernels, results: EmptyResults, is_empty: Array | Tensor) -> Tensor:
    rows = is_empty if results.rows is None else results.rows
    return rows_without_nan(kernels, results.tensors, kernels.arrays.asarray(rows))


def _is_finite(kernels: Kernels, x: Tensor) -> Tensor:
    arrays = kernels.arrays
    magnitude = arrays.elementwise("absolute", kernels.widened(arrays.stop_gradient(x)))
    return magnitude < arrays.asarray(np.inf, magnitude.dtype)


def _without_nan(kernels: Kernels, x: Tensor) -> Tensor:
    arrays = kernels.arrays
    if arrays.category(x.dtype) != "float" or 0 in arrays.static_shape(x):
        return x
    return arrays.where(_is_finite(kernels, x), x, 0)


def _fits(leaf: BatchOutput, x: Tensor) -> bool:
    """Whether results that are stacked along a new first axis can be rows of this output."""
    if leaf.axis is None:
        return True
    if x.dtype != leaf.tensor.dtype or len(x.shape) != len(leaf.tensor.shape) + leaf.has_batch_axis:
        return False
    return not leaf.has_batch_axis or x.shape[leaf.axis + 1] == 1


def _with_rows(kernels: Kernels, leaf: BatchOutput, x: Tensor, accepted: Tensor) -> BatchOutput:
    batch_axis = leaf.axis
    assert batch_axis is not None
    arrays = kernels.arrays
    if leaf.has_batch_axis:
        x = kernels.squeeze(x, batch_axis + 1)
    lengths = arrays.shape(x)[1:]
    if leaf.shapes is not None and lengths:
        leaf = replace(leaf, shapes=_with_shape(kernels, leaf.shapes, lengths, accepted))
    if 0 in arrays.static_shape(x):
        return leaf
    batch = kernels.moved_axis(leaf.tensor, batch_axis, 0)
    for axis, length in enumerate(arrays.shape(batch)[1:], start=1):
        if isinstance(length, int) and isinstance(lengths[axis - 1], int):
            length = max(length, lengths[axis - 1])
            batch = kernels.fit(batch, axis, length)
        x = kernels.fit(x, axis, length)
    batch = arrays.where(kernels.column(accepted, len(x.shape)), x, batch)
    return replace(leaf, tensor=kernels.moved_axis(batch, 0, batch_axis))


def _with_shape(
    kernels: Kernels, shapes: Array | Tensor, lengths: Sequence[Tensor | int], accepted: Tensor
) -> Array | Tensor:
    """The table, with these lengths in the accepted rows."""
    arrays = kernels.arrays
    shape = kernels.from_numbers(lengths, [1, len(lengths)], arrays.index_dtype, None)
    return arrays.where(kernels.column(accepted, 2), shape, kernels.integers(shapes))
