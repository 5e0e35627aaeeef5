"""PyTorch's linear layer, matrix products and `cdist`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch._core import Tree
from anybatch._exact import OpCall, Value, rules
from anybatch.torch._exact._operations._arguments import as_list, is_symbolic
from anybatch.torch._exact._operations._table import Rewritten, functions_named, rewrite, rule

# For each `compute_mode`, the number of rows above which `cdist` uses a matrix product.
_PRODUCTS_ABOVE = {
    "use_mm_for_euclid_dist_if_necessary": 25,
    "use_mm_for_euclid_dist": 0,
    "donot_use_mm_for_euclid_dist": math.inf,
}


@rule(F.linear)
def linear(call: OpCall, input: Value, weight: Value, bias: Value | None = None) -> Value:
    return rules.linear(call, input, weight, bias)


@rule(*functions_named("matmul __matmul__ bmm mm mv dot", torch, Tensor, torch.linalg))
def matmul(call: OpCall, input: Value, *others: Value, **by_name: Value) -> Value:
    # Each function has its own name for the second factor.
    factors = [*others, *by_name.values()]
    call.tape.require(len(factors) == 1 and isinstance(factors[0], Value))
    return rules.matmul(call, input, factors[0], broadcasts=call.name != "bmm")


@rewrite(torch.addmm, Tensor.addmm)
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _add_product(input, torch.mm(mat1, mat2), beta, alpha)


@rewrite(torch.baddbmm, Tensor.baddbmm)
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _add_product(input, torch.bmm(batch1, batch2), beta, alpha)


def _add_product(input: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    """The factors may be symbolic sizes, which are not compared, since that would split the batch."""
    if is_symbolic(alpha) or alpha != 1:
        product = product * alpha
    if is_symbolic(beta):
        return torch.add(product, input.to(product.dtype) * beta)
    if beta == 0:
        # The input is then not read, and is often uninitialised.
        return product
    return torch.add(product, input.to(product.dtype), alpha=beta)


@rewrite(*functions_named("outer ger", torch, Tensor))
def outer(input: Tensor, vec2: Tensor) -> Rewritten:
    if input.ndim != 1 or vec2.ndim != 1:
        return NotImplemented
    return input[:, None] * vec2


@rule(torch.einsum)
def einsum(call: OpCall, equation: str, *operands: Tree) -> Value:
    # In the sublist format, the first argument is a tensor.
    call.tape.require(isinstance(equation, str))
    return rules.einsum(call, equation, as_list(operands))


@rule(torch.cdist)
def cdist(
    call: OpCall,
    x1: Value,
    x2: Value,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Value:
    return rules.distances(call, x1, x2, order=p, products_above=_PRODUCTS_ABOVE[compute_mode])
