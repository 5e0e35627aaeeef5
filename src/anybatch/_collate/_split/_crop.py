"""Cutting a single array into its samples: a field of a batch, or a model's output.

An output has the sizes of an input, but not its shape. Features `(2, 256, 7, 8)` follow images of sizes
`[[3, 40, 60], [3, 50, 30]]` at stride 8 on their last two axes, and their channels follow nothing. The user names
those axes, unless the shapes leave no doubt.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from anybatch._backends import NativeArray, Shape
from anybatch._collate._layouts import Pack
from anybatch._collate._shape_rules import MAX_CHANNELS
from anybatch._collate._split._collated import cumulative_bounds, slice_axis, to_host
from anybatch._collate._split._mask import SizedAxis, match_axes
from anybatch._core import Array, BatchError

_EXPLAIN_AXES = (
    "For AXES, put those axes of one sample: (-2, -1) with channels first, (0, 1) with channels last."
)


def crop_rows(
    array: NativeArray, sizes: Array, axes: Sequence[SizedAxis], left: bool, name: str
) -> list[NativeArray]:
    """Each row of a padded array, without its padding."""
    shape = tuple(array.shape)
    samples = []
    for item, size in enumerate(sizes.tolist()):
        slices = [slice(None)] * (len(shape) - 1)
        for axis, column, stride in axes:
            length = -(-size[column] // stride)
            full = shape[axis + 1]
            # Unpadded kernels make a feature map shorter than size / stride, so only stride 1 is strict.
            if length < 0 or (length > full and stride == 1):
                raise BatchError(
                    f"Cannot crop {name} {shape} to batch item {item}'s size {tuple(size)}.\n"
                    "For a model's output, name its padded axes and its stride:\n"
                    f"  uncollate(output, sizes[path], axes=AXES, stride=STRIDE)\n{_EXPLAIN_AXES}\n"
                    "For STRIDE, put the factor by which the model shrinks them."
                )
            slices[axis] = slice(max(full - length, 0), full) if left else slice(0, length)
        samples.append(array[(item, *slices)])
    return samples


def crop_output(
    array: NativeArray,
    sizes: Array,
    axes: int | Sequence[int] | None,
    stride: int | Sequence[int],
    left: bool,
) -> list[NativeArray]:
    """A model's output for a padded field, as one array for each sample."""
    shape = tuple(array.shape)
    if shape == (len(sizes),):
        return list(array)
    if shape and shape[0] != len(sizes) and shape[0] == sizes[:, 0].sum():
        raise BatchError(
            f"The output {shape} has a row for each element of the {len(sizes)} samples, as a packed field has. "
            'To split it:\n  uncollate(output, sizes[path], layouts={"": Pack()})'
        )
    if axes is None and isinstance(stride, int) and stride:
        axes = _infer_padded_axes(shape[1:], sizes, stride) if shape else None
    if axes is None:
        raise BatchError(
            f"Cannot tell which axes of the output {shape} follow sizes such as {tuple(sizes[0].tolist())}.\n"
            f"Name them:\n  uncollate(output, sizes[path], axes=AXES, stride={stride})\n{_EXPLAIN_AXES}"
        )
    return crop_rows(array, sizes, match_axes(sizes.shape, shape, axes, stride), left, "the output")


