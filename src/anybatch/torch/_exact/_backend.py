"""PyTorch as the core's backend: its modes, and taking samples out of physical tensors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anybatch._core import Array
from anybatch._exact import Category, Elements, Portion, Rates, Spec
from anybatch.torch._exact._checkpoints import checkpointed
from anybatch.torch._exact._internals import checkpoint_in_force
from anybatch.torch._exact._kernels import KERNELS, on_device, put, split
from anybatch.torch._exact._rates import effort_of, rates_of

Mode = tuple[bool, bool, tuple[torch.dtype | None, ...], torch.dtype]
"""Whether inference mode is on, whether gradients are, autocast's type on each kind of device, the default dtype."""


class Traits(NamedTuple):
    """PyTorch's part of a `Spec`."""

    requires_grad: bool
    contiguous: bool
    """True only if the tensor would be contiguous for every sample alone."""
    strides: tuple[int, ...] = ()
    """Those of a shared tensor, which decide the layout of results."""


def traits_of(spec: Spec) -> Traits:
    assert isinstance(spec.traits, Traits)
    return spec.traits


class DefaultDtype:
    """Sets PyTorch's default dtype for a block."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._before = dtype, torch.get_default_dtype()

    def __enter__(self) -> None:
        torch.set_default_dtype(self._dtype)

    def __exit__(self, *error: object) -> None:
        torch.set_default_dtype(self._before)


class TorchBackend:
    kernels: Mapping[str, Callable[..., Any]] = KERNELS
    namespace: Mapping[str, Any] = {"torch": torch, "DefaultDtype": DefaultDtype}
    checkpoint = staticmethod(checkpoint_in_force)
    checkpointed = staticmethod(checkpointed)
    effort = staticmethod(effort_of)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        kinds = ["cpu", device.type, *(["cuda"] if torch.cuda.is_available() else [])]
        self._autocast = [kind for kind in dict.fromkeys(kinds) if torch.amp.is_autocast_available(kind)]
        self._no_autocast: tuple[torch.dtype | None, ...] = (None,) * len(self._autocast)

    def mode(self) -> Mode:
        types = self._no_autocast
        if any(map(torch.is_autocast_enabled, self._autocast)):
            types = tuple(map(_autocast_dtype, self._autocast))
        return torch.is_inference_mode_enabled(), torch.is_grad_enabled(), types, torch.get_default_dtype()

    def spell_mode(self, mode: Mode, outer: Mode) -> str:
        contexts = []
        if mode[0] != outer[0]:
            contexts.append(f"torch.inference_mode({mode[0]})")
        if mode[:2] != outer[:2]:
            contexts.append(f"torch.set_grad_enabled({mode[1]})")
        for kind, dtype, outer_dtype in zip(self._autocast, mode[2], outer[2]):
            if dtype != outer_dtype:
                contexts.append(f"torch.autocast({kind!r}, dtype={dtype}, enabled={dtype is not None})")
        if mode[3] != outer[3]:
            contexts.append(f"DefaultDtype({mode[3]})")
        return ", ".join(contexts)

    def method_name(self, function: Callable[..., Any]) -> str | None:
        name = getattr(function, "__name__", "")
        return name if getattr(Tensor, name, None) is function else None

    def on_host(self, function: Callable[..., Any]) -> Callable[..., Any]:
        hidden: Callable[..., Any] = torch.compiler.disable(function)
        return hidden

    def upload(self, table: Array) -> Sequence[Tensor]:
        if self.device.type == "mps" and table.dtype == np.float64:
            table = table.astype(np.float32)
        return on_device(table, self.device).unbind()

    def split(self, tensor: Tensor, parts: Sequence[Portion]) -> list[Tensor]:
        with differentiably():
            return split(tensor, parts)

    def put(self, batch: Tensor | None, part: Tensor, rows: Sequence[int], whole: Portion) -> Tensor:
        with differentiably():
            return put(batch, part, rows, whole)

    def rates(self) -> Rates:
        return rates_of(self.device)

    def itemsize(self, dtype: torch.dtype) -> int:
        return dtype.itemsize


def _autocast_dtype(kind: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


@cache
def backend_for(device: torch.device) -> TorchBackend:
    return TorchBackend(device)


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
