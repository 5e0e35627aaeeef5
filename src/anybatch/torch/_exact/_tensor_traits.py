"""x"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from anybatch._exact import Category, Elements, Spec


class TorchTraits(NamedTuple):
    """PyTorch's part of a `Spec`."""

    requires_grad: bool
    contiguous: bool
    """True only if the tensor would be contiguous for every sample alone."""
    strides: tuple[int, ...] = ()
    """Those of a shared tensor, which decide the layout of results."""


def traits_of(spec: Spec) -> TorchTraits:
    assert isinstance(spec.traits, TorchTraits)
    return spec.traits


@contextmanager
def differentiably() -> Iterator[None]:
    """For moving values about. Whatever block the model is in by now, gradients must pass as they would have."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        yield


@cache
def elements_of(dtype: torch.dtype, device: torch.device) -> Elements:
    category: Category = "int"
    if dtype == torch.bool:
        category = "bool"
    elif dtype.is_floating_point:
        category = "float"
    elif dtype.is_complex:
        category = "complex"
    return Elements(dtype, category, device)


def is_plain(tensor: Tensor) -> bool:
    """Whether it is nothing but dense values, so that it can be a row of a batch."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def address_of(tensor: Tensor) -> int:
    """The same number for tensors that share memory, or 0 for one that has none of its own."""
    try:
        return tensor.untyped_storage().data_ptr() if is_plain(tensor) else 0
    except (NotImplementedError, RuntimeError):
        # A tensor inside `torch.vmap`.
        return 0


def is_close(found: Tensor, expected: Tensor) -> bool:
    """Whether two results differ by no more than another order of summation explains."""
    if found.dtype != expected.dtype or found.shape != expected.shape:
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        # A near tie may fall the other way.
        return int((found != expected).sum()) <= expected.numel() // 50
    finite = expected.isfinite()
    if not finite.any():
        return True
    is_coarse = expected.element_size() < 4 or torch.is_autocast_enabled(expected.device.type)
    # GPUs multiply float32 with a 10-bit mantissa by default.
    tolerance = 0.1 if is_coarse else 1e-3 if expected.is_cpu else 2e-2
    scale = float(expected.detach()[finite].abs().max())
    return float((found - expected).detach()[finite].abs().max()) <= tolerance * max(scale, 1e-3)
