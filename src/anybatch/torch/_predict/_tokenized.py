"""What the tokenizers and processors of Transformers return for one text, image or sound.

That is often a batch of one already, which `model(**sample)` takes. In a plain dict, a first axis of length 1 may
as well be a channel. Here the type decides it: token ids have one axis of their own, and a processor gives images and
sounds in batches only.
"""

import sys
from collections.abc import Hashable, Mapping

import numpy as np
import torch
from torch import Tensor

from anybatch._core import BatchError, Tree, is_number
from anybatch.torch._exact import tensor_leaves
from anybatch.torch._predict._items import as_tensor

_TYPES = {
    "transformers.tokenization_utils_base": "BatchEncoding",
    "transformers.feature_extraction_utils": "BatchFeature",
}


def is_tokenized(sample: object) -> bool:
    for module, name in _TYPES.items():
        kind = getattr(sys.modules.get(module), name, None)
        if kind is not None and isinstance(sample, kind):
            return True
    return False


def without_batch_axis(
    position: int, sample: Mapping[Hashable, Tree]
) -> tuple[dict[Hashable, Tree], list[Hashable]]:
    """The fields as those of any other sample, and the keys of those that the model must get as they are.

    The second kind has no row for the sample: the patches of an image, say, or the several images of one prompt.
    """
    fields = {key: _stacked(value) for key, value in sample.items()}
    arrays = [key for key, value in fields.items() if isinstance(value, Tensor) and value.ndim]
    if not arrays:
        return fields, []
    main = "input_ids" if "input_ids" in arrays else arrays[0]

    if main == "input_ids" and fields[main].ndim == 1:
        # Without `return_tensors`, a processor gives one text flat, but its image in a list.
        for key in arrays:
            if _is_list_of_arrays(sample[key]) and len(sample[key]) == 1:
                fields[key] = fields[key][0]
        return fields, []

    if len(fields[main]) != 1:
        raise _several_rows_error(position, sample, main, fields[main])
    as_given = []
    for key, value in fields.items():
        if key in arrays and len(value) == 1:
            fields[key] = value[0]
        elif key in arrays or (isinstance(value, list) and tensor_leaves(value)):
            as_given.append(key)
    return fields, as_given


def _is_list_of_arrays(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(entry, (np.ndarray, Tensor)) for entry in value)


def _stacked(value: Tree) -> Tree:
    """An array, or nested lists of numbers or arrays, as one tensor. Anything else stays as it is."""
    if is_number(value):
        return value
    if not isinstance(value, list) or all(map(is_number, value)):
        return as_tensor(value)
    rows = []
    for entry in value:
        if isinstance(entry, tuple):
            entry = list(entry)
        rows.append(_stacked(entry))
    if all(isinstance(row, Tensor) and row.shape == rows[0].shape for row in rows):
        return torch.stack(rows)
    return value


def _several_rows_error(
    position: int, sample: Mapping[Hashable, Tree], key: Hashable, rows: Tensor
) -> BatchError:
    return BatchError(
        f"Sample {position} is a {type(sample).__name__} whose {key!r} has shape {tuple(rows.shape)}, which "
        f"is a batch of {len(rows)}. Call the tokenizer or processor once for each sample.\n"
        "If that is the shape of one sample, as for the answers to a multiple-choice question, give a dict:\n"
        "  inputs=lambda sample: {key: torch.as_tensor(value) for key, value in sample.items()}"
    )
