"""Wrapping PaddleSeg's `train` and `evaluate`, which tell us the model that a loader's batches are for."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial, wraps
from importlib import import_module
from typing import Any

import paddle

from anybatch._patching import Batching, Patches, name_files
from anybatch._toolkits._old_paddle import restore_old_paddle
from anybatch._toolkits.paddleseg._evaluation import Evaluation
from anybatch._toolkits.paddleseg._multiple import InputSizes
from anybatch._toolkits.paddleseg._padding import Padding


@dataclass
class _Call:
    """A call of `train` or `evaluate` that has not returned yet."""

    dataset: Any
    sizes: InputSizes
    evaluation: Evaluation | None
    in_hand: list[int] = field(default_factory=list)
    """The dataset indices that the loop is working on. Empty while it waits for the loader."""


def install(patches: Patches) -> None:
    restore_old_paddle(patches, "paddleseg")
    calls: list[_Call] = []
    # In `paddleseg.core`, the function `train` hides the module of that name.
    train = import_module("paddleseg.core.train").train
    evaluate = import_module("paddleseg.core.val").evaluate
    patches.replace_function(train, _tracked(train, calls, patches, evaluates=False))
    patches.replace_function(evaluate, _tracked(evaluate, calls, patches, evaluates=True))
    infer = import_module("paddleseg.core.infer")
    for name in ("inference", "aug_inference"):
        patches.set(infer, name, _batched(getattr(infer, name), calls))
    patches.set(paddle.nn.functional, "one_hot", _ignoring_padding(paddle.nn.functional.one_hot, calls))
    patches.toolkits.append(partial(_batching, calls, patches))


def _tracked(function: Callable[..., Any], calls: list[_Call], patches: Patches, *, evaluates: bool) -> Any:
    signature = inspect.signature(function)

    @wraps(function)
    def tracked(*args: Any, **kwargs: Any) -> Any:
        model, dataset = signature.bind(*args, **kwargs).args[:2]
        sizes = InputSizes(model, patches)
        call = _Call(dataset, sizes, Evaluation(sizes, patches) if evaluates else None)
        if calls:
            calls[-1].in_hand = []
        calls.append(call)
        try:
            return function(*args, **kwargs)
        except Exception as error:
            name_files(error, dataset, call.in_hand, heading="The batch in hand came from:")
            raise
        finally:
            calls.pop()

    return tracked


def _batched(inference: Callable[..., Any], calls: list[_Call]) -> Any:
    @wraps(inference)
    def batched(model: Any, im: Any, *args: Any, **kwargs: Any) -> Any:
        evaluation = calls[-1].evaluation if calls else None
        if evaluation is not None and evaluation.is_current(im):
            model, im = evaluation.model_and_input(model)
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

    padding = Padding.of(dataset, patches)
    if call is None:
        # The program's own loop, whose model we are not told.
        call = _Call(dataset, InputSizes(None, patches), None)
    if call.evaluation is None:
        return Batching(padding.collate, partial(_training_batches, call, padding))
    order = call.evaluation.order(dataset, loader.batch_sampler)
    return Batching(padding.collate, partial(_evaluation_batches, call, call.evaluation, padding), order)


def _training_batches(call: _Call, padding: Padding, collated: Iterator[Any]) -> Iterator[Any]:
    for batch, indices, was_padded in collated:
        if isinstance(batch, dict) and "img" in batch:
            multiple = call.sizes.multiple_for(batch["img"].shape, stacked=not was_padded)
            batch = padding.grow(batch, multiple)
        call.in_hand = indices
        yield batch
        call.in_hand = []


def _evaluation_batches(
    call: _Call, evaluation: Evaluation, padding: Padding, collated: Iterator[Any]
) -> Iterator[Any]:
    for batch, indices, _ in evaluation.in_turn(collated, padding):
        call.in_hand = indices
        yield batch
        call.in_hand = []
