"""A detector's backbone and neck on images of different sizes at once.

Heads and their post-processing read values in Python, so `exact` cannot take the whole detector. For each image the
detector runs as usual, with a backbone and a neck that hand back what `exact` has computed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import paddle
from paddle.nn import Layer

from anybatch._core import Tree
from anybatch._patching import Patcher
from anybatch._toolkits._equal_shapes import QueuedSample
from anybatch._toolkits._similar_shapes import SimilarShapes, without_data_parallel


class SharedFeatures:
    def __init__(self, model: Layer, images: int, patcher: Patcher) -> None:
        model = without_data_parallel(model)
        parts = dict(model.named_children())
        self._backbone = parts.get("backbone")
        self._neck = parts.get("neck")
        self._similar = None
        if self._backbone is not None and getattr(model, "data_format", "NCHW") == "NCHW":
            function = partial(_run_backbone_and_neck, self._backbone, self._neck)
            self._similar = SimilarShapes(function, type(model).__name__, images, patcher)

    def companions(self, group: list[Tree], others: list[Tree], room: int) -> list[int]:
        if self._similar is None:
            return []
        return self._similar.companions(list(map(_image, group)), list(map(_image, others)), room)

    @contextmanager
    def precomputed_for(self, member: QueuedSample) -> Iterator[None]:
        """Inside, the two layers do no work for this image. Called with anything else, they run as usual."""
        assert self._similar is not None
        group = member.group
        if member.position == 0:
            group.results = self._similar.run(list(map(_image, group.samples)))
        if group.results is None:
            yield
            return
        image = _image(member.sample)
        levels, pyramid = group.results[member.position]

        def backbone(forward: Callable[..., Tree], *args: object, **kwargs: object) -> Tree:
            is_expected = len(args) == 1 and not kwargs and _image(args[0]) is image
            return list(levels) if is_expected else forward(*args, **kwargs)

        def neck(forward: Callable[..., Tree], features: Tree, *args: object, **kwargs: object) -> Tree:
            is_expected = isinstance(features, list) and list(map(id, features)) == list(map(id, levels))
            # YOLOv3 tells its neck whether it is part of a tracker, which by default it is not.
            has_defaults = not kwargs and all(argument is False for argument in args)
            return pyramid if is_expected and has_defaults else forward(features, *args, **kwargs)

        with ExitStack() as undo:
            for layer, forward in ((self._backbone, backbone), (self._neck, neck)):
                if layer is not None and "forward" not in vars(layer):
                    vars(layer)["forward"] = partial(forward, layer.forward)
                    undo.callback(vars(layer).pop, "forward")
            yield


def _run_backbone_and_neck(backbone: Layer, neck: Layer | None, images: paddle.Tensor) -> tuple[Tree, Tree]:
    levels = backbone({"image": images})
    if not isinstance(levels, (list, tuple)):
        raise TypeError("The backbone gives no list of levels.")
    if neck is None:
        return levels, None
    return levels, neck(list(levels))


def _image(batch: object) -> paddle.Tensor | None:
    image = batch.get("image") if isinstance(batch, dict) else None
    return image if isinstance(image, paddle.Tensor) and image.ndim == 4 else None
