"""torchvision's detectors, which resize and pad a list of images inside the model.

Each image is resized and padded as it would be alone. The backbone then runs exactly on the batch, and the
model's own `forward` finishes each image: anchors, proposals and suppression all depend on the padded size.
"""

import copy
import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from anybatch._core import uncompiled
from anybatch._exact import prediction
from anybatch.geometry import resized_size
from anybatch.torch._edits import version_of
from anybatch.torch._exact import estimate_of, exact, leaves_with_paths, map_nested
from anybatch.torch._predict._adapter import ModelAdapter, pad_batch
from anybatch.torch._predict._axes import Axes
from anybatch.torch._predict._items import Item, Kind, as_tensor
from anybatch.torch._predict._subclasses import as_given_to_model, find_subclass, move_tensor


def is_detector(model: Any) -> bool:
    transforms = sys.modules.get("torchvision.models.detection.transform")
    if transforms is None or not isinstance(getattr(model, "backbone", None), nn.Module):
        return False
    return isinstance(getattr(model, "transform", None), transforms.GeneralizedRCNNTransform)


def as_image(sample: Any) -> Tensor:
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

    def prepare(self, position: int, sample: Any) -> Item:
        image, transform = as_image(sample), self.model.transform
        size = transform.fixed_size or resized_size(
            (image.shape[1], image.shape[2]),
            short=min(transform.min_size[-1], transform.max_size),
            long=transform.max_size,
        )
        step = transform.size_divisible
        shape = (len(image), *(-(-length // step) * step for length in size))
        subclass = find_subclass(as_given_to_model(image))
        return Item(position, image, image, [image], [shape], Kind(image.dtype, subclass=subclass))

    def call(self, item: Item) -> Any:
        return self.model([move_tensor(item.value, self.device, copy=False)])

    def track(self, item: Item) -> None:
        return None

    def unbatch(self, item: Item, output: Any, axes: Axes | None) -> Any:
        if self._keep_batch_axis:
            return output
        return output[0]

    def run_batch(self, items: Sequence[Item]) -> list[tuple[Any, Axes | None]]:
        images = [item.value.to(self.device) for item in items]
        resized = [self.model.transform([image]) for image in images]
        if self._last_wrapper is None:
            self._last_wrapper = self._wrappers["backbone"] = exact(self.model.backbone)
        features = self._last_wrapper.per_sample(
            *pad_batch([each.tensors[0] for each, _ in resized], self.device)
        )
        self._estimate = estimate_of(self._last_wrapper)
        detector = copy.copy(uncompiled(self.model))
        results: list[tuple[Any, Axes | None]] = []
        for image, transformed, own in zip(images, resized, features):
            own = map_nested(lambda x: x.contiguous() if isinstance(x, Tensor) else x, own)
            detector._modules = {
                **detector._modules,
                "transform": _PrecomputedModule(self.model.transform, image, transformed),
                "backbone": _PrecomputedModule(self.model.backbone, transformed[0].tensors, own),
            }
            results.append((detector([image]), None))
        return results


class _PrecomputedModule:
    """A module whose result for one tensor is known. A subclass's `forward` may ask for another, and gets it."""

    def __init__(self, module: nn.Module, known_input: Tensor, known_output: Any) -> None:
        self._module, self._known_input, self._known_output = module, known_input, known_output
        self._version = version_of(known_input)

    def __call__(self, first: Any, *rest: Any, **more: Any) -> Any:
        asked = first[0] if isinstance(first, list) and len(first) == 1 else first
        same = asked is self._known_input and version_of(asked) == self._version
        if same and not more and all(argument is None for argument in rest):
            return self._known_output
        return self._module(first, *rest, **more)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
