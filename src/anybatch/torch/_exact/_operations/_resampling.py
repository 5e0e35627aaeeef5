"""`F.interpolate`, and the cases in which PyTorch's kernels depart from its formulas."""

from collections.abc import Sequence

import torch.nn.functional as F

from anybatch._exact import Expr, OpCall, Value, offset_for, padded_length, rules
from anybatch.torch._exact._operations._arguments import Lengths, as_lengths, per_axis
from anybatch.torch._exact._operations._table import rule

_EXACT_FACTORS = (1, 2, 4, 8, 16, 32)
"""For these, nearest-neighbour interpolation only repeats each element, whatever the length of the axis."""
_METHODS = {
    "nearest": "nearest",
    "nearest-exact": "nearest-exact",
    "linear": "linear",
    "bilinear": "linear",
    "trilinear": "linear",
    "bicubic": "cubic",
}


@rule(F.interpolate)
def interpolate(
    call: OpCall,
    input: Value,
    size: Lengths | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Value:
    tape = call.tape
    count = input.rank - 2
    spatial = input.shape[2:]
    factors = per_axis(scale_factor, count)
    tape.require(all(isinstance(factor, int | float | None) for factor in factors))
    if size is None:
        wanted = [rules.scaled_length(length, factor) for length, factor in zip(spatial, factors)]
    else:
        wanted = as_lengths(per_axis(size, count))
    nearest = mode.startswith("nearest")
    repeats = nearest and all(factor in _EXACT_FACTORS for factor in factors)
    offset = offset_for(input)
    extent = None if size is None else [*map(padded_length, wanted)]
    options = extent, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    # PyTorch's own function on the batch, which is right for samples without padding.
    plain = call.on_batch(tape.tensor(input, offset), offset, *options)
    if repeats or not any(isinstance(length, Expr) for length in (*wanted, *spatial)):
        return tape.value(plain, [*input.shape[:2], *wanted], offset, refillable=True)
    if mode == "area":
        return rules.adaptive_pool(call, input, wanted, average=True)
    tape.require(mode in _METHODS)
    # For a width of one, PyTorch 2.14 repeats the first row; test_antialiased_interpolation meets that case.
    tape.require(not antialias or tape.at_least(wanted[-1], 2))
    if recompute_scale_factor:
        factors = [None] * count
    for old, new, factor in zip(spatial, wanted, factors):
        if factor is not None and factor != int(factor):
            # Some of PyTorch's kernels ignore the factor where the length stays or doubles.
            tape.require(not tape.equal(new, old) and not (nearest and tape.equal(new, 2 * old)))
    result = rules.resample(
        call,
        input,
        wanted,
        factors=factors,
        method=_METHODS[mode],
        align_corners=bool(align_corners),
        antialias=antialias,
    )
    return tape.value(tape.either(result.slot, unpadded=plain), result.shape, offset, refillable=True)
