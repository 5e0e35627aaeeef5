import numpy as np
import pytest

import anybatch as ab
from anybatch.geometry import resized_size
from tests.support import data_path
from tests.tensorflow.streams import images, random_sizes, stream, tf

batch = ab.tensorflow.batch
MASKED = {"image": ab.Pad(axes=(0, 1), mask="mask")}


def check_whole(batches, sizes):
    """Every sample comes once, with its own pixels and mask. Returns the share of padding."""
    seen, total = [], 0
    for one in batches:
        image, mask = one["image"].numpy(), one["mask"].numpy()
        real = one["real"].numpy() if "real" in one else np.ones(len(image), bool)
        assert not mask[~real].any()
        for index, pixels, own in zip(one["id"].numpy()[real], image, mask):
            expected = np.zeros(own.shape, bool)
            expected[: sizes[index][0], : sizes[index][1]] = True
            np.testing.assert_array_equal(own, expected)
            np.testing.assert_array_equal(pixels[..., 0], expected * (index + 1))
            seen.append(index)
        total += mask.size
    assert sorted(seen) == list(range(len(sizes)))
    return 1 - np.prod(sizes, axis=1).sum() / total


def test_buckets_follow_height_and_width_together():
    sizes = np.array([(10, 40), (40, 10)] * 40) + random_sizes(80, low=0, high=3)
    assert check_whole(batch(images(sizes), 4, layouts=MASKED), sizes) > 0.6
    assert check_whole(batch(images(sizes), 4, layouts=MASKED, bucket_by="image"), sizes) < 0.1


def test_a_budget_holds_for_samples_larger_than_any_that_chose_the_buckets():
    sizes = np.vstack((random_sizes(520, high=12), random_sizes(40, low=20, high=60)))
    batches = list(batch(images(sizes), budget=4096, multiple_of=4, layouts=MASKED))
    check_whole(batches, sizes)
    shapes = np.array([one["mask"].shape for one in batches])
    assert shapes.prod(axis=1).max() <= 4096
    assert not (shapes[:, 1:] % 4).any()
    assert shapes[:, 0].max() >= 28


def test_a_sample_over_the_budget_raises_or_goes_alone():
    sizes = [(8, 8), (50, 50), (8, 9)]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)'image'.*budget of 200.*alone.*50 50 3"):
        list(batch(images(sizes), budget=200))
    check_whole(batch(images(sizes), budget=200, oversize="alone", layouts=MASKED), sizes)


@pytest.mark.parametrize("limit", [{"batch_size": 6}, {"budget": 4000}])
def test_max_shapes_counts_short_batches_and_every_field(limit):
    def annotate(sample):
        boxes = tf.ones((sample["id"] % 5, 4))
        return {**sample, "boxes": boxes, "packed": boxes, "name": tf.strings.as_string(sample["id"])}

    sizes, layouts = random_sizes(70), MASKED | {"packed": ab.Pack(offsets="offsets")}
    options = {"layouts": layouts, "max_shapes": 3, "multiple_of": 4, "real": "real", "with_sizes": True}
    pairs = list(batch(images(sizes).map(annotate), bucket_by="image", **options, **limit))
    check_whole([one for one, _ in pairs], sizes)
    assert len({str(tf.nest.map_structure(lambda tensor: tensor.shape, pair)) for pair in pairs}) == 3
    for one, own in pairs:
        counts = one["id"].numpy() % 5 * one["real"].numpy()
        assert np.diff(one["offsets"]).tolist() == own["boxes"][:, 0].numpy().tolist() == counts.tolist()
        assert one["packed"].numpy().sum() == one["boxes"].numpy().sum() == 4 * counts.sum()
        assert one["mask"].numpy().size <= limit.get("budget", np.inf)


def test_one_static_shape_is_known_to_the_graph():
    dataset = batch(images([(8, 20), (12, 9), (9, 9)]), 2, layouts=MASKED, max_shapes=1, real="real")
    shapes = {name: tuple(spec.shape) for name, spec in dataset.element_spec.items()}
    assert shapes == {"id": (2,), "image": (2, 12, 20, 3), "mask": (2, 12, 20), "real": (2,)}
    even = batch(
        images([(8, 8)] * 3).map(lambda s: tf.ensure_shape(s["image"], (8, 8, 3))),
        2,
        max_shapes=1,
        real="r",
        fillers=True,
    )
    assert [(x.shape, real.numpy().tolist()) for x, real in even][-1] == ((2, 8, 8, 3), [True, False])


