"""Which image sizes a segmentation model takes.

A model that halves its input four times and joins the levels again needs sides that are multiples of 16.
No config says so, and some models fail on only a few sizes. So each new size is tried on one blank image.
If the model raises, or gives logits of another size, the sides are rounded up to multiples of 2, then of 4,
and so on. Later batches begin with the multiple that was reached. The trials change neither the weights nor the
random numbers.

In `val.py` and `predict.py`, an image that the model refuses is padded too, and its logits are cropped.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import paddle
from paddle.nn import Layer

from anybatch._patching import Patcher, notify
from anybatch._toolkits.paddleseg._padding import SegPadding

_LARGEST_MULTIPLE = 128
_ENOUGH_TRIALS = 64
"""After so many sizes in a row have passed, training goes on without trials."""


class InputSizes:
    """The sizes that one model takes. `model` is None if the program trains in a loop of its own."""

    def __init__(self, model: Layer, patcher: Patcher) -> None:
        self._model = model
        self._patcher = patcher
        self._multiple = 1
        self._passed_in_a_row = 0
        self._accepts_size: dict[tuple[int, ...], bool] = {}

    def multiple_for(self, shape: Sequence[int], *, stacked: bool) -> int:
        """What to round a training batch's sides up to. One that `stacked` stays as it is if the model takes it."""
        channels, height, width = shape[-3:]
        chosen = self._patcher.options.multiple_of
        if self._model is None:
            return chosen or 1
        always_enough = chosen or _LARGEST_MULTIPLE
        if height % always_enough == 0 and width % always_enough == 0:
            return 1
        is_settled = chosen is None and self._passed_in_a_row >= _ENOUGH_TRIALS
        if is_settled and (self._multiple == 1 or not stacked):
            return self._multiple
        if stacked and self._runs_on(channels, height, width):
            return 1
        return self._find_multiple(channels, height, width)

    def logits(self, images: paddle.Tensor, padding: SegPadding) -> paddle.Tensor:
        """In evaluation. Images of a size that the model refuses are padded, and their logits cut back."""
        is_channels_last = getattr(self._model, "data_format", "NCHW") == "NHWC"
        try:
            return self._model(images)[0]
        except Exception:
            if is_channels_last:
                images = images.transpose([0, 3, 1, 2])
            channels, height, width = images.shape[1:]
            multiple = self._find_multiple(channels, height, width)
            if height % multiple == width % multiple == 0:
                raise
        grown = padding.round_up({"img": images}, multiple)["img"]
        if is_channels_last:
            return self._model(grown.transpose([0, 2, 3, 1]))[0][:, :height, :width]
        return self._model(grown)[0][:, :, :height, :width]

    def _find_multiple(self, channels: int, height: int, width: int) -> int:
        chosen = self._patcher.options.multiple_of
        if chosen is not None:
            self._patcher.notify_once(f"padding the sides of PaddleSeg's images to multiples of {chosen}")
            return chosen

        multiple = self._multiple
        while not self._runs_on(channels, _round_up(height, multiple), _round_up(width, multiple)):
            multiple *= 2
            if multiple > _LARGEST_MULTIPLE:
                # The size is not what is wrong, or not for want of padding. The model will raise its own error.
                self._passed_in_a_row = _ENOUGH_TRIALS
                return self._multiple
        if multiple > self._multiple and self._patcher.is_first(f"multiple {multiple}"):
            notify(
                f"padding the sides of PaddleSeg's images to multiples of {multiple}, since "
                f"{type(self._model).__name__} fails on {height} x {width}"
            )
        self._multiple = multiple
        return multiple

    def _runs_on(self, channels: int, height: int, width: int) -> bool:
        if (height, width) not in self._accepts_size:
            self._accepts_size[height, width] = self._try(channels, height, width)
            if self._accepts_size[height, width]:
                self._passed_in_a_row += 1
            else:
                self._passed_in_a_row = 0
        return self._accepts_size[height, width]

    def _try(self, channels: int, height: int, width: int) -> bool:
        is_channels_last = getattr(self._model, "data_format", "NCHW") == "NHWC"
        shape = [1, height, width, channels] if is_channels_last else [1, channels, height, width]
        image = paddle.zeros(shape)
        try:
            with _without_side_effects(self._model):
                logits = self._model(image)[0]
        except Exception:
            return False
        size = logits.shape[1:3] if is_channels_last else logits.shape[2:]
        return list(size) == [height, width]


def _round_up(length: int, multiple: int) -> int:
    return length + -length % multiple


@contextmanager
def _without_side_effects(model: Layer) -> Iterator[None]:
    """In evaluation mode BatchNorm neither learns nor waits for other ranks. Random numbers are put back."""
    # The flags are set directly, since a model's own `eval` may fuse its layers for good.
    modes = [(layer, layer.training) for layer in model.sublayers(include_self=True)]
    random_state = paddle.get_rng_state()
    try:
        for layer, _ in modes:
            layer.training = False
        with paddle.no_grad():
            yield
    finally:
        for layer, training in modes:
            layer.training = training
        paddle.set_rng_state(random_state)
