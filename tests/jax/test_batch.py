import json
import warnings

import numpy as np
import pytest

import anybatch as ab
from tests.support import need

jax = need("jax")
grain = need("grain")


def detection(count=60):
    rng = np.random.default_rng(0)
    return [
        {
            "id": np.int32(index),
            "image": np.full((*rng.integers(8, 40, 2), 3), index + 1, np.float32),
            "boxes": np.full((rng.integers(0, 9), 4), index + 1, np.float32),
        }
        for index in range(count)
    ]


def photos(count=60):
    return [{"id": sample["id"], "image": sample["image"]} for sample in detection(count)]


def graphs(count=60):
    rng = np.random.default_rng(1)
    nodes = rng.integers(1, 30, count).tolist()
    return [
        {
            "id": np.int32(index),
            "nodes": np.full((n, 2), index + 1, np.float32),
            "edges": rng.integers(0, n, (2, rng.integers(0, 3 * n)), np.int32),
        }
        for index, n in enumerate(nodes)
    ]


PADDED = {"image": ab.Pad(axes=(0, 1), mask="mask"), "boxes": ab.Pad()}
PACKED_BOXES = PADDED | {"boxes": ab.Pack(offsets="offsets", segments="owner")}
GRAPHS = {
    "nodes": ab.Pack(offsets="offsets", segments="owner"),
    "edges": ab.Pack(axis=1, shift_by="nodes", fill=0, offsets="edge_offsets"),
}
STATIC = [
    pytest.param(detection, PADDED, {"batch_size": 7}, id="padded"),
    pytest.param(detection, PACKED_BOXES, {"budget": 5000, "multiple_of": 4}, id="padded and packed"),
    pytest.param(graphs, GRAPHS, {"batch_size": 7}, id="packed"),
    pytest.param(graphs, GRAPHS, {"budget": 300}, id="packed under a budget"),
]


def ids(batches):
    return [
        np.asarray(batch["id"])[np.asarray(batch.get("real", True))].ravel().tolist() for batch in batches
    ]


def flat(lists):
    return [item for items in lists for item in items]


