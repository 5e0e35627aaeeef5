"""Linear layers and matrix products. An axis that is summed over has zeros in its padding, in both factors."""

import string
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch.torch._exact._rules import Call, listed, named, rewrite, rule
from anybatch.torch._exact._symbols import Dim
from anybatch.torch._exact._tape import Value, form

_PRODUCTS = named("matmul __matmul__ bmm mm mv dot", torch, Tensor, torch.linalg)


@rule(F.linear)
def linear(call: Call, input: Value, weight: Value, bias: Value | None = None) -> Value:
    tape = call.tape
    if not (weight.shared and (bias is None or bias.shared)):
        tape.require(weight.rank == 2 and bias is None)
        return einsum(call, "...i,oi->...o", input, weight)
    x = tape.fixed(input, [-1])
    lead = form(x, axes=[x.rank - 1])
    slot = tape.emit(F.linear, tape.tensor(x, lead), weight.slot, tape.weight(bias))
    return tape.value(slot, [*x.shape[:-1], *weight.shape[:-1]], lead, fresh=True)


@rule(*_PRODUCTS)
def matmul(call: Call, a: Value, b: Value, /) -> Value:
    tape = call.tape
    if min(a.rank, b.rank) == 1:
        return einsum(call, "...i,...i->..." if b.rank == 1 else "i,...ij->...j", a, b)
    inner = tape.common([a.shape[-1], b.shape[-2]])
    outer = tape.broadcast([a.shape[:-2], b.shape[:-2]])
    a, b = tape.conform(a, [*a.shape[:-1], inner]), tape.conform(b, [*b.shape[:-2], inner, b.shape[-1]])
    a, b = (tape.towards(x, [*outer, *x.shape[-2:]]) for x in (a, b))
    lead = int(outer[:1] != (1,))
    slots = [x.slot if x.shared else tape.filled(x, lead, 0, [x.rank - last]) for x, last in ((a, 1), (b, 2))]
    return tape.value(tape.emit(torch.matmul, *slots), [*outer, a.shape[-2], b.shape[-1]], lead, fresh=True)


@rewrite(*named("addmm baddbmm", torch, Tensor))
def add_product(input: Tensor, a: Tensor, b: Tensor, /, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return product if beta == 0 else torch.add(product, input.to(product.dtype), alpha=beta)


@rewrite(*named("outer ger", torch, Tensor))
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    return input[:, None] * vec2


@rule(torch.einsum)
def einsum(call: Call, equation: Any, *operands: Any) -> Value:
    tape, factors = call.tape, listed(operands)
    tape.require(isinstance(equation, str))
    batch, *spare = [letter for letter in string.ascii_letters if letter not in equation]
    given, arrow, output = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    unnamed = [x.rank - len(term.replace("...", "")) for term, x in zip(terms, factors)]
    dots = "".join(spare[: max(unnamed)])
    terms = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, unnamed)]
    once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
    output = output.replace("...", dots) if arrow else dots + "".join(once)
    found: dict[str, list[Dim]] = defaultdict(list)
    for term, x in zip(terms, factors):
        tape.require(len(set(term)) == len(term))
        for letter, size in zip(term, x.shape):
            found[letter].append(size)
    sizes = {letter: tape.common(dims, broadcast=True) for letter, dims in found.items()}
    slots, inputs = [], []
    for term, factor in zip(terms, factors):
        x = tape.towards(factor, [sizes[letter] for letter in term])
        summed = [axis for axis, letter in enumerate(term) if letter not in output]
        slots.append(x.slot if x.shared else tape.filled(x, 1, 0, summed))
        inputs.append(term if x.shared else batch + term)
    slot = tape.emit(torch.einsum, f"{','.join(inputs)}->{batch}{output}", *slots)
    shape = [sizes[letter] for letter in output]
    return (
        tape.value(slot, shape, 1)
        if len(factors) > 1
        else tape.view(factors[0], slot, shape, 1, faithful=False)
    )
