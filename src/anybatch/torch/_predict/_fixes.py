"""Errors about a sample that the model cannot take, and what to pass as `inputs` to mend them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from anybatch._paths import Path, spell
from anybatch.torch._exact import walk
from anybatch.torch._predict._items import Item
from anybatch.torch._predict._tokenized import is_tokenized

_MOST_CHOICES = 6


def choose_inputs(paths: Sequence[Path]) -> str:
    """One line to paste for each path. Which of them the model takes is for the user to say."""
    lines = []
    for path in paths[:_MOST_CHOICES]:
        is_position = len(path) == 1 and isinstance(path[0], int)
        lines.append(f"  inputs={path[0] if is_position else spell(path)!r}")
    return "\n".join(lines)


def no_tensor(position: int, sample: Any) -> TypeError:
    return TypeError(
        f"Sample {position} is a {type(sample).__name__} with no tensor or array in it. Give the "
        "function that turns a sample into the model's input:\n"
        "  predict(model, samples, inputs=TRANSFORM)"
    )


def name_sample(error: Exception, item: Item, *, as_keywords: bool) -> None:
    """Put the sample's position at the start of the model's own error, and advice at its end."""
    shapes = " and ".join(str(tuple(tensor.shape)) for tensor in item.tensors)
    text = f"Sample {item.position}, of shape {shapes}, fails in the model, as it would alone:\n  {error}"
    error.args = (text + _advice(item, as_keywords), *error.args[1:])


def _advice(item: Item, as_keywords: bool) -> str:
    if isinstance(item.value, Tensor) or is_tokenized(item.sample):
        return ""
    if isinstance(item.value, Mapping) and (as_keywords or "input_ids" in item.value):
        shapes = {key: value.shape for key, value in item.value.items() if isinstance(value, Tensor)}
        keys = [key for key, shape in shapes.items() if shape[:1] == (1,)]
        matrices = [key for key, shape in shapes.items() if len(shape) > 1]
        if matrices and set(matrices) <= set(keys):
            rows = ", ".join(f"{key!r}: sample[{key!r}][0]" for key in keys)
            return (
                "\nThe arrays of a dict get a batch axis. If these have one already, take it out:\n"
                f"  inputs=lambda sample: {{**sample, {rows}}}"
            )
    paths = [path for path, leaf in walk(item.value) if isinstance(leaf, Tensor)]
    arrays = [path for path, tensor in zip(paths, item.tensors) if tensor.ndim]
    return (
        "\nIf only a part of each sample is for the model, give its path, or a function that picks it:\n"
        + choose_inputs(arrays or paths)
    )
