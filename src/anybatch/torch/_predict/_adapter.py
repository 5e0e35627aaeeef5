"""Calling a model for `predict`: on one sample as a batch of one, or on a padded batch through `exact`."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anybatch._collate import Pad
from anybatch._core import Array, BatchError, BatchWarning, Path, Tree, owner_of
from anybatch._exact import CostEstimate, prediction
from anybatch._loader import Collate
from anybatch.torch._exact import (
    IMMUTABLE_TYPES,
    Arguments,
    Exact,
    children_of,
    close_objects,
    estimate_of,
    exact,
    exact_with_known_axes,
    flatten,
    is_strict,
    leaves_with_paths,
    map_nested,
    model_of,
    open_objects,
    per_sample_with_axes,
    tensors_in,
    with_leaves,
)
from anybatch.torch._out_of_memory import is_out_of_memory
from anybatch.torch._predict._arguments import ArgumentReader, as_tensors
from anybatch.torch._predict._axes import Axes, shapes_in, without_batch_axes
from anybatch.torch._predict._items import Item, Kind
from anybatch.torch._predict._subclasses import as_given_to_model, find_subclass, move_tensor


def device_of(model: Callable[..., Tree]) -> torch.device | None:
    """The device of a model's first parameter or buffer, or None if it has neither."""
    owner = owner_of(model)
    if isinstance(owner, nn.Module):
        for tensor in chain(owner.parameters(), owner.buffers()):
            return tensor.device
    return None


def pad_batch(tensors: Sequence[Tensor], device: torch.device | None) -> tuple[Tensor, Array]:
    """A batch on the device, and its sizes. Which axes may differ is for the model to say."""
    layout = Pad(axes=range(tensors[0].ndim), fill=0)
    batch: Tensor = Collate({"": layout})([tensor.detach() for tensor in tensors])
    sizes = np.array([tensor.shape for tensor in tensors], np.int64).reshape(len(tensors), -1)
    return batch.to(device), sizes