@pytest.mark.parametrize(("make", "layouts", "options"), STATIC)
def test_a_jitted_step_compiles_at_most_max_shapes_times_over_two_epochs(make, layouts, options):
    samples, traces = make(), []
    name = "boxes" if make is detection else "nodes"

    @jax.jit
    def step(batch, sizes):
        traces.append(1)
        return batch[name].sum()

    batches = ab.jax.batch(
        samples,
        layouts=layouts,
        max_shapes=3,
        shuffle=True,
        epochs=2,
        real="real",
        with_sizes=True,
        **options,
    )
    got = list(batches)
    assert sum(float(step(*pair)) for pair in got) == 2 * sum(sample[name].sum() for sample in samples)
    assert 1 < len(traces) <= 3
    assert len(got) == len(batches)
    first, second = (ids(batch for batch, _ in half) for half in (got[: len(got) // 2], got[len(got) // 2 :]))
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(60))
    assert first != second
    for batch, _ in got[:3] if "offsets" in got[0][0] else ():
        offsets, values = np.asarray(batch["offsets"]), np.asarray(batch[name])
        for row, index in enumerate(ids([batch])[0]):
            np.testing.assert_array_equal(values[offsets[row] : offsets[row + 1]], samples[index][name])


def test_without_static_shapes_jit_retraces_and_sorts_keys():
    traces = []
    step = jax.jit(lambda batch: traces.append(list(batch)))
    for batch in ab.jax.batch(detection(9), 2, fill=0):
        step(batch)
    assert traces == [["boxes", "id", "image"]] * 5


def test_equal_shapes_compile_once_with_the_last_batch():
    samples = [{"x": np.ones((5, 6), np.float32), "id": index} for index in range(7)]
    batches = list(ab.jax.batch(samples, 3, max_shapes=4, real="real"))
    assert {(batch["x"].shape, batch["id"].shape) for batch in batches} == {((3, 5, 6), (3,))}
    assert sorted(flat(ids(batches))) == list(range(7))


def test_rows_packed_by_the_planner_have_one_shape():
    samples = [{"tokens": np.arange(1, n + 1, dtype=np.int32)} for n in range(1, 16)]
    layouts = {"tokens": ab.Pack(fill=0, segments="segments")}
    batches = list(ab.jax.batch(samples, 2, layouts=layouts, pack=16))
    assert {batch["tokens"].shape for batch in batches} == {(2, 16)}
    assert sum(int((batch["segments"] >= 0).sum()) for batch in batches) == 120


@pytest.mark.parametrize(("make", "layouts", "options"), STATIC)
def test_processes_share_the_samples_and_have_one_shape_at_each_step(make, layouts, options):
    options = options | {
        "layouts": layouts,
        "max_shapes": 3,
        "shuffle": True,
        "real": "real",
        "world_size": 3,
    }
    ranks = [list(ab.jax.batch(make(), rank=rank, **options)) for rank in range(3)]
    assert sorted(flat(ids(flat(ranks)))) == list(range(60))
    shapes = [jax.tree.map(np.shape, batches) for batches in ranks]
    assert shapes[0] == shapes[1] == shapes[2]


def test_unplanned_batches_are_shared_out_with_marked_fillers():
    ranks = [ids(ab.jax.batch(photos(5), 2, real="real", rank=rank, world_size=2)) for rank in range(2)]
    assert ranks == [[[0, 1], [4]], [[2, 3], []]]
    assert ids(ab.jax.batch(photos(5), 2, drop_last=True)) == [[0, 1], [2, 3]]


def test_each_finished_pass_moves_on_to_the_next_epoch():
    options = {"batch_size": 4, "bucket": True, "shuffle": True, "seed": 5}
    batches = ab.jax.batch(photos(20), **options)
    next(iter(batches))
    first, second = ids(batches), ids(batches)
    assert first != second
    assert first + second == ids(ab.jax.batch(photos(20), epochs=2, **options))
    batches.set_epoch(0)
    assert ids(batches) == first
    endless = iter(ab.jax.batch(photos(20), epochs=None, **options))
    assert ids(next(endless) for _ in range(10)) == first + second


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (list, {"max_shapes": 2, "shuffle": True, "real": "real"}),
        (list, {"shuffle": True}),
        (
            lambda samples: grain.MapDataset.source(samples).to_iter_dataset(),
            {"bucket": True, "shuffle": True},
        ),
        (lambda samples: lambda: iter(samples), {}),
    ],
    ids=["static", "unplanned", "bucketed stream", "generator function"],
)
def test_resuming_is_exact_at_every_step(wrap, options):
    def make():
        return iter(ab.jax.batch(wrap(photos(11)), 3, epochs=2, **options))

    iterator, expected = make(), []
    states = [iterator.get_state()]
    for batch in iterator:
        expected += ids([batch])
        states.append(iterator.get_state())
    assert sorted(flat(expected)) == sorted([*range(11)] * 2)
    for done, state in enumerate(states):
        resumed = make()
        resumed.set_state(json.loads(json.dumps(state)))
        assert ids(resumed) == expected[done:]


def test_grain_can_transform_and_checkpoint_the_result():
    batches = ab.jax.batch(photos(7), 3, shuffle=True).map(lambda batch: batch["id"].tolist())
    grain.experimental.assert_equal_output_after_checkpoint(batches)


def test_a_closed_iterator_gives_no_more_batches():
    iterator = iter(ab.jax.batch(photos(7), 3))
    next(iterator)
    iterator.close()
    with pytest.raises(ValueError, match="closed"):
        next(iterator)


def test_a_state_of_another_plan_is_refused():
    iterator = iter(ab.jax.batch(photos(12), 3, shuffle=True))
    next(iterator)
    other = iter(ab.jax.batch(photos(12), 3, shuffle=True, seed=1))
    with pytest.raises(ValueError, match=r"other samples(?s:.*)set_epoch\(0\)"):
        other.set_state(iterator.get_state())
    with pytest.raises(ValueError, match="version 1"):
        other.set_state({"next_index": 3})


def test_workers_give_the_same_batches_from_any_state_and_pass_on_errors():
    samples = detection(24)
    options = {"layouts": PACKED_BOXES, "max_shapes": 2, "real": "real", "sizes": ab.find_sizes(samples)}
    options["sizes"] = {"image": options["sizes"]["image"]}
    alone = iter(ab.jax.batch(samples, 3, **options))
    next(alone)
    state, expected = alone.get_state(), list(alone)
    shared = iter(ab.jax.batch(samples, 3, num_workers=2, **options))
    samples[ids(expected)[-1][0]]["image"] = np.ones((99, 9, 3), np.float32)
    shared.set_state(state)
    for batch in expected[:-1]:
        found = next(shared)
        assert isinstance(found["image"], jax.Array)
        jax.tree.map(np.testing.assert_array_equal, found, batch)
    with pytest.raises(ab.BatchError, match=r"'image'.*larger than every static shape"):
        next(shared)


