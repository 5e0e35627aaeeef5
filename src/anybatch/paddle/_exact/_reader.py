"""What the shared driver of `exact` needs of a Paddle model: a key for its traces, a trace, and an eager call."""

import warnings
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from anybatch._core import BATCH_WALKER, BatchWarning, Tree, owner_of
from anybatch._exact import arguments, traced
from anybatch.paddle._exact import _functions, _pir  # noqa: F401  `_functions` registers its replacements.
from anybatch.paddle._exact._arrays import PaddleArrays
from anybatch.paddle._exact._builtins import shadowing_builtins
from anybatch.paddle._exact._kernels import PaddleKernels
from anybatch.paddle._exact._layers import set_attributes_in_each_run
from anybatch.paddle._exact._search import TensorAttributes
from anybatch.paddle._exact._snapshot import StateSnapshot
from anybatch.paddle._exact._state import ModelState
from anybatch.paddle._exact._tensor_methods import as_value
from anybatch.paddle._exact._trace import PaddleTrace

Arguments = arguments.Arguments

_ALLOWED_OUTPUTS = (
    type(None),
    bool,
    int,
    float,
    str,
    list,
    np.ndarray,
    np.generic,
    _pir.Value,
    paddle.Tensor,
)
_GRADIENT_FLAGS = frozenset({"stop_gradient", "requires_grad"})
_TOO_MANY_TRACES = 5


class PaddleReader(traced.TraceReader):
    kernels = PaddleKernels(PaddleArrays())

    def __init__(self, model: Callable[..., Tree]) -> None:
        self.model = model
        self._state: ModelState | None = None
        self._objects: list[object] = []
        """The last call's arguments that are no tensors. The model can read them too."""
        self._tensor_attributes: TensorAttributes = {}
        self._calls = 0
        self._last_traced_call = 0
        self._traced_in_a_row = 0
        self._change: str | None = None
        """What has changed since the last call."""

    def key(self, arguments: Arguments) -> Hashable:
        self._calls += 1
        self._change = None
        state = self._state_for(arguments)
        settings = paddle.is_grad_enabled(), paddle.get_default_dtype(), paddle.get_device()
        return state, settings, _pir.autocast_settings(), _gradient_flags(state, arguments)

    def read(
        self,
        builder: traced.Builder,
        arguments: Arguments,
        batches: list[traced.Computed],
        shared: list[traced.Computed],
    ) -> traced.LoweredTrace:
        state = self._state_for(arguments)
        if state.reachable.obstacle is not None:
            raise traced.NoRule(state.reachable.obstacle)
        snapshot = StateSnapshot(state.reachable)
        side_effect = None
        try:
            reading = self._trace(builder, state, arguments, batches, shared)
        finally:
            if not state.is_current():
                side_effect = state.describe_change()
                snapshot.restore()
        if side_effect is not None:
            raise traced.NoRule(f"a call changes {side_effect}")
        self._warn_if_always_tracing()
        return reading

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        return self.model(*args, **kwargs)

    def probe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        """An eager call that a loop over the samples would not make, so its side effects are taken back."""
        if self._state is None:
            return self.model(*args, **kwargs)
        state = self._state
        if not state.is_current():
            state = ModelState((self.model, *self._objects), self._tensor_attributes)
        snapshot = StateSnapshot(state.reachable, with_buffers=True)
        try:
            return self.model(*args, **kwargs)
        finally:
            snapshot.restore()

    def running(self) -> AbstractContextManager[object]:
        """The traced program holds autocast's conversions already."""
        return _pir.without_autocast()

    def takes_batch_statistics(self, arguments: Arguments) -> bool:
        layers = self._state_for(arguments).reachable.layers
        return any(map(_pir.takes_batch_statistics, layers.values()))

    def _state_for(self, arguments: Arguments) -> ModelState:
        if self._state is not None:
            has_same_objects = list(map(id, self._objects)) == list(map(id, arguments.objects))
            if has_same_objects and self._state.is_current():
                return self._state
            self._change = self._state.describe_change()
        self._objects = list(arguments.objects)
        self._state = ModelState((self.model, *self._objects), self._tensor_attributes)
        return self._state

    def _trace(
        self,
        builder: traced.Builder,
        state: ModelState,
        arguments: Arguments,
        batches: list[traced.Computed],
        shared: list[traced.Computed],
    ) -> traced.LoweredTrace:
        trace = PaddleTrace(builder, state.reachable, _layer_names(self.model), self._tensor_attributes)
        recorder = trace.recorder
        operands = [*batches, *shared]
        flags = _gradient_flags(state, arguments) or [True] * len(operands)
        with trace.running(), shadowing_builtins(state.reachable):
            inputs = [recorder.value(x, has_gradient=flag) for x, flag in zip(operands, flags)]
            args, kwargs = arguments.holding(inputs[: len(batches)], inputs[len(batches) :])
            try:
                output = self.model(*args, **kwargs)
            finally:
                # An error of ours comes before any that it has caused.
                recorder.catch_up()
            # While reading, a size does not pass for a number, so a list of sizes is taken apart too.
            with recorder.reading():
                _refuse_unknown_objects(output)
                tensors, structure = self.flatten(output)
            values = [as_value(trace, x) for x in tensors]
            with recorder.reading():
                outputs = [recorder.operand(value) for value in values]
            tensor_attributes = set_attributes_in_each_run(trace)
        if tensor_attributes != self._tensor_attributes:
            self._tensor_attributes = tensor_attributes
            self._state = None
        return traced.LoweredTrace(outputs, structure)

    def _warn_if_always_tracing(self) -> None:
        if self._last_traced_call == self._calls:
            return
        if self._change and self._last_traced_call == self._calls - 1:
            self._traced_in_a_row += 1
        else:
            self._traced_in_a_row = 0
        self._last_traced_call = self._calls
        if self._traced_in_a_row == _TOO_MANY_TRACES:
            message = f"exact traces the model again in every call, which is slow: {self._change} changes."
            warnings.warn(message, BatchWarning, stacklevel=1)


def _gradient_flags(state: ModelState, arguments: Arguments) -> tuple[bool, ...]:
    """Whether each input needs a gradient, if the model's code may ask. Otherwise one trace serves either way."""
    if _GRADIENT_FLAGS.isdisjoint(state.reachable.names):
        return ()
    return tuple(not getattr(x, "stop_gradient", True) for x in (*arguments.batches, *arguments.shared))


def _layer_names(model: object) -> dict[int, str]:
    owner = owner_of(model)
    if not isinstance(owner, Layer):
        return {}
    return {id(layer): name for name, layer in owner.named_sublayers(include_self=True)}


def _refuse_unknown_objects(output: Tree) -> None:
    """An object of another class may hold values of the program, which no run would replace."""
    for leaf in BATCH_WALKER.leaves(output):
        if not isinstance(leaf, _ALLOWED_OUTPUTS):
            raise traced.NoRule(f"the model returns an object of the class {type(leaf).__name__}")
