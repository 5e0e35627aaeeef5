"""Linear layers, matrix products and distances. An axis that is summed over has zeros in its padding."""

import string
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from anybatch._exact._ir import (
    Dim,
    Expr,
    OpCall,
    Slot,
    Tape,
    Value,
    are_shared,
    lowering_rule,
    offset_for,
    per_sample,
)
from anybatch._exact._rules._lengths import offset_for_shape, with_length


@lowering_rule
def linear(call: OpCall, x: Value, weight: Value, bias: Value | None) -> Value:
    """`weight` is `[outputs, inputs]` or `[inputs]`. It and the bias may differ between samples."""
    tape = call.tape
    if weight.shared:
        x = tape.fixed(x, [-1])
        offset = offset_for(x, axes=[x.rank - 1])
        is_fused = are_shared(bias)
        fused_bias = tape.weight(bias) if is_fused else None
        slot = tape.emit("affine", tape.tensor(x, offset), weight.slot, fused_bias)
        result = tape.value(slot, [*x.shape[:-1], *weight.shape[:-1]], offset, refillable=True, bounded=True)
        tape.multiplies(*x.shape, *weight.shape[:-1])
        if is_fused:
            return tape.by_position(result, x)
    else:
        x, weight = _with_common_length(tape, x, -1, weight, -1)
        equation = "...i,oi->...o" if weight.rank == 2 else "...i,i->..."
        result = einsum(call, equation, [x, weight])
    if bias is None:
        return result
    tape.require(bias.rank <= result.rank)
    bias = tape.broadcastable(bias, result.shape)
    slot = tape.emit("add_bias", tape.tensor(result, 1), tape.operand(bias, 1))
    return tape.value(slot, result.shape, 1, fresh=True)


@lowering_rule
def matmul(call: OpCall, a: Value, b: Value, *, broadcasts: bool = True) -> Value:
    """NumPy's matrix product. Unless it `broadcasts`, the first axes of the factors must be equal."""
    tape = call.tape
    a, b = _with_common_length(tape, a, -1, b, -min(b.rank, 2))
    if b.rank == 1:
        return einsum(call, "...i,i->...", [a, b])
    if a.rank == 1:
        return einsum(call, "i,...ij->...j", [a, b])
    if not broadcasts:
        a, b = _with_common_length(tape, a, 0, b, 0)
    a, b, outer = _broadcast_matrices(tape, a, b)
    offset = offset_for_shape(outer)
    left = _factor(tape, a, offset, [a.rank - 1])
    right = _factor(tape, b, offset, [b.rank - 2])
    slot = tape.emit("matrix_product", left, right)
    result = tape.value(slot, [*outer, a.shape[-2], b.shape[-1]], offset, refillable=True, bounded=True)
    tape.multiplies(*result.shape, a.shape[-1])
    return tape.by_position(result, a, provided=b.shared and b.rank == 2)


@lowering_rule
def einsum(call: OpCall, equation: str, factors: Sequence[Value], **options: Any) -> Value:
    """The `options` are for the framework's kernel."""
    tape = call.tape
    # The samples' axis gets a letter of its own.
    batch, *unused = [letter for letter in string.ascii_letters if letter not in equation]
    terms, output = _parse_equation(equation, factors, unused)
    sizes = _letter_sizes(tape, terms, factors)
    conformed = []
    for term, factor in zip(terms, factors):
        conformed.append(tape.broadcastable(factor, [sizes[letter] for letter in term]))

    ragged_output = [letter for letter in output if isinstance(sizes[letter], Expr)]
    keeps_positions = True
    slots = []
    inputs = []
    for term, factor in zip(terms, conformed):
        summed = [axis for axis, letter in enumerate(term) if letter not in output]
        slots.append(_factor(tape, factor, 1, summed))
        if factor.shared:
            inputs.append(term)
        else:
            inputs.append(batch + term)
            keeps_positions &= [term[axis] for axis in factor.ragged()] == ragged_output
    physical_equation = f"{','.join(inputs)}->{batch}{output}"
    slot = tape.emit("contract", physical_equation, slots, call.result.elements.dtype, **options)
    if len(factors) == 2:
        tape.multiplies(*sizes.values())
    bounded = True if len(factors) > 1 else None
    result = tape.value(slot, [sizes[letter] for letter in output], 1, bounded=bounded)
    return tape.by_position(result, *conformed, provided=keeps_positions)


@lowering_rule
def distances(call: OpCall, a: Value, b: Value, *, order: float, products_above: float) -> Value:
    """The distance from each row of `a` to each row of `b`.

    A sample with more than `products_above` rows in either gets Euclidean distances from a matrix product, which
    is faster and rounds differently.
    """
    tape = call.tape
    a, b = _with_common_length(tape, a, -1, b, -1)
    a, b, outer = _broadcast_matrices(tape, a, b)
    rows = [a.shape[-2], b.shape[-2]]
    sources = _factor(tape, a, 1, [a.rank - 1]), _factor(tape, b, 1, [b.rank - 1])
    slot = tape.emit("row_distances", *sources, tape.weight(order), [*map(per_sample, rows)], products_above)
    tape.multiplies(*outer, *rows, a.shape[-1])
    return tape.value(slot, [*outer, *rows], 1, bounded=True)


def _parse_equation(equation: str, factors: Sequence[Value], unused: Sequence[str]) -> tuple[list[str], str]:
    """The letters of each factor and of the result, with unused ones in place of an ellipsis."""
    given, arrow, output = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    unnamed = [factor.rank - len(term.replace("...", "")) for term, factor in zip(terms, factors)]
    ellipsis = "".join(unused[: max(unnamed)])
    terms = [term.replace("...", ellipsis[len(ellipsis) - count :]) for term, count in zip(terms, unnamed)]
    if arrow:
        return terms, output.replace("...", ellipsis)
    once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
    return terms, ellipsis + "".join(once)


def _letter_sizes(tape: Tape, terms: Sequence[str], factors: Sequence[Value]) -> dict[str, Dim]:
    """The length that each letter stands for. A letter twice in one factor, a diagonal, is declined."""
    found: dict[str, list[Dim]] = defaultdict(list)
    for term, factor in zip(terms, factors):
        tape.require(len(set(term)) == len(term))
        for letter, length in zip(term, factor.shape):
            found[letter].append(length)
    return {letter: tape.common(lengths, broadcast=True) for letter, lengths in found.items()}


def _with_common_length(tape: Tape, a: Value, axis_a: int, b: Value, axis_b: int) -> tuple[Value, Value]:
    length = tape.common([a.shape[axis_a], b.shape[axis_b]])
    a = tape.conform(a, with_length(a.shape, axis_a, length))
    b = tape.conform(b, with_length(b.shape, axis_b, length))
    return a, b


def _broadcast_matrices(tape: Tape, a: Value, b: Value) -> tuple[Value, Value, tuple[Dim, ...]]:
    outer = tape.broadcast([a.shape[:-2], b.shape[:-2]])
    return (
        tape.broadcastable(a, [*outer, *a.shape[-2:]]),
        tape.broadcastable(b, [*outer, *b.shape[-2:]]),
        outer,
    )


def _factor(tape: Tape, x: Value, offset: int, summed: Sequence[int]) -> Slot:
    if x.shared:
        return x.slot
    return tape.filled(x, offset, 0, summed)
