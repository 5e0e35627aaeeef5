"""Listing a model's modules, and saving their buffers."""

from collections.abc import Iterator

import torch
from torch import nn


def all_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """`model.named_modules()`, and each module that `exact` has wrapped, under the wrapper's name.

    `exact(model)` takes over the model's children, so that parameters keep their names. The model itself is
    then nobody's child, and it may be the `DistributedDataParallel` wrapper.
    """
    for name, module in model.named_modules():
        yield name, module
        # Asked by name, since importing `exact` loads PyTorch's compiler, which takes seconds. The type is
        # asked because the wrapper of `torch.compile` would answer for the module inside it.
        if hasattr(type(module), "_anybatch_wrapped"):
            wrapped = module._anybatch_wrapped
            assert isinstance(wrapped, nn.Module)
            yield name, wrapped


class SavedBuffers:
    """A copy of a model's buffers, so that an abandoned pass leaves no trace in running statistics."""

    def __init__(self, model: nn.Module, device: str | None = None) -> None:
        self._saved: list[tuple[nn.Module, str, torch.Tensor, torch.Tensor]] = []
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if not nn.parameter.is_lazy(buffer):
                    values = buffer.detach().to(device or buffer.device, copy=True)
                    self._saved.append((module, name, buffer, values))

    def restore(self) -> None:
        with torch.no_grad():
            for module, name, buffer, values in self._saved:
                if buffer.shape != values.shape:
                    buffer.resize_(values.shape)
                # An expanded buffer cannot be written to, and so cannot have changed.
                if 0 not in buffer.stride():
                    buffer.copy_(values)
                setattr(module, name, buffer)
