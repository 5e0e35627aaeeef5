"""Finding the batch axis of results that no rule has followed.

An axis of length 1 may be the batch's, or a single box. So the function is asked: it runs on the same sample
twice over, and the batch axis is the one that grows to 2.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from anybatch._core import Path
from anybatch._exact import BATCH, batch_axis
from anybatch.torch._exact._internals import DispatchMode, written_by
from anybatch.torch._exact._nested import flatten, leaves_with_paths, map_nested, open_objects
from anybatch.torch._exact._stand_ins import alias_of
from anybatch.torch._exact._tensor_traits import address_of
from anybatch.torch._exact._tracing import TorchTrace, random_state_restored

BatchAxes = dict[Path, int | None]
"""For each tensor of an output, its batch axis."""


def may_have_batch_axis(outputs: Sequence[Any]) -> bool:
    """Whether some tensor has an axis of length 1 for every sample."""
    singles: dict[Path, set[int]] = {}
    for output in outputs:
        for path, leaf in leaves_with_paths(output):
            if isinstance(leaf, Tensor):
                found = {axis for axis, length in enumerate(leaf.shape) if length == 1}
                singles[path] = singles.get(path, found) & found
    return any(singles.values())


def probe_batch_axes(
    function: Callable[..., Any],
    arguments: Any,
    axes: Sequence[int | None],
    output: Any,
    device: torch.device,
    module: nn.Module | None = None,
) -> BatchAxes | None:
    """The batch axes of `output`, given those of the tensors in `(args, kwargs)`. None if two samples fail.

    `module` is the one that `function` runs. It may have state, and may need the gradients of its activations.
    """
    remaining = iter(axes)

    def doubled(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return 2 if leaf is BATCH else leaf
        axis = next(remaining)
        return leaf.clone() if axis is None else torch.cat([leaf, leaf], axis)

    try:
        with torch.no_grad() if module is None else tensors_restored(module), random_state_restored(device):
            args, kwargs = map_nested(doubled, arguments)
            twice = dict(leaves_with_paths(open_objects(function(*args, **kwargs))))
    except Exception:
        return None
    found: BatchAxes = {}
    for path, leaf in leaves_with_paths(output):
        if isinstance(leaf, Tensor):
            pairs = list(zip(leaf.shape, getattr(twice.get(path), "shape", ())))
            found[path] = pairs.index((1, 2)) if (1, 2) in pairs and len(pairs) == leaf.ndim else None
    return found


def tracked_axes(output: Any, trace: TorchTrace) -> BatchAxes:
    """The batch axis of each tensor, as far as the reader could follow it."""
    axes: BatchAxes = {}
    for path, leaf in leaves_with_paths(output):
        if isinstance(leaf, Tensor):
            alias = alias_of(leaf, trace)
            if alias is None:
                axes[path] = 0 if leaf.shape[:1] == (1,) else None
            else:
                axes[path] = batch_axis(alias.variable.spec.shape)
    return axes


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
