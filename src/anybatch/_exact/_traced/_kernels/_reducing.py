"""Reductions, normalisations and products, over axes whose padding is filled already or is given as a `RegionMask`."""

import math
from collections.abc import Sequence
from typing import Any

from anybatch._exact._ir import DType, Length, Tensor
from anybatch._exact._traced._kernels._padding import BasicKernels, RegionMask, SizeArgument
from anybatch._exact._traced._run_sizes import RunFrame


class ReducingKernels(BasicKernels):
    def divided(self, total: Tensor, count: SizeArgument) -> Tensor:
        if self.arrays.is_array(count):
            count = self.column(self.cast(count, total.dtype), len(total.shape))
        return total / count

    def integer_limit(self, dtype: DType, largest: bool) -> int:
        return self.arrays.integer_limits(dtype)[largest]

    def reduce_axes(self, x: Tensor, how: str, axes: list[int], keepdim: bool, dtype: DType) -> Tensor:
        if how == "count_nonzero":
            x = self.arrays.elementwise("not_equal", x, self.arrays.asarray(0, x.dtype))
            how = "sum"
        if how == "nansum":
            x = self.arrays.where(self.arrays.elementwise("equal", x, x), x, 0)
            how = "sum"
        x = self.cast(x, dtype)
        if not axes:
            return x
        return self.arrays.reduce(x, how, axes, keepdim)

    def exclude_padding_from_ties(
        self, result: Tensor, fill: float, count: Tensor, lengths: Sequence[Length]
    ) -> Tensor:
        """Equal extremes share the gradient. Where they are the infinite `fill`, the padding has taken a share.

        A factor leaves an infinite result as it is, and gives that share back to the `count` real elements.
        """
        total = self.cast(self.integers(math.prod(lengths)), self.arrays.real_dtype)
        ratio = self.column(total / self.cast(count, self.arrays.real_dtype), len(result.shape))
        is_fill = self.arrays.elementwise("equal", result, self.arrays.asarray(fill, result.dtype))
        return result * self.cast(self.arrays.where(is_fill, ratio, 1), result.dtype)

    def ragged_mean(
        self, x: Tensor, axes: list[int], keepdim: bool, count: SizeArgument, dtype: DType
    ) -> Tensor:
        total = self.arrays.reduce(self.cast(x, self.arrays.widened(dtype)), "sum", axes, keepdim)
        return self.cast(self.divided(total, count), dtype)

    def sum_of_samples(self, x: Tensor, frame: RunFrame) -> Tensor:
        """Over the first axis, without the filler rows."""
        if frame.real is not None:
            x = self.arrays.where(self.column(frame.real, len(x.shape)), x, 0)
        return self.arrays.reduce(x, "sum", [0])

    def extremes(self, x: Tensor, axis: int, largest: bool, keepdim: bool) -> list[Tensor]:
        index = self.unsqueeze(self.arrays.argmax(x, axis, largest), axis)
        both = [self.arrays.take_along_axis(x, index, axis), index]
        if keepdim:
            return both
        return [self.squeeze(part, axis) for part in both]

    def index_of_extreme(self, x: Tensor, axes: list[int], largest: bool, keepdim: bool) -> Tensor:
        """The axes are neighbours, and count as one."""
        shape = self.arrays.shape(x)
        first = axes[0]
        end = axes[-1] + 1
        flat = self.arrays.reshape(x, [*shape[:first], math.prod(shape[first:end]), *shape[end:]])
        index = self.arrays.argmax(flat, first, largest)
        if keepdim:
            return self.arrays.reshape(index, [*shape[:first], *[1] * len(axes), *shape[end:]])
        return index

    def centred(
        self, x: Tensor, real: Tensor | None, axes: list[int], count: SizeArgument
    ) -> tuple[Tensor, Tensor]:
        """`x` less its mean, with zeros in the padding; and the mean. Both are at least float32."""
        x = self.widened(x)
        if real is not None:
            x = self.arrays.where(real, x, 0)
        average = self.divided(self.arrays.reduce(x, "sum", axes, True), count)
        deviations = x - average
        if real is not None:
            deviations = self.arrays.where(real, deviations, 0)
        return deviations, average

    def spread_and_mean(
        self,
        x: Tensor,
        where: RegionMask | None,
        axes: list[int],
        count: SizeArgument,
        correction: float,
        keepdim: bool,
        root: bool,
    ) -> list[Tensor]:
        """The variance, or with `root` the standard deviation; and the mean."""
        real = None if where is None else where.real
        deviations, average = self.centred(x, real, axes, count)
        freedom = self.cast(self.integers(count), average.dtype) - correction
        spread = self.divided(self.arrays.reduce(deviations * deviations, "sum", axes, True), freedom)
        if root:
            spread = self.root(spread, 2)
        if keepdim:
            return [spread, average]
        return [self.squeeze(spread, axes), self.squeeze(average, axes)]

    def root(self, x: Tensor, order: float) -> Tensor:
        """With no gradient at zero, where a line of padding would otherwise get NaN."""
        is_zero = self.arrays.elementwise("equal", x, self.arrays.asarray(0, x.dtype))
        return self.arrays.where(is_zero, 0, self.arrays.where(is_zero, 1, x) ** (1 / order))

    def norm_of_axes(self, x: Tensor, order: float, axes: list[int], keepdim: bool, dtype: DType) -> Tensor:
        if order == 0:
            return self.reduce_axes(x, "count_nonzero", axes, keepdim, dtype)
        x = self.widened(self.arrays.elementwise("absolute", x))
        if order == math.inf:
            return self.cast(self.arrays.reduce(x, "max", axes, keepdim), dtype)
        return self.cast(self.root(self.arrays.reduce(x**order, "sum", axes, keepdim), order), dtype)

    def fill_logits(self, x: Tensor, everywhere: RegionMask, along: RegionMask) -> Tensor:
        """-inf in the padding `along` the softmax. A line that is all padding gets zeros, since -inf would give NaN."""
        others = self.arrays.where(along.real, self.arrays.asarray(0, x.dtype), -math.inf)
        return self.arrays.where(everywhere.real, x, others)

    def softmax_of_axis(self, x: Tensor, axis: int, log: bool, dtype: DType) -> Tensor:
        return self.arrays.softmax(self.cast(x, dtype), axis, log)

    def standardise(
        self,
        x: Tensor,
        where: RegionMask | None,
        axes: list[int],
        count: SizeArgument,
        eps: float,
        weight: Tensor | None,
        bias: Tensor | None,
        trailing: int = 0,
        groups: int = 0,
        centre: bool = True,
    ) -> Tensor:
        """`trailing` axes follow those of the weights. With `groups`, the first of `axes` is split into so many."""
        shape = self.arrays.shape(x)
        real = None if where is None else where.real
        if groups:
            first = axes[0]
            x = self.arrays.reshape(x, [*shape[:first], groups, shape[first] // groups, *shape[first + 1 :]])
            if real is not None:
                real = self.unsqueeze(real, first)
            axes = [axis + 1 for axis in axes]
        if centre:
            x, _ = self.centred(x, real, axes, count)
        elif real is None:
            x = self.widened(x)
        else:
            x = self.widened(self.arrays.where(real, x, 0))
        variance = self.divided(self.arrays.reduce(x * x, "sum", axes, True), count)
        x = self.arrays.reshape(x * (variance + eps) ** -0.5, shape)
        if weight is not None:
            x = x * self.cast(self.arrays.reshape(weight, [*weight.shape, *[1] * trailing]), x.dtype)
        if bias is not None:
            x = x + self.cast(self.arrays.reshape(bias, [*bias.shape, *[1] * trailing]), x.dtype)
        return x

    def scale_each(self, x: Tensor, weights: Tensor | None, biases: Tensor | None, trailing: int) -> Tensor:
        """Apply each sample's own weight and bias, whose axes are followed by `trailing` more in `x`."""

        def aligned(values: Tensor) -> Tensor:
            rows, *own = self.arrays.shape(values)
            between = len(x.shape) - len(values.shape) - trailing
            return self.arrays.reshape(values, [rows, *[1] * between, *own, *[1] * trailing])

        if weights is not None:
            x = x * aligned(weights)
        if biases is not None:
            x = x + aligned(biases)
        return x

    def add_bias(self, x: Tensor, bias: Tensor) -> Tensor:
        return x + self.cast(bias, x.dtype)

    def matrix_product(self, a: Tensor, b: Tensor) -> Tensor:
        return self.arrays.matmul(a, b)

    def contract(self, equation: str, factors: Sequence[Tensor], dtype: DType, **options: Any) -> Tensor:
        return self.arrays.einsum(equation, [self.cast(factor, dtype) for factor in factors], **options)
