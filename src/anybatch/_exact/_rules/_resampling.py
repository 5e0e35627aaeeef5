"""Interpolation of `[N, C, *spatial]` or `[N, *spatial, C]`, one axis at a time, with each sample's own scale."""

import math
from collections.abc import Sequence

import numpy as np

from anybatch._exact._ir import (
    FRAME,
    Dim,
    OpCall,
    Value,
    ceil_divide,
    host_key,
    lowering_rule,
    offset_for,
    padded_length,
    per_sample,
    round_down,
    symbolic,
)

_LARGEST_DENOMINATOR = 1024
"""A factor such as 0.25 is a small fraction. One such as 0.3 has a denominator that would overflow."""


@lowering_rule
def resample(
    call: OpCall,
    x: Value,
    wanted: Sequence[Dim],
    *,
    factors: Sequence[float | None],
    method: str,
    align_corners: bool,
    antialias: bool,
    first: int = 2,
) -> Value:
    """Resize the spatial axes, which begin at `first`, to `wanted`.

    `method` is for the kernel: "nearest", "nearest-exact", "linear", "cubic" or one of the framework's own. An axis
    is scaled by its factor, or by the ratio of its lengths where that is None.
    """
    tape = call.tape
    tape.require(0 not in x.shape and all(tape.at_least(length, 1) for length in wanted))
    tape.require(method.startswith("nearest") or x.category == "float")
    tape.require(not (antialias and align_corners))
    offset = offset_for(x)
    slot = tape.tensor(x, offset)
    end = first + len(wanted)
    for axis in reversed(range(first, end)):
        old = x.shape[axis]
        new = wanted[axis - first]
        factor = factors[axis - first]
        # An antialiasing filter widens with the reduction.
        widening = None
        if antialias and factor is None:
            widening = padded_length(ceil_divide(old, new))
        elif antialias and factor is not None:
            widening = math.ceil(1 / factor)
        sizes = [per_sample(old), per_sample(new)], FRAME, [host_key(old), host_key(new)], padded_length(new)
        options = factor, method, align_corners, widening
        slot = tape.emit("resample_axis", slot, axis + offset, *sizes, *options)
    return tape.value(
        call.cast_to_result(slot), [*x.shape[:first], *wanted, *x.shape[end:]], offset, refillable=True
    )


def scaled_length(length: Dim, factor: float) -> Dim:
    """`floor(length * factor)`, as a polynomial where the factor allows it."""
    numerator, denominator = float(factor).as_integer_ratio()
    if denominator <= _LARGEST_DENOMINATOR:
        return length * numerator // denominator
    scaled: Dim = symbolic(round_down, symbolic(np.multiply, length, factor, real=True))
    return scaled