class ModelAdapter:
    """Runs samples alone or together, with the same results."""

    def __init__(
        self, model: Callable[..., Tree], device: torch.device | None, keep_batch_axis: bool
    ) -> None:
        self.model: Any = model
        self._wrapper: Exact | None = None
        if isinstance(model, Exact):
            self.model = model_of(model)
            self._wrapper = model
        self.device = device
        self.reader = ArgumentReader(self.model)
        self._keep_batch_axis = keep_batch_axis
        self._adapted_wrappers: dict[Hashable, Exact] = {}
        """The wrappers around an `_ArgumentAdapter`, by the keys of the fields that get no batch axis."""
        self._last_wrapper: Exact | None = None
        self._axes = prediction.KnownAxes()
        self._estimate: CostEstimate | None = None

    def take_estimate(self) -> CostEstimate | None:
        """What the cost model made of the last call through `exact`, if there was one since this was asked."""
        estimate, self._estimate = self._estimate, None
        return estimate

    @property
    def is_strict(self) -> bool:
        return self._wrapper is not None and is_strict(self._wrapper)

    def fallbacks(self) -> tuple[str, ...]:
        """What `exact` ran one sample at a time in the last batch."""
        if self._last_wrapper is None:
            return ()
        return tuple(self._last_wrapper.fallbacks)

    def prepare(self, position: int, sample: Tree) -> Item:
        if type(sample) is Tensor:
            kind = Kind((sample.ndim, sample.dtype, sample.device))
            return Item(position, sample, sample, [sample], [tuple(sample.shape)], kind)
        value, as_given = self.reader.read(position, sample)
        value = as_tensors(value)
        tensors, signature, constants = [], [], []
        for path, leaf in leaves_with_paths(value):
            if isinstance(leaf, Tensor):
                tensors.append(as_given_to_model(leaf))
                signature.append((path, leaf.ndim, leaf.dtype, leaf.device))
            else:
                constants.append((path, prediction.identity_of(leaf, IMMUTABLE_TYPES)))
        if not tensors:
            raise prediction.no_tensor_error(position, sample)
        shapes = [tuple(tensor.shape) for tensor in tensors]
        kind = Kind(tuple(signature), tuple(constants), find_subclass(tensors), as_given)
        return Item(position, sample, value, tensors, shapes, kind)

    def call(self, item: Item) -> Tree:
        """A plain call of the model on a batch of one."""
        # Copies, since a model may write to its input.
        tensors = [move_tensor(tensor[None], self.device, copy=True) for tensor in item.tensors]
        return self._call_model(_with_tensors(item, tensors), item.kind.as_given)

    def track(self, item: Item) -> tuple[Tree, Axes] | None:
        """The output and axes that `exact` gives for the first sample of a kind. None for any other sample."""
        if self._keep_batch_axis or item.kind.subclass is not None or self._axes.has_seen(item.kind):
            return None
        tracked = self._run_tracked(item)
        # That run had copies of these, and the model may be meant to update the sample's own.
        if any(map(_holds_tensors, flatten(item.value))):
            return None
        return tracked

    def unbatch(self, item: Item, output: Tree, axes: Axes | None) -> Tree:
        """A sample's result, from its output as a batch of one. Axes that are not given are found."""
        if self._keep_batch_axis:
            return output
        if axes is None:
            shapes = shapes_in(output)
            self._axes.check(item, shapes)
            axes = self._axes.find(item, shapes)
        if axes is None:
            axes = self._search_axes(item, output)
        return without_batch_axes(output, axes)

    def run_batch(self, items: Sequence[Item]) -> list[tuple[Tree, Axes | None]]:
        """Each sample's output as a batch of one, and its axes if `exact` knows them."""
        kind = items[0].kind
        if not self._keep_batch_axis and not self._axes.is_measured(kind):
            try:
                fast, args, kwargs = self._exact_call(items)
                outputs, axes = per_sample_with_axes(fast, *args, **kwargs)
            except BatchError:
                pass  # If the cause is not an axis, the call below raises it again.
            else:
                self._estimate = estimate_of(fast)
                self._axes.add_tracked(kind, shapes_in(outputs[0]), axes[0])
                return list(zip(outputs, axes))
        fast, args, kwargs = self._exact_call(items)
        outputs = fast.per_sample(*args, **kwargs)
        self._estimate = estimate_of(fast)
        return [(output, None) for output in outputs]

    def _run_tracked(self, item: Item) -> tuple[Tree, Axes] | None:
        """Run one sample through `exact`, with plain tensors. None if that fails."""
        tensors = [tensor.as_subclass(Tensor) for tensor in item.tensors]
        plain = item._replace(value=map_nested(_copy_of_object, item.value), tensors=tensors)
        try:
            with warnings.catch_warnings():
                # A batch of one loses nothing by a fallback.
                warnings.simplefilter("ignore", BatchWarning)
                fast, args, kwargs = self._exact_call([plain])
                outputs, axes = per_sample_with_axes(fast, *args, **kwargs)
        except Exception:
            # If the sample is the cause, the plain call raises the model's own error.
            return None
        self._estimate = estimate_of(fast)
        self._axes.add_tracked(item.kind, shapes_in(outputs[0]), axes[0])
        return outputs[0], axes[0]

    def _search_axes(self, item: Item, output: Tree) -> Axes:
        """The batch axes of a plain call's output: from `exact`, or else from a run on two copies of the sample."""
        if not self._axes.is_measured(item.kind):
            tracked = self._run_tracked(item)
            if tracked is not None and prediction.have_same_form(shapes_in(tracked[0]), shapes_in(output)):
                return tracked[1]
        copies = [move_tensor(tensor[None][[0, 0]], self.device, copy=False) for tensor in item.tensors]
        value = map_nested(_copy_of_object, _with_tensors(item, copies))
        try:
            doubled = self._call_model(value, item.kind.as_given)
        except Exception as error:
            seen = "`exact` cannot follow it, and the model fails on two copies of the sample"
            if is_out_of_memory(error):
                seen = "`exact` cannot follow it, and two copies of the sample do not fit in memory"
            raise prediction.unknown_axis_error(item, (), seen) from error
        return self._axes.add_measured(item, shapes_in(output), shapes_in(doubled))

    def _call_model(self, value: Tree, as_given: tuple[Hashable, ...]) -> Tree:
        if as_given:
            value = dict(value)
            for key in as_given:
                value[key] = map_nested(_only_row, value[key])
        args, kwargs = self.reader.arguments(value)
        return self.model(*args, **kwargs)

    def _exact_call(self, items: Sequence[Item]) -> tuple[Exact, tuple[Tree, ...], dict[str, Tree]]:
        """The wrapper for a batch, and its arguments, with the sizes among them."""
        batches = []
        tables = {}
        for column in zip(*(item.tensors for item in items)):
            batch, table = pad_batch(column, self.device)
            batches.append(batch)
            tables[id(batch)] = table
        value = _with_tensors(items[0], batches)
        as_given = items[0].kind.as_given
        args, kwargs = self.reader.arguments(value)

        # `exact` gives every tensor a batch axis, and keeps the keyword `sizes` for itself.
        if as_given or "sizes" in kwargs:
            args, kwargs = (value,), {}
            if as_given not in self._adapted_wrappers:
                self._adapted_wrappers[as_given] = exact(_ArgumentAdapter(self, as_given))
            self._last_wrapper = self._adapted_wrappers[as_given]
        else:
            if self._wrapper is None:
                self._wrapper = exact_with_known_axes(self.model)
            self._last_wrapper = self._wrapper
        return self._last_wrapper, args, {**kwargs, "sizes": _sizes_by_path((args, kwargs), tables)}


