"""PaddleSeg's `evaluate` on several images at once. `_equal_shapes` explains the method.

Its `inference` may call the model many times for one image: for each flip, scale and sliding window. Images
of one shape make the same calls in the same order. So `inference` gets the whole group as the first image's
input, with a model that keeps the logits of every call and hands back only the first image's. For each
later image, a model that does no work hands back that image's.

Images of different sizes share only a single plain call, so they are grouped only where `evaluate` asks for that.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import paddle

from anybatch._patching import Patches
from anybatch._sizes import read_header
from anybatch._toolkits._equal_shapes import Member, by_stored_size, read_ahead
from anybatch._toolkits._similar_shapes import SimilarShapes, without_data_parallel
from anybatch._toolkits.paddleseg._multiple import InputSizes
from anybatch._toolkits.paddleseg._padding import Padding

# Of the logits' range. A batch's kernels round otherwise; a model that mixes its samples differs by far more.
_TOLERANCE = 1e-2


class Evaluation:
    """One call of `evaluate`."""

    def __init__(
        self, sizes: InputSizes, padding: Padding, similar: SimilarShapes | None, patches: Patches
    ) -> None:
        self._similar = similar
        self._sizes = sizes
        self._padding = padding
        self._patches = patches
        self._batch_size = patches.options.eval_batch_size or 1
        self._current: Member | None = None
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

    def in_turn(self, collated: Iterator[Any]) -> Iterator[Any]:
        for member in read_ahead(collated, _shape, self._batch_size, self._companions):
            self._current = member
            yield member.sample
        self._current = None

    def _companions(self, group: list[Any], others: list[Any], room: int) -> list[int]:
        if self._similar is None:
            return []
        return self._similar.companions(list(map(_image, group)), list(map(_image, others)), room)

    def is_current(self, image: Any) -> bool:
        return self._current is not None and image is _image(self._current.sample)

    def model_and_input(self, model: Any) -> tuple[Any, Any]:
        """What `inference` is to get for the current image."""
        assert self._current is not None
        group, position = self._current.group, self._current.position
        if not group.has_one_shape:
            return self._from_similar_shapes(model, self._current), _image(self._current.sample)
        if group.results is not None:
            calls = iter(group.results)
            return StandInModel(model, lambda _: next(calls)[position : position + 1]), _image(
                self._current.sample
            )

        group.results = []

        def run_and_keep(images: Any) -> Any:
            logits = self._run_group(model, images)
            if len(group.samples) == 1:
                return logits
            group.results.append(logits)
            return logits[:1]

        return StandInModel(model, run_and_keep), paddle.concat([_image(sample) for sample in group.samples])

    def _from_similar_shapes(self, model: Any, member: Member) -> StandInModel:
        assert self._similar is not None
        group = member.group
        if member.position == 0:
            group.results = self._similar.run(list(map(_image, group.samples)))
        if group.results is None:
            return StandInModel(model, self._run)
        return StandInModel(model, lambda _: group.results[member.position])

    def _run_group(self, model: Any, images: Any) -> Any:
        count = images.shape[0]
        if count == 1:
            return self._run(images)
        if self._batches_right is not False:
            try:
                logits = self._run(images)
                problem = "" if self._batches_right else self._difference(images, logits)
            except Exception as error:
                problem = f"raises {type(error).__name__} on {count} images at once"
            self._batches_right = not problem
            if self._batches_right:
                return logits
            self._patches.tell_once(f"evaluating one image at a time, since {type(model).__name__} {problem}")
        return paddle.concat([self._run(images[at : at + 1]) for at in range(count)])

    def _run(self, images: Any) -> Any:
        return self._sizes.logits(images, self._padding)

    def _difference(self, images: Any, logits: Any) -> str:
        """How the last image's logits depend on the rest of its batch, or nothing."""
        last = images[-1:]
        alone = self._run(last).astype("float32")
        if list(logits.shape) != [images.shape[0], *alone.shape[1:]]:
            return "does not give logits for each image of a batch"
        # Real images may be too alike to show that a model takes statistics over its batch.
        beside_another = self._run(paddle.concat([3 * last.flip([2]) + 1, last]))
        for in_batch in (logits[-1:], beside_another[-1:]):
            gap = float((in_batch.astype("float32") - alone).abs().max())
            if not gap <= _TOLERANCE * float(alone.max() - alone.min()):
                return "gives an image other logits in a batch than alone"
        return ""


def similar_shapes_for(arguments: Mapping[str, Any], patches: Patches) -> SimilarShapes | None:
    """For a call of `evaluate` with these arguments. None unless it calls the model once for each image."""
    model, dataset = list(arguments.values())[:2]
    is_plain = not (arguments.get("aug_eval") or arguments.get("is_slide"))
    if not is_plain or getattr(model, "data_format", "NCHW") != "NCHW" or not patches.options.eval_batch_size:
        return None
    return SimilarShapes(
        partial(_logits, without_data_parallel(model)), type(model).__name__, len(dataset), patches
    )


def _logits(model: Any, images: Any) -> Any:
    return model(images)[0]


class StandInModel:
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
