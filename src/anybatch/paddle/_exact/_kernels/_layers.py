"""Convolution, pooling, normalisation and recurrence, by Paddle's tensor functions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F

from anybatch._exact import traced
from anybatch.paddle._exact._kernels._copying import CopyingKernels
from anybatch.paddle._exact._kernels._padding import HostRegion
from anybatch.paddle._exact._pir import kernels

Tensor = traced.Tensor

_POOLS = {2: (kernels.pool2d, "NCHW"), 3: (kernels.pool3d, "NCDHW")}


def convolved(
    x: Tensor,
    weight: Tensor,
    groups: int,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    function = F.conv2d if x.ndim == 4 else F.conv3d
    return function(x, weight, None, stride, padding, dilation, groups)


def pooled(
    x: Tensor,
    kind: str,
    window: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool = False,
    exclusive: bool = True,
    adaptive: bool = False,
) -> Tensor:
    function, layout = _POOLS[len(window)]
    sliding = list(window), list(strides), list(padding)
    return function(x, *sliding, ceil_mode, exclusive, layout, kind, False, adaptive, "EXPLICIT")


class PaddleLayerKernels(CopyingKernels):
    def convolve(self, x: Tensor, weight: Tensor, bias: None, groups: int, options: dict[str, Any]) -> Tensor:
        """It is transposed if the options include `output_padding`. Paddle adds a bias in a step of its tensor."""
        if x.ndim > weight.ndim:
            return self.folded(self.convolve, x, weight, bias, groups, options)
        if "output_padding" not in options:
            return convolved(x, weight, groups, **options)
        function = F.conv2d_transpose if x.ndim == 4 else F.conv3d_transpose
        return function(x, weight, groups=groups, **options)

    def convolve_each(
        self, x: Tensor, weights: Tensor, biases: None, groups: int, options: dict[str, Any]
    ) -> Tensor:
        """Each sample with its tensor weights. The samples become groups of channels in one convolution."""
        rows = x.shape[0]
        side_by_side = self.moved_axis(x, 0, 1).flatten(1, 2)
        y = self.convolve(side_by_side, weights.flatten(0, 1), None, groups * rows, options)
        return self.moved_axis(y.reshape([y.shape[0], rows, -1, *y.shape[2:]]), 1, 0)

    def unfold_images(self, x: Tensor, *options: Sequence[int]) -> Tensor:
        if x.ndim > 4:
            return self.folded(self.unfold_images, x, *options)
        window, dilations, padding, strides = map(list, options)
        return F.unfold(x, window, strides, padding, dilations)

    def close_rows(self, x: Tensor, widths: Tensor, padded_width: int, length: int) -> Tensor:
        """The last axis is a flattened grid. Drop the padding at the end of each of its rows."""
        place = self.line(length)
        width = self.column(widths, 2)
        return self.take(x, x.ndim - 1, place // width * padded_width + place % width)

    def pool_maxima(
        self,
        x: Tensor,
        window: Sequence[int],
        strides: Sequence[int],
        padding: Sequence[int],
        dilations: Sequence[int],
        ceil_mode: bool,
    ) -> Tensor:
        return self.pool(x, "max", window, strides, padding, ceil_mode, True)

    def pool_averages(
        self,
        x: Tensor,
        window: Sequence[int],
        strides: Sequence[int],
        padding: Sequence[int],
        ceil_mode: bool,
        count_padding: bool,
        divisor: None,
    ) -> Tensor:
        return self.pool(x, "avg", window, strides, padding, ceil_mode, not count_padding)

    def pool_to_size(self, x: Tensor, wanted: Sequence[int], average: bool) -> Tensor:
        if not average:
            # Paddle's pooling has no gradient for adaptive maxima unless it keeps their indices.
            function = F.adaptive_max_pool2d if len(wanted) == 2 else F.adaptive_max_pool3d
            if x.ndim > len(wanted) + 2:
                return self.folded(function, x, wanted)
            return function(x, wanted)
        strides = [1] * len(wanted)
        padding = [0] * len(wanted)
        ceil_mode, exclusive, adaptive = False, True, True
        return self.pool(x, "avg", wanted, strides, padding, ceil_mode, exclusive, adaptive)

    def pool(self, x: Tensor, kind: str, window: Sequence[int], *options: Any) -> Tensor:
        if x.ndim > len(window) + 2:
            return self.folded(pooled, x, kind, window, *options)
        return pooled(x, kind, window, *options)

    def normalise_layers(
        self,
        x: Tensor,
        last: Sequence[int],
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        centre: bool,
    ) -> Tensor:
        if weight is not None and weight.ndim != 1:
            weight = weight.flatten()
        if bias is not None and bias.ndim != 1:
            bias = bias.flatten()
        return kernels.layer_norm(x, weight, bias, eps, x.ndim - len(last))

    def normalise_groups(
        self, x: Tensor, offset: int, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        if offset:
            return self.folded(self.normalise_groups, x, 0, groups, weight, bias, eps)
        return kernels.group_norm(x, weight, bias, eps, groups, "NCHW")

    def normalise_batch(
        self,
        x: Tensor,
        offset: int,
        mean: Tensor,
        variance: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        """By the running statistics."""
        if offset:
            return self.folded(self.normalise_batch, x, 0, mean, variance, weight, bias, momentum, eps)
        return kernels.batch_norm(x, mean, variance, weight, bias, True, 1.0, eps, "NCHW", True, False)[0]

    def swap_channels(self, x: Tensor) -> Tensor:
        return self.moved_axis(x, 1, 2)

    def normalise_pooled(
        self,
        parts: Sequence[tuple[Tensor, HostRegion | None]],
        mean: Tensor,
        variance: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
        *,
        frame: traced.RunFrame,
    ) -> list[Tensor]:
        """Paddle's tensor function on the real elements, laid end to end. The result has zeros in its padding."""
        ((x, where),) = parts

        def train(x: Tensor) -> Tensor:
            options = False, momentum, eps, "NCHW", False, False
            return kernels.batch_norm(x, mean, variance, weight, bias, *options)[0]

        if frame.real is None and (where is None or not where.padding):
            return [train(x)]
        if frame.real is not None and not frame.real.any():
            # The weights get a gradient of zero, since `DataParallel` waits for one from every rank.
            zero = sum(
                (parameter.sum() * 0).astype(x.dtype) for parameter in (weight, bias) if parameter is not None
            )
            return [x * 0 + zero]
        blocks = self.real_blocks(x, where, frame)
        return [self.unpacked(train(self.packed(x, *blocks)), *blocks)]

    def recur(
        self,
        function: object,
        x: Tensor,
        states: list[Tensor],
        weights: list[Tensor],
        settings: Sequence[Any],
        batch_first: bool,
        frame: traced.RunFrame,
        key: int | None,
    ) -> list[Tensor]:
        """All the sequences of all the samples as one batch. `x` is `[B, steps, sequences, features]`.

        A last state of integers holds the lengths that the model itself gives.
        """
        rows, _, sequences, _ = x.shape
        given_lengths = []
        if not states[-1].is_floating_point():
            given_lengths = states[-1:]
            states = states[:-1]
        lengths = None
        if key is not None and min(frame.lengths(key)) < x.shape[1]:
            lengths = paddle.to_tensor(np.repeat(frame.lengths(key), sequences).astype(np.int32))
        for limits in given_lengths:
            limits = self.cast(limits.flatten(), paddle.int32)
            lengths = limits if lengths is None else paddle.minimum(lengths, limits)
        x, *states = (self.moved_axis(tensor, 0, 1).flatten(1, 2) for tensor in (x, *states))
        dropout_state, options = settings
        output, _, last = kernels.rnn(x, states, weights, lengths, dropout_state, *options)
        results = []
        for tensor in (output, *last):
            results.append(self.moved_axis(tensor.reshape([tensor.shape[0], rows, sequences, -1]), 1, 0))
        return results + given_lengths
