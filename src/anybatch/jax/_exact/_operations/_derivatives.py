"""Functions with a derivative of their own, such as `relu` or a gradient reversal.

Differentiating the lowered function would ignore that derivative. So the derivative is traced and lowered too, and the
two routines become one function with a custom derivative again.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from anybatch._core import BatchError
from anybatch._exact import Declined, Expr, Padding, Spec, respec, traced
from anybatch.jax._exact._walk import CALLS, Computed, Equation, Operand, register

Tensors = list[Any]


@register(CALLS, "custom_jvp_call", "custom_vjp_call")
def custom_derivative(equation: Equation, *operands: Operand) -> Sequence[Operand]:
    if not equation.walk.derivatives:
        return equation.walk.closed(equation.params["call_jaxpr"], operands)
    call = _CustomCall(equation, operands)
    outputs = equation.builder.step(call.run, call.given, call.primal.specs, effect=call.primal.effect)
    return [replace(x, pooled=pooled) for x, pooled in zip(outputs, call.pooled)]


def _is_inexact(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


class _CustomCall:
    def __init__(self, equation: Equation, operands: Sequence[Operand]) -> None:
        builder = equation.builder
        self._equation = equation
        self._operands = operands
        self._derivative_walk = replace(equation.walk, derivatives=equation.walk.derivatives - 1)
        self._is_forward = equation.name == "custom_jvp_call"
        self.given = [x for x in operands if isinstance(x, Computed)]
        self._varied: list[int] = []
        """The places among the operands of those that have derivatives."""
        for place, x in enumerate(operands):
            if place >= equation.params["num_consts"] and isinstance(x, Computed) and _is_inexact(x.dtype):
                self._varied.append(place)
        self._among_given = [sum(isinstance(x, Computed) for x in operands[:place]) for place in self._varied]
        self._inexact = [place for place, dtype in enumerate(equation.dtypes) if _is_inexact(dtype)]

        routines_before = len(builder.routines)
        inner = builder.nested()
        results = equation.walk.inside(inner).closed(
            equation.params["call_jaxpr"], inner.inputs_like(operands)
        )
        outputs = [inner.tensor(x) for x in results]
        self.pooled = [x.pooled for x in outputs]
        self.primal = inner.finish(outputs)
        self._derivative: traced.Routine | Exception
        try:
            self._derivative = self._read_tangents() if self._is_forward else self._read_cotangents()
        except Exception as error:
            # It matters only if a gradient is taken.
            self._derivative = error
        builder.place = equation
        formulas: dict[Expr, int] = {}
        for routine in builder.routines[routines_before:]:
            formulas |= routine.program.tables["ints"] | routine.program.tables["reals"]
        self._formulas = list(formulas)

    def _traced(self, differentiate: Callable[..., Any], more: Sequence[Any]) -> Any:
        """The jaxpr of `differentiate(function, varied operands, more)`, as a function of the operands and `more`."""

        def derivative(operands: Tensors, more: Tensors) -> Any:
            def function(*varied: Any) -> Tensors:
                changed = dict(zip(self._varied, varied))
                results = self._equation.bind(*[changed.get(place, x) for place, x in enumerate(operands)])
                return [results[place] for place in self._inexact]

            return differentiate(function, [operands[place] for place in self._varied], more)

        return jax.make_jaxpr(derivative)([atom.aval for atom in self._equation.eqn.invars], more)

    def _read_tangents(self) -> traced.Routine:
        avals = [self._equation.eqn.invars[place].aval for place in self._varied]
        jaxpr = self._traced(
            lambda function, primals, tangents: jax.jvp(function, primals, tangents)[1], avals
        )
        inner = self._equation.builder.nested()
        inputs = inner.inputs_like([*self._operands, *[self._operands[place] for place in self._varied]])
        results = self._derivative_walk.inside(inner).closed(jaxpr, inputs)
        specs = [self.primal.specs[place] for place in self._inexact]
        return inner.finish([inner.converted(x, spec) for x, spec in zip(results, specs)])

    def _read_cotangents(self) -> traced.Routine:
        """Each sample's part of the gradient of a shared operand comes in a row of its own."""
        specs = [self.primal.specs[place] for place in self._inexact]
        if any(spec.shared for spec in specs):
            raise Declined
        avals = [self._equation.eqn.outvars[place].aval for place in self._inexact]
        jaxpr = self._traced(lambda function, primals, given: jax.vjp(function, *primals)[1](given), avals)
        inner = self._equation.builder.nested(pools=False)
        inputs = inner.inputs_like(self._operands)
        inputs += [inner.input(respec(spec, padding=Padding.ANYTHING)) for spec in specs]
        results = self._derivative_walk.inside(inner).closed(jaxpr, inputs)
        wanted = [_of_cotangent(self.given[place].spec) for place in self._among_given]
        return inner.finish([inner.converted(x, spec) for x, spec in zip(results, wanted)])

    def _routine(self) -> traced.Routine:
        if isinstance(self._derivative, Exception):
            message = f"exact cannot differentiate {self._equation}: no rule covers its custom derivative."
            raise BatchError(message) from self._derivative
        return self._derivative

    def run(self, frame: traced.RunFrame, tensors: Tensors) -> Tensors:
        """JAX may trace a derivative after the enclosing trace has ended, so it closes over no traced size."""
        template = frame.sizes.holding([], [], None)

        function: Any

        def sizes_from(values: tuple[Tensors, Any]) -> Any:
            return template.holding(self._formulas, *values)

        def primal(values: tuple[Tensors, Any], tensors: Tensors) -> Tensors:
            return self.primal.run(sizes_from(values), tensors)

        def with_tangents(
            primals: tuple[Any, Tensors], tangents: tuple[Any, Tensors]
        ) -> tuple[Tensors, Tensors]:
            values, tensors = primals
            outputs = function(values, tensors)
            varied = [tangents[1][place] for place in self._among_given]
            found = dict(zip(self._inexact, self._routine().run(sizes_from(values), [*tensors, *varied])))
            return outputs, [
                found[place] if place in found else _no_tangent(x) for place, x in enumerate(outputs)
            ]

        def backward(saved: tuple[Any, Tensors], cotangents: Tensors) -> tuple[None, Tensors]:
            values, tensors = saved
            sizes = sizes_from(values)
            found = self._routine().run(sizes, [*tensors, *[cotangents[place] for place in self._inexact]])
            gradients: Tensors = [None] * len(tensors)
            for place, gradient in zip(self._among_given, found):
                if self.given[place].shared:
                    gradient = self._equation.builder.kernels.sum_of_samples(
                        gradient, traced.RunFrame(sizes, [])
                    )
                gradients[place] = gradient
            return None, gradients

        if self._is_forward:
            function = jax.custom_jvp(primal)
            function.defjvp(with_tangents)
        else:
            function = jax.custom_vjp(primal)
            function.defvjp(lambda values, tensors: (primal(values, tensors), (values, tensors)), backward)
        results: Tensors = function(
            ([frame.sizes.each[formula] for formula in self._formulas], frame.real), tensors
        )
        return results


def _of_cotangent(spec: Spec) -> Spec:
    return respec(spec, shared=False, lead=1 if spec.shared else spec.lead, padding=Padding.ZEROS)


def _no_tangent(x: Any) -> Any:
    return jnp.zeros(x.shape, jax.dtypes.float0)
