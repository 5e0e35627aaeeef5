"""Cutting one array of a batch, or a model's output, back into samples."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from anybatch._backends import backend_of
from anybatch._collate._layouts import Pack
from anybatch._collate._mask import pair_axes
from anybatch._core import Array, BatchError


def on_host(array: Any) -> Array:
    backend = backend_of(array)
    return np.asarray(array) if backend is None else backend.to_numpy(array)


_AXES = "For AXES, put those axes of one sample: (-2, -1) with channels first, (0, 1) with channels last."


def crop(array: Any, sizes: Array, pairs: list[tuple[int, int, int]], left: bool, name: str) -> list[Any]:
    """Each row of a padded array, less its padding."""
    samples = []
    for at, shape in enumerate(sizes.tolist()):
        index: list[Any] = [at, *[slice(None)] * (len(array.shape) - 1)]
        for axis, column, step in pairs:
            length, full = -(-shape[column] // step), array.shape[axis + 1]
            # Unpadded kernels make a feature map shorter than size / stride, so only stride 1 is strict.
            if length < 0 or (length > full and step == 1):
                raise BatchError(
                    f"Cannot crop {name} {tuple(array.shape)} to batch item {at}'s size {tuple(shape)}.\n"
                    "For a model's output, name its padded axes and its stride:\n"
                    f"  uncollate(output, sizes[path], axes=AXES, stride=STRIDE)\n{_AXES}\n"
                    "For STRIDE, put the factor by which the model shrinks them."
                )
            index[axis + 1] = slice(max(full - length, 0), full) if left else slice(0, length)
        samples.append(array[tuple(index)])
    return samples


def split(array: Any, axis: int, lengths: Sequence[int], starts: Sequence[int] | None = None) -> list[Any]:
    """The pieces of a packed array."""
    starts = list(accumulate(lengths, initial=0)) if starts is None else starts
    return [array[(slice(None),) * axis + (slice(start, start + n),)] for start, n in zip(starts, lengths)]


def packed_axis(shape: tuple[int, ...], sizes: Array, name: str) -> int:
    """The axis along which samples of these sizes were joined into an array of this shape."""
    for exact in (True, False):
        for axis, full in enumerate(shape):
            total, real = sizes[:, axis].sum(), sizes[sizes[:, axis] > 0]
            others_match = all((real[:, a] == n).all() for a, n in enumerate(shape) if a != axis)
            if others_match and (total == full or (total < full and not exact)):
                return axis
    raise BatchError(f"Cannot split {name} {shape}: the sizes {sizes.tolist()[:4]} do not add up to it.")


def crop_output(
    array: Any, sizes: Array, axes: int | Sequence[int] | None, stride: int | Sequence[int], left: bool
) -> list[Any]:
    """A model's output as one array a sample."""
    shape = tuple(array.shape)
    if len(shape) == 1 and shape[0] == len(sizes):
        return list(array)
    if shape and len(sizes) != shape[0] == sizes[:, 0].sum():
        raise BatchError(
            f"The output {shape} has a row for each element of the {len(sizes)} samples, as a packed field has. "
            'To split it:\n  uncollate(output, sizes[path], layouts={"": Pack()})'
        )
    if axes is None:
        axes = _evident_axes(shape, sizes, stride)
    return crop(array, sizes, pair_axes(sizes.shape, shape, axes, stride), left, "the output")


def split_output(array: Any, sizes: Array, layout: Pack) -> list[Any]:
    """A model's output for a packed field, as one array a sample."""
    if layout.rows:
        raise ValueError("Pick a sample out of rows by the batch's segments: output[segments == 0].")
    lengths, full = sizes[:, layout.axis if sizes.shape[1] > 1 else 0].tolist(), array.shape[layout.axis]
    if sum(lengths) > full or (sum(lengths) < full and not layout.length):
        raise BatchError(
            f"Cannot split the output {tuple(array.shape)} along axis {layout.axis}: "
            f"the sizes add up to {sum(lengths)}. Give the layout that the field was packed with."
        )
    return split(array, layout.axis % len(array.shape), lengths)


def _evident_axes(shape: tuple[int, ...], sizes: Array, stride: int | Sequence[int]) -> tuple[int, ...]:
    """The axes to crop, where the shapes leave no doubt. Channels that a model has changed are left whole."""
    rank, step = len(shape) - 1, stride if isinstance(stride, int) else 0
    if step and sizes.shape[1] == rank:
        lengths = -(-sizes // step)
        fixed = np.asarray((sizes == sizes[0]).all(0))
        channels = [rank > 2 and fixed[a] and sizes[0, a] <= 4 for a in range(rank)]
        reaches = [lengths[:, a].max() == shape[a + 1] for a in range(rank)]
        if all(channels[a] or reaches[a] or not fixed[a] for a in range(rank)) and (
            sum(channel and not reach for channel, reach in zip(channels, reaches)) < 2
        ):
            return tuple(a for a in range(rank) if not channels[a])
    elif step and sizes.shape[1] == 1 and rank:
        matching = [a for a in range(rank) if shape[a + 1] == -(-int(sizes.max()) // step)]
        if len(matching) == 1:
            return (matching[0],)
    raise BatchError(
        f"Cannot tell which axes of the output {shape} follow sizes such as {tuple(sizes[0].tolist())}.\n"
        f"Name them:\n  uncollate(output, sizes[path], axes=AXES, stride={stride})\n{_AXES}"
    )


def cuts_only_padding(array: Any, sizes: Array, masks: Sequence[Any]) -> bool:
    """Whether all that lies beyond each sample's size looks like fill, and no mask says that it is data."""
    host = on_host(array)
    same = partial(np.array_equal, equal_nan=host.dtype.kind == "f")
    padded = np.asarray((sizes < host.shape[1:]).any(0))
    corners, edges = [], []
    for row, shape in zip(host, sizes.tolist()):
        margins = [np.moveaxis(row, axis, 0)[length:] for axis, length in enumerate(shape)]
        if not all(same(margin[0], margin[-1]) for margin in margins if len(margin)):
            return False
        if row.size and 0 not in shape and tuple(shape) != row.shape:
            corners.append(row[tuple(-1 if cut else slice(None) for cut in padded)])
            edges.append(row[tuple(n - 1 if cut else slice(None) for n, cut in zip(shape, padded))])
    if not all(same(corner, corners[0]) for corner in corners) and not all(map(same, corners, edges)):
        return False
    return not any(_marks_left_padding(on_host(mask), sizes[:, padded]) for mask in masks)


def _marks_left_padding(mask: Array, lengths: Array) -> bool:
    """Whether this is the mask of samples of these lengths, with the data last."""
    if mask.ndim < 2 or len(mask) != len(lengths) or not mask.size:
        return False
    rows, counts = mask.reshape(len(mask), -1), lengths.prod(1)
    multiple = rows.sum(1) * counts.max() == counts * rows.sum(1).max()
    return bool(multiple.all() and rows[counts > 0, -1].all() and not rows[counts > 0, 0].all())
