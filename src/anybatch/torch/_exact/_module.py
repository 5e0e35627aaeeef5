"""`exact`, and the module that it returns.

Pickles name `Exact`, `_wrap` and `_Function` in this module, so they cannot move or change their arguments.
"""

import copy
import inspect
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from anybatch._core import Tree, uncompiled
from anybatch._exact import ROUTES, CostEstimate, PendingCall, RouteName
from anybatch.torch._exact._batch_axis import BatchAxes
from anybatch.torch._exact._inputs import BatchInputs
from anybatch.torch._exact._internals import outside_callers_checkpoint
from anybatch.torch._exact._outputs import Reduction, join_outputs, split_outputs, with_one_loss
from anybatch.torch._exact._runner import BatchResult, Runner, SeenAxes, run_jobs

# The wrapper shares these attributes with the model at every moment. The hooks around a call are its own.
_MODEL_STATE = (
    "_parameters",
    "_buffers",
    "_modules",
    "_non_persistent_buffers_set",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
# Methods that a model may override, so the wrapper calls the model's. The chained ones return the module itself.
_CHAINED = ("eval", "to", "_apply", "requires_grad_")
_FORWARDED = ("state_dict", "load_state_dict", "_load_from_state_dict", "parameters", "named_parameters")
# What Accelerate and the compiler set on a module to change how it is called, and mark their own wrappers with.
_CALL_ATTRIBUTES = frozenset(["forward", "_original_forward", "_compiled_call_impl", "_orig_mod", "_hf_hook"])
_CONTAINER_METHODS = ("__getitem__", "__setitem__", "__delitem__", "__len__", "__iter__", "__contains__")
_seen_axes: "WeakKeyDictionary[Callable[..., Tree], SeenAxes]" = WeakKeyDictionary()


def exact(
    model: Callable[..., Tree],
    *,
    strict: bool = False,
    with_sizes: bool = False,
    loss: Reduction = None,
    route: RouteName = "fastest",
) -> "Exact":
    """Make a model give each sample of a padded batch the result that it would give that sample alone.

    Call the result with the model's arguments and then `sizes`. Each tensor is `[B, ...]`, padded at the end of
    its axes with anything, and its sizes are `[B, ndim]`: the shape of each sample before padding. For several
    inputs give a tuple of sizes, or the mapping that `Collate` makes. The outputs are padded with zeros.

    In training, BatchNorm takes its statistics over the real elements of the whole batch, and dropout draws
    other random numbers than a loop over the samples would.

    Args:
        model: A module or a function of tensors. It is not changed.
        strict: Raise `BatchError` where some of the model would run one sample at a time, rather than warn.
        with_sizes: Return `(outputs, sizes)`, where `sizes` maps each output's path to its samples' shapes.
        loss: `"sum"` or `"mean"` reduces the output's `loss` to one number. Otherwise it has one for each sample.
            Neither is needed where the `Trainer` of Transformers passes `num_items_in_batch`.
        route: How the batch runs. Routes differ only in speed, memory, rounding and the numbers that dropout draws.
            `"padded"` keeps the batch as it came. `"packed"` runs linear layers, norms, activations, embeddings and
            losses on the real positions alone. Its attention uses `varlen_attn` given PyTorch 2.10, an NVIDIA GPU
            from Ampere on, half precision, heads of up to 128 features, and no mask or dropout, and otherwise runs in
            groups of similar length. `"groups"` splits the batch by size. `"fastest"` lets a cost model choose for
            each call, and may also pack within groups. It times nothing, so the same sizes, device type and number
            of threads always take the same route.

    Returns:
        An `Exact` module, which has the model's parameters, attributes and methods.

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
    if loss not in (None, "sum", "mean"):
        raise ValueError(f'loss must be "sum", "mean" or None; got {loss!r}.')
    if route not in ROUTES:
        raise ValueError(f"route must be one of {ROUTES}; got {route!r}.")
    if isinstance(model, Exact):
        model = model._outer
    if isinstance(model, nn.DataParallel):
        raise TypeError("exact does not run under DataParallel. Use DistributedDataParallel(exact(model)).")
    if not isinstance(model, nn.Module):
        model = _Function(model)
    return _wrap(model, strict, with_sizes, loss, route)


class _Function(nn.Module):
    """A function as a module. A bound method brings its owner's parameters and training mode."""

    def __init__(self, function: Callable[..., Tree]) -> None:
        super().__init__()
        self.function = function
        self.owner = getattr(function, "__self__", None)
        self.training = getattr(self.owner, "training", True)

    def forward(self, *args: Tree, **kwargs: Tree) -> Tree:
        return self.function(*args, **kwargs)


class Exact(nn.Module):
    """A model that takes padded batches with their sizes. `exact` returns one; do not construct it yourself.

    Apart from the call, it is the model. It has the model's parameters, `state_dict`, attributes and methods, it passes
    `isinstance` for the model's class, and an attribute that you set on it is set on the model. Methods such as
    `generate` are the model's own, and take no sizes. Forward hooks that you register on it see the whole batch. It can
    be pickled and deep-copied.

    Call it as `fast(*args, sizes)` or `fast(*args, **kwargs, sizes=sizes)` for the model's usual output, with zeros in
    the padding. `per_sample` takes the same arguments, and gives a list with each sample's own output.

    Attributes:
        fallbacks: One sentence for each part of the model that did not run on the whole batch in the last call,
            with the reason. It is empty if everything was batched.

    Examples:
        >>> import torch
        >>> from anybatch.torch import exact
        >>> model = torch.nn.Conv1d(1, 4, 3)
        >>> fast = exact(model)
        >>> batch, sizes = torch.randn(2, 1, 9), [(1, 9), (1, 5)]
        >>> fast(batch, sizes).shape
        torch.Size([2, 4, 7])
        >>> [tuple(output.shape) for output in fast.per_sample(batch, sizes)]
        [(1, 4, 7), (1, 4, 3)]
        >>> fast.fallbacks
        ()
        >>> fast.weight is model.weight and isinstance(fast, torch.nn.Conv1d)
        True
    """

    _outer: nn.Module
    """The model as it was given, which may be compiled or wrapped in DDP."""
    _inner: "Exact | None"
    """If `_outer` is wrapped in DDP, the wrapper of the module inside it."""
    _runner: Runner
    _options: tuple[bool, bool, Reduction, RouteName]
    """The arguments `strict`, `with_sizes`, `loss` and `route`."""

    def __init__(
        self, model: nn.Module, strict: bool, with_sizes: bool, loss: Reduction, route: RouteName
    ) -> None:
        # `__setattr__` forwards to the model, so the wrapper's own attributes go straight into its dict.
        attributes = dict(vars(nn.Module()))
        del attributes["training"]
        for name in _MODEL_STATE:
            if name in vars(model):
                attributes[name] = vars(model)[name]

        # A compiled model is traced in its original form, and the batched operations are compiled in its place.
        original = uncompiled(model)
        if isinstance(original, DistributedDataParallel):
            inner = _wrap(original.module, strict, with_sizes, loss, route)
            runner = inner._runner
        else:
            inner = None
            runner = Runner(original, strict, route)
        options = (strict, with_sizes, loss, route)
        vars(self).update(attributes, _outer=model, _inner=inner, _runner=runner, _options=options)

    @property
    def fallbacks(self) -> tuple[str, ...]:
        """What did not run on the whole batch in the last call, and why."""
        return self._runner.fallbacks

    @property
    def _anybatch_wrapped(self) -> nn.Module:
        """The model, which `modules()` does not list. `accumulate` and `fit_budget` look for DDP here."""
        return self._outer

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The model's class, by which trainers save it. They would peel off a DDP or compiled class instead."""
        return type(self._outer) if self._runner.model is self._outer else type(self)

    def forward(self, *args: Tree, **kwargs: Tree) -> Tree:
        """The model's usual output for the batch, with zeros in the padding.

        It takes the model's arguments, and the sizes either last or as the keyword `sizes`. A tensor without a batch
        axis, such as a loss, gains one in front. With `with_sizes=True` the result is `(outputs, sizes)`.
        """
        if self._inner is not None:
            return self._call_through_ddp(self._inner, args, kwargs)
        return self._call(self._join, args, kwargs, needs_axes=True)

    def per_sample(self, *args: Tree, **kwargs: Tree) -> list[Tree]:
        """A list with the model's output for each sample, as it would be for a batch of one.

        It takes the same arguments as a call, and also serves models whose outputs differ in structure between samples.
        The options `with_sizes` and `loss` do not apply to it.
        """
        if self._inner is not None:
            return list(self._call_through_ddp(_Function(self._inner.per_sample), args, kwargs))
        return list(self._call(_split, args, kwargs, needs_axes=False))

    def __getattr__(self, name: str) -> Any:
        if name in _CALL_ATTRIBUTES or "_outer" not in vars(self):
            raise AttributeError(name)
        return getattr(self._outer, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _CALL_ATTRIBUTES or (name in vars(self) and name not in _MODEL_STATE):
            vars(self)[name] = value
        else:
            setattr(self._outer, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            del vars(self)[name]
        else:
            delattr(self._outer, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(self._outer), "fallbacks", "per_sample"})

    def __repr__(self) -> str:
        return f"exact({self._outer!r})"

    def __reduce_ex__(self, protocol: object) -> tuple[Callable[..., "Exact"], tuple[object, ...]]:
        return _wrap, (self._outer, *self._options)

    def __deepcopy__(self, memo: dict[int, object]) -> "Exact":
        return _wrap(copy.deepcopy(self._outer, memo), *self._options)

    def train(self, mode: bool = True) -> "Exact":
        self._outer.train(mode)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load a pickle of release 0.1.0, which holds the wrapper's attributes. Later ones call `_wrap`."""
        wrapper = _wrap(state["_outer"], state["_runner"].strict, state["_with_sizes"], None)
        vars(self).update(vars(wrapper))
        vars(object)["__class__"].__set__(self, type(wrapper))

    def _join(self, result: BatchResult) -> Tree:
        outputs, sizes = join_outputs(result.parts)
        _, with_sizes, loss, _ = self._options
        outputs = with_one_loss(outputs, loss, result.items, result.inputs)
        if loss is not None or result.items.is_given:
            sizes.pop("loss", None)
        return (outputs, sizes) if with_sizes else outputs

    def _call(
        self,
        finish: Callable[[BatchResult], Tree],
        args: tuple[Tree, ...],
        kwargs: dict[str, Tree],
        *,
        needs_axes: bool,
    ) -> Tree:
        compiler = None
        if self._runner.model is not self._outer:
            compiler = getattr(self._outer, "dynamo_ctx", torch.compile)
        compiled = compiler is not None or torch.compiler.is_compiling()
        return run_jobs(partial(_run, self._runner, finish, args, kwargs, compiled, needs_axes), compiler)

    def _call_through_ddp(self, module: nn.Module, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> Tree:
        """Run `module` inside DDP, which must see each forward pass once to reduce the gradients."""
        model = self._outer.module
        self._outer.module = module
        try:
            return self._outer(*args, **kwargs)
        finally:
            self._outer.module = model


def _forwarded_property(name: str) -> property:
    return property(lambda wrapper: getattr(wrapper._outer, name))


def _forwarded_method(name: str, *, is_chained: bool = False) -> Callable[..., object]:
    def method(self: Exact, /, *args: object, **kwargs: object) -> object:
        result = getattr(self._outer, name)(*args, **kwargs)
        return self if is_chained else result

    method.__name__ = name
    return method


for _name in _MODEL_STATE:
    setattr(Exact, _name, _forwarded_property(_name))
for _name in (*_CHAINED, *_FORWARDED):
    setattr(Exact, _name, _forwarded_method(_name, is_chained=_name in _CHAINED))


def _split(result: BatchResult) -> list[Tree]:
    return split_outputs(result.parts)


def _run(
    runner: Runner,
    finish: Callable[[BatchResult], Tree],
    args: tuple[Tree, ...],
    kwargs: dict[str, Tree],
    compiled: bool,
    needs_axes: bool,
) -> Generator[PendingCall, list[Tensor], Tree]:
    with outside_callers_checkpoint():
        inputs = BatchInputs(args, kwargs)
        result = yield from runner.run(inputs, compiled=compiled, needs_axes=needs_axes)
        return finish(result)


def _wrap(
    model: nn.Module, strict: bool, with_sizes: bool, loss: Reduction, route: RouteName = "fastest"
) -> Exact:
    kind: Any = type(uncompiled(model))
    wrapper: Exact = _wrapper_type(kind)(model, strict, with_sizes, loss, route)
    return wrapper


@lru_cache(maxsize=256)
def _wrapper_type(kind: type[nn.Module]) -> type:
    """`Exact` with what Python looks up on the class: the model's container methods, and its signature.

    Trainers read the signature to choose the columns of a dataset.
    """

    def forward(self: Exact, *args: Tree, **kwargs: Tree) -> Tree:
        return Exact.forward(self, *args, **kwargs)

    with suppress(TypeError, ValueError, AttributeError):
        signature = inspect.signature(kind.forward)
        sizes = inspect.Parameter("sizes", inspect.Parameter.KEYWORD_ONLY, default=None)
        parameters = sorted([*signature.parameters.values(), sizes], key=lambda parameter: parameter.kind)
        forward.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    methods: dict[str, Callable[..., object]] = {"forward": forward}
    for name in _CONTAINER_METHODS:
        if hasattr(kind, name):
            methods[name] = _forwarded_method(name)
    return type("Exact", (Exact,), methods)


def exact_with_known_axes(model: Callable[..., Tree]) -> Exact:
    """A new wrapper that starts with the axes which were ragged in this model's earlier wrappers.

    `predict` makes a wrapper for each run. Without this, a call on one sample would take its sizes for constants, and
    lower the model again for each new size.
    """
    wrapper = exact(model)
    # Not every callable can be a weak key.
    with suppress(TypeError):
        wrapper._runner.seen = _seen_axes.setdefault(model, {})
    return wrapper


def model_of(wrapper: Exact) -> nn.Module:
    return wrapper._outer


def lowerings_made(wrapper: Exact) -> int:
    """How many operations the wrapper has had to lower. A call that adds to this is slower than the next."""
    return wrapper._runner.lowerings


def estimate_of(wrapper: Exact) -> CostEstimate:
    """The cost model's estimate for the wrapper's last call."""
    return wrapper._runner.estimate


def is_strict(wrapper: Exact) -> bool:
    return wrapper._runner.strict


def per_sample_with_axes(
    wrapper: Exact, /, *args: Tree, **kwargs: Tree
) -> tuple[list[Tree], list[BatchAxes]]:
    """What `per_sample` gives, and for each sample the batch axis of each tensor."""
    innermost = wrapper if wrapper._inner is None else wrapper._inner
    found: tuple[list[Tree], list[BatchAxes]] = innermost._call(
        _split_with_axes, args, kwargs, needs_axes=True
    )
    return found


def _split_with_axes(result: BatchResult) -> tuple[list[Tree], list[BatchAxes]]:
    axes_by_row = {}
    for part in result.parts:
        for row in part.rows:
            axes_by_row[row] = part.axes or dict.fromkeys(part.tensor_paths())
    return split_outputs(result.parts), [axes_by_row[row] for row in sorted(axes_by_row)]
