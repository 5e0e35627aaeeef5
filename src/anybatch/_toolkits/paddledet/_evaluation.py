"""PaddleDetection's `Trainer` evaluating several images at once. `_equal_shapes` explains the method.

The reader's batch transforms see one image at a time, so each is padded to its stride just as at batch size 1.
Some of the toolkit's models are written for one image, and silently decode a batch by its first. So a group's
boxes are compared with those of one of its images alone, until that has shown the model to be right.

Images of different sizes share only the backbone and the neck. The rest of the model then runs for each in its turn.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import wraps
from itertools import chain
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import paddle

from anybatch._core import Array, Tree
from anybatch._patching import Patcher
from anybatch._toolkits._equal_shapes import QueuedSample, ReadAhead, rounding_tolerance, sort_by_stored_size
from anybatch._toolkits._heads import is_ground_truth
from anybatch._toolkits.paddledet._features import SharedFeatures

if TYPE_CHECKING:
    from ppdet.data.reader import BaseDataLoader
    from ppdet.engine import Trainer

DetBatch: TypeAlias = dict[str, paddle.Tensor]

_PER_BOX_OUTPUTS = ("bbox", "mask")
_BOXES_COMPARED = 10
_BOX_COLUMNS = 6
_TYPICAL_BOX_SIDE = 100
"""In pixels. It turns the tolerance for scores into one for corners."""
_AREA_TOLERANCE = 1e-2


def evaluate_in_groups(evaluate: Callable[..., object], patcher: Patcher) -> Callable[..., object]:
    """A replacement for `Trainer._eval_with_loader`."""
    batch_size = patcher.options.eval_batch_size or 1

    @wraps(evaluate)
    def in_groups(trainer: Trainer, reader: BaseDataLoader) -> object:
        if not hasattr(reader, "dataloader"):
            return evaluate(trainer, reader)
        patcher.notify_once(f"evaluating up to {batch_size} images of equal shape at once")
        model = trainer.model
        grouped_model = _GroupedModel(model, len(reader.dataloader.dataset), patcher)

        def samples() -> Iterator[Tree]:
            loader = _one_at_a_time(reader.dataloader, any_order=_ignores_order(trainer._metrics))
            # The trainer's callbacks run before the first sample and after the last, and find the real model.
            trainer.model = grouped_model
            for member in ReadAhead(
                iter(loader), grouped_model.shape_of, batch_size, grouped_model.features.companions
            ):
                grouped_model.current = member
                yield member.sample
            trainer.model = model

        try:
            return evaluate(trainer, samples())
        finally:
            trainer.model = model

    return in_groups


def _ignores_order(metrics: list[object]) -> bool:
    """COCO's evaluation goes by image id. VOC's breaks ties between scores by the order of the images."""
    return all(type(metric).__name__ == "COCOMetric" for metric in metrics)


def _one_at_a_time(loader: paddle.io.DataLoader, *, any_order: bool) -> paddle.io.DataLoader:
    dataset = loader.dataset
    indices = list(chain.from_iterable(loader.batch_sampler))
    if any_order:
        indices = sort_by_stored_size(
            indices, lambda index: (dataset.roidbs[index]["h"], dataset.roidbs[index]["w"])
        )
    return paddle.io.DataLoader(
        dataset,
        batch_sampler=[[index] for index in indices],
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        use_shared_memory=loader.use_shared_memory,
    )


def _inputs(batch: DetBatch) -> DetBatch:
    return {key: value for key, value in batch.items() if not is_ground_truth(key)}


def _shape(batch: Tree) -> Hashable:
    """None for what cannot be joined with others, such as the several scales of one image."""
    if not isinstance(batch, dict):
        return None
    inputs = _inputs(batch)
    if not all(isinstance(value, paddle.Tensor) for value in inputs.values()):
        return None
    return tuple((key, tuple(value.shape), value.dtype) for key, value in inputs.items())


class _GroupedModel:
    """Called with one image, it runs the model on that image's whole group."""

    def __init__(self, model: paddle.nn.Layer, images: int, patcher: Patcher) -> None:
        self.current: QueuedSample | None = None
        self.features = SharedFeatures(model, images, patcher)
        self._model = model
        self._patcher = patcher
        self._gave_up = False
        self._has_masks = False
        self._verified: set[bool] = set()
        """The kinds of group that have given the right boxes: True if all images were scaled alike, else False."""

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    def shape_of(self, batch: Tree) -> Hashable:
        """Mask R-CNN pastes a batch's masks at the wrong images' sizes. So with masks, those must be equal too."""
        shape = _shape(batch)
        if self._has_masks and shape is not None:
            return shape, _scaling(batch)
        return shape

    def __call__(self, batch: Tree) -> Tree:
        assert self.current is not None
        group = self.current.group
        if not group.has_one_shape:
            with self.features.precomputed_for(self.current):
                return self._model(batch)
        if self.current.position == 0 and len(group.samples) > 1 and not self._gave_up:
            group.results = self._run_group(group.samples)
        if group.results is None:
            return self._model(batch)
        return group.results[self.current.position]

    def _run_group(self, samples: list[DetBatch]) -> list[DetBatch] | None:
        """Each image's outputs, or None if the images have to run one at a time."""
        joined = {key: paddle.concat([sample[key] for sample in samples]) for key in _inputs(samples[0])}
        try:
            results = _split(self._model(joined), len(samples))
        except Exception as error:
            return self._give_up(f"raises {type(error).__name__} on {len(samples)} images at once")
        if results is None:
            return self._give_up("does not say which of a batch's results belong to which image")

        scaled_otherwise = [
            at for at, sample in enumerate(samples) if _scaling(sample) != _scaling(samples[0])
        ]
        scaled_alike = not scaled_otherwise
        self._has_masks = "mask" in results[0]
        if self._has_masks and not scaled_alike:
            return None
        if scaled_alike in self._verified:
            return results
        at = scaled_otherwise[-1] if scaled_otherwise else len(samples) - 1
        alone = self._model(dict(samples[at]))
        if not _same_boxes(results[at], alone):
            return self._give_up("gives an image other boxes in a batch than alone")
        if self._has_masks and not _same_masks(results[at], alone):
            return self._give_up("gives an image other masks in a batch than alone")
        if len(_boxes(alone)):
            self._verified.update({True, scaled_alike})
        return results

    def _give_up(self, reason: str) -> list[DetBatch] | None:
        self._gave_up = True
        self._patcher.notify_once(
            f"evaluating one image at a time, since {type(self._model).__name__} {reason}"
        )
        return None


