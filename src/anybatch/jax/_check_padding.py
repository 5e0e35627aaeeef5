"""`check_padding` for JAX, which can also look inside the model."""

from collections.abc import Callable

from anybatch._check_padding import DEFAULT_LIMIT, ArrayVisitor, Fill, Leak, PaddingCheck, exact_advice
from anybatch._core import InputSelector, Tree, read_inputs
from anybatch._exact import prediction
from anybatch.jax._intermediates import show_intermediates
from anybatch.jax._layers import in_evaluation_mode


def check_padding(
    model: Callable[..., Tree],
    samples: object,
    *,
    inputs: InputSelector = None,
    fill: Fill = 0,
    limit: int = DEFAULT_LIMIT,
    tolerance: float | None = None,
) -> Leak:
    """Compare a plain padded batch with each sample alone, and name the first layer or operation that differs.

    Layers of Flax, Equinox and Keras are named wherever the function calls them.
    Code between layers is given by its operation and line, and its `Leak.module` is "". A scan counts as one
    operation.

    Args:
        model: A function of a batch, as for `predict`.
        samples: A dataset or any iterable of samples, with no batch axis. Their sizes must differ.
        inputs: The path of the model's input within a sample, or a function that gives it.
        fill: What to pad with, at the end of each axis: a number, or numbers by path with 0 for the rest.
        limit: How many of the first samples to use, 8 by default.
        tolerance: The `error` that still counts as equal. By default 1e-4, and 2e-2 in half precision.

    Examples:
        >>> import numpy as np
        >>> from anybatch.jax import check_padding
        >>> clips = [np.ones((frames, 4), np.float32) for frames in (9, 30)]
        >>> report = check_padding(lambda batch: (2 * batch).mean(axis=1), clips)
        >>> report.ok, report.cause, "First difference: mean at" in str(report)
        (False, 'amount', True)
    """
    reader = prediction.SignatureReader(model)
    model = in_evaluation_mode(model)

    def run(batch: Tree, visit: ArrayVisitor | None) -> Tree:
        args, kwargs = reader.arguments(batch)
        if visit is None:
            return model(*args, **kwargs)
        show_intermediates(lambda: model(*args, **kwargs), visit)
        return None

    stream = map(reader.taken, read_inputs(samples, inputs))
    return PaddingCheck(run, stream, fill, limit, tolerance, "jax").report(exact_advice("jax", inputs))
