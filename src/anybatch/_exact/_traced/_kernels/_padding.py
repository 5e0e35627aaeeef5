"""Masks, fills, views and new tensors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from anybatch._core import Array
from anybatch._exact._ir import Arrays, DType, Length, Tensor
from anybatch._exact._traced._run_sizes import RunFrame

SizeArgument = Tensor | int
"""One number for each sample, or one for all."""


class RegionMask(NamedTuple):
    """The real elements of tensors that are ragged along `axes`."""

    real: Tensor
    axes: tuple[int, ...]
    frame: RunFrame
    keys: tuple[int, ...]
    """With sizes on the host, `frame.lengths(key)` gives the samples' lengths along each of the axes."""


class BasicKernels:
    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    def column(self, size: SizeArgument, rank: int) -> Tensor:
        """One number a sample, shaped to broadcast against a tensor of this rank. A plain number stays one."""
        if not self.arrays.is_array(size):
            return size
        return self.arrays.reshape(size, [-1] + [1] * (rank - 1))

    def positions(self, rank: int, axis: int, length: Length) -> Tensor:
        """0, 1, 2 ... along one axis, shaped to broadcast against a tensor of this rank."""
        shape = [1] * rank
        shape[axis] = length
        return self.arrays.reshape(self.arrays.arange(length), shape)

    def integers(self, size: SizeArgument | Array) -> Tensor:
        return self.arrays.asarray(size, self.arrays.index_dtype)

    def smaller(self, a: SizeArgument, b: SizeArgument) -> Tensor:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self.arrays.elementwise("minimum", self.integers(a), self.integers(b))

    def larger(self, a: SizeArgument, b: SizeArgument) -> Tensor:
        if isinstance(a, int) and isinstance(b, int):
            return max(a, b)
        return self.arrays.elementwise("maximum", self.integers(a), self.integers(b))

    def region(
        self,
        rank: int,
        axes: tuple[int, ...],
        sizes: Sequence[Tensor],
        lengths: Sequence[Length],
        frame: RunFrame,
        keys: tuple[int, ...],
        device: object,
    ) -> RegionMask:
        real = None
        for axis, size, length in zip(axes, sizes, lengths):
            along = self.positions(rank, axis, length) < self.column(size, rank)
            real = along if real is None else real & along
        return RegionMask(self.arrays.computed_once(real), axes, frame, keys)

    def mask_of(self, where: RegionMask) -> Tensor:
        return where.real

    def fill(self, x: Tensor, where: RegionMask, value: float, spare: bool) -> Tensor:
        """`x` with `value` in its padding, which passes no gradient. A `spare` tensor may be overwritten."""
        if self.arrays.category(x.dtype) == "int":
            value = int(value)
        return self.arrays.where(where.real, x, value)

    def zero_in_place(self, x: Tensor, where: RegionMask) -> Tensor:
        return self.fill(x, where, False if self.arrays.category(x.dtype) == "bool" else 0, spare=True)

    def repeat_first(self, x: Tensor, where: RegionMask, axes: Sequence[int]) -> Tensor:
        first = x
        for axis in axes:
            first = self.arrays.narrow(first, axis, 0, 1)
        return self.arrays.where(where.real, x, self.arrays.stop_gradient(first))

    def with_copies(self, x: Tensor, real: Tensor, is_source: Tensor, otherwise: Tensor) -> Tensor:
        """The source's row in those that are not real. A sum finds it, so that a sharded batch is not gathered."""
        arrays = self.arrays
        rank = len(x.shape)
        alone = arrays.where(
            self.column(is_source, rank), arrays.stop_gradient(x), arrays.asarray(0, x.dtype)
        )
        how = "any" if arrays.category(x.dtype) == "bool" else "sum"
        source = self.cast(arrays.reduce(alone, how, [0], True), x.dtype)
        source = arrays.where(arrays.reduce(is_source, "any", [0]), source, otherwise)
        return arrays.where(self.column(real, rank), x, source)

    def writable(self, x: Tensor, spare: bool) -> Tensor:
        """No kernel here writes to a tensor."""
        return x

    def fit(self, x: Tensor, axis: int, length: Length, value: float = 0) -> Tensor:
        """Add or remove padding until an axis has this length."""
        have = self.arrays.shape(x)[axis]
        is_static = isinstance(have, int) and isinstance(length, int)
        if not is_static or have < length:
            x = self.pad_axis(x, axis, 0, self.larger(length - have, 0), value)
        if not is_static or have > length:
            x = self.arrays.narrow(x, axis, 0, length)
        return x

    def pad_axis(self, x: Tensor, axis: int, before: Length, after: Length, value: float) -> Tensor:
        sides = [(0, 0)] * len(x.shape)
        sides[axis] = (before, after)
        return self.arrays.pad(x, sides, value)

    def getitem(self, x: Tensor, index: object) -> Tensor:
        return x[index]

    def spread(self, x: Tensor, rows: Length, offset: int) -> Tensor:
        """A tensor that all samples share, seen once for each."""
        return self.arrays.broadcast_to(x, [rows, *self.arrays.shape(x)[1 - offset :]])

    def unsqueeze(self, x: Tensor, axis: int) -> Tensor:
        shape = self.arrays.shape(x)
        return self.arrays.reshape(x, [*shape[:axis], 1, *shape[axis:]])

    def squeeze(self, x: Tensor, axes: int | Sequence[int]) -> Tensor:
        gone = [axes] if isinstance(axes, int) else axes
        return self.arrays.reshape(x, [n for axis, n in enumerate(self.arrays.shape(x)) if axis not in gone])

    def permute(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return self.arrays.transpose(x, order)

    def moved_axis(self, x: Tensor, source: int, target: int) -> Tensor:
        if source == target:
            return x
        order = list(range(len(x.shape)))
        order.insert(target, order.pop(source))
        return self.arrays.transpose(x, order)

    def expand(self, x: Tensor, shape: Sequence[Length]) -> Tensor:
        return self.arrays.broadcast_to(x, [self.arrays.shape(x)[0], *shape[1:]])

    def reshape(self, x: Tensor, shape: Sequence[Length]) -> Tensor:
        return self.arrays.reshape(x, shape)

    def folded(self, function: Callable[..., Tensor], x: Tensor, *args: object, **kwargs: object) -> Tensor:
        """Call a function that takes one batch axis on a tensor that has two."""
        rows, own, *rest = self.arrays.shape(x)
        result = function(self.arrays.reshape(x, [rows * own, *rest]), *args, **kwargs)
        return self.arrays.reshape(result, [rows, own, *self.arrays.shape(result)[1:]])

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype == dtype else self.arrays.cast(x, dtype)

    def widened(self, x: Tensor) -> Tensor:
        """`x` in a type that is precise enough for statistics."""
        return self.cast(x, self.arrays.widened(x.dtype))

    def convert(
        self, x: Tensor, device: object, dtype: DType, copies: bool = False, layout: object = None
    ) -> Tensor:
        return self.cast(x, dtype)

    def numbers(self, size: Tensor, rank: int, dtype: DType, device: object) -> Tensor:
        """One number a sample, as an operand of this rank."""
        return self.column(self.cast(size, dtype), rank)

    def full(self, shape: Sequence[Length], dtype: DType, device: object, number: Tensor | float) -> Tensor:
        if self.arrays.is_array(number):
            number = self.column(self.cast(self.arrays.stop_gradient(number), dtype), len(shape))
        else:
            number = self.arrays.asarray(number, dtype)
        return self.arrays.broadcast_to(number, shape)

    def progression(
        self, start: SizeArgument, step: SizeArgument, count: Length, rows: Length, device: object
    ) -> Tensor:
        line = self.positions(2, 1, count) * self.column(step, 2) + self.column(start, 2)
        return self.arrays.broadcast_to(line, [rows, count])

    def from_numbers(
        self, numbers: Sequence[Tensor | float], shape: Sequence[Length], dtype: DType, device: object
    ) -> Tensor:
        columns = [self.full([shape[0], 1], dtype, device, number) for number in numbers]
        return self.arrays.reshape(self.arrays.concatenate(columns, 1), shape)

    def identity_matrix(
        self, rows: Length, height: Length, width: Length, dtype: DType, device: object
    ) -> Tensor:
        diagonal = self.arrays.elementwise("equal", self.positions(3, 1, height), self.positions(3, 2, width))
        return self.arrays.broadcast_to(self.cast(diagonal, dtype), [rows, height, width])

    def triangle(self, x: Tensor, diagonal: SizeArgument, upper: bool) -> Tensor:
        *_, height, width = self.arrays.shape(x)
        rank = len(x.shape)
        above = self.positions(rank, rank - 1, width) - self.positions(rank, rank - 2, height)
        edge = self.column(diagonal, rank)
        is_kept = above >= edge if upper else above <= edge
        return self.arrays.where(is_kept, x, self.arrays.asarray(0, x.dtype))
