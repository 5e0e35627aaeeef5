"""`exact`: the module that stands in for a model."""

import copy
import inspect
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from anybatch._core import uncompiled
from anybatch._exact import ROUTES, Estimate, Job, RouteName
from anybatch.torch._exact._batch_axis import BatchAxes
from anybatch.torch._exact._inputs import BatchInputs
from anybatch.torch._exact._internals import outside_callers_checkpoint
from anybatch.torch._exact._outputs import Reduction, join_outputs, split_outputs, with_one_loss
from anybatch.torch._exact._runner import BatchResult, Runner, SeenAxes, run_jobs

# These are the model's own at every moment. The hooks around a call are the wrapper's.
_TABLES = (
    *("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"),
    *(
        "_state_dict_hooks",
        "_state_dict_pre_hooks",
        "_load_state_dict_pre_hooks",
        "_load_state_dict_post_hooks",
    ),
)
# What a model may override. The first kind returns the module itself.
_CHAINED = ("eval", "to", "_apply", "requires_grad_")
_FORWARDED = ("state_dict", "load_state_dict", "_load_from_state_dict", "parameters", "named_parameters")
# What Accelerate and the compiler set on a module to change how it is called, and mark their own wrappers with.
_ABOUT_THE_CALL = frozenset(["forward", "_original_forward", "_compiled_call_impl", "_orig_mod", "_hf_hook"])
_CONTAINER_METHODS = ("__getitem__", "__setitem__", "__delitem__", "__len__", "__iter__", "__contains__")
_seen_axes: "WeakKeyDictionary[Any, SeenAxes]" = WeakKeyDictionary()


