"""The kernels that TensorFlow does in its own way."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from anybatch._exact import traced
from anybatch.tensorflow._exact._arrays import ARRAYS

Tensor = traced.Tensor
Length = traced.Length

_CUBIC_TABLE = 1024
"""`ResizeBicubic` looks its weights up in a table with so many steps."""


class TensorFlowKernels(traced.Kernels):
    def unsqueeze(self, x: Tensor, axis: int) -> Tensor:
        return tf.expand_dims(x, axis)

    def squeeze(self, x: Tensor, axes: int | Sequence[int]) -> Tensor:
        gone = [axes] if isinstance(axes, int) else list(axes)
        return tf.squeeze(x, gone) if gone else x

    def split(self, x: Tensor, lengths: Sequence[int], axis: int) -> list[Tensor]:
        return list(tf.split(x, list(lengths), axis))

    def unbind(self, x: Tensor, axis: int) -> list[Tensor]:
        return list(tf.unstack(x, axis=axis))

    def resample_axis(
        self,
        x: Tensor,
        axis: int,
        sizes: Sequence[Any],
        frame: object,
        keys: object,
        length: Length,
        factor: float | None,
        method: str,
        corners: bool,
        widening: Length | None,
    ) -> Tensor:
        if method != "keys-cubic":
            return super().resample_axis(
                x, axis, sizes, frame, keys, length, factor, method, corners, widening
            )
        size, wanted = (tf.reshape(self.integers(each), [-1, 1]) for each in sizes)
        scale = tf.cast(size, tf.float32) / tf.cast(wanted, tf.float32)
        source = (tf.cast(self.line(length), tf.float32) + 0.5) * scale - 0.5
        part = tf.round((source - tf.floor(source)) * _CUBIC_TABLE) / _CUBIC_TABLE
        # Elements beyond the edge are left out, and the weights of the others are scaled up.
        total = weights = 0.0
        for step in range(-1, 3):
            index = self.rounded_down(source) + step
            weight = tf.where((index >= 0) & (index < size), self.cubic(part - step, -0.5), 0.0)
            weight = self.along(weight, len(x.shape), axis)
            total += weight * self.take(x, axis, tf.minimum(index, size - 1))
            weights += weight
        return tf.math.divide_no_nan(total, weights)


KERNELS = TensorFlowKernels(ARRAYS)
