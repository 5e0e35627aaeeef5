"""Step 5: the memory of a batch, and the copies that write samples into it.

Each array of a batch is first a `PlannedArray`: a shape, a dtype and a function that writes it. Once all are known,
an `Allocator` provides their memory in one request, and each sample is copied once, straight into its place.
A loader passes its own allocator to get the batch in shared or pinned memory.

Padding is bound by memory traffic, so `write_samples` chooses between two orders of work. It fills a whole block and
copies over it if the block stays in the cache, and else copies the sample first and fills only the margins.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from anybatch._backends import Backend, NativeArray, Shape
from anybatch._collate._field import Column
from anybatch._collate._layouts import Keep, Layout, Pack
from anybatch._collate._memory_limit import memory_limit
from anybatch._collate._shape_rules import MAX_CHANNELS
from anybatch._core import Array, Tree, dtype_kind, storage_dtype

# TensorFlow aborts on, and JAX copies, a buffer that is less aligned than this.
ALIGNMENT = 64

ArraySpec = tuple[tuple[int, ...], np.dtype[Any]]
"""The shape and dtype of an array to allocate."""

# All in bytes.
_ALWAYS_FITS = 256 << 20
_CACHED_BATCH = 1 << 20
_CACHED_ROW = 8 << 20
_CACHED_IMAGE = 512 << 10
_SHORT_RUN = 4096


@dataclass(slots=True)
class PlannedArray:
    """An array of the batch that is not yet allocated."""

    column: Column | None
    """The field that it comes from or describes."""
    shape: Shape
    dtype: str
    write: Callable[..., NativeArray]
    """Takes an uninitialised NumPy array, and writes every element of it."""
    native: bool = False
    """If so, `write` takes no argument, and returns a new array of the column's own library."""

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * storage_dtype(self.dtype).itemsize


def plan_copy(column: Column | None, array: Array) -> PlannedArray:
    """The plan for a small array that is already computed, such as offsets."""
    return PlannedArray(column, array.shape, array.dtype.name, lambda out: out.__setitem__(..., array))


def check_memory(arrays: list[PlannedArray]) -> None:
    """Refuse a batch that cannot fit, since the kernel would grant it and then kill the process."""
    total = sum([array.nbytes for array in arrays])
    if total < _ALWAYS_FITS or total <= memory_limit():
        return
    largest = max(arrays, key=lambda array: array.nbytes)
    column = largest.column
    assert column is not None
    ragged_axes = []
    blamed = set()
    for axis, lengths in enumerate(zip(*column.shapes)):
        if min(lengths) < max(lengths):
            ragged_axes.append(axis)
            blamed.add(lengths.index(max(lengths)))
    blamed = blamed or {0}
    descriptions = [text if item in blamed else "" for item, text in enumerate(column.descriptions())]

    layout: Layout = Keep()
    # Integers may be indices, which packing would leave pointing into another sample.
    if len(ragged_axes) == 1 and dtype_kind(column.dtype) == "f":
        layout = Pack(axis=ragged_axes[0], offsets="offsets")
    problem = (
        f"the batch {tuple(largest.shape)} would take {total / 1e9:,.1f} GB, "
        f"and there are {memory_limit() / 1e9:,.1f} GB of memory; these samples set its size"
    )
    fix = column.field.fix(layout)
    advice = f"Resize or leave out such samples, plan batches with a budget, or do not pad:\n{fix}"
    raise column.field.error(problem, descriptions, advice, bad_data=True)


