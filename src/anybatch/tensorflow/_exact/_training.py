"""The steps of `fit`, `evaluate` and `predict`, on an element `(batch, sizes)` of a dataset.

The model and its loss are traced together, as for a batch of one, so each sample's loss is its own whatever the
loss does with padded targets, masks and weights. The step's loss is their mean over the real samples:

    sizes     (5, 3)   (9, 3)   (0, 0)
    losses     0.25     0.75     0          ->  0.5, since the last row is a filler

A row whose sizes are all 0 counts as a filler, unless the dataset is known to have none. Then the step raises.

Metrics keep arbitrary state, so a loop in the graph gives them one cropped sample at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import reduce
from inspect import signature
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from anybatch._collate import PLACEMENTS
from anybatch._core import Array, BatchError, Path, Tree
from anybatch._exact import traced
from anybatch.tensorflow._exact._caller import Attachments, attach, attachments_of
from anybatch.tensorflow._exact._internals import (
    entry_point,
    has_compiled_metrics,
    loss_tracker,
    take_added_losses,
    update_compiled_metrics,
)
from anybatch.tensorflow._exact._kernels import KERNELS
from anybatch.tensorflow._exact._reader import TensorFlowReader
from anybatch.tensorflow._exact._walk import PER_SAMPLE_SCOPE

SizeTables = Mapping[str | Path, tf.Tensor]

_REFUSED = (
    "exact cannot run some samples of this batch: their sizes do not fit the tensor or the model's trace. "
    "Compile with jit_compile=False to see which."
)


class _SampleResult(NamedTuple):
    """What the trace gives for one sample."""

    is_real: tf.Tensor
    """1 in the trace. So a filler row gets 0, and a sample that was refused under XLA gets NaN."""
    loss: tf.Tensor | None
    for_metrics: tuple[Tree, Tree, Tree, Tree] | None
    """The arguments of `compute_metrics`, with the inputs only if the model has its own. None without metrics."""
    attachments: Attachments


def batch_and_sizes(element: object) -> tuple[Tree, SizeTables]:
    # Keras may take the sizes for targets, and add None for the sample weights.
    if isinstance(element, tuple) and len(element) == 3 and element[2] is None:
        element = element[:2]
    if not (isinstance(element, (tuple, list)) and len(element) == 2 and isinstance(element[1], Mapping)):
        raise BatchError(
            "An exact model needs the sizes of the samples beside each batch. Make the dataset with:\n"
            "  anybatch.tensorflow.batch(samples, 16, with_sizes=True)"
        )
    return element[0], element[1]


def _inputs_of(batch: Tree) -> Tree:
    x, _, _ = tf.keras.utils.unpack_x_y_sample_weight(batch)
    return x


class KerasSteps:
    """The three steps of one Keras model. In each one's outputs, the first leaf tells which rows are real."""

    def __init__(self, model: tf.keras.Model, *, strict: bool) -> None:
        self._model = model
        self._with_loss = self._driver(self._call_with_loss, strict)
        self._without_loss = self._driver(self._call_without_loss, strict)
        self.without_fillers: set[str] = set()
        """The steps, such as "train", whose present dataset has no filler rows."""
        self._static_shapes: list[tf.TensorShape] = []
        """Those of the tensors in the last trace. A cropped sample gets them, as it has them at batch size 1."""

    def _driver(self, function: Callable[..., Tree], strict: bool) -> traced.TracedExact:
        reader = TensorFlowReader(function, owner=self._model, model_inputs=_inputs_of)
        return traced.TracedExact(reader, strict=strict, with_sizes=True)

    def _call_without_loss(self, batch: Tree, training: bool) -> tuple[tf.Tensor, Tree]:
        return tf.ones(()), self._model(_inputs_of(batch), training=training)

    def _call_with_loss(self, batch: Tree, training: bool) -> _SampleResult:
        x, y, weights = tf.keras.utils.unpack_x_y_sample_weight(batch)
        predicted = self._model(x, training=training)
        result: _SampleResult = self._compute_loss(x, y, predicted, weights, training)
        return result

    @entry_point
    def _compute_loss(
        self, x: Tree, y: Tree, predicted: Tree, weights: Tree, training: bool
    ) -> _SampleResult:
        model = self._model
        options = {}
        if "training" in signature(model.compute_loss).parameters:
            options["training"] = training
        with tf.name_scope(PER_SAMPLE_SCOPE):
            loss = model.compute_loss(x, y, predicted, weights, **options)
            if loss is None and training:
                raise BatchError("There is no loss to train on. Give compile() one, and the dataset targets.")
            tracker = loss_tracker(model)
            if tracker is not None:
                tracker.update_state(loss * _replica_count())
        take_added_losses(model)

        is_real = tf.ones(())
        if type(model).compute_metrics is not tf.keras.Model.compute_metrics:
            result = _SampleResult(is_real, loss, (x, y, predicted, weights), attachments_of(predicted))
        elif has_compiled_metrics(model):
            result = _SampleResult(is_real, loss, (None, y, predicted, weights), attachments_of(predicted))
        else:
            result = _SampleResult(is_real, loss, None, [])
        if not tf.executing_eagerly():
            tensors, _ = self._with_loss.reader.flatten(result)
            self._static_shapes = [tf.TensorShape(tensor.shape) for tensor in tensors]
        return result

    def train(self, element: object) -> Tree:
        model = self._model

        def step(batch: Tree, sizes: SizeTables, real_rows: tf.Tensor | None) -> traced.BatchOutputs:
            options = {"training": True, "sizes": sizes, "real_rows": real_rows}
            with tf.GradientTape() as tape:
                outputs = self._with_loss.run((batch,), options)
                result = outputs.whole()
                weight = tf.cast(_weight_of_a_sample(result.is_real), result.loss.dtype)
                loss = tf.reduce_sum(result.loss) * weight
                if hasattr(model.optimizer, "scale_loss"):
                    loss = model.optimizer.scale_loss(loss)
            variables = model.trainable_weights
            if hasattr(model.optimizer, "minimize"):
                # Keras 2 scales the loss in here.
                model.optimizer.minimize(loss, variables, tape=tape)
            elif variables:
                model.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
            return outputs

        return self._update_metrics(self._run("train", step, element))

    def test(self, element: object) -> Tree:
        def step(batch: Tree, sizes: SizeTables, real_rows: tf.Tensor | None) -> traced.BatchOutputs:
            return self._with_loss.run((batch,), {"training": False, "sizes": sizes, "real_rows": real_rows})

        return self._update_metrics(self._run("test", step, element))

    def predict(self, element: object) -> tuple[tf.Tensor, traced.BatchOutputs]:
        """Which rows are real, and the outputs."""

        def step(batch: Tree, sizes: SizeTables, real_rows: tf.Tensor | None) -> traced.BatchOutputs:
            if isinstance(batch, tuple) and len(batch) > 1:
                batch = batch[:1]
                sizes = {path: table for path, table in sizes.items() if _belongs_to_inputs(path)}
            return self._without_loss.run(
                (batch,), {"training": False, "sizes": sizes, "real_rows": real_rows}
            )

        outputs = self._run("predict", step, element)
        return outputs.leaves[0].tensor > 0, outputs

    def _run(
        self, name: str, step: Callable[..., traced.BatchOutputs], element: object
    ) -> traced.BatchOutputs:
        """The outputs, with the samples on their first axis. Only this part of a step goes through XLA."""
        batch, sizes = batch_and_sizes(element)
        inputs = batch, sizes, _real_rows(sizes, has_fillers=name not in self.without_fillers)
        if _replica_count() > 1:
            inputs = tf.nest.map_structure(_with_a_row, inputs)
        # A `tf.function` can return only tensors, so the rest of the outputs leaves it through this list.
        traced_outputs = []

        def run(*inputs: Tree) -> list[tuple[tf.Tensor, tf.Tensor | None]]:
            traced_outputs.append(step(*inputs))
            return list(map(_tensor_and_shapes, traced_outputs[-1].leaves))

        if self._model.jit_compile and not tf.executing_eagerly():
            pairs = tf.function(run, jit_compile=True, autograph=False)(*inputs)
            # XLA drops assertions, so a refused sample is found by its NaN out here.
            is_real, _ = pairs[0]
            tf.raw_ops.Assert(condition=~tf.reduce_any(tf.math.is_nan(is_real)), data=[_REFUSED])
        else:
            pairs = run(*inputs)
        outputs = traced_outputs[-1]
        leaves = []
        for leaf, (tensor, shapes) in zip(outputs.leaves, pairs):
            leaves.append(traced.BatchOutput(tensor, leaf.axis, leaf.has_batch_axis, shapes))
        return traced.BatchOutputs(leaves, outputs.structure)

    def _update_metrics(self, outputs: traced.BatchOutputs) -> Tree:
        """The logs of the step."""
        model = self._model
        if outputs.whole().for_metrics is None:
            return model.get_metrics_result()
        real_rows = tf.cast(tf.where(outputs.leaves[0].tensor > 0)[:, 0], tf.int32)
        static_shapes = self._static_shapes

        def update(index: tf.Tensor) -> list[tf.Tensor]:
            tensors = [_crop_sample(leaf, real_rows[index]) for leaf in outputs.leaves]
            if not tf.executing_eagerly():
                for tensor, shape in zip(tensors, static_shapes):
                    tensor.set_shape(shape)
            result = outputs.structure.rebuild(tensors)
            x, y, predicted, weights = result.for_metrics
            attach(predicted, result.attachments)
            if x is None:
                update_compiled_metrics(model, y, predicted, weights)
            else:
                model.compute_metrics(x, y, predicted, weights)
            return [index + 1]

        tf.while_loop(
            lambda index: index < tf.size(real_rows), update, [tf.constant(0)], parallel_iterations=1
        )
        return model.get_metrics_result()


