"""Primitives that hold jaxprs: calls, loops and conditionals."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from anybatch._exact import Dim, traced
from anybatch.jax._exact._walk import CALLS, Computed, Equation, Operand, register


@register(CALLS, "jit", "closed_call", "call")
def inline(equation: Equation, *operands: Operand) -> list[Operand]:
    walk = replace(equation.walk, caller=equation)
    return walk.closed(equation.params.get("jaxpr") or equation.params["call_jaxpr"], operands)


@register(CALLS, "checkpoint", "remat", "remat2")
def checkpoint(equation: Equation, *operands: Operand) -> list[Operand]:
    builder = equation.builder
    params = equation.params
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
    fixed = params["num_consts"]
    carried = params["num_carry"]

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
def while_loop(equation: Equation, *operands: Operand) -> Sequence[Operand]:
    params = equation.params
    for_test = params["cond_nconsts"]
    fixed = for_test + params["body_nconsts"]

    counted = _counted(equation, operands[fixed:])
    if counted is not None:
        return _as_scan(equation, operands[for_test:fixed], operands[fixed:], *counted)

    def test(inner: traced.Builder, constants: list[Operand], carries: list[Computed]) -> Operand:
        return equation.walk.inside(inner).closed(params["cond_jaxpr"], [*constants[:for_test], *carries])[0]

    def body(inner: traced.Builder, constants: list[Operand], carries: list[Computed]) -> list[Operand]:
        return equation.walk.inside(inner).closed(params["body_jaxpr"], [*constants[for_test:], *carries])

    return traced.while_loop(equation.builder, test, body, operands[:fixed], operands[fixed:])


def _counted(equation: Equation, carries: Sequence[Operand]) -> tuple[Dim, Dim] | None:
    """The bounds of a `fori_loop` over a length. For a sample alone that is a scan, which has a gradient."""
    test = equation.params["cond_jaxpr"].jaxpr
    body = equation.params["body_jaxpr"].jaxpr
    if len(carries) < 2 or not all(isinstance(x, traced.Known) and not x.rank for x in carries[:2]):
        return None
    if [(own.primitive.name, own.invars, own.outvars) for own in test.eqns] != [
        ("lt", test.invars[:2], test.outvars)
    ]:
        return None
    counter, limit = body.invars[equation.params["body_nconsts"] :][:2]
    if equation.params["cond_nconsts"] or body.outvars[1] is not limit:
        return None
    (step,) = [own for own in body.eqns if body.outvars[0] in own.outvars] or [None]
    if step is None or step.primitive.name != "add" or step.invars[0] is not counter:
        return None
    first, last = (x.lengths()[0] for x in carries[:2])  # type: ignore[union-attr]
    counts_by_one = getattr(step.invars[1], "val", None) == 1
    return (
        (first, last)
        if counts_by_one and equation.builder.holds(np.greater_equal, last - first - 1, 0)
        else None
    )


def _as_scan(
    equation: Equation, constants: Sequence[Operand], carries: Sequence[Operand], first: Dim, last: Dim
) -> list[Operand]:
    def body(
        inner: traced.Builder, given: list[Operand], own: list[Computed], items: list[Computed]
    ) -> tuple[list[Operand], list[Operand]]:
        inputs = [*given, own[0], carries[1], *own[1:]]
        counter, _, *results = equation.walk.inside(inner).closed(equation.params["body_jaxpr"], inputs)
        return [counter, *results], []

    (counter, *results), _ = traced.scan(
        equation.builder, body, constants, [carries[0], *carries[2:]], [], last - first
    )
    return [counter, carries[1], *results]


@register(CALLS, "cond")
def cond(equation: Equation, index: Operand, *operands: Operand) -> list[Operand]:
    def branch(jaxpr: Any, inner: traced.Builder, inputs: Sequence[Operand]) -> list[Operand]:
        return equation.walk.inside(inner).closed(jaxpr, inputs)

    branches = [partial(branch, jaxpr) for jaxpr in equation.params["branches"]]
    return traced.switch(equation.builder, index, branches, operands)
