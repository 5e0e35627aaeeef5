"""Which image sizes a segmentation model takes.

A model that halves its input four times and joins the levels again needs sides that are multiples of 16.
No config says so, so the model is tried: on 129 x 127, then 130 x 126, 132 x 124 and so on, until it gives
logits of the same size. Most of PaddleSeg's models pass the first trial.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle

from anybatch._patching import Patches

_MULTIPLES = (1, 2, 4, 8, 16, 32, 64, 128)
_TRIAL_SIDE = 128


class InputSizes:
    """`model` is None where the program's own loop has it."""

    def __init__(self, model: Any, patches: Patches) -> None:
        self._model = model
        self._patches = patches
        self._multiple: int | None = None
        self._takes: dict[tuple[int, ...], bool] = {}

    def multiple_for(self, shape: Sequence[int], *, stacked: bool) -> int:
        """What to round a batch's sides up to. One that `stacked` stays as it is if the model takes it."""
        channels, height, width = shape[-3:]
        chosen = self._patches.options.multiple_of
        if self._model is None:
            return chosen or 1
        largest = chosen or _MULTIPLES[-1]
        if height % largest == width % largest == 0:
            return 1
        multiple = chosen or self._needed(channels)
        if height % multiple == width % multiple == 0:
            return 1
        if stacked and self._runs_on(channels, height, width):
            return 1
        reason = "" if chosen else f", which {type(self._model).__name__} needs"
        self._patches.tell_once(f"padding the sides of PaddleSeg's images to multiples of {multiple}{reason}")
        return multiple

    def _needed(self, channels: int) -> int:
        if self._multiple is None:
            # If no trial passes, the size is not what is wrong, and the model will raise its own error.
            self._multiple = 1
            for multiple in _MULTIPLES:
                side = max(_TRIAL_SIDE, 4 * multiple)
                if self._runs_on(channels, side + multiple, side - multiple):
                    self._multiple = multiple
                    break
        return self._multiple

    def _runs_on(self, channels: int, height: int, width: int) -> bool:
        if (height, width) not in self._takes:
            self._takes[height, width] = self._try(channels, height, width)
        return self._takes[height, width]

    def _try(self, channels: int, height: int, width: int) -> bool:
        is_channels_last = getattr(self._model, "data_format", "NCHW") == "NHWC"
        image = paddle.zeros(
            [1, height, width, channels] if is_channels_last else [1, channels, height, width]
        )
        try:
            with _without_trace(self._model):
                logits = self._model(image)[0]
        except Exception:
            return False
        return list(logits.shape[1:3] if is_channels_last else logits.shape[2:]) == [height, width]


@contextmanager
def _without_trace(model: Any) -> Iterator[None]:
    """In evaluation mode BatchNorm neither learns nor waits for other ranks. Random numbers are put back."""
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
