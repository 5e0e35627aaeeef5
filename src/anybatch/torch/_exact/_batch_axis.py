"""Finding the batch axis of results that no rule has tracked.

An axis of length 1 may be the batch axis, or may count a single box. To find out, the function runs once more on two
copies of a sample, and the batch axis is the one that grows to 2:

    >>> def detect(x):
    ...     return {"scores": x.sum(1), "boxes": torch.ones(1, 4)}
    >>> x = torch.ones(1, 3)
    >>> probe_batch_axes(detect, ((x,), {}), [0], detect(x), x.device)
    {('scores',): 0, ('boxes',): None}

The user did not ask for that run, so its writes to the model's tensors and its random draws are undone.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, UntypedStorage, nn

from anybatch._core import Path, Tree
from anybatch._exact import BATCH, batch_axis
from anybatch.torch._exact._internals import DispatchMode, written_by
from anybatch.torch._exact._nested import (
    Arguments,
    leaves_with_paths,
    map_nested,
    open_objects,
    tensor_leaves,
)
from anybatch.torch._exact._stand_ins import alias_of
from anybatch.torch._exact._tensor_traits import address_of
from anybatch.torch._exact._tracing import TorchTrace, random_state_restored

BatchAxes = dict[Path, int | None]
"""The batch axis of each tensor in an output, or None for a tensor without one."""


def may_have_batch_axis(outputs: Sequence[Tree]) -> bool:
    """Whether some tensor has an axis of length 1 in every one of these samples' outputs."""
    unit_axes: dict[Path, set[int]] = {}
    for output in outputs:
        for path, leaf in leaves_with_paths(output):
            if isinstance(leaf, Tensor):
                found = {axis for axis, length in enumerate(leaf.shape) if length == 1}
                unit_axes[path] = unit_axes.get(path, found) & found
    return any(unit_axes.values())


def probe_batch_axes(
    function: Callable[..., Tree],
    arguments: Arguments,
    input_axes: Sequence[int | None],
    output: Tree,
    device: torch.device,
    module: nn.Module | None = None,
) -> BatchAxes | None:
    """The batch axes of `output`, given those of the tensors in `arguments`. None if two samples make it fail.

    `module` is the one that `function` runs. It may have state, and may need the gradients of its activations.
    """
    remaining_axes = iter(input_axes)

    def double(leaf: object) -> object:
        if leaf is BATCH:
            return 2
        if not isinstance(leaf, Tensor):
            return leaf
        axis = next(remaining_axes)
        if axis is None:
            return leaf.clone()
        return torch.cat([leaf, leaf], axis)

    try:
        protection = torch.no_grad() if module is None else _tensors_restored(module)
        with protection, random_state_restored(device):
            args, kwargs = map_nested(double, arguments)
            doubled = dict(leaves_with_paths(open_objects(function(*args, **kwargs))))
    except Exception:
        return None
    axes: BatchAxes = {}
    for path, leaf in leaves_with_paths(output):
        if isinstance(leaf, Tensor):
            axes[path] = _axis_that_doubled(leaf.shape, getattr(doubled.get(path), "shape", ()))
    return axes


def _axis_that_doubled(shape: Sequence[int], doubled_shape: Sequence[int]) -> int | None:
    lengths = list(zip(shape, doubled_shape))
    if len(lengths) == len(shape) and (1, 2) in lengths:
        return lengths.index((1, 2))
    return None


def tracked_axes(output: Tree, trace: TorchTrace) -> BatchAxes:
    """The batch axis of each tensor, as far as the rules have tracked it."""
    axes: BatchAxes = {}
    for path, leaf in leaves_with_paths(output):
        if not isinstance(leaf, Tensor):
            continue
        alias = alias_of(leaf, trace)
        if alias is None:
            axes[path] = leading_unit_axis(leaf)
        else:
            axes[path] = batch_axis(alias.variable.spec.shape)
    return axes


def leading_unit_axis(tensor: Tensor) -> int | None:
    """0 if the first axis of a real tensor has length 1, and so may be the batch axis."""
    return 0 if tensor.shape[:1] == (1,) else None


@contextmanager
def _tensors_restored(model: nn.Module) -> Iterator[None]:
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
    recorder = _WriteRecorder()
    try:
        with recorder:
            yield
    finally:
        for storage, before in recorder.saved.values():
            if storage.nbytes() == before.nbytes():
                storage.copy_(before)
        for module, name, tensor, data in held:
            if getattr(module, name, None) is not tensor:
                setattr(module, name, tensor)
            if address_of(tensor) != address_of(data):
                tensor.data = data


class _WriteRecorder(DispatchMode):
    """Copies memory before the first write to it, unless it was made here. Weights that are only read cost nothing."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.saved: dict[int, tuple[UntypedStorage, UntypedStorage]] = {}
        self._created: set[int] = set()

    def __torch_dispatch__(
        self,
        func: Callable[..., Tree],
        types: Sequence[type],
        args: tuple[Tree, ...] = (),
        kwargs: dict[str, Tree] | None = None,
    ) -> Tree:
        kwargs = kwargs or {}
        for address, tensor in _by_address(written_by(func, args, kwargs)).items():
            if address not in self._created and address not in self.saved:
                self.saved[address] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        result = func(*args, **kwargs)
        self._created |= _by_address(result).keys() - _by_address((args, kwargs)).keys()
        return result


def _by_address(values: Tree) -> dict[int, Tensor]:
    tensors = {address_of(leaf): leaf for leaf in tensor_leaves(values)}
    tensors.pop(0, None)
    return tensors
