"""The private parts of `tf.data` that batches pass through, and how they differ from TensorFlow 2.13 to 2.22."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from inspect import signature
from typing import Any

import tensorflow as tf

_MAP_MODULE = "tensorflow.python.data.ops.map_op"


def inline_map() -> Callable[..., Any] | None:
    """A map that runs its few operations on the calling thread, in about half the time of the public one.

    None where it has changed: test_the_private_map_is_found_and_the_public_one_gives_the_same.
    """
    options = {"use_inter_op_parallelism": False, "preserve_cardinality": True}
    try:
        private = import_module(_MAP_MODULE)._MapDataset
        parameters = signature(private).parameters
    except (ImportError, AttributeError):
        return None
    if not options.keys() <= parameters.keys():
        return None
    # TensorFlow 2.15 and older lack this option.
    if "force_synchronous" in parameters:
        options["force_synchronous"] = True
    return partial(private, **options)


def map_until_stopped(dataset: Any, function: Callable[[Any], Any], threads: int) -> Any:
    """`dataset.map`, which ends where the function raises StopIteration.

    Only the first API keeps that behaviour public, so this builds the private class behind both:
    tests/tensorflow/test_stored.py.
    """
    private = import_module(_MAP_MODULE)._ParallelMapDataset
    return private(dataset, function, threads, deterministic=None, preserve_cardinality=False)


def without_cardinality(dataset: Any) -> Any:
    """The same elements, of unknown number.

    The optimiser removes a map that changes nothing, so iterators' checkpoints do not show it:
    tests/tensorflow/test_stored.py.
    """
    spread = type(dataset.element_spec) is tuple
    same = tf.autograph.experimental.do_not_convert(lambda *parts: parts if spread else parts[0])
    return import_module(_MAP_MODULE)._MapDataset(dataset, same, preserve_cardinality=False)
