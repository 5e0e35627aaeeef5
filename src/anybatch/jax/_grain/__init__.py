"""The JAX loader: a Grain dataset that maps each position in a range to a batch.

_batch    checks the options, and plans the batches
_job      finds this process's rank in `jax.distributed`
_splits   keeps a slice of a shuffled Grain dataset the same in every epoch
_static   makes a collator for each static shape, under `max_shapes`
_dataset  loads and collates in NumPy, in Grain's workers, and saves and restores the position
_device   turns each batch into JAX arrays, in the main process
"""

from anybatch.jax._grain._batch import batch
from anybatch.jax._grain._dataset import BatchDataset, BatchIterator

__all__ = ["BatchDataset", "BatchIterator", "batch"]
