"""`predict` for Paddle."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, overload

import paddle

from anybatch._backends import PADDLE_HAS_PIR
from anybatch._core import Array, InputSelector, Tree, evaluating
from anybatch._exact import prediction
from anybatch.paddle._exact_layer import driver_for, is_strict, unwrapped

PredictReport = prediction.PredictReport
Results = prediction.Predictions


@overload
def predict(
    model: Callable[..., Tree],
    samples: object,
    *,
    lazy: Literal[False] = False,
    with_report: Literal[False] = False,
    batch_size: int = ...,
    budget: float | None = ...,
    inputs: InputSelector = ...,
    buffer_size: int | None = ...,
    progress: bool = ...,
    keep_batch_axis: bool = ...,
    strict: bool = ...,
) -> list[Tree]: ...
@overload
def predict(
    model: Callable[..., Tree],
    samples: object,
    *,
    lazy: Literal[True],
    with_report: Literal[False] = False,
    batch_size: int = ...,
    budget: float | None = ...,
    inputs: InputSelector = ...,
    buffer_size: int | None = ...,
    progress: bool = ...,
    keep_batch_axis: bool = ...,
    strict: bool = ...,
) -> Iterator[Tree]: ...
@overload
def predict(
    model: Callable[..., Tree],
    samples: object,
    *,
    lazy: Literal[False] = False,
    with_report: Literal[True],
    batch_size: int = ...,
    budget: float | None = ...,
    inputs: InputSelector = ...,
    buffer_size: int | None = ...,
    progress: bool = ...,
    keep_batch_axis: bool = ...,
    strict: bool = ...,
) -> tuple[list[Tree], PredictReport]: ...
@overload
def predict(
    model: Callable[..., Tree],
    samples: object,
    *,
    lazy: Literal[True],
    with_report: Literal[True],
    batch_size: int = ...,
    budget: float | None = ...,
    inputs: InputSelector = ...,
    buffer_size: int | None = ...,
    progress: bool = ...,
    keep_batch_axis: bool = ...,
    strict: bool = ...,
) -> tuple[Iterator[Tree], PredictReport]: ...
def predict(
    model: Callable[..., Tree],
    samples: object,
    *,
    batch_size: int = 16,
    budget: float | None = None,
    inputs: InputSelector = None,
    lazy: bool = False,
    buffer_size: int | None = None,
    progress: bool = True,
    keep_batch_axis: bool = False,
    strict: bool = False,
    with_report: bool = False,
) -> Results | tuple[Results, PredictReport]:
    """Each sample's output, in order: `model(sample[None])` without the batch axis, but computed in batches.

    On Paddle 3 the batches are padded, and run through `exact`. On Paddle 2.6 only equal shapes share a batch.

    Args:
        model: A layer or a function of a batch, or `exact` of one. It runs in evaluation mode without gradients,
            and is left as it was.
        samples: A dataset or any iterable. Each is an array with no batch axis, or a tuple or dict of the model's
            arguments. Keys that the model does not take are left out, and its options reach it unchanged.
        batch_size: The most samples in a batch. One that runs out of memory is halved.
        budget: The most elements in a batch's padded inputs. A larger sample runs alone.
        inputs: The path of the model's input within a sample, such as `0` or `"image"`, or a function that gives it.
        lazy: Return an iterator, which holds only one buffer of samples and results, rather than a list.
        buffer_size: How many samples to plan together. By default up to 1,024, within about 1 GB.
        progress: Show a bar during a long run.
        keep_batch_axis: Give each result as the model does for a batch of one.
        strict: Raise if samples would run one at a time, rather than warn.
        with_report: Return `(results, report)`. The report says how many samples ran in batches, and why the
            others did not. With `lazy`, it grows as the results are read.

    Examples:
        >>> import paddle
        >>> from anybatch.paddle import predict
        >>> clips = [paddle.arange(frames, dtype="float32") for frames in (5, 2, 3)]
        >>> [result.tolist() for result in predict(lambda x: x - x.mean(1, keepdim=True), clips)]
        [[-2.0, -1.0, 0.0, 1.0, 2.0], [-0.5, 0.5], [-1.0, 0.0, 1.0]]
    """
    strict = strict or is_strict(model)
    model = unwrapped(model)
    exact = driver_for(model, strict=strict, pools=False) if PADDLE_HAS_PIR else None
    runner = _PaddleRunner(
        model, exact, batch_size=batch_size, budget=budget, keep_batch_axis=keep_batch_axis, strict=strict
    )
    return prediction.predict_samples(
        runner,
        samples,
        inputs=inputs,
        lazy=lazy,
        buffer_size=buffer_size,
        progress=progress,
        with_report=with_report,
    )


class _PaddleRunner(prediction.ArrayRunner):
    framework = "paddle"

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with evaluating(self.model), paddle.no_grad():
            yield

    def to_framework(self, values: Array, dtype: str) -> paddle.Tensor:
        """On Paddle's current device."""
        tensor = super().to_framework(values, dtype)
        device = paddle.get_device()
        return tensor if device == "cpu" else tensor.to(device)
