"""Primitives that hold jaxprs: calls, loops and conditionals."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from anybatch._exact import traced
from anybatch.jax._exact._walk import CALLS, Computed, Equation, Operand, register


@register(CALLS, "jit", "closed_call", "call")
def inline(equation: Equation, *operands: Operand) -> list[Operand]:
    return equation.walk.closed(equation.params.get("jaxpr") or equation.params["call_jaxpr"], operands)


@register(CALLS, "checkpoint", "remat", "remat2")
def checkpoint(equation: Equation, *operands: Operand) -> list[Operand]:
    builder, params = equation.builder, equation.params
    inner = builder.nested()
    results = equation.walk.inside(inner).closed(params["jaxpr"], inner.inputs_like(operands))
    outputs = [x for x in results if isinstance(x, Computed)]
    routine = inner.finish(outputs)

    def run(frame: traced.RunFrame, tensors: list[Any]) -> Any:
        function = partial(routine.run, frame.sizes)
        return jax.checkpoint(function, prevent_cse=bool(params["prevent_cse"]), policy=params["policy"])(
            tensors
        )

    given = [x for x in operands if isinstance(x, Computed)]
    made = iter(builder.step(run, given, routine.specs, effect=routine.effect))
    return [replace(next(made), pooled=x.pooled) if isinstance(x, Computed) else x for x in results]


@register(CALLS, "scan")
def scan(equation: Equation, *operands: Operand) -> list[Computed]:
    params = equation.params
    fixed, carried = params["num_consts"], params["num_carry"]

    def body(
        inner: traced.Builder, constants: list[Operand], carries: list[Computed], items: list[Computed]
    ) -> tuple[list[Operand], list[Operand]]:
        results = equation.walk.inside(inner).closed(params["jaxpr"], [*constants, *carries, *items])
        return results[:carried], results[carried:]

    parts = operands[:fixed], operands[fixed : fixed + carried], operands[fixed + carried :]
    length = equation.walk.dim(params["length"])
    carries, outputs = traced.scan(equation.builder, body, *parts, length, reverse=params["reverse"])
    return carries + outputs


@register(CALLS, "while")
def while_loop(equation: Equation, *operands: Operand) -> list[Computed]:
    params = equation.params
    for_test = params["cond_nconsts"]
    fixed = for_test + params["body_nconsts"]

    def test(inner: traced.Builder, constants: list[Operand], carries: list[Computed]) -> Operand:
        return equation.walk.inside(inner).closed(params["cond_jaxpr"], [*constants[:for_test], *carries])[0]

    def body(inner: traced.Builder, constants: list[Operand], carries: list[Computed]) -> list[Operand]:
        return equation.walk.inside(inner).closed(params["body_jaxpr"], [*constants[for_test:], *carries])

    return traced.while_loop(equation.builder, test, body, operands[:fixed], operands[fixed:])


@register(CALLS, "cond")
def cond(equation: Equation, index: Operand, *operands: Operand) -> list[Operand]:
    def branch(jaxpr: Any, inner: traced.Builder, inputs: Sequence[Operand]) -> list[Operand]:
        return equation.walk.inside(inner).closed(jaxpr, inputs)

    branches = [partial(branch, jaxpr) for jaxpr in equation.params["branches"]]
    return traced.switch(equation.builder, index, branches, operands)
