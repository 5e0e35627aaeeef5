"""What a `tf.data` pipeline is made of, as far as that says whether reading it is safe.

`cardinality()` forgets a `repeat()` as soon as a `filter` follows it, and says nothing of Python generators.
So this walks the pipeline, through `_inputs` and `_functions`, down to a generator's count of its passes. All
are private in TensorFlow 2.22, and tested in tests/tensorflow/test_scan.py.
"""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum

import tensorflow as tf

_GENERATOR = "GeneratorDataset"
_MAY_NOT_END = {_GENERATOR, "RepeatDataset", "ShuffleAndRepeatDataset", "RandomDataset", "RandomDatasetV2"}
_IGNORE_EXTERNAL_STATE = 1


class Finiteness(IntEnum):
    """Ordered, so that a step which needs all of its inputs to end takes their maximum."""

    FINITE = 0
    UNKNOWN = 1
    INFINITE = 2


def finiteness(dataset: tf.data.Dataset) -> Finiteness:
    """Whether a pass over the dataset comes to an end."""
    count = int(dataset.cardinality())
    kind = type(dataset).__name__.lstrip("_")
    if count == tf.data.INFINITE_CARDINALITY:
        return Finiteness.INFINITE
    if count >= 0 or (kind == "TakeDataset" and dataset._count >= 0):
        return Finiteness.FINITE

    of_inputs = [finiteness(source) for source in dataset._inputs()]
    if kind == "ZipDataset":
        return min(of_inputs)
    if _MAY_NOT_END & set(_inner_operations(dataset)):
        of_inputs.append(Finiteness.UNKNOWN)
    worst = max(of_inputs, default=Finiteness.FINITE)
    if kind in ("TakeWhileDataset", "DirectedInterleaveDataset"):
        return min(worst, Finiteness.UNKNOWN)
    return worst


def reads_generator(dataset: tf.data.Dataset) -> bool:
    """Whether samples come from `from_generator`, whose Python may be able to give them only once."""
    if _GENERATOR in _inner_operations(dataset):
        return True
    return any(reads_generator(source) for source in dataset._inputs())


def generator_passes(dataset: tf.data.Dataset) -> dict[int, int]:
    """How many passes have begun over each generator that the pipeline shows, by an id of that generator."""
    passes = {}
    for wrapper in dataset._functions():
        if getattr(wrapper._func, "__qualname__", "") == "_from_generator.<locals>.flat_map_fn":
            new_id = inspect.getclosurevars(wrapper._func).nonlocals["get_iterator_id_fn"]
            state = inspect.getclosurevars(new_id).nonlocals["generator_state"]
            passes[id(state)] = state._next_id
    for source in dataset._inputs():
        passes |= generator_passes(source)
    return passes


def end_iterator(iterator: tf.data.Iterator, dataset: tf.data.Dataset) -> None:
    """Stop an iterator's threads and free its files, though a graph still holds it."""
    nothing = tf.data.experimental.to_variant(dataset.take(0))
    tf.raw_ops.MakeIterator(dataset=nothing, iterator=iterator._iterator_resource)


def _inner_operations(dataset: tf.data.Dataset) -> Iterator[str]:
    """The operations in one step's functions, and in the datasets that it holds as values."""
    graphs = []
    held = []
    for wrapper in dataset._functions():
        graphs.append(wrapper.function.graph.as_graph_def())
        held += [tensor for tensor in wrapper.function.captured_inputs if tensor.dtype == tf.variant]
    if any(isinstance(spec, tf.data.DatasetSpec) for spec in tf.nest.flatten(dataset.element_spec)):
        held.append(tf.data.experimental.to_variant(dataset))
    for variant in held:
        # Other values than datasets are variants too.
        with suppress(tf.errors.OpError):
            text = tf.raw_ops.DatasetToGraphV2(
                input_dataset=variant, external_state_policy=_IGNORE_EXTERNAL_STATE
            )
            graphs.append(tf.compat.v1.GraphDef.FromString(text.numpy()))
    for graph in graphs:
        yield from (node.op for node in graph.node)
        for function in graph.library.function:
            yield from (node.op for node in function.node_def)
