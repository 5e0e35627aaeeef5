"""Wrapping PaddleSeg's `train`, `evaluate` and `predict`, which tell us the model that the images are for."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial, wraps
from importlib import import_module
from types import SimpleNamespace
from typing import Any, TypeAlias

import paddle

from anybatch._core import Tree
from anybatch._patching import Batching, Patcher, add_sample_files
from anybatch._toolkits._old_paddle import restore_old_paddle
from anybatch._toolkits.paddleseg._evaluation import LogitsProvider, SegEvaluation, similar_shapes_for
from anybatch._toolkits.paddleseg._multiple import InputSizes
from anybatch._toolkits.paddleseg._padding import SegPadding

_Function: TypeAlias = Callable[..., object]


@dataclass
class _ToolkitCall:
    """A call of `train`, `evaluate` or `predict` that has not returned yet."""

    name: str
    dataset: Any
    sizes: InputSizes
    padding: SegPadding
    evaluation: SegEvaluation | None = None
    current_indices: list[int] = field(default_factory=list)
    """The dataset indices that the toolkit's loop is working on. Empty while it waits for the loader."""


def install(patcher: Patcher) -> None:
    restore_old_paddle(patcher, "paddleseg")
    calls: list[_ToolkitCall] = []
    # In `paddleseg.core`, the functions `train` and `predict` hide the modules of those names.
    for module, name in (("train", "train"), ("val", "evaluate"), ("predict", "predict")):
        function = getattr(import_module(f"paddleseg.core.{module}"), name)
        patcher.replace_function(function, _tracked(function, name, calls, patcher))
    infer = import_module("paddleseg.core.infer")
    for name in ("inference", "aug_inference"):
        patcher.set(infer, name, _batched(getattr(infer, name), calls))
    patcher.set(paddle.nn.functional, "one_hot", _ignoring_padding(paddle.nn.functional.one_hot, calls))
    patcher.toolkit_batchings.append(partial(_batching, calls, patcher))


def _tracked(function: _Function, name: str, calls: list[_ToolkitCall], patcher: Patcher) -> _Function:
    signature = inspect.signature(function)

    @wraps(function)
    def tracked(*args: object, **kwargs: object) -> object:
        bound = signature.bind(*args, **kwargs)
        model, dataset = bound.args[:2]
        if name == "predict":
            transforms = bound.arguments["transforms"]
            dataset = SimpleNamespace(
                transforms=transforms, img_channels=getattr(transforms, "img_channels", 3)
            )
        call = _ToolkitCall(name, dataset, InputSizes(model, patcher), SegPadding.of(dataset, patcher))
        if name == "evaluate":
            similar = similar_shapes_for(bound.arguments, patcher)
            call.evaluation = SegEvaluation(call.sizes, call.padding, similar, patcher)
        if calls:
            calls[-1].current_indices = []
        calls.append(call)
        try:
            return function(*args, **kwargs)
        except Exception as error:
            add_sample_files(
                error, dataset, call.current_indices, heading="If a sample is the cause, it is one of these:"
            )
            raise
        finally:
            calls.pop()

    return tracked


def _batched(inference: _Function, calls: list[_ToolkitCall]) -> _Function:
    @wraps(inference)
    def batched(model: paddle.nn.Layer, im: paddle.Tensor, *args: object, **kwargs: object) -> object:
        # `aug_inference` calls `inference`, with the provider that it was given.
        if calls and not isinstance(model, LogitsProvider):
            call = calls[-1]
            if call.evaluation is not None and call.evaluation.is_current(im):
                model, im = call.evaluation.model_and_input(model)
            elif call.name == "predict":
                model = LogitsProvider(model, partial(call.sizes.logits, padding=call.padding))
        return inference(model, im, *args, **kwargs)

    return batched


def _ignoring_padding(one_hot: Callable[..., paddle.Tensor], calls: list[_ToolkitCall]) -> _Function:
    """Until 2.9, `BCELoss` and `FocalLoss` one-hot the labels first, and only then mask out `ignore_index`."""

    @wraps(one_hot)
    def encode(x: paddle.Tensor, *args: object, **kwargs: object) -> object:
        try:
            return one_hot(x, *args, **kwargs)
        except ValueError:
            if not calls or not hasattr(calls[-1].dataset, "ignore_index"):
                raise
        is_real = (x != calls[-1].dataset.ignore_index).astype(x.dtype)
        encoded = one_hot(x * is_real, *args, **kwargs)
        return encoded * is_real.unsqueeze(-1).astype(encoded.dtype)

    return encode


def _batching(calls: list[_ToolkitCall], patcher: Patcher, loader: paddle.io.DataLoader) -> Batching | None:
    dataset = loader.dataset
    call = calls[-1] if calls and calls[-1].dataset is dataset else None
    compose = getattr(dataset, "transforms", None)
    has_paddleseg_transforms = isinstance(compose, import_module("paddleseg.transforms").Compose)
    if loader.collate_fn is not None or not (has_paddleseg_transforms or call):
        return None

    if call is None:
        # The program's own loop, whose model we are not told.
        call = _ToolkitCall("loop", dataset, InputSizes(None, patcher), SegPadding.of(dataset, patcher))
    order = None
    if call.evaluation is not None:
        order = call.evaluation.order(dataset, loader.batch_sampler)
    return Batching(call.padding.collate, partial(_deliver, call), order)


def _deliver(call: _ToolkitCall, collated: Iterator[Tree]) -> Iterator[Tree]:
    if call.evaluation is not None:
        collated = call.evaluation.read_ahead(collated)
    for batch, indices, was_padded in collated:
        if call.evaluation is None and isinstance(batch, dict) and "img" in batch:
            multiple = call.sizes.multiple_for(batch["img"].shape, stacked=not was_padded)
            batch = call.padding.round_up(batch, multiple)
        call.current_indices = indices
        yield batch
        call.current_indices = []
