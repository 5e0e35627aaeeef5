"""A `tf.data.Dataset` that calls Python for each batch, and whose iterator can still be checkpointed.

`from_generator` cannot be saved. So a dataset with indices is a stateless function, mapped over two numbers that
TensorFlow can save:

    one random epoch number  --flat_map-->  range of positions  --map-->  load(epoch, position)

Only a stream goes through `from_generator`. The chain of operations is a stored format:
tests/tensorflow/test_stored.py.
"""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import tensorflow as tf

from anybatch._core import Tree
from anybatch._loader import Collate, LoaderRequest
from anybatch.tensorflow._python._loading import BatchLoader
from anybatch.tensorflow._python._plan import plan_steps
from anybatch.tensorflow._tf_data import (
    map_until_stopped,
    marked_without_fillers,
    without_autograph,
    without_cardinality,
)


def batch_in_python(
    dataset: object, collator: Collate, request: LoaderRequest, num_workers: int
) -> tf.data.Dataset:
    steps = plan_steps(dataset, collator, request)
    if num_workers and not steps.indexed:
        raise ValueError(
            "num_workers needs a dataset with indices and steady sizes. Any other is read by one thread, so "
            "leave it out."
        )
    loader = BatchLoader(steps)
    specs = tf.nest.flatten(loader.element_spec, expand_composites=True)

    def unflatten(*tensors: tf.Tensor) -> Tree:
        shaped = [tf.ensure_shape(tensor, spec.shape) for tensor, spec in zip(tensors, specs)]
        return tf.nest.pack_sequence_as(loader.element_spec, shaped, expand_composites=True)

    def load(epoch: tf.Tensor, position: tf.Tensor) -> Tree:
        dtypes = [spec.dtype for spec in specs]
        # Declared stateless, or the iterator could not be saved.
        return unflatten(*tf.numpy_function(loader.load, [epoch, position], dtypes, stateful=False))

    def one_pass(epoch: tf.Tensor) -> tf.data.Dataset:
        if not steps.indexed:
            flat_specs = tuple(tf.TensorSpec(spec.shape, spec.dtype) for spec in specs)
            flat = tf.data.Dataset.from_generator(loader.generate, args=[epoch], output_signature=flat_specs)
            return flat.map(without_autograph(unflatten))
        # Reading ahead stays inside the pass: once `_epoch_number` is exhausted, its state is no longer saved.
        positions = tf.data.Dataset.range(loader.first_position, np.iinfo(np.int64).max)
        # The count is explicit, or tf.data would call a dataset that is not thread-safe from several threads.
        threads = max(num_workers, 1)
        return map_until_stopped(
            positions, without_autograph(lambda position: load(epoch, position)), threads
        )

    batches = _epoch_number(steps.chunks.seed).flat_map(without_autograph(one_pass))
    if steps.stream is None:
        # `len` raises if the number of batches is not known beforehand.
        with suppress(TypeError):
            batches = batches.apply(tf.data.experimental.assert_cardinality(len(steps)))
    if steps.world_size > 1:
        return _WorkerShard(batches)
    if loader.has_static_rows:
        return batches
    return marked_without_fillers(batches)


def _epoch_number(seed: int) -> tf.data.Dataset:
    """A dataset of one number, which is new in each pass and is part of the iterator's checkpoint.

    `Dataset.random` would mix in `tf.random.set_seed`, which ranks often set differently.
    """
    draws = tf.raw_ops.RandomDatasetV2(
        seed=seed % 2**63,
        seed2=1,
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        output_types=[tf.int64],
        output_shapes=[()],
        rerandomize_each_iteration=True,
    )
    return tf.data.experimental.from_variant(draws, tf.TensorSpec((), tf.int64)).take(1)


class _WorkerShard(tf.data.Dataset):  # type: ignore[misc]
    """One worker's batches, as a dataset that `tf.distribute` and Keras read to its end.

    A strategy takes its dataset for the batches of all workers. It cuts each into a piece for every replica, and
    then keeps only this worker's pieces. Keras takes the dataset's cardinality for the number of steps. Either
    would lose all but one part in `world_size`. So this turns sharding off and hides the cardinality, but keeps `len`.
    """

    def __init__(self, batches: tf.data.Dataset) -> None:
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        self._dataset = without_cardinality(batches).with_options(options)
        self._batches = batches
        super().__init__(tf.data.experimental.to_variant(self._dataset))

    @property
    def element_spec(self) -> Tree:
        return self._dataset.element_spec

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._dataset]

    def __len__(self) -> int:
        return len(self._batches)
