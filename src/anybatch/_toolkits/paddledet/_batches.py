"""The batches of a PaddleDetection reader whose config leaves out the step that would make them stack.

The reader's own batch transforms run first. The reader's purpose decides about what is still ragged after them:

                  images of different sizes               different numbers of boxes
    training      padded, as by PadBatch                  in the format that the model's head takes
    calibration   padded to one size for all batches      the same, to one number for all batches
    evaluation    handed over one at a time, unpadded     the same as in training
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np

from anybatch._core import BatchError, Tree
from anybatch._loader import Fetched
from anybatch._patching import OnceNotice, PatchOptions
from anybatch._toolkits._heads import BoxFormat, box_format_for, is_ground_truth, reads_pad_mask
from anybatch._toolkits.paddledet._image_sizes import images_vary, largest_images, makes_targets
from anybatch._toolkits.paddledet._padding import (
    DetSample,
    FixedShapes,
    configured_architecture,
    configured_parts,
    pad_ground_truth,
)

if TYPE_CHECKING:
    import paddle
    from ppdet.data.reader import BatchCompose
    from ppdet.data.source.dataset import DetDataset

_STRIDE = 32
_SPLIT_BATCH = "anybatch: batches of one"
"""The only key of a batch that holds a list of batches. A collator can return only one."""


class ReaderPurpose(Enum):
    TRAINING = "training"
    CALIBRATION = "calibration"
    EVALUATION = "evaluation"


@dataclass(frozen=True)
class ReaderCollate:
    """Takes the place of a reader's `BatchCompose`, which it calls for the transforms and for stacking."""

    compose: BatchCompose
    purpose: ReaderPurpose
    architecture: str | None
    box_format: BoxFormat | None
    reads_pad_mask: bool
    steps: frozenset[str]
    """The names of the reader's transforms."""
    boxes_vary: bool
    """Whether any batch may be ragged. Then all get one format, also those that happen to stack."""
    images_vary: bool
    """The same for a training reader's images. All batches are then rounded up to the stride."""
    stride: int
    fixed: FixedShapes | None
    images_notice: OnceNotice = field(default_factory=OnceNotice)
    boxes_notice: OnceNotice = field(default_factory=OnceNotice)

    @classmethod
    def of(cls, loader: paddle.io.DataLoader, purpose: ReaderPurpose, options: PatchOptions) -> ReaderCollate:
        dataset = loader.dataset
        compose = loader.collate_fn
        sample_steps = getattr(getattr(dataset, "transform", None), "transforms_cls", [])
        steps = frozenset(type(step).__name__ for step in [*sample_steps, *compose.transforms_cls])
        box_counts = _box_counts(dataset)
        is_batched = getattr(loader.batch_sampler, "batch_size", 1) > 1
        boxes_vary = is_batched and len(box_counts) > 1 and compose.collate_batch and not _pads_boxes(steps)
        pads_images = bool(steps & {"PadBatch", "PadMaskBatch"})
        stride = options.multiple_of or _STRIDE

        fixed = None
        most_boxes = max(box_counts, default=0)
        if purpose is ReaderPurpose.CALIBRATION and options.calibration_size is not None:
            height, width = options.calibration_size
            fixed = FixedShapes((height, width), most_boxes)
        elif purpose is ReaderPurpose.CALIBRATION and is_batched and (boxes_vary or not pads_images):
            sizes = largest_images(dataset, compose)
            if boxes_vary or len(sizes) > 1:
                fixed = FixedShapes(_size_that_holds(sizes, stride), most_boxes)

        may_pad_images = purpose is ReaderPurpose.TRAINING and is_batched and not pads_images
        classes = configured_parts()
        return cls(
            compose=compose,
            purpose=purpose,
            architecture=configured_architecture(),
            box_format=box_format_for(classes),
            reads_pad_mask=reads_pad_mask(classes),
            steps=steps,
            boxes_vary=boxes_vary,
            images_vary=may_pad_images and images_vary(dataset, compose),
            stride=stride,
            fixed=fixed,
        )

    def __call__(self, fetched: Fetched) -> Tree:
        samples = fetched.samples
        if not all(isinstance(sample, dict) and "image" in sample for sample in samples):
            return self.compose(samples)
        indices = fetched.indices or range(len(samples))
        samples, boxes_are_padded = self._apply_transforms(samples)

        if self.fixed is not None:
            self.fixed.pad_images(samples, indices)
            if self.fixed.image_size is not None:
                height, width = self.fixed.image_size
                self.images_notice.print(
                    f"padding PaddleDetection's calibration images to {height} x {width}"
                )
        elif self.purpose is not ReaderPurpose.EVALUATION:
            samples = self._pad_images(samples)
        elif _differ(samples, "image"):
            self.images_notice.print(
                "evaluating images of different sizes one at a time, since padding would change their boxes"
            )
            return {_SPLIT_BATCH: [self._stack_in_format([sample]) for sample in samples]}

        if boxes_are_padded:
            return self._stack(samples)
        return self._stack_in_format(samples)

    def _apply_transforms(self, samples: list[DetSample]) -> tuple[list[DetSample], bool]:
        """Run the reader's batch transforms. Also returns whether the boxes had to be padded on the way."""
        transforms = self.compose.transforms_cls
        if hasattr(self.compose, "_update_transforms_cls"):
            # From 2.7 on, a config may switch transforms off by the epoch.
            transforms = self.compose._update_transforms_cls(samples[0])
        boxes_are_padded = False
        for transform in transforms:
            if makes_targets(transform) and self.purpose is ReaderPurpose.TRAINING:
                # Targets are laid out on the padded image, and YOLOv3's from the padded boxes.
                samples = self._pad_images(samples)
                if (
                    self.box_format is BoxFormat.ZERO_BOXES
                    and not boxes_are_padded
                    and self._needs_format(samples)
                ):
                    samples = self._pad_boxes(samples, self.box_format)
                    boxes_are_padded = True
            samples = transform(samples)
        return samples, boxes_are_padded

    def _pad_images(self, samples: list[DetSample]) -> list[DetSample]:
        differ = _differ(samples, "image")
        if not (differ or self.images_vary) or "pad_mask" in samples[0]:
            return samples
        operators = import_module("ppdet.data.transform")
        if self.reads_pad_mask:
            transform = operators.PadMaskBatch(self.stride, return_pad_mask=True)
        elif "NormalizeBox" in self.steps and not differ:
            return samples
        elif "NormalizeBox" in self.steps:
            raise BatchError(
                "The images of this batch differ in size, and cannot be padded: NormalizeBox has made their boxes "
                "fractions of each image's own size. Give the reader a Resize or BatchRandomResize with "
                "keep_ratio: False."
            )
        else:
            transform = operators.PadBatch(self.stride)
        name = type(transform).__name__
        self.images_notice.print(
            f"PaddleDetection's images differ in size. Adding {name}, to multiples of {self.stride}"
        )
        padded: list[DetSample] = transform(samples)
        return padded

    def _pad_boxes(self, samples: list[DetSample], box_format: BoxFormat) -> list[DetSample]:
        rows = 0 if self.fixed is None else self.fixed.boxes
        to_rows = f", to {rows} boxes" if rows else ""
        self.boxes_notice.print(
            f"PaddleDetection's numbers of boxes differ. Adding {box_format.value}{to_rows}"
        )
        return pad_ground_truth(samples, box_format, rows) if "gt_bbox" in samples[0] else samples

    def _stack_in_format(self, samples: list[DetSample]) -> Tree:
        if not self._needs_format(samples):
            return self._stack(samples)
        box_format = self._choose_format(samples)
        if box_format is BoxFormat.LISTS:
            self.boxes_notice.print(f"PaddleDetection's numbers of boxes differ. Setting {box_format.value}")
            return self._stack(samples, ground_truth_as_lists=True)

        samples = self._pad_boxes(samples, box_format)
        # Polygons, and whatever else the transform does not know, have no padded form.
        lists = {}
        for key in filter(is_ground_truth, list(samples[0])):
            if isinstance(samples[0][key], list) or _differ(samples, key):
                lists[key] = [sample.pop(key) for sample in samples]
        return self._stack(samples) | lists

    def _stack(self, samples: list[DetSample], *, ground_truth_as_lists: bool = False) -> Tree:
        """The reader's own last step."""
        compose = copy.copy(self.compose)
        compose.transforms_cls = []
        if ground_truth_as_lists:
            compose.collate_batch = False
        return compose(samples)

    def _needs_format(self, samples: list[DetSample]) -> bool:
        """Whether the ground truth must be padded or kept as lists: because it is ragged, or to match other batches."""
        first = samples[0]
        if not self.compose.collate_batch:
            return False
        if any(_differ(samples, key) for key in first if is_ground_truth(key)):
            return True
        if "gt_bbox" not in first or "pad_gt_mask" in first:
            return False
        if self.purpose is not ReaderPurpose.TRAINING:
            return self.boxes_vary
        if self.box_format is None:
            return False
        reads_mask = self.box_format in (BoxFormat.MASKED, BoxFormat.MASKED_ROTATED)
        return self.boxes_vary or (reads_mask and not _pads_boxes(self.steps))

    def _choose_format(self, samples: list[DetSample]) -> BoxFormat:
        if self.box_format is not None:
            return self.box_format
        if self.purpose is ReaderPurpose.TRAINING and self.architecture is not None:
            raise BatchError(
                "The images of this batch have different numbers of boxes, and anybatch does not know in which "
                f"form the head of this {self.architecture} takes them. If it reads pad_gt_mask, add to "
                "TrainReader's batch_transforms:\n  - PadGT: {}\n"
                "If it takes a list with each image's boxes, add to TrainReader:\n  collate_batch: false"
            )
        return BoxFormat.MASKED_ROTATED if "gt_rbox" in samples[0] else BoxFormat.MASKED