def _real_rows(sizes: SizeTables, *, has_fillers: bool) -> tf.Tensor | None:
    """The rows that hold a sample: all, or else those with a size in any field. None if no field has sizes."""
    has_size = _rows_with_a_size(sizes)
    if not has_size:
        return None
    if not has_fillers:
        return tf.ones_like(has_size[0])
    return reduce(tf.logical_or, has_size)


def _with_a_row(x: object) -> object:
    """A short last batch may leave a replica without rows. It gets one filler."""
    if not isinstance(x, tf.Tensor) or not x.shape.rank or x.shape[0]:
        return x
    missing = tf.maximum(1 - tf.shape(x)[0], 0)
    padded = tf.concat([x, tf.zeros(tf.concat([[missing], tf.shape(x)[1:]], 0), x.dtype)], 0)
    return tf.ensure_shape(padded, [None, *x.shape[1:]])


def _rows_with_a_size(sizes: SizeTables) -> list[tf.Tensor]:
    """For each table of shapes, the rows with a length above 0."""
    found = []
    for path, table in sizes.items():
        last = path[-1] if isinstance(path, tuple) and path else str(path).rpartition(".")[2]
        if last not in PLACEMENTS and (tf.is_tensor(table) or isinstance(table, np.ndarray)):
            is_set = tf.greater(table, 0)
            if is_set.shape.rank == 1:
                found.append(is_set)
            elif is_set.shape.rank == 2 and is_set.shape[1] != 0:
                found.append(tf.reduce_any(is_set, 1))
    return found


