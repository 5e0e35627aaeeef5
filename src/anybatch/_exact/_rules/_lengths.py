"""Lengths that the model computes, made fit to stand in a shape."""

from collections.abc import Sequence

import numpy as np

from anybatch._exact._ir import UNIT, Dim, Expr, Tape, min_or_max


def checked_length(tape: Tape, length: Dim) -> Dim:
    """An example for which it is 0 gets the constant, and a negative length is declined."""
    if tape.is_occupied(length):
        return length
    tape.require(tape.equal(length, 0))
    return 0


def smaller(a: Dim, b: Dim) -> Dim:
    """The smaller of two lengths, without a guard."""
    difference = a - b
    if not isinstance(difference, Expr):
        return a if difference <= 0 else b
    return min_or_max(np.minimum, a, b)


def with_unit(shape: Sequence[Dim]) -> tuple[Dim, ...]:
    """A shape that the model spelled out. A plain 1 at its front becomes UNIT."""
    if shape and type(shape[0]) is int and shape[0] == 1:
        return (UNIT, *shape[1:])
    return tuple(shape)


def offset_for_shape(shape: Sequence[Dim]) -> int:
    """The offset of a new tensor: 0 if its first axis can hold the samples."""
    return int(not shape or shape[0] != 1)
