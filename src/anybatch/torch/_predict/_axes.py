"""The batch axes of the tensors in a result."""

from torch import Tensor

from anybatch._core import Path, Tree
from anybatch._exact import prediction
from anybatch.torch._exact import leaves_with_paths, with_leaves
from anybatch.torch._predict._subclasses import find_subclass

Axes = prediction.Axes


def shapes_in(output: Tree) -> dict[Path, tuple[int, ...]]:
    return {path: tuple(leaf.shape) for path, leaf in leaves_with_paths(output) if isinstance(leaf, Tensor)}


def without_batch_axes(output: Tree, axes: Axes) -> Tree:
    """One sample's output without its batch axes. Objects such as a cache keep them, to go back into the model."""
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
            earlier_axes = (slice(None),) * axis
            index: tuple[slice | int, ...] = (*earlier_axes, 0)
            leaves.append(leaf[index])
    return with_leaves(output, leaves)
