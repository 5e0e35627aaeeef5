"""Functions with a derivative of their own, such as `relu` or a gradient reversal.

Differentiating the lowered function would ignore that derivative. So the derivative is traced and lowered too, and the
two routines become one function with a custom derivative again.

A derivative may call its own function, so this stops at the second order. Beyond it, JAX's own functions are
differentiated as they are written, since their custom derivatives are the true ones. Any other raises.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from anybatch._core import BatchError
from anybatch._exact import Expr, PaddingContent, Spec, Unsupported, respec, traced
from anybatch.jax._exact._internals import is_jaxs_own
from anybatch.jax._exact._walk import CALLS, Computed, Equation, Operand, register

Tensors = list[jax.Array]
SizeValues = tuple[Tensors, "jax.Array | None"]
"""Each formula's value for every sample, and which rows are real."""


@register(CALLS, "custom_jvp_call", "custom_vjp_call")
def custom_derivative(equation: Equation, *operands: Operand) -> Sequence[Operand]:
    order = equation.walk.derivatives
    jaxpr = equation.params["call_jaxpr"]
    if order is None or (order == 0 and is_jaxs_own(jaxpr.jaxpr)):
        return equation.walk.read_jaxpr(jaxpr, operands)
    call = _CustomCall(equation, operands, order)
    outputs = equation.builder.step(call.run, call.given, call.primal.specs, effect=call.primal.effect)
    return [replace(x, pooled=pooled) for x, pooled in zip(outputs, call.pooled)]


