"""Sampling an image or a volume at a grid of coordinates.

Coordinates run from -1 to 1 over each sample's own extent, and its own border decides what lies outside. So only
where all inputs have one size can the framework's function serve.
"""

from anybatch._exact._ir import OpCall, Value, lowering_rule, per_sample


@lowering_rule
def grid_sample(call: OpCall, x: Value, grid: Value, mode: str, outside: str, align_corners: bool) -> Value:
    """`x` is [N, C, *extent], and `grid` is [N, *points, coordinates], with the last axis of `x` first."""
    tape = call.tape
    images = tape.common([x.shape[0], grid.shape[0]])
    x = tape.conform(x, [images, *x.shape[1:]])
    grid = tape.conform(grid, [images, *grid.shape[1:-1], x.rank - 2])
    source = tape.filled(x, 1, 0, [0, 1])
    points = tape.filled(grid, 1, 0)
    slot = tape.emit("grid_sample", source, points, mode, outside, align_corners)
    if x.ragged(range(2, x.rank)):
        sizes = [*map(per_sample, x.shape[2:])]
        ragged = tape.emit("ragged_grid_sample", source, sizes, points, mode, outside, align_corners)
        slot = tape.either(call.cast_to_result(ragged), unpadded=slot)
    return tape.value(slot, [images, x.shape[1], *grid.shape[1:-1]], 1)
