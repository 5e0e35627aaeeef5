"""`predict` for PyTorch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, overload

import torch

from anybatch._core import InputSelector
from anybatch._exact import prediction
from anybatch.torch._predict._adapter import ModelAdapter, device_of
from anybatch.torch._predict._detection import DetectorAdapter, is_detector
from anybatch.torch._predict._runner import TorchRunner

_ROUTES = ("fastest", "batched")

PredictReport = prediction.PredictReport
Results = prediction.Results


@overload
def predict(
    model: Any,
    samples: Any,
    *,
    lazy: Literal[False] = False,
    with_report: Literal[False] = False,
    **options: Any,
) -> list[Any]: ...
@overload
def predict(
    model: Any, samples: Any, *, lazy: Literal[True], with_report: Literal[False] = False, **options: Any
) -> Iterator[Any]: ...
@overload
def predict(
    model: Any, samples: Any, *, lazy: Literal[False] = False, with_report: Literal[True], **options: Any
) -> tuple[list[Any], PredictReport]: ...
@overload
def predict(
    model: Any, samples: Any, *, lazy: Literal[True], with_report: Literal[True], **options: Any
) -> tuple[Iterator[Any], PredictReport]: ...
def predict(  # type: ignore[misc]
    model: Any,
    samples: Any,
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
    """Each sample's output, in order: `model(sample[None])` less the batch axis, but computed in batches.

    The model runs in evaluation mode without gradients, and is left as it was. Results are on their sample's
    device. For a torchvision detector, each result is `model([image])[0]`. Tensors that carry more than
    their values, such as MONAI's `MetaTensor`, run one at a time and keep it.

    Args:
        model: A module, a function of a batch, or `exact(model)`.
        samples: A dataset or any iterable. Each is a tensor or array with no batch axis, a tuple or dict
            of the model's arguments, or what a Transformers tokenizer or processor returns for one input.
            Keys that the model does not take are left out, and its options reach it unchanged.
        batch_size: The most samples in a batch. One that runs out of memory is halved.
        budget: The most elements in a batch's padded inputs. A larger sample runs alone.
        inputs: The path of the model's input within a sample, such as `0` or `"image"`, or a function that gives it.
        lazy: Return an iterator, which holds only one buffer of samples and results, rather than a list.
        route: `"fastest"` runs samples one at a time where a cost model says that a batch would be slower.
            `"batched"` always sends the planned batches through `exact`.
        device: Where to send the inputs. By default to the model's parameters.
        buffer_size: How many samples to plan together. By default up to 1,024, within about 1 GB.
        progress: Show a bar during a long run.
        keep_batch_axis: Give each result as the model does for a batch of one.
        with_report: Return `(results, report)`. The report says how many samples ran in batches, and why the
            others did not. With `lazy`, it grows as the results are read.

    Examples:
        >>> import torch
        >>> from anybatch.torch import predict
        >>> model = torch.nn.Conv1d(2, 5, 3, stride=2)
        >>> [tuple(result.shape) for result in predict(model, [torch.ones(2, n) for n in (21, 7, 12)])]
        [(5, 10), (5, 3), (5, 5)]
    """
    if route not in _ROUTES:
        raise ValueError(f"route must be one of {_ROUTES}; got {route!r}.")
    place = device_of(model) if device is None else torch.device(device)
    adapter_type = DetectorAdapter if is_detector(model) else ModelAdapter
    adapter = adapter_type(model, place, keep_batch_axis)
    runner = TorchRunner(adapter, batch_size, budget, chooses=route == "fastest")
    return prediction.run(
        runner,
        samples,
        inputs=inputs,
        lazy=lazy,
        buffer_size=buffer_size,
        progress=progress,
        with_report=with_report,
    )