def exact(
    model: Callable[..., Any],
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
    other random numbers than a loop would.

    Args:
        model: A module or a function of tensors. It is not changed, and the result has its attributes.
        strict: Raise where some of the model would run one sample at a time, rather than warn.
        with_sizes: Return `(outputs, sizes)`, where `sizes` maps each output's path to its samples' shapes.
        loss: `"sum"` or `"mean"` makes one number of the output's `loss`, which otherwise has one for each sample.
            The `Trainer` of Transformers needs neither where it passes `num_items_in_batch`.
        route: How the batch runs, which changes only speed, memory and rounding. By default a cost model chooses
            for each call. `"padded"` keeps the batch as it came, `"packed"` lays the real positions end to end
            wherever it can, and `"groups"` splits the batch by size.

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
    return _wrap(model if isinstance(model, nn.Module) else _Function(model), strict, with_sizes, loss, route)


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.owner = getattr(function, "__self__", None)
        self.training = getattr(self.owner, "training", True)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Exact(nn.Module):
    """A model that takes padded batches. Apart from the call, it is the model: attributes, methods and class."""

    _outer: nn.Module
    _inner: "Exact | None"
    _runner: Runner
    _options: tuple[bool, bool, Reduction, RouteName]

    def __init__(
        self, model: nn.Module, strict: bool, with_sizes: bool, loss: Reduction, route: RouteName
    ) -> None:
        own = dict(vars(nn.Module()))
        del own["training"]
        own.update({name: vars(model)[name] for name in _TABLES if name in vars(model)})
        plain = uncompiled(model)
        inner = None
        if isinstance(plain, DistributedDataParallel):
            inner = _wrap(plain.module, strict, with_sizes, loss, route)
        # A compiled model is read in its original form, and the batched operations are compiled in its place.
        runner = Runner(plain, strict, route) if inner is None else inner._runner
        vars(self).update(
            own, _outer=model, _inner=inner, _runner=runner, _options=(strict, with_sizes, loss, route)
        )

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
        """Trainers save a model by its class. That of DDP or the compiler would only get the wrapper peeled off."""
        return type(self._outer) if self._runner.model is self._outer else type(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's usual output for the batch."""
        if self._inner is not None:
            return self._distributed(self._inner, args, kwargs)
        return self._call(self._joined, args, kwargs, needs_axes=True)

    def per_sample(self, *args: Any, **kwargs: Any) -> list[Any]:
        """For the same arguments, a list of what the model returns for each sample as a batch of one."""
        if self._inner is not None:
            return list(self._distributed(_Function(self._inner.per_sample), args, kwargs))
        return list(self._call(_split, args, kwargs, needs_axes=False))

    def __getattr__(self, name: str) -> Any:
        if name in _ABOUT_THE_CALL or "_outer" not in vars(self):
            raise AttributeError(name)
        return getattr(self._outer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ABOUT_THE_CALL or (name in vars(self) and name not in _TABLES):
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

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _wrap, (self._outer, *self._options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Exact":
        return _wrap(copy.deepcopy(self._outer, memo), *self._options)

    def train(self, mode: bool = True) -> "Exact":
        self._outer.train(mode)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only release 0.1.0 pickled a wrapper's attributes."""
        twin = _wrap(state["_outer"], state["_runner"].strict, state["_with_sizes"], None)
        vars(self).update(vars(twin))
        vars(object)["__class__"].__set__(self, type(twin))

    def _joined(self, result: BatchResult) -> Any:
        outputs, sizes = join_outputs(result.parts)
        _, with_sizes, loss, _ = self._options
        outputs = with_one_loss(outputs, loss, result.items, result.inputs)
        if loss is not None or result.items.is_given:
            sizes.pop("loss", None)
        return (outputs, sizes) if with_sizes else outputs

    def _call(self, finish: Callable[[BatchResult], Any], args: Any, kwargs: Any, *, needs_axes: bool) -> Any:
        wrap = None
        if self._runner.model is not self._outer:
            wrap = getattr(self._outer, "dynamo_ctx", torch.compile)
        compiled = wrap is not None or torch.compiler.is_compiling()
        return run_jobs(partial(_run, self._runner, finish, args, kwargs, compiled, needs_axes), wrap)

    def _distributed(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Call through the wrapper, which must see each forward pass once to reduce the gradients."""
        model, self._outer.module = self._outer.module, module
        try:
            return self._outer(*args, **kwargs)
        finally:
            self._outer.module = model


def _from_the_model(name: str) -> property:
    return property(lambda wrapper: getattr(wrapper._outer, name))


def _on_the_model(name: str, *, is_chained: bool = False) -> Callable[..., Any]:
    def method(self: Exact, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._outer, name)(*args, **kwargs)
        return self if is_chained else result

    method.__name__ = name
    return method


for _name in _TABLES:
    setattr(Exact, _name, _from_the_model(_name))
for _name in (*_CHAINED, *_FORWARDED):
    setattr(Exact, _name, _on_the_model(_name, is_chained=_name in _CHAINED))


def _split(result: BatchResult) -> list[Any]:
    return split_outputs(result.parts)


def _run(
    runner: Runner,
    finish: Callable[[BatchResult], Any],
    args: Any,
    kwargs: Any,
    compiled: bool,
    needs_axes: bool,
) -> Generator[Job, Any, Any]:
    with outside_callers_checkpoint():
        return finish(
            (yield from runner.run(BatchInputs(args, kwargs), compiled=compiled, needs_axes=needs_axes))
        )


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

    def forward(self: Exact, *args: Any, **kwargs: Any) -> Any:
        return Exact.forward(self, *args, **kwargs)

    with suppress(TypeError, ValueError, AttributeError):
        signature = inspect.signature(kind.forward)
        sizes = inspect.Parameter("sizes", inspect.Parameter.KEYWORD_ONLY, default=None)
        parameters = sorted([*signature.parameters.values(), sizes], key=lambda parameter: parameter.kind)
        forward.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    methods: dict[str, Any] = {"forward": forward}
    for name in _CONTAINER_METHODS:
        if hasattr(kind, name):
            methods[name] = _on_the_model(name)
    return type("Exact", (Exact,), methods)


def exact_with_known_axes(model: Callable[..., Any]) -> Exact:
    """For a caller that makes a new wrapper each time. It starts with the axes that varied for the model before.

    Otherwise a call on one sample would take its sizes for constants, and lower the model again for each new size.
    """
    wrapper = exact(model)
    # Not every callable can be a weak key.
    with suppress(TypeError):
        wrapper._runner.seen = _seen_axes.setdefault(model, {})
    return wrapper


def model_of(wrapper: Exact) -> nn.Module:
    return wrapper._outer


def lowerings_made(wrapper: Exact) -> int:
    """How many operations its calls have had to lower. A call that adds to this was slower than the next will be."""
    return wrapper._runner.lowerings


def estimate_of(wrapper: Exact) -> Estimate:
    """What the cost model made of its last call."""
    return wrapper._runner.estimate


def is_strict(wrapper: Exact) -> bool:
    return wrapper._runner.strict


def per_sample_with_axes(wrapper: Exact, /, *args: Any, **kwargs: Any) -> tuple[list[Any], list[BatchAxes]]:
    """What `per_sample` gives, and for each sample the batch axis of each tensor."""

    def finish(result: BatchResult) -> tuple[list[Any], list[BatchAxes]]:
        parts = result.parts
        axes = {row: part.axes or dict.fromkeys(part.tensor_paths()) for part in parts for row in part.rows}
        return split_outputs(parts), [axes[row] for row in sorted(axes)]

    innermost = wrapper if wrapper._inner is None else wrapper._inner
    found: tuple[list[Any], list[BatchAxes]] = innermost._call(finish, args, kwargs, needs_axes=True)
    return found
