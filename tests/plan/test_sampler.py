"""The sampler's options one by one, and what it says to bad input."""

import pickle
import re
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import anybatch as ab

SHAPES = np.random.default_rng(0).integers(20, 400, (800, 2))


def epochs(sampler, count):
    return [sampler.set_epoch(epoch) or list(sampler) for epoch in range(count)]


def fixes(error):
    """The `name=value` lines of a message, each as keyword arguments."""
    return [eval(f"dict({line}\n)") for line in re.findall(r"^  (\w+=.*)$", str(error), re.MULTILINE)]


def test_each_epoch_and_seed_has_new_mates_and_the_order_does_not_follow_size():
    sampler = ab.BatchSampler(SHAPES, batch_size=8)
    first, second = epochs(sampler, 2)
    other = list(ab.BatchSampler(SHAPES, batch_size=8, seed=1))
    for plan in (second, other):
        assert len(set(map(frozenset, first)) & set(map(frozenset, plan))) <= 2
    areas = [SHAPES[batch].max(axis=0).prod() for batch in first]
    assert abs(np.corrcoef(areas, range(len(areas)))[0, 1]) < 0.3
    assert abs(np.corrcoef(areas[1:], areas[:-1])[0, 1]) < 0.3


def test_mixing_trades_padding_for_new_mates():
    stats = [ab.BatchSampler(SHAPES, batch_size=8, mixing=mixing).stats() for mixing in (1, 4, 16, 100)]
    assert sorted(stats, key=lambda s: s.padding) == stats == sorted(stats, key=lambda s: -s.repeat_mates)


def test_no_shuffle_is_the_tightest_plan_costliest_first_and_the_same_in_every_epoch():
    sampler = ab.BatchSampler(SHAPES, batch_size=8, shuffle=False)
    first, second = epochs(sampler, 2)
    costs = [len(batch) * SHAPES[batch].max(axis=0).prod() for batch in first]
    assert first == second
    assert costs == sorted(costs, reverse=True)
    assert sampler.stats().padding < 0.6 * ab.BatchSampler(SHAPES, batch_size=8).stats().padding


def test_no_mixing_batches_equal_shapes_only():
    coarse = SHAPES // 100 + 1
    sampler = ab.BatchSampler(coarse, batch_size=8, mixing=0)
    assert all(len(np.unique(coarse[batch], axis=0)) == 1 for batch in sampler)
    assert sampler.stats().padding == 0
    assert sampler.stats().mean_batch_size > 7


def test_weights_balance_classes_and_put_copies_in_different_batches():
    rare = np.arange(800) < 100
    batches = list(ab.BatchSampler(SHAPES, batch_size=8, weights=np.where(rare, 7, 1)))
    assert Counter(rare[index] for batch in batches for index in batch) == {True: 400, False: 400}
    assert np.mean([len(set(batch)) / len(batch) for batch in batches]) > 0.9


def test_each_axis_has_its_own_multiple():
    sampler = ab.BatchSampler(
        {"nodes": SHAPES[:, 0], "edges": SHAPES[:, 1]},
        batch_size=8,
        multiple_of={"nodes": 8, "edges": 64},
        max_shapes=4,
    )
    assert {nodes % 8 for (nodes,) in sampler.shapes["nodes"]} == {0}
    assert {edges % 64 for (edges,) in sampler.shapes["edges"]} == {0}


def test_pad_takes_the_samplers_shapes_and_adds_flagged_rows():
    shapes = SHAPES[:50] // 10
    sampler = ab.BatchSampler(shapes, batch_size=8, max_shapes=3)
    collate = ab.Collate({"x": ab.Pad(axes=(0, 1), shapes=sampler.shapes)}, real="real")
    batches = [collate([{"x": np.ones(shapes[index])} for index in batch]) for batch in sampler]
    assert {batch["x"].shape for batch in batches} == {(8, *shape) for shape in sampler.shapes}
    assert sum(batch["real"].sum() for batch in batches) == 50
    assert sum((~batch["real"]).sum() for batch in batches) == sampler.stats().fillers > 0


def test_worst_first_opens_with_the_largest_batch_by_several_measures():
    sizes = {"audio": SHAPES[:, 0] * 100, "text": SHAPES[:, 1]}
    sampler = ab.BatchSampler(sizes, budget=200_000, worst_first=True)
    batches, worst = list(sampler), sampler.worst_batches()
    assert batches[: len(worst)] == worst
    assert len(worst) < 10
    for measure in (len, lambda b: len(b) * sizes["audio"][b].max() ** 2, lambda b: sizes["text"][b].sum()):
        assert max(map(measure, worst)) == max(map(measure, batches))


