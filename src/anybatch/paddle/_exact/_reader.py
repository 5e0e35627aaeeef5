"""A Paddle model, as the shared driver of `exact` needs it."""

import warnings
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from anybatch._core import BatchWarning, children, owner_of
from anybatch._exact import arguments, traced
from anybatch.paddle._exact import _functions, _pir  # noqa: F401
from anybatch.paddle._exact._arrays import PaddleArrays
from anybatch.paddle._exact._kernels import PaddleKernels
from anybatch.paddle._exact._layers import set_attributes_in_each_run
from anybatch.paddle._exact._stand_ins import as_value
from anybatch.paddle._exact._state import Kept, State
from anybatch.paddle._exact._trace import Trace

Arguments = arguments.Arguments

_PLAIN_OUTPUTS = (type(None), bool, int, float, str, list, np.ndarray, np.generic)
_TOO_MANY_TRACES = 5


class PaddleReader(traced.Reader):
    kernels = PaddleKernels(PaddleArrays())

    def __init__(self, model: Any) -> None:
        self.model = model
        self._state: State | None = None
        self._objects: list[Any] = []
        self._kept: Kept = {}
        self._calls = self._last_traced_call = self._traced_in_a_row = 0
        self._change: str | None = None
        """What has changed since the last call."""

    def key(self, arguments: Arguments) -> Hashable:
        self._calls += 1
        self._change = None
        settings = paddle.is_grad_enabled(), paddle.get_default_dtype(), paddle.get_device()
        return self._state_for(arguments), settings, _pir.autocast_settings()

    def _state_for(self, arguments: Arguments) -> State:
        has_same_objects = list(map(id, self._objects)) == list(map(id, arguments.objects))
        if self._state is None or not (has_same_objects and self._state.is_current()):
            if self._state is not None:
                self._change = self._state.what_has_changed()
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
        state = self._state_for(arguments)
        if state.obstacle is not None:
            raise traced.NoRule(state.obstacle)
        trace = Trace(builder, state, _names_of_layers(self.model), self._kept)
        try:
            reading = self._trace(trace, arguments, batches, shared)
        finally:
            change = None if state.is_current() else state.what_has_changed()
            if change is not None:
                state.remove_stand_ins()
        if change is not None:
            raise traced.NoRule(f"a call changes {change}")
        self._warn_if_always_tracing()
        return reading

    def _warn_if_always_tracing(self) -> None:
        if self._last_traced_call != self._calls:
            is_next = self._last_traced_call == self._calls - 1
            self._traced_in_a_row = self._traced_in_a_row + 1 if is_next and self._change else 0
            self._last_traced_call = self._calls
            if self._traced_in_a_row == _TOO_MANY_TRACES:
                message = (
                    f"exact traces the model again in every call, which is slow: {self._change} changes."
                )
                warnings.warn(message, BatchWarning, stacklevel=1)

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
            # Here a size does not pass for a number, so a list of sizes is taken apart too.
            with recorder.reading():
                _refuse_objects(output)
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


def _refuse_objects(output: Any) -> None:
    """An object of another class may hold values of the program, which no run would replace."""
    inside = children(output, lists=True)
    if inside is not None:
        for item in inside.values():
            _refuse_objects(item)
    elif not isinstance(output, (*_PLAIN_OUTPUTS, _pir.Value, paddle.Tensor)):
        raise traced.NoRule(f"the model returns an object of the class {type(output).__name__}")
