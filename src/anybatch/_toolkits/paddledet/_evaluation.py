"""PaddleDetection's `Trainer` evaluating several images at once. `_equal_shapes` explains the method.

The reader's batch transforms see one image at a time, so each is padded to its stride just as at batch size 1.
Some of the toolkit's models are written for one image, and silently decode a batch by its first. So a group's
boxes are compared with those of one of its images alone, until that has shown the model to be right.

Images of different sizes share only the backbone and the neck. The rest of the model then runs for each in its turn.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import wraps
from typing import Any

import numpy as np
import paddle

from anybatch._patching import Patches
from anybatch._toolkits._equal_shapes import Member, by_stored_size, read_ahead
from anybatch._toolkits._heads import is_ground_truth
from anybatch._toolkits.paddledet._features import SharedFeatures

Batch = dict[str, Any]

_ROWS_OF_BOXES = ("bbox", "mask")
_BOXES_COMPARED = 10
_SCORE_TOLERANCE = 1e-2
_PIXEL_TOLERANCE = 1.0


def evaluate_in_groups(evaluate: Callable[[Any, Any], Any], patches: Patches) -> Any:
    """A replacement for `Trainer._eval_with_loader`."""
    batch_size = patches.options.eval_batch_size or 1

    @wraps(evaluate)
    def in_groups(trainer: Any, reader: Any) -> Any:
        if not hasattr(reader, "dataloader"):
            return evaluate(trainer, reader)
        patches.tell_once(f"evaluating up to {batch_size} images of equal shape at once")
        model = trainer.model
        stand_in = _GroupedModel(model, len(reader.dataloader.dataset), patches)

        def samples() -> Iterator[Any]:
            loader = _one_at_a_time(reader.dataloader, any_order=_ignores_order(trainer._metrics))
            # The trainer's callbacks run before the first sample and after the last, and find the real model.
            trainer.model = stand_in
            for member in read_ahead(
                iter(loader), stand_in.shape_of, batch_size, stand_in.features.companions
            ):
                stand_in.current = member
                yield member.sample
            trainer.model = model

        try:
            return evaluate(trainer, samples())
        finally:
            trainer.model = model

    return in_groups


def _ignores_order(metrics: list[Any]) -> bool:
    """COCO's evaluation goes by image id. VOC's breaks ties between scores by the order of the images."""
    return all(type(metric).__name__ == "COCOMetric" for metric in metrics)


def _one_at_a_time(loader: Any, *, any_order: bool) -> Any:
    dataset = loader.dataset
    indices = [index for batch in loader.batch_sampler for index in batch]
    if any_order:
        indices = by_stored_size(
            indices, lambda index: (dataset.roidbs[index]["h"], dataset.roidbs[index]["w"])
        )
    return paddle.io.DataLoader(
        dataset,
        batch_sampler=[[index] for index in indices],
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        use_shared_memory=loader.use_shared_memory,
    )


def _inputs(batch: Batch) -> Batch:
    return {key: value for key, value in batch.items() if not is_ground_truth(key)}


def _shape(batch: Any) -> Hashable:
    """None for what cannot be joined with others, such as the several scales of one image."""
    if not isinstance(batch, dict):
        return None
    inputs = _inputs(batch)
    if not all(isinstance(value, paddle.Tensor) for value in inputs.values()):
        return None
    return tuple((key, tuple(value.shape), value.dtype) for key, value in inputs.items())


class _GroupedModel:
    """Called with one image, it runs the model on that image's whole group."""

    def __init__(self, model: Any, images: int, patches: Patches) -> None:
        self.current: Member | None = None
        self.features = SharedFeatures(model, images, patches)
        self._model = model
        self._patches = patches
        self._gave_up = False
        self._has_masks = False
        self._shown_right: set[bool] = set()
        """For groups whose images were all scaled alike (True), and for the others (False)."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def shape_of(self, batch: Any) -> Hashable:
        """Mask R-CNN pastes a batch's masks at the wrong images' sizes. So with masks, those must be equal too."""
        shape = _shape(batch)
        return (shape, _scaling(batch)) if self._has_masks and shape is not None else shape

    def __call__(self, batch: Any) -> Any:
        assert self.current is not None
        group = self.current.group
        if not group.has_one_shape:
            with self.features.given_to(self.current):
                return self._model(batch)
        if self.current.position == 0 and len(group.samples) > 1 and not self._gave_up:
            group.results = self._run_group(group.samples)
        if group.results is None:
            return self._model(batch)
        return group.results[self.current.position]

    def _run_group(self, samples: list[Batch]) -> list[Batch] | None:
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
        if scaled_alike in self._shown_right:
            return results
        at = scaled_otherwise[-1] if scaled_otherwise else len(samples) - 1
        alone = self._model(dict(samples[at]))
        if not _same_boxes(results[at], alone):
            return self._give_up("gives an image other boxes in a batch than alone")
        if self._has_masks and not _same_masks(results[at], alone):
            return self._give_up("gives an image other masks in a batch than alone")
        if len(_boxes(alone)):
            self._shown_right.update({True, scaled_alike})
        return results

    def _give_up(self, reason: str) -> list[Batch] | None:
        self._gave_up = True
        self._patches.tell_once(
            f"evaluating one image at a time, since {type(self._model).__name__} {reason}"
        )
        return None


def _scaling(sample: Batch) -> Hashable:
    return tuple(sample[key].numpy().tobytes() for key in ("im_shape", "scale_factor") if key in sample)


def _split(outputs: Any, count: int) -> list[Batch] | None:
    """The models join all images' boxes into one array, and count each image's in `bbox_num`."""
    if not isinstance(outputs, dict) or not {"bbox", "bbox_num"} <= outputs.keys() <= {
        "bbox_num",
        *_ROWS_OF_BOXES,
    }:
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


def _boxes(outputs: Batch) -> Any:
    """Rows of class, score and corners, best first. A row of class -1, or of score 0, stands for no box."""
    boxes = np.asarray(outputs["bbox"], "float64")
    if boxes.ndim != 2 or boxes.shape[1] < 6:
        return np.zeros((0, 6))
    boxes = boxes[(boxes[:, 0] >= 0) & (boxes[:, 1] > 0)]
    return boxes[np.argsort(-boxes[:, 1], kind="stable")]


def _same_boxes(in_batch: Batch, alone: Batch) -> bool:
    """Whether the best boxes of each are among the other's. Rounding may reorder boxes of nearly equal scores."""
    for these, those in ((_boxes(in_batch), _boxes(alone)), (_boxes(alone), _boxes(in_batch))):
        for box in these[:_BOXES_COMPARED]:
            gaps = np.abs(those - box) if len(those) else np.ones((1, len(box)))
            alike = (
                (gaps[:, 0] == 0)
                & (gaps[:, 1] <= _SCORE_TOLERANCE)
                & (gaps[:, 2:] <= _PIXEL_TOLERANCE).all(1)
            )
            if not alike.any():
                return False
    return True


def _same_masks(in_batch: Batch, alone: Batch) -> bool:
    these, those = np.asarray(in_batch["mask"]), np.asarray(alone["mask"])
    areas = (these == 1).sum(), (those == 1).sum()
    return these.shape[1:] == those.shape[1:] and bool(np.isclose(*areas, rtol=_SCORE_TOLERANCE))
