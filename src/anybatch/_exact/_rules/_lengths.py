"""Helpers for the lengths that a model computes, before they go into a shape."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from anybatch._exact._ir import UNIT, Dim, Expr, Tape, min_or_max


def checked_length(tape: Tape, length: Dim) -> Dim:
    """A length for a new axis. If it is 0 for the example it becomes that constant, and a negative one is declined."""
    if tape.is_occupied(length):
        return length
    tape.require(tape.equal(length, 0))
    return 0


def checked_count(tape: Tape, count: Dim) -> Dim:
    """Like `checked_length`, for a kernel that takes no empty sample beside others, whatever `tape.shortest` is."""
    if tape.at_least(count, 1):
        return count
    tape.require(tape.equal(count, 0))
    return 0


def smaller(a: Dim, b: Dim) -> Dim:
    """The smaller of two lengths, without a guard."""
    difference = a - b
    if not isinstance(difference, Expr):
        return a if difference <= 0 else b
    return min_or_max(np.minimum, a, b)


def with_unit(shape: Sequence[Dim]) -> tuple[Dim, ...]:
    """A shape that the model wrote out. A plain 1 at its front becomes `UNIT`."""
    if shape and type(shape[0]) is int and shape[0] == 1:
        return (UNIT, *shape[1:])
    return tuple(shape)


def offset_for_shape(shape: Sequence[Dim]) -> int:
    """The axis offset of a new tensor: 0 if its first axis has length 1, and so can hold the samples."""
    return int(not shape or shape[0] != 1)


def any_ragged(lengths: Iterable[Dim]) -> bool:
    return any(isinstance(length, Expr) for length in lengths)


def without_axes(shape: Sequence[Dim], axes: Collection[int]) -> list[Dim]:
    return [length for axis, length in enumerate(shape) if axis not in axes]


def with_length(shape: Sequence[Dim], axis: int, length: Dim) -> list[Dim]:
    """The shape with another length on one axis."""
    changed = list(shape)
    changed[axis] = length
    return changed
