"""The batch axes of the tensors in a result."""

from typing import Any

from torch import Tensor

from anybatch._core import Path
from anybatch._exact import prediction
from anybatch.torch._exact import leaves_with_paths, with_leaves
from anybatch.torch._predict._subclasses import find_subclass

Axes = prediction.Axes


def shapes_in(output: Any) -> dict[Path, tuple[int, ...]]:
    return {path: tuple(leaf.shape) for path, leaf in leaves_with_paths(output) if isinstance(leaf, Tensor)}


def without_batch_axes(output: Any, axes: Axes) -> Any:
    """Objects such as a cache are not entered. Their tensors keep the axis, so that the model can take them back."""
    leaves = []
    for path, leaf in leaves_with_paths(output):
        axis = axes.get(path)
        if axis is None or not isinstance(leaf, Tensor):
            leaves.append(leaf)
        elif find_subclass(leaf) is None:
            leaves.append(leaf.squeeze(axis))
        elif axis == 0:
            # A subclass may tell indexing from squeezing: MONAI then takes a sample's metadata from a batch's.
            leaves.append(leaf[0])
        else:
            leaves.append(leaf[(slice(None),) * axis + (0,)])
    return with_leaves(output, leaves)
