"""A saved state resumes by planning again, so the static shapes for given sizes must never change.

The checksums come from the first release. They are never rewritten.
"""

import math
import zlib

import numpy as np
import pytest

import anybatch as ab


def scattered(count, *tops):
    """Sizes up to `tops`, small ones more often. Plain integers, so that no random generator can change them."""
    state = 1
    sizes = np.empty((count, len(tops)), np.int64)
    for row in sizes:
        for axis, top in enumerate(tops):
            state = state * 48271 % 2147483647
            row[axis] = 1 + (state % top) * (state // top % top) // top
    return sizes


IMAGES = scattered(3000, 900, 700)
VOLUMES = scattered(400, 60, 200, 200)
# Every size has a mirror image that is as common, so most steps of the search are ties.
GRID = np.indices((12, 12)).reshape(2, -1).T + 1


def tenths(count, size):
    return count * size[0] * size[1] * 0.1


def on_numbers(count, size):
    return count * math.sqrt(max(size)) * min(size)


def not_growing(count, size):
    return count * (size[0] * size[1] % 17 + 0.3)


CASES = {
    "one shape": (IMAGES, {"max_shapes": 1}, 0x361AE78C),
    "a few": (IMAGES, {"max_shapes": 8, "multiple_of": 32}, 0x4C1D2927),
    "256": (IMAGES, {"max_shapes": 256}, 0x2983EEF6),
    "one axis": (IMAGES[:, 0], {"max_shapes": 40}, 0x0D135C9D),
    "three axes": (VOLUMES, {"max_shapes": 24}, 0x00BC4182),
    "two fields": ({"image": VOLUMES[:, 1:], "boxes": VOLUMES[:, 0]}, {"max_shapes": 24}, 0xF2C833F9),
    "a budget below the largest corner": (
        GRID[GRID.prod(1) <= 40],
        {"max_shapes": 9, "budget": 48},
        0x2C6C5D8B,
    ),
    "ties": (GRID, {"max_shapes": 30}, 0x95DB5B3E),
    "ties that rounding breaks": (GRID, {"max_shapes": 30, "cost": tenths}, 0xB41ABF36),
    "a cost that takes only numbers": (VOLUMES[:, 1:], {"max_shapes": 12, "cost": on_numbers}, 0x78511655),
    "a cost that does not grow with size": (GRID, {"max_shapes": 20, "cost": not_growing}, 0xF45B6EF9),
    "more shapes than are of use": (
        GRID,
        {"max_shapes": 100, "cost": lambda count, size: count * size[0]},
        0xED7596D7,
    ),
}


def checksum(sizes, options):
    sampler = ab.BatchSampler(sizes, batch_size=8, **options)
    shapes = sampler._planner.static.tolist()
    homes = sampler._planner.padded.tolist()
    return zlib.crc32(repr((shapes, homes)).encode())


@pytest.mark.parametrize("name", CASES)
def test_the_shapes_and_the_shape_of_each_sample_are_those_of_the_first_release(name):
    sizes, options, expected = CASES[name]
    assert checksum(sizes, options) == expected
