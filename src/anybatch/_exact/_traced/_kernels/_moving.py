"""Moving elements to places that differ between samples.

Nearly all of these work in the same way. They compute, for each sample and each position of the result, the position
that it comes from, and then gather once with `take`. To flip lengths 3 and 2:

    a b c       index  2 1  0       c b a
    d e .              1 0 -1       e d .       (`take` clamps the indices of the padding)
"""

import math
from collections.abc import Sequence

from anybatch._exact._ir import Length, Tensor
from anybatch._exact._traced._kernels._padding import BasicKernels, SizeArgument

AxisLengths = Sequence[tuple[SizeArgument, Length]]
"""Axes as (sizes, padded length)."""


class MovingKernels(BasicKernels):
    def line(self, length: Length) -> Tensor:
        """0, 1, 2 ... as `[1, length]`. With `column(size, 2)` it makes indices for `take`."""
        return self.positions(2, 1, length)

    def take(self, x: Tensor, axis: int, index: Tensor) -> Tensor:
        """Gather along one axis, by `[B, n]` or `[1, n]` indices. Those of the padding may be anything."""
        index = self.larger(self.smaller(index, self.arrays.shape(x)[axis] - 1), 0)
        if self.arrays.static_shape(index)[0] == 1:
            return self.arrays.take(x, index[0], axis)
        return self.arrays.take_each(x, self.arrays.computed_once(index), axis)

    def along(self, line: Tensor, rank: int, axis: int) -> Tensor:
        """`[B, n]` or `[1, n]` numbers, shaped to broadcast against a tensor with `n` on that axis."""
        shape: list[Length] = [1] * rank
        shape[0], shape[axis] = self.arrays.shape(line)
        return self.arrays.reshape(line, shape)

    def shift_axes(
        self, x: Tensor, moves: Sequence[tuple[int, SizeArgument, int, int, Length]], fill: float
    ) -> Tensor:
        """`shift` along each of some axes."""
        for move in moves:
            x = self.shift(x, *move, fill)
        return x

    def shift(
        self, x: Tensor, axis: int, amount: SizeArgument, least: int, most: int, length: Length, fill: float
    ) -> Tensor:
        """Put from `least` to `most` fills in front of each sample. Choosing among slices beats gathering."""
        x = self.extend(x, [(axis, most, length + most - least)], fill)
        shifted = self.arrays.narrow(x, axis, 0, length)
        for own in reversed(range(least, most)):
            chosen = self.column(amount <= own, len(x.shape))
            shifted = self.arrays.where(chosen, self.arrays.narrow(x, axis, most - own, length), shifted)
        return shifted

    def merge_axes(self, x: Tensor, groups: Sequence[Sequence[Length]]) -> Tensor:
        return self.arrays.reshape(x, [self.arrays.shape(x)[0], *map(math.prod, groups)])

    def reflatten(self, x: Tensor, axis: int, before: AxisLengths, after: AxisLengths) -> Tensor:
        """Change what one axis is a flattening of."""
        old_lengths = [length for _, length in before]
        new_lengths = [length for _, length in after]
        position = self.line(math.prod(new_lengths))
        # From the new padded layout to the sample's own flat order, and from that to the old padded layout.
        flat = self.rebase(position, new_lengths, [self.column(size, 2) for size, _ in after])
        index = self.rebase(flat, [self.column(size, 2) for size, _ in before], old_lengths)
        return self.take(x, axis, index)

    def rebase(self, index: Tensor, old: Sequence[SizeArgument], new: Sequence[SizeArgument]) -> Tensor:
        """Read flat indices as digits for one shape, and flatten those for another."""
        total: SizeArgument = 0
        stride: SizeArgument = 1
        for source, target in zip(old[:0:-1], new[:0:-1]):
            total = total + index % source * stride
            stride = stride * target
            index = index // source
        return total + index * stride

    def own_indices(self, index: Tensor, sizes: Sequence[SizeArgument], lengths: Sequence[Length]) -> Tensor:
        """Turn flat indices into axes padded to `lengths` into flat indices into each sample's own `sizes`."""
        own = [self.column(size, len(index.shape)) for size in sizes]
        return self.cast(self.rebase(self.cast(index, self.arrays.index_dtype), lengths, own), index.dtype)

    def concatenate(self, pieces: Sequence[Tensor], axis: int) -> Tensor:
        return self.arrays.concatenate(pieces, axis)

    def close_gaps(self, x: Tensor, axis: int, pieces: AxisLengths, length: Length) -> Tensor:
        """Remove the padding between concatenated pieces. All but the last are listed."""
        place = index = self.line(length)
        end = 0
        for size, room in pieces:
            end = end + self.column(size, 2)
            index = self.arrays.where(place >= end, index + room - self.column(size, 2), index)
        return self.take(x, axis, index)

    def split(self, x: Tensor, lengths: Sequence[int], axis: int) -> list[Tensor]:
        pieces = []
        start = 0
        for length in lengths:
            pieces.append(self.arrays.narrow(x, axis, start, length))
            start += length
        return pieces

    def unbind(self, x: Tensor, axis: int) -> list[Tensor]:
        pieces = self.split(x, [1] * self.arrays.shape(x)[axis], axis)
        return [self.squeeze(piece, axis) for piece in pieces]

    def extend(self, x: Tensor, extents: Sequence[tuple[int, int, Length]], number: float) -> Tensor:
        """Pad with a number. Each extent is an axis, the amount in front, and the length to reach."""
        shape = self.arrays.shape(x)
        sides: list[tuple[Length, Length]] = [(0, 0)] * len(shape)
        for axis, before, length in extents:
            sides[axis] = (max(before, 0), self.larger(length - shape[axis] - before, 0))
        x = self.arrays.pad(x, sides, number)
        for axis, before, length in extents:
            have = self.arrays.static_shape(x)[axis]
            if before < 0 or not isinstance(length, int) or have != length:
                x = self.arrays.narrow(x, axis, max(-before, 0), length)
        return x

    def pad_each(
        self,
        x: Tensor,
        axis: int,
        before: SizeArgument,
        size: SizeArgument,
        length: Length,
        mode: str,
        number: float,
    ) -> Tensor:
        """Beside the modes of `rules.pad`, it knows "symmetric", which repeats the edge when it reflects."""
        index = self.line(length) - self.column(before, 2)
        end = self.column(size, 2)
        if mode == "constant":
            is_within = self.along((index >= 0) & (index < end), len(x.shape), axis)
            return self.arrays.where(
                is_within, self.take(x, axis, index), self.arrays.asarray(number, x.dtype)
            )
        if mode == "circular":
            return self.take(x, axis, (index + end) % end)
        if mode == "replicate":
            return self.take(x, axis, self.smaller(index, end - 1))
        edge = int(mode == "symmetric")
        index = self.larger(index, -index - edge)
        return self.take(x, axis, self.smaller(index, 2 * end - 2 + edge - index))

    def window(self, x: Tensor, axis: int, start: SizeArgument, step: int, count: Length) -> Tensor:
        """`count` elements along an axis, from each sample's own `start`."""
        return self.take(x, axis, self.line(count) * step + self.column(start, 2))

    def flip(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self.arrays.flip(x, axes) if axes else x

    def roll(self, x: Tensor, axis: int, shift: SizeArgument, size: SizeArgument) -> Tensor:
        place = self.line(self.arrays.shape(x)[axis])
        return self.take(x, axis, (place - self.column(shift, 2)) % self.column(size, 2))

    def write_slice(
        self,
        x: Tensor,
        offset: int,
        views: tuple[slice, ...],
        windows: Sequence[tuple[int, SizeArgument, SizeArgument, int]],
        source: Tensor | float,
    ) -> Tensor:
        """`x` with `source` in `x[views]`, but along the axes of `windows` from each sample's (start, count, step)."""
        target = x if offset else self.unsqueeze(x, 1)
        shape = self.arrays.shape(target)
        spans = list(windows)
        for axis, view in enumerate(views):
            if view != slice(None):
                stop = shape[axis] if view.stop is None else view.stop
                spans.append((axis, view.start, (stop - view.start + view.step - 1) // view.step, view.step))
        is_tensor = self.arrays.is_array(source)
        if is_tensor:
            source = self.cast(source, x.dtype)
        else:
            source = self.arrays.asarray(source, x.dtype)
        chosen = self.positions(len(shape), 0, 1) >= 0
        for axis, start, count, step in spans:
            distance = self.line(shape[axis]) - self.column(start, 2)
            is_within = (distance >= 0) & (distance < self.column(count, 2) * step) & (distance % step < 1)
            chosen = chosen & self.along(is_within, len(shape), axis)
            if is_tensor and self.arrays.static_shape(source)[axis] not in (0, 1):
                source = self.take(source, axis, distance // step)
        if is_tensor and 0 in self.arrays.static_shape(source):
            return x
        return self.arrays.reshape(self.arrays.where(chosen, source, target), self.arrays.shape(x))

    def indices_within(self, index: Tensor, size: SizeArgument, length: Length, wraps: bool) -> Tensor:
        """Move an index that is outside its sample outside the padding too, so that it fails as it would alone."""
        index = self.cast(index, self.arrays.index_dtype)
        limit = self.column(size, len(index.shape))
        if wraps:
            index = self.arrays.where(index < 0, index + limit, index)
        return self.arrays.where((index < 0) | (index >= limit), self.integers(length), index)

    def lookup(
        self, x: Tensor, shared: bool, axes: Sequence[int], indices: Sequence[Tensor], place: int
    ) -> Tensor:
        """Index logical `axes`, and put the axes of the indices at logical `place`. A shared `x` has no batch axis."""
        rank = len(indices[0].shape)
        indices = [self.cast(index, self.arrays.index_dtype) for index in indices]
        indexed = list(axes)
        if not shared:
            indices.insert(0, self.positions(rank, 0, self.arrays.shape(x)[0]))
            indexed = [0, *(axis + 1 for axis in axes)]
        zeros = sum(index * 0 for index in indices)
        others = [axis for axis in range(len(x.shape)) if axis not in indexed]
        picked = self.arrays.lookup(self.arrays.transpose(x, indexed + others), [i + zeros for i in indices])
        kept = range(rank, len(picked.shape))
        return self.arrays.transpose(picked, [0, *kept[:place], *range(1, rank), *kept[place:]])

    def gather(self, x: Tensor, axis: int, index: Tensor) -> Tensor:
        return self.arrays.take_along_axis(x, index, axis)

    def sort(self, x: Tensor, axis: int, descending: bool, stable: bool) -> list[Tensor]:
        order = self.arrays.argsort(self.arrays.stop_gradient(x), axis, descending)
        return [self.gather(x, axis, order), order]

    def top(self, x: Tensor, axis: int, count: int, largest: bool, ordered: bool) -> list[Tensor]:
        return [self.arrays.narrow(part, axis, 0, count) for part in self.sort(x, axis, largest, True)]

    def ragged_sort(self, x: Tensor, axis: int, size: SizeArgument, descending: bool) -> list[Tensor]:
        """A second stable sort moves the padding to the end, whatever its values are."""
        order = self.arrays.argsort(self.arrays.stop_gradient(x), axis, descending)
        is_padding = self.cast(order, self.arrays.index_dtype) >= self.column(size, len(x.shape))
        real_first = self.arrays.argsort(self.cast(is_padding, self.arrays.index_dtype), axis, False)
        order = self.gather(order, axis, real_first)
        return [self.gather(x, axis, order), order]

    def ragged_top(
        self,
        x: Tensor,
        axis: int,
        size: SizeArgument,
        count: Length,
        frame: object,
        keys: object,
        largest: bool,
        ordered: bool,
    ) -> list[Tensor]:
        return [self.fit(part, axis, count) for part in self.ragged_sort(x, axis, size, largest)]
