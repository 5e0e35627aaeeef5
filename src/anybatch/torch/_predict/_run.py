"""`predict` for PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Literal, overload

import torch
from torch.utils.data import Dataset

from anybatch._core import InputSelector, Tree
from anybatch._exact import prediction
from anybatch.torch._predict._adapter import ModelAdapter, device_of
from anybatch.torch._predict._detection import DetectorAdapter, is_detector
from anybatch.torch._predict._runner import TorchRunner

_ROUTES = ("fastest", "batched")

PredictReport = prediction.PredictReport
Results = prediction.Predictions


@overload
def predict(
    model: Callable[..., Tree],
    samples: Iterable[Tree] | Dataset[Tree],
    *,
    batch_size: int = ...,
    budget: float | None = ...,
    inputs: InputSelector = ...,
    lazy: Literal[False] = ...,
    route: str = ...,
    device: torch.device | str | None = ...,
    buffer_size: int | None = ...,
    progress: bool = ...,
    keep_batch_axis: bool = ...,
    with_report: Literal[False] = ...,
) -> list[Tree]: ...
@overload
def predict(
    model: Callable[..., Tree],
    samples: Iterable[Tree] | Dataset[Tree],
    *,
    batch_size: int = ...,
    budget: float | None = ...,
    inputs: InputSelector = ...,
    lazy: Literal[True],
    route: str = ...,
    device: torch.device | str | None = ...,
    buffer_size: int | None = ...,
    progress: bool = ...,
    keep_batch_axis: bool = ...,
    with_report: Literal[False] = ...,
) -> Iterator[Tree]: ...
@overload
def predict(
    model: Callable[..., Tree],
    samples: Iterable[Tree] | Dataset[Tree],
    *,
    batch_size: int = ...,
    budget: float | None = ...,
    inputs: InputSelector = ...,
    lazy: Literal[False] = ...,
    route: str = ...,
    device: torch.device | str | None = ...,
    buffer_size: int | None = ...,
    progress: bool = ...,
    keep_batch_axis: bool = ...,
    with_report: Literal[True],
) -> tuple[list[Tree], PredictReport]: ...
@overload
def predict(
    model: Callable[..., Tree],
    samples: Iterable[Tree] | Dataset[Tree],
    *,
    batch_size: int = ...,
    budget: float | None = ...,
    inputs: InputSelector = ...,
    lazy: Literal[True],
    route: str = ...,
    device: torch.device | str | None = ...,
    buffer_size: int | None = ...,
    progress: bool = ...,
    keep_batch_axis: bool = ...,
    with_report: Literal[True],
) -> tuple[Iterator[Tree], PredictReport]: ...
def predict(
    model: Callable[..., Tree],
    samples: Iterable[Tree] | Dataset[Tree],
    *,
    batch_size: int = 16,
    budget: float | None = None,
    inputs: InputSelector = None,
    lazy: bool = False,
    route: str = "fastest",
    device: torch.device | str | None = None,
    buffer_size: int | None = None,
    progress: bool = True,
    keep_batch_axis: bool = False,
    with_report: bool = False,
) -> Results | tuple[Results, PredictReport]:
    """Each sample's output, in order: `model(sample[None])` without the batch axis, but computed in batches.

    The model runs in evaluation mode without gradients, and is left as it was. An enclosing `torch.autocast` applies.
    Each result has the structure of the model's output, and is on its sample's device.

    `exact` tracks the batch axis, so an LSTM's state `[2, 1, H]` becomes `[2, H]`, and boxes `[n, 4]` stay as they
    are even where `n` is 1. Tensors inside an object, such as a cache, keep the axis. Where `exact` cannot track it,
    the model also runs on two copies of one sample, which hooks and counters see.

    Some models and samples are handled specially:

    - A `BatchEncoding` or `BatchFeature` of Transformers must hold one text, image or sound, with or without its
      batch axis. Fields without a row for the sample, such as the several images of one prompt, are passed unchanged.
    - For a model with a `backbone` and torchvision's `GeneralizedRCNNTransform`, each result is `model([image])[0]`.
      Each image is resized and padded as it would be alone, the backbone runs on the batch, and proposals and heads
      run for each image through the model's own `forward`.
    - Samples that hold a tensor subclass, such as MONAI's `MetaTensor`, run one at a time and keep their metadata.
      torchvision's `tv_tensors` are batched, since the model gets plain tensors for them anyway.

    Args:
        model: A module, a function of a batch, or `exact(model)`. To set an option for all samples, pass
            `functools.partial(model, top_k=5)`.
        samples: A dataset or any iterable. Each is a tensor or array with no batch axis, a tuple or dict
            of the model's arguments, or what a Transformers tokenizer or processor returns for one input.
            Keys that the model does not take are left out, and its options reach it unchanged.
        batch_size: The most samples in a batch. One that runs out of memory is halved.
        budget: The most elements in a batch's padded inputs. A larger sample runs alone.
        inputs: The path of the model's input within a sample, such as `0` or `"image"`, or a function that gives it.
        lazy: Return an iterator, which holds only one buffer of samples and results, rather than a list.
        route: `"fastest"` runs samples one at a time where a cost model says that a batch would be slower, or
            where one has failed. The first few samples always go through `exact`, which supplies the costs. Nothing
            is timed, so equal calls give equal results. `"batched"` always sends the planned batches through
            `exact`, and warns of whatever runs one sample at a time.
        device: Where to send the inputs. By default to the model's parameters.
        buffer_size: How many samples to plan together. By default up to 1,024, within about 1 GB.
        progress: Show a bar during a long run.
        keep_batch_axis: Give each result as the model does for a batch of one.
        with_report: Return `(results, report)`. The report says how many samples ran in batches, and why the
            others did not. With `lazy`, it grows as the results are read.

    Returns:
        The results in the order of the samples, as a list or, with `lazy`, an iterator.

    Examples:
        >>> import torch
        >>> from anybatch.torch import predict
        >>> model = torch.nn.Conv1d(2, 5, 3, stride=2)
        >>> [tuple(result.shape) for result in predict(model, [torch.ones(2, n) for n in (21, 7, 12)])]
        [(5, 10), (5, 3), (5, 5)]
    """
    if route not in _ROUTES:
        raise ValueError(f"route must be one of {_ROUTES}; got {route!r}.")
    input_device = device_of(model) if device is None else torch.device(device)
    adapter_type = DetectorAdapter if is_detector(model) else ModelAdapter
    adapter = adapter_type(model, input_device, keep_batch_axis)
    runner = TorchRunner(adapter, batch_size, budget, chooses=route == "fastest")
    return prediction.predict_samples(
        runner,
        samples,
        inputs=inputs,
        lazy=lazy,
        buffer_size=buffer_size,
        progress=progress,
        with_report=with_report,
    )
