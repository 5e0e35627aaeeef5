"""Batching a Python dataset for `tf.data`: the collator makes each batch, and the graph only calls it.

_plan      plans the batches, and reads the few samples that show their structure
_spec      infers the dataset's `element_spec` from those samples
_text      turns kept strings into tensors
_loading   collates a batch, and checks it against that spec
_dataset   wraps the loading in dataset operations, whose iterator can be checkpointed
"""

from anybatch.tensorflow._python._dataset import batch_in_python

__all__ = ["batch_in_python"]
