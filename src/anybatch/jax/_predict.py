"""`predict` for JAX, where each new shape is compiled."""

from collections.abc import Callable, Iterator
from typing import Literal, overload

import jax
import numpy as np

from anybatch._core import Array, InputSelector, Tree
from anybatch._exact import prediction, traced
from anybatch.jax._exact import ExactFunction, JaxReader
from anybatch.jax._layers import in_evaluation_mode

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
    max_shapes: int = 8,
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
    max_shapes: int = 8,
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
    max_shapes: int = 8,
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
    max_shapes: int = 8,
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
    max_shapes: int = 8,
    buffer_size: int | None = None,
    progress: bool = True,
    keep_batch_axis: bool = False,
    strict: bool = False,
    with_report: bool = False,
) -> Results | tuple[Results, PredictReport]:
    """Each sample's output, in order: `model(sample[None])` without the batch axis, but computed in batches.

    Batches have a few static shapes, so the model compiles a few times however many sizes there are.

    Args:
        model: A function of a batch, such as `partial(module.apply, variables)` or `jax.vmap(module)`, or
            `exact` of one. NNX and Equinox modules that it is, binds or closes over run in evaluation mode,
            and are left as they were. One in a global variable runs in the mode that it has.
        samples: A dataset or any iterable. Each is an array with no batch axis, or a tuple or dict of the model's
            arguments. Keys that the model does not take are left out, and its options reach it unchanged.
        batch_size: The most samples in a batch. One that runs out of memory is halved.
        budget: The most elements in a batch's padded inputs. A larger sample runs alone.
        inputs: The path of the model's input within a sample, such as `0` or `"image"`, or a function that gives it.
        lazy: Return an iterator, which holds only one buffer of samples and results, rather than a list.
        max_shapes: The most shapes that a buffer of samples adds. Fewer are used where the padding that another
            would save costs less than compiling it.
        buffer_size: How many samples to plan together. By default up to 1,024, within about 1 GB.
        progress: Show a bar during a long run.
        keep_batch_axis: Give each result as the model does for a batch of one.
        strict: Raise if samples would run one at a time, rather than warn.
        with_report: Return `(results, report)`. The report says how many samples ran in batches, and why the
            others did not. With `lazy`, it grows as the results are read.

    Examples:
        >>> import numpy as np
        >>> from anybatch.jax import predict
        >>> clips = [np.arange(frames, dtype=np.float32) for frames in (5, 2, 3)]
        >>> [result.tolist() for result in predict(lambda x: x - x.mean(1, keepdims=True), clips)]
        [[-2.0, -1.0, 0.0, 1.0, 2.0], [-0.5, 0.5], [-1.0, 0.0, 1.0]]
    """
    if isinstance(model, ExactFunction):
        strict = strict or model.strict
        model = model.function
    evaluated = in_evaluation_mode(model)
    exact = traced.TracedExact(JaxReader(evaluated, keeps_traces=True), strict=strict, pools=False)
    runner = _JaxRunner(
        model,
        exact,
        batch_size=batch_size,
        budget=budget,
        keep_batch_axis=keep_batch_axis,
        strict=strict,
        max_shapes=max_shapes,
    )
    # The signature is the original's: a copy of a decorated function has lost it.
    runner.model = evaluated
    return prediction.predict_samples(
        runner,
        samples,
        inputs=inputs,
        lazy=lazy,
        buffer_size=buffer_size,
        progress=progress,
        with_report=with_report,
    )


class _JaxRunner(prediction.ArrayRunner):
    framework = "jax"

    def is_out_of_memory(self, error: Exception) -> bool:
        is_on_device = isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in str(error)
        return is_on_device or super().is_out_of_memory(error)

    def to_framework(self, values: Array, dtype: str) -> jax.Array:
        if values.dtype in (np.float64, np.complex128):
            # A plain call would round them too.
            values = values.astype(jax.dtypes.canonicalize_dtype(values.dtype), copy=False)
            dtype = values.dtype.name
        return super().to_framework(values, dtype)

    def surely_runs(self, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
        # A plain call would compile each of its operations for this sample's shape.
        try:
            jax.eval_shape(lambda: self.call_model(args, kwargs))
        except Exception:
            return False
        return True
