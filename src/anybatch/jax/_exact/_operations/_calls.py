"""Primitives that hold jaxprs: calls, loops and conditionals."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from anybatch._exact import Dim, traced
from anybatch.jax._exact._walk import CALLS, Computed, Equation, Operand, register


@register(CALLS, "jit", "closed_call", "call")
def inline(equation: Equation, *operands: Operand) -> list[Operand]:
    walk = replace(equation.walk, caller=equation)
    return walk.read_jaxpr(equation.params.get("jaxpr") or equation.params["call_jaxpr"], operands)


@register(CALLS, "checkpoint", "remat", "remat2")
def checkpoint(equation: Equation, *operands: Operand) -> list[Operand]:
    builder = equation.builder
    params = equation.params
    inner = builder.nested()
    results = equation.walk.nested(inner).read_jaxpr(params["jaxpr"], inner.inputs_like(operands))
    outputs = [x for x in results if isinstance(x, Computed)]
    routine = inner.finish(outputs)

    def run(frame: traced.RunFrame, tensors: list[jax.Array]) -> Sequence[jax.Array]:
        function = partial(routine.run, frame.sizes)
        checkpointed = jax.checkpoint(
            function, prevent_cse=bool(params["prevent_cse"]), policy=params["policy"]
        )
        return list(checkpointed(tensors))

    given = [x for x in operands if isinstance(x, Computed)]
    computed = iter(builder.step(run, given, routine.specs, effect=routine.effect))
    return [replace(next(computed), pooled=x.pooled) if isinstance(x, Computed) else x for x in results]


@register(CALLS, "scan")
def scan(equation: Equation, *operands: Operand) -> list[Computed]:
    params = equation.params
    constant_count = params["num_consts"]
    carry_count = params["num_carry"]

    def body(
        inner: traced.Builder, constants: list[Operand], carries: list[Computed], items: list[Computed]
    ) -> tuple[list[Operand], list[Operand]]:
        results = equation.walk.nested(inner).read_jaxpr(params["jaxpr"], [*constants, *carries, *items])
        return results[:carry_count], results[carry_count:]

    constants = operands[:constant_count]
    initial = operands[constant_count : constant_count + carry_count]
    sequences = operands[constant_count + carry_count :]
    length = equation.walk.dim(params["length"])
    carries, outputs = traced.scan(
        equation.builder, body, constants, initial, sequences, length, reverse=params["reverse"]
    )
    return carries + outputs


@register(CALLS, "while")
def while_loop(equation: Equation, *operands: Operand) -> Sequence[Operand]:
    params = equation.params
    test_constants = params["cond_nconsts"]
    constant_count = test_constants + params["body_nconsts"]

    bounds = _fori_loop_bounds(equation, operands[constant_count:])
    if bounds is not None:
        return _as_scan(equation, operands[test_constants:constant_count], operands[constant_count:], *bounds)

    def test(inner: traced.Builder, constants: list[Operand], carries: list[Computed]) -> Operand:
        return equation.walk.nested(inner).read_jaxpr(
            params["cond_jaxpr"], [*constants[:test_constants], *carries]
        )[0]

    def body(inner: traced.Builder, constants: list[Operand], carries: list[Computed]) -> list[Operand]:
        return equation.walk.nested(inner).read_jaxpr(
            params["body_jaxpr"], [*constants[test_constants:], *carries]
        )

    return traced.while_loop(
        equation.builder, test, body, operands[:constant_count], operands[constant_count:]
    )


def _fori_loop_bounds(equation: Equation, carries: Sequence[Operand]) -> tuple[Dim, Dim] | None:
    """The bounds of a `fori_loop` over a length. For a sample alone that is a scan, which has a gradient."""
    if len(carries) < 2:
        return None
    first, last = carries[:2]
    if not (isinstance(first, traced.Known) and isinstance(last, traced.Known)) or first.rank or last.rank:
        return None
    if not (_tests_counter_below_limit(equation) and _counts_by_one(equation)):
        return None
    (start,) = first.lengths()
    (stop,) = last.lengths()
    if not equation.builder.holds(np.greater_equal, stop - start - 1, 0):
        return None
    return start, stop


def _tests_counter_below_limit(equation: Equation) -> bool:
    """Whether the loop's condition is `carries[0] < carries[1]`, and nothing else."""
    test = equation.params["cond_jaxpr"].jaxpr
    if equation.params["cond_nconsts"] or len(test.eqns) != 1:
        return False
    (less,) = test.eqns
    return bool(
        less.primitive.name == "lt" and less.invars == test.invars[:2] and less.outvars == test.outvars
    )


def _counts_by_one(equation: Equation) -> bool:
    """Whether the loop's body adds 1 to its first carry, and leaves the second as it is."""
    body = equation.params["body_jaxpr"].jaxpr
    counter, limit = body.invars[equation.params["body_nconsts"] :][:2]
    if body.outvars[1] is not limit:
        return False
    for step in body.eqns:
        if body.outvars[0] in step.outvars:
            adds_to_counter = step.primitive.name == "add" and step.invars[0] is counter
            return bool(adds_to_counter and getattr(step.invars[1], "val", None) == 1)
    return False


def _as_scan(
    equation: Equation, constants: Sequence[Operand], carries: Sequence[Operand], first: Dim, last: Dim
) -> list[Operand]:
    def body(
        inner: traced.Builder, given: list[Operand], own: list[Computed], items: list[Computed]
    ) -> tuple[list[Operand], list[Operand]]:
        inputs = [*given, own[0], carries[1], *own[1:]]
        counter, _, *results = equation.walk.nested(inner).read_jaxpr(equation.params["body_jaxpr"], inputs)
        return [counter, *results], []

    (counter, *results), _ = traced.scan(
        equation.builder, body, constants, [carries[0], *carries[2:]], [], last - first
    )
    return [counter, carries[1], *results]


@register(CALLS, "cond")
def cond(equation: Equation, index: Operand, *operands: Operand) -> list[Operand]:
    def branch(jaxpr: ClosedJaxpr, inner: traced.Builder, inputs: Sequence[Operand]) -> list[Operand]:
        return equation.walk.nested(inner).read_jaxpr(jaxpr, inputs)

    branches = [partial(branch, jaxpr) for jaxpr in equation.params["branches"]]
    return traced.switch(equation.builder, index, branches, operands)
