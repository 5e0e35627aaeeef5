"""`exact`: the module that stands in for a model."""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from anybatch._models import uncompiled
from anybatch.torch._exact import _families  # noqa: F401
from anybatch.torch._exact._inputs import Inputs
from anybatch.torch._exact._outputs import join, split
from anybatch.torch._exact._runner import Job, Runner, drive


def exact(model: Callable[..., Any], *, strict: bool = False, with_sizes: bool = False) -> "Exact":
    """Make a model give each sample of a padded batch the result that it would give that sample alone.

    Call the result with the model's arguments and then `sizes`. Each tensor is `[B, ...]`, padded at the end of
    its axes with anything, and its sizes are `[B, ndim]`: the shape of each sample before padding. For several
    inputs give a tuple of sizes, or the mapping that `Collate` makes. The outputs are padded with zeros.

    In training, BatchNorm takes its statistics over the real elements of the whole batch, and dropout draws
    other random numbers than a loop would.

    Args:
        model: A module or a function of tensors. It is not changed, and the result shares its parameters.
        strict: Raise where some of the model would run one sample at a time, rather than warn.
        with_sizes: Return `(outputs, sizes)`, where `sizes` maps each output's path to its samples' shapes.

    Examples:
        >>> import torch
        >>> from anybatch.torch import exact
        >>> model = torch.nn.Sequential(torch.nn.Conv1d(1, 4, 3, padding=1), torch.nn.AdaptiveAvgPool1d(1))
        >>> batch, sizes = torch.randn(2, 1, 9), [(1, 9), (1, 4)]
        >>> outputs = exact(model)(batch, sizes)
        >>> torch.allclose(outputs[1:], model(batch[1:, :, :4]), atol=1e-6)
        True
    """
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"exact takes a model, such as an nn.Module; got {model!r:.80}.")
    if isinstance(model, Exact):
        model = model._outer
    if isinstance(model, nn.DataParallel):
        raise TypeError("exact does not run under DataParallel. Use DistributedDataParallel(exact(model)).")
    return Exact(model if isinstance(model, nn.Module) else _Function(model), strict, with_sizes)


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.owner = getattr(function, "__self__", None)
        self.training = getattr(self.owner, "training", True)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Exact(nn.Module):
    """A model that takes padded batches. Its parameters, buffers and submodules are the model's, by the same names."""

    _outer: nn.Module
    _inner: "Exact | None"

    def __init__(self, model: nn.Module, strict: bool, with_sizes: bool) -> None:
        super().__init__()
        tables = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "training")
        plain = uncompiled(model)
        inner = (
            Exact(plain.module, strict, with_sizes) if isinstance(plain, DistributedDataParallel) else None
        )
        vars(self).update(
            {name: vars(model)[name] for name in tables if name in vars(model)}, _outer=model, _inner=inner
        )
        # A compiled model is recorded in its original form, and the replay is compiled in its place.
        self._runner: Runner = inner._runner if inner else Runner(plain, strict)
        self._with_sizes = with_sizes

    @property
    def fallbacks(self) -> tuple[str, ...]:
        """What did not run on the whole batch in the last call, and why."""
        return self._runner.fallbacks

    @property
    def _anybatch_wrapped(self) -> nn.Module:
        """The model, which `modules()` does not list. `accumulate` and `fit_budget` look for DDP here."""
        return self._outer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's usual output for the batch."""
        if self._inner is not None:
            return self._distributed(self._inner, args, kwargs)
        return self._call(self._joined, args, kwargs)

    def per_sample(self, *args: Any, **kwargs: Any) -> list[Any]:
        """For the same arguments, a list of what the model returns for each sample as a batch of one."""
        if self._inner is not None:
            outputs: list[Any] = self._distributed(_Function(self._inner.per_sample), args, kwargs)
            return outputs
        return list(self._call(split, args, kwargs).values())

    def train(self, mode: bool = True) -> "Exact":
        self._outer.train(mode)
        self.training = mode
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._outer.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._outer.load_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> "Exact":
        self._outer._apply(*args, **kwargs)
        return self

    def _joined(self, parts: Any) -> Any:
        outputs, sizes = join(parts)
        return (outputs, sizes) if self._with_sizes else outputs

    def _call(self, finish: Callable[[Any], Any], args: Any, kwargs: Any) -> Any:
        wrap = (
            None if self._runner.model is self._outer else getattr(self._outer, "dynamo_ctx", torch.compile)
        )
        compiled = wrap is not None or torch.compiler.is_compiling()
        return drive(partial(self._run, finish, args, kwargs, compiled), wrap)

    def _run(
        self, finish: Callable[[Any], Any], args: Any, kwargs: Any, compiled: bool
    ) -> Generator[Job, Any, Any]:
        return finish((yield from self._runner.run(Inputs(args, kwargs), compiled)))

    def _distributed(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Call through the wrapper, which must see each forward pass once to reduce the gradients."""
        model, self._outer.module = self._outer.module, module
        try:
            return self._outer(*args, **kwargs)
        finally:
            self._outer.module = model
