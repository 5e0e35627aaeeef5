"""PaddleSeg's `evaluate` on several images at once. `_equal_shapes` explains the method.

Its `inference` may call the model many times for one image: for each flip, scale and sliding window. Images
of one shape make the same calls in the same order. So `inference` gets the whole group as the first image's
input, with a model that keeps the logits of every call and hands back only the first image's. For each
later image, a model that does no work hands back that image's.

Images of different sizes share only a single plain call, so they are grouped only where `evaluate` asks for that.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import paddle
from paddle.nn import Layer

from anybatch._core import Tree
from anybatch._patching import Patcher
from anybatch._sizes import read_header
from anybatch._toolkits._equal_shapes import QueuedSample, ReadAhead, rounding_tolerance, sort_by_stored_size
from anybatch._toolkits._similar_shapes import SimilarShapes, without_data_parallel
from anybatch._toolkits.paddleseg._multiple import InputSizes
from anybatch._toolkits.paddleseg._padding import SegPadding


class SegEvaluation:
    """One call of `evaluate`."""

    def __init__(
        self, sizes: InputSizes, padding: SegPadding, similar: SimilarShapes | None, patcher: Patcher
    ) -> None:
        self._similar = similar
        self._sizes = sizes
        self._padding = padding
        self._patcher = patcher
        self._batch_size = patcher.options.eval_batch_size or 1
        self._current: QueuedSample | None = None
        self._takes_batches: bool | None = None
        """Whether the model gives an image the same logits in a batch as alone. None until it has been tried."""

    def order(self, dataset: Any, batch_sampler: Iterable[list[int]]) -> list[list[int]] | None:
        """The loader's batches of one, with similar sizes side by side. A sum of areas has no order."""
        if self._batch_size == 1:
            return None
        self._patcher.notify_once(f"evaluating up to {self._batch_size} images of equal shape at once")
        indices = list(chain.from_iterable(batch_sampler))

        def size_of(index: int) -> Sequence[int]:
            return read_header(dataset.file_list[index][0]).upright

        # On several ranks the last may be a repeat, which `evaluate` knows by its place.
        return [[index] for index in sort_by_stored_size(indices[:-1], size_of) + indices[-1:]]

    def read_ahead(self, collated: Iterator[Tree]) -> Iterator[Tree]:
        for member in ReadAhead(collated, _shape, self._batch_size, self._companions):
            self._current = member
            yield member.sample
        self._current = None

    def _companions(self, group: list[Tree], others: list[Tree], room: int) -> list[int]:
        if self._similar is None:
            return []
        return self._similar.companions(list(map(_image, group)), list(map(_image, others)), room)

    def is_current(self, image: paddle.Tensor) -> bool:
        return self._current is not None and image is _image(self._current.sample)

    def model_and_input(self, model: Layer) -> tuple[LogitsProvider, paddle.Tensor]:
        """What `inference` is to get for the current image."""
        current = self._current
        assert current is not None
        group = current.group
        image = _image(current.sample)
        if not group.has_one_shape:
            return self._from_similar_shapes(model, current), image
        if group.results is not None:
            kept_logits = iter(group.results)
            row = slice(current.position, current.position + 1)
            return LogitsProvider(model, lambda _: next(kept_logits)[row]), image

        results: list[paddle.Tensor] = []
        group.results = results

        def run_and_keep(images: paddle.Tensor) -> paddle.Tensor:
            logits = self._run_group(model, images)
            if len(group.samples) == 1:
                return logits
            results.append(logits)
            return logits[:1]

        return LogitsProvider(model, run_and_keep), paddle.concat(
            [_image(sample) for sample in group.samples]
        )

    def _from_similar_shapes(self, model: Layer, member: QueuedSample) -> LogitsProvider:
        assert self._similar is not None
        group = member.group
        if member.position == 0:
            group.results = self._similar.run(list(map(_image, group.samples)))
        if group.results is None:
            return LogitsProvider(model, self._run)
        logits = group.results[member.position]
        return LogitsProvider(model, lambda _: logits)

    def _run_group(self, model: Layer, images: paddle.Tensor) -> paddle.Tensor:
        count = images.shape[0]
        if count == 1:
            return self._run(images)
        if self._takes_batches is not False:
            try:
                logits = self._run(images)
                problem = "" if self._takes_batches else self._dependence_on_batch(images, logits)
            except Exception as error:
                problem = f"raises {type(error).__name__} on {count} images at once"
            self._takes_batches = not problem
            if self._takes_batches:
                return logits
            self._patcher.notify_once(
                f"evaluating one image at a time, since {type(model).__name__} {problem}"
            )
        return paddle.concat([self._run(images[at : at + 1]) for at in range(count)])

    def _run(self, images: paddle.Tensor) -> paddle.Tensor:
        return self._sizes.logits(images, self._padding)

    def _dependence_on_batch(self, images: paddle.Tensor, logits: paddle.Tensor) -> str:
        """How the last image's logits depend on the rest of its batch, or nothing."""
        last = images[-1:]
        alone = self._run(last).astype("float32")
        if list(logits.shape) != [images.shape[0], *alone.shape[1:]]:
            return "does not give logits for each image of a batch"
        # Real images may be too alike to show that a model takes statistics over its batch.
        beside_another = self._run(paddle.concat([3 * last.flip([2]) + 1, last]))
        for in_batch in (logits[-1:], beside_another[-1:]):
            gap = float((in_batch.astype("float32") - alone).abs().max())
            if not gap <= rounding_tolerance() * float(alone.max() - alone.min()):
                return "gives an image other logits in a batch than alone"
        return ""


def similar_shapes_for(arguments: Mapping[str, Any], patcher: Patcher) -> SimilarShapes | None:
    """For a call of `evaluate` with these arguments. None unless it calls the model once for each image."""
    model, dataset = list(arguments.values())[:2]
    is_plain = not (arguments.get("aug_eval") or arguments.get("is_slide"))
    if not is_plain or getattr(model, "data_format", "NCHW") != "NCHW" or not patcher.options.eval_batch_size:
        return None
    return SimilarShapes(
        partial(_logits, without_data_parallel(model)), type(model).__name__, len(dataset), patcher
    )


def _logits(model: Layer, images: paddle.Tensor) -> paddle.Tensor:
    return model(images)[0]


class LogitsProvider:
    """All that `inference` asks of a model."""

    def __init__(self, model: Layer, logits_of: Callable[[paddle.Tensor], paddle.Tensor]) -> None:
        self.data_format = getattr(model, "data_format", "NCHW")
        self._logits_of = logits_of

    def __call__(self, images: paddle.Tensor) -> list[paddle.Tensor]:
        return [self._logits_of(images)]


def _image(collated: Tree) -> paddle.Tensor:
    batch = collated[0]
    return batch.get("img") if isinstance(batch, dict) else None


def _shape(collated: Tree) -> Hashable:
    image = _image(collated)
    return None if image is None else (tuple(image.shape), image.dtype)
