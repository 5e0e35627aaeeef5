"""`anybatch.check_padding`, which takes any callable, and so can compare only its outputs."""

from collections.abc import Callable
from typing import Any

from anybatch._backends import backend_of
from anybatch._check_padding._batches import Fill
from anybatch._check_padding._check import DEFAULT_LIMIT, ArrayVisitor, PaddingCheck
from anybatch._check_padding._comparison import arrays_in
from anybatch._check_padding._report import Leak, exact_advice
from anybatch._core import InputSelector, Tree, argument_binder, evaluating, read_inputs


def check_padding(
    model: Callable[..., Tree],
    samples: Any,
    *,
    inputs: InputSelector = None,
    fill: Fill = 0,
    limit: int = DEFAULT_LIMIT,
    tolerance: float | None = None,
    framework: str | None = None,
) -> Leak:
    """Compare a model's outputs for a padded batch with those for each sample alone.

    Args:
        model: A Paddle, Keras or PyTorch model, which runs in evaluation mode, or any function of a batch.
        samples: A dataset or an iterable. Each is an array, or a tuple or dict of the model's arguments,
            with no batch axis. Their sizes must differ.
        inputs: The path of the model's input within a sample, or a function that gives it.
        fill: What to pad with, at the end of each axis: a number, or numbers by path with 0 for the rest.
        limit: How many of the first samples to use, 8 by default.
        tolerance: The `error` that still counts as equal. By default 1e-4, and 2e-2 in half precision.
        framework: The arrays that the model takes. By default its own framework's, or else the samples'.

    Examples:
        >>> import numpy as np, anybatch as ab
        >>> samples = [np.arange(1.0, 4.0), np.arange(1.0, 7.0)]
        >>> ab.check_padding(lambda batch: batch.sum(1), samples).ok
        True
        >>> report = ab.check_padding(lambda batch: batch.mean(1), samples)
        >>> report.error, report.cause
        (0.5, 'amount')
    """
    arguments = argument_binder(model)
    returned_by: set[str] = set()

    def run(batch: Tree, _: ArrayVisitor | None) -> Tree:
        args, kwargs = arguments(batch)
        output = model(*args, **kwargs)
        for _path, array in arrays_in(output):
            returned_by.add(getattr(backend_of(array), "name", "numpy"))
        return output

    def advice() -> str:
        # The arrays that a function returns tell which framework it is written in.
        return exact_advice(min(returned_by - {"numpy"}, default=None), inputs)

    framework = framework or _framework_of(model)
    with evaluating(model):
        check = PaddingCheck(run, read_inputs(samples, inputs), fill, limit, tolerance, framework)
        return check.report(advice)


def _framework_of(model: object) -> str | None:
    """The framework whose tensors a model needs.

    Keras converts arrays itself, and has a base class from whichever framework it runs on.
    """
    for base in type(model).__mro__:
        package = base.__module__.partition(".")[0]
        if package in ("paddle", "torch"):
            return package
    return None
