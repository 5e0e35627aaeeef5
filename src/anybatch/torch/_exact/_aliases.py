"""The tensors that the model holds, and which of them share memory.

A `Variable` never changes, so an edit in place gives a tensor a new one, and its views must follow:

    y = conv(x)          storage.base = v0
    row = y[:, 0]        row.chain = (getitem,)       row.variable = v1
    row.mul_(2)          row.variable = v2            storage.unwritten = (chain, v2)
    y.sum()              v2 is written back: storage.base = v3, and y has v3

Nothing is written back or taken again until the model reads it, so the usual `relu_()` costs nothing.

Whether `reshape` or `contiguous` copies can depend on a sample's sizes. Their result gets a storage of its own, in
one `Family` with the operand's. That is right either way unless the model writes to one and then reads the other,
and then the samples run as plain calls.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from anybatch._exact import Variable
from anybatch.torch._exact._backend import traits_of
from anybatch.torch._exact._internals import dataless_tensor
from anybatch.torch._exact._nested import flatten, map_nested
from anybatch.torch._exact._size_stand_ins import expose
from anybatch.torch._exact._trace import Trace

ALIAS = "_anybatch_alias"
_RESHAPES = frozenset(["view", "reshape", "squeeze", "unsqueeze"])
_UNSURE = "overwrites a tensor whose memory it may share with another, depending on the sizes"


class View(NamedTuple):
    """One step from a storage's base to a view of it."""

    function: Callable[..., Any]
    name: str
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    """Those after the tensor, with formulas in place of sizes."""
    place: int
    """Which of the function's results it is."""
    gradients: bool
    """Whether gradients pass from the view to its base."""
    writable: bool
    """Whether each element of the view is one of the base, and no two are the same one."""


class Family:
    """Storages that may be one and the same memory."""

    def __init__(self, born: int, *, real: bool = False) -> None:
        self.born, self.writes = born, 0
        self.real = real
        """Whether a real tensor or a NumPy array is among them, which no write to a stand-in would reach."""


class Storage:
    __slots__ = ("base", "born", "families", "overlaps", "unwritten", "version")

    def __init__(self, base: Variable, born: int) -> None:
        self.base, self.born, self.version = base, born, 0
        self.unwritten: tuple[tuple[View, ...], Variable] | None = None
        self.families: dict[Family, int] = {}
        """For each, how many of its writes this storage is known to be right after."""
        self.overlaps = False


class Alias:
    """What a stand-in stands for."""

    __slots__ = ("born", "chain", "storage", "trace", "variable", "version")

    def __init__(self, trace: Trace, variable: Variable, storage: Storage, chain: tuple[View, ...]) -> None:
        self.trace, self.variable, self.storage, self.chain = trace, variable, storage, chain
        self.version, self.born = storage.version, len(trace.issued)


def alias_of(tensor: Tensor, trace: Trace) -> Alias | None:
    alias: Alias | None = tensor.__dict__.get(ALIAS)
    return alias if alias is not None and alias.trace is trace else None


def unissued(trace: Trace, variable: Variable, base: Alias | None = None, view: View | None = None) -> Tensor:
    """A stand-in that the trace does not list yet."""
    if base is None or view is None:
        alias = Alias(trace, variable, Storage(variable, len(trace.issued)), ())
    else:
        alias = Alias(trace, variable, base.storage, (*base.chain, view))
    spec = variable.spec
    dtype, _, device = spec.elements
    tensor = dataless_tensor(dtype, device, traits_of(spec).requires_grad, trace.on_dispatch)
    tensor.__dict__[ALIAS] = alias
    return tensor


def stand_in(trace: Trace, variable: Variable, base: Alias | None = None, view: View | None = None) -> Tensor:
    """A tensor for the model to hold: with memory of its own, or a view of `base`."""
    tensor = unissued(trace, variable, base, view)
    trace.issued.append(ref(tensor))
    return tensor


def rebind(tensor: Tensor, other: Tensor) -> None:
    """Have a stand-in stand for what another does, as after `unsqueeze_`."""
    old, new = tensor.__dict__[ALIAS], other.__dict__[ALIAS]
    old.trace.wrote(old.born)
    tensor.__dict__[ALIAS], new.born = new, old.born


def families_of(alias: Alias) -> list[Family]:
    storage = alias.storage
    if not storage.families:
        storage.families[Family(storage.born)] = 0
    return list(storage.families)


