"""A Paddle model, as the shared driver of `exact` needs it."""

import random
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from anybatch._exact import arguments, traced
from anybatch._models import owner_of
from anybatch.paddle._exact import _functions, _pir  # noqa: F401
from anybatch.paddle._exact._arrays import PaddleArrays
from anybatch.paddle._exact._kernels import PaddleKernels
from anybatch.paddle._exact._layers import set_attributes_in_each_run
from anybatch.paddle._exact._stand_ins import as_value
from anybatch.paddle._exact._state import Kept, State
from anybatch.paddle._exact._trace import Trace

Arguments = arguments.Arguments


class PaddleReader(traced.Reader):
    kernels = PaddleKernels(PaddleArrays())

    def __init__(self, model: Any) -> None:
        self.model = model
        self._state: State | None = None
        self._objects: list[Any] = []
        self._kept: Kept = {}

    def key(self, arguments: Arguments) -> Hashable:
        settings = paddle.is_grad_enabled(), paddle.get_default_dtype(), paddle.get_device()
        return self._state_for(arguments), settings, _pir.autocast_settings()

    def _state_for(self, arguments: Arguments) -> State:
        has_same_objects = list(map(id, self._objects)) == list(map(id, arguments.objects))
        if self._state is None or not (has_same_objects and self._state.is_current()):
            self._objects = list(arguments.objects)
            self._state = State((self.model, *self._objects), self._kept)
        return self._state

    def read(
        self,
        builder: traced.Builder,
        arguments: Arguments,
        batches: list[traced.Computed],
        shared: list[traced.Computed],
    ) -> traced.Reading:
        state, generators = self._state_for(arguments), _states_of_generators()
        trace = Trace(builder, state.layers, _names_of_layers(self.model), self._kept)
        try:
            reading = self._trace(trace, arguments, batches, shared)
        finally:
            is_unchanged = state.is_current()
            if not is_unchanged:
                state.restore()
        if not is_unchanged:
            raise traced.NoRule("the model changes a list, a dict or a variable that outlasts the call")
        if generators != _states_of_generators():
            raise traced.NoRule("the model draws random numbers in Python or NumPy")
        return reading

    def _trace(
        self,
        trace: Trace,
        arguments: Arguments,
        batches: list[traced.Computed],
        shared: list[traced.Computed],
    ) -> traced.Reading:
        recorder = trace.recorder
        with trace.running():
            inputs = [[recorder.value(x, has_gradient=True) for x in group] for group in (batches, shared)]
            args, kwargs = arguments.holding(*inputs)
            try:
                output = self.model(*args, **kwargs)
            finally:
                # An error of ours comes before any that it has caused.
                recorder.catch_up()
            tensors, structure = self.flatten(output)
            values = [as_value(trace, x) for x in tensors]
            with recorder.reading():
                outputs = [recorder.operand(value) for value in values]
            kept = set_attributes_in_each_run(trace)
        if kept != self._kept:
            self._kept, self._state = kept, None
        return traced.Reading(outputs, structure)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.model(*args, **kwargs)

    def running(self) -> AbstractContextManager[object]:
        """The program holds autocast's conversions."""
        return _pir.without_autocast()

    def takes_batch_statistics(self, arguments: Arguments) -> bool:
        return any(map(_pir.takes_batch_statistics, self._state_for(arguments).layers.values()))


def _names_of_layers(model: Any) -> dict[int, str]:
    owner = owner_of(model)
    if not isinstance(owner, Layer):
        return {}
    return {id(layer): name for name, layer in owner.named_sublayers(include_self=True)}


def _states_of_generators() -> tuple[Any, ...]:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest
