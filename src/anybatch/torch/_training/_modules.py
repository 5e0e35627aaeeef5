"""Listing a model's modules, with the wrappers that `named_modules` does not show."""

from collections.abc import Iterator

from torch import nn


def all_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """`model.named_modules()`, and each module that `exact` stands in for, under the stand-in's name.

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
