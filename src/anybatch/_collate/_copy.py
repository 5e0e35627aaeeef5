"""Writing samples straight into their places in a padded array."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anybatch._backends import Shape
from anybatch._core import Array

# Within the cache, filling a block whole and copying over it beats filling its margins in many short runs.
_SMALL_BATCH, _CACHED_ROW, _SHORT_RUN = 1 << 20, 8 << 20, 4096
_CACHED_IMAGE = 512 << 10


def region(shape: Shape, target: Shape, left: bool) -> tuple[slice, ...]:
    """Where a sample lies within its padded shape."""
    if left:
        return tuple([slice(full - length, full) for length, full in zip(shape, target)])
    return tuple([slice(0, length) for length in shape])


def fill_whole(block: Array, fill: Array) -> None:
    """Zeros go in as bytes, which takes one `memset`. The block is contiguous."""
    if any(fill.tobytes()):
        block[...] = fill
    else:
        block.view(np.uint8).fill(0)


def write_samples(out: Array, samples: Sequence[Array], fill: Any, left: bool) -> None:
    """Copy each sample into its row of `out`, with `fill` around it."""
    target, repeats = out.shape[1:], isinstance(fill, str)
    if not repeats and out.nbytes <= _SMALL_BATCH:
        fill_whole(out, fill)
        for row, sample in zip(out, samples):
            row[region(sample.shape, target, left)] = sample
        return
    if not repeats and not left and _has_large_planes(out) and not any(fill.tobytes()):
        _write_planes(out, samples)
        return
    prefill = not repeats and out.strides[0] <= _CACHED_ROW
    # The first axis along which a margin is a short run.
    short = next((axis for axis in range(len(target)) if out.strides[axis] <= _SHORT_RUN), len(target))
    for row, sample in zip(out, samples):
        if prefill and sample.shape[short:] != target[short:]:
            fill_whole(row, fill)
            row[region(sample.shape, target, left)] = sample
        else:
            write_sample(row, sample, fill, left)


def _has_large_planes(out: Array) -> bool:
    """Whether these are images with their channels first, each too large for the cache."""
    return out.ndim == 4 and out.shape[1] <= 4 and _CACHED_IMAGE < out.strides[0] <= _CACHED_ROW


def _write_planes(out: Array, samples: Sequence[Array]) -> None:
    """Pad with zeros one channel at a time, so that a plane is still in the cache when it is copied over."""
    channels, _, full_width = out.shape[1:]
    for row, as_bytes, sample in zip(out, out.view(np.uint8), samples):
        count, height, width = sample.shape
        if width == full_width:
            row[:count, :height] = sample
            as_bytes[:count, height:] = 0
        else:
            inside = row[:count, :height, :width]
            if sample.size and sample.dtype == out.dtype and sample.strides[-1] == out.itemsize:
                # With each line as one item, NumPy does less work between the lines.
                line = f"V{width * out.itemsize}"
                inside, sample = inside.view(line), sample.view(line)
            for channel in range(count):
                as_bytes[channel].fill(0)
                inside[channel] = sample[channel]
        if count < channels:
            as_bytes[count:] = 0


def write_sample(row: Any, sample: Any, fill: Any, left: bool) -> None:
    """Copy one sample into its row, then fill the margin beyond it, axis by axis. Takes torch tensors too."""
    shape, target = sample.shape, row.shape
    inside = region(shape, target, left)
    row[inside] = sample
    if isinstance(fill, str) and 0 in shape:
        row[...] = 0  # An empty sample has no edge to repeat.
        return
    for axis in reversed(range(len(shape))):
        length, full = shape[axis], target[axis]
        if length == full:
            continue
        margin = slice(0, full - length) if left else slice(length, full)
        if isinstance(fill, str):
            edge = full - length if left else length - 1
            # Adding False makes a copy, in any library.
            row[(*inside[:axis], margin)] = row[(*inside[:axis], slice(edge, edge + 1))] + False
        else:
            row[(*inside[:axis], margin)] = fill


def length_mask(lengths: Any, full: int, left: bool) -> Array:
    """`[..., full]`, True on each length's own elements."""
    narrow = np.int16 if full < 2**15 else np.int64  # Narrow integers compare several times as fast.
    positions, lengths = np.arange(full, dtype=narrow), np.asarray(lengths, narrow)[..., None]
    return positions >= narrow(full) - lengths if left else positions < lengths  # type: ignore[no-any-return]


def level_masks(levels: list[list[int]], target: Shape, left: bool) -> list[Array]:
    """For nested lists, one mask a level: `[B, target[0]]`, `[B, target[0], target[1]]` and so on."""
    masks = [length_mask(levels[0], target[0], left)]
    for lengths, full in zip(levels[1:], target[1:]):
        placed = np.zeros(masks[-1].shape, np.int64)
        placed[masks[-1]] = lengths
        masks.append(length_mask(placed, full, left))
    return masks