def unpack_split_batches(batches: Iterator[Tree]) -> Iterator[Tree]:
    for batch in batches:
        if isinstance(batch, dict) and _SPLIT_BATCH in batch:
            yield from batch[_SPLIT_BATCH]
        else:
            yield batch


def _pads_boxes(steps: frozenset[str]) -> bool:
    return any(box_format.value in steps for box_format in BoxFormat)


def _differ(samples: Sequence[DetSample], key: str) -> bool:
    """Whether the values under a key have different shapes, however deep their lists are nested."""
    return len({_shape(sample.get(key)) for sample in samples}) > 1


def _shape(value: object) -> tuple[object, ...]:
    if isinstance(value, (list, tuple)):
        return tuple(map(_shape, value))
    return value.shape if isinstance(value, np.ndarray) else ()


def _box_counts(dataset: DetDataset) -> set[int]:
    records = getattr(dataset, "roidbs", None) or ()
    return {len(record["gt_bbox"]) for record in records if "gt_bbox" in record}


def _size_that_holds(sizes: set[tuple[int, int]], stride: int) -> tuple[int, int] | None:
    """The least height and width, in multiples of the stride, that hold all these. None if there is only one."""
    if len(sizes) < 2:
        return None
    heights, widths = zip(*sizes)
    return math.ceil(max(heights) / stride) * stride, math.ceil(max(widths) / stride) * stride
