"""`Padded` in loaders that take no collate_fn."""

import pickle

import numpy as np
import paddle
import pytest

import anybatch as ab
from anybatch.paddle import Padded
from tests.paddle.datasets import Rows


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_those_of_the_collator(workers):
    samples = [(np.ones((3, n + 1, 2), "float32"), {"ids": np.arange(n)}) for n in (1, 3, 0, 0)]
    layouts = {"0": ab.Pad(axes=1, multiple_of=8), "1.*": ab.Pad(fill=-1, side="left")}
    batches = list(paddle.io.DataLoader(Padded(samples, layouts), batch_size=2, num_workers=workers))
    for (image, target), own in zip(batches, (samples[:2], samples[2:]), strict=True):
        expected = ab.Collate(layouts)(own)
        np.testing.assert_array_equal(image.numpy(), expected[0], strict=True)
        np.testing.assert_array_equal(target["ids"].numpy(), expected[1]["ids"], strict=True)


def test_it_stands_in_for_the_dataset():
    rows = Rows(7)
    dataset = Padded(rows)
    dataset.count = 5
    assert (rows.count, dataset.broken, len(pickle.loads(pickle.dumps(dataset)))) == (5, None, 5)
    assert (dataset[2]["x"] + 1).tolist() == [[3, 3]] * 3
    assert np.stack([dataset[0]["x"], dataset[0]["x"]], axis=1).shape == (1, 2, 2)


@pytest.mark.parametrize(
    ("layouts", "words"),
    [
        (None, "0 may be a real class"),
        ({"lable": ab.Pad(fill=0)}, "Did you mean"),
        ({"label": ab.Pack()}, "one array"),
    ],
)
def test_wrong_layouts_raise_before_any_loader_runs(layouts, words):
    with pytest.raises(ValueError, match=words):
        Padded([{"label": np.arange(n)} for n in (1, 2)], layouts)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_faulty_sample_is_raised_by_the_stock_loader():
    samples = [{"image": np.ones((9, 9, 3))} for _ in range(40)]
    samples[3]["image"] = np.ones((9, 9, 1))
    with pytest.raises(ab.BatchError, match=r"(?s)'image'.*dataset index 3"):
        list(paddle.io.DataLoader(Padded(samples), batch_size=2))


def test_boxes_need_a_fill_and_the_fix_is_one_that_it_takes():
    samples = [{"image": np.ones((3, 9, 9), "float32"), "boxes": np.ones((n, 4), "float32")} for n in (1, 2)]
    with pytest.raises(ab.BatchError, match="'boxes'") as caught:
        Padded(samples)
    (line,) = [line.strip() for line in str(caught.value).splitlines() if line.startswith("  layouts=")]
    layouts = eval(line.removeprefix("layouts="), {"Pad": ab.Pad, "BOXES_FILL": -1})
    (batch,) = paddle.io.DataLoader(Padded(samples, layouts), batch_size=2)
    assert batch["boxes"][:, :, 0].tolist() == [[1, -1], [1, 1]]
