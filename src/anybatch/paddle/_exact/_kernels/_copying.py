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
from anybatch.paddle._exact._kernels._padding import PaddingKernels, Region, is_in_reach, memory_of

Tensor = traced.Tensor
Index = tuple[int | slice, ...]


class Blocks(NamedTuple):
    """A tensor's shape, and some parts of it."""

    shape: list[int]
    indices: Sequence[Index]


class CopyingKernels(PaddingKernels):
    def shift(
        self, x: Tensor, axis: int, amount: Any, least: int, most: int, length: int, fill: Any
    ) -> Tensor:
        if not is_in_reach(x):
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
        return _Copied.apply(x, Blocks(shape, sources), shifted, fill)

    def real_blocks(self, x: Tensor, where: Region | None, frame: traced.RunFrame) -> tuple[Blocks, Blocks]:
        """Each real sample's part of `[B, C, ...]`, and its part of the packed tensor."""
        rows, channels, *others = x.shape
        made = {} if where is None else where.made
        name = "blocks", *others
        if name not in made:
            shapes = np.tile(np.array(others, int), (rows, 1))
            if where is not None:
                shapes[:, np.array(where.axes) - 2] = np.transpose(where.sizes)
            is_real = [True] * rows if frame.real is None else frame.real.tolist()
            real, spans, count = [], [], 0
            for row, lengths in enumerate(shapes.tolist()):
                if is_real[row]:
                    start, count = count, count + math.prod(lengths)
                    real.append((row, slice(None), *map(slice, lengths)))
                    spans.append((0, slice(None), slice(start, count)))
            made[name] = real, spans, count
        real, spans, count = made[name]
        return Blocks([rows, channels, *others], real), Blocks([1, channels, count], spans)

    def packed(self, x: Tensor, real: Blocks, spans: Blocks) -> Tensor:
        if is_in_reach(x):
            return _Copied.apply(x, real, spans, None)
        by_channel = self.moved_axis(x, 1, 0).reshape([1, x.shape[1], -1])
        return self.arrays.take(by_channel, paddle.to_tensor(np.flatnonzero(_mask(real))), 2)

    def unpacked(self, line: Tensor, real: Blocks, spans: Blocks) -> Tensor:
        """With zeros in the padding."""
        if is_in_reach(line):
            return _Copied.apply(line, spans, real, 0)
        rows, channels, *others = real.shape
        mask = _mask(real).ravel()
        # The padding takes a zero from the end.
        sources = np.where(mask, mask.cumsum() - 1, spans.shape[2])
        by_channel = self.arrays.take(self.pad_axis(line, 2, 0, 1, 0), paddle.to_tensor(sources), 2)
        return self.moved_axis(by_channel.reshape([channels, rows, *others]), 0, 1)


def _mask(real: Blocks) -> Array:
    """For one channel."""
    mask = np.zeros([real.shape[0], 1, *real.shape[2:]], bool)
    for index in real.indices:
        mask[index] = True
    return mask


class _Copied(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Tensor, sources: Blocks, targets: Blocks, fill: float | None) -> Tensor:
        """`fill` is for the places outside the blocks. None if there are none."""
        context.blocks = targets, sources
        result = create_paddle_tensor(paddle.empty, targets.shape, dtype=x.dtype, like=x)
        source, target = memory_of(x), memory_of(result)
        if fill is not None:
            target.fill(fill)
        for start, end in zip(sources.indices, targets.indices):
            block, place = source[start], target[end]
            # Splitting an axis never needs a copy, but merging may.
            if block.ndim > place.ndim:
                place = place.reshape(block.shape)
            place[...] = block.reshape(place.shape)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _Copied.apply(gradient, *context.blocks, 0)
