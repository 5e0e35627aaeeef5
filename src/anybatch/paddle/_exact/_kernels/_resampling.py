"""Interpolation and adaptive pooling along one axis, as a product with each sample's own matrix.

How Paddle rounds a position decides which element it reads, and that has changed between releases. So Paddle itself
is asked. For linear interpolation it resizes four lines:

    1 0 1 0 1 0    each result's weight for its even element        0 0 2 0 4 0    that weight times the element's index
    0 1 0 1 0 1    and for its odd one                              0 1 0 3 0 5
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F

from anybatch._core import Array, dtype_name
from anybatch._exact import traced
from anybatch.paddle._exact._kernels._padding import PaddlePaddingKernels, numpy_can_view, numpy_view

Tensor = traced.Tensor

ASYMMETRIC = "-asymmetric"
"""The end of a method's name for `align_mode=1`."""
_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "trilinear": 2, "bicubic": 4}
_LAYOUTS = {"linear": "NCW", "trilinear": "NCDHW"}
_LONGEST_PRODUCT = 512
"""Along a longer axis, gathering takes less time than a product."""


class PaddleResamplingKernels(PaddlePaddingKernels):
    def resample_axis(
        self,
        x: Tensor,
        axis: int,
        sizes: Sequence[traced.Length],
        frame: Any,
        keys: Any,
        length: int,
        factor: float | None,
        method: str,
        corners: bool,
        widening: None,
    ) -> Tensor:
        old = _each_length(sizes[0], keys[0], frame, x.shape[0])
        new = _each_length(sizes[1], keys[1], frame, x.shape[0])
        dtype = "float64" if x.dtype == paddle.float64 else "float32"
        count = _TAPS[method.removesuffix(ASYMMETRIC)]
        indices = np.zeros((count, len(old), length), np.int64)
        weights = np.zeros(indices.shape, dtype)
        for row, (old_length, new_length) in enumerate(zip(old, new)):
            row_indices, row_weights = _taps(old_length, new_length, factor, method, corners, dtype)
            indices[:, row, :new_length] = row_indices
            weights[:, row, :new_length] = row_weights
        if self._suits_matmul(x, axis):
            matrices = np.zeros((len(old), length, x.shape[axis]), dtype)
            rows, places = np.ogrid[: len(old), :length]
            for index, weight in zip(indices, weights):
                matrices[rows, places, index] += weight
            return self._apply_matrices(x, axis, matrices)
        if count == 1:
            return self.arrays.take_each(x, paddle.to_tensor(indices[0]), axis)
        total = 0
        for index, weight in zip(indices, weights):
            tap = self.widened(self.arrays.take_each(x, paddle.to_tensor(index), axis))
            total = total + tap * self.along(paddle.to_tensor(weight), x.ndim, axis)
        return total

    def pool_axis(
        self,
        x: Tensor,
        axis: int,
        size: traced.Length,
        wanted: traced.Length,
        length: int,
        width: int,
        lowest: Any,
    ) -> Tensor:
        if lowest is not None:
            return self._first_maxima(x, axis, size, wanted, length, width)
        if not self._suits_matmul(x, axis):
            return super().pool_axis(x, axis, size, wanted, length, width, lowest)
        old = np.broadcast_to(size, x.shape[0])[:, None, None]
        new = np.broadcast_to(wanted, x.shape[0])[:, None, None]
        place, index = np.ogrid[:length, : x.shape[axis]]
        in_window = (index >= place * old // new) & (index * new < (place + 1) * old) & (index < old)
        matrices = in_window / np.maximum(in_window.sum(2, keepdims=True), 1)
        return self._apply_matrices(x, axis, matrices.astype(dtype_name(x.dtype)))

    def grid_sample(self, x: Tensor, points: Tensor, *options: object) -> Tensor:
        return self.folded(F.grid_sample, x, points.flatten(0, 1), *options)

    def ragged_grid_sample(
        self, x: Tensor, sizes: Sequence[traced.Length], points: Tensor, *options: object
    ) -> Tensor:
        """Each sample's own border decides what lies outside, so Paddle gets one at a time."""
        extents = np.transpose([np.broadcast_to(size, x.shape[0]) for size in sizes]).tolist()
        results = []
        for sample, extent, grid in zip(x.unbind(), extents, points.unbind()):
            results.append(F.grid_sample(sample[(..., *map(slice, extent))], grid, *options))
        return paddle.stack(results)

    def _first_maxima(
        self, x: Tensor, axis: int, size: traced.Length, wanted: traced.Length, length: int, width: int
    ) -> Tensor:
        """The first of equal maxima gets the whole gradient. A short window repeats its last element."""
        size = self.column(size, 2)
        wanted = self.column(wanted, 2)
        place = self.line(length * width)
        output = place // width
        last = ((output + 1) * size - 1) // wanted
        windows = self.take(x, axis, self.smaller(output * size // wanted + place % width, last))
        windows = windows.reshape([*x.shape[:axis], length, width, *x.shape[axis + 1 :]])
        return self.extremes(windows, axis + 1, True, False)[0]

    def _suits_matmul(self, x: Tensor, axis: int) -> bool:
        """A product would spread an infinity along the axis. On other devices than a CPU, gathering is fast."""
        if not (numpy_can_view(x) and x.is_floating_point() and x.shape[axis] <= _LONGEST_PRODUCT):
            return False
        return bool(np.isfinite(numpy_view(x)).all())

    def _apply_matrices(self, x: Tensor, axis: int, matrices: Array) -> Tensor:
        """Apply `[B, new, old]` matrices along an axis."""
        shape = list(x.shape)
        rows, new, old = matrices.shape
        shape[axis] = new
        factor = paddle.to_tensor(matrices, place=x.place)
        if axis == x.ndim - 1:
            product = paddle.matmul(x.reshape([rows, -1, old]), factor, transpose_y=True)
        else:
            after = int(np.prod(shape[axis + 1 :]))
            product = paddle.matmul(factor.unsqueeze(1), x.reshape([rows, -1, old, after]))
        return product.reshape(shape)


def _each_length(length: int, key: int | None, frame: traced.RunFrame, rows: int) -> list[int]:
    """Every sample's length along an axis. Without a key, the axis is not ragged."""
    if key is None:
        return [length] * rows
    return frame.lengths(key)


@lru_cache(maxsize=4096)
def _taps(
    old: int, new: int, factor: float | None, method: str, corners: bool, dtype: str
) -> tuple[Array, Array]:
    """The elements that each of the `new` places reads, and their weights. Both are `[taps, new]`."""
    mode = method.removesuffix(ASYMMETRIC)
    count = _TAPS[mode]
    layout = _LAYOUTS.get(mode, "NCHW")
    ones = [1] * (len(layout) - 3)
    combs = np.arange(old) % count == np.arange(count)[:, None]
    lines = np.concatenate([combs, combs * np.arange(old)]).astype(dtype)
    options = {"size": [*ones, new]} if factor is None else {"scale_factor": [*ones, factor]}
    resized = F.interpolate(
        paddle.to_tensor(lines.reshape(1, 2 * count, *ones, old)),
        mode=mode,
        align_corners=corners,
        align_mode=int(mode != method),
        data_format=layout,
        **options,
    )
    weights, products = resized.numpy().reshape(2, count, new)
    indices = np.rint(products / np.where(weights == 0, 1, weights))
    return indices.clip(0, old - 1).astype(np.int64), weights