def test_random_map_draws_anew_in_each_epoch():
    def noisy(sample, rng):
        return {**sample, "noise": np.float32(rng.random())}

    source = grain.MapDataset.source(photos(6)).random_map(noisy, seed=0)
    first, second = ab.jax.batch(source, 6, max_shapes=1, epochs=2, real="real")
    assert len({*first["noise"].tolist(), *second["noise"].tolist()}) == 12


def test_a_source_that_shuffles_itself_is_not_read_past_its_plan():
    source = grain.MapDataset.source(photos(20)).shuffle(seed=0)
    with pytest.warns(ab.BatchWarning, match="shuffle=True"):
        batches = ab.jax.batch(source, 4, max_shapes=3, epochs=2, real="real")
    assert sorted(flat(ids(batches))) == sorted([*range(20)] * 2)


def test_filtered_samples_are_skipped_on_request():
    source = grain.MapDataset.source(photos(6)).filter(lambda sample: sample["id"] != 1)
    assert ids(ab.jax.batch(source, 3, skip_none="skipped")) == [[0, 2], [3, 4, 5]]


def test_a_failed_batch_is_tried_again_and_never_ends_the_epoch():
    class Flaky(list):
        error = None

        def __getitem__(self, index):
            if index == 3 and self.error:
                raise self.error
            return super().__getitem__(index)

    source = Flaky(photos(6))
    iterator = iter(ab.jax.batch(source, 2))
    source.error = StopIteration()
    next(iterator)
    with pytest.raises(ab.BatchError, match="index 3 raised StopIteration"):
        next(iterator)
    source.error = None
    assert ids(iterator) == [[2, 3], [4, 5]]


def test_strings_bound_for_jit_raise_with_the_path_and_both_fixes_work():
    samples = [{"x": np.ones(n, np.float32), "meta": {"file": f"{n}.wav"}} for n in (1, 2)]
    step = jax.jit(lambda batch: batch["x"].sum())
    with pytest.raises(TypeError):
        step(ab.collate(samples))
    with pytest.raises(ab.BatchError, match=r"'meta\.file' for jit.*holds str") as caught:
        ab.jax.batch(samples, 2)
    drop, keep = (
        eval(line.partition("=")[2], vars(ab) | {"Drop": ab.Drop, "Keep": ab.Keep})
        for line in str(caught.value).splitlines()
        if "layouts=" in line
    )
    assert step(next(iter(ab.jax.batch(samples, 2, layouts=drop)))) == 3
    assert next(iter(ab.jax.batch(samples, 2, layouts=keep)))["meta"]["file"] == ["1.wav", "2.wav"]


def test_an_integer_that_jax_would_wrap_is_refused_unless_x64_is_on():
    samples = [{"user": {"id": value}} for value in (1, 2**40 + 5)]
    assert jax.numpy.asarray(np.array([2**40 + 5])).tolist() == [5]
    with pytest.raises(ab.BatchError, match=r"'user\.id'.*1099511627781 does not fit int32.*jax_enable_x64"):
        list(ab.jax.batch(samples, 2))
    with jax.enable_x64():
        assert next(iter(ab.jax.batch(samples, 2)))["user"]["id"].tolist() == [1, 2**40 + 5]


def test_rounding_doubles_is_announced_unless_asked_for():
    samples = [{"score": 0.1}, {"score": 0.2}]
    with pytest.warns(ab.BatchWarning, match="'score' from float64 to float32"):
        list(ab.jax.batch(samples, 2))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (batch,) = ab.jax.batch(samples, 2, layouts={"score": ab.Pad(dtype="float32")})
    assert batch["score"].dtype == np.float32


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (lambda: grain.MapDataset.source(detection(3)).repeat(), {}, "epochs=None"),
        (lambda: iter(detection(3)), {}, "more than once"),
        (list, {}, "empty"),
        (lambda: lambda: iter(detection(3)), {"num_workers": 2}, "mp_prefetch"),
        (lambda: lambda: iter(detection(3)), {"max_shapes": 2}, "max_shapes"),
        (lambda: detection(3), {"max_shape": 2}, "Did you mean 'max_shapes'"),
        (lambda: detection(3), {"epochs": 0}, "epochs must be at least 1"),
    ],
)
def test_what_cannot_work_is_refused_at_once(source, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        ab.jax.batch(source(), 2, **options)


def test_a_sample_that_the_plan_skips_is_never_collated():
    samples = [{"id": n, "x": np.ones(length, np.float32)} for n, length in enumerate([99, 2, 3])]
    batches = ab.jax.batch(samples, budget=8, max_shapes=1, oversize="skip", real="real")
    assert sorted(flat(ids(batches))) == [1, 2]
