"""Stand-in tensors, and which of them share memory.

A stand-in has no data. Its `Alias` points to the graph's `Variable` for its current value. A variable never changes,
so an edit in place gives the tensor a new one, and its views and its base must follow:

    y = conv(x)          storage.base = v0
    row = y[:, 0]        row.chain = (getitem,)       row.variable = v1
    row.mul_(2)          row.variable = v2            storage.pending_write = (chain, v2)
    y.sum()              v2 is written back: storage.base = v3, and y has v3

Nothing is written back, and no view is taken again, until the model reads it. So the usual `relu_()` costs nothing.

Whether `reshape` or `contiguous` copies can depend on a sample's sizes. Their result gets a storage of its own, in
one `AliasSet` with the operand's. That is right either way unless the model writes to one and then reads the other.
In that case the module falls back to plain calls.
"""

from collections.abc import Callable
from typing import NamedTuple
from weakref import ref

import torch
from torch import Tensor

from anybatch._core import Tree
from anybatch._exact import Variable
from anybatch.torch._exact._internals import dataless_tensor, is_internal_attribute
from anybatch.torch._exact._nested import Arguments, flatten
from anybatch.torch._exact._stand_ins._sizes import wrap_sizes
from anybatch.torch._exact._tensor_traits import traits_of
from anybatch.torch._exact._tracing import TorchTrace

ALIAS = "_anybatch_alias"
"""The key under which a stand-in's `__dict__` holds its `Alias`."""
_RESHAPES = frozenset(["view", "reshape", "squeeze", "unsqueeze"])
_MAY_SHARE_MEMORY = "overwrites a tensor whose memory it may share with another, depending on the sizes"


class ViewStep(NamedTuple):
    """One step from a storage's base to a view of it."""

    function: Callable[..., Tree]
    name: str
    arguments: Arguments
    """The arguments after the tensor, with formulas in place of sizes."""
    result_index: int
    """Which of the function's results the view is."""
    gradients: bool
    """Whether gradients pass from the view to its base."""
    writable: bool
    """Whether each element of the view is one of the base, and no two are the same one."""


class AliasSet:
    """Storages that may be the same memory."""

    def __init__(self, created_at: int, *, real: bool = False) -> None:
        self.created_at = created_at
        self.writes = 0
        self.real = real
        """Whether a real tensor or a NumPy array is among them, which no write to a stand-in would reach."""


class VirtualStorage:
    """The memory that a stand-in and its views would share if they were real."""

    __slots__ = ("alias_sets", "base", "created_at", "overlaps", "pending_write", "version")

    def __init__(self, base: Variable, created_at: int) -> None:
        self.base = base
        self.created_at = created_at
        self.version = 0
        self.pending_write: tuple[tuple[ViewStep, ...], Variable] | None = None
        """A view's chain and new value, which `base` does not show yet."""
        self.alias_sets: dict[AliasSet, int] = {}
        """For each set that it belongs to, how many of the set's writes its value is known to reflect."""
        self.overlaps = False
        """Whether several of its elements may be the same memory, as after `expand`."""


class Alias:
    """What a stand-in stands for: a chain of views of a storage, and the variable for its value."""

    __slots__ = ("chain", "created_at", "storage", "trace", "variable", "version")

    def __init__(
        self, trace: TorchTrace, variable: Variable, storage: VirtualStorage, chain: tuple[ViewStep, ...]
    ) -> None:
        self.trace = trace
        self.variable = variable
        self.storage = storage
        self.chain = chain
        self.version = storage.version
        """The version of the storage for which `variable` is right."""
        self.created_at = len(trace.stand_ins)


def alias_of(tensor: Tensor, trace: TorchTrace) -> Alias | None:
    """What a tensor stands for, or None if it is no stand-in of this trace."""
    alias: Alias | None = tensor.__dict__.get(ALIAS)
    return alias if alias is not None and alias.trace is trace else None


def make_untracked_stand_in(
    trace: TorchTrace, variable: Variable, base: Alias | None = None, view: ViewStep | None = None
) -> Tensor:
    """A stand-in that `trace.stand_ins` does not list yet."""
    if base is None or view is None:
        alias = Alias(trace, variable, VirtualStorage(variable, len(trace.stand_ins)), ())
    else:
        alias = Alias(trace, variable, base.storage, (*base.chain, view))
    spec = variable.spec
    dtype, _, device = spec.elements
    tensor = dataless_tensor(dtype, device, traits_of(spec).requires_grad, trace.on_dispatch)
    tensor.__dict__[ALIAS] = alias
    return tensor


def make_stand_in(
    trace: TorchTrace, variable: Variable, base: Alias | None = None, view: ViewStep | None = None
) -> Tensor:
    """A tensor for the model to hold: with memory of its own, or a view of `base`."""
    tensor = make_untracked_stand_in(trace, variable, base, view)
    trace.stand_ins.append(ref(tensor))
    return tensor


def rebind(tensor: Tensor, other: Tensor) -> None:
    """Make a stand-in stand for what another does, as after `unsqueeze_`."""
    old, new = tensor.__dict__[ALIAS], other.__dict__[ALIAS]
    old.trace.record_write(old.created_at)
    new.created_at = old.created_at
    tensor.__dict__[ALIAS] = new


