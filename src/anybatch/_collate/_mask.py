"""Masks from sizes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anybatch._backends import backend_of
from anybatch._collate import _options as options


def mask(
    sizes: Any,
    *,
    like: Any,
    axes: int | Sequence[int] | None = None,
    stride: int | Sequence[int] = 1,
    side: str = "right",
) -> Any:
    """A boolean array that is True where `like` holds real data, in its library and on its device.

    Args:
        sizes: `[B, ndim]`, each sample's own shape; or `[B]` lengths.
        like: The padded batch, or a model's output for it.
        axes: The axes of a sample to cover, which gives `[B, *axes]`. By default all, which gives the
            shape of `like`. If `sizes` has one column for each of `axes`, those are their lengths.
        stride: How much smaller `like` is along `axes`. Sizes are divided by it and rounded up.
        side: The side that the padding is on.

    Examples:
        >>> import numpy as np, anybatch as ab
        >>> ab.mask(np.array([[1], [3]]), like=np.zeros((2, 3))).tolist()
        [[True, False, False], [True, True, True]]
    """
    backend = backend_of(like)
    if backend is None:
        raise TypeError(f"like must be the padded array; got {type(like).__name__}.")
    left = options.side(side) == "left"
    sizes = backend.beside(sizes, like)
    sizes = sizes[:, None] if len(sizes.shape) == 1 else sizes
    pairs = pair_axes(tuple(sizes.shape), tuple(like.shape), axes, stride)
    shape = (like.shape[0], *(like.shape[axis + 1] for axis, _, _ in sorted(pairs)))
    if 0 in shape and None not in shape:
        # Some libraries cannot compare arrays with no elements.
        return backend.beside(np.zeros(shape, bool), like)
    result = backend.arange(backend.extent(like, 0), like)[(slice(None), *[None] * len(pairs))] >= 0
    for at, (axis, column, step) in enumerate(sorted(pairs)):
        full = backend.extent(like, axis + 1)
        positions = backend.arange(full, like)[None, :]
        lengths = (sizes[:, column : column + 1] + (step - 1)) // step
        real = (full - 1 - positions if left else positions) < lengths
        result = result & real[(slice(None), *[slice(None) if a == at else None for a in range(len(pairs))])]
    return result


def pair_axes(
    table: tuple[int, ...],
    batch: tuple[int, ...],
    axes: int | Sequence[int] | None,
    stride: int | Sequence[int],
) -> list[tuple[int, int, int]]:
    """For each axis of a sample that is asked for: that axis, its column in the sizes, and its stride."""
    rank = len(batch) - 1
    if len(table) != 2 or rank < 0 or (None not in (table[0], batch[0]) and table[0] != batch[0]):
        raise ValueError(f"sizes of shape {table} do not have one row for each sample of an array {batch}.")
    if axes is None and table[1] != rank:
        raise ValueError(
            f"sizes describe {table[1]} axes, and a sample of the array {batch} has {rank}. "
            "Name the padded ones, for example axes=0 or axes=(-2, -1)."
        )
    wanted = tuple(range(rank)) if axes is None else options.integers("axes", axes)
    columns = wanted if table[1] == rank or table[1] != len(wanted) else tuple(range(len(wanted)))
    if not all(-rank <= a < rank and -table[1] <= c < table[1] for a, c in zip(wanted, columns)):
        raise ValueError(
            f"axes={axes} are not axes of both the sizes {table} and a sample of the array {batch}."
        )
    steps = options.integers("stride", stride, 1)
    if len(steps) not in (1, len(wanted)):
        raise ValueError(f"stride needs one number, or one for each of {len(wanted)} axes; got {stride}.")
    steps = steps * len(wanted) if len(steps) == 1 else steps
    return [(axis % rank, column % table[1], step) for axis, column, step in zip(wanted, columns, steps)]
