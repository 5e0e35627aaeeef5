"""Tensor subclasses, which carry more than their values.

MONAI's `MetaTensor` hands its affine from each operation to the next, and a model may read or change it. A
padded batch is one tensor, so it cannot do that for each of its samples, and we cannot know what a subclass
would have done. Such samples run one at a time. torchvision's `tv_tensors` turn plain in their first
operation, which is adding the batch axis, so they are batched like any other tensor.
"""

import torch
from torch import Tensor, nn

from anybatch._core import Tree
from anybatch.torch._exact import flatten

_PLAIN_TYPES = (Tensor, nn.Parameter)


def as_given_to_model(tensor: Tensor) -> Tensor:
    """A plain tensor if adding the batch axis gives one, or else the tensor itself."""
    if type(tensor) is Tensor:
        return tensor
    batch_of_one = tensor[None]
    return batch_of_one[0] if type(batch_of_one) is Tensor else tensor


def find_subclass(value: Tree) -> type | None:
    """The type of the first tensor in a nest that is not a plain one."""
    for leaf in flatten(value):
        if isinstance(leaf, Tensor) and type(leaf) not in _PLAIN_TYPES:
            return type(leaf)
    return None


def move_tensor(tensor: Tensor, device: torch.device | None, *, copy: bool) -> Tensor:
    """`tensor.to(device)` that keeps a subclass's type and attributes, as the model would have got them."""
    if not copy and tensor.device == device:
        return tensor
    moved = tensor.to(device, copy=copy)
    if type(tensor) in _PLAIN_TYPES:
        return moved
    if type(moved) is not type(tensor):
        moved = moved.as_subclass(type(tensor))
    for name, value in vars(tensor).items():
        vars(moved).setdefault(name, value)
    return moved