class _ArgumentAdapter(nn.Module):
    """The model, for arguments that `exact` cannot hand to it directly."""

    def __init__(self, adapter: ModelAdapter, as_given: tuple[Hashable, ...]) -> None:
        super().__init__()
        self.training = False
        self.model = owner_of(adapter.model)
        self._call_model = adapter._call_model
        self._as_given = as_given

    def forward(self, value: Tree) -> Tree:
        return self._call_model(value, self._as_given)


def _holds_tensors(leaf: object) -> bool:
    if isinstance(leaf, Tensor):
        return False
    return bool(tensors_in(leaf))


def _copy_of_object(leaf: object) -> object:
    """A copy of an object such as a cache, so that a run which only looks for axes does not advance it."""
    if not _holds_tensors(leaf):
        return leaf
    opened = open_objects(leaf)
    leaves = [inner.clone() if isinstance(inner, Tensor) else inner for inner in flatten(opened)]
    return close_objects(with_leaves(opened, leaves))


def _only_row(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        return leaf[0]
    return leaf


def _with_tensors(item: Item, tensors: Sequence[Tensor]) -> Tree:
    """The item's value with other tensors."""
    if isinstance(item.value, Tensor):
        return tensors[0]
    remaining = iter(tensors)
    return map_nested(lambda leaf: next(remaining) if isinstance(leaf, Tensor) else leaf, item.value)


def _sizes_by_path(arguments: Arguments, tables: Mapping[int, Array]) -> dict[Path, Array | str]:
    """The `sizes` for `exact`. No list has an entry for each sample, even if it is as long as the batch."""
    args, kwargs = arguments
    root: Tree = args[0] if len(args) == 1 else kwargs or args
    sizes: dict[Path, Array | str] = dict.fromkeys(_paths_of_lists(root, ()), "shared")
    for path, leaf in leaves_with_paths(root):
        if isinstance(leaf, Tensor) and leaf.ndim > 1:
            sizes[path] = tables[id(leaf)]
    return sizes


def _paths_of_lists(node: Tree, path: Path) -> Iterator[Path]:
    """The paths of containers, which a walk over the leaves does not give. Empty lists count too."""
    if type(node) is list:
        yield path
    for key, item in (children_of(node) or {}).items():
        yield from _paths_of_lists(item, (*path, key))
