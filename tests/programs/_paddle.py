"""Programs in Paddle: a `Layer` in dynamic mode, whose sizes are always on the host."""

import warnings
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import paddle

import anybatch.paddle
from tests.programs import _paddle_recipes
from tests.programs._program import VARIABLE
from tests.programs._tracing import Model, TracingFramework, initial_value

_CONVOLUTIONS = (paddle.nn.Conv1D, paddle.nn.Conv2D, paddle.nn.Conv3D)


class _Unsafe(Exception):
    """Paddle 3.3 may end the process for an empty tensor, or for a convolution of less than one window."""


def _require_a_window(layer, inputs):
    if layer._padding == "SAME":
        return
    (x,) = inputs
    lengths = x.shape[2:] if layer._data_format.startswith("NC") else x.shape[1:-1]
    margins = np.broadcast_to(0 if layer._padding == "VALID" else layer._padding, 2 * len(lengths))
    for length, margin, size, dilation in zip(
        lengths, margins.reshape(-1, 2).sum(1), layer._kernel_size, layer._dilation
    ):
        if length + margin <= dilation * (size - 1):
            raise _Unsafe


class _PaddleModel(Model):
    def __init__(self, framework, program):
        layer_class = type("Program", (paddle.nn.Layer,), {"forward": framework.forward(program)})
        self.layers = framework.make_layers(program.steps, layer_class())
        self._parameters = dict(self.layers.named_parameters())
        self._weights = {}
        for name, parameter in self._parameters.items():
            parameter.set_value(initial_value(name, parameter.shape, positive="variance" in name))
            if not parameter.stop_gradient:
                self._weights[name] = parameter

    def wrapped(self):
        return anybatch.paddle.exact(self.layers, with_sizes=True)

    def state(self):
        return {name: tensor.numpy().copy() for name, tensor in self._parameters.items()}

    def set_state(self, state):
        for name, array in state.items():
            self._parameters[name].set_value(np.asarray(array))

    def prepare(self, function, route, *, differentiated, open_axes=None):
        def on_arrays(arrays):
            tensors = [paddle.to_tensor(array) for array in arrays]
            sources = {index: tensors[index] for index in differentiated or ()}
            for tensor in sources.values():
                tensor.stop_gradient = False
            with paddle.set_grad_enabled(differentiated is not None):
                loss, results = function(tensors)
            results = [[np.array(x) for x in row] for row in results]
            return results, None if differentiated is None else _gradients(loss, sources | self._weights)

        return on_arrays


def _gradients(loss, sources):
    for tensor in sources.values():
        tensor.clear_gradient(set_to_zero=False)
    if isinstance(loss, paddle.Tensor) and not loss.stop_gradient:
        loss.backward()
    gradients = {}
    for name, tensor in sources.items():
        gradients[name] = np.zeros(tensor.shape, np.float32) if tensor.grad is None else np.array(tensor.grad)
    return gradients


class _Paddle(TracingFramework):
    name = "paddle"
    imports = _paddle_recipes.IMPORTS
    recipes = _paddle_recipes.RECIPES
    macros = _paddle_recipes.MACROS
    adapters = _paddle_recipes.ADAPTERS
    layouts = ("CT", "CT", "TC", "TC", "CHW", "CHW", "CHW", "CHW", "HWC", "T", "TT", "CTHW", "C", "CTC")
    arrays = paddle
    channel_axis = 1
    integer_dtype = np.int64
    # Assigning an empty slice to another.
    needless_errors = ("The value (0) of the non-singleton dimension",)

    def use_one_thread(self):
        """Paddle starts with one."""

    def routes(self, batch):
        return ["eager"]

    def model(self, program):
        return _PaddleModel(self, program)

    def tensor(self, array):
        return paddle.to_tensor(array)

    def loss(self, y):
        return paddle.sqrt(1 + (paddle.where(paddle.isfinite(y), y, paddle.zeros_like(y)) - 0.3) ** 2).sum()

    def run_guide(self, code, scope):
        convolutions = [layer for layer in vars(scope["self"]).values() if isinstance(layer, _CONVOLUTIONS)]
        hooks = [layer.register_forward_pre_hook(_require_a_window) for layer in convolutions]
        try:
            exec(code, scope)
        finally:
            for hook in hooks:
                hook.remove()
        for name in list(filter(VARIABLE.fullmatch, scope)):
            if 0 in getattr(scope[name], "shape", ()):
                del scope[name]
                raise _Unsafe

    def check(self, program):
        """Without the batches that the loop itself may not survive."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            batches = [batch for batch in program.batches if self._is_safe(program, batch)]
        return super().check(replace(program, batches=tuple(batches)))

    def _is_safe(self, program, batch):
        layers = self.make_layers(program.steps, SimpleNamespace())
        for sample in batch.samples:
            inputs = [self.tensor(x[None]) for x in self.draw(sample, program.fields)]
            scope = {**self.namespace(), "self": layers, **dict(zip(program.inputs, inputs))}
            try:
                for step in program.steps:
                    self.run_guide(step.code, scope)
            except _Unsafe:
                return False
            except Exception:
                continue
        return True


FRAMEWORK = _Paddle()
