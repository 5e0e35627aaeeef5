"""Programs in Paddle: a `Layer` in dynamic mode, whose sizes are always on the host."""

import numpy as np
import paddle

import anybatch.paddle
from tests.programs import _paddle_recipes
from tests.programs._tracing import Model, TracingFramework, initial_value


class _PaddleModel(Model):
    def __init__(self, framework, program):
        layer_class = type("Program", (paddle.nn.Layer,), {"forward": framework.forward(program)})
        self.layers = framework.make_layers(program.steps, layer_class())
        self._weights, self._statistics = {}, {}
        for name, parameter in self.layers.named_parameters():
            parameter.set_value(initial_value(name, parameter.shape, positive="variance" in name))
            (self._statistics if parameter.stop_gradient else self._weights)[name] = parameter

    def wrapped(self):
        return anybatch.paddle.exact(self.layers, with_sizes=True)

    def state(self):
        return {name: tensor.numpy().copy() for name, tensor in self._statistics.items()}

    def set_state(self, state):
        for name, array in state.items():
            self._statistics[name].set_value(array)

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


FRAMEWORK = _Paddle()