@pytest.mark.parametrize("limit", [{"budget": 100}, {"pack": 100}])
def test_a_sample_too_large_is_named_and_each_fix_works(limit):
    lengths = [10, 20, 500, 30]
    with pytest.raises(ab.BatchError, match="dataset index 2, of size 500") as caught:
        ab.BatchSampler(lengths, **limit)
    assert len(fixes(caught.value)) == 3
    for fix in fixes(caught.value):
        sampler = ab.BatchSampler(lengths, **limit | fix)
        stats, seen = sampler.stats(), sorted(index for batch in sampler for index in batch)
        choice = fix.get("oversize")
        assert seen == ([0, 1, 3] if choice == "skip" else [0, 1, 2, 3])
        assert (stats.oversized, stats.skipped) == (choice is not None, choice == "skip")
        assert stats.truncated == (400 if choice == "truncate" else 0)
        assert choice != "alone" or [2] in list(sampler)
        assert ("oversized" in str(stats)) == (choice is not None)


def test_static_shapes_that_cannot_fit_the_budget_name_one_that_would():
    sizes = [(10, 100), (100, 10)]
    with pytest.raises(ab.BatchError, match="Found no 1 shapes") as caught:
        ab.BatchSampler(sizes, budget=2000, max_shapes=1)
    assert ab.BatchSampler(sizes, max_shapes=1, **fixes(caught.value)[0]).shapes == ((100, 100),)


def test_with_fewer_samples_than_ranks_the_others_get_fillers():
    shares = [list(ab.BatchSampler([5, 6], batch_size=4, rank=rank, world_size=5)) for rank in range(5)]
    indices = [index for ([index],) in shares]
    assert sorted(index for index in indices if not isinstance(index, ab.Filler)) == [0, 1]
    assert sum(isinstance(index, ab.Filler) for index in pickle.loads(pickle.dumps(indices))) == 3


def test_products_beyond_32_bits_are_counted_exactly():
    sizes = np.full((10, 3), 2**15, np.int32)
    assert [len(batch) for batch in ab.BatchSampler(sizes, budget=2**47 - 1, shuffle=False)] == [3, 3, 3, 1]


@pytest.mark.parametrize("convert", [list, tuple, np.array, np.uint8, np.float32, lambda x: range(3, 7)])
def test_any_kind_of_table_gives_the_same_plan(convert):
    assert list(ab.BatchSampler(convert([3, 4, 5, 6]), batch_size=2)) == list(
        ab.BatchSampler([3, 4, 5, 6], batch_size=2)
    )


