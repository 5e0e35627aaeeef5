"""Calling the model on an empty sample, for rows that may be fillers too.

Two things could harm a filler. A kernel may reject an empty tensor only when it runs, so the trace is tried once
outside the graph. And a gradient of zero times an infinite derivative is NaN, as for the norm of an empty sum, so
whatever this call passes back to the weights is cleared of NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from anybatch._core import Array
from anybatch._exact import arguments
from anybatch.tensorflow._exact._arrays import ARRAYS
from anybatch.tensorflow._exact._internals import called_graphs, is_compiling
from anybatch.tensorflow._exact._variables import preserving_state

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None


def can_run_on_empty(function: tf.types.experimental.ConcreteFunction) -> bool:
    """Whether a trace for one empty sample runs forward and backward, and changes no state."""
    if _writes_state(function.graph):
        return False
    captured = function.captured_inputs
    specs, _ = function.structured_input_signature

    def both_passes(*inputs: tf.Tensor) -> list[Gradient]:
        outputs = function(*inputs)
        floats = [x for x in outputs if x.dtype.is_floating]
        sources = [x for x in inputs if x.dtype.is_floating] + list(function.trainable_variables)
        gradients = []
        # A model for inference may have an operation without a gradient. No tape records in an `init_scope`.
        with suppress(LookupError):
            if floats and sources and not _have_no_elements(function):
                gradients = tf.gradients(floats, sources)
        return [*outputs, *gradients]

    # XLA rejects more than TensorFlow's own kernels do, such as the gradient of an empty convolution.
    compiles = is_compiling() and not _have_no_elements(function)
    trial = tf.function(both_passes, jit_compile=compiles, autograph=False)
    with tf.init_scope():
        try:
            function.set_external_captures([_made_up(x) if tf.is_symbolic_tensor(x) else x for x in captured])
            with preserving_state(function.graph.variables):
                trial(*map(_made_up, specs))
        except Exception:
            return False
        finally:
            function.set_external_captures(captured)
    return True


def run_on_empty(
    function: tf.types.experimental.ConcreteFunction, given: arguments.Arguments, is_empty: Array | tf.Tensor
) -> list[tf.Tensor]:
    """The results of that trace, stacked: one for each row, or one for all if every input is padded."""
    if _have_no_elements(function):
        return [tf.zeros([1, *x.shape], x.dtype) for x in function.structured_outputs]
    unpadded = [x for x, table in zip(given.batches, given.tables) if table is None]

    def on_row(*values: tf.Tensor) -> list[tf.Tensor]:
        remaining = iter(values)
        sample = []
        for x, table in zip(given.batches, given.tables):
            sample.append(next(remaining)[None] if table is None else tf.zeros((1, 0), x.dtype))
        return _call_with_finite_gradients(function, [*sample, *given.shared])

    if not unpadded:
        return [x[None] for x in on_row()]
    if tf.executing_eagerly():
        rows = np.flatnonzero(is_empty)
        results = [on_row(*[x[row] for x in unpadded]) for row in rows]
        positions = np.maximum(np.cumsum(is_empty) - 1, 0)
        return [tf.gather(tf.stack(same), positions) for same in zip(*results)]

    def on_no_row() -> list[tf.Tensor]:
        rows = ARRAYS.shape(unpadded[0])[0]
        return [tf.zeros([rows, *[n or 0 for n in x.shape]], x.dtype) for x in function.structured_outputs]

    # The unpadded inputs may be much work, which most batches can skip.
    stacked = tf.cond(tf.reduce_any(is_empty), lambda: ARRAYS.map_rows(on_row, unpadded), on_no_row)
    return list(tf.nest.flatten(stacked))


def _call_with_finite_gradients(
    function: tf.types.experimental.ConcreteFunction, inputs: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    captured = [x for x in function.captured_inputs if x.dtype.is_floating]

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def call(*sources: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., object]]:
        with tf.GradientTape(persistent=True) as tape:
            tape.watch([x for x in (*sources, *captured) if x.dtype.is_floating])
            outputs = function(*sources[: len(inputs)])

        def backward(*upstream: Gradient, variables: Sequence[tf.Variable] = ()) -> object:
            floats = [index for index, x in enumerate(outputs) if x.dtype.is_floating]
            gradients = tape.gradient(
                [outputs[index] for index in floats],
                [*sources[: len(inputs)], *captured, *variables],
                [upstream[index] for index in floats],
            )
            finite = [_finite(gradient) for gradient in gradients]
            if variables:
                return finite[: len(sources)], finite[len(sources) :]
            return finite

        if function.trainable_variables:
            return outputs, backward
        # TensorFlow warns of a `variables` argument that it has no use for.
        return outputs, lambda *upstream: backward(*upstream)

    return list(call(*inputs, *captured))


def _have_no_elements(function: tf.types.experimental.ConcreteFunction) -> bool:
    """Whether the outputs are empty too, so that only their shapes matter."""
    return all(x.shape.num_elements() == 0 for x in function.structured_outputs)


def _finite(gradient: Gradient) -> Gradient:
    if gradient is None:
        return None
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_finite(gradient.values), gradient.indices, gradient.dense_shape)
    return tf.where(tf.math.is_finite(gradient), gradient, tf.zeros_like(gradient))


def _made_up(like: tf.Tensor | tf.TensorSpec) -> tf.Tensor:
    """Ones, or zeros for integers, since 0 is an index into any table."""
    if like.dtype.is_floating:
        return tf.ones(like.shape, like.dtype)
    return tf.zeros(like.shape, like.dtype)


def _writes_state(graph: tf.Graph) -> bool:
    for op in graph.get_operations():
        if op.type.startswith(("Assign", "ResourceScatter")):
            value = op.inputs[-1]
            # Keras keeps a random seed as two integers.
            is_seed = value.dtype.is_integer and value.shape == (2,)
            if not is_seed:
                return True
        if any(map(_writes_state, called_graphs(op))):
            return True
    return False