def test_unbucketed_batches_keep_the_cardinality_and_the_known_lengths():
    dataset = batch(images(random_sizes(7)), 2, layouts=MASKED, drop_last=True)
    assert len(dataset) == 3
    assert tuple(dataset.element_spec["image"].shape) == (2, None, None, 3)


def test_a_layouts_shapes_are_the_buckets_and_other_fields_are_not_padded_to_them():
    sizes = [(8, 30), (30, 8), (9, 28), (28, 9)]
    dataset = images(sizes).map(lambda sample: {**sample, "boxes": tf.ones((sample["id"], 4))})
    layouts = {"image": ab.Pad(axes=(0, 1), shapes=[(10, 32), (32, 10)], mask="mask")}
    batches = list(batch(dataset, 2, layouts=layouts, fill=0, bucket_by="image"))
    check_whole(batches, sizes)
    shapes = [(one["mask"].shape, one["boxes"].shape) for one in batches]
    assert shapes == [((2, 10, 32), (2, 2, 4)), ((2, 32, 10), (2, 3, 4))]


def test_given_sizes_spare_the_scan_and_a_larger_sample_names_its_field():
    endless = images([(8, 8), (9, 12), (50, 8)]).repeat()
    with pytest.raises(ab.BatchError, match=r"(?s)repeats.*sizes="):
        batch(endless, 1, max_shapes=2, real="real")
    batches = iter(batch(endless, 1, max_shapes=2, sizes=[(8, 8), (16, 16)], real="real"))
    assert [next(batches)["image"].shape for _ in range(2)] == [(1, 8, 8, 3), (1, 16, 16, 3)]
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"(?s)'image'.*larger than every static.*50 8 3"
    ):
        next(batches)


def test_two_fields_share_a_budget():
    lengths = random_sizes(50, low=1, high=20).tolist()
    samples = [{"source": np.ones(s, np.int32), "target": np.ones(t, np.int32)} for s, t in lengths]
    batches = list(batch(stream(samples), budget=100, fill=0))
    assert max(one["source"].numpy().size + one["target"].numpy().size for one in batches) <= 100
    assert sum(one["target"].numpy().sum() for one in batches) == sum(t for _, t in lengths)


def test_eight_shapes_pad_resized_coco_by_at_most_six_per_cent():
    table = np.loadtxt(data_path("shapes/coco_val2017.csv"), int, delimiter=",", skiprows=1, usecols=(0, 1))
    sizes = resized_size(table, short=600, long=1024)
    # With no channels the images have their real heights and widths, and take no memory.
    pairs = batch(images(sizes, channels=0), 8, bucket_by="image", max_shapes=8, with_sizes=True, real="real")
    shapes = np.array([one["image"].shape[:3] for one, _ in pairs])
    assert len(np.unique(shapes, axis=0)) == 8
    assert 1 - sizes.prod(axis=1).sum() / shapes.prod(axis=1).sum() <= 0.06


@pytest.mark.parametrize("options", [{}, {"max_shapes": 3, "real": "real"}], ids=["plain", "static"])
def test_the_iterator_resumes_from_a_checkpoint_and_calls_no_python(tmp_path, options):
    def make():
        return batch(images(random_sizes(30)).shuffle(30, seed=0), 4, layouts=MASKED, **options)

    dataset = make()
    assert b"PyFunc" not in dataset._as_serialized_graph().numpy()
    iterator = iter(dataset)
    first = next(iterator)["mask"]
    path = tf.train.Checkpoint(iterator=iterator).save(tmp_path / "state")
    fresh = iter(make())
    tf.train.Checkpoint(iterator=fresh).restore(path)
    rest = [one["id"].numpy().tolist() for one in iterator]
    assert [one["id"].numpy().tolist() for one in fresh] == rest
    assert len(first) + sum(map(len, rest)) >= 30


def test_an_empty_dataset_gives_no_batches():
    assert list(batch(images(random_sizes(3)).take(0), budget=100)) == []


def test_a_dataset_of_packed_fields_gets_static_lengths_within_the_budget():
    tokens = tf.data.Dataset.range(1, 30).map(lambda n: {"tokens": tf.range(n) + 1})
    layouts = {"tokens": ab.Pack(fill=0, offsets="offsets")}
    batches = list(batch(tokens, budget=64, max_shapes=3, layouts=layouts))
    (length,) = {len(one["tokens"]) for one in batches}
    assert length <= 64
    assert len({len(one["offsets"]) for one in batches}) <= 3
    assert sum(np.count_nonzero(one["tokens"]) for one in batches) == sum(range(30))
