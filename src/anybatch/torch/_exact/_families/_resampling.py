"""Interpolation, one axis at a time, with each sample's own scale. The arithmetic of positions is PyTorch's."""

import math
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anybatch.torch._exact._families._pooling import area
from anybatch.torch._exact._padding import column, positions, take, widened
from anybatch.torch._exact._rules import Call, lengths, per_axis, rule
from anybatch.torch._exact._symbols import Dim, Expr, apply, round_down
from anybatch.torch._exact._tape import Value, each, form, padded


@rule(F.interpolate)
def interpolate(
    call: Call,
    input: Value,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Value:
    tape, count, lead = call.tape, input.rank - 2, form(input)
    factors = [tape.weight(factor) for factor in per_axis(scale_factor, count)]
    tape.require(all(isinstance(factor, (int, float, type(None))) for factor in factors))
    wanted = lengths(per_axis(size, count)) if size is not None else [*map(_scaled, input.shape[2:], factors)]
    shape, nearest = [*input.shape[:2], *wanted], mode.startswith("nearest")
    whole = size is None and all(factor in (1, 2, 4, 8, 16, 32) for factor in factors)
    if (nearest and whole) or not any(isinstance(n, Expr) for n in (*wanted, *input.shape[2:])):
        options = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
        return tape.value(call.on_batch(tape.tensor(input, lead), lead, *options), shape, lead, fresh=True)
    tape.require(not (antialias and align_corners) and (nearest or input.dtype.is_floating_point))
    # For a width of one, PyTorch 2.14 repeats the first row; test_antialiased_interpolation meets that case.
    tape.require(not antialias or tape.at_least(wanted[-1], 2))
    if mode == "area":
        return area(call, input, wanted)
    slot = tape.tensor(input, lead)
    for axis in reversed(range(2, input.rank)):
        n, m, factor = input.shape[axis], shape[axis], None if recompute_scale_factor else factors[axis - 2]
        if factor is not None and factor != int(factor):
            # Some of PyTorch's kernels ignore the factor where the length stays or doubles.
            tape.require(not tape.equal(m, n) and not (nearest and tape.equal(m, 2 * n)))
        arguments = each(n), each(m), padded(m), factor, mode, bool(align_corners)
        # An antialiasing filter widens with the reduction.
        widening = padded(-(-n // m) if factor is None else math.ceil(1 / factor)) if antialias else None
        slot = tape.emit(_resample, slot, axis + lead, *arguments, widening)
    return tape.value(call.typed(slot), shape, lead, fresh=True)


def _scaled(n: Dim, factor: float) -> Dim:
    top, bottom = float(factor).as_integer_ratio()
    if bottom <= 1024:
        return n * top // bottom
    length: Dim = apply(round_down, apply(np.multiply, n, factor, real=True))
    return length


def _resample(
    x: Tensor,
    axis: int,
    size: Any,
    wanted: Any,
    length: int,
    factor: float | None,
    mode: str,
    corners: bool,
    widening: int | None,
) -> Tensor:
    nearest = mode.startswith("nearest")
    real = torch.float64 if x.dtype == torch.float64 and not nearest else torch.float32
    place = positions(x, axis, length).to(real)
    size, wanted = (
        column(n, x) if isinstance(n, Tensor) else place.new_full((), n).long() for n in (size, wanted)
    )
    if corners:
        scale = (size - 1).to(real) / (wanted - 1).clamp(min=1).to(real)
    else:
        scale = size.to(real) / wanted.to(real) if factor is None else place.new_full((), 1 / factor)

    def tap(index: Tensor) -> Tensor:
        return take(x, axis, torch.minimum(index, size - 1))

    def blend(indices: list[Tensor], weights: list[Tensor]) -> Tensor:
        return reduce(torch.add, (widened(tap(index)) * weight for index, weight in zip(indices, weights)))

    if nearest:
        return tap(((place + 0.5 if mode == "nearest-exact" else place) * scale).long())
    if widening is not None:
        centre, radius, stretch = (place + 0.5) * scale, 2 if mode == "bicubic" else 1, scale.clamp(min=1)
        indices = [
            (centre - radius * stretch + 0.5).long().clamp(min=0) + k
            for k in range(2 * radius * widening + 1)
        ]
        distances = [(index + 0.5 - centre).abs() / stretch for index in indices]
        weights = [_cubic(d, -0.5) if radius == 2 else (1 - d).clamp(min=0) for d in distances]
        weights = [weight * (index < size) for weight, index in zip(weights, indices)]
        return blend(indices, weights) / sum(weights[1:], weights[0]).clamp(min=1e-6)
    source = place * scale if corners else (place + 0.5) * scale - 0.5
    source = source if mode == "bicubic" else source.clamp(min=0)
    below = source.floor()
    part, index = source - below, below.long()
    if mode != "bicubic":
        return torch.lerp(tap(index), tap(index + 1), part.to(x.dtype))
    return blend([index + k for k in range(-1, 3)], [_cubic((part - k).abs(), -0.75) for k in range(-1, 3)])


def _cubic(distance: Tensor, sharpness: float) -> Tensor:
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    far = sharpness * (((distance - 5) * distance + 8) * distance - 4)
    return torch.where(distance < 1, near, far * (distance < 2))
