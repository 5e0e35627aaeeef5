"""Running samples that have no plan, each in a plain call of the model.

No rule has then followed the batch axis through the model, and a shape such as `[1, 4]` does not show whether there is
one. So the model also runs on two copies of a sample, and the batch axis is the one that grows from 1 to 2.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from anybatch._core import BatchError, Tree
from anybatch._exact._arguments import Arguments
from anybatch._exact._ir import Tensor
from anybatch._exact._traced._outputs import BatchOutput, BatchOutputs
from anybatch._exact._traced._reader import TraceReader


def run_alone(reader: TraceReader, arguments: Arguments, rows: Sequence[int]) -> list[BatchOutputs]:
    """Each sample's outputs, as those of a batch of one."""
    calls = [reader.flatten(_call(reader, arguments, row, copies=1)) for row in rows]
    signatures = []
    axes: dict[Hashable, list[int | None]] = {}
    for row, (tensors, structure) in zip(rows, calls):
        ranks = tuple(len(x.shape) for x in tensors)
        signature = tuple(structure.paths), ranks
        signatures.append(signature)
        if signature not in axes:
            axes[signature] = _batch_axes(reader, arguments, row, tensors)
        # A count of what a sample holds also doubles, but it is not 1 in every sample.
        for index, (x, axis) in enumerate(zip(tensors, axes[signature])):
            if axis is not None and x.shape[axis] != 1:
                axes[signature][index] = None

    outputs = []
    for signature, (tensors, structure) in zip(signatures, calls):
        leaves = [_as_output(x, axis) for x, axis in zip(tensors, axes[signature])]
        outputs.append(BatchOutputs(leaves, structure))
    return outputs


def _as_output(x: Tensor, axis: int | None) -> BatchOutput:
    shape = [length for own, length in enumerate(x.shape) if own != axis]
    shapes = np.array(shape, np.int64)[None]
    if axis is None:
        return BatchOutput(x[None], 0, has_batch_axis=False, shapes=shapes)
    return BatchOutput(x, axis, has_batch_axis=True, shapes=shapes)


def _call(reader: TraceReader, arguments: Arguments, row: int, *, copies: int) -> Tree:
    samples = []
    for batch, table in zip(arguments.batches, arguments.tables):
        index = [slice(row, row + 1)]
        if table is not None:
            index += [slice(0, length) for length in table[row].tolist()]
        sample = batch[tuple(index)]
        samples.append(reader.kernels.arrays.concatenate([sample] * copies, 0))
    call = reader.call if copies == 1 else reader.probe
    try:
        return call(*arguments.holding(samples, arguments.shared))
    except Exception as error:
        shapes = " and ".join(str(tuple(sample.shape[1:])) for sample in samples)
        raise BatchError(
            f"batch item {row}, of shape {shapes}, fails in the model, as it would alone:\n"
            f"  {type(error).__name__}: {error}"
        ) from error


def _batch_axes(
    reader: TraceReader, arguments: Arguments, row: int, alone: Sequence[Tensor]
) -> list[int | None]:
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
