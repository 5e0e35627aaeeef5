"""Padding PaddleSeg's samples as its own `SegPadding` transform would have.

That transform runs before `Normalize`, and we run after it. So the config's grey, 127.5 unless it says
otherwise, goes through the config's `Normalize` to give our fill.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.io.dataloader.collate import default_collate_fn

from anybatch._collate import CollateContext, Collator, Pad, collate_samples
from anybatch._core import (
    Array,
    BatchError,
    Path,
    Tree,
    format_path,
    get_field,
    leaves,
    parse_path,
    replace_field,
)
from anybatch._loader import Fetched
from anybatch._patching import OnceNotice, Patcher

_GREY = 127.5
_IGNORE_INDEX = 255


class SegBatch(NamedTuple):
    """What our collator returns. Paddle's loader delivers it as a list."""

    batch: Tree
    indices: list[Hashable]
    is_padded: bool


@dataclass(frozen=True)
class SegPadding:
    """Pads one dataset's samples below and to the right."""

    fills: Mapping[Path, Any]
    """For each field that has the image's height and width."""
    num_classes: int | None
    notice: OnceNotice = field(default_factory=OnceNotice)

    @classmethod
    def of(cls, dataset: object, patcher: Patcher) -> SegPadding:
        steps = getattr(getattr(dataset, "transforms", None), "transforms", ())
        ignore_index = getattr(dataset, "ignore_index", _IGNORE_INDEX)
        fills: dict[Path, Any] = {
            ("img",): _image_fill(steps, getattr(dataset, "img_channels", 3)),
            ("label",): ignore_index,
            # The loss for the dataset's own edges skips ignore_index. That for `AddEdgeLabel` does not.
            ("edge",): ignore_index if getattr(dataset, "edge", False) else 0,
            ("instances", "gt_masks"): 0,
        }
        for key, layout in patcher.options.read_layouts().items():
            if isinstance(layout, Pad) and layout.fill is not None:
                fills[parse_path(key)] = layout.fill
        return cls(fills, getattr(dataset, "num_classes", None))

    def collate(self, fetched: Fetched) -> SegBatch:
        samples = fetched.samples
        indices = list(fetched.indices or ())
        if not all(isinstance(sample, Mapping) and "img" in sample for sample in samples):
            return SegBatch(default_collate_fn(samples), indices, is_padded=False)
        ragged = _ragged_paths(samples)
        if not ragged:
            return SegBatch(_stack(samples), indices, is_padded=False)

        self._check_labels(samples, indices or range(len(samples)))
        first_size = samples[0]["img"].shape[-2:]
        padded = {}
        for path in ragged:
            arrays = [get_field(sample, path) for sample in samples]
            padded[path] = self._pad(path, arrays, first_size, indices=fetched.indices)
            # A number holds the field's place while the others are stacked.
            samples = [replace_field(sample, path, 0) for sample in samples]
        batch = _stack(samples)
        for path, array in padded.items():
            batch = replace_field(batch, path, array)
        fills = " and ".join(
            f"{format_path(path)!r} with {_format_fill(self.fills[path])}" for path in ragged
        )
        self.notice.print(f"PaddleSeg's samples differ in size. Padding {fills}, below and to the right")
        return SegBatch(batch, indices, is_padded=True)

    def round_up(self, batch: dict[str, Tree], multiple: int) -> dict[str, Tree]:
        """A batch of tensors whose sides are rounded up to a multiple."""
        size = tuple(batch["img"].shape[-2:])
        if not any(side % multiple for side in size):
            return batch
        for path, tensor in list(leaves(batch)):
            if path in self.fills and _spatial_axes(tensor.shape[1:], size):
                rounded = self._pad(path, list(tensor.numpy()), size, multiple=multiple)
                batch = replace_field(batch, path, paddle.to_tensor(rounded, place=tensor.place))
        return batch

    def _pad(
        self,
        path: Path,
        arrays: list[Array],
        first_size: Sequence[int],
        *,
        multiple: int = 1,
        indices: Sequence[Hashable] | None = None,
    ) -> Tree:
        name = format_path(path)
        if path not in self.fills:
            raise BatchError(
                f"Cannot batch {name!r}: its size varies, and PaddleSeg has no fill for it. Put the value that "
                f"your model ignores for VALUE:\n  anybatch run --fill {name}=VALUE ..."
            )
        fill = self.fills[path]
        dtype = np.result_type(*arrays)
        # An ignore_index such as -1 does not fit the uint8 of a label file.
        if dtype.kind != "f" and isinstance(fill, int) and np.array(fill).astype(dtype) != fill:
            dtype = np.dtype("int64")
        axes = _spatial_axes(arrays[0].shape, first_size)
        layout = Pad(fill=fill, axes=axes, dtype=dtype, multiple_of=None if axes is None else multiple)
        key = str(name)
        samples = [{key: array} for array in arrays]
        return collate_samples(
            Collator({(key,): layout}, framework="numpy"), samples, CollateContext(indices)
        )[key]

    def _check_labels(self, samples: list[Tree], indices: Sequence[Hashable]) -> None:
        labels = [sample.get("label") for sample in samples]
        some_are_flat = any(np.ndim(label) == 2 for label in labels)
        for index, sample, label in zip(indices, samples, labels):
            if not isinstance(label, np.ndarray):
                continue
            size = sample["img"].shape[-2:]
            axes = _spatial_axes(label.shape, size)
            channels = label.size // max(size[0] * size[1], 1)
            if axes is None and _is_restored_later(sample):
                raise BatchError(
                    f"Cannot batch dataset index {index}: in evaluation its label keeps the size of its file, "
                    f"{label.shape}, while its image becomes {size}. Evaluate with PaddleSeg's `evaluate`, "
                    "under\n  anybatch run --eval-batch-size 8 ..."
                )
            if axes is None:
                raise BatchError(
                    f"Cannot batch dataset index {index}: its label has the shape {label.shape}, and its image "
                    f"a height and width of {size}. Save both files at one size."
                )
            if channels > 1 and (some_are_flat or channels != self.num_classes):
                raise BatchError(
                    f"Cannot batch dataset index {index}: its label has {channels} channels, {label.shape}, as "
                    "a file saved in colour does. Save it as an 8-bit grey or palette image of class numbers."
                )


