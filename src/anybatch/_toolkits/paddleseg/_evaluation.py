"""PaddleSeg's `evaluate` on several images at once. `_equal_shapes` explains the method.

Its `inference` may call the model many times for one image: for each flip, scale and sliding window. Images
of one shape make the same calls in the same order. So `inference` gets the whole group as the first image's
input, with a model that keeps the logits of every call and hands back only the first image's. For each
later image, a model that does no work hands back that image's.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import paddle

from anybatch._patching import Patches
from anybatch._sizes import read_header
from anybatch._toolkits._equal_shapes import Member, by_stored_size, read_ahead
from anybatch._toolkits.paddleseg._multiple import InputSizes
from anybatch._toolkits.paddleseg._padding import Padding

# Of the logits' range. A batch's kernels round otherwise; a model that mixes its samples differs by far more.
_TOLERANCE = 1e-2


class Evaluation:
    """One call of `evaluate`."""

    def __init__(self, sizes: InputSizes, patches: Patches) -> None:
        self._sizes = sizes
        self._patches = patches
        self._batch_size = patches.options.eval_batch_size or 1
        self._current: Member | None = None
        self._padding: Padding | None = None
        self._batches_right: bool | None = None
        """Whether the model gives an image the same logits in a batch as alone. None until it has been tried."""

    def order(self, dataset: Any, batch_sampler: Any) -> list[list[int]] | None:
        """The loader's batches of one, with like sizes side by side. A sum of areas has no order."""
        if self._batch_size == 1:
            return None
        self._patches.tell_once(f"evaluating up to {self._batch_size} images of equal shape at once")
        indices = [index for batch in batch_sampler for index in batch]

        def size_of(index: int) -> Sequence[int]:
            return read_header(dataset.file_list[index][0]).upright

        # On several ranks the last may be a repeat, which `evaluate` knows by its place.
        return [[index] for index in by_stored_size(indices[:-1], size_of) + indices[-1:]]

    def in_turn(self, collated: Iterator[Any], padding: Padding) -> Iterator[Any]:
        self._padding = padding
        for member in read_ahead(collated, _shape, self._batch_size):
            self._current = member
            yield member.sample
        self._current = None

    def is_current(self, image: Any) -> bool:
        return self._current is not None and image is _image(self._current.sample)

    def model_and_input(self, model: Any) -> tuple[Any, Any]:
        """What `inference` is to get for the current image."""
        assert self._current is not None
        group, position = self._current.group, self._current.position
        if group.results is not None:
            calls = iter(group.results)
            return _Model(model, lambda _: next(calls)[position : position + 1]), _image(self._current.sample)

        group.results = []

        def run_and_keep(images: Any) -> Any:
            logits = self._run_group(model, images)
            if len(group.samples) == 1:
                return logits
            group.results.append(logits)
            return logits[:1]

        return _Model(model, run_and_keep), paddle.concat([_image(sample) for sample in group.samples])

    def _run_group(self, model: Any, images: Any) -> Any:
        count = images.shape[0]
        if count == 1:
            return self._run(model, images)
        if self._batches_right is not False:
            try:
                logits = self._run(model, images)
                problem = (
                    "" if self._batches_right else _difference(logits, self._run(model, images[-1:]), count)
                )
            except Exception as error:
                problem = f"raises {type(error).__name__} on {count} images at once"
            self._batches_right = not problem
            if self._batches_right:
                return logits
            self._patches.tell_once(f"evaluating one image at a time, since {type(model).__name__} {problem}")
        return paddle.concat([self._run(model, images[at : at + 1]) for at in range(count)])

    def _run(self, model: Any, images: Any) -> Any:
        """The logits. Images of a size that the model refuses are padded, and their logits cut back."""
        try:
            return model(images)[0]
        except Exception:
            is_channels_last = getattr(model, "data_format", "NCHW") == "NHWC"
            if is_channels_last:
                images = images.transpose([0, 3, 1, 2])
            multiple = self._sizes.multiple_for(images.shape, stacked=True)
            if multiple == 1:
                raise
        assert self._padding is not None
        height, width = images.shape[2:]
        grown = self._padding.grow({"img": images}, multiple)["img"]
        if is_channels_last:
            return model(grown.transpose([0, 2, 3, 1]))[0][:, :height, :width]
        return model(grown)[0][:, :, :height, :width]


class _Model:
    """All that `inference` asks of a model."""

    def __init__(self, model: Any, logits_of: Callable[[Any], Any]) -> None:
        self.data_format = getattr(model, "data_format", "NCHW")
        self._logits_of = logits_of

    def __call__(self, images: Any) -> list[Any]:
        return [self._logits_of(images)]


def _image(collated: Any) -> Any:
    batch = collated[0]
    return batch.get("img") if isinstance(batch, dict) else None


def _shape(collated: Any) -> Hashable:
    image = _image(collated)
    return None if image is None else (tuple(image.shape), image.dtype)


def _difference(logits: Any, last_alone: Any, count: int) -> str:
    if list(logits.shape) != [count, *last_alone.shape[1:]]:
        return "does not give logits for each image of a batch"
    alone = last_alone.astype("float32")
    gap = (logits[-1:].astype("float32") - alone).abs().max()
    if float(gap) <= _TOLERANCE * float(alone.max() - alone.min()):
        return ""
    return "gives an image other logits in a batch than alone"
