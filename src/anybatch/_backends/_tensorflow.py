"""TensorFlow tensors, eager or in a graph such as that of `tf.data`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import prod

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from anybatch._backends import _host_images
from anybatch._backends._base import Backend
from anybatch._backends._host_images import (
    CHANNELS_LAST,
    CanvasFill,
    HeightWidth,
    Length,
    integer_range,
    with_image_size,
)
from anybatch._core import Array, BatchError, dtype_kind, is_raw_dtype, storage_dtype

# TensorFlow 2.22 aborts the process on a less aligned buffer: test_a_misaligned_buffer_is_copied.
_ALIGNMENT = 64


def ragged_batch(values: tf.Tensor, sizes: tf.Tensor, lengths: Sequence[int | None]) -> tf.RaggedTensor:
    """A `tf.RaggedTensor` of samples whose leading axes are flattened and joined in `values`.

    `sizes` is `[B, axes]` for those axes, and `lengths` has None for each that is ragged.
    """
    for axis in reversed(range(len(lengths))):
        rows = tf.reduce_prod(sizes[:, :axis], 1)
        if lengths[axis] is None:
            values = tf.RaggedTensor.from_row_lengths(values, tf.repeat(sizes[:, axis], rows), validate=False)
        else:
            count = tf.reduce_sum(rows)
            values = tf.RaggedTensor.from_uniform_row_length(values, lengths[axis], count, validate=False)
    return values


class TensorFlowBackend(Backend):
    name = "tensorflow"
    module = tf

    def owns(self, value: object) -> bool:
        return isinstance(value, (tf.Tensor, tf.RaggedTensor, tf.Variable))

    def dtype_name(self, array: tf.Tensor) -> str:
        dtype = array.dtype
        if dtype in (tf.string, tf.variant, tf.resource):
            return "object"
        return str(dtype.name)

    def is_symbolic(self, array: tf.Tensor) -> bool:
        if isinstance(array, tf.RaggedTensor):
            array = array.flat_values
        return bool(tf.is_symbolic_tensor(array))

    def static_shape(self, array: tf.Tensor) -> tuple[int | None, ...]:
        if array.shape.rank is None:
            raise BatchError(
                "its rank is unknown to the graph. With CHANNELS as this field's number of channels, add "
                "`channels=CHANNELS, expand_animations=False` to `tf.io.decode_image`, "
                "or declare it: `tf.ensure_shape(image, [None, None, CHANNELS])`"
            )
        return tuple(array.shape)

    def to_numpy(self, array: tf.Tensor) -> Array:
        name = self.dtype_name(array)
        if name == "object" or isinstance(array, tf.Variable):
            array = np.asarray(array.numpy())
        # `array.numpy()` would copy. The buffer protocol does not, but it has no bfloat16.
        if is_raw_dtype(name):
            array = tf.bitcast(array, storage_dtype(name))
        return np.asarray(array)

    def from_numpy(self, array: Array, dtype: str | None = None) -> tf.Tensor:
        if dtype is not None and is_raw_dtype(dtype):
            if not hasattr(tf.dtypes, dtype) and not hasattr(tf.dtypes.experimental, dtype):
                raise ValueError(f"tensorflow has no {dtype}")
            return tf.bitcast(self.from_numpy(array), tf.as_dtype(dtype))
        if not hasattr(tf.dtypes, array.dtype.name):
            raise ValueError(f"tensorflow has no {array.dtype}")
        # DLPack has no booleans in TensorFlow 2.15: test_dtypes_are_kept.
        can_share = array.size and array.flags.carray and array.dtype.isnative and array.dtype != bool
        if can_share and not array.ctypes.data % _ALIGNMENT:
            return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
        return tf.constant(array.astype(array.dtype.name))

    def from_numpy_like(self, values: Array, like: tf.Tensor) -> tf.Tensor:
        return tf.constant(values)

    def check(self, arrays: Sequence[tf.Tensor]) -> tuple[str, list[str]] | None:
        if any(isinstance(array, tf.RaggedTensor) or tf.is_symbolic_tensor(array) for array in arrays):
            reason = (
                "it holds ragged or symbolic tensors, which `anybatch.tensorflow.batch` batches in the graph"
            )
            return reason, [type(array).__name__ for array in arrays]
        return None

    def nested(
        self, values: tf.Tensor, offsets: tf.Tensor, axis: int, lengths: Sequence[int]
    ) -> tf.RaggedTensor:
        if axis == 0:
            return tf.RaggedTensor.from_row_splits(values, offsets, validate=False)
        # A ragged tensor stores each sample whole, so the samples are cut out of `axis` and joined again.
        outer = tuple(values.shape[:axis])
        inner = tuple(values.shape[axis + 1 :])
        lines = tf.reshape(values, (prod(outer), sum(lengths), *inner))
        flat = []
        for start, length in zip(accumulate(lengths, initial=0), lengths):
            flat.append(tf.reshape(lines[:, start : start + length], (prod(outer) * length, *inner)))
        sizes = tf.constant([(*outer, length) for length in lengths], tf.int64)
        return ragged_batch(tf.concat(flat, 0), sizes, (*outer, None))

    def unnest(self, array: tf.Tensor) -> list[tf.Tensor] | None:
        if not isinstance(array, tf.RaggedTensor):
            return None
        return [_dense_if_rectangular(array[row]) for row in range(array.nrows())]

    def to_device_of(self, value: ArrayLike, like: tf.Tensor) -> tf.Tensor:
        if not tf.is_tensor(value):
            value = np.asarray(value)
        tensor = tf.convert_to_tensor(value)
        if tensor.dtype.is_integer:
            # TensorFlow does not promote, so sizes and positions are all int64.
            return tf.cast(tensor, tf.int64)
        return tensor

    def asarray(self, value: ArrayLike, dtype: str) -> tf.Tensor:
        if tf.is_tensor(value):
            return tf.cast(value, dtype)
        # `tf.cast` would take a Python float through float32.
        return tf.constant(np.asarray(value, dtype))

    def arange(self, length: Length, like: tf.Tensor) -> tf.Tensor:
        return tf.range(length, dtype=tf.int64)

    def extent(self, array: tf.Tensor, axis: int) -> Length:
        if array.shape[axis] is None:
            return tf.shape(array, tf.int64)[axis]
        return array.shape[axis]

    def cast(self, array: tf.Tensor, dtype: str) -> tf.Tensor:
        return tf.cast(array, dtype)

    def where(self, condition: tf.Tensor, array: tf.Tensor, other: float) -> tf.Tensor:
        return tf.where(condition, array, np.asarray(other, array.dtype.as_numpy_dtype))

    def sum(self, array: tf.Tensor, axes: tuple[int, ...], keepdims: bool) -> tf.Tensor:
        # TensorFlow adds in the array's own dtype, where pixels wrap at 256.
        if dtype_kind(self.dtype_name(array)) in "biu" and array.dtype.size < 8:
            array = tf.cast(array, tf.int64)
        return tf.reduce_sum(array, axes, keepdims)

    def max(self, array: tf.Tensor, axes: tuple[int, ...], keepdims: bool) -> tf.Tensor:
        if array.dtype.is_bool:
            return tf.reduce_any(array, axes, keepdims)
        return tf.reduce_max(array, axes, keepdims)

    def broadcast(self, array: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        return tf.broadcast_to(array, tf.shape(like))

    def image_size(self, image: tf.Tensor, axis: int) -> HeightWidth:
        static_size = super().image_size(image, axis)
        if None not in static_size:
            return static_size
        shape = tf.shape(image)
        return shape[axis], shape[axis + 1]

    def assert_in_graph(
        self, value: tf.Tensor, condition: tf.Tensor, message: str, details: Sequence[Length]
    ) -> tf.Tensor:
        # The raw operation, since `tf.debugging` wraps it in a conditional that costs more than the check.
        assertion = tf.raw_ops.Assert(condition=condition, data=[message, *details])
        with tf.control_dependencies([assertion]):
            return tf.identity(value)

    def interpolate(
        self, image: tf.Tensor, axis: int, size: HeightWidth, method: str, antialias: bool | None
    ) -> tf.Tensor:
        images = _to_nhwc(image, axis)
        if _is_wide_integer(image.dtype):
            images = tf.cast(images, tf.float32)  # As the kernels would, but they refuse uint32.
        resized = tf.image.resize(images, size, method, antialias=bool(antialias))
        return _from_nhwc(self._round_to(resized, image.dtype, method), image, axis, size)

    def _round_to(self, resized: tf.Tensor, dtype: tf.DType, method: str) -> tf.Tensor:
        """The floats that `tf.image.resize` returns, in the image's own dtype."""
        if _is_wide_integer(dtype):
            lowest, highest = (self.asarray(limit, "float64") for limit in integer_range(dtype.name))
            rounded = tf.math.rint(tf.cast(resized, tf.float64))
            return tf.cast(tf.clip_by_value(rounded, lowest, highest), dtype)
        if dtype.is_unsigned and method == "bilinear":
            return tf.cast(resized + 0.5, dtype)  # An average cannot leave the range.
        if dtype.is_integer:
            return tf.saturate_cast(tf.math.rint(resized), dtype)
        if resized.dtype != dtype:
            return tf.cast(resized, dtype)
        return resized

    def resize_nearest(self, image: tf.Tensor, axis: int, size: HeightWidth) -> tf.Tensor:
        if not self.is_symbolic(image):
            return tf.constant(_host_images.resize_nearest(np.asarray(image), axis, size))
        old_height, old_width = self.image_size(image, axis)
        image = self._gather_nearest(image, axis + 1, old_width, size[1])
        image = self._gather_nearest(image, axis, old_height, size[0])
        static_size = (_static_length(size[0]), _static_length(size[1]))
        return tf.ensure_shape(image, with_image_size(image.shape, axis, static_size))

    def _gather_nearest(self, image: tf.Tensor, axis: int, old: Length, new: Length) -> tf.Tensor:
        """Resize one axis with the indices of `nearest_indices`, computed in the graph."""
        old = self.asarray(old, "int64")
        new = self.asarray(new, "int64")
        indices = tf.range(old, 2 * new * old, 2 * old) // (2 * new)
        return tf.gather(image, indices, axis=image.shape.rank + axis)

    def pad_to_canvas(
        self, image: tf.Tensor, axis: int, corner: HeightWidth, canvas: HeightWidth, fill: CanvasFill
    ) -> tf.Tensor:
        fills = np.asarray(fill).astype(image.dtype.as_numpy_dtype)
        if fills.ndim:
            # `tf.pad` takes one constant, so each channel is padded alone.
            channel_axis = -1 if axis == CHANNELS_LAST else -3
            padded = []
            for plane, plane_fill in zip(tf.split(image, len(fills), channel_axis), fills):
                padded.append(self.pad_to_canvas(plane, axis, corner, canvas, plane_fill))
            return tf.concat(padded, channel_axis)
        if not self.is_symbolic(image):
            return tf.constant(_host_images.pad_to_canvas(np.asarray(image), axis, corner, canvas, fill))

        top, left = corner
        height, width = self.image_size(image, axis)
        paddings = [[0, 0]] * image.shape.rank
        paddings[axis] = [top, canvas[0] - top - height]
        paddings[axis + 1] = [left, canvas[1] - left - width]
        out = tf.pad(image, paddings, constant_values=tf.constant(fills))
        return tf.ensure_shape(out, with_image_size(image.shape, axis, canvas))


