"""Splitting the output of a plain call on samples of equal shapes, and checking that this is right."""

import numpy as np

from anybatch._core import BatchError, Path, Tree, decode_raw, dtype_kind, format_path, storage_dtype
from anybatch._exact._predict._axes import Axes
from anybatch._exact._predict._items import MODEL_IO
from anybatch._exact._predict._padding import HostArray

_TOLERANCE = 1e-3
"""Rounding, even in TF32, moves a result by less than this share of its scale."""
_HALF_TOLERANCE = 5e-2
"""The same in half precision."""


def row_of(output: Tree, axes: Axes, row: int, rows: int) -> Tree:
    """One sample's output as a batch of one. Raises unless every array has a row for each sample."""
    leaves = []
    for path, leaf in MODEL_IO.leaves_with_paths(output):
        if isinstance(leaf, HostArray):
            axis = axes.get(path)
            if axis is None or leaf.shape[axis] != rows:
                raise BatchError(f"{_name(path)} has no batch axis")
            leaf = HostArray(leaf.values.take([row], axis), leaf.dtype)
        elif not isinstance(leaf, (type(None), str)):
            raise BatchError(f"{_name(path)} is no array, so it cannot be split among the samples")
        leaves.append(leaf)
    return MODEL_IO.with_leaves(output, leaves)


def require_same(alone: Tree, batched: Tree) -> None:
    """Raise if a sample's output depends on the others in its batch."""
    found = dict(MODEL_IO.leaves_with_paths(batched))
    for path, leaf in MODEL_IO.leaves_with_paths(alone):
        if isinstance(leaf, HostArray) and not _is_close(leaf, found[path]):
            raise BatchError(f"{_name(path)} differs between a batch and a sample alone")


def _is_close(alone: HostArray, batched: HostArray) -> bool:
    if alone.shape != batched.shape:
        return False
    expected = decode_raw(alone.values, alone.dtype)
    found = decode_raw(batched.values, batched.dtype)
    if dtype_kind(alone.dtype) not in "fc":
        # Rounding may tip a few classes of an argmax.
        return bool(np.count_nonzero(expected != found) <= _TOLERANCE * expected.size)
    tolerance = _TOLERANCE
    if storage_dtype(alone.dtype).itemsize < 4:
        tolerance = _HALF_TOLERANCE
    scale = float(np.abs(expected).max(initial=0, where=np.isfinite(expected)))
    return bool(np.allclose(found, expected, rtol=0, atol=tolerance * scale, equal_nan=True))


def _name(path: Path) -> str:
    if path:
        return f"output {format_path(path)!r}"
    return "the output"