def alias_sets_of(alias: Alias) -> list[AliasSet]:
    """The alias sets of a stand-in's storage. One is created if it has none."""
    storage = alias.storage
    if not storage.alias_sets:
        storage.alias_sets[AliasSet(storage.created_at)] = 0
    return list(storage.alias_sets)


def may_share(tensor: Tensor, alias_sets: list[AliasSet], *, overlaps: bool = False) -> None:
    """Record that a new stand-in may be the same memory as the members of these sets."""
    storage = tensor.__dict__[ALIAS].storage
    storage.overlaps |= overlaps
    for alias_set in alias_sets:
        storage.alias_sets[alias_set] = alias_set.writes


def may_overlap(alias: Alias) -> bool:
    return alias.storage.overlaps or not all(view.writable for view in alias.chain)


def read_variable(alias: Alias) -> Variable:
    """The variable for the tensor's current value, which reflects all writes to its storage."""
    storage, trace = alias.storage, alias.trace
    for alias_set, writes in storage.alias_sets.items():
        if writes != alias_set.writes:
            trace.fall_back_module(_MAY_SHARE_MEMORY, since=alias_set.created_at, needs_strides=True)
    if alias.version != storage.version:
        _write_back(trace, storage)
        with trace.as_model_code():
            alias.variable = _variable_of(_replay_views(make_stand_in(trace, storage.base), alias.chain)[-1])
        alias.version = storage.version
        # The new variable serves only the samples that are running now.
        trace.record_write(alias.created_at)
    return alias.variable


def write_variable(alias: Alias, variable: Variable) -> None:
    """Give the tensor a new value, which its views and its base will see."""
    storage, trace = alias.storage, alias.trace
    trace.record_write(storage.created_at)
    for alias_set in storage.alias_sets:
        trace.record_write(alias_set.created_at)
        if alias_set.real:
            trace.fall_back_module(
                "overwrites a slice of a tensor that all samples share", needs_strides=True
            )
        alias_set.writes += 1
        storage.alias_sets[alias_set] = alias_set.writes
    if may_overlap(alias):
        trace.fall_back_module("overwrites a view whose elements may overlap", needs_strides=True)
    is_hidden_from_autograd = not (torch.is_grad_enabled() and all(view.gradients for view in alias.chain))
    if is_hidden_from_autograd and (_needs_gradient(storage.base) or _needs_gradient(variable)):
        trace.fall_back_module("overwrites a tensor behind autograd's back")
    if storage.pending_write is not None and storage.pending_write[0] is not alias.chain:
        _write_back(trace, storage)
    if not alias.chain:
        storage.base = variable
    elif not may_overlap(alias):
        storage.pending_write = alias.chain, variable
    storage.version += 1
    alias.variable, alias.version = variable, storage.version


def _needs_gradient(variable: Variable) -> bool:
    return traits_of(variable.spec).requires_grad


def _variable_of(tensor: Tensor) -> Variable:
    variable: Variable = tensor.__dict__[ALIAS].variable
    return variable


def _replay_views(base: Tensor, chain: tuple[ViewStep, ...]) -> list[Tensor]:
    """The base, and each view along the chain. This is model code."""
    trace = base.__dict__[ALIAS].trace
    tensors = [base]
    for view in chain:
        with torch.set_grad_enabled(view.gradients):
            tensors.append(_take_view(tensors[-1], view, trace))
    return tensors


def _take_view(tensor: Tensor, view: ViewStep, trace: TorchTrace) -> Tensor:
    args, kwargs = wrap_sizes(view.arguments, trace)
    results: list[Tensor] = flatten(view.function(tensor, *args, **kwargs))
    return results[view.result_index]


def _write_back(trace: TorchTrace, storage: VirtualStorage) -> None:
    """Apply the pending write of a view to the storage's base."""
    if storage.pending_write is None:
        return
    chain, variable = storage.pending_write
    storage.pending_write = None
    trace.record_write(storage.created_at)
    gradients = _needs_gradient(storage.base) or _needs_gradient(variable)
    with trace.as_model_code(), torch.inference_mode(False), torch.set_grad_enabled(gradients):
        part = make_stand_in(trace, variable)
        wholes = _replay_views(make_stand_in(trace, storage.base), chain[:-1])
        for whole, view in zip(wholes[::-1], chain[::-1]):
            part = _with_view_replaced(whole, view, part, trace)
        storage.base = _variable_of(part)


def _with_view_replaced(whole: Tensor, view: ViewStep, part: Tensor, trace: TorchTrace) -> Tensor:
    """A copy of `whole` with the values of `part` where the view shows it. This is model code."""
    if view.name in _RESHAPES:
        return part.reshape(whole.shape)
    if view.name == "__getitem__":
        args, _ = view.arguments
        edited = whole.clone()
        edited[wrap_sizes(args[0], trace)] = part
        return edited
    # For any other view, take the same view of the elements' positions, and write to those.
    positions = torch.arange(whole.numel(), device=whole.device).view(whole.shape)
    viewed_positions = _take_view(positions, view, trace)
    return whole.reshape(-1).scatter(0, viewed_positions.reshape(-1), part.reshape(-1)).view(whole.shape)


def own_attributes(tensor: Tensor) -> dict[str, object]:
    """The attributes that the model has set on a tensor."""
    attributes = {}
    for name, value in vars(tensor).items():
        if name != ALIAS and not is_internal_attribute(name):
            attributes[name] = value
    return attributes
