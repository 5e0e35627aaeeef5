"""grid_sample, under its two names."""

import torch
import torch.nn.functional as F

from anybatch._exact import OpCall, Value, rules
from anybatch.torch._exact._operations._table import rule

_MODES = ("bilinear", "nearest", "bicubic")
_PADDING_MODES = ("zeros", "border", "reflection")


@rule(F.grid_sample)
def grid_sample(
    call: OpCall,
    input: Value,
    grid: Value,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Value:
    return rules.grid_sample(call, input, grid, mode, padding_mode, bool(align_corners))


@rule(torch.grid_sampler, torch.grid_sampler_2d, torch.grid_sampler_3d)
def grid_sampler(
    call: OpCall, input: Value, grid: Value, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Value:
    mode, outside = _MODES[interpolation_mode], _PADDING_MODES[padding_mode]
    return rules.grid_sample(call, input, grid, mode, outside, align_corners)
