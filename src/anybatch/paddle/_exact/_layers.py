"""Layers in a trace: which one is running, and what the model sets on them.

A later call runs no Python, so it could not repeat a side effect. A model with one runs one sample at a time instead.
The exceptions are attributes that the model sets before it reads them:

    block.H, block.W = x.shape[2:]      the code that follows gets the sizes
    self.features = x                   it gets the tensor, and each run sets the attribute to the padded batch
"""

from functools import partial

import paddle
from paddle.nn import Layer

from anybatch._exact import PaddingContent, respec
from anybatch.paddle._exact import _pir
from anybatch.paddle._exact._holders import ABSENT
from anybatch.paddle._exact._search import TensorAttributes
from anybatch.paddle._exact._sizes import PirSize
from anybatch.paddle._exact._trace import Original, PaddleTrace, replaces


@replaces(Layer, "__call__")
def _call(trace: PaddleTrace, original: Original, layer: Layer, *args: object, **kwargs: object) -> object:
    recorder = trace.recorder
    recorder.catch_up()
    caller = recorder.layer
    recorder.layer = _describe(layer, trace.layer_names.get(id(layer)))
    try:
        if isinstance(layer, paddle.DataParallel):
            recorder.stop("must see each call. Use DataParallel(exact(model))")
        for hook in _pir.hooks_of(layer):
            # The hooks of weight_norm and spectral_norm are Paddle's own.
            if not type(hook).__module__.startswith("paddle."):
                recorder.stop("has a hook, which must see real tensors")
        output = original(layer, *args, **kwargs)
        recorder.catch_up()
        return output
    finally:
        recorder.layer = caller


def _describe(layer: Layer, name: str | None) -> str:
    kind = type(layer).__name__
    if name is None:
        return kind
    if name == "":
        return f"the model ({kind})"
    return f"{name!r} ({kind})"


@replaces(Layer, "register_forward_pre_hook", "register_forward_post_hook")
def _add_hook(trace: PaddleTrace, original: Original, *args: object, **kwargs: object) -> None:
    """The trace would stop at the hook, before the model has removed it."""
    trace.recorder.stop("adds a hook")


@replaces(Layer, "__getattribute__")
def _get_attribute(trace: PaddleTrace, original: Original, layer: Layer, name: str) -> object:
    key = id(layer), name
    if key in trace.attributes_set:
        return trace.attributes_set[key]
    if name in trace.tensor_attributes.get(id(layer), ()):
        buffers, _ = _pir.buffers_of(layer)
        if name in buffers:
            trace.recorder.stop(f"reads the attribute {name!r}, which an earlier call has set")
    trace.attributes_read.add(key)
    return original(layer, name)


@replaces(Layer, "__setattr__")
def _set_attribute(trace: PaddleTrace, original: Original, layer: Layer, name: str, value: object) -> None:
    if id(layer) not in trace.layers:
        original(layer, name, value)
        return
    key = id(layer), name
    current = trace.attributes_set.get(key, vars(layer).get(name, ABSENT))
    if _is_same(current, value):
        return
    was_read_first = key in trace.attributes_read and key not in trace.attributes_set
    can_be_set = _is_plain(value) or _holds_sizes(value) or type(value) is _pir.Value
    if name not in _pir.SET_BY_PADDLE and (was_read_first or not can_be_set):
        trace.recorder.stop(f"sets the attribute {name!r}")
    trace.attributes_set[key] = value


def set_attributes_in_each_run(trace: PaddleTrace) -> TensorAttributes:
    """Add steps that set the attributes that the model has set, except sizes. Returns those that hold tensors."""
    tensor_attributes = dict(trace.tensor_attributes)
    for (identity, name), value in trace.attributes_set.items():
        if name in _pir.SET_BY_PADDLE or _holds_sizes(value):
            continue
        layer = trace.layers[identity]
        with trace.recorder.reading() as builder:
            if _is_plain(value):
                builder.step(partial(_set_plain, layer, name, value), [], [], effect=True)
                continue
            x = builder.tensor(trace.recorder.operand(value))
            if not x.shared:
                has_batch_axis = x.shape[:1] == (1,)
                x = builder.converted(
                    x, respec(x.spec, padding=PaddingContent.ZEROS, axis_offset=0 if has_batch_axis else 1)
                )
            builder.step(partial(_set_tensor, layer, name), [x], [], effect=True)
        tensor_attributes[identity] = tensor_attributes.get(identity, frozenset()) | {name}
    return tensor_attributes


def _set_plain(layer: Layer, name: str, value: object, frame: object, tensors: object) -> list[paddle.Tensor]:
    setattr(layer, name, value)
    return []


def _set_tensor(layer: Layer, name: str, frame: object, tensors: list[paddle.Tensor]) -> list[paddle.Tensor]:
    setattr(layer, name, tensors[0].clone())
    return []


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str)


def _holds_sizes(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        kinds = set(map(type, value))
        return PirSize in kinds and kinds <= {PirSize, int}
    return type(value) is PirSize


def _is_same(old: object, new: object) -> bool:
    if old is new:
        return True
    return type(old) is type(new) and _is_plain(old) and _is_plain(new) and old == new
