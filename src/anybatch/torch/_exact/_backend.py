"""The backend through which `anybatch._exact` runs a graph in PyTorch.

It supplies the kernels, moves rows between a batch and its groups, and restores the settings under which the model
issued each operation: the graph runs later, when the model may have left its `no_grad` or `autocast` block.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anybatch._core import Array
from anybatch._exact import BatchSlice, DeviceRates
from anybatch.torch._exact._checkpoints import checkpointed
from anybatch.torch._exact._internals import checkpoint_in_force
from anybatch.torch._exact._kernels import KERNELS, on_device, put, split
from anybatch.torch._exact._rates import kernel_cost_of, rates_of
from anybatch.torch._exact._tensor_traits import differentiably

TorchMode = tuple[bool, bool, tuple[torch.dtype | None, ...], torch.dtype]
"""Inference mode, gradient mode, autocast's dtype on each type of device, and the default dtype.

It is read for every operation, so it is a plain tuple.
"""


class DefaultDtype:
    """Sets PyTorch's default dtype for a block."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._before = torch.get_default_dtype()

    def __enter__(self) -> None:
        torch.set_default_dtype(self._dtype)

    def __exit__(self, *error: object) -> None:
        torch.set_default_dtype(self._before)


class TorchExactBackend:
    """The methods are documented on the backend protocol of `anybatch._exact`."""

    kernels: Mapping[str, Callable[..., Any]] = KERNELS
    namespace: Mapping[str, object] = {"torch": torch, "DefaultDtype": DefaultDtype}
    checkpoint = staticmethod(checkpoint_in_force)
    checkpointed = staticmethod(checkpointed)
    kernel_cost = staticmethod(kernel_cost_of)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        device_types = ["cpu", device.type]
        if torch.cuda.is_available():
            device_types.append("cuda")
        self._autocast_devices = list(filter(torch.amp.is_autocast_available, dict.fromkeys(device_types)))
        self._no_autocast: tuple[torch.dtype | None, ...] = (None,) * len(self._autocast_devices)

    def mode(self) -> TorchMode:
        types = self._no_autocast
        if any(map(torch.is_autocast_enabled, self._autocast_devices)):
            types = tuple(map(_autocast_dtype, self._autocast_devices))
        return torch.is_inference_mode_enabled(), torch.is_grad_enabled(), types, torch.get_default_dtype()

    def mode_source(self, mode: TorchMode, outer: TorchMode) -> str:
        inference, gradients, autocast_dtypes, default_dtype = mode
        outer_inference, outer_gradients, outer_autocast_dtypes, outer_default_dtype = outer
        contexts = []
        if inference != outer_inference:
            contexts.append(f"torch.inference_mode({inference})")
        # Entering or leaving inference mode also sets the gradient mode.
        if inference != outer_inference or gradients != outer_gradients:
            contexts.append(f"torch.set_grad_enabled({gradients})")
        for device_type, dtype, outer_dtype in zip(
            self._autocast_devices, autocast_dtypes, outer_autocast_dtypes
        ):
            if dtype != outer_dtype:
                contexts.append(
                    f"torch.autocast({device_type!r}, dtype={dtype}, enabled={dtype is not None})"
                )
        if default_dtype != outer_default_dtype:
            contexts.append(f"DefaultDtype({default_dtype})")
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

    def split(self, tensor: Tensor, parts: Sequence[BatchSlice]) -> list[Tensor]:
        with differentiably():
            return split(tensor, parts)

    def put(self, batch: Tensor | None, part: Tensor, rows: Sequence[int], whole: BatchSlice) -> Tensor:
        with differentiably():
            return put(batch, part, rows, whole)

    def rates(self) -> DeviceRates:
        return rates_of(self.device)

    def itemsize(self, dtype: torch.dtype) -> int:
        return dtype.itemsize


def _autocast_dtype(kind: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


@cache
def backend_for(device: torch.device) -> TorchExactBackend:
    return TorchExactBackend(device)
