"""`Padded` in loaders that take no collate_fn."""

import pickle
import threading
import traceback

import numpy as np
import paddle
import pytest

import anybatch as ab
from anybatch.paddle import Padded
from tests.paddle.datasets import Rows, ids
from tests.support import run_python

workers = pytest.mark.parametrize("workers", [0, 2])


@workers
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


def record(index):
    size = (index % 3 + 4, 5)
    return {
        "id": index,
        "scale": [1.0, 2.0],
        "image": np.ones((3, *size), "float32"),
        "label": np.ones(size, "int64"),
        "meta": {"name": "a"},
    }


def without(key):
    return lambda sample: {name: value for name, value in sample.items() if name != key}


def changed(**fields):
    return lambda sample: sample | fields


def raising(error):
    def read(sample):
        raise error

    return read


class Faulty(paddle.io.Dataset):
    """Sample `at` goes through `fault`, once that is set. So the probe of `Padded` sees nothing of it."""

    def __init__(self):
        self.at, self.fault = (), None

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.fault(record(index)) if index in self.at else record(index)


def faulty(fault, *at, layouts=None):
    dataset = Padded(Faulty(), layouts, fill=0)
    dataset.at, dataset.fault = at, fault
    return dataset


FILLING = ab.Collate(fill=0)
FAULTS = {
    "no label": (changed(label=None), "'label'"),
    "absent label": (without("label"), "'label'"),
    "no number": (changed(id=None), "'id'"),
    "absent number": (without("id"), "'id'"),
    "extra array": (changed(depth=np.ones(2)), "'depth'"),
    "extra text": (changed(meta={"name": "a", "note": "b"}), "'meta.note'"),
    "ragged list": (changed(scale=[1.0]), "'scale'"),
    "text for a number": (changed(id="seven"), "'id'"),
    "text for an array": (changed(label="a.png"), "'label'"),
    "list for an array": (changed(label=[[1]]), "'label'"),
    "number for a dict": (changed(meta=3), "'meta'"),
    "objects": (changed(label=np.array([None])), "'label'"),
    "another rank": (changed(label=np.ones((4, 5, 3), "int64")), "'label'"),
    "no sample": (lambda sample: None, "the samples"),
    "tuple for a dict": (lambda sample: tuple(sample.values()), "the samples"),
}


def raised_in_turn(loader, kind):
    """The text of the errors in the first three batches of four. The last one must then arrive."""
    batches, texts = iter(loader), []
    for _ in range(3):
        with pytest.raises(kind) as caught:
            next(batches)
        texts.append("".join(traceback.format_exception(caught.value)))
    assert ids(batches) == [[9, 10, 11]]
    return texts


@workers
@pytest.mark.parametrize(("fault", "field"), FAULTS.values(), ids=FAULTS)
def test_a_fault_in_any_position_of_a_batch_is_raised_with_its_field(fault, field, workers):
    loader = paddle.io.DataLoader(faulty(fault, 0, 4, 8), batch_size=3, num_workers=workers)
    for text, index in zip(raised_in_turn(loader, ab.BatchError), (0, 4, 8)):
        assert f"Cannot batch {field}" in text
        assert f"dataset index {index}" in text


@workers
@pytest.mark.parametrize(
    ("error", "kind"),
    [(OSError("gone"), OSError), (StopIteration(), ab.BatchError), (SystemExit("enough"), SystemExit)],
    ids=["OSError", "StopIteration", "SystemExit"],
)
def test_an_error_in_the_dataset_is_raised(error, kind, workers):
    loader = paddle.io.DataLoader(faulty(raising(error), 0, 4, 8), batch_size=3, num_workers=workers)
    for text, index in zip(raised_in_turn(loader, kind), (0, 4, 8)):
        assert "in read\n    raise error" in text
        assert f"dataset index {index}" in text


