"""Batching a `tf.data.Dataset` in the graph, with no Python callback.

TensorFlow's `padded_batch` pads every tensor at the end of each axis, and forgets how large each sample was. So each
sample carries a vector of its shapes through `padded_batch`, and one `map` over the batch then applies the layouts:

    samples --map--> (shapes, *tensors) --group_by_window--> buckets --padded_batch--> --map--> batches

    _fields        reads the fields of an element, and words their errors
    _flat_samples  turns a sample into `(shapes, *tensors)`, and a padded batch back into fields
    _scan          reads the samples' shapes ahead of time; `_pipeline` tells whether that is safe
    _buckets       chooses the buckets from those shapes
    _grouping      sends each sample to its bucket
    _checks        runs the collator's checks for faulty samples
    _pad, _pack    apply the layouts, with the tensor functions of `_tensors`
    _batcher       puts the steps together

An iterator's checkpoint follows the chain of dataset operations. Adding, removing or reordering one makes users'
checkpoints unreadable, which tests/tensorflow/test_stored.py catches.

To support a new layout here:
1. Give it a fill in `_pad.find_fill`.
2. Write a function from the padded batch and its sizes to the layout's outputs, as `_pack.finish_pack` is.
3. Call it from `GraphBatcher._apply_layout`, and state its static shapes in `_signature.output_shapes`.
"""

from anybatch.tensorflow._graph._batcher import GraphBatcher

__all__ = ["GraphBatcher"]
