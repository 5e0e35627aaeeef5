"""Wrapping PaddleSeg's `train`, `evaluate` and `predict`, which tell us the model that the images are for."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial, wraps
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import paddle

from anybatch._patching import Batching, Patches, name_files
from anybatch._toolkits._old_paddle import restore_old_paddle
from anybatch._toolkits.paddleseg._evaluation import Evaluation, StandInModel, similar_shapes_for
from anybatch._toolkits.paddleseg._multiple import InputSizes
from anybatch._toolkits.paddleseg._padding import Padding


@dataclass
class _Call:
    """A call of `train`, `evaluate` or `predict` that has not returned yet."""

    name: str
    dataset: Any
    sizes: InputSizes
    padding: Padding
    evaluation: Evaluation | None = None
    in_hand: list[int] = field(default_factory=list)
    """The dataset indices that the loop is working on. Empty while it waits for the loader."""


def install(patches: Patches) -> None:
    restore_old_paddle(patches, "paddleseg")
    calls: list[_Call] = []
    # In `paddleseg.core`, the functions `train` and `predict` hide the modules of those names.
    for module, name in (("train", "train"), ("val", "evaluate"), ("predict", "predict")):
        function = getattr(import_module(f"paddleseg.core.{module}"), name)
        patches.replace_function(function, _tracked(function, name, calls, patches))
    infer = import_module("paddleseg.core.infer")
    for name in ("inference", "aug_inference"):
        patches.set(infer, name, _batched(getattr(infer, name), calls))
    patches.set(paddle.nn.functional, "one_hot", _ignoring_padding(paddle.nn.functional.one_hot, calls))
    patches.toolkits.append(partial(_batching, calls, patches))


def _tracked(function: Callable[..., Any], name: str, calls: list[_Call], patches: Patches) -> Any:
    signature = inspect.signature(function)

    @wraps(function)
    def tracked(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        model, dataset = bound.args[:2]
        if name == "predict":
            transforms = bound.arguments["transforms"]
            dataset = SimpleNamespace(
                transforms=transforms, img_channels=getattr(transforms, "img_channels", 3)
            )
        call = _Call(name, dataset, InputSizes(model, patches), Padding.of(dataset, patches))
        if name == "evaluate":
            similar = similar_shapes_for(bound.arguments, patches)
            call.evaluation = Evaluation(call.sizes, call.padding, similar, patches)
        if calls:
            calls[-1].in_hand = []
        calls.append(call)
        try:
            return function(*args, **kwargs)
        except Exception as error:
            name_files(error, dataset, call.in_hand, heading="If a sample is the cause, it is one of these:")
            raise
        finally:
            calls.pop()

    return tracked


def _batched(inference: Callable[..., Any], calls: list[_Call]) -> Any:
    @wraps(inference)
    def batched(model: Any, im: Any, *args: Any, **kwargs: Any) -> Any:
        # `aug_inference` calls `inference`, with the stand-in that it was given.
        if calls and not isinstance(model, StandInModel):
            call = calls[-1]
            if call.evaluation is not None and call.evaluation.is_current(im):
                model, im = call.evaluation.model_and_input(model)
            elif call.name == "predict":
                model = StandInModel(model, partial(call.sizes.logits, padding=call.padding))
        return inference(model, im, *args, **kwargs)

    return batched


def _ignoring_padding(one_hot: Callable[..., Any], calls: list[_Call]) -> Any:
    """Until 2.9, `BCELoss` and `FocalLoss` one-hot the labels first, and only then mask out `ignore_index`."""

    @wraps(one_hot)
    def encode(x: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return one_hot(x, *args, **kwargs)
        except ValueError:
            if not calls or not hasattr(calls[-1].dataset, "ignore_index"):
                raise
        is_real = (x != calls[-1].dataset.ignore_index).astype(x.dtype)
        encoded = one_hot(x * is_real, *args, **kwargs)
        return encoded * is_real.unsqueeze(-1).astype(encoded.dtype)

    return encode


def _batching(calls: list[_Call], patches: Patches, loader: Any) -> Batching | None:
    dataset = loader.dataset
    call = calls[-1] if calls and calls[-1].dataset is dataset else None
    compose = getattr(dataset, "transforms", None)
    is_paddlesegs = isinstance(compose, import_module("paddleseg.transforms").Compose)
    if loader.collate_fn is not None or not (is_paddlesegs or call):
        return None

    if call is None:
        # The program's own loop, whose model we are not told.
        call = _Call("loop", dataset, InputSizes(None, patches), Padding.of(dataset, patches))
    order = None if call.evaluation is None else call.evaluation.order(dataset, loader.batch_sampler)
    return Batching(call.padding.collate, partial(_hand_over, call), order)


def _hand_over(call: _Call, collated: Iterator[Any]) -> Iterator[Any]:
    if call.evaluation is not None:
        collated = call.evaluation.in_turn(collated)
    for batch, indices, was_padded in collated:
        if call.evaluation is None and isinstance(batch, dict) and "img" in batch:
            multiple = call.sizes.multiple_for(batch["img"].shape, stacked=not was_padded)
            batch = call.padding.grow(batch, multiple)
        call.in_hand = indices
        yield batch
        call.in_hand = []
