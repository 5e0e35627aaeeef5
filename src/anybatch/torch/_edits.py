"""Telling whether a tensor was changed in place."""

from itertools import count

from torch import Tensor

_always_new = count(-1, -1)


def version_of(tensor: Tensor) -> int:
    """A number that changes when the tensor is written to. Inference tensors keep no count, and give 0.

    The count is private in PyTorch 2.14. Without it every tensor looks changed, which costs only time:
    test_a_tensor_without_a_version_always_looks_changed.
    """
    if tensor.is_inference():
        return 0
    version: int | None = getattr(tensor, "_version", None)
    return next(_always_new) if version is None else version
