"""Calling the model on an empty sample, for rows that may be fillers too.

A filler's result gets a gradient of zero, and zero times an infinite derivative is NaN, as for the norm of an empty
sum. So the backward pass is tried here, and a row for which it raises or gives NaN is taken for a filler.
"""

from collections.abc import Sequence

import numpy as np
import paddle

from anybatch._core import Array
from anybatch._exact import arguments, traced


def run_on_empty(
    reader: traced.TraceReader, given: arguments.Arguments, is_empty: Array, weights: Sequence[paddle.Tensor]
) -> traced.EmptyResults | None:
    """One result for each row, or one for all if every input is padded."""
    differ = any(table is None for table in given.tables)
    accepted = np.zeros_like(is_empty)
    results = []
    for row in np.flatnonzero(is_empty).tolist() if differ else [0]:
        sample = []
        for x, table in zip(given.batches, given.tables):
            sample.append(x[row : row + 1] if table is None else paddle.zeros([1, 0], x.dtype))
        try:
            tensors, structure = reader.flatten(reader.probe(*given.holding(sample, given.shared)))
            accepted[row] = _has_finite_gradients(tensors, [*weights, *sample, *given.shared])
        except Exception:
            continue
        if accepted[row]:
            results.append(tensors)
    if not results or len({str([x.shape for x in tensors]) for tensors in results}) > 1:
        return None
    if not differ:
        return traced.EmptyResults([_stacked([x]) for x in results[0]], structure)
    positions = np.maximum(np.cumsum(accepted) - 1, 0)
    stacked = [_stacked([same[position] for position in positions]) for same in zip(*results)]
    return traced.EmptyResults(stacked, structure, accepted)


def _stacked(tensors: list[paddle.Tensor]) -> paddle.Tensor:
    first = tensors[0]
    if 0 in first.shape:
        return paddle.zeros([len(tensors), *first.shape], first.dtype)
    return paddle.concat([x.unsqueeze(0) for x in tensors])


def _has_finite_gradients(outputs: Sequence[paddle.Tensor], sources: Sequence[paddle.Tensor]) -> bool:
    outputs = [x for x in outputs if not x.stop_gradient and 0 not in x.shape]
    sources = list({id(x): x for x in sources if not x.stop_gradient}.values())
    if not outputs or not sources:
        return True
    zeros = [paddle.zeros_like(x) for x in outputs]
    gradients = paddle.grad(outputs, sources, zeros, retain_graph=True, allow_unused=True)
    return all(paddle.isfinite(x).all() for x in gradients if x is not None and x.is_dense())
