"""TensorFlow tensors, eager or in a graph such as that of `tf.data`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._core import Array, BatchError
from anybatch.geometry._libraries import _numpy
from anybatch.geometry._libraries._base import Fill, Library, Size, integer_range, with_size


def _as_images(array: Any, axis: int) -> Any:
    """The array as `[N, H, W, C]`, the only layout that TensorFlow resizes."""
    rank = array.shape.rank
    if axis == -3 and rank in (3, 4):
        return array if rank == 4 else tf.expand_dims(array, 0)
    shape = tf.shape(array)
    channels = shape[-1] if axis == -3 else 1
    return tf.reshape(array, [tf.reduce_prod(shape[:axis]), shape[axis], shape[axis + 1], channels])


def _from_images(images: Any, like: Any, axis: int, size: Size) -> Any:
    rank = like.shape.rank
    if axis == -3 and rank in (3, 4):
        return images if rank == 4 else tf.squeeze(images, [0])
    lengths = [tf.shape(like)[at] if length is None else length for at, length in enumerate(like.shape)]
    return tf.reshape(images, with_size(lengths, axis, size))


class TensorFlowLibrary(Library):
    xp = tf

    def cast(self, value: Any, dtype: str) -> Any:
        # `tf.cast` alone would take a Python float through float32.
        return tf.cast(value, dtype) if tf.is_tensor(value) else tf.constant(np.asarray(value, dtype))

    def is_symbolic(self, array: Any) -> bool:
        return bool(tf.is_symbolic_tensor(array.flat_values if isinstance(array, tf.RaggedTensor) else array))

    def shape(self, array: Any) -> tuple[Any, ...]:
        if array.shape.rank is None:
            raise BatchError(
                "its rank is unknown to the graph. With CHANNELS as this field's number of channels, add "
                "`channels=CHANNELS, expand_animations=False` to `tf.io.decode_image`, "
                "or declare it: `tf.ensure_shape(image, [None, None, CHANNELS])`"
            )
        return tuple(array.shape)

    def size(self, array: Any, axis: int) -> Size:
        static = super().size(array, axis)
        if None not in static:
            return static
        shape = tf.shape(array)
        return shape[axis], shape[axis + 1]

    def checked(self, value: Any, condition: Any, message: str, sizes: Sequence[Any]) -> Any:
        # The raw operation, since `tf.debugging` wraps it in a conditional that costs more than the check.
        with tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=[message, *sizes])]):
            return tf.identity(value)

    def dtype_name(self, array: Any) -> str:
        return str(array.dtype.name)

    def to_numpy(self, array: Any) -> Array:
        return _numpy.library.to_numpy(np.asarray(array))

    def from_numpy(self, values: Array, like: Any) -> Any:
        return tf.constant(values)

    def resample(self, array: Any, axis: int, size: Size, method: str, antialias: bool | None) -> Any:
        images = _as_images(array, axis)
        wide = array.dtype.is_integer and array.dtype.size > 2
        if wide:
            images = tf.cast(images, tf.float32)  # As the kernels would, but they refuse uint32.
        out = tf.image.resize(images, size, method, antialias=bool(antialias))
        if wide:
            lowest, highest = (self.cast(limit, "float64") for limit in integer_range(array.dtype.name))
            rounded = tf.math.rint(tf.cast(out, tf.float64))
            out = tf.cast(tf.clip_by_value(rounded, lowest, highest), array.dtype)
        elif array.dtype.is_unsigned and method == "bilinear":
            out = tf.cast(out + 0.5, array.dtype)  # An average cannot leave the range.
        elif array.dtype.is_integer:
            out = tf.saturate_cast(tf.math.rint(out), array.dtype)
        elif out.dtype != array.dtype:
            out = tf.cast(out, array.dtype)
        return _from_images(out, array, axis, size)

    def nearest(self, array: Any, axis: int, size: Size) -> Any:
        if not self.is_symbolic(array):
            return tf.constant(_numpy.library.nearest(np.asarray(array), axis, size))
        for along, old, new in reversed(list(zip((axis, axis + 1), self.size(array, axis), size))):
            old, new = self.cast(old, "int64"), self.cast(new, "int64")
            indices = tf.range(old, 2 * new * old, 2 * old) // (2 * new)
            array = tf.gather(array, indices, axis=array.shape.rank + along)
        return tf.ensure_shape(array, with_size(array.shape, axis, _static(size)))

    def place(self, array: Any, axis: int, corner: Size, canvas: Size, fill: Fill) -> Any:
        values = np.asarray(fill).astype(array.dtype.as_numpy_dtype)
        if values.ndim:
            channel = -1 if axis == -3 else -3
            planes = tf.split(array, len(values), channel)
            return tf.concat(
                [self.place(p, axis, corner, canvas, v) for p, v in zip(planes, values)], channel
            )
        if not self.is_symbolic(array):
            return tf.constant(_numpy.library.place(np.asarray(array), axis, corner, canvas, fill))
        around = [
            [start, whole - start - part]
            for start, whole, part in zip(corner, canvas, self.size(array, axis))
        ]
        paddings = with_size([[0, 0]] * array.shape.rank, axis, (around[0], around[1]))
        out = tf.pad(array, paddings, constant_values=tf.constant(values))
        return tf.ensure_shape(out, with_size(array.shape, axis, canvas))


def _static(size: Size) -> Size:
    height, width = (None if tf.is_tensor(length) else length for length in size)
    return height, width


library = TensorFlowLibrary()
