import numpy as np
import pytest

import anybatch as ab
from tests.doctor.support import Made, batches, classes, examine, faults, loaded, only
from tests.support import data_path


def blank(*shape):
    return np.broadcast_to(np.uint8(0), shape)


REAL = {
    "coco_val2017": lambda h, w, n: {"image": blank(h, w, 3), "boxes": np.ones((n, 4)), "labels": [1] * n},
    "imagenet_val": lambda h, w, n: {"image": blank(h, w, 3), "boxes": blank(n, 4)},
    "librispeech": lambda samples, characters: (blank(samples), blank(characters)),
    "multi30k_en_de": lambda source, target: {"source": blank(source), "target": blank(target)},
    "ucf101": lambda frames: {"video": blank(frames, 240, 320, 3)},
    "lidc_ct": lambda *shape: {"scan": blank(*shape)},
}


@pytest.mark.parametrize("name", REAL)
def test_real_ragged_sizes_get_no_warning(name):
    sizes = np.loadtxt(data_path(f"shapes/{name}.csv"), int, delimiter=",", skiprows=1, ndmin=2).tolist()
    dataset = Made(len(sizes), lambda index: REAL[name](*sizes[index]))
    for limit in (12, 10_000):
        report = examine(dataset, limit=limit, batch_size=16)
        assert faults(report) == []
    random, planned = report.costs
    assert planned.padding < random.padding / 2


def test_fields_ranges_and_axes_that_move_together():
    rng = np.random.default_rng(0)
    sizes = rng.integers([20, 30, 0], [40, 90, 6], (40, 3))
    dataset = [
        {
            "image": np.zeros((3, h, w)),
            "mask": classes(h, w),
            "boxes": np.ones((n, 4)),
            "labels": np.ones(n, int),
        }
        for h, w, n in sizes
    ]
    report = examine(dataset)
    assert report.ok
    image, _, boxes, _ = report.fields
    assert image.axes == ((3, 3), *zip(sizes.min(axis=0)[:2], sizes.max(axis=0)[:2]))
    assert image.moves_with == ((), (("mask", 0),), (("mask", 1),))
    assert boxes.moves_with == ((("labels", 0),), ())
    assert [(f.kind, f.path) for f in report.findings] == [("ragged", "image"), ("ragged", "boxes")]
    for batch in batches(report.loader, dataset):
        assert ((batch["mask"] != 255) == batch["image_mask"]).all()
        assert ((batch["labels"] != -100) == batch["boxes_mask"]).all()


def test_equal_samples_give_no_finding():
    report = examine([(np.zeros((3, 8, 8)), 1, "name")] * 5)
    assert report.findings == ()
    assert "No faults" in str(report)


def test_texts_cut_to_a_limit_are_ragged_and_not_odd():
    dataset = [
        {"input_ids": [7] * n, "attention_mask": [1] * n, "labels": [7] * n} for n in [64] * 30 + [9, 40]
    ]
    report = examine(dataset, batch_size=32)
    assert report.ok
    (batch,) = batches(report.loader, dataset)
    assert batch.keys() == dataset[0].keys()
    assert {key: value.min() for key, value in batch.items()} == {
        "input_ids": 0,
        "attention_mask": 0,
        "labels": -100,
    }


def test_one_and_three_instance_masks_are_not_grey_and_colour():
    dataset = [
        {"image": np.zeros((3, 16, 16)), "masks": np.ones((n, 16, 16), np.uint8)} for n in (1, 3, 9, 3, 1)
    ]
    report = examine(dataset, batch_size=2)
    assert report.ok
    assert loaded(report.loader, dataset, "masks") == 5


def test_a_constant_short_side_is_explained_without_claiming_to_have_seen_it():
    dataset = [(np.zeros((3, *size)), 0) for size in [(300, 400), (400, 300), (300, 450)]]
    report = examine(dataset)
    assert report.ok
    assert "short side of '0' is always 300" in only(report, "aspect").message
    assert "observed" not in str(report)
    assert loaded(only(report, "aspect").fix, dataset, "0") == 3


def test_the_costs_are_those_of_real_batches():
    dataset = [np.ones(size) for size in np.random.default_rng(0).integers(5, 50, (203, 2))]
    random, planned = examine(dataset, batch_size=8).costs
    order = np.random.default_rng(0).permutation(203)
    plans = np.split(order, range(8, 203, 8)), ab.BatchSampler([x.shape for x in dataset], batch_size=8)
    for cost, plan in zip((random, planned), plans):
        real = [ab.collate([dataset[index] for index in batch]) for batch in plan]
        assert cost.padding == pytest.approx(1 - sum(b.sum() for b in real) / sum(b.size for b in real))
        assert (cost.distinct_shapes, cost.largest_elements) == (
            len({b.shape for b in real}),
            max(b.size for b in real),
        )


def test_the_loader_call_for_translation_adds_no_key_that_the_model_would_reject():
    pairs = [(n, 3 + n * 7 % 11) for n in range(5, 25)]
    dataset = [{"input_ids": [7] * n, "attention_mask": [1] * n, "labels": [7] * m} for n, m in pairs]
    assert '"labels": ab.Pad(fill=-100),' in ab.doctor(dataset).loader
