"""TensorFlow's array functions, for eager tensors and for graphs whose shapes may be unknown."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._core import Array
from anybatch._exact import Category, traced

Tensor = traced.Tensor
Length = traced.Length

_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "absolute": tf.abs,
    "floor_divide": tf.math.floordiv,
    "power": tf.pow,
    "remainder": tf.math.floormod,
    "trunc": lambda x: tf.sign(x) * tf.floor(tf.abs(x)),
}
_FIND_THE_OPERATION = "To see which operation refuses it: tf.config.run_functions_eagerly(True)"
_REDUCTIONS = {
    "all": tf.reduce_all,
    "any": tf.reduce_any,
    "logsumexp": tf.reduce_logsumexp,
    "max": tf.reduce_max,
    "mean": tf.reduce_mean,
    "min": tf.reduce_min,
    "prod": tf.reduce_prod,
    "sum": tf.reduce_sum,
}


class TensorFlowArrays(traced.Arrays):
    index_dtype = tf.int32
    real_dtype = tf.float32

    def is_array(self, value: object) -> bool:
        return isinstance(value, (tf.Tensor, tf.Variable))

    def asarray(self, value: Any, dtype: tf.DType | None = None) -> Tensor:
        if dtype is None:
            return tf.convert_to_tensor(value)
        if self.is_array(value):
            return self.cast(value, dtype)
        if dtype == tf.string:
            return tf.constant(value if isinstance(value, np.ndarray) else "", dtype)
        return tf.constant(np.asarray(value).astype(dtype.as_numpy_dtype))

    def on_host(self, x: Tensor) -> Array | None:
        if not hasattr(x, "numpy") or (isinstance(x, tf.Variable) and not tf.executing_eagerly()):
            return None
        return np.asarray(x.numpy())

    def category(self, dtype: tf.DType) -> Category:
        dtype = tf.as_dtype(dtype)
        if dtype.is_bool:
            return "bool"
        if dtype.is_complex:
            return "complex"
        if dtype.is_floating:
            return "float"
        return "int"

    def widened(self, dtype: tf.DType) -> tf.DType:
        return tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype

    def integer_limits(self, dtype: tf.DType) -> tuple[int, int]:
        return int(dtype.min), int(dtype.max)

    def shape(self, x: Tensor) -> list[Length]:
        lengths = list(x.shape)
        if None not in lengths:
            return lengths
        dynamic = tf.unstack(tf.shape(x), len(lengths))
        return [dynamic[axis] if length is None else length for axis, length in enumerate(lengths)]

    def cast(self, x: Tensor, dtype: tf.DType) -> Tensor:
        return tf.cast(x, dtype)

    def reshape(self, x: Tensor, shape: Sequence[Length]) -> Tensor:
        return tf.reshape(x, _vector(shape))

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return tf.transpose(x, list(order))

    def broadcast_to(self, x: Tensor, shape: Sequence[Length]) -> Tensor:
        return tf.broadcast_to(x, _vector(shape))

    def concatenate(self, pieces: Sequence[Tensor], axis: int) -> Tensor:
        return tf.concat(list(pieces), axis)

    def narrow(self, x: Tensor, axis: int, start: int, length: Length) -> Tensor:
        begin = [0] * len(x.shape)
        size: list[Length] = [-1] * len(x.shape)
        begin[axis] = start
        size[axis] = length
        shape = list(x.shape)
        shape[axis] = length if isinstance(length, int) else None
        return _with_shape(tf.slice(x, begin, _vector(size)), shape)

    def pad(self, x: Tensor, sides: Sequence[tuple[Length, Length]], value: Any) -> Tensor:
        shape = list(x.shape)
        for axis, (before, after) in enumerate(sides):
            is_static = all(isinstance(length, int) for length in (shape[axis], before, after))
            shape[axis] = shape[axis] + before + after if is_static else None
        amounts = tf.stack([_vector(pair) for pair in sides])
        if isinstance(value, (int, float)) and value == 0:
            return _with_shape(tf.raw_ops.Pad(input=x, paddings=amounts), shape)
        return _with_shape(tf.pad(x, amounts, constant_values=self.asarray(value, x.dtype)), shape)

    def flip(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return tf.reverse(x, list(axes))

    def arange(self, length: Length) -> Tensor:
        return tf.range(length)

    def take(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        if axis == 0:
            # Along the first axis the gradient would be sparse, and the model's own is not.
            return tf.squeeze(tf.gather(tf.expand_dims(x, 0), index, axis=1), 0)
        return tf.gather(x, index, axis=axis)

    def take_each(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        # The gradient of `tf.gather` with batch_dims transposes twice.
        shape = self.shape(x)
        count = self.shape(index)[1]
        lines = math.prod(shape[1:axis])
        starts = self.reshape(tf.range(shape[0] * lines) * shape[axis], [shape[0], lines, 1])
        flat = self.reshape(x, [shape[0] * lines * shape[axis], *shape[axis + 1 :]])
        taken = self.take(flat, tf.reshape(starts + index[:, None], [-1]), 0)
        return self.reshape(taken, [*shape[:axis], count, *shape[axis + 1 :]])

    def take_along_axis(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        others = [other for other in range(len(x.shape)) if other != axis]
        shape = self.shape(x)
        shape[axis] = self.shape(index)[axis]
        order = [*others, axis]
        index = tf.transpose(self.broadcast_to(index, shape), order)
        taken = tf.gather(tf.transpose(x, order), index, axis=len(others), batch_dims=len(others))
        return tf.transpose(taken, np.argsort(order))

    def lookup(self, x: Tensor, indices: Sequence[Tensor]) -> Tensor:
        if len(indices) == 1:
            return tf.gather(x, indices[0])
        return tf.gather_nd(x, tf.stack([tf.cast(index, tf.int64) for index in indices], -1))

    def where(self, condition: Tensor, chosen: Any, other: Any) -> Tensor:
        if not self.is_array(chosen):
            chosen = self.asarray(chosen, other.dtype)
        elif not self.is_array(other):
            other = self.asarray(other, chosen.dtype)
        return tf.where(condition, chosen, other)

    def elementwise(self, name: str, *operands: Tensor) -> Tensor:
        function = _ELEMENTWISE.get(name) or getattr(tf.math, name)
        return function(*operands)

    def reduce(self, x: Tensor, how: str, axes: Sequence[int], keepdim: bool = False) -> Tensor:
        if x.dtype == tf.string:
            return tf.strings.reduce_join(x, list(axes), keepdims=keepdim)
        return _REDUCTIONS[how](x, list(axes), keepdims=keepdim)

    def argmax(self, x: Tensor, axis: int, largest: bool) -> Tensor:
        find = tf.argmax if largest else tf.argmin
        return find(x, axis, output_type=self.index_dtype)

    def argsort(self, x: Tensor, axis: int, descending: bool) -> Tensor:
        return tf.argsort(x, axis, "DESCENDING" if descending else "ASCENDING", stable=True)

    def softmax(self, x: Tensor, axis: int, log: bool) -> Tensor:
        function = tf.nn.log_softmax if log else tf.nn.softmax
        return function(x, axis - len(x.shape))

    def einsum(self, equation: str, factors: Sequence[Tensor]) -> Tensor:
        return tf.einsum(equation, *factors)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return tf.matmul(a, b)

    def stop_gradient(self, x: Tensor) -> Tensor:
        return tf.stop_gradient(x)

    def scan(
        self,
        body: Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]],
        carries: list[Tensor],
        sequences: list[Tensor],
        length: Length,
        reverse: bool,
    ) -> tuple[list[Tensor], list[Tensor]]:
        if tf.executing_eagerly():
            return super().scan(body, carries, sequences, int(length), reverse)

        def first_outputs() -> list[Tensor]:
            return body(carries, [sequence[0] for sequence in sequences])[1]

        # This trace never runs. It tells what the loop collects.
        output_specs = tf.function(first_outputs, autograph=False).get_concrete_function().structured_outputs
        collected = [tf.TensorArray(x.dtype, length, element_shape=x.shape) for x in output_specs]
        items = [tf.TensorArray(x.dtype, length, element_shape=x.shape[1:]).unstack(x) for x in sequences]

        def step(count: Tensor, carries: list[Tensor], collected: list[tf.TensorArray]) -> tuple[object, ...]:
            index = length - 1 - count if reverse else count
            changed, outputs = body(list(carries), [item.read(index) for item in items])
            changed = [_with_shape(new, old.shape) for new, old in zip(changed, carries)]
            return count + 1, changed, [array.write(index, x) for array, x in zip(collected, outputs)]

        # XLA needs the bound for the backward pass.
        _, carries, collected = tf.while_loop(
            lambda count, *_: count < length, step, (0, carries, collected), maximum_iterations=length
        )
        steps = length if isinstance(length, int) else None
        return carries, [
            _with_shape(array.stack(), [steps, *x.shape]) for array, x in zip(collected, output_specs)
        ]

    def while_loop(
        self,
        goes_on: Callable[[list[Tensor]], Tensor],
        body: Callable[[list[Tensor]], list[Tensor]],
        carries: list[Tensor],
    ) -> list[Tensor]:
        if tf.executing_eagerly():
            return super().while_loop(goes_on, body, carries)

        def step(values: list[Tensor]) -> list[list[Tensor]]:
            return [[_with_shape(new, old.shape) for new, old in zip(body(values), values)]]

        return list(tf.while_loop(goes_on, step, [carries])[0])

    def switch(
        self,
        index: Tensor,
        branches: Sequence[Callable[[list[Tensor]], list[Tensor]]],
        operands: list[Tensor],
    ) -> list[Tensor]:
        # A branch without results would not be kept for its effects.
        calls = [lambda branch=branch: [tf.zeros(()), *branch(operands)] for branch in branches]
        return list(tf.switch_case(index, calls)[1:])

    def map_rows(self, function: Callable[..., Sequence[Tensor]], operands: Sequence[Tensor]) -> list[Tensor]:
        def body(carries: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            return carries, list(function(*items))

        return self.scan(body, [], list(operands), self.shape(operands[0])[0], False)[1]

    def checked(
        self, passes: Tensor, message: str, explain: Callable[..., str], tables: Sequence[Tensor]
    ) -> Tensor:
        # `explain` would need a Python callback, which neither XLA nor a SavedModel can hold.
        failing = tf.where(passes, -1, tf.range(tf.size(passes)))
        row = tf.maximum(tf.reduce_max(failing), 0)
        sizes = tf.stack([table for table in tables if table.shape.rank], 1)
        shown = [message, "batch item", row, "has the sizes", sizes[row], _FIND_THE_OPERATION]
        check = tf.raw_ops.Assert(condition=tf.reduce_all(passes), data=shown, summarize=16)
        with tf.control_dependencies([check]):
            return tf.identity(passes)


def _vector(lengths: Sequence[Length]) -> Tensor:
    """In this form TensorFlow's inference of shapes still sees the lengths that are ints."""
    if all(isinstance(length, (int, np.integer)) for length in lengths):
        return tf.constant([int(length) for length in lengths], tf.int32)
    return tf.stack(list(lengths))


def _with_shape(x: Tensor, shape: Sequence[int | None]) -> Tensor:
    x.set_shape(shape)
    return x


ARRAYS = TensorFlowArrays()
