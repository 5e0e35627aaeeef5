"""Writing a number into the padding on a CPU, by bitwise operations.

`torch.where` and `masked_fill_` take one element at a time there, and are over ten times slower than a vectorised
pass. A product with the mask would be as fast, but would keep NaN. So the floats are viewed as integers, and an AND
with all ones or all zeros keeps or clears each.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_INTEGERS = {
    torch.float64: torch.int64,
    torch.float32: torch.int32,
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
}
# Below this many elements, the further calls cost more than the slow pass.
_PAYS_FROM = 8192


def can_use_bits(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or not x.is_cpu or x.dtype not in _INTEGERS or x.numel() < _PAYS_FROM:
        return False
    # A write through integers would miss a tangent, and the tracer has no operator for it.
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if is_traced or forward_ad.unpack_dual(x).tangent is not None:
        return False
    try:
        x.untyped_storage()
    except (NotImplementedError, RuntimeError):
        # A tensor inside one of `torch.func`'s transforms.
        return False
    return True


def bits_for(x: Tensor, real: Tensor, made: dict[Any, Tensor]) -> Tensor:
    """All ones where `real` is true. `made` keeps it for the next tensor of this layout."""
    # A short last axis would make a short inner loop, unless the mask spans the axes before it too.
    spans = x.shape[2:] if x.ndim > 3 and real.shape[-1] > 1 else real.shape[2:]
    key = (x.dtype, real.shape, spans)
    if key not in made:
        made[key] = real.expand(*real.shape[:2], *spans).to(_INTEGERS[x.dtype]).neg_()
    return made[key]


def filled(x: Tensor, bits: Tensor, value: float, *, in_place: bool) -> Tensor:
    """Not for autograd."""
    result = x if in_place else torch.empty_like(x)
    integers = result.view(bits.dtype)
    torch.bitwise_and(x.view(bits.dtype), bits, out=integers)
    if value != 0:
        integers.bitwise_or_(~bits & x.new_full((), value).view(bits.dtype))
    return result


class Filled(torch.autograd.Function):
    """`filled`, with a gradient that is zero in the padding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bits: Tensor, value: float) -> Tensor:
        ctx.bits = bits
        return filled(x.detach(), bits, value, in_place=False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled() or not can_use_bits(gradient):
            return torch.where(ctx.bits.bool(), gradient, 0), None, None
        return filled(gradient, ctx.bits, 0, in_place=False), None, None