def _dense_if_rectangular(sample: tf.Tensor | tf.RaggedTensor) -> tf.Tensor | tf.RaggedTensor:
    if not isinstance(sample, tf.RaggedTensor):
        return sample
    if prod(sample.bounding_shape().numpy()) == tf.size(sample.flat_values, tf.int64):
        return sample.to_tensor()
    return sample


def _is_wide_integer(dtype: tf.DType) -> bool:
    return bool(dtype.is_integer and dtype.size > 2)


def _static_length(length: Length) -> int | None:
    return None if tf.is_tensor(length) else length


def _to_nhwc(image: tf.Tensor, axis: int) -> tf.Tensor:
    """The image as `[N, H, W, C]`, the only layout that TensorFlow resizes."""
    if axis == CHANNELS_LAST and image.shape.rank == 4:
        return image
    if axis == CHANNELS_LAST and image.shape.rank == 3:
        return tf.expand_dims(image, 0)
    shape = tf.shape(image)
    channels = shape[-1] if axis == CHANNELS_LAST else 1
    return tf.reshape(image, [tf.reduce_prod(shape[:axis]), shape[axis], shape[axis + 1], channels])


def _from_nhwc(images: tf.Tensor, like: tf.Tensor, axis: int, size: HeightWidth) -> tf.Tensor:
    """The reverse of `_to_nhwc(like, axis)`, for images that now have `size`."""
    if axis == CHANNELS_LAST and like.shape.rank == 4:
        return images
    if axis == CHANNELS_LAST and like.shape.rank == 3:
        return tf.squeeze(images, [0])
    lengths = list(like.shape)
    for position, length in enumerate(lengths):
        if length is None:
            lengths[position] = tf.shape(like)[position]
    return tf.reshape(images, with_image_size(lengths, axis, size))


backend = TensorFlowBackend()
