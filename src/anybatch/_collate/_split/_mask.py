"""`mask`: building a padding mask from sizes, for a batch or for a model's smaller output.

It uses only indexing, arithmetic and comparisons, so it runs on any device and inside a traced graph.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anybatch._backends import NativeArray, Shape, backend_of
from anybatch._collate import _options as options


class SizedAxis(NamedTuple):
    """An axis of one sample of an array, and where its lengths come from."""

    axis: int
    column: int
    """Its column in the sizes."""
    stride: int
    """The sizes are divided by this, and rounded up."""


def mask(
    sizes: NativeArray,
    *,
    like: NativeArray,
    axes: int | Sequence[int] | None = None,
    stride: int | Sequence[int] = 1,
    side: str = "right",
) -> NativeArray:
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
    sizes = backend.to_device_of(sizes, like)
    if len(sizes.shape) == 1:
        sizes = sizes[:, None]
    sized_axes = sorted(match_axes(tuple(sizes.shape), tuple(like.shape), axes, stride))
    shape = (like.shape[0], *(like.shape[sized.axis + 1] for sized in sized_axes))
    if 0 in shape and None not in shape:
        # Some libraries cannot compare arrays with no elements.
        return backend.to_device_of(np.zeros(shape, bool), like)

    # Start from True of shape [B, 1, ...], and broadcast each axis's own mask into it.
    new_axes: list[slice | None] = [None] * len(sized_axes)
    result = backend.arange(backend.extent(like, 0), like)[(slice(None), *new_axes)] >= 0
    for place, (axis, column, step) in enumerate(sized_axes):
        full = backend.extent(like, axis + 1)
        positions = backend.arange(full, like)[None, :]
        lengths = (sizes[:, column : column + 1] + (step - 1)) // step
        if left:
            positions = full - 1 - positions
        index = list(new_axes)
        index[place] = slice(None)
        is_real = positions < lengths
        result = result & is_real[(slice(None), *index)]
    return result


def match_axes(
    sizes_shape: Shape, batch_shape: Shape, axes: int | Sequence[int] | None, stride: int | Sequence[int]
) -> list[SizedAxis]:
    """Validate the arguments `axes` and `stride`, and find each axis's column in the sizes."""
    rank = len(batch_shape) - 1
    if len(sizes_shape) != 2 or rank < 0 or _known_to_differ(sizes_shape[0], batch_shape[0]):
        raise ValueError(
            f"sizes of shape {sizes_shape} do not have one row for each sample of an array {batch_shape}."
        )
    column_count = sizes_shape[1]
    if axes is not None:
        wanted = options.integers("axes", axes)
    elif column_count == rank:
        wanted = tuple(range(rank))
    else:
        raise ValueError(
            f"sizes describe {column_count} axes, and a sample of the array {batch_shape} has {rank}. "
            "Name the padded ones, for example axes=0 or axes=(-2, -1)."
        )

    columns = wanted
    if column_count != rank and column_count == len(wanted):
        columns = tuple(range(column_count))  # The sizes describe only the named axes.
    for axis, column in zip(wanted, columns):
        if not (-rank <= axis < rank and -column_count <= column < column_count):
            raise ValueError(
                f"axes={axes} are not axes of both the sizes {sizes_shape} and a sample of the array {batch_shape}."
            )

    strides = options.integers("stride", stride, 1)
    if len(strides) == 1:
        strides *= len(wanted)
    if len(strides) != len(wanted):
        raise ValueError(f"stride needs one number, or one for each of {len(wanted)} axes; got {stride}.")
    return [
        SizedAxis(axis % rank, column % column_count, step)
        for axis, column, step in zip(wanted, columns, strides)
    ]


def _known_to_differ(length: int | None, other: int | None) -> bool:
    return length is not None and other is not None and length != other