def _infer_padded_axes(row_shape: Shape, sizes: Array, stride: int) -> tuple[int, ...] | None:
    """The axes to crop, or None if the shapes leave doubt. Channels that a model has changed are left whole."""
    rank = len(row_shape)
    longest = -(-sizes.max(0) // stride)
    if sizes.shape[1] != rank:
        if sizes.shape[1] != 1:
            return None
        matching = tuple(axis for axis in range(rank) if row_shape[axis] == longest[0])
        return matching if len(matching) == 1 else None

    padded_axes = []
    changed_channel_axes = 0
    for axis in range(rank):
        is_fixed = (sizes[:, axis] == sizes[0, axis]).all()
        follows_sizes = longest[axis] == row_shape[axis]
        if is_fixed and rank > 2 and sizes[0, axis] <= MAX_CHANNELS:
            changed_channel_axes += not follows_sizes
        elif is_fixed and not follows_sizes:
            return None
        else:
            padded_axes.append(axis)
    if changed_channel_axes > 1:
        return None
    return tuple(padded_axes)


def split_output(array: NativeArray, sizes: Array, layout: Pack) -> list[NativeArray]:
    """A model's output for a packed field, as one array for each sample."""
    if layout.rows:
        raise ValueError("Pick a sample out of rows by the batch's segments: output[segments == 0].")
    column = layout.axis if sizes.shape[1] > 1 else 0
    bounds = cumulative_bounds(sizes[:, column]).tolist()
    total = bounds[-1]
    full = array.shape[layout.axis]
    if total > full or (total < full and not layout.length):
        raise BatchError(
            f"Cannot split the output {tuple(array.shape)} along axis {layout.axis}: "
            f"the sizes add up to {total}. Give the layout that the field was packed with."
        )
    axis = layout.axis % len(array.shape)
    return [slice_axis(array, axis, start, stop) for start, stop in pairwise(bounds)]


def infer_packed_axis(shape: Shape, sizes: Array, name: str) -> int:
    """The axis along which samples of these sizes were joined into an array of this shape."""
    for allow_padding in (False, True):
        for axis, full in enumerate(shape):
            total = sizes[:, axis].sum()
            fits = total <= full if allow_padding else total == full
            non_empty = sizes[sizes[:, axis] > 0]
            other_axes_match = (np.delete(non_empty, axis, 1) == np.delete(shape, axis)).all()
            if fits and other_axes_match:
                return axis
    raise BatchError(f"Cannot split {name} {shape}: the sizes {sizes.tolist()[:4]} do not add up to it.")


def cuts_only_padding(array: NativeArray, sizes: Array, masks: Sequence[NativeArray]) -> bool:
    """Whether all that lies beyond each sample's size looks like fill, and no mask says that it is data.

    Fill does not change along a margin. And in the far corner of each row it is either the same for all samples,
    or a copy of the sample's own last element, as `fill="edge"` writes.
    """
    host = to_host(array)
    equal = partial(np.array_equal, equal_nan=host.dtype.kind == "f")
    is_padded_axis = np.asarray((sizes < host.shape[1:]).any(0))
    corners = []
    last_elements = []
    for row, size in zip(host, sizes.tolist()):
        for axis, length in enumerate(size):
            margin = np.moveaxis(row, axis, 0)[length:]
            if len(margin) and not equal(margin[0], margin[-1]):
                return False
        if row.size and 0 not in size and tuple(size) != row.shape:
            corners.append(_last_along(row, row.shape, is_padded_axis))
            last_elements.append(_last_along(row, size, is_padded_axis))
    is_constant = all(equal(corner, corners[0]) for corner in corners)
    if not is_constant and not all(map(equal, corners, last_elements)):
        return False
    return not any(_marks_left_padding(to_host(mask), sizes[:, is_padded_axis]) for mask in masks)


def _last_along(row: Array, lengths: Sequence[int], is_chosen_axis: Array) -> Array:
    index = tuple(length - 1 if chosen else slice(None) for length, chosen in zip(lengths, is_chosen_axis))
    last: Array = row[index]
    return last


def _marks_left_padding(mask: Array, lengths: Array) -> bool:
    """Whether this is the mask of samples of these lengths, with the data last."""
    if mask.ndim < 2 or len(mask) != len(lengths) or not mask.size:
        return False
    rows = mask.reshape(len(mask), -1)
    marked = rows.sum(1)
    counts = lengths.prod(1)
    # The mask may also cover axes that are not padded, so the two need only be proportional.
    is_proportional = (marked * counts.max() == counts * marked.max()).all()
    non_empty = rows[counts > 0]
    return bool(is_proportional and non_empty[:, -1].all() and not non_empty[:, 0].all())
