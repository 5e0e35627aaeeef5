"""Errors about a sample that the model cannot take, with advice on what to pass as `inputs`."""

from collections.abc import Hashable, Mapping

from torch import Tensor

from anybatch._core import Tree
from anybatch._exact import prediction
from anybatch.torch._exact import leaves_with_paths
from anybatch.torch._predict._items import Item
from anybatch.torch._predict._tokenized import is_tokenized


def name_sample(error: Exception, item: Item, *, as_keywords: bool) -> None:
    """Put the sample's position at the start of the model's own error, and advice at its end."""
    text = prediction.failure_text(error, item)
    error.args = (text + _advice(item, as_keywords), *error.args[1:])


def _advice(item: Item, as_keywords: bool) -> str:
    if isinstance(item.value, Tensor) or is_tokenized(item.sample):
        return ""
    if isinstance(item.value, Mapping) and (as_keywords or "input_ids" in item.value):
        keys = _keys_with_batch_axis(item.value)
        if keys:
            rows = ", ".join(f"{key!r}: sample[{key!r}][0]" for key in keys)
            return (
                "\nThe arrays of a dict get a batch axis. If these have one already, take it out:\n"
                f"  inputs=lambda sample: {{**sample, {rows}}}"
            )
    paths = [path for path, leaf in leaves_with_paths(item.value) if isinstance(leaf, Tensor)]
    return prediction.inputs_advice(item, paths)


def _keys_with_batch_axis(fields: Mapping[Hashable, Tree]) -> list[Hashable]:
    """The fields with a first axis of length 1, if the dict looks like a batch of one. Otherwise none."""
    tensors = {key: value for key, value in fields.items() if isinstance(value, Tensor)}
    matrices = [tensor for tensor in tensors.values() if tensor.ndim > 1]
    if not matrices or any(len(matrix) != 1 for matrix in matrices):
        return []
    return [key for key, tensor in tensors.items() if tensor.shape[:1] == (1,)]
