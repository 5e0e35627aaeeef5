"""The search alone, on real sizes and memory laws that are written down, at the scale of a GPU."""

import numpy as np
import pytest

import anybatch as ab
from anybatch.geometry import resized_size
from anybatch.torch._training._budget_plans import BudgetPlanner
from anybatch.torch._training._budget_search import UNEXPLAINED, BudgetSearch
from tests.support import data_path

GIB = 2**30


def columns(name):
    return np.loadtxt(data_path("shapes") / f"{name}.csv", np.int64, delimiter=",", skiprows=1)[::5].T


HEIGHTS, WIDTHS, BOXES = columns("coco_val2017")
IMAGES = resized_size(np.c_[HEIGHTS, WIDTHS], short=600, long=1024)
FRAMES, LETTERS = columns("librispeech") // [[320], [1]]


def area(batch):
    return IMAGES[batch].max(0).prod()


def attention(batch):
    return len(batch) * FRAMES[batch].max() ** 2


def frames(batch):
    return len(batch) * FRAMES[batch].max()


LAWS = {
    "pixels": (IMAGES, None, lambda b: 900 * len(b) * area(b)),
    "hidden rounding": (IMAGES, None, lambda b: 900 * len(b) * (-(-IMAGES[b].max(0) // 32) * 32).prod()),
    "anchors by boxes": (IMAGES, BOXES, lambda b: area(b) * (500 * len(b) + 60 * BOXES[b].max())),
    "a mask a box": (IMAGES, BOXES, lambda b: area(b) * (300 * len(b) + 40 * BOXES[b].sum())),
    "attention": (FRAMES, None, lambda b: 2e5 * frames(b) + 600 * attention(b)),
    "transducer": (FRAMES, LETTERS, lambda b: frames(b) * (1e5 + 2000 * LETTERS[b].max())),
    "fixed cost a sample": (FRAMES, None, lambda b: 1e5 * frames(b) + 1e8 * len(b)),
    "no padding": (FRAMES, None, lambda b: 3e5 * FRAMES[b].sum()),
    "optimiser peak first": (FRAMES, None, lambda b: max(4 * GIB, 4e5 * frames(b), 700 * attention(b))),
}


def search(sizes, watch, law, limit):
    """The finished search, its predicted peak, and the true peak of the worst batch at its budget."""

    def peak(batch):
        return int(2 * GIB + law(batch))

    found = BudgetSearch(
        BudgetPlanner(sizes, watch, 1, {}),
        lambda _, b: peak(b) if peak(b) <= limit else None,
        2 * GIB,
        0.9 * limit,
    )
    budget, predicted = found.run(11)
    return found, predicted, max(map(peak, ab.BatchSampler(sizes, budget=budget)))


@pytest.mark.parametrize(
    ("name", "limit"), [*((name, 40 * GIB) for name in LAWS), *((name, 8 * GIB) for name in list(LAWS)[4:])]
)
def test_the_worst_batch_nearly_fills_the_target(name, limit):
    found, predicted, true = search(*LAWS[name], limit)
    assert 0.85 < true / (0.9 * limit) < 1.02
    assert predicted == pytest.approx(true, rel=0.03)
    assert found.misfit <= UNEXPLAINED


def test_a_cause_that_nobody_named_is_noticed():
    found, _, true = search(IMAGES, None, lambda b: 300 * len(b) * area(b) + 3e7 * BOXES[b].sum(), 16 * GIB)
    assert found.misfit > UNEXPLAINED
    assert true < 16 * GIB
