"""PyTorch's part of a tensor's `Spec`, and the small questions about real tensors that the whole package asks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from anybatch._exact import Category, ElementType, Spec
from anybatch.torch._edits import version_of

_INTEGERS_PER_MISMATCH = 50

_SMALLEST_SCALE = 1e-3


class TorchTraits(NamedTuple):
    """What a lowering may depend on in PyTorch, beside the shape and the type of the elements."""

    requires_grad: bool
    contiguous: bool
    """True only if the tensor would be contiguous for every sample alone."""
    strides: tuple[int, ...] = ()
    """The strides of a shared tensor, which decide the memory layout of results."""


def traits_of(spec: Spec) -> TorchTraits:
    assert isinstance(spec.traits, TorchTraits)
    return spec.traits


@contextmanager
def differentiably() -> Iterator[None]:
    """Record gradients while we copy or move values, even if the model has entered `no_grad` since it made them."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        yield


@cache
def elements_of(dtype: torch.dtype, device: torch.device) -> ElementType:
    category: Category = "int"
    if dtype == torch.bool:
        category = "bool"
    elif dtype.is_floating_point:
        category = "float"
    elif dtype.is_complex:
        category = "complex"
    return ElementType(dtype, category, device)


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is nothing but dense values, so that it can be a row of a batch."""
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
        # Rounding may decide a near tie the other way, as in an argmax.
        mismatches = int((found != expected).sum())
        return mismatches <= expected.numel() // _INTEGERS_PER_MISMATCH
    finite = expected.isfinite()
    if not finite.any():
        return True
    scale = float(expected.detach()[finite].abs().max())
    error = float((found - expected).detach()[finite].abs().max())
    return error <= _relative_tolerance(expected) * max(scale, _SMALLEST_SCALE)


def _relative_tolerance(tensor: Tensor) -> float:
    if tensor.element_size() < 4 or torch.is_autocast_enabled(tensor.device.type):
        return 0.1
    if tensor.is_cpu:
        return 1e-3
    # GPUs multiply float32 with a 10-bit mantissa by default.
    return 2e-2


def written_operands(operands: Sequence[Tensor], versions: Sequence[int]) -> list[int]:
    """The indices of the operands that have been written to since they had these versions."""
    return [index for index, tensor in enumerate(operands) if version_of(tensor) != versions[index]]
