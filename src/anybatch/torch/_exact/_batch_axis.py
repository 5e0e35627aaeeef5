"""Finding the batch axis of results that no rule has followed.

An axis of length 1 may be the batch's, or a single box. So the function is asked: it runs on the same sample
twice over, and the batch axis is the one that grows to 2.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anybatch._core import Path
from anybatch._exact import BATCH
from anybatch.torch._exact._nested import map_nested, open_objects, walk
from anybatch.torch._exact._randomness import taken_back
from anybatch.torch._exact._trial_run import tensors_restored

Axes = dict[Path, int | None]
"""For each tensor of an output, its batch axis."""


def is_ambiguous(outputs: Sequence[Any]) -> bool:
    """Whether some tensor has an axis of length 1 for every sample."""
    singles: dict[Path, set[int]] = {}
    for output in outputs:
        for path, leaf in walk(output):
            if isinstance(leaf, Tensor):
                found = {axis for axis, length in enumerate(leaf.shape) if length == 1}
                singles[path] = singles.get(path, found) & found
    return any(singles.values())


def probe(
    function: Callable[..., Any],
    arguments: Any,
    axes: Sequence[int | None],
    output: Any,
    device: torch.device,
    module: nn.Module | None = None,
) -> Axes | None:
    """The batch axes of `output`, given those of the tensors in `(args, kwargs)`. None if two samples fail.

    `module` is the one that `function` runs. It may have state, and may need the gradients of its activations.
    """
    supply = iter(axes)

    def doubled(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return 2 if leaf is BATCH else leaf
        axis = next(supply)
        return leaf.clone() if axis is None else torch.cat([leaf, leaf], axis)

    try:
        with torch.no_grad() if module is None else tensors_restored(module), taken_back(device):
            args, kwargs = map_nested(doubled, arguments)
            twice = dict(walk(open_objects(function(*args, **kwargs))))
    except Exception:
        return None
    found: Axes = {}
    for path, leaf in walk(output):
        if isinstance(leaf, Tensor):
            pairs = list(zip(leaf.shape, getattr(twice.get(path), "shape", ())))
            found[path] = pairs.index((1, 2)) if (1, 2) in pairs and len(pairs) == leaf.ndim else None
    return found