@workers
@pytest.mark.parametrize("collate", [FILLING, lambda samples: FILLING(samples)], ids=["ours", "own"])
@pytest.mark.parametrize(("fault", "kind"), [(raising(OSError()), OSError), (without("id"), ab.BatchError)])
def test_errors_arrive_under_a_subset_and_another_collate_fn(fault, kind, collate, workers):
    subset = paddle.io.Subset(faulty(fault, 1, 4, 8), range(12))
    options = {"batch_size": 3, "num_workers": workers, "collate_fn": collate}
    raised_in_turn(paddle.io.DataLoader(subset, **options), kind)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_error_in_the_first_read_through_a_subset_is_raised():
    subset = paddle.io.Subset(faulty(raising(OSError("gone")), 0), range(12))
    with pytest.raises(OSError, match="gone"):
        list(paddle.io.DataLoader(subset, batch_size=3))


@workers
def test_an_error_in_a_batch_transform_is_raised_with_the_indices(workers):
    def transform(samples):
        return {"id": np.array([sample["id"] for sample in samples])}

    dataset = faulty(without("id"), 0, 4, 8)
    loader = paddle.io.DataLoader(dataset, batch_size=3, num_workers=workers, collate_fn=transform)
    assert "dataset indices 3, 4, 5" in raised_in_turn(loader, KeyError)[1]


def test_an_error_is_raised_with_no_batching():
    with pytest.raises(OSError, match="gone"):
        list(paddle.io.DataLoader(faulty(raising(OSError("gone")), 0), batch_size=None))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (object(), "'extra': Paddle's collator cannot stack"),
        (np.ones(2, "uint16"), "'extra'.*paddle has no uint16"),
    ],
    ids=["object", "uint16"],
)
def test_what_paddle_cannot_carry_is_named(value, words):
    with pytest.raises(ab.BatchError, match=words):
        list(paddle.io.DataLoader(faulty(changed(extra=value), 0, 1), batch_size=2))


def test_a_value_that_cannot_be_pickled_is_named():
    dataset = faulty(changed(meta={"name": threading.Lock()}), 1)
    with pytest.raises(ab.BatchError, match=r"'meta.name.1'.*cannot be pickled"):
        list(paddle.io.DataLoader(dataset, batch_size=2, num_workers=1))


@pytest.mark.parametrize("fault", [changed(label=None), without("label")], ids=["None", "absent"])
def test_a_field_that_may_be_missing_is_all_padding(fault):
    dataset = faulty(fault, 0, 3, 4, 5, layouts={"label": ab.Pad(fill=255, empty=(0, 0))})
    labels = [batch["label"].numpy() for batch in paddle.io.DataLoader(dataset, batch_size=2)]
    assert [np.unique(row).tolist() for row in (*labels[0], *labels[1])] == [[255], [1], [1], [255]]
    assert (labels[2].shape, {label.dtype.name for label in labels}) == ((2, 0, 0), {"int64"})


@workers
def test_batches_that_stacked_before_are_unchanged(workers):
    samples = [
        record(3 * at) | {"pair": ("a", np.float32(at)), "tensor": paddle.ones([2])} for at in range(4)
    ]
    stock = paddle.io.DataLoader(samples, batch_size=2)
    assert repr(list(paddle.io.DataLoader(Padded(samples), batch_size=2, num_workers=workers))) == repr(
        list(stock)
    )


AFTER_AN_ERROR = """
import gc, time, numpy as np
from anybatch.paddle import Padded
import paddle

gc.disable()
dataset = Padded([{"x": np.ones(1)}] * 20 + [{"x": np.ones(1)}, {}] + [{"x": np.ones(1)}] * 20)
batches = iter(paddle.io.DataLoader(dataset, batch_sampler=[[20, 21]], num_workers=1, timeout=1))
try:
    next(batches)
except ValueError:
    list(batches)
del batches
time.sleep(1.2)  # Paddle's thread lets go of the iterator after one timeout.
loader = paddle.io.DataLoader(dataset, batch_sampler=[[0]], num_workers=1, worker_init_fn=lambda _: gc.collect())
print(len(list(loader)))
"""


def test_the_workers_of_a_pass_after_an_error_do_not_hang_on_its_garbage():
    assert run_python(["-c", AFTER_AN_ERROR], timeout=60).stdout == "1\n"
