"""The batches of a PaddleDetection reader whose config leaves out the step that would make them stack.

The reader's own batch transforms run as ever. What is still ragged after them is mended by its purpose:

                  images of different sizes               different numbers of boxes
    training      padded, as by PadBatch                  in the form that the model's own reader gives
    calibration   padded to one size for all batches      the same, to one number for all batches
    evaluation    handed over one at a time, unpadded     the same as in training
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from importlib import import_module
from typing import Any

import numpy as np

from anybatch._core import BatchError
from anybatch._loader import Fetched
from anybatch._patching import Notice, PatchOptions
from anybatch._toolkits._heads import Form, form_for, is_ground_truth, reads_pad_mask
from anybatch._toolkits.paddledet._calibration import FixedShapes
from anybatch._toolkits.paddledet._ground_truth import (
    Sample,
    configured_architecture,
    configured_parts,
    pad_ground_truth,
)
from anybatch._toolkits.paddledet._image_sizes import images_vary, largest_images, makes_targets

_STRIDE = 32
_APART = "anybatch: batches of one"


class Purpose(Enum):
    TRAINING = "training"
    CALIBRATION = "calibration"
    EVALUATION = "evaluation"


@dataclass(frozen=True)
class ReaderCollate:
    compose: Any
    """The reader's `BatchCompose`."""
    purpose: Purpose
    architecture: str | None
    form: Form | None
    reads_pad_mask: bool
    steps: frozenset[str]
    """The names of the reader's transforms."""
    boxes_vary: bool
    """Whether any batch may be ragged. Then all get one form, also those that happen to stack."""
    images_vary: bool
    """The same for a training reader's images. All batches are then rounded up to the stride."""
    stride: int
    fixed: FixedShapes | None
    images_notice: Notice = field(default_factory=Notice)
    boxes_notice: Notice = field(default_factory=Notice)

    @classmethod
    def of(cls, loader: Any, purpose: Purpose, options: PatchOptions) -> ReaderCollate:
        dataset, compose = loader.dataset, loader.collate_fn
        sample_steps = getattr(getattr(dataset, "transform", None), "transforms_cls", [])
        steps = frozenset(type(step).__name__ for step in [*sample_steps, *compose.transforms_cls])
        counts = {
            len(record["gt_bbox"]) for record in getattr(dataset, "roidbs", None) or () if "gt_bbox" in record
        }
        is_batched = getattr(loader.batch_sampler, "batch_size", 1) > 1
        boxes_vary = is_batched and len(counts) > 1 and compose.collate_batch and not _pads_boxes(steps)
        pads_images = bool(steps & {"PadBatch", "PadMaskBatch"})
        may_pad_images = purpose is Purpose.TRAINING and is_batched and not pads_images
        stride = options.multiple_of or _STRIDE

        fixed = None
        if purpose is Purpose.CALIBRATION and options.calibration_size is not None:
            height, width = options.calibration_size
            fixed = FixedShapes((height, width), max(counts, default=0))
        elif purpose is Purpose.CALIBRATION and is_batched and (boxes_vary or not pads_images):
            sizes = largest_images(dataset, compose)
            if boxes_vary or len(sizes) > 1:
                fixed = FixedShapes(_canvas(sizes, stride), max(counts, default=0))
        parts = configured_parts()
        return cls(
            compose=compose,
            purpose=purpose,
            architecture=configured_architecture(),
            form=form_for(parts),
            reads_pad_mask=reads_pad_mask(parts),
            steps=steps,
            boxes_vary=boxes_vary,
            images_vary=may_pad_images and images_vary(dataset, compose),
            stride=stride,
            fixed=fixed,
        )

    def __call__(self, fetched: Fetched) -> Any:
        samples = fetched.samples
        if not all(isinstance(sample, dict) and "image" in sample for sample in samples):
            return self.compose(samples)
        indices = fetched.indices or range(len(samples))

        transforms = self.compose.transforms_cls
        if hasattr(self.compose, "_update_transforms_cls"):
            # From 2.7 on, a config may switch transforms off by the epoch.
            transforms = self.compose._update_transforms_cls(samples[0])
        boxes_are_padded = False
        for transform in transforms:
            if makes_targets(transform) and self.purpose is Purpose.TRAINING:
                # Targets are laid out on the padded image, and YOLOv3's from the padded boxes.
                samples = self._pad_images(samples)
                if self.form is Form.ZERO_BOXES and not boxes_are_padded and self._needs_form(samples):
                    samples = self._pad_boxes(samples, self.form)
                    boxes_are_padded = True
            samples = transform(samples)

        if self.fixed is not None:
            self.fixed.pad_images(samples, indices)
            if self.fixed.image_size is not None:
                height, width = self.fixed.image_size
                self.images_notice.print(
                    f"padding PaddleDetection's calibration images to {height} x {width}"
                )
        elif self.purpose is not Purpose.EVALUATION:
            samples = self._pad_images(samples)
        elif _differ(samples, "image"):
            self.images_notice.print(
                "evaluating images of different sizes one at a time, since padding would change their boxes"
            )
            return {_APART: [self._stack_in_form([sample]) for sample in samples]}
        return self._stack(samples) if boxes_are_padded else self._stack_in_form(samples)

    def _pad_images(self, samples: list[Sample]) -> list[Sample]:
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
        padded: list[Sample] = transform(samples)
        return padded

    def _pad_boxes(self, samples: list[Sample], form: Form) -> list[Sample]:
        rows = 0 if self.fixed is None else self.fixed.boxes
        to_rows = f", to {rows} boxes" if rows else ""
        self.boxes_notice.print(f"PaddleDetection's numbers of boxes differ. Adding {form.value}{to_rows}")
        return pad_ground_truth(samples, form, rows) if "gt_bbox" in samples[0] else samples

    def _stack_in_form(self, samples: list[Sample]) -> Any:
        if not self._needs_form(samples):
            return self._stack(samples)
        form = self._choose_form(samples)
        if form is Form.LISTS:
            self.boxes_notice.print(f"PaddleDetection's numbers of boxes differ. Setting {form.value}")
            return self._stack(samples, ground_truth_as_lists=True)

        samples = self._pad_boxes(samples, form)
        # Polygons, and whatever else the transform does not know, have no padded form.
        lists = {}
        for key in filter(is_ground_truth, list(samples[0])):
            if isinstance(samples[0][key], list) or _differ(samples, key):
                lists[key] = [sample.pop(key) for sample in samples]
        return self._stack(samples) | lists

    def _stack(self, samples: list[Sample], *, ground_truth_as_lists: bool = False) -> Any:
        """The reader's own last step."""
        compose = copy.copy(self.compose)
        compose.transforms_cls = []
        if ground_truth_as_lists:
            compose.collate_batch = False
        return compose(samples)

    def _needs_form(self, samples: list[Sample]) -> bool:
        first = samples[0]
        if not self.compose.collate_batch:
            return False
        if any(_differ(samples, key) for key in first if is_ground_truth(key)):
            return True
        if "gt_bbox" not in first or "pad_gt_mask" in first:
            return False
        reads_mask = self.purpose is Purpose.TRAINING and self.form in (Form.MASKED, Form.MASKED_ROTATED)
        if self.purpose is Purpose.TRAINING and self.form is None:
            return False
        return self.boxes_vary or (reads_mask and not _pads_boxes(self.steps))

    def _choose_form(self, samples: list[Sample]) -> Form:
        if self.form is not None:
            return self.form
        if self.purpose is Purpose.TRAINING and self.architecture is not None:
            raise BatchError(
                "The images of this batch have different numbers of boxes, and anybatch does not know in which "
                f"form the head of this {self.architecture} takes them. If it reads pad_gt_mask, add to "
                "TrainReader's batch_transforms:\n  - PadGT: {}\n"
                "If it takes a list with each image's boxes, add to TrainReader:\n  collate_batch: false"
            )
        return Form.MASKED_ROTATED if "gt_rbox" in samples[0] else Form.MASKED


def one_at_a_time_where_apart(batches: Iterator[Any]) -> Iterator[Any]:
    for batch in batches:
        if isinstance(batch, dict) and _APART in batch:
            yield from batch[_APART]
        else:
            yield batch


def _pads_boxes(steps: frozenset[str]) -> bool:
    return any(form.value in steps for form in Form)


def _differ(samples: Sequence[Sample], key: str) -> bool:
    """Whether the values under a key have different shapes, however deep their lists are nested."""
    return len({_shape(sample.get(key)) for sample in samples}) > 1


def _shape(value: Any) -> tuple[Any, ...]:
    if isinstance(value, (list, tuple)):
        return tuple(map(_shape, value))
    return value.shape if isinstance(value, np.ndarray) else ()


def _canvas(sizes: set[tuple[int, int]], stride: int) -> tuple[int, int] | None:
    if len(sizes) < 2:
        return None
    height, width = (-(-max(sides) // stride) * stride for sides in zip(*sizes))
    return height, width
