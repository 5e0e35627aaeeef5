"""Laying each channel's real elements end to end, for BatchNorm in training, and putting them back.

    [B, C, ...]    a a a    b b .    c . .        [1, C, N]    a a a b b c

Each direction is the other's gradient.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import paddle

from anybatch._backends._paddle_versions import create
from anybatch._dtypes import Array
from anybatch._exact import traced
from anybatch.paddle._exact._kernels._padding import PaddingKernels, Region, is_in_reach, memory_of

Tensor = traced.Tensor


class Places(NamedTuple):
    shape: list[int]
    """Of the padded tensor."""
    blocks: list[tuple[tuple[Any, ...], slice, tuple[int, ...]]]
    """For each sample, its real part of the padded tensor, its part of the packed one, and its shape."""
    count: int


class PackingKernels(PaddingKernels):
    def real_places(self, x: Tensor, where: Region | None, frame: traced.RunFrame) -> Places:
        shape = list(x.shape)
        name = "places", *shape[2:]
        if where is not None and name in where.made:
            return Places(shape, *where.made[name])
        own = np.tile(np.array(shape[2:], int), (shape[0], 1))
        if where is not None:
            own[:, np.array(where.axes) - 2] = np.transpose(where.sizes)
        is_real = [True] * shape[0] if frame.real is None else frame.real.tolist()
        blocks = []
        count = 0
        for row, lengths in enumerate(own.tolist()):
            if is_real[row]:
                start, count = count, count + math.prod(lengths)
                blocks.append(((row, slice(None), *map(slice, lengths)), slice(start, count), (-1, *lengths)))
        if where is not None:
            where.made[name] = blocks, count
        return Places(shape, blocks, count)

    def packed(self, x: Tensor, places: Places) -> Tensor:
        if is_in_reach(x):
            return _Packed.apply(x, places)
        by_channel = self.moved_axis(x, 1, 0).reshape([1, x.shape[1], -1])
        return self.arrays.take(by_channel, paddle.to_tensor(np.flatnonzero(_mask(places))), 2)

    def unpacked(self, line: Tensor, places: Places) -> Tensor:
        if is_in_reach(line):
            return _Unpacked.apply(line, places)
        rows, channels, *others = places.shape
        mask = _mask(places).ravel()
        # The padding takes a zero from the end.
        sources = np.where(mask, mask.cumsum() - 1, places.count)
        by_channel = self.arrays.take(self.pad_axis(line, 2, 0, 1, 0), paddle.to_tensor(sources), 2)
        return self.moved_axis(by_channel.reshape([channels, rows, *others]), 0, 1)


def _mask(places: Places) -> Array:
    mask = np.zeros([places.shape[0], 1, *places.shape[2:]], bool)
    for real, _, _ in places.blocks:
        mask[real] = True
    return mask


class _Packed(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Tensor, places: Places) -> Tensor:
        context.places = places
        line = create(paddle.empty, [1, places.shape[1], places.count], dtype=x.dtype, like=x)
        source, target = memory_of(x), memory_of(line)[0]
        for real, span, shape in places.blocks:
            target[:, span].reshape(shape)[...] = source[real]
        return line

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _Unpacked.apply(gradient, context.places)


class _Unpacked(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, line: Tensor, places: Places) -> Tensor:
        context.places = places
        x = create(paddle.zeros, places.shape, dtype=line.dtype, like=line)
        source, target = memory_of(line)[0], memory_of(x)
        for real, span, shape in places.blocks:
            target[real] = source[:, span].reshape(shape)
        return x

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _Packed.apply(gradient, context.places)
