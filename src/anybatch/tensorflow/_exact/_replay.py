"""Running an operation of a trace again, on other tensors: eagerly, or into the graph that is being traced."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import tensorflow as tf

from anybatch._exact import traced

Tensor = traced.Tensor

_RENAMED = {("Squeeze", "axis"): "squeeze_dims"}
"""Attributes that Python has another name for."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


class Replay:
    """Call it with the operation's inputs in one flat list, and with any attributes that are to change."""

    def __init__(self, op: tf.Operation, *, compiled: bool = False) -> None:
        self._type = op.type
        self._compiled = compiled
        parameters = _parameters(op.type)
        definition = op.op_def
        self._inputs: list[tuple[str, int | None]] = []
        # Python's names for the inputs may differ from those in the definition, but their order does not.
        for name, argument in zip(parameters, definition.input_arg):
            count = None
            if argument.number_attr:
                count = op.get_attr(argument.number_attr)
            elif argument.type_list_attr:
                count = len(op.get_attr(argument.type_list_attr))
            self._inputs.append((name, count))
        names = parameters[len(self._inputs) :]
        plain = {attribute.name for attribute in definition.attr if "func" not in attribute.type}
        if not plain.issuperset(_RENAMED.get((op.type, name), name) for name in names):
            raise traced.NoRule(f"no rule covers {op.type}")
        self.attributes = {name: op.get_attr(_RENAMED.get((op.type, name), name)) for name in names}

    def __call__(self, *tensors: Tensor, **changed: Any) -> list[Tensor]:
        arguments = {}
        waiting = list(tensors)
        for name, count in self._inputs:
            if count is None:
                arguments[name] = waiting.pop(0)
            else:
                arguments[name], waiting = waiting[:count], waiting[count:]
        function = _compiled(self._type) if self._compiled else getattr(tf.raw_ops, self._type)
        results = function(**arguments, **(self.attributes | changed))
        return [result for result in tf.nest.flatten(results) if isinstance(result, tf.Tensor)]

    def one(self, *tensors: Tensor, **changed: Any) -> Tensor:
        return self(*tensors, **changed)[0]


@cache
def _parameters(name: str) -> list[str]:
    if not hasattr(tf.raw_ops, name):
        raise traced.NoRule(f"no rule covers {name}, which is not one of TensorFlow's own operations")
    *parameters, _ = inspect.signature(getattr(tf.raw_ops, name)).parameters
    return parameters


@lru_cache(maxsize=8)
def _compiled(name: str) -> Callable[..., Any]:
    def run(**arguments: Any) -> Any:
        return getattr(tf.raw_ops, name)(**arguments)

    function: Callable[..., Any] = tf.function(run, jit_compile=True, autograph=False)
    return function


def trace(function: Callable[..., Any], specs: Sequence[tf.TensorSpec]) -> Any:
    """A concrete function of its own, which shares no cache with any other."""

    def call(*tensors: Tensor) -> Any:
        return function(*tensors)

    return tf.function(call, autograph=False).get_concrete_function(*specs)
