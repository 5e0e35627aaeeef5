"""Calling a model of any framework on samples: what its arguments are, and which mode it runs in."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from anybatch._core._paths import PathSpec, parse_path
from anybatch._core._tree import Tree, get_field

InputSelector = PathSpec | Callable[[Tree], Tree] | None
"""The part of a sample that the model gets: a path, a function of the sample, or None for all of it."""


def read_inputs(samples: Any, inputs: InputSelector) -> Iterator[Tree]:
    """The model's input from each sample of a dataset or an iterable."""
    is_collection = isinstance(samples, Iterable) or hasattr(samples, "__len__")
    if isinstance(samples, (Mapping, str)) or not is_collection:
        raise TypeError(
            f"samples must be a dataset, a list or an iterable of samples; got {type(samples).__name__}."
        )
    if not isinstance(samples, Iterable):
        # Paddle's datasets have an `__iter__` only if they are streams, and need not raise IndexError at the end.
        samples = map(samples.__getitem__, range(len(samples)))
    stream: Iterator[Tree] = iter(samples)
    if inputs is None:
        return stream
    if callable(inputs):
        return map(inputs, stream)
    path = parse_path(inputs)
    return (get_field(sample, path) for sample in stream)


def uncompiled(model: object) -> Any:
    """The module inside the wrapper of `torch.compile`, or else the model itself.

    The attribute is private in PyTorch 2.14. Without it the wrapper is used, as any other model is:
    test_a_compiled_model_is_unwrapped.
    """
    return getattr(model, "_orig_mod", model)


def owner_of(model: object) -> Any:
    """The model behind a method or a `functools.partial`, or else the model itself."""
    while isinstance(model, partial):
        model = model.func
    return getattr(model, "__self__", model)


def forward_of(model: object) -> Any:
    """The function that gets the arguments of a call."""
    model = uncompiled(model)
    return getattr(model, "forward", None) or getattr(model, "call", model)


def signature_of(model: object) -> inspect.Signature:
    """What a model takes. Anything, if it does not say."""
    function = forward_of(model)
    if isinstance(model, partial):
        # A module's own signature is that of `__call__`, which takes anything.
        function = partial(forward_of(model.func), *model.args, **model.keywords)
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)


def argument_binder(model: object) -> Callable[[Tree], tuple[tuple[Any, ...], dict[str, Any]]]:
    """A function from an input to the model's arguments.

    A tuple becomes positional arguments and a dict keyword arguments, if the model's signature takes them so.
    """
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"Expected a model, or a function of a batch; got {model!r:.80}.")
    signature = signature_of(model)
    may_be_keras = not hasattr(owner_of(model), "forward")

    def arguments(value: Tree) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = (), {}
        if isinstance(value, Mapping):
            kwargs = dict(value)
        elif isinstance(value, (tuple, list)):
            args = tuple(value)
        else:
            return (value,), {}
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            return (value,), {}
        # A Keras model takes all of its inputs as one argument, and `training` after it.
        if may_be_keras and "training" in bound.arguments:
            return (value,), {}
        return args, kwargs

    return arguments


def _modules_of(model: object) -> list[Any]:
    """A model that has a training mode, followed by every module or layer inside it."""
    if not hasattr(model, "eval"):
        return []
    if hasattr(model, "sublayers"):
        return list(model.sublayers(include_self=True))
    if hasattr(model, "modules"):
        return list(model.modules())
    return []


@contextmanager
def evaluating(model: object) -> Iterator[None]:
    """Put a PyTorch or Paddle model, or the owner of a method, in evaluation mode, and then back as it was."""
    owner = owner_of(model)
    modules = _modules_of(owner)
    modes = [module.training for module in modules]
    if not any(modes):
        yield
        return
    owner.eval()
    try:
        yield
    finally:
        if modes[0]:
            owner.train()
        for module, mode in zip(modules, modes):
            module.training = mode
