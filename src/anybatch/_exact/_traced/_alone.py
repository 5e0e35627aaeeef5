"""Samples that have no plan, as plain calls of the model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anybatch._core import BatchError
from anybatch._exact._arguments import Arguments
from anybatch._exact._ir import Tensor
from anybatch._exact._traced._outputs import Output, Outputs
from anybatch._exact._traced._reader import Reader


def run_alone(reader: Reader, arguments: Arguments, rows: Sequence[int]) -> list[Outputs]:
    """Each sample's outputs, as those of a batch of one."""
    found = [reader.flatten(_call(reader, arguments, row, copies=1)) for row in rows]
    forms = [(tuple(structure.paths), tuple(len(x.shape) for x in tensors)) for tensors, structure in found]
    axes: dict[Any, list[int | None]] = {}
    for row, form, (tensors, _) in zip(rows, forms, found):
        if form not in axes:
            axes[form] = _batch_axes(reader, arguments, row, tensors)
        # A count of what a sample holds also doubles, but it is not 1 in every sample.
        axes[form] = [
            None if axis is None or x.shape[axis] != 1 else axis for x, axis in zip(tensors, axes[form])
        ]
    outputs = []
    for form, (tensors, structure) in zip(forms, found):
        leaves = []
        for x, axis in zip(tensors, axes[form]):
            shape = [length for own, length in enumerate(x.shape) if own != axis]
            table = np.array(shape, np.int64)[None]
            leaves.append(Output(x[None], 0, False, table) if axis is None else Output(x, axis, True, table))
        outputs.append(Outputs(leaves, structure))
    return outputs


def _call(reader: Reader, arguments: Arguments, row: int, *, copies: int) -> Any:
    samples = []
    for batch, table in zip(arguments.batches, arguments.tables):
        lengths = [] if table is None else table[row].tolist()
        sample = batch[(slice(row, row + 1), *[slice(0, length) for length in lengths])]
        samples.append(reader.kernels.arrays.concatenate([sample] * copies, 0))
    try:
        return reader.call(*arguments.holding(samples, arguments.shared))
    except Exception as error:
        shapes = " and ".join(str(tuple(sample.shape[1:])) for sample in samples)
        raise BatchError(
            f"batch item {row}, of shape {shapes}, fails in the model, as it would alone:\n"
            f"  {type(error).__name__}: {error}"
        ) from error


def _batch_axes(reader: Reader, arguments: Arguments, row: int, alone: Sequence[Tensor]) -> list[int | None]:
    """An axis of length 1 is the batch axis if it has length 2 for two copies of the sample."""
    if not any(1 in tuple(x.shape) for x in alone):
        return [None] * len(alone)
    try:
        twice, _ = reader.flatten(_call(reader, arguments, row, copies=2))
    except BatchError:
        # A model for one sample has no batch axis that could be found, so each output gains one.
        twice = list(alone)
    axes: list[int | None] = []
    for one, two in zip(alone, twice):
        grown = [axis for axis, pair in enumerate(zip(one.shape, two.shape)) if pair == (1, 2)]
        axes.append(grown[0] if grown else None)
    return axes