def test_the_callers_table_is_neither_changed_nor_followed():
    sizes = SHAPES.astype(np.uint16)
    sampler = ab.BatchSampler(sizes, batch_size=8, multiple_of=32)
    assert (sizes == SHAPES).all()
    sizes[:] = 1
    assert list(sampler) == list(ab.BatchSampler(SHAPES, batch_size=8, multiple_of=32))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([], "empty"),
        ({}, "empty mapping"),
        ([3, -1], "negative at dataset index 1"),
        ([3, 2.5], "(?s)fractional at dataset index 1.*not seconds"),
        ({"audio": [3, np.nan, np.inf]}, "of 'audio' are NaN or infinite at dataset indices 1, 2"),
        ([3, None], "must be integers"),
        (["3", "4"], "must be integers"),
        ([(3, 4), (5,)], "same number of axes"),
        (np.ones((2, 2, 2)), r"have shape \(2, 2, 2\)"),
        ((n for n in (3, 4)), "are a generator"),
        ({"a": [1, 2], "b": [1]}, "'a' has 2, 'b' has 1"),
        ([3, 2**70], "above the limit of 4,294,967,295 at dataset index 1"),
        ([(1, 1, 1), (2**31,) * 3], "dataset index 1.*more than can be counted"),
    ],
)
def test_bad_sizes_are_refused_by_name(sizes, message):
    with pytest.raises(ab.BatchError, match=message):
        ab.BatchSampler(sizes, batch_size=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": None}, "batch_size, budget or both"),
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 2.0}, "must be an integer"),
        ({"budget": float("nan")}, "above 0"),
        ({"budget": "8M"}, "must be a number"),
        ({"multiple_of": (8, 8)}, "one for each of the 1 axes"),
        ({"multiple_of": {"image": 8}}, "has none"),
        ({"oversize": "drop"}, "must be one of"),
        ({"oversize": "truncate"}, "needs pack"),
        ({"budget": 1, "oversize": "skip"}, "Every sample is too large"),
        ({"pack": 9, "budget": 9}, "does not apply with pack"),
        ({"cost": lambda size: size}, r"as in cost\(4, 3\)"),
        ({"cost": lambda count, size: -size}, "not negative"),
        ({"weights": [1, 1]}, "one value for each of 3"),
        ({"weights": [1, -1, 1]}, "dataset indices 1"),
        ({"weights": [0, 0, 0]}, "all zero"),
        ({"weights": [1, 1, 1], "shuffle": False}, "need shuffle=True"),
        ({"groups": "abc"}, "one value for each of 3"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"world_size": 2}, "rank too"),
        ({"seed": -1}, "at least 0"),
    ],
)
def test_bad_options_are_refused_at_construction(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ab.BatchSampler([3, 4, 5], **{"batch_size": 2} | options)


def test_restore_order_refuses_results_that_are_not_one_a_sample():
    sampler = ab.BatchSampler([3, 4, 5], batch_size=2)
    with pytest.raises(ValueError, match="3 indices, but has 2 results"):
        sampler.restore_order(list(sampler))


def part_way(sizes=SHAPES, **options):
    sampler = ab.BatchSampler(sizes, **{"batch_size": 8} | options)
    sampler.set_epoch(3)
    list(islice(sampler, 5))
    return sampler


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"sizes": SHAPES[::-1]}, "sizes: not the same"),
        ({"sizes": SHAPES[1:]}, "samples: 800 when saved, 799 now"),
        ({"seed": 1}, "seed: 0 when saved, 1 now"),
        ({"batch_size": 4}, "batch_size: 8 when saved, 4 now"),
        ({"multiple_of": 8}, "multiple_of"),
        ({"weights": np.ones(800)}, "weights: not the same"),
        ({"cost": lambda count, size: count * size[0]}, "cost: not the same"),
        ({"rank": 0, "world_size": 2}, "world_size: 1 when saved, 2 now"),
    ],
)
def test_a_state_is_refused_by_another_dataset_or_other_options(other, message):
    sampler = part_way(**other)
    before = sampler.state_dict()
    with pytest.raises(ValueError, match=rf"(?s){message}.*set_epoch\(3\)"):
        sampler.load_state_dict(part_way().state_dict())
    assert sampler.state_dict() == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"version": None}, "not a state"),
        ({"version": 2}, "git pull && pip install"),
        ({"epoch": "3"}, "corrupt"),
        ({"position": -1}, "corrupt"),
        ({"position": 101}, "batch 101 of an epoch of 100"),
        ({"options": {}}, "corrupt"),
        ({"plan": 1}, "plans differently"),
    ],
)
def test_a_damaged_state_is_refused(damage, message):
    with pytest.raises(ValueError, match=message):
        part_way().load_state_dict(part_way().state_dict() | damage)


def test_going_back_from_a_state_just_loaded_warns():
    sampler = part_way()
    sampler.load_state_dict(sampler.state_dict())
    with pytest.warns(ab.BatchWarning, match=r"(?s)discards the state.*set_epoch\(3\)"):
        sampler.set_epoch(0)


def test_a_stream_is_grouped_tightly_and_repeats_with_its_seed():
    def batches(seed):
        return list(ab.bucket(map(tuple, SHAPES), key=tuple, batch_size=8, buffer_size=256, seed=seed))

    padded = sum(len(batch) * np.max(batch, axis=0).prod() for batch in batches(0))
    assert 1 - SHAPES.prod(axis=1).sum() / padded < 0.25
    assert sum(len(batch) < 8 for batch in batches(0)) == 0
    assert batches(0) == batches(0) != batches(1)


def test_an_endless_stream_yields_and_its_rare_shape_is_not_kept_waiting():
    lengths = (1000 if at == 0 else 5 for at in range(10**12))
    first = list(islice(ab.bucket(lengths, key=int, budget=4000, batch_size=4, buffer_size=16), 14))
    assert any(1000 in batch for batch in first)


def test_a_stream_names_a_sample_too_large_or_counts_it():
    words = ["a"] * 20 + ["much too long"] + ["b"] * 20
    with pytest.raises(ab.BatchError, match="stream position 20"):
        list(ab.bucket(words, budget=4, buffer_size=8))
    batches = ab.bucket(words, budget=4, buffer_size=8, oversize="skip")
    with pytest.warns(ab.BatchWarning, match="stream position 20"):
        assert sum(map(len, batches)) == 40
    assert batches.oversized == 1
