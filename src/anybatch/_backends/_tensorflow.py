"""TensorFlow tensors, eager or in a graph."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._backends._base import Backend
from anybatch._core import Array, dtype_kind, is_raw_dtype, storage_dtype

# TensorFlow 2.22 aborts the process on a less aligned buffer: test_a_misaligned_buffer_is_copied.
_ALIGNMENT = 64


def ragged_batch(values: Any, sizes: Any, lengths: Sequence[int | None]) -> Any:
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

    def dtype_name(self, array: Any) -> str:
        dtype = array.dtype
        return "object" if dtype in (tf.string, tf.variant, tf.resource) else str(dtype.name)

    def to_numpy(self, array: Any) -> Array:
        name = self.dtype_name(array)
        if name == "object" or isinstance(array, tf.Variable):
            array = np.asarray(array.numpy())
        # `array.numpy()` would copy. The buffer protocol does not, but it has no bfloat16.
        return np.asarray(tf.bitcast(array, storage_dtype(name)) if is_raw_dtype(name) else array)

    def from_numpy(self, array: Array, dtype: str | None = None) -> Any:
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

    def check(self, arrays: Sequence[Any]) -> tuple[str, list[str]] | None:
        if any(isinstance(array, tf.RaggedTensor) or tf.is_symbolic_tensor(array) for array in arrays):
            reason = (
                "it holds ragged or symbolic tensors, which `anybatch.tensorflow.batch` batches in the graph"
            )
            return reason, [type(array).__name__ for array in arrays]
        return None

    def nested(self, values: Any, offsets: Any, axis: int, lengths: Sequence[int]) -> Any:
        if axis == 0:
            return tf.RaggedTensor.from_row_splits(values, offsets, validate=False)
        outer, inner = tuple(values.shape[:axis]), tuple(values.shape[axis + 1 :])
        lines = tf.reshape(values, (prod(outer), sum(lengths), *inner))
        starts = accumulate(lengths, initial=0)
        flat = [
            tf.reshape(lines[:, at : at + n], (prod(outer) * n, *inner)) for at, n in zip(starts, lengths)
        ]
        sizes = tf.constant([(*outer, length) for length in lengths], tf.int64)
        return ragged_batch(tf.concat(flat, 0), sizes, (*outer, None))

    def unnest(self, array: Any) -> list[Any] | None:
        if not isinstance(array, tf.RaggedTensor):
            return None
        return [_dense_if_even(array[at]) for at in range(array.nrows())]

    def beside(self, value: Any, like: Any) -> Any:
        value = tf.convert_to_tensor(value if tf.is_tensor(value) else np.asarray(value))
        # TensorFlow does not promote, so sizes and positions are all int64.
        return tf.cast(value, tf.int64) if value.dtype.is_integer else value

    def arange(self, length: Any, like: Any) -> Any:
        return tf.range(length, dtype=tf.int64)

    def extent(self, array: Any, axis: int) -> Any:
        return tf.shape(array, tf.int64)[axis] if array.shape[axis] is None else array.shape[axis]

    def cast(self, array: Any, dtype: str) -> Any:
        return tf.cast(array, dtype)

    def where(self, condition: Any, array: Any, other: float) -> Any:
        return tf.where(condition, array, np.asarray(other, array.dtype.as_numpy_dtype))

    def sum(self, array: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
        # TensorFlow adds in the array's own dtype, where pixels wrap at 256.
        narrow = dtype_kind(self.dtype_name(array)) in "biu" and array.dtype.size < 8
        return tf.reduce_sum(tf.cast(array, tf.int64) if narrow else array, axes, keepdims)

    def max(self, array: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
        return (tf.reduce_any if array.dtype.is_bool else tf.reduce_max)(array, axes, keepdims)

    def broadcast(self, array: Any, like: Any) -> Any:
        return tf.broadcast_to(array, tf.shape(like))


def _dense_if_even(sample: Any) -> Any:
    if not isinstance(sample, tf.RaggedTensor):
        return sample
    even = prod(sample.bounding_shape().numpy()) == tf.size(sample.flat_values, tf.int64)
    return sample.to_tensor() if even else sample


backend = TensorFlowBackend()
