"""Moving each sample's block of elements to a place of its own.

    packed      [B, C, ...]    a a a    b b .    c . .        [1, C, N]    a a a b b c
    shifted     [B, C, ...]    a a a    b b .    c . .                     a a a 0    0 b b 0    0 c 0 0

On a CPU, NumPy copies the blocks, which is several times faster than Paddle gathers elements. No element goes to two
places, so the gradient is the same copy in the other direction.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from anybatch._backends import create_paddle_tensor
from anybatch._core import Array
from anybatch._exact import traced
from anybatch.paddle._exact._kernels._padding import (
    HostRegion,
    PaddlePaddingKernels,
    numpy_can_view,
    numpy_view,
)

Tensor = traced.Tensor
Index = tuple[int | slice, ...]


class Blocks(NamedTuple):
    """A tensor's shape, and some parts of it."""

    shape: list[int]
    indices: Sequence[Index]


class CopyingKernels(PaddlePaddingKernels):
    def shift(
        self, x: Tensor, axis: int, amount: Any, least: int, most: int, length: int, fill: float
    ) -> Tensor:
        if not numpy_can_view(x):
            return super().shift(x, axis, amount, least, most, length, fill)
        shape = list(x.shape)
        between = [slice(None)] * (axis - 1)
        sources: list[Index] = []
        targets: list[Index] = []
        for row, start in enumerate(np.broadcast_to(amount, shape[0]).tolist()):
            count = min(shape[axis], length - start)
            sources.append((row, *between, slice(count)))
            targets.append((row, *between, slice(start, start + count)))
        shifted = Blocks([*shape[:axis], length, *shape[axis + 1 :]], targets)
        return _CopyBlocks.apply(x, Blocks(shape, sources), shifted, fill)

    def real_blocks(
        self, x: Tensor, where: HostRegion | None, frame: traced.RunFrame
    ) -> tuple[Blocks, Blocks]:
        """Each real sample's part of `[B, C, ...]`, and its part of the packed tensor."""
        rows, channels, *others = x.shape
        cache = {} if where is None else where.cache
        key = "blocks", *others
        if key not in cache:
            cache[key] = _block_indices(rows, others, where, frame.real)
        real, spans, count = cache[key]
        return Blocks([rows, channels, *others], real), Blocks([1, channels, count], spans)

    def packed(self, x: Tensor, real: Blocks, spans: Blocks) -> Tensor:
        if numpy_can_view(x):
            return _CopyBlocks.apply(x, real, spans, None)
        by_channel = self.moved_axis(x, 1, 0).reshape([1, x.shape[1], -1])
        return self.arrays.take(by_channel, paddle.to_tensor(np.flatnonzero(_mask(real))), 2)

    def unpacked(self, line: Tensor, real: Blocks, spans: Blocks) -> Tensor:
        """With zeros in the padding."""
        if numpy_can_view(line):
            return _CopyBlocks.apply(line, spans, real, 0)
        rows, channels, *others = real.shape
        mask = _mask(real).ravel()
        # The padding takes a zero from the end.
        sources = np.where(mask, mask.cumsum() - 1, spans.shape[2])
        by_channel = self.arrays.take(self.pad_axis(line, 2, 0, 1, 0), paddle.to_tensor(sources), 2)
        return self.moved_axis(by_channel.reshape([channels, rows, *others]), 0, 1)


def _block_indices(
    rows: int, others: list[int], where: HostRegion | None, is_real: Array | None
) -> tuple[list[Index], list[Index], int]:
    """The indices of the samples in the padded and in the packed tensor, and the packed length. Fillers have none."""
    shapes = np.tile(np.array(others, int), (rows, 1))
    if where is not None:
        # `others` lacks the batch axis and the channels.
        shapes[:, np.array(where.axes) - 2] = np.transpose(where.sizes)
    real: list[Index] = []
    spans: list[Index] = []
    start = 0
    for row, lengths in enumerate(shapes.tolist()):
        if is_real is None or is_real[row]:
            end = start + math.prod(lengths)
            real.append((row, slice(None), *map(slice, lengths)))
            spans.append((0, slice(None), slice(start, end)))
            start = end
    return real, spans, start


def _mask(real: Blocks) -> Array:
    """True at the real elements of one channel."""
    mask = np.zeros([real.shape[0], 1, *real.shape[2:]], bool)
    for index in real.indices:
        mask[index] = True
    return mask


class _CopyBlocks(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: paddle.autograd.PyLayerContext,
        x: Tensor,
        sources: Blocks,
        targets: Blocks,
        fill: float | None,
    ) -> Tensor:
        """`fill` is for the places outside the blocks. None if there are none."""
        context.blocks = targets, sources
        result = create_paddle_tensor(paddle.empty, targets.shape, dtype=x.dtype, like=x)
        source = numpy_view(x)
        target = numpy_view(result)
        if fill is not None:
            target.fill(fill)
        for source_index, target_index in zip(sources.indices, targets.indices):
            block = source[source_index]
            place = target[target_index]
            # Splitting an axis never needs a copy, but merging may.
            if block.ndim > place.ndim:
                place = place.reshape(block.shape)
            place[...] = block.reshape(place.shape)
        return result

    @staticmethod
    def backward(context: paddle.autograd.PyLayerContext, gradient: Tensor) -> Tensor:
        return _CopyBlocks.apply(gradient, *context.blocks, 0)
