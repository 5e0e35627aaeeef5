"""Running a model once more than its caller asked for, without moving its averages, codebooks or other tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, UntypedStorage, nn

from anybatch.torch._exact._backend import address_of
from anybatch.torch._exact._internals import DispatchMode, written_by
from anybatch.torch._exact._nested import flatten


@contextmanager
def tensors_restored(model: nn.Module) -> Iterator[None]:
    """Undo what the block writes to older tensors, and put back those of the model that it replaces."""
    held = []
    for module in model.modules():
        for name, value in (
            *vars(module).items(),
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        ):
            if isinstance(value, Tensor) and address_of(value):
                held.append((module, name, value, value.data))
    writes = _Writes()
    try:
        with writes:
            yield
    finally:
        for storage, before in writes.saved.values():
            if storage.nbytes() == before.nbytes():
                storage.copy_(before)
        for module, name, tensor, data in held:
            if getattr(module, name, None) is not tensor:
                setattr(module, name, tensor)
            if address_of(tensor) != address_of(data):
                tensor.data = data


class _Writes(DispatchMode):
    """Copies memory before the first write to it, unless it was made here. Weights that are only read cost nothing."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.saved: dict[int, tuple[UntypedStorage, UntypedStorage]] = {}
        self._made: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for address, tensor in _by_address(written_by(func, args, kwargs)).items():
            if address not in self._made and address not in self.saved:
                self.saved[address] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        result = func(*args, **kwargs)
        self._made |= _by_address(result).keys() - _by_address((args, kwargs)).keys()
        return result


def _by_address(values: Any) -> dict[int, Tensor]:
    tensors = {address_of(leaf): leaf for leaf in flatten(values) if isinstance(leaf, Tensor)}
    tensors.pop(0, None)
    return tensors
