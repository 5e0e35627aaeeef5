"""Writing a number into the padding on a CPU, by bitwise operations.

`torch.where` and `masked_fill_` take one element at a time there, and are over ten times slower than a vectorised
pass. A product with the mask would be as fast, but would keep NaN. So the floats are viewed as integers, and an AND
with all ones or all zeros keeps or clears each.
"""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from anybatch._core import Array

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# Below this many elements, the further calls cost more than the slow pass.
_PAYS_FROM = 8192


def can_use_bits(x: Tensor) -> bool:
    if is_traced() or not x.is_cpu or x.dtype not in _FLOATS or x.numel() < _PAYS_FROM:
        return False
    # A write through integers would miss a tangent, or a negation that PyTorch has put off.
    if has_tangent(x) or x.is_neg():
        return False
    try:
        x.untyped_storage()
    except (NotImplementedError, RuntimeError):
        # A tensor inside one of `torch.func`'s transforms.
        return False
    return True


def has_tangent(x: Tensor) -> bool:
    return forward_ad.unpack_dual(x).tangent is not None


def is_traced() -> bool:
    """Whether a compiler or the tracer is recording, and so would not follow work on the host."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def bits_for(x: Tensor, real: Array, cache: dict[Hashable, Tensor]) -> Tensor:
    """All ones where `real` is true. `cache` keeps it for the next tensor of this layout."""
    # A short last axis would make a short inner loop, unless the mask spans the axes before it too.
    spans = x.shape[2:] if x.ndim > 3 and real.shape[-1] > 1 else real.shape[2:]
    key = (x.dtype, spans)
    if key not in cache:
        bits = np.empty((*real.shape[:2], *spans), f"int{8 * x.itemsize}")
        cache[key] = torch.from_numpy(np.negative(real, out=bits, dtype=bits.dtype))
    return cache[key]


def filled(x: Tensor, bits: Tensor, value: float, *, in_place: bool) -> Tensor:
    """`x` with `value` wherever `bits` is zero. Autograd does not see this."""
    result = x if in_place else torch.empty_like(x)
    integers = result.view(bits.dtype)
    torch.bitwise_and(x.view(bits.dtype), bits, out=integers)
    if value != 0:
        integers.bitwise_or_(~bits & x.new_full((), value).view(bits.dtype))
    return result