def _is_inexact(dtype: traced.DType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


class _CustomCall:
    """One call of such a function, lowered with its derivatives up to `order`."""

    def __init__(self, equation: Equation, operands: Sequence[Operand], order: int) -> None:
        builder = equation.builder
        self._equation = equation
        self._operands = operands
        self._derivative_walk = replace(equation.walk, derivatives=order - 1)
        self._is_jvp = equation.name == "custom_jvp_call"
        self.given = [x for x in operands if isinstance(x, Computed)]
        self._differentiable: list[int] = []
        """The positions among the operands of those that have derivatives."""
        for index, x in enumerate(operands):
            if index >= equation.params["num_consts"] and isinstance(x, Computed) and _is_inexact(x.dtype):
                self._differentiable.append(index)
        self._differentiable_in_given = [
            sum(isinstance(x, Computed) for x in operands[:index]) for index in self._differentiable
        ]
        self._inexact_results = [index for index, dtype in enumerate(equation.dtypes) if _is_inexact(dtype)]

        routines_before = len(builder.routines)
        inner = builder.nested()
        results = equation.walk.nested(inner).read_jaxpr(
            equation.params["call_jaxpr"], inner.inputs_like(operands)
        )
        outputs = [inner.tensor(x) for x in results]
        self.pooled = [x.pooled for x in outputs]
        self.primal = inner.finish(outputs)
        self._order = order
        self._derivative = self._read_derivative()
        builder.place = equation
        formulas: dict[Expr, int] = {}
        for routine in builder.routines[routines_before:]:
            formulas |= routine.program.tables["ints"] | routine.program.tables["reals"]
        self._formulas = list(formulas)

    def _read_derivative(self) -> traced.Routine | Exception | None:
        """An error is kept, since it matters only if a gradient is taken. None beyond the last order."""
        if self._order == 0:
            return None
        try:
            return self._read_tangents() if self._is_jvp else self._read_cotangents()
        except Exception as error:
            return error

    def _trace_derivative(self, differentiate: Callable[..., Tensors], extra: Tensors) -> ClosedJaxpr:
        """The jaxpr of `differentiate(function, differentiable operands, extra)`. It takes all operands and `extra`."""

        def derivative(operands: Tensors, extra: Tensors) -> Tensors:
            def function(*differentiable: jax.Array) -> Tensors:
                changed = dict(zip(self._differentiable, differentiable))
                results = self._equation.bind(*[changed.get(index, x) for index, x in enumerate(operands)])
                return [results[index] for index in self._inexact_results]

            return differentiate(function, [operands[index] for index in self._differentiable], extra)

        return jax.make_jaxpr(derivative)([atom.aval for atom in self._equation.eqn.invars], extra)

    def _read_tangents(self) -> traced.Routine:
        avals = [self._equation.eqn.invars[index].aval for index in self._differentiable]
        jaxpr = self._trace_derivative(
            lambda function, primals, tangents: jax.jvp(function, primals, tangents)[1], avals
        )
        inner = self._equation.builder.nested()
        inputs = inner.inputs_like(
            [*self._operands, *[self._operands[index] for index in self._differentiable]]
        )
        results = self._derivative_walk.nested(inner).read_jaxpr(jaxpr, inputs)
        specs = [self.primal.specs[index] for index in self._inexact_results]
        return inner.finish([inner.converted(x, spec) for x, spec in zip(results, specs)])

    def _read_cotangents(self) -> traced.Routine:
        """Each sample's part of the gradient of a shared operand comes in a row of its own."""
        specs = [self.primal.specs[index] for index in self._inexact_results]
        if any(spec.shared for spec in specs):
            raise Unsupported
        avals = [self._equation.eqn.outvars[index].aval for index in self._inexact_results]
        jaxpr = self._trace_derivative(
            lambda function, primals, given: jax.vjp(function, *primals)[1](given), avals
        )
        inner = self._equation.builder.nested(pools=False)
        inputs = inner.inputs_like(self._operands)
        inputs += [inner.input(respec(spec, padding=PaddingContent.ANYTHING)) for spec in specs]
        results = self._derivative_walk.nested(inner).read_jaxpr(jaxpr, inputs)
        wanted = [_cotangent_spec(self.given[index].spec) for index in self._differentiable_in_given]
        return inner.finish([inner.converted(x, spec) for x, spec in zip(results, wanted)])

    def _derivative_routine(self) -> traced.Routine:
        if self._derivative is None:
            raise BatchError(
                f"exact keeps custom derivatives, as that of {self._equation}, up to the second order."
            )
        if isinstance(self._derivative, Exception):
            message = f"exact cannot differentiate {self._equation}: no rule covers its custom derivative."
            raise BatchError(message) from self._derivative
        return self._derivative

    def run(self, frame: traced.RunFrame, tensors: Tensors) -> Tensors:
        """JAX may trace a derivative after the enclosing trace has ended, so it closes over no traced size."""
        template = frame.sizes.holding([], [], None)
        function: Any

        def sizes_from(values: SizeValues) -> Any:
            return template.holding(self._formulas, *values)

        def primal(values: SizeValues, tensors: Tensors) -> Tensors:
            return self.primal.run(sizes_from(values), tensors)

        def with_tangents(
            primals: tuple[SizeValues, Tensors], tangents: tuple[SizeValues, Tensors]
        ) -> tuple[Tensors, Tensors]:
            values, tensors = primals
            outputs = function(values, tensors)
            differentiable = [tangents[1][index] for index in self._differentiable_in_given]
            found = self._derivative_routine().run(sizes_from(values), [*tensors, *differentiable])
            by_result = dict(zip(self._inexact_results, found))
            return outputs, [
                by_result[index] if index in by_result else _no_tangent(x) for index, x in enumerate(outputs)
            ]

        def backward(saved: tuple[SizeValues, Tensors], cotangents: Tensors) -> tuple[None, Tensors]:
            values, tensors = saved
            sizes = sizes_from(values)
            found = self._derivative_routine().run(
                sizes, [*tensors, *[cotangents[index] for index in self._inexact_results]]
            )
            gradients: Tensors = [None] * len(tensors)
            for index, gradient in zip(self._differentiable_in_given, found):
                if self.given[index].shared:
                    gradient = self._equation.builder.kernels.sum_of_samples(
                        gradient, traced.RunFrame(sizes, [])
                    )
                gradients[index] = gradient
            return None, gradients

        if self._is_jvp:
            function = jax.custom_jvp(primal)
            function.defjvp(with_tangents)
        else:
            function = jax.custom_vjp(primal)
            function.defvjp(lambda values, tensors: (primal(values, tensors), (values, tensors)), backward)
        size_values = ([frame.sizes.each[formula] for formula in self._formulas], frame.real)
        return list(function(size_values, tensors))


def _cotangent_spec(spec: Spec) -> Spec:
    return respec(
        spec, shared=False, axis_offset=1 if spec.shared else spec.axis_offset, padding=PaddingContent.ZEROS
    )


def _no_tangent(x: jax.Array) -> jax.Array:
    return jnp.zeros(x.shape, jax.dtypes.float0)
