"""Programs in JAX. Compiling takes nearly all their time, so the loop and most routes are one compilation each."""

import os
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

import anybatch.jax
from tests.programs import _jax_recipes
from tests.programs._program import VARIABLE
from tests.programs._tracing import Model, TracingFramework, initial_value

# With these, tiny programs compile several times faster.
_QUICKLY = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}


class _JaxModel(Model):
    def __init__(self, framework, program):
        self._forward = framework.forward(program)
        shapes = vars(framework.make_layers(program.steps, SimpleNamespace()))
        self._weights = {name: initial_value(name, zeros.shape) for name, zeros in shapes.items()}
        # Some functions take their weights as an argument, and others close over them.
        self._takes_weights = len(program.steps) % 2 == 1

    def wrapped(self):
        def with_weights(weights, *inputs):
            return self._forward(SimpleNamespace(**weights), *inputs)

        def closed(*inputs):
            return self._forward(self.layers, *inputs)

        return anybatch.jax.exact(with_weights if self._takes_weights else closed, with_sizes=True)

    def state(self):
        return self._weights

    def set_state(self, state):
        self._weights = state

    def call(self, function, inputs, sizes):
        if self._takes_weights:
            return function(vars(self.layers), *inputs, ("shared", *sizes))
        return super().call(function, inputs, sizes)

    def prepare(self, function, route, *, differentiated, open_axes=None):
        def with_loss(weights, chosen, tensors):
            self.layers = SimpleNamespace(**weights)
            loss, results = function([chosen.get(index, x) for index, x in enumerate(tensors)])
            return jnp.float32(loss), results

        def run(weights, tensors):
            if differentiated is None:
                return with_loss(weights, {}, tensors)[1], None
            chosen = {index: tensors[index] for index in differentiated}
            gradients, results = jax.grad(with_loss, (0, 1), has_aux=True)(weights, chosen, tensors)
            return results, gradients

        compiled = run if route == "eager" else jax.jit(run, compiler_options=_QUICKLY)

        def on_arrays(arrays):
            found = compiled(*jax.device_put((self._weights, arrays)))
            results, gradients = jax.tree.map(np.asarray, found)
            jax.effects_barrier()
            return results, None if gradients is None else gradients[0] | gradients[1]

        return on_arrays


class _Jax(TracingFramework):
    name = "jax"
    imports = _jax_recipes.IMPORTS
    recipes = _jax_recipes.RECIPES
    macros = _jax_recipes.MACROS
    adapters = _jax_recipes.ADAPTERS
    layouts = ("TC", "TC", "TC", "HWC", "HWC", "HWC", "CHW", "CT", "T", "TT", "THWC", "C", "CTC")
    arrays = jnp
    batch_count = 1
    batch_kinds = (*TracingFramework.batch_kinds, "empty", "empty")
    # A length of -1 in the shape of an empty array.
    needless_errors = ("integer modulo by zero",)

    def use_one_thread(self):
        flags = [f"--{name}={str(value).lower()}" for name, value in _QUICKLY.items()]
        os.environ.setdefault("XLA_FLAGS", " ".join(flags))
        jax.config.update("jax_cpu_enable_async_dispatch", False)

    def routes(self, batch):
        """On "host", the sizes are constants of a compiled function. "eager" compiles each operation by itself."""
        return ["eager" if batch.samples[0].seed % 8 == 0 else "host", "traced"]

    def model(self, program):
        return _JaxModel(self, program)

    def tensor(self, array):
        return jax.ShapeDtypeStruct(array.shape, array.dtype)

    def loss(self, y):
        return jnp.sqrt(1 + (jnp.where(jnp.isfinite(y), y, 0) - 0.3) ** 2).sum()

    def run_guide(self, code, scope):
        """Only for shapes, which needs no compilation."""

        def run(variables, weights):
            names = {**scope, **variables, "self": SimpleNamespace(**weights)}
            exec(code, names)
            return {name: value for name, value in names.items() if VARIABLE.fullmatch(name)}

        variables = {name: value for name, value in scope.items() if VARIABLE.fullmatch(name)}
        scope.update(jax.eval_shape(run, variables, vars(scope["self"])))


FRAMEWORK = _Jax()
