"""Interpolation and pooling along one axis, with each sample's own scale."""

from collections.abc import Sequence

from anybatch._exact._ir import DType, Length, Tensor
from anybatch._exact._traced._kernels._moving import MovingKernels
from anybatch._exact._traced._kernels._padding import SizeArgument

_CUBIC_SHARPNESS = -0.75
"""The coefficient of the cubic convolution filter."""


class InterpolationKernels(MovingKernels):
    def resample_axis(
        self,
        x: Tensor,
        axis: int,
        sizes: Sequence[SizeArgument],
        frame: object,
        keys: object,
        length: Length,
        factor: float | None,
        method: str,
        corners: bool,
        widening: Length | None,
    ) -> Tensor:
        """From the first of `sizes` to the second, padded to `length`. It does not antialias."""
        assert widening is None
        real = self.arrays.real_dtype
        size, wanted = (self.arrays.reshape(self.integers(each), [-1, 1]) for each in sizes)
        if corners:
            scale = self.cast(size - 1, real) / self.cast(self.larger(wanted - 1, 1), real)
        elif factor is None:
            scale = self.cast(size, real) / self.cast(wanted, real)
        else:
            scale = self.arrays.asarray(1 / factor, real)
        indices, weights = self.taps(self.cast(self.line(length), real), scale, method, corners)
        total = None
        for index, weight in zip(indices, weights or [None]):
            tap = self.take(x, axis, self.smaller(index, size - 1))
            if weight is not None:
                tap = self.widened(tap)
                tap = tap * self.along(self.cast(weight, tap.dtype), len(x.shape), axis)
            total = tap if total is None else total + tap
        return total

    def taps(
        self, position: Tensor, scale: Tensor, method: str, corners: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The elements that each position reads, and their weights. A single element has none.

        Beside the methods of `rules.resample` it knows "linear-asymmetric", which aligns the first corner alone.
        A framework whose positions are rounded in another way overrides this.
        """
        if method == "nearest-exact":
            return [self.rounded_down((position + 0.5) * scale)], []
        if method == "nearest" and corners:
            return [self.rounded_down(position * scale + 0.5)], []
        if method == "nearest":
            return [self.rounded_down(position * scale)], []
        if corners or method == "linear-asymmetric":
            source = position * scale
        else:
            source = (position + 0.5) * scale - 0.5
        index = self.rounded_down(source)
        part = source - self.cast(index, source.dtype)
        if method != "cubic":
            return [index, index + 1], [1 - part, part]
        steps = range(-1, 3)
        return [index + step for step in steps], [self.cubic(part - step, _CUBIC_SHARPNESS) for step in steps]

    def rounded_down(self, numbers: Tensor) -> Tensor:
        return self.cast(self.arrays.elementwise("floor", numbers), self.arrays.index_dtype)

    def cubic(self, offset: Tensor, sharpness: float) -> Tensor:
        """The weight of an element that is at most 2 away."""
        distance = self.arrays.elementwise("absolute", offset)
        near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
        far = sharpness * (((distance - 5) * distance + 8) * distance - 4)
        return self.arrays.where(distance < 1, near, far)

    def redivide(
        self, x: Tensor, axes: list[tuple[int, Tensor, Length, int, int, int]], count_padding: bool
    ) -> Tensor:
        """Replace the divisors of the padded tensor's windows by those of each sample's."""
        precise: DType = self.arrays.widened(x.dtype)
        factor: Tensor = 1
        for axis, size, length, window, stride, padding in axes:
            start = self.line(self.arrays.shape(x)[axis]) * stride - padding
            edge = padding if count_padding else 0
            begin = self.larger(start, -edge)
            used = self.smaller(start + window, length + edge) - begin
            own = self.larger(self.smaller(start + window, self.column(size, 2) + edge) - begin, 1)
            ratio = self.cast(used, precise) / self.cast(own, precise)
            factor = self.along(ratio, len(x.shape), axis) * factor
        return self.cast(self.widened(x) * factor, x.dtype)

    def pool_axis(
        self,
        x: Tensor,
        axis: int,
        size: SizeArgument,
        wanted: SizeArgument,
        length: Length,
        width: Length,
        lowest: float | None,
    ) -> Tensor:
        """Gather each output's window, and reduce the part that belongs to it: by a mean if `lowest` is None."""
        size = self.column(size, 2)
        wanted = self.column(wanted, 2)
        position = self.line(length * width)
        output = position // width
        index = output * size // wanted + position % width
        is_in_window = self.along(index * wanted < (output + 1) * size, len(x.shape), axis)

        def by_window(flat: Tensor) -> Tensor:
            shape = self.arrays.shape(flat)
            return self.arrays.reshape(flat, [*shape[:axis], length, width, *shape[axis + 1 :]])

        windows = self.arrays.where(is_in_window, self.take(x, axis, index), 0 if lowest is None else lowest)
        if lowest is not None:
            return self.arrays.reduce(by_window(windows), "max", [axis + 1])
        total = self.arrays.reduce(by_window(self.widened(windows)), "sum", [axis + 1])
        return total / self.arrays.reduce(by_window(self.cast(is_in_window, total.dtype)), "sum", [axis + 1])