class UnpicklableValues(Exception):
    """Some kept values cannot leave the worker. `reasons` says why, by batch position."""

    def __init__(self, reasons: dict[int, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons


class Allocator:
    """Gives a batch private memory. Subclasses give pinned or shared memory, and serve one batch each.

    The collator calls `keep` for each kept field, then `allocate` once, then `export` for each array.
    """

    framework: str | None = None
    """The only framework that the loader can carry, if it has one."""
    carries_gradients = True
    adopts = False
    """Whether it takes arrays that were allocated elsewhere, as `_equal_shapes.py` makes them."""

    def keep(self, values: list[Tree]) -> list[Tree]:
        """The list for a kept field. May raise `UnpicklableValues`."""
        return values

    def allocate(self, specs: list[ArraySpec]) -> list[Array]:
        """Uninitialised buffers for all arrays of the batch."""
        return [aligned_empty(shape, dtype) for shape, dtype in specs]

    def export(self, buffer: Array, dtype: str, backend: Backend) -> NativeArray:
        """A written buffer as the array that goes into the batch."""
        return backend.from_numpy(buffer, dtype)

    def adopt(self, array: NativeArray, backend: Backend) -> NativeArray:
        """An array that was allocated elsewhere, as the one that goes into the batch."""
        return array


class _PrivateMemory(Allocator):
    adopts = True


PRIVATE_MEMORY: Allocator = _PrivateMemory()


def aligned_empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    # NumPy allocates rather than the framework, because it asks the kernel for huge pages.
    raw: Any = np.empty(prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw))
    return np.ndarray(shape, dtype, raw, -address % ALIGNMENT)


def region(shape: Shape, target: Shape, left: bool) -> tuple[slice, ...]:
    """Where a sample lies within its padded shape."""
    if left:
        return tuple([slice(full - length, full) for length, full in zip(shape, target)])
    return tuple([slice(0, length) for length in shape])


def fill_block(block: Array, fill: Array) -> None:
    """Fill a contiguous block. Zeros go in as bytes, which takes one `memset`."""
    if any(fill.tobytes()):
        block[...] = fill
    else:
        block.view(np.uint8).fill(0)


def write_samples(out: Array, samples: Sequence[Array], fill: Array | str, left: bool) -> None:
    """Copy each sample into its row of `out`, with `fill` around it."""
    if isinstance(fill, str):
        for row, sample in zip(out, samples):
            write_sample(row, sample, fill, left)
        return
    target = out.shape[1:]
    if out.nbytes <= _CACHED_BATCH:
        fill_block(out, fill)
        for row, sample in zip(out, samples):
            row[region(sample.shape, target, left)] = sample
        return
    if not left and _has_large_planes(out) and not any(fill.tobytes()):
        _write_planes(out, samples)
        return

    # From this axis on, a margin consists of many short runs, which are slow to fill one by one.
    short_axis = 0
    while short_axis < len(target) and out.strides[short_axis] > _SHORT_RUN:
        short_axis += 1
    row_is_cached = out.strides[0] <= _CACHED_ROW
    for row, sample in zip(out, samples):
        if row_is_cached and sample.shape[short_axis:] != target[short_axis:]:
            fill_block(row, fill)
            row[region(sample.shape, target, left)] = sample
        else:
            write_sample(row, sample, fill, left)


def _has_large_planes(out: Array) -> bool:
    """Whether these are images with their channels first, each too large for the cache."""
    return out.ndim == 4 and out.shape[1] <= MAX_CHANNELS and _CACHED_IMAGE < out.strides[0] <= _CACHED_ROW


def _write_planes(out: Array, samples: Sequence[Array]) -> None:
    """Pad with zeros one channel at a time, so that a plane is still in the cache when it is copied over."""
    full_channels, _, full_width = out.shape[1:]
    for row, row_bytes, sample in zip(out, out.view(np.uint8), samples):
        channels, height, width = sample.shape
        if width == full_width:
            row[:channels, :height] = sample
            row_bytes[:channels, height:] = 0
        else:
            destination = row[:channels, :height, :width]
            if sample.size and sample.dtype == out.dtype and sample.strides[-1] == out.itemsize:
                # With each line as one item, NumPy does less work between the lines.
                line = f"V{width * out.itemsize}"
                destination = destination.view(line)
                sample = sample.view(line)
            for channel in range(channels):
                row_bytes[channel].fill(0)
                destination[channel] = sample[channel]
        if channels < full_channels:
            row_bytes[channels:] = 0


def write_sample(row: NativeArray, sample: NativeArray, fill: NativeArray | str, left: bool) -> None:
    """Copy one sample into its row, then fill the margin beyond it, axis by axis. Takes tensors too."""
    shape, target = sample.shape, row.shape
    data = region(shape, target, left)
    row[data] = sample
    repeats_edge = isinstance(fill, str)
    if repeats_edge and 0 in shape:
        row[...] = 0  # An empty sample has no edge to repeat.
        return
    for axis in reversed(range(len(shape))):
        length, full = shape[axis], target[axis]
        if length == full:
            continue
        if left:
            margin, edge = slice(0, full - length), full - length
        else:
            margin, edge = slice(length, full), length - 1
        if repeats_edge:
            # Adding False makes a copy, in any library.
            row[(*data[:axis], margin)] = row[(*data[:axis], slice(edge, edge + 1))] + False
        else:
            row[(*data[:axis], margin)] = fill


def length_mask(lengths: Sequence[int] | Array, full: int, left: bool) -> Array:
    """`[..., full]`, True on each length's own elements."""
    dtype = np.int16 if full < 2**15 else np.int64  # Narrow integers compare several times as fast.
    positions: Array = np.arange(full, dtype=dtype)
    limits: Array = np.asarray(lengths, dtype)[..., None]
    if left:
        return positions >= full - limits
    return positions < limits


def nested_list_mask(levels: list[list[int]], target: Shape, left: bool) -> Array:
    """For nested lists with these lengths at each level, the mask `[B, *target[:len(levels)]]`."""
    mask = length_mask(levels[0], target[0], left)
    for lengths, full in zip(levels[1:], target[1:]):
        placed_lengths = np.zeros(mask.shape, np.int64)
        placed_lengths[mask] = lengths
        mask = length_mask(placed_lengths, full, left)
    return mask
