"""One worker's batches, as a dataset that `tf.distribute` and Keras read to its end.

A strategy takes its dataset for the batches of all workers. It cuts each into a piece for every replica, and
then keeps only this worker's pieces. Keras takes the dataset's cardinality for the number of steps. Either
would lose all but one part in `world_size` of a dataset that holds one worker's share.
"""

from typing import Any

import tensorflow as tf

from anybatch.tensorflow._versions import without_cardinality


def as_share(batches: Any) -> Any:
    """The same batches, never sharded again. They keep their `len`, and their cardinality is unknown."""
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return _WithLength(without_cardinality(batches).with_options(options), batches)


class _WithLength(tf.data.Dataset):  # type: ignore[misc]
    def __init__(self, dataset: Any, counted: Any) -> None:
        self._dataset, self._counted = dataset, counted
        super().__init__(tf.data.experimental.to_variant(dataset))

    @property
    def element_spec(self) -> Any:
        return self._dataset.element_spec

    def _inputs(self) -> list[Any]:
        return [self._dataset]

    def __len__(self) -> int:
        return len(self._counted)
