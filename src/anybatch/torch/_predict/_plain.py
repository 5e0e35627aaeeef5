"""Any model: alone as a batch of one, or padded and through `exact`."""

from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from anybatch._backends import backend_of, get_backend
from anybatch._collate import Pad
from anybatch._loader import Collate
from anybatch._models import caller
from anybatch._paths import Path
from anybatch._tree import is_number, map_leaves
from anybatch.torch._exact import exact
from anybatch.torch._exact._module import Exact
from anybatch.torch._exact._nested import PLAIN, refill, walk
from anybatch.torch._predict._subclasses import as_given_to_model, find_subclass, move


class Item(NamedTuple):
    """One sample, ready to run."""

    position: int
    value: Any
    tensors: list[Tensor]
    shapes: list[tuple[int, ...]]
    """The shapes that the model will work on, to plan from."""
    kind: Hashable
    """Samples of one kind differ only in the lengths and values of their tensors."""
    subclass: type | None = None
    """The type of a tensor that would lose something in a batch."""


def device_of(model: Any) -> torch.device | None:
    owner = getattr(model, "__self__", model)
    tensors = chain(owner.parameters(), owner.buffers()) if isinstance(owner, nn.Module) else ()
    return next((tensor.device for tensor in tensors), None)


def as_tensor(value: Any) -> Any:
    """An array, a number or a list of numbers as a tensor. Anything else stays as it is."""
    if isinstance(value, Tensor):
        return value
    if backend := backend_of(value):
        return get_backend("torch").from_numpy(np.array(backend.to_numpy(value)), backend.dtype_name(value))
    numbers = is_number(value) or (isinstance(value, list) and all(map(is_number, value)))
    return torch.tensor(value) if numbers else value


def pad(tensors: Sequence[Tensor], device: torch.device | None) -> tuple[Tensor, Any]:
    """A batch on the device, and its sizes. Which axes may differ is for the model to say."""
    layout = Pad(axes=range(tensors[0].ndim), fill=0)
    batch: Tensor = Collate({"": layout})([tensor.detach() for tensor in tensors])
    return batch.to(device), np.array([tensor.shape for tensor in tensors], np.int64).reshape(
        len(tensors), -1
    )


class Plain:
    """Both methods give what the model returns for a batch of one."""

    WHOLE = True
    """Whether `exact` runs the whole model, so that a caller's wrapper and its recordings can serve."""

    def __init__(self, model: Any, device: torch.device | None) -> None:
        self.model: Any = model._outer if isinstance(model, Exact) else model
        self.device, self._arguments = device, caller(self.model)
        self._fast = model if isinstance(model, Exact) and self.WHOLE else None
        self._axes: dict[Path, int | None] = {}

    def recordings(self) -> dict[int, Any]:
        """What `exact` has recorded so far, by identity."""
        return {} if self._fast is None else self._fast._runner.recordings()

    def fell_back(self) -> bool:
        """Whether `exact` ran some of the last batch one sample at a time."""
        return self._fast is not None and bool(self._fast.fallbacks)

    def prepare(self, position: int, sample: Any) -> Item:
        if type(sample) is Tensor:
            kind = sample.ndim, sample.dtype, sample.device
            return Item(position, sample, [sample], [tuple(sample.shape)], kind)
        value = map_leaves(lambda _, leaf: as_tensor(leaf), sample)
        found = list(walk(value))
        tensors = [as_given_to_model(leaf) for _, leaf in found if isinstance(leaf, Tensor)]
        if not tensors:
            raise TypeError(
                f"Sample {position} is a {type(sample).__name__} with no tensor or array in it. Give the "
                "function that turns a sample into the model's input:\n"
                "  predict(model, samples, inputs=TRANSFORM)"
            )
        kinds = tuple((path, _kind(leaf)) for path, leaf in found)
        shapes = [tuple(tensor.shape) for tensor in tensors]
        subclass = find_subclass(tensors)
        return Item(position, value, tensors, shapes, (kinds, subclass), subclass)

    def alone(self, item: Item) -> Any:
        # Copies, since a model may write to its input.
        args, kwargs = self._holding(item, [move(x[None], self.device, copy=True) for x in item.tensors])
        return self.model(*args, **kwargs)

    def together(self, items: Sequence[Item]) -> list[Any]:
        batches, sizes = zip(*(pad(column, self.device) for column in zip(*(item.tensors for item in items))))
        args, kwargs = self._holding(items[0], batches)
        by_tensor = dict(zip(map(id, batches), sizes))
        tables = {
            path[1:]: by_tensor[id(x)]
            for path, x in walk((args, kwargs))
            if isinstance(x, Tensor) and x.ndim > 1
        }
        if self._fast is None:
            self._fast = exact(self.model)
        return self._fast.per_sample(*args, **kwargs, sizes=tables)

    def unbatch(self, outputs: list[Any]) -> list[Any]:
        """Take out each tensor's batch axis: the first that has length 1 for all of the first samples."""
        found = [list(walk(output)) for output in outputs]
        shapes: dict[Path, list[torch.Size]] = {}
        for path, leaf in chain.from_iterable(found):
            if isinstance(leaf, Tensor) and path not in self._axes:
                shapes.setdefault(path, []).append(leaf.shape)
        for path, seen in shapes.items():
            self._axes[path] = next(
                (axis for axis, lengths in enumerate(zip(*seen)) if {*lengths} == {1}), None
            )

        def squeezed(path: Path, leaf: Any) -> Any:
            axis = self._axes.get(path) if isinstance(leaf, Tensor) else None
            if axis is None or axis >= leaf.ndim or leaf.shape[axis] != 1:
                return leaf
            if find_subclass(leaf) is None:
                return leaf.squeeze(axis)
            # A subclass may tell the two apart: MONAI takes a sample's metadata from a batch's on indexing.
            return leaf[(slice(None),) * axis + (0,)] if axis else leaf[0]

        return [refill(output, [squeezed(*pair) for pair in pairs]) for output, pairs in zip(outputs, found)]

    def _holding(self, item: Item, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if isinstance(item.value, Tensor):
            return (tensors[0],), {}
        supply = iter(tensors)
        leaves = [next(supply) if isinstance(leaf, Tensor) else leaf for _, leaf in walk(item.value)]
        return self._arguments(refill(item.value, leaves))


def _kind(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.ndim, leaf.dtype, leaf.device
    return (type(leaf), leaf) if isinstance(leaf, PLAIN) else id(leaf)
