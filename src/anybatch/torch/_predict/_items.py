"""The tensors of a sample."""

import numpy as np
import torch
from torch import Tensor

from anybatch._backends import backend_of, get_backend
from anybatch._core import Tree, is_number
from anybatch._exact import prediction
from anybatch.torch._exact import tensors_in

Item = prediction.PreparedSample
Kind = prediction.SampleKind


def as_tensor(value: Tree) -> Tree:
    """An array, a number or a list of numbers as a tensor. Anything else stays as it is."""
    if isinstance(value, Tensor):
        return value
    backend = backend_of(value)
    if backend is not None:
        array = np.array(backend.to_numpy(value))
        if array.dtype.kind in "OSU":
            return value
        return get_backend("torch").from_numpy(array, backend.dtype_name(value))
    if is_number(value) or (isinstance(value, list) and all(map(is_number, value))):
        return torch.tensor(value)
    return value


def count_bytes(values: Tree) -> int:
    """The bytes of the dense tensors among these values."""
    dense = [x for x in tensors_in(values) if x.layout is torch.strided]
    return sum(x.numel() * x.element_size() for x in dense)
