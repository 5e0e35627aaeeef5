"""Models that write to variables of their own: Flax NNX modules, and Keras layers.

A trace may be made several times, and its values must not be left in the model. So it writes to copies, and what it
has written becomes further results of the batch. Neither library is imported unless the user has done so.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from anybatch._core import BatchError, Tree
from anybatch._exact import traced
from anybatch.jax._exact._bound_models import with_models_replaced
from anybatch.jax._exact._lengths import SymbolicLength


def is_output_array(leaf: object) -> bool:
    return isinstance(leaf, (jax.Array, np.ndarray, SymbolicLength))


def _is_nnx(value: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, (nnx.Pytree, nnx.Variable))


def _is_equinox_state(value: object) -> bool:
    equinox = sys.modules.get("equinox")
    return equinox is not None and isinstance(value, equinox.nn.State)


def _is_keras_layer(value: object) -> bool:
    return _keras() is not None and isinstance(value, _keras().Layer)


def _nnx_leaves(modules: Sequence[object]) -> list[Any]:
    """The variables, and the arrays that are plain attributes."""
    nnx = sys.modules["flax.nnx"]
    return [node for _, node in nnx.iter_graph(list(modules)) if isinstance(node, (nnx.Variable, jax.Array))]


def _keras() -> Any:
    """The Keras module, if the program has imported it with the JAX backend."""
    keras = sys.modules.get("keras")
    if keras is None or keras.backend.backend() != "jax":
        return None
    return keras


class StateWrites:
    """What one trace writes."""

    def __init__(self) -> None:
        self.values: list[jax.Array] = []
        self.writers: list[Callable[[jax.Array], object]] = []
        """For each value, the function that writes it into the user's model."""
        self.earlier: dict[int, jax.Array] = {}
        """For each output that is part of an Equinox `State`, by position, its value before the call."""
        self.has_statistics = False
        """Whether running statistics are among the values."""
        self._scope: Any = None
        self._equinox_states: list[tuple[list[jax.Array], object]] = []
        """The leaves and the structure of each `State` that the model gets."""
        self._copies: list[object] = []
        self._structure: object = None
        self._leaves: list[tuple[Any, Any, Any]] = []
        """Each leaf of the NNX modules, with its copy and that copy's first value."""

    @contextmanager
    def around_trace(self) -> Iterator[None]:
        keras = _keras()
        if keras is None:
            yield
            return
        with _recording_scope(keras) as self._scope:
            yield

    def call(
        self, function: Callable[..., Tree], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Tree:
        """The model's output, inside the trace."""
        if _is_keras_layer(function) and not function.built:  # type: ignore[attr-defined]
            raise traced.NoRule(
                "the Keras model has no weights yet, so build it or call it on a sample first"
            )
        call = (function, args, kwargs)
        # Equinox lets each `State` be used only once, so every trace gets a copy.
        call = with_models_replaced(call, _is_equinox_state, self._copy_equinox)
        function, args, kwargs = with_models_replaced(call, _is_nnx, self._copy_nnx)
        try:
            output = function(*args, **kwargs)
        except Exception as error:
            if type(error).__name__ != "TraceContextError":
                raise
            raise BatchError(
                "The function writes to an NNX module that exact cannot see, such as a global one. Pass the module "
                "itself, or bind it:\n  exact(model)\n  exact(functools.partial(function, model))"
            ) from error
        self.earlier = self._earlier_state(output)
        if self._copies:
            self._collect_nnx()
        if self._scope is not None:
            self._collect_keras(is_training=bool(kwargs.get("training")))
        return output

    def _earlier_state(self, output: Tree) -> dict[int, jax.Array]:
        """For the arrays of each Equinox `State` in the output, by position: their values before the call."""
        earlier: dict[int, jax.Array] = {}
        if not self._equinox_states:
            return earlier
        position = 0
        for node in jax.tree.leaves(output, is_leaf=_is_equinox_state):
            leaves, structure = jax.tree.flatten(node)
            alike = [old for old, own in self._equinox_states if own == structure]
            for index, leaf in enumerate(leaves):
                if is_output_array(leaf):
                    if len(alike) == 1:
                        earlier[position] = alike[0][index]
                    position += 1
        return earlier

    def _copy_equinox(self, states: list[object]) -> list[object]:
        self._equinox_states = [jax.tree.flatten(state) for state in states]
        return [jax.tree.unflatten(structure, leaves) for leaves, structure in self._equinox_states]

    def _copy_nnx(self, modules: list[object]) -> list[object]:
        nnx = sys.modules["flax.nnx"]
        self._copies = nnx.clone(modules)
        self._structure = nnx.graphdef(self._copies)
        for original, copy in zip(_nnx_leaves(modules), _nnx_leaves(self._copies)):
            self._leaves.append((original, copy, copy.get_raw_value() if _is_nnx(copy) else None))
        return list(self._copies)

    def _collect_nnx(self) -> None:
        nnx = sys.modules["flax.nnx"]
        are_same = list(map(id, _nnx_leaves(self._copies))) == [id(copy) for _, copy, _ in self._leaves]
        if not are_same or nnx.graphdef(self._copies) != self._structure:
            raise traced.NoRule("the model adds or replaces an attribute of its own, as `sow` does")
        for original, copy, before in self._leaves:
            if _is_nnx(copy) and copy.get_raw_value() is not before:
                self.values.append(copy.get_raw_value())
                self.writers.append(original.set_raw_value)
                self.has_statistics |= isinstance(copy, nnx.BatchStat)

    def _collect_keras(self, *, is_training: bool) -> None:
        outer = self._scope.original_scope
        needs_losses = is_training if outer is None else outer.collect_losses
        if self._scope.losses and needs_losses:
            raise BatchError(
                "A Keras layer calls add_loss, as an activity regularizer does, and exact would lose that loss. "
                "Return it as an output of the model."
            )
        for variable in self._scope.written.values():
            self.values.append(self._scope.get_current_value(variable))
            self.writers.append(variable.assign)
            self.has_statistics |= variable.name == "moving_mean"


def _recording_scope(keras: Any) -> Any:
    """Keras 3.16 does not document these methods: test_keras_updates_its_statistics_once."""

    class RecordingScope(keras.StatelessScope):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__(collect_losses=True)
            self.written: dict[int, Any] = {}

        def add_update(self, update: tuple[object, jax.Array]) -> None:
            self.written[id(update[0])] = update[0]
            super().add_update(update)

        def get_current_value(self, variable: object) -> jax.Array | None:
            value = super().get_current_value(variable)
            if value is None and self.original_scope is not None:
                return self.original_scope.get_current_value(variable)
            return value

    return RecordingScope()
