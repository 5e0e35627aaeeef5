"""Operations that move elements: reshaping, joining, splitting, padding and shuffling."""

from collections.abc import Sequence

import numpy as np

from anybatch._exact import Dim, Expr, product, rules
from anybatch.paddle._exact._operations._table import Builder, Computed, Operand, PirOperation, reads, require

_MOST_AXES_TO_TILE = 3
"""The rule doubles the axes and the batch adds one, but Paddle expands no more than eight."""


def channels_first(builder: Builder, x: Operand, layout: str) -> Computed:
    """The rules take channels on the second axis."""
    if not layout.endswith("C") or x.rank < 3:
        return builder.tensor(x)
    return builder.apply(rules.permute, x, [0, x.rank - 1, *range(1, x.rank - 1)])


def in_layout(builder: Builder, x: Computed, layout: str) -> Computed:
    """The inverse of `channels_first`."""
    if not layout.endswith("C") or x.rank < 3:
        return x
    return builder.apply(rules.permute, x, [0, *range(2, x.rank), 1])


def flat(builder: Builder, x: Operand) -> Computed:
    return builder.apply(rules.reshape, x, [-1])


@reads("reshape")
def reshape(builder: Builder, operation: PirOperation) -> Operand:
    """A length of 0 keeps that of `x`."""
    x = operation["x"]
    shape = []
    for axis, length in enumerate(operation.numbers("shape")):
        shape.append(x.shape[axis] if length == 0 and axis < x.rank else length)
    return builder.apply(rules.reshape, x, shape)


@reads("flatten")
def flatten(builder: Builder, operation: PirOperation) -> Operand:
    x = operation["x"]
    start = operation.axis("start_axis", x.rank)
    stop = operation.axis("stop_axis", x.rank) + 1
    merged = x.shape[start] if x.rank and stop == start + 1 else product(x.shape[start:stop])
    return builder.apply(rules.reshape, x, [*x.shape[:start], merged, *x.shape[stop:]])


@reads("transpose")
def transpose(builder: Builder, operation: PirOperation) -> Operand:
    x = operation["x"]
    return builder.apply(rules.permute, x, operation.axes("perm", x.rank))


@reads("squeeze")
def squeeze(builder: Builder, operation: PirOperation) -> Operand:
    x = operation["x"]
    axes = operation.axes("axis", x.rank) or range(x.rank)
    if not x.rank:
        return builder.tensor(x)
    return builder.apply(rules.squeeze, x, sorted(set(axes)))


@reads("unsqueeze")
def unsqueeze(builder: Builder, operation: PirOperation) -> Operand:
    """Each axis counts in the result of those before it."""
    x: Operand = operation["x"]
    for axis in operation.constants("axis"):
        x = builder.apply(rules.unsqueeze, x, axis % (x.rank + 1))
    return x


@reads("expand")
def expand(builder: Builder, operation: PirOperation) -> Operand:
    return builder.apply(rules.expand, operation["x"], operation.numbers("shape"))


@reads("expand_as")
def expand_as(builder: Builder, operation: PirOperation) -> Operand:
    require(operation["y"] is not None)
    return builder.apply(rules.expand, operation["x"], list(operation["y"].shape))


@reads("broadcast_tensors")
def broadcast(builder: Builder, operation: PirOperation) -> list[Operand]:
    tensors = operation["input"]
    shape = builder.pointwise("broadcast", lambda *each: each[0], tensors).shape
    return [builder.apply(rules.expand, x, list(shape)) for x in tensors]


@reads("tile")
def tile(builder: Builder, operation: PirOperation) -> Operand:
    x: Operand = operation["x"]
    counts = operation.numbers("repeat_times")
    if max(x.rank, len(counts)) <= _MOST_AXES_TO_TILE:
        return builder.apply(rules.tile, x, counts)
    while x.rank < len(counts):
        x = builder.apply(rules.unsqueeze, x, 0)
    for axis, count in enumerate(counts, start=x.rank - len(counts)):
        if isinstance(count, int) and count == 1:
            continue
        x = _repeat(builder, x, axis, count, new_axis=axis)
    return x


def _repeat(builder: Builder, x: Operand, axis: int, count: Dim, *, new_axis: int) -> Computed:
    """Expand a new axis and merge it with `axis`. Before `axis` it repeats the whole, and after it each element."""
    expanded = list(x.shape)
    expanded.insert(new_axis, count)
    merged = list(x.shape)
    merged[axis] = count * x.shape[axis]
    apart = builder.apply(rules.unsqueeze, x, new_axis)
    repeated = builder.apply(rules.expand, apart, expanded)
    return builder.apply(rules.reshape, repeated, merged)


@reads("repeat_interleave")
def repeat_each(builder: Builder, operation: PirOperation) -> Operand:
    x = operation["x"]
    axis = operation.axis("axis", x.rank)
    return _repeat(builder, x, axis, operation["repeats"], new_axis=axis + 1)


