"""Mapping a `tf.data.Dataset` in ways that the public `map` cannot, from TensorFlow 2.13 to 2.22."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from inspect import signature

import tensorflow as tf

from anybatch._core import Tree

_MAP_MODULE = "tensorflow.python.data.ops.map_op"


def without_autograph(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """AutoGraph is slow to start, and would wrap our errors in its own."""
    unconverted: Callable[..., Tree] = tf.autograph.experimental.do_not_convert(lambda *args: function(*args))
    return unconverted


def map_elements(dataset: tf.data.Dataset, function: Callable[[Tree], Tree]) -> tf.data.Dataset:
    """`dataset.map`, but a tuple arrives as one argument like any other element."""
    is_tuple = type(dataset.element_spec) is tuple
    operation_types: set[str] = set()

    def apply(*args: Tree) -> Tree:
        result = function(args if is_tuple else args[0])
        for operation in tf.compat.v1.get_default_graph().get_operations():
            operation_types.add(operation.type)
        return result

    inline = inline_map()
    if inline is not None:
        mapped = inline(dataset, without_autograph(apply))
        # The inline executor has no control flow: test_samples_of_rank_six_and_up.
        if not any(name.endswith(("While", "If", "Case")) for name in operation_types):
            return mapped
    return dataset.map(without_autograph(apply))


def inline_map() -> Callable[..., tf.data.Dataset] | None:
    """A private map that runs its operations on the calling thread, in about half the time of the public one.

    None where TensorFlow has changed it: test_the_private_map_is_found_and_the_public_one_gives_the_same.
    """
    options = {"use_inter_op_parallelism": False, "preserve_cardinality": True}
    try:
        map_class = import_module(_MAP_MODULE)._MapDataset
        parameters = signature(map_class).parameters
    except (ImportError, AttributeError):
        return None
    if not options.keys() <= parameters.keys():
        return None
    # TensorFlow 2.15 and older lack this option.
    if "force_synchronous" in parameters:
        options["force_synchronous"] = True
    return partial(map_class, **options)


def map_until_stopped(
    dataset: tf.data.Dataset, function: Callable[[Tree], Tree], threads: int
) -> tf.data.Dataset:
    """`dataset.map`, which ends where the function raises StopIteration.

    Only TensorFlow 1's API offers that behaviour, so this builds the private class behind both APIs:
    tests/tensorflow/test_stored.py.
    """
    map_class = import_module(_MAP_MODULE)._ParallelMapDataset
    return map_class(dataset, function, threads, deterministic=None, preserve_cardinality=False)


def without_cardinality(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The same elements, of unknown number.

    The optimiser removes a map that changes nothing, so iterators' checkpoints do not show it:
    tests/tensorflow/test_stored.py.
    """
    is_tuple = type(dataset.element_spec) is tuple
    identity = tf.autograph.experimental.do_not_convert(lambda *parts: parts if is_tuple else parts[0])
    return import_module(_MAP_MODULE)._MapDataset(dataset, identity, preserve_cardinality=False)


def marked_without_fillers(batches: tf.data.Dataset) -> tf.data.Dataset:
    """Note that no row of these batches is a filler. The note is no part of the graph."""
    batches._anybatch_has_no_fillers = True
    return batches


def has_no_fillers(dataset: object) -> bool:
    """Whether a dataset is made only from batches that are so marked, and keeps their batch size."""
    if not isinstance(dataset, tf.data.Dataset):
        return False
    if getattr(dataset, "_anybatch_has_no_fillers", False):
        return True
    sources = dataset._inputs()
    if not sources or not all(map(has_no_fillers, sources)):
        return False
    # A step that fixes the batch size may do so with filler rows of its own.
    return _batch_sizes(dataset) <= set().union(*map(_batch_sizes, sources))


def _batch_sizes(dataset: tf.data.Dataset) -> set[int | None]:
    specs = tf.nest.flatten(dataset.element_spec)
    return {spec.shape[0] for spec in specs if isinstance(spec, tf.TensorSpec) and spec.shape.rank}