def may_share(tensor: Tensor, families: list[Family], *, overlaps: bool = False) -> None:
    """Say that a new stand-in may be the same memory as the members of these families."""
    storage = tensor.__dict__[ALIAS].storage
    storage.overlaps |= overlaps
    for family in families:
        storage.families[family] = family.writes


def may_overlap(alias: Alias) -> bool:
    return alias.storage.overlaps or not all(view.writable for view in alias.chain)


def read(alias: Alias) -> Variable:
    """What the tensor holds now."""
    storage, trace = alias.storage, alias.trace
    for family, writes in storage.families.items():
        if writes != family.writes:
            trace.give_up(_UNSURE, since=family.born, needs_strides=True)
    if alias.version != storage.version:
        _write_back(trace, storage)
        with trace.as_model_code():
            alias.variable = _variable(_along(stand_in(trace, storage.base), alias.chain)[-1])
        alias.version = storage.version
        # The new variable serves only the samples that are running now.
        trace.wrote(alias.born)
    return alias.variable


def write(alias: Alias, variable: Variable) -> None:
    """Give the tensor a new value, which its views and its base will see."""
    storage, trace = alias.storage, alias.trace
    trace.wrote(storage.born)
    for family in storage.families:
        trace.wrote(family.born)
        if family.real:
            trace.give_up("overwrites a slice of a tensor that all samples share", needs_strides=True)
        family.writes += 1
        storage.families[family] = family.writes
    if may_overlap(alias):
        trace.give_up("overwrites a view whose elements may overlap", needs_strides=True)
    is_unseen = not (torch.is_grad_enabled() and all(view.gradients for view in alias.chain))
    if is_unseen and (_needs_gradient(storage.base) or _needs_gradient(variable)):
        trace.give_up("overwrites a tensor behind autograd's back")
    if storage.unwritten is not None and storage.unwritten[0] is not alias.chain:
        _write_back(trace, storage)
    if not alias.chain:
        storage.base = variable
    elif not may_overlap(alias):
        storage.unwritten = alias.chain, variable
    storage.version += 1
    alias.variable, alias.version = variable, storage.version


def _needs_gradient(variable: Variable) -> bool:
    return traits_of(variable.spec).requires_grad


def _variable(tensor: Tensor) -> Variable:
    variable: Variable = tensor.__dict__[ALIAS].variable
    return variable


def _along(base: Tensor, chain: tuple[View, ...]) -> list[Tensor]:
    """The base, and each view on the way."""
    trace, tensors = base.__dict__[ALIAS].trace, [base]
    for view in chain:
        args, kwargs = map_nested(lambda leaf: expose(leaf, trace), view.arguments)
        with torch.set_grad_enabled(view.gradients):
            tensors.append(flatten(view.function(tensors[-1], *args, **kwargs))[view.place])
    return tensors


def _write_back(trace: Trace, storage: Storage) -> None:
    if storage.unwritten is None:
        return
    (chain, variable), storage.unwritten = storage.unwritten, None
    trace.wrote(storage.born)
    gradients = _needs_gradient(storage.base) or _needs_gradient(variable)
    with trace.as_model_code(), torch.inference_mode(False), torch.set_grad_enabled(gradients):
        part = stand_in(trace, variable)
        wholes = _along(stand_in(trace, storage.base), chain[:-1])
        for whole, view in zip(wholes[::-1], chain[::-1]):
            part = _with_part(whole, view, part, trace)
        storage.base = _variable(part)


def _with_part(whole: Tensor, view: View, part: Tensor, trace: Trace) -> Tensor:
    """`whole` with other values where a view shows it. This is model code."""
    if view.name in _RESHAPES:
        return part.reshape(whole.shape)
    if view.name == "__getitem__":
        edited = whole.clone()
        edited[map_nested(lambda leaf: expose(leaf, trace), view.arguments[0][0])] = part
        return edited
    # For any other view: take the same view of the elements' positions, and write there.
    positions = torch.arange(whole.numel(), device=whole.device).view(whole.shape)
    args, kwargs = map_nested(lambda leaf: expose(leaf, trace), view.arguments)
    chosen = flatten(view.function(positions, *args, **kwargs))[view.place]
    return whole.reshape(-1).scatter(0, chosen.reshape(-1), part.reshape(-1)).view(whole.shape)
