"""Models that write to variables of their own: Flax NNX modules, and Keras layers.

A trace may be made several times, and its values must not be left in the model. So it writes to copies, and what it
has written becomes further results of the batch. Neither library is imported unless the user has done so.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import jax

from anybatch._exact import traced

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]
"""A function and its arguments."""


def opened(call: Call) -> tuple[Call, Callable[[Any], Callable[..., Any]]]:
    """The call with its model and all bound arguments in sight, and how to get the function back from the model."""
    function, args, kwargs = call
    # A subclass of partial may call its function in another way.
    while type(function).__call__ is partial.__call__:
        args, kwargs = (*function.args, *args), {**function.keywords, **kwargs}
        function = function.func
    if isinstance(function, MethodType):
        return (function.__self__, args, kwargs), partial(MethodType, function.__func__)
    return (function, args, kwargs), lambda model: model


def _is_nnx(value: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, (nnx.Pytree, nnx.Variable))


def _is_equinox_state(value: object) -> bool:
    equinox = sys.modules.get("equinox")
    return equinox is not None and isinstance(value, equinox.nn.State)


def _stops(value: object) -> bool:
    """Only plain containers are searched for models."""
    return type(value) not in (tuple, list, dict)


def _nnx_variables(modules: Sequence[Any]) -> list[Any]:
    if not modules:
        return []
    nnx = sys.modules["flax.nnx"]
    return [node for _, node in nnx.iter_graph(list(modules)) if isinstance(node, nnx.Variable)]


def _keras() -> Any:
    keras = sys.modules.get("keras")
    return keras if keras is not None and keras.backend.backend() == "jax" else None


class StateWrites:
    """What one trace writes."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.writers: list[Callable[[Any], Any]] = []
        self._scope: Any = None

    @contextmanager
    def around_trace(self) -> Iterator[None]:
        keras = _keras()
        if keras is None:
            yield
            return
        with _recording_scope(keras) as self._scope:
            yield

    def call(self, given: Call) -> Any:
        """The model's output, inside the trace."""
        call, function_of = opened(given)
        leaves, tree = jax.tree.flatten(call, is_leaf=_stops)
        modules = [leaf for leaf in leaves if _is_nnx(leaf)]
        copies = sys.modules["flax.nnx"].clone(modules) if modules else []
        waiting = iter(copies)
        for place, leaf in enumerate(leaves):
            if _is_nnx(leaf):
                leaves[place] = next(waiting)
            elif _is_equinox_state(leaf):
                # A call uses its state up.
                leaves[place] = jax.tree.map(lambda array: array, leaf)
        variables = _nnx_variables(copies)
        before = [variable.get_raw_value() for variable in variables]
        model, args, kwargs = jax.tree.unflatten(tree, leaves)
        if _keras() is not None and isinstance(model, _keras().Layer) and not model.built:
            raise traced.NoRule(
                "the Keras model has no weights yet, so build it or call it on a sample first"
            )
        output = function_of(model)(*args, **kwargs)

        if len(_nnx_variables(copies)) != len(variables):
            raise traced.NoRule("the model adds a variable to itself, as `sow` does")
        for original, variable, value in zip(_nnx_variables(modules), variables, before):
            if variable.get_raw_value() is not value:
                self.values.append(variable.get_raw_value())
                self.writers.append(partial(_write_nnx, original))
        if self._scope is not None:
            self._collect_keras()
        return output

    def _collect_keras(self) -> None:
        outer = self._scope.original_scope
        if self._scope.losses and outer is not None and outer.collect_losses:
            raise traced.NoRule("a Keras layer calls add_loss, which has no place for each sample's own")
        for variable in self._scope.written.values():
            self.values.append(self._scope.get_current_value(variable))
            self.writers.append(variable.assign)


def _write_nnx(variable: Any, value: Any) -> None:
    variable.set_raw_value(value)


def _recording_scope(keras: Any) -> Any:
    """Keras 3.16 does not document these methods: test_keras_updates_its_statistics_once."""

    class RecordingScope(keras.StatelessScope):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__(collect_losses=True)
            self.written: dict[int, Any] = {}

        def add_update(self, update: tuple[Any, Any]) -> None:
            self.written[id(update[0])] = update[0]
            super().add_update(update)

        def get_current_value(self, variable: Any) -> Any:
            value = super().get_current_value(variable)
            if value is None and self.original_scope is not None:
                return self.original_scope.get_current_value(variable)
            return value

    return RecordingScope()


def trains_batch_norm(given: Call) -> bool:
    """Whether an NNX or Keras model that is in sight would take batch statistics."""
    call, _ = opened(given)
    keras = _keras()
    for leaf in jax.tree.leaves(call, is_leaf=_stops):
        if _is_nnx(leaf):
            nnx = sys.modules["flax.nnx"]
            for _, node in nnx.iter_graph(leaf):
                if isinstance(node, nnx.BatchNorm) and not node.use_running_average:
                    return True
        elif keras is not None and isinstance(leaf, keras.Layer) and call[2].get("training"):
            for variable in leaf.non_trainable_weights:
                if variable.name == "moving_mean":
                    return True
    return False
