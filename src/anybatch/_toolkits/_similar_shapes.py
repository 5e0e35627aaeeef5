"""Evaluating images of similar sizes at once, through `exact`, where a cost rule says that this is faster.

A call of the model costs as much as some number of pixels. A padded batch saves all calls but one, and pays for its
padding and for `exact`:

    40 x 50, 42 x 48, 44 x 50    6,216 pixels and three calls, or 6,600 pixels and one

The rule reads only sizes, so a dataset is always grouped in the same way. Either way gives the same results.

In PaddleSeg, `exact` runs the whole model, but not with `--aug_eval`, sliding windows or NHWC. In PaddleDetection it
runs the backbone and the neck. If it cannot run a model, one line says why, and equal shapes go on sharing batches.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import paddle

from anybatch._backends import PADDLE_HAS_PIR
from anybatch._core import Tree
from anybatch._patching import Patcher
from anybatch.paddle import exact

HeightAndWidth: TypeAlias = tuple[int, int]

# From `python -m benchmarks.exact_paddle`, where a call costs from 150 pixels for a U-Net to 4,000 for PP-LiteSeg.
_CALL_ON_A_CPU = 1_000
# An estimate, not measured: some milliseconds of Python, in which an accelerator gets through an image of 400 x 400.
_CALL_ON_AN_ACCELERATOR = 160_000
_SHARE_OF_EXACT = 0.08
_FEWEST_IMAGES = 200
"""Tracing a model takes about as long as so many calls save."""


def saving(sizes: Sequence[HeightAndWidth]) -> float:
    """What one batch of these images saves over a call for each, in pixels."""
    call = _CALL_ON_A_CPU if paddle.get_device() == "cpu" else _CALL_ON_AN_ACCELERATOR
    saved = call * (len(sizes) - 1)
    if len(set(sizes)) == 1:
        return saved
    heights, widths = zip(*sizes)
    padded: int = len(sizes) * max(heights) * max(widths)
    return saved + sum(height * width for height, width in sizes) - padded * (1 + _SHARE_OF_EXACT)


class SimilarShapes:
    """Runs a function of `[B, C, H, W]` on images of different sizes. After a failure it takes no more."""

    def __init__(
        self, function: Callable[[paddle.Tensor], Tree], name: str, images: int, patcher: Patcher
    ) -> None:
        self._name = name
        self._patcher = patcher
        self._exact = None
        if PADDLE_HAS_PIR and images >= _FEWEST_IMAGES:
            self._exact = exact(function, strict=True)

    def companions(
        self, group: Sequence[paddle.Tensor], others: Sequence[paddle.Tensor], room: int
    ) -> list[int]:
        """Which of the other images to add to a group of equal ones. An image is None if it must stay apart."""
        if self._exact is None or group[0] is None:
            return []
        sizes = [_size(image) for image in group]
        candidates = {at: _size(image) for at, image in enumerate(others) if _is_like(image, group[0])}
        # Add the best candidate until the group is full, and then go back to where the saving was greatest.
        chosen: list[int] = []
        best_count = 0
        best_saving = saving(sizes)
        while candidates and len(chosen) < room:
            best = max(candidates, key=lambda at: saving([*sizes, candidates[at]]))
            chosen.append(best)
            sizes.append(candidates.pop(best))
            if saving(sizes) > best_saving:
                best_count = len(chosen)
                best_saving = saving(sizes)
        return chosen[:best_count]

    def run(self, images: Sequence[paddle.Tensor]) -> list[Tree] | None:
        """What the function gives for each `[1, C, h, w]` alone. None if they have to run one at a time."""
        if self._exact is None:
            return None
        sizes = np.array([image.shape[1:] for image in images])
        _, height, width = sizes.max(0).tolist()
        padded = []
        for image in images:
            right = width - image.shape[3]
            below = height - image.shape[2]
            padded.append(paddle.nn.functional.pad(image, [0, right, 0, below]))
        try:
            with paddle.no_grad():
                results = self._exact.per_sample(paddle.concat(padded), sizes)
        except Exception as error:
            self._exact = None
            first_line = str(error).partition("\n")[0]
            reason = first_line.rpartition("cannot run as a batch: ")[2].rstrip(".")
            self._patcher.notify_once(f"evaluating only equal shapes at once in {self._name}: {reason}")
            return None
        self._patcher.notify_once("evaluating images of similar sizes at once too, with exact")
        return results


def without_data_parallel(model: paddle.nn.Layer) -> paddle.nn.Layer:
    """Evaluation has no gradients to exchange."""
    if isinstance(model, paddle.DataParallel):
        return next(iter(model.children()))
    return model


def _size(image: paddle.Tensor) -> HeightAndWidth:
    height, width = image.shape[2:]
    return height, width


def _is_like(image: paddle.Tensor, first: paddle.Tensor) -> bool:
    return image is not None and image.dtype == first.dtype and image.shape[:2] == first.shape[:2]
