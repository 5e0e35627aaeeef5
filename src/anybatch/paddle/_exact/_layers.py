"""Layers in a trace: which one is running, and what the model sets on them.

A later call runs no Python, so it could not repeat a side effect. A model with one runs one sample at a time instead.
The exceptions are attributes that the model sets before it reads them:

    block.H, block.W = x.shape[2:]      the code that follows gets the sizes
    self.features = x                   it gets the tensor, and each run sets the attribute to the padded batch
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from paddle.nn import Layer

from anybatch._exact import Padding, respec, traced
from anybatch.paddle._exact import _pir
from anybatch.paddle._exact._sizes import Size
from anybatch.paddle._exact._state import Kept
from anybatch.paddle._exact._trace import Trace, replaces

Original = Callable[..., Any]

_ABSENT = object()


@replaces(Layer, "__call__")
def _call(trace: Trace, original: Original, layer: Layer, *args: Any, **kwargs: Any) -> Any:
    recorder = trace.recorder
    recorder.catch_up()
    caller = recorder.layer
    recorder.layer = type(layer).__name__
    if id(layer) in trace.names:
        name = trace.names[id(layer)]
        recorder.layer = (
            f"{name!r} ({type(layer).__name__})" if name else f"the model ({type(layer).__name__})"
        )
    try:
        if isinstance(layer, paddle.DataParallel):
            recorder.stop("must see each call. Use DataParallel(exact(model))")
        for hook in _pir.hooks_of(layer):
            # Those of weight_norm and spectral_norm are Paddle's.
            if not type(hook).__module__.startswith("paddle."):
                recorder.stop("has a hook, which must see real tensors")
        output = original(layer, *args, **kwargs)
        recorder.catch_up()
        return output
    finally:
        recorder.layer = caller


@replaces(Layer, "register_forward_pre_hook", "register_forward_post_hook")
def _add_hook(trace: Trace, original: Original, *args: Any, **kwargs: Any) -> None:
    """The trace would stop at the hook, before the model has removed it."""
    trace.recorder.stop("adds a hook")


@replaces(Layer, "__getattribute__")
def _get(trace: Trace, original: Original, layer: Layer, name: str) -> Any:
    key = id(layer), name
    if key in trace.attributes:
        return trace.attributes[key]
    if name in trace.kept.get(id(layer), ()) and name in _pir.buffers_of(layer)[0]:
        trace.recorder.stop(f"reads the attribute {name!r}, which an earlier call has set")
    trace.attributes_read.add(key)
    return original(layer, name)


@replaces(Layer, "__setattr__")
def _set(trace: Trace, original: Original, layer: Layer, name: str, value: Any) -> None:
    key = id(layer), name
    if id(layer) not in trace.layers:
        original(layer, name, value)
        return
    if _is_same(trace.attributes.get(key, vars(layer).get(name, _ABSENT)), value):
        return
    was_read = key in trace.attributes_read and key not in trace.attributes
    can_be_set = _is_plain(value) or _holds_sizes(value) or type(value) is _pir.Value
    if name not in _pir.SET_BY_PADDLE and (was_read or not can_be_set):
        trace.recorder.stop(f"sets the attribute {name!r}")
    trace.attributes[key] = value


def set_attributes_in_each_run(trace: Trace) -> Kept:
    """Add the steps that set what the model has set, but for sizes. Gives the names of the tensors."""
    kept = dict(trace.kept)
    for (identity, name), value in trace.attributes.items():
        if name in _pir.SET_BY_PADDLE or _holds_sizes(value):
            continue
        layer = trace.layers[identity]
        with trace.recorder.reading() as builder:
            if _is_plain(value):
                builder.step(partial(_set_plain, layer, name, value), [], [], effect=True)
                continue
            x = builder.tensor(trace.recorder.operand(value))
            if not x.shared:
                x = builder.converted(x, respec(x.spec, padding=Padding.ZEROS, lead=int(x.shape[:1] != (1,))))
            builder.step(partial(_set_tensor, layer, name), [x], [], effect=True)
        kept[identity] = kept.get(identity, frozenset()) | {name}
    return kept


def _set_plain(layer: Layer, name: str, value: Any, frame: object, tensors: object) -> list[Any]:
    setattr(layer, name, value)
    return []


def _set_tensor(layer: Layer, name: str, frame: object, tensors: list[traced.Tensor]) -> list[Any]:
    setattr(layer, name, tensors[0].clone())
    return []


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str)


def _holds_sizes(value: Any) -> bool:
    if issubclass(type(value), (list, tuple)):
        kinds = set(map(type, value))
        return Size in kinds and kinds <= {Size, int}
    return type(value) is Size


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and _is_plain(old) and _is_plain(new) and old == new)
