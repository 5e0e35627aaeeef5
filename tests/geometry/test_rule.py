import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anybatch import BatchError
from anybatch.geometry import Resize, resized_size
from tests.support import need, run_python

sides = st.integers(1, 20_000)


@pytest.mark.parametrize(
    ("size", "limits", "expected"),
    [
        ((400, 500), {"short": 600, "long": 1024}, (600, 750)),
        ((500, 333), {"short": 600, "long": 1024}, (901, 600)),
        ((100, 1000), {"short": 600, "long": 1024}, (102, 1024)),
        ((1, 5000), {"short": 600, "long": 1024}, (1, 1024)),
        ((100, 1000), {"short": 200}, (200, 2000)),
        ((100, 1000), {"long": 200}, (20, 200)),
        ((400, 500), {"canvas": (200, 640)}, (200, 250)),
        ((400, 900), {"pixels": 3600}, (40, 90)),
        ((1, 9000), {"pixels": 100}, (1, 100)),
        ((40, 50), {"short": 600, "upscale": False}, (40, 50)),
        ((40, 50), {"pixels": 10**6, "upscale": False}, (40, 50)),
        ((4, 5), {"short": 2}, (2, 2)),
        ((4, 7), {"short": 2}, (2, 4)),
    ],
)
def test_known_sizes(size, limits, expected):
    result = resized_size(size, **limits)
    assert result == expected
    assert [type(length) for length in result] == [int, int]


@given(sides, sides, st.integers(1, 800), st.integers(0, 800), st.integers(1, 10**7))
def test_every_limit_holds_and_the_aspect_ratio_is_kept_to_a_pixel(height, width, short, extra, pixels):
    h, w = resized_size((height, width), short=short, long=short + extra, pixels=pixels)
    assert 1 <= min(h, w) <= short
    assert max(h, w) <= short + extra
    assert h * w <= pixels
    assert abs(h * width - w * height) <= height + width


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 60)), max_size=5), st.booleans())
def test_a_table_gives_the_sizes_that_resizing_gives(sizes, boxed):
    resize = Resize(short=20, long=31, canvas=(32, 40) if boxed else None)
    table = resize.output_size(sizes)
    assert table.shape == (len(sizes), 2)
    assert table.tolist() == [list(resize({"image": np.zeros(s, np.uint8)})["image"].shape) for s in sizes]


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ((0, 5), r"0: \(0, 5\)"),
        ([(4, 4), (3, -1)], r"1: \(3, -1\)"),
        ((4.5, 4), "whole numbers"),
        ((float("nan"), 4), "whole numbers"),
        ((3, 400, 500), "Leave out the channels"),
    ],
)
def test_impossible_sizes_are_named(size, message):
    with pytest.raises(BatchError, match=message):
        resized_size(size, short=10)


def test_a_tensors_shape_is_a_size():
    size = need("torch").empty(3, 400, 500).shape[-2:]
    assert resized_size(size, short=600, long=1024) == (600, 750)
    assert resized_size((200, 250), canvas=size) == (400, 500)


def test_importing_geometry_loads_no_library():
    code = "import sys, anybatch.geometry; print({'torch', 'PIL', 'tensorflow'} & set(sys.modules))"
    assert run_python(["-c", code]).stdout.strip() == "set()"
