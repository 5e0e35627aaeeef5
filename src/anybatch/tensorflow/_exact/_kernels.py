"""The kernels that TensorFlow does in its own way."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from anybatch._exact import traced
from anybatch.tensorflow._exact._arrays import ARRAYS
from anybatch.tensorflow._exact._internals import is_compiling

Tensor = traced.Tensor
Length = traced.Length

# A line is the elements that follow one position along the ragged axes, such as a pixel's channels.
_SHORT_LINE = 16
"""From this length on, overwriting the padded lines is faster than a select."""
_LONG_LINE = 64
"""From this length on, it is also faster than a product with the mask, which can only write zeros."""
_CUBIC_TABLE = 1024
"""`ResizeBicubic` looks its weights up in a table with so many steps."""


def _runs_op_by_op_on_a_cpu() -> bool:
    """There a select that broadcasts takes several times as long as a copy. XLA fuses it, and a GPU does not mind."""
    return not is_compiling() and not tf.config.get_visible_devices("GPU")


class TensorFlowKernels(traced.Kernels):
    def with_copies(self, x: Tensor, real: Tensor, is_source: Tensor, otherwise: Tensor) -> Tensor:
        if len(x.shape) == 1 or not _runs_op_by_op_on_a_cpu():
            return super().with_copies(x, real, is_source, otherwise)
        source_row = self.arrays.argmax(tf.cast(is_source, tf.int32), 0, True)
        source = tf.stop_gradient(x)[source_row]
        # A scatter into a tensor without elements raises, unless it has no positions.
        positions = tf.where(~real & (tf.size(x, tf.int64) > 0))
        copies = self.arrays.broadcast_to(
            source, [self.arrays.shape(positions)[0], *self.arrays.shape(source)]
        )
        return tf.tensor_scatter_nd_update(
            x, positions, tf.where(tf.reduce_any(is_source), copies, otherwise)
        )

    def region(
        self,
        rank: int,
        axes: tuple[int, ...],
        sizes: Sequence[Tensor],
        lengths: Sequence[Length],
        frame: traced.RunFrame,
        keys: tuple[int, ...],
        device: object,
    ) -> traced.RegionMask:
        if len(axes) == 1 or not _runs_op_by_op_on_a_cpu():
            return super().region(rank, axes, sizes, lengths, frame, keys, device)
        # Copying a sample's mask of the later axes, or an empty one, is much faster than an `and` that broadcasts.
        real = tf.sequence_mask(sizes[-1], lengths[-1])
        # Row 0 of the choices is the empty mask, and row i + 1 is sample i's.
        own = self.column(tf.range(1, frame.rows + 1), 2)
        for size, length in zip(sizes[-2::-1], lengths[-2::-1]):
            choices = tf.concat([tf.zeros_like(real[:1]), real], 0)
            real = tf.gather(choices, tf.sequence_mask(size, length, tf.int32) * own)
        by_axis = dict(zip(axes, lengths))
        shape = [frame.rows, *[by_axis.get(axis, 1) for axis in range(1, rank)]]
        return traced.RegionMask(self.arrays.reshape(real, shape), axes, frame, keys)

    def fill(self, x: Tensor, where: traced.RegionMask, value: Any, spare: bool) -> Tensor:
        if not x.dtype.is_floating or not _runs_op_by_op_on_a_cpu():
            return super().fill(x, where, value, spare)
        outer = where.axes[-1] + 1
        has_lines = all(axis in where.axes or x.shape[axis] == 1 for axis in range(1, outer))
        line = x.shape[outer:].num_elements() or 0
        shortest = _LONG_LINE if value == 0 else _SHORT_LINE
        if has_lines and line >= shortest:
            return self._overwritten(x, where.real, outer, value)
        if value == 0:
            return tf.math.multiply_no_nan(x, tf.cast(where.real, x.dtype))
        return super().fill(x, where, value, spare)

    def _overwritten(self, x: Tensor, real: Tensor, outer: int, value: Any) -> Tensor:
        """`real` has the first `outer` axes of `x`. This costs at most a copy, and a little for each place."""
        positions = tf.where(~self.squeeze(real, range(outer, len(x.shape))))
        shape = [self.arrays.shape(positions)[0], *self.arrays.shape(x)[outer:]]
        return tf.tensor_scatter_nd_update(x, positions, tf.fill(shape, self.arrays.asarray(value, x.dtype)))

    def shift_axes(self, x: Tensor, moves: Sequence[tuple[int, Any, int, int, Length]], fill: Any) -> Tensor:
        """Gathering pixels of a few channels is slow. So an image's rows are copied once for each amount that they
        may move sideways, and whole rows are gathered from those copies."""
        is_image = [move[0] for move in moves] == [1, 2] and len(x.shape) == 4
        has_few_channels = is_image and 0 < (x.shape[3] or 0) < _SHORT_LINE
        if not has_few_channels or not _runs_op_by_op_on_a_cpu():
            return super().shift_axes(x, moves, fill)
        (_, down, _, _, height), (_, right, least, most, width) = moves
        rows, old_height, old_width, channels = self.arrays.shape(x)
        # Each image gets a row of fill, and each row enough of it that only fill moves on into the next.
        pitch = self.larger(width, old_width + most)
        line = tf.reshape(self.arrays.pad(x, [(0, 0), (0, 1), (0, pitch - old_width), (0, 0)], fill), [-1])
        # A pixel between two copies moves the second one further. The last gap completes a row.
        gaps = [least, *[1] * (most - least), pitch - most]
        pieces = []
        for gap in gaps:
            pieces += [line, tf.fill([gap * channels], self.arrays.asarray(fill, x.dtype))]
        copies = self.arrays.reshape(tf.concat(pieces[1:], 0), [-1, pitch, channels])
        index = self.line(height) - self.column(down, 2)
        index = tf.where((index >= 0) & (index < old_height), index, old_height)
        index += self.column(((right - least) * rows + tf.range(rows)) * (old_height + 1), 2)
        moved = self.arrays.narrow(self.arrays.take(copies, index, 0), 2, 0, width)
        return self.arrays.reshape(moved, [rows, height, width, channels])

    def shift(
        self, x: Tensor, axis: int, amount: Any, least: int, most: int, length: Length, fill: Any
    ) -> Tensor:
        if not self.arrays.is_array(amount) or not _runs_op_by_op_on_a_cpu():
            return super().shift(x, axis, amount, least, most, length, fill)
        shape = self.arrays.shape(x)
        index = self.line(length) - self.column(amount, 2)
        is_real = self.along((index >= 0) & (index < shape[axis]), axis + 1, axis)
        is_real = self.arrays.broadcast_to(is_real, [*shape[:axis], length])
        is_real = self.arrays.reshape(is_real, [*shape[:axis], length, *[1] * (len(shape) - axis - 1)])
        return self._overwritten(self.take(x, axis, index), is_real, axis + 1, fill)

    def matrix_product(self, a: Tensor, b: Tensor) -> Tensor:
        if len(a.shape) == 2 or len(b.shape) > 2:
            return tf.matmul(a, b)
        # With a batch of small matrices on the left, the weights would be read again for each.
        *outer, inner = self.arrays.shape(a)
        product = tf.matmul(self.arrays.reshape(a, [-1, inner]), b)
        return self.arrays.reshape(product, [*outer, self.arrays.shape(b)[1]])

    def unsqueeze(self, x: Tensor, axis: int) -> Tensor:
        return tf.expand_dims(x, axis)

    def squeeze(self, x: Tensor, axes: int | Sequence[int]) -> Tensor:
        squeezed = [axes] if isinstance(axes, int) else list(axes)
        return tf.squeeze(x, squeezed) if squeezed else x

    def split(self, x: Tensor, lengths: Sequence[int], axis: int) -> list[Tensor]:
        if len(set(lengths)) == 1:
            return list(tf.split(x, len(lengths), axis))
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
