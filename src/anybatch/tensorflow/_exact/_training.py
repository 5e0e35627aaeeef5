"""The steps of `fit`, `evaluate` and `predict`, on an element `(batch, sizes)` of a dataset.

The model and its loss are traced together, as for a batch of one, so each sample's loss is its own whatever the
loss does with padded targets, masks and weights. The step's loss is their mean over the real samples. Metrics keep
arbitrary state, so a loop in the graph gives them one cropped sample at a time.
"""

from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from anybatch._core import BatchError
from anybatch._exact import traced
from anybatch.tensorflow._exact._calls import Attachments, attach, attachments_of
from anybatch.tensorflow._exact._internals import (
    entry_point,
    has_compiled_metrics,
    loss_tracker,
    take_added_losses,
    update_compiled_metrics,
)
from anybatch.tensorflow._exact._kernels import KERNELS
from anybatch.tensorflow._exact._reader import TensorFlowReader
from anybatch.tensorflow._exact._walk import UNPOOLED

Tensor = traced.Tensor

_REFUSED = (
    "exact cannot run some samples of this batch: their sizes do not fit the tensor or the model's trace. "
    "Compile with jit_compile=False to see which."
)


class _Sample(NamedTuple):
    """What the trace gives for one sample."""

    counted: Tensor
    """1. So a filler row gets 0, and a sample that was refused under XLA gets NaN."""
    loss: Tensor | None
    for_metrics: tuple[Any, ...] | None
    """The arguments of `compute_metrics`, with the inputs only if the model has its own. None without metrics."""
    attachments: Attachments


def batch_and_sizes(element: Any) -> tuple[Any, Mapping[Any, Any]]:
    if isinstance(element, tuple) and len(element) == 3 and element[2] is None:
        element = element[:2]
    if not (isinstance(element, (tuple, list)) and len(element) == 2 and isinstance(element[1], Mapping)):
        raise BatchError(
            "An exact model needs the sizes of the samples beside each batch. Make the dataset with:\n"
            "  anybatch.tensorflow.batch(samples, 16, with_sizes=True)"
        )
    return element[0], element[1]


def _unpacked(batch: Any) -> tuple[Any, Any, Any]:
    x, y, weights = tf.keras.utils.unpack_x_y_sample_weight(batch)
    return x, y, weights


def _inputs_of(batch: Any) -> Any:
    return _unpacked(batch)[0]


class Steps:
    def __init__(self, model: Any, *, strict: bool) -> None:
        self._model = model
        self._with_loss = self._exact(self._sample_with_loss, strict)
        self._without_loss = self._exact(self._prediction, strict)
        self._static_shapes: list[tf.TensorShape] = []
        """Those of the tensors in the last trace. A cropped sample gets them, as it has them at batch size 1."""

    def _exact(self, function: Callable[..., Any], strict: bool) -> traced.Exact:
        reader = TensorFlowReader(function, owner=self._model, model_inputs=_inputs_of)
        return traced.Exact(reader, strict=strict, with_sizes=True)

    def _prediction(self, batch: Any, training: bool) -> tuple[Tensor, Any]:
        return tf.ones(()), self._model(_inputs_of(batch), training=training)

    def _sample_with_loss(self, batch: Any, training: bool) -> _Sample:
        x, y, weights = _unpacked(batch)
        sample: _Sample = self._with_loss_of(x, y, self._model(x, training=training), weights, training)
        return sample

    @entry_point
    def _with_loss_of(self, x: Any, y: Any, predicted: Any, weights: Any, training: bool) -> _Sample:
        model = self._model
        options = {"training": training} if "training" in signature(model.compute_loss).parameters else {}
        with tf.name_scope(UNPOOLED):
            loss = model.compute_loss(x, y, predicted, weights, **options)
            if loss is None and training:
                raise BatchError("There is no loss to train on. Give compile() one, and the dataset targets.")
            tracker = loss_tracker(model)
            if tracker is not None:
                tracker.update_state(loss * _replicas())
        take_added_losses(model)
        is_stock = type(model).compute_metrics is tf.keras.Model.compute_metrics
        sample = _Sample(tf.ones(()), loss, None, [])
        if has_compiled_metrics(model) or not is_stock:
            for_metrics = (None if is_stock else x, y, predicted, weights)
            sample = sample._replace(for_metrics=for_metrics, attachments=attachments_of(predicted))
        if not tf.executing_eagerly():
            self._static_shapes = [tf.TensorShape(x.shape) for x in self._with_loss.reader.flatten(sample)[0]]
        return sample

    def train(self, element: Any) -> Any:
        model = self._model

        def step(batch: Any, sizes: Any) -> traced.Outputs:
            with tf.GradientTape() as tape:
                outputs = self._with_loss.run((batch,), {"training": True, "sizes": sizes})
                sample = outputs.whole()
                loss = tf.reduce_sum(sample.loss) * tf.cast(
                    _share_of_a_sample(sample.counted), sample.loss.dtype
                )
                if hasattr(model.optimizer, "scale_loss"):
                    loss = model.optimizer.scale_loss(loss)
            weights = model.trainable_weights
            if hasattr(model.optimizer, "minimize"):
                # Keras 2 scales the loss in here.
                model.optimizer.minimize(loss, weights, tape=tape)
            elif weights:
                model.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
            return outputs

        return self._with_metrics(self._run(step, element))

    def test(self, element: Any) -> Any:
        def step(batch: Any, sizes: Any) -> traced.Outputs:
            return self._with_loss.run((batch,), {"training": False, "sizes": sizes})

        return self._with_metrics(self._run(step, element))

    def predict(self, element: Any) -> tuple[Tensor, traced.Outputs]:
        """Which rows are real, and the outputs, of which the first is that count."""

        def step(batch: Any, sizes: Any) -> traced.Outputs:
            if isinstance(batch, tuple) and len(batch) > 1:
                batch, sizes = (
                    batch[:1],
                    {path: table for path, table in sizes.items() if _is_of_inputs(path)},
                )
            return self._without_loss.run((batch,), {"training": False, "sizes": sizes})

        outputs = self._run(step, element)
        return outputs.leaves[0].tensor > 0, outputs

    def _run(self, step: Callable[[Any, Any], traced.Outputs], element: Any) -> traced.Outputs:
        """The outputs, with the samples on their first axis. Only this part of a step goes through XLA."""
        batch, sizes = batch_and_sizes(element)
        found = []

        def run(batch: Any, sizes: Any) -> list[tuple[Tensor, Tensor | None]]:
            found.append(step(batch, sizes))
            pairs = []
            for leaf in found[-1].leaves:
                is_shared = leaf.axis is None
                tensor = leaf.tensor if is_shared else KERNELS.moved_axis(leaf.tensor, leaf.axis or 0, 0)
                pairs.append((tensor, None if is_shared else KERNELS.integers(leaf.shapes)))
            return pairs

        if self._model.jit_compile and not tf.executing_eagerly():
            pairs = tf.function(run, jit_compile=True, autograph=False)(batch, sizes)
            tf.raw_ops.Assert(condition=~tf.reduce_any(tf.math.is_nan(pairs[0][0])), data=[_REFUSED])
        else:
            pairs = run(batch, sizes)
        leaves = []
        for leaf, (tensor, table) in zip(found[-1].leaves, pairs):
            leaves.append(traced.Output(tensor, leaf.axis, leaf.has_batch_axis, table))
        return traced.Outputs(leaves, found[-1].structure)

    def _with_metrics(self, outputs: traced.Outputs) -> Any:
        model = self._model
        if outputs.whole().for_metrics is None:
            return model.get_metrics_result()
        rows = tf.cast(tf.where(outputs.leaves[0].tensor > 0)[:, 0], tf.int32)
        static_shapes = self._static_shapes

        def update(place: Tensor) -> list[Tensor]:
            tensors = [_cropped(leaf, rows[place]) for leaf in outputs.leaves]
            for tensor, shape in zip(tensors, static_shapes) if not tf.executing_eagerly() else ():
                tensor.set_shape(shape)
            sample = outputs.structure.rebuild(tensors)
            x, y, predicted, weights = sample.for_metrics
            attach(predicted, sample.attachments)
            if x is None:
                update_compiled_metrics(model, y, predicted, weights)
            else:
                model.compute_metrics(x, y, predicted, weights)
            return [place + 1]

        tf.while_loop(lambda place: place < tf.size(rows), update, [tf.constant(0)], parallel_iterations=1)
        return model.get_metrics_result()