def _ragged_paths(samples: list[Tree]) -> list[Path]:
    paths = []
    for path, value in leaves(samples[0]):
        if isinstance(value, np.ndarray):
            shapes = (np.shape(get_field(sample, path)) for sample in samples)
            if any(shape != value.shape for shape in shapes):
                paths.append(path)
    return paths


def _is_restored_later(sample: Mapping[str, Tree]) -> bool:
    """Whether the transforms have left the label alone, as they do in the mode "val"."""
    return "label" not in sample.get("gt_fields", ("label",))


def _stack(samples: list[Tree]) -> dict[str, Tree]:
    batch = {}
    for key in samples[0]:
        values = [sample[key] for sample in samples]
        if key == "trans_info" and len({len(value) for value in values}) > 1:
            # The samples have been through different steps. Only evaluation reads this, one sample at a time.
            batch[key] = values
        else:
            batch[key] = default_collate_fn(values)
    return batch


def _spatial_axes(shape: Sequence[int], size: Sequence[int]) -> tuple[int, int] | None:
    """Where a field has the image's height and width. PaddleSeg 2.6 leaves a label's channels last."""
    if tuple(shape[-2:]) == tuple(size):
        return len(shape) - 2, len(shape) - 1
    if tuple(shape[:2]) == tuple(size):
        return 0, 1
    return None


def _image_fill(steps: Sequence[Any], channels: int) -> tuple[float, ...]:
    pixel = np.full((1, 1, channels), _GREY, "float32")
    for step in steps:
        if hasattr(step, "im_padding_value"):
            pixel = np.empty_like(pixel)
            pixel[...] = step.im_padding_value
        elif any(kind.__name__ == "Normalize" for kind in type(step).__mro__):
            pixel = step({"img": pixel})["img"]
    return tuple(pixel.ravel().tolist())


def _format_fill(fill: Any) -> str:
    values = [value if isinstance(value, str) else f"{value:.4g}" for value in np.ravel(fill).tolist()]
    return values[0] if len(set(values)) == 1 else f"({', '.join(values)})"