def _belongs_to_inputs(path: str | Path) -> bool:
    """A bare array that has gained flags or a mask comes first in a tuple, and keeps the path ""."""
    first: Hashable = path[0] if isinstance(path, tuple) else path.partition(".")[0]
    return first in (0, "0", "", "left_padding")


def _replica_count() -> int:
    return int(tf.distribute.get_strategy().num_replicas_in_sync)


def _weight_of_a_sample(is_real: tf.Tensor) -> tf.Tensor:
    """Keras has divided each loss by the number of replicas, which need not have equally many real samples."""
    count = tf.reduce_sum(tf.cast(is_real > 0, tf.float32))
    if _replica_count() > 1:
        count = tf.distribute.get_replica_context().all_reduce("sum", count)
    return _replica_count() / tf.maximum(count, 1)


def _tensor_and_shapes(leaf: traced.BatchOutput) -> tuple[tf.Tensor, tf.Tensor | None]:
    if leaf.axis is None:
        return leaf.tensor, None
    return KERNELS.moved_axis(leaf.tensor, leaf.axis, 0), KERNELS.integers(leaf.shapes)


def _crop_sample(leaf: traced.BatchOutput, row: tf.Tensor) -> tf.Tensor:
    """One sample's part of an output whose samples are on its first axis, as the model gives it."""
    if leaf.axis is None:
        return leaf.tensor
    assert leaf.shapes is not None
    sample_rank = len(leaf.tensor.shape) - 1
    sample = tf.slice(leaf.tensor, [row] + [0] * sample_rank, tf.concat([[1], leaf.shapes[row]], 0))
    sample.set_shape([1] + [None] * sample_rank)
    if leaf.has_batch_axis:
        return KERNELS.moved_axis(sample, 0, leaf.axis)
    return sample[0]


def flatten_prediction(is_real: tf.Tensor, leaf: traced.BatchOutput) -> tuple[tf.Tensor, tf.Tensor]:
    """An output's real elements as a vector, and its samples' shapes. Keras can concatenate those of any batches."""
    assert leaf.shapes is not None
    rank = len(leaf.tensor.shape)
    mask = KERNELS.column(is_real, rank)
    for axis, length in enumerate(KERNELS.arrays.shape(leaf.tensor)[1:], start=1):
        mask &= KERNELS.positions(rank, axis, length) < KERNELS.column(leaf.shapes[:, axis - 1], rank)
    return tf.boolean_mask(tf.reshape(leaf.tensor, [-1]), tf.reshape(mask, [-1])), leaf.shapes[is_real]


def unflatten_predictions(values: Array, shapes: Array) -> Array | tf.RaggedTensor:
    """As Keras joins batches of one: an array if the samples have one shape, and else a ragged tensor."""
    varying_axes = np.flatnonzero((shapes != shapes[:1]).any(axis=0))
    if not varying_axes.size:
        return values.reshape(len(shapes), *shapes.max(0, initial=0))
    ragged_rank = int(varying_axes[-1]) + 1
    row_lengths = []
    for axis in range(ragged_rank):
        rows_of_each_sample = shapes[:, :axis].prod(axis=1)
        row_lengths.append(np.repeat(shapes[:, axis], rows_of_each_sample).astype(np.int64))
    flat_values = values.reshape(-1, *shapes[0, ragged_rank:])
    return tf.RaggedTensor.from_nested_row_lengths(flat_values, row_lengths)