def _is_of_inputs(path: Any) -> bool:
    """A bare array that gained flags or a mask comes first in a tuple, and keeps the path ""."""
    first = path[0] if isinstance(path, tuple) else path.partition(".")[0]
    return first in (0, "0", "", "left_padding")


def _replicas() -> int:
    replicas: int = tf.distribute.get_strategy().num_replicas_in_sync
    return replicas


def _share_of_a_sample(counted: Tensor) -> Tensor:
    """Keras has divided each loss by the number of replicas, which need not have equally many real samples."""
    count = tf.reduce_sum(tf.cast(counted > 0, tf.float32))
    if _replicas() > 1:
        count = tf.distribute.get_replica_context().all_reduce("sum", count)
    return _replicas() / tf.maximum(count, 1)


def _cropped(leaf: traced.Output, row: Tensor) -> Tensor:
    """One sample's part of an output whose samples are on its first axis, as the model gives it."""
    if leaf.axis is None:
        return leaf.tensor
    assert leaf.shapes is not None
    rank = len(leaf.tensor.shape)
    sample = tf.slice(leaf.tensor, [row] + [0] * (rank - 1), tf.concat([[1], leaf.shapes[row]], 0))
    sample.set_shape([1] + [None] * (rank - 1))
    return KERNELS.moved_axis(sample, 0, leaf.axis) if leaf.has_batch_axis else sample[0]


def flattened(real: Tensor, leaf: traced.Output) -> tuple[Tensor, Tensor]:
    """The real elements of an output in a line, and its samples' shapes. Those of any batches can be concatenated."""
    assert leaf.shapes is not None
    rank = len(leaf.tensor.shape)
    inside = KERNELS.column(real, rank)
    for axis, length in enumerate(KERNELS.arrays.shape(leaf.tensor)[1:], start=1):
        inside &= KERNELS.positions(rank, axis, length) < KERNELS.column(leaf.shapes[:, axis - 1], rank)
    return tf.boolean_mask(tf.reshape(leaf.tensor, [-1]), tf.reshape(inside, [-1])), leaf.shapes[real]


def unflattened(values: np.ndarray, shapes: np.ndarray) -> Any:
    """As Keras joins batches of one: an array if the samples have one shape, and else a ragged tensor."""
    if (shapes == shapes[:1]).all():
        return values.reshape(len(shapes), *shapes.max(0, initial=0))
    depth = int(np.flatnonzero((shapes != shapes[:1]).any(0))[-1]) + 1
    lengths = [np.repeat(shapes[:, axis], shapes[:, :axis].prod(1)) for axis in range(depth)]
    inner = values.reshape(-1, *shapes[0, depth:])
    return tf.RaggedTensor.from_nested_row_lengths(inner, [length.astype(np.int64) for length in lengths])