@reads("concat")
def concatenate(builder: Builder, operation: PirOperation) -> Operand:
    pieces = operation["x"]
    require(len({x.rank for x in pieces}) == 1)
    return builder.apply(rules.concatenate, pieces, operation.axis("axis", pieces[0].rank))


@reads("stack")
def stack(builder: Builder, operation: PirOperation) -> Operand:
    axis = operation.axis("axis", operation["x"][0].rank + 1)
    pieces = [builder.apply(rules.unsqueeze, x, axis) for x in operation["x"]]
    return builder.apply(rules.concatenate, pieces, axis)


@reads("split split_with_num")
def split(builder: Builder, operation: PirOperation) -> list[Computed]:
    x = operation["x"]
    axis = operation.axis("axis", x.rank)
    size = x.shape[axis]
    if operation.name == "split":
        lengths = operation.numbers("sections")
        rest = size - sum(length for length in lengths if length != -1)
        lengths = [rest if length == -1 else length for length in lengths]
    else:
        lengths = [size // operation["num"]] * operation["num"]
    require(builder.holds(np.equal, sum(lengths) - size, 0))
    if not any(isinstance(length, Expr) for length in (size, *lengths)):
        return builder.apply_several(rules.split, [x.dtype] * len(lengths), x, axis, lengths)
    pieces = []
    start = 0
    for length in lengths:
        pieces.append(builder.apply(rules.narrow, x, axis, start, length))
        start += length
    return pieces


@reads("unbind unstack")
def unbind(builder: Builder, operation: PirOperation) -> list[Computed]:
    x = operation["input" if operation.name == "unbind" else "x"]
    axis = operation.axis("axis", x.rank)
    require(not isinstance(x.shape[axis], Expr))
    return builder.apply_several(rules.unbind, [x.dtype] * x.shape[axis], x, axis)


@reads("diagonal")
def diagonal(builder: Builder, operation: PirOperation) -> Operand:
    x = operation["x"]
    axes = operation.axis("axis1", x.rank), operation.axis("axis2", x.rank)
    return builder.apply(rules.diagonal, x, operation["offset"], *axes)


@reads("flip")
def flip(builder: Builder, operation: PirOperation) -> Operand:
    x = operation["x"]
    return builder.apply(rules.flip, x, operation.axes("axis", x.rank))


@reads("roll")
def roll(builder: Builder, operation: PirOperation) -> Operand:
    x = operation["x"]
    shifts = operation.numbers("shifts")
    if operation["axis"]:
        return builder.apply(rules.roll, x, shifts, operation.axes("axis", x.rank))
    rolled = builder.apply(rules.roll, flat(builder, x), shifts, [0])
    return builder.apply(rules.reshape, rolled, x.shape)


@reads("pad")
def pad(builder: Builder, operation: PirOperation) -> Operand:
    amounts = operation.numbers("paddings")
    sides = dict(enumerate(zip(amounts[::2], amounts[1::2])))
    return builder.apply(rules.pad, operation["x"], sides, "constant", operation.constant("pad_value"))


@reads("pad3d")
def pad_volume(builder: Builder, operation: PirOperation) -> Operand:
    """The amounts begin with those of the last spatial axis."""
    amounts = operation.numbers("paddings")
    last = 4 if operation["data_format"] == "NCDHW" else 3
    sides = {last - index: pair for index, pair in enumerate(zip(amounts[::2], amounts[1::2]))}
    return builder.apply(rules.pad, operation["x"], sides, operation["mode"], operation["pad_value"])


def _rearranged(
    builder: Builder, x: Computed, apart: Sequence[Dim], order: Sequence[int], together: Sequence[Dim]
) -> Computed:
    moved = builder.apply(rules.permute, builder.apply(rules.reshape, x, apart), order)
    return builder.apply(rules.reshape, moved, together)


@reads("pixel_shuffle pixel_unshuffle channel_shuffle")
def shuffle(builder: Builder, operation: PirOperation) -> Operand:
    x = channels_first(builder, operation["x"], operation["data_format"])
    images, channels, height, width = x.shape
    if operation.name == "channel_shuffle":
        groups = operation["groups"]
        y = _rearranged(builder, x, [images, groups, -1, height, width], [0, 2, 1, 3, 4], x.shape)
    elif operation.name == "pixel_shuffle":
        step = operation["upscale_factor"]
        larger = [images, channels // step**2, height * step, width * step]
        y = _rearranged(builder, x, [*larger[:2], step, step, height, width], [0, 1, 4, 2, 5, 3], larger)
    else:
        step = operation["downscale_factor"]
        height, width = height // step, width // step
        smaller = [images, channels * step**2, height, width]
        y = _rearranged(
            builder, x, [images, channels, height, step, width, step], [0, 1, 3, 5, 2, 4], smaller
        )
    return in_layout(builder, y, operation["data_format"])
