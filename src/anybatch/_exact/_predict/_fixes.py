"""Errors about a sample that the model cannot take, and what to pass as `inputs` to fix them."""

from collections.abc import Sequence

from anybatch._core import Path, format_path
from anybatch._exact._predict._items import PreparedSample

_MOST_CHOICES = 6


def choose_inputs(paths: Sequence[Path]) -> str:
    """One line to paste for each path. Which of them the model takes is for the user to say."""
    lines = []
    for path in paths[:_MOST_CHOICES]:
        is_position = len(path) == 1 and isinstance(path[0], int)
        selector = path[0] if is_position else format_path(path)
        lines.append(f"  inputs={selector!r}")
    return "\n".join(lines)


def no_tensor_error(position: int, sample: object) -> TypeError:
    return TypeError(
        f"Sample {position} is a {type(sample).__name__} with no tensor or array in it. Give the "
        "function that turns a sample into the model's input:\n"
        "  predict(model, samples, inputs=TRANSFORM)"
    )


def failure_text(error: Exception | str, item: PreparedSample) -> str:
    """The model's own error, after the sample's position."""
    shapes = " and ".join(str(tuple(tensor.shape)) for tensor in item.tensors)
    return f"Sample {item.position}, of shape {shapes}, fails in the model, as it would alone:\n  {error}"


def inputs_advice(item: PreparedSample, paths: Sequence[Path]) -> str:
    """For a sample of several fields. `paths` are those of its tensors."""
    arrays = [path for path, tensor in zip(paths, item.tensors) if len(tensor.shape)]
    return (
        "\nIf only a part of each sample is for the model, give its path, or a function that picks it:\n"
        + choose_inputs(arrays or paths)
    )
