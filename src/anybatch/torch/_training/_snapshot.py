"""Putting back everything that trial steps change.

A trial step of `fit_budget` is a real training step, so it updates weights, buffers and optimisers. `TrainingSnapshot`
copies those to the host beforehand, and afterwards writes the values back into the very same objects.

A step also adds to the gradient of tensors that nobody told us of, such as a learnt temperature. Left there, that
would go into the first real update. To find those leaves by watching the step, we would have to run it under a
mode, and `torch.compile` would then compile the model once for the trials and again for training. So the leaves are
looked up in the garbage collector's list before the trials. Only gradients that changed are put back.
"""

import copy
import gc
import weakref
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from anybatch._core import Tree, preserved_random_state
from anybatch.torch._edits import version_of
from anybatch.torch._training._meters import uncounted
from anybatch.torch._training._modules import SavedBuffers, all_modules


class Stateful(Protocol):
    """A scheduler, a scaler or a module."""

    def state_dict(self) -> Tree: ...

    def load_state_dict(self, state: Tree, /) -> object: ...


Preservable = Stateful | torch.Generator | torch.Tensor


class _HostCopy:
    """A value's contents on the host, where they do not count against the memory being measured."""

    def __init__(self, value: Tree) -> None:
        self.value = value
        self.contents: Tree
        if isinstance(value, torch.Tensor):
            self.contents = value.detach().to("cpu", copy=True)
        elif isinstance(value, dict):
            self.contents = {key: _HostCopy(item) for key, item in value.items()}
        elif isinstance(value, (list, tuple)):
            self.contents = [_HostCopy(item) for item in value]
        else:
            self.contents = copy.deepcopy(value)

    def restore(self) -> Tree:
        """The very object that was copied, as it was then: others may hold references to it."""
        if isinstance(self.value, torch.Tensor):
            with torch.no_grad():
                self.value.copy_(self.contents)
        elif isinstance(self.value, dict):
            self.value.clear()
            self.value.update({key: item.restore() for key, item in self.contents.items()})
        elif isinstance(self.value, (list, tuple)):
            items = [item.restore() for item in self.contents]
            if isinstance(self.value, list):
                self.value[:] = items
        else:
            return self.contents
        return self.value


class TrainingSnapshot:
    """The state of a model and of its optimisers. An optimiser that was not named is saved when it first steps."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.optimizers: list[Optimizer] = []
        self.parameters: dict[torch.Tensor, None] = {}  # An ordered set.
        self._undo = ExitStack()

    @contextmanager
    def restored(self, optimizers: Iterable[Optimizer], others: Iterable[Preservable]) -> Iterator[None]:
        """Put everything back on leaving, even after an error."""
        with preserved_random_state(), self._undo as undo:
            # First, so that it is undone last: an optimiser that was not named shows its parameters only when
            # it steps, and by then they hold a trial's gradient.
            for gradient in _gradients_of_all_leaves(skip=set(self.model.parameters())):
                undo.callback(gradient.restore)
            undo.callback(SavedBuffers(self.model, "cpu").restore)
            for _, module in all_modules(self.model):
                undo.callback(setattr, module, "training", module.training)
            self._save_parameters(self.model.parameters())
            for optimizer in optimizers:
                self._save_optimizer(optimizer)
            for other in others:
                if isinstance(other, torch.Generator):
                    undo.callback(other.set_state, other.get_state())
                elif isinstance(other, torch.Tensor):
                    self._save_parameters([other])
                else:
                    undo.callback(_load, other, _HostCopy(other.state_dict()))
            hook = register_optimizer_step_pre_hook(lambda stepping, *_: self._save_optimizer(stepping))
            undo.enter_context(hook)
            yield

    def _save_parameters(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if parameter not in self.parameters:
                self.parameters[parameter] = None
                # Only the gradient's values are held: the step may free the tensor, as it will in training.
                gradient = None if parameter.grad is None else parameter.grad.to("cpu", copy=True)
                self._undo.callback(_set_gradient, parameter, gradient)
                self._undo.callback(_HostCopy(parameter).restore)

    def _save_optimizer(self, optimizer: Optimizer) -> None:
        if any(optimizer is known for known in self.optimizers):
            return
        self.optimizers.append(optimizer)
        with uncounted():
            self._undo.callback(_HostCopy(optimizer.state).restore)
            for group in optimizer.param_groups:
                self._save_parameters(group["params"])
                settings = {key: value for key, value in group.items() if key != "params"}
                self._undo.callback(_set_group, group, _HostCopy(settings))


def _load(owner: Stateful, state: _HostCopy) -> None:
    owner.load_state_dict(state.restore())


def _set_gradient(parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
    parameter.grad = None if gradient is None else gradient.to(parameter.device)


def _set_group(group: dict[str, Tree], settings: _HostCopy) -> None:
    parameters = group["params"]
    group.clear()
    group.update(params=parameters, **settings.restore())


class _LeafGradient:
    """A leaf's gradient as it is now. The references are weak, so that a trial frees what training would."""

    def __init__(self, leaf: torch.Tensor) -> None:
        self.leaf = weakref.ref(leaf)
        self.values: torch.Tensor | None = None
        if leaf.grad is not None:
            self.values = leaf.grad.detach().to("cpu", copy=True)
            self.original = weakref.ref(leaf.grad)
            self.version = version_of(leaf.grad)

    def restore(self) -> None:
        leaf = self.leaf()
        if leaf is None:
            return
        now = leaf.grad
        if self.values is None:
            if now is not None:
                leaf.grad = None
        elif now is None or now is not self.original() or version_of(now) != self.version:
            leaf.grad = self.values.to(leaf.device)


def _gradients_of_all_leaves(skip: Container[torch.Tensor]) -> list[_LeafGradient]:
    gradients = []
    for candidate in gc.get_objects():
        # `isinstance` would ask each object for its `__class__`, which wakes lazy proxies. Other subclasses of
        # Tensor are left alone for a similar reason: tracers leave some behind that run code on any access.
        kind = type(candidate)
        if kind is not torch.Tensor and not issubclass(kind, nn.Parameter):
            continue
        if nn.parameter.is_lazy(candidate) or candidate.is_meta:
            continue
        if candidate.requires_grad and candidate.is_leaf and candidate not in skip:
            gradients.append(_LeafGradient(candidate))
    return gradients
