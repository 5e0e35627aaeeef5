"""Running an operation of a trace again, on other tensors: eagerly, or into the graph that is being traced.

>>> graph = trace(lambda x: tf.nn.leaky_relu(x, alpha=0.5), [tf.TensorSpec([1])]).graph
>>> (op,) = [op for op in graph.get_operations() if op.type == "LeakyRelu"]
>>> RawOp(op).first(tf.constant([-2.0, 4.0])).numpy().tolist()
[-1.0, 4.0]
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import tensorflow as tf

from anybatch._exact import traced

_RENAMED = {("Squeeze", "axis"): "squeeze_dims"}
"""Attributes that Python has another name for."""


def name_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


class RawOp:
    """A function of `tf.raw_ops`, with the attributes of one operation. `compiled` has XLA run it.

    Call it with the operation's inputs in one flat list, and with any attributes that are to change.
    """

    def __init__(self, op: tf.Operation, *, compiled: bool = False) -> None:
        self._type = op.type
        self._compiled = compiled
        parameters = _parameters(op.type)
        definition = op.op_def
        self._inputs: list[tuple[str, int | None]] = []
        """The name of each input, and its number of tensors if it is a list."""
        # Python's names for the inputs may differ from those in the definition, but their order does not.
        for name, argument in zip(parameters, definition.input_arg):
            count = None
            if argument.number_attr:
                count = op.get_attr(argument.number_attr)
            elif argument.type_list_attr:
                count = len(op.get_attr(argument.type_list_attr))
            self._inputs.append((name, count))

        attribute_of = {name: _RENAMED.get((op.type, name), name) for name in parameters[len(self._inputs) :]}
        plain_attributes = {attribute.name for attribute in definition.attr if "func" not in attribute.type}
        if not plain_attributes.issuperset(attribute_of.values()):
            raise traced.NoRule(f"no rule covers {op.type}")
        self.attributes = {name: op.get_attr(attribute) for name, attribute in attribute_of.items()}

    def __call__(self, *tensors: tf.Tensor, **changed: object) -> list[tf.Tensor]:
        arguments = {}
        remaining = list(tensors)
        for name, count in self._inputs:
            if count is None:
                arguments[name] = remaining.pop(0)
            else:
                arguments[name] = remaining[:count]
                del remaining[:count]
        function = _compiled(self._type) if self._compiled else getattr(tf.raw_ops, self._type)
        results = function(**arguments, **(self.attributes | changed))
        return [result for result in tf.nest.flatten(results) if isinstance(result, tf.Tensor)]

    def first(self, *tensors: tf.Tensor, **changed: object) -> tf.Tensor:
        """The first result, which is usually the only one."""
        return self(*tensors, **changed)[0]


@cache
def _parameters(name: str) -> list[str]:
    if not hasattr(tf.raw_ops, name):
        raise traced.NoRule(f"no rule covers {name}, which is not one of TensorFlow's own operations")
    # The last parameter is the operation's `name`.
    *parameters, _ = inspect.signature(getattr(tf.raw_ops, name)).parameters
    return parameters


@lru_cache(maxsize=8)
def _compiled(name: str) -> Callable[..., object]:
    def run(**arguments: object) -> object:
        return getattr(tf.raw_ops, name)(**arguments)

    function: Callable[..., object] = tf.function(run, jit_compile=True, autograph=False)
    return function


def trace(
    function: Callable[..., object], specs: Sequence[tf.TensorSpec]
) -> tf.types.experimental.ConcreteFunction:
    """A concrete function of its own, which shares no cache with any other."""

    def call(*tensors: tf.Tensor) -> object:
        return function(*tensors)

    return tf.function(call, autograph=False).get_concrete_function(*specs)
