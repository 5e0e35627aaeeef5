"""Putting back everything that trial steps change."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from anybatch._core import preserved_random_state
from anybatch.torch._training._gradients import Buffers
from anybatch.torch._training._meters import uncounted
from anybatch.torch._training._modules import all_modules
from anybatch.torch._training._stray_gradients import preserved_gradients


class _Copy:
    """A value's contents on the host, where they do not count against the memory being measured."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.contents: Any
        if isinstance(value, torch.Tensor):
            self.contents = value.detach().to("cpu", copy=True)
        elif isinstance(value, dict):
            self.contents = {key: _Copy(item) for key, item in value.items()}
        elif isinstance(value, (list, tuple)):
            self.contents = [_Copy(item) for item in value]
        else:
            self.contents = copy.deepcopy(value)

    def restore(self) -> Any:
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


class Snapshot:
    """The state of a model and of its optimisers. One that was not named is saved when it first steps."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.optimizers: list[Optimizer] = []
        self.parameters: dict[torch.Tensor, None] = {}
        self._undo = ExitStack()

    @contextmanager
    def restored(self, optimizers: Iterable[Optimizer], others: Iterable[Any]) -> Iterator[None]:
        with preserved_random_state(), self._undo as undo:
            # First, so that it is undone last: an optimiser that was not named shows its parameters only when
            # it steps, and by then they hold a trial's gradient.
            undo.enter_context(preserved_gradients(skip=set(self.model.parameters())))
            undo.callback(Buffers(self.model, "cpu").restore)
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
                    undo.callback(_load, other, _Copy(other.state_dict()))
            undo.enter_context(
                register_optimizer_step_pre_hook(lambda stepping, *_: self._save_optimizer(stepping))
            )
            yield

    def _save_parameters(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if parameter not in self.parameters:
                self.parameters[parameter] = None
                # Only the gradient's values are held: the step may free the tensor, as it will in training.
                gradient = None if parameter.grad is None else parameter.grad.to("cpu", copy=True)
                self._undo.callback(_set_gradient, parameter, gradient)
                self._undo.callback(_Copy(parameter).restore)

    def _save_optimizer(self, optimizer: Optimizer) -> None:
        if any(optimizer is known for known in self.optimizers):
            return
        self.optimizers.append(optimizer)
        with uncounted():
            self._undo.callback(_Copy(optimizer.state).restore)
            for group in optimizer.param_groups:
                self._save_parameters(group["params"])
                settings = {key: value for key, value in group.items() if key != "params"}
                self._undo.callback(_set_group, group, _Copy(settings))


def _load(owner: Any, state: _Copy) -> None:
    owner.load_state_dict(state.restore())


def _set_gradient(parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
    parameter.grad = None if gradient is None else gradient.to(parameter.device)


def _set_group(group: dict[str, Any], settings: _Copy) -> None:
    parameters = group["params"]
    group.clear()
    group.update(params=parameters, **settings.restore())