def _scaling(sample: DetBatch) -> Hashable:
    return tuple(sample[key].numpy().tobytes() for key in ("im_shape", "scale_factor") if key in sample)


def _split(outputs: object, count: int) -> list[DetBatch] | None:
    """The models join all images' boxes into one array, and count each image's in `bbox_num`."""
    if not isinstance(outputs, dict) or "bbox" not in outputs or "bbox_num" not in outputs:
        return None
    if outputs.keys() - {"bbox_num", *_PER_BOX_OUTPUTS}:
        return None
    arrays = {key: np.asarray(value) for key, value in outputs.items()}
    counts = arrays.pop("bbox_num").ravel()
    if len(counts) != count or any(len(array) != counts.sum() for array in arrays.values()):
        return None
    results = []
    for at, end in enumerate(np.cumsum(counts)):
        rows = {key: array[end - counts[at] : end] for key, array in arrays.items()}
        rows["bbox_num"] = counts[at : at + 1]
        results.append({key: paddle.to_tensor(array, place="cpu") for key, array in rows.items()})
    return results


def _boxes(outputs: DetBatch) -> Array:
    """Rows of class, score and corners, best first. A row of class -1, or of score 0, stands for no box."""
    boxes = np.asarray(outputs["bbox"], "float64")
    if boxes.ndim != 2 or boxes.shape[1] < _BOX_COLUMNS:
        return np.zeros((0, _BOX_COLUMNS))
    boxes = boxes[(boxes[:, 0] >= 0) & (boxes[:, 1] > 0)]
    best_first: Array = boxes[np.argsort(-boxes[:, 1], kind="stable")]
    return best_first


def _same_boxes(in_batch: DetBatch, alone: DetBatch) -> bool:
    """Whether the best boxes of each are among the other's. Rounding may reorder boxes of nearly equal scores."""
    these = _boxes(in_batch)
    those = _boxes(alone)
    return _best_are_among(these, those) and _best_are_among(those, these)


def _best_are_among(boxes: Array, others: Array) -> bool:
    if not len(others):
        return not len(boxes)
    tolerance = rounding_tolerance()
    for box in boxes[:_BOXES_COMPARED]:
        gaps = np.abs(others - box)
        same_class = gaps[:, 0] == 0
        same_score = gaps[:, 1] <= tolerance
        same_corners = (gaps[:, 2:] <= tolerance * _TYPICAL_BOX_SIDE).all(1)
        if not (same_class & same_score & same_corners).any():
            return False
    return True


def _same_masks(in_batch: DetBatch, alone: DetBatch) -> bool:
    these = np.asarray(in_batch["mask"])
    those = np.asarray(alone["mask"])
    areas = (these == 1).sum(), (those == 1).sum()
    return these.shape[1:] == those.shape[1:] and bool(np.isclose(*areas, rtol=_AREA_TOLERANCE))
