"""`predict` for TensorFlow and Keras."""

from collections.abc import Callable, Iterator
from typing import Literal, overload

import tensorflow as tf

from anybatch._core import InputSelector, Tree
from anybatch._exact import prediction, traced
from anybatch.tensorflow._exact import TensorFlowReader, caller_of, in_inference

PredictReport = prediction.PredictReport
Results = prediction.Predictions


@overload
def predict(
    model: Callable[..., Tree],
    samples: object,
    *,
    batch_size: int = 16,
    budget: float | None = None,
    inputs: InputSelector = None,
    lazy: Literal[False] = False,
    buffer_size: int | None = None,
    progress: bool = True,
    keep_batch_axis: bool = False,
    strict: bool = False,
    with_report: Literal[False] = False,
) -> list[Tree]: ...
@overload
def predict(
    model: Callable[..., Tree],
    samples: object,
    *,
    batch_size: int = 16,
    budget: float | None = None,
    inputs: InputSelector = None,
    lazy: Literal[True],
    buffer_size: int | None = None,
    progress: bool = True,
    keep_batch_axis: bool = False,
    strict: bool = False,
    with_report: Literal[False] = False,
) -> Iterator[Tree]: ...
@overload
def predict(
    model: Callable[..., Tree],
    samples: object,
    *,
    batch_size: int = 16,
    budget: float | None = None,
    inputs: InputSelector = None,
    lazy: Literal[False] = False,
    buffer_size: int | None = None,
    progress: bool = True,
    keep_batch_axis: bool = False,
    strict: bool = False,
    with_report: Literal[True],
) -> tuple[list[Tree], PredictReport]: ...
@overload
def predict(
    model: Callable[..., Tree],
    samples: object,
    *,
    batch_size: int = 16,
    budget: float | None = None,
    inputs: InputSelector = None,
    lazy: Literal[True],
    buffer_size: int | None = None,
    progress: bool = True,
    keep_batch_axis: bool = False,
    strict: bool = False,
    with_report: Literal[True],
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

    The model is traced once, and that trace serves all sizes.

    Args:
        model: A Keras model, a `tf.Module`, a function of a batch, or `exact` of one. If it takes `training`, that
            is False.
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
        >>> import numpy as np, tensorflow as tf
        >>> from anybatch.tensorflow import predict
        >>> clips = [np.arange(frames, dtype=np.float32) for frames in (5, 2, 3)]
        >>> results = predict(lambda x: x - tf.reduce_mean(x, 1, keepdims=True), clips)
        >>> [result.numpy().tolist() for result in results]
        [[-2.0, -1.0, 0.0, 1.0, 2.0], [-0.5, 0.5], [-1.0, 0.0, 1.0]]
    """
    caller = caller_of(model)
    if caller is not None:
        model = caller.model
        strict = strict or caller.strict
    reader = TensorFlowReader(in_inference(model), keeps_traces=True)
    runner = _TensorFlowRunner(
        model,
        traced.TracedExact(reader, strict=strict, pools=False),
        batch_size=batch_size,
        budget=budget,
        keep_batch_axis=keep_batch_axis,
        strict=strict,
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


class _TensorFlowRunner(prediction.ArrayRunner):
    framework = "tensorflow"

    def call_model(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Tree:
        return in_inference(self.model)(*args, **kwargs)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, tf.errors.ResourceExhaustedError) or super().is_out_of_memory(error)

    def with_message(self, error: Exception, text: str) -> Exception:
        if isinstance(error, tf.errors.OpError):
            return type(error)(error.node_def, error.op, text)  # type: ignore[no-any-return]
        return super().with_message(error, text)
