"""torchvision's detectors, which resize and pad a list of images inside the model.

Each image is resized and padded as it would be alone. The backbone then runs exactly on the batch, and the
model's own `forward` finishes each image: anchors, proposals and suppression all depend on the padded size.
"""

import copy
import math
import sys
from collections.abc import Sequence

from torch import Tensor, nn

from anybatch._core import Tree, uncompiled
from anybatch._exact import prediction
from anybatch.geometry import resized_size
from anybatch.torch._edits import version_of
from anybatch.torch._exact import estimate_of, exact, leaves_with_paths, map_nested
from anybatch.torch._predict._adapter import ModelAdapter, pad_batch
from anybatch.torch._predict._axes import Axes
from anybatch.torch._predict._items import Item, Kind, as_tensor
from anybatch.torch._predict._subclasses import as_given_to_model, find_subclass, move_tensor


def is_detector(model: object) -> bool:
    transforms = sys.modules.get("torchvision.models.detection.transform")
    if transforms is None or not isinstance(getattr(model, "backbone", None), nn.Module):
        return False
    return isinstance(getattr(model, "transform", None), transforms.GeneralizedRCNNTransform)


def as_image(sample: Tree) -> Tensor:
    image = as_tensor(sample)
    if isinstance(image, Tensor) and image.ndim == 3:
        return image
    found = tuple(image.shape) if isinstance(image, Tensor) else type(sample).__name__
    problem = f"A detector takes each image as a tensor [C, H, W]; got {found}."
    paths = []
    for path, leaf in leaves_with_paths(sample):
        # Instance masks have three axes too, but hold no floats.
        if isinstance(leaf, Tensor) and leaf.ndim == 3 and leaf.is_floating_point():
            paths.append(path)
    if paths:
        raise TypeError(f"{problem} Give the path of the image:\n{prediction.choose_inputs(paths)}")
    raise TypeError(
        f"{problem} Give the function that turns a sample into such a tensor, of floats from 0 to 1:\n"
        "  inputs=TRANSFORM"
    )


class DetectorAdapter(ModelAdapter):
    """A detector's output is a list with each image's detections, whose tensors have no batch axis."""

    def prepare(self, position: int, sample: Tree) -> Item:
        """The item's shape is the one that the backbone will see, so that batches are planned by that."""
        image = as_image(sample)
        transform = self.model.transform
        size = transform.fixed_size or resized_size(
            (image.shape[1], image.shape[2]),
            short=min(transform.min_size[-1], transform.max_size),
            long=transform.max_size,
        )
        step = transform.size_divisible
        padded_size = [math.ceil(length / step) * step for length in size]
        kind = Kind(image.dtype, subclass=find_subclass(as_given_to_model(image)))
        return Item(position, image, image, [image], [(len(image), *padded_size)], kind)

    def call(self, item: Item) -> Tree:
        return self.model([move_tensor(item.value, self.device, copy=False)])

    def track(self, item: Item) -> None:
        return None

    def unbatch(self, item: Item, output: Tree, axes: Axes | None) -> Tree:
        if self._keep_batch_axis:
            return output
        return output[0]

    def run_batch(self, items: Sequence[Item]) -> list[tuple[Tree, Axes | None]]:
        images = [item.value.to(self.device) for item in items]
        # Each is a pair of torchvision's `ImageList` and the targets.
        transformed = [self.model.transform([image]) for image in images]
        if self._last_wrapper is None:
            self._last_wrapper = exact(self.model.backbone)
        batch, sizes = pad_batch([image_list.tensors[0] for image_list, _ in transformed], self.device)
        features = self._last_wrapper.per_sample(batch, sizes)
        self._estimate = estimate_of(self._last_wrapper)

        # The user's model is not touched: a shallow copy gets the two modules that are already computed.
        detector = copy.copy(uncompiled(self.model))
        results: list[tuple[Tree, Axes | None]] = []
        for image, own_transformed, own_features in zip(images, transformed, features):
            image_list, _ = own_transformed
            own_features = map_nested(_contiguous, own_features)
            detector._modules = {
                **detector._modules,
                "transform": _PrecomputedModule(self.model.transform, image, own_transformed),
                "backbone": _PrecomputedModule(self.model.backbone, image_list.tensors, own_features),
            }
            results.append((detector([image]), None))
        return results


class _PrecomputedModule:
    """A module whose output for one tensor is known. If a subclass's `forward` passes another, the module runs."""

    def __init__(self, module: nn.Module, known_input: Tensor, known_output: Tree) -> None:
        self._module = module
        self._known_input = known_input
        self._known_output = known_output
        self._version = version_of(known_input)

    def __call__(self, first: Tree, *rest: Tree, **more: Tree) -> Tree:
        asked = first[0] if isinstance(first, list) and len(first) == 1 else first
        same = asked is self._known_input and version_of(asked) == self._version
        if same and not more and all(argument is None for argument in rest):
            return self._known_output
        return self._module(first, *rest, **more)

    def __getattr__(self, name: str) -> object:
        return getattr(self._module, name)


def _contiguous(leaf: object) -> object:
    return leaf.contiguous() if isinstance(leaf, Tensor) else leaf
