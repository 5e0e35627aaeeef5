"""The planner inside the PyTorch loader."""

import json
import pickle
import random
from itertools import islice

import numpy as np
import pytest

import anybatch as ab
from tests.plan.datasets import Pictures, RandomlyResized, sentences
from tests.support import need

torch = need("torch")
from anybatch.torch import DataLoader  # noqa: E402

LABEL = {"label": ab.Pad(fill=255), "boxes": ab.Pad()}


def load(dataset=None, **options):
    return DataLoader(
        Pictures() if dataset is None else dataset, **{"layouts": LABEL, "shuffle": True} | options
    )


def indices(batches):
    return [batch["index"].tolist() for batch in batches]


def flat(batches):
    return sorted(index for batch in indices(batches) for index in batch)


def padding(batches):
    return 1 - sum(b["image"].sum().item() for b in batches) / sum(b["image"].numel() for b in batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_bucketing_loads_every_sample_once_with_far_less_padding(workers):
    batches = list(load(batch_size=8, bucket=True, num_workers=workers))
    assert flat(batches) == list(range(96))
    assert padding(batches) < 0.2 < 0.5 < padding(list(load(batch_size=8)))


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_each_pass_has_a_new_order_and_a_named_epoch_repeats(workers):
    loader = load(batch_size=8, bucket=True, **workers)
    passes = [indices(loader) for _ in range(3)]
    assert passes[0] != passes[1] != passes[2] != passes[0]
    for name_epoch in (
        loader.set_epoch,
        loader.batch_sampler.set_epoch,
        loader.batch_sampler.sampler.set_epoch,
    ):
        name_epoch(1)
        assert indices(loader) == passes[1]
    assert indices(islice(loader, 3)) == passes[2][:3]
    assert indices(islice(loader, 3)) not in (passes[2][:3], passes[2][3:6])


def test_an_epoch_named_after_iter_still_counts():
    expected = load(batch_size=8, bucket=True)
    expected.set_epoch(4)
    loader = load(batch_size=8, bucket=True, num_workers=1)
    batches = iter(loader)
    loader.set_epoch(4)
    assert len(batches) == 12
    assert indices(batches) == indices(expected)


def test_one_rank_looking_at_a_batch_stays_in_the_others_epoch():
    ranks = [load(batch_size=8, bucket=True, rank=rank, world_size=2) for rank in (0, 1)]
    next(iter(ranks[0]))
    assert flat([*ranks[0], *ranks[1]]) == list(range(96))


def test_the_generator_seeds_the_plan():
    def plan(seed):
        return indices(load(batch_size=8, bucket=True, generator=torch.Generator().manual_seed(seed)))

    assert plan(1) == plan(1) != plan(2)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_state_counts_batches_received_and_resumes_without_loading_the_others(workers):
    options = {"budget": 30_000, "num_workers": workers}
    loader = load(**options)
    list(loader)
    batches = iter(loader)
    done = indices(islice(batches, 3))
    state = json.loads(json.dumps(loader.state_dict()))
    rest, following = indices(batches), indices(loader)
    assert (state["epoch"], state["position"]) == (1, 3)

    resumed = load(dataset := Pictures(), **options)
    dataset.reads.clear()
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state
    resumed.set_epoch(1)
    assert indices(resumed) == rest
    assert not set(dataset.reads) & {index for batch in done for index in batch}
    assert indices(resumed) == following


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_saved_after_an_error_keeps_the_batch_until_the_loop_goes_past_it(workers):
    whole = indices(load(batch_size=4, bucket=True, seed=1))

    def collate(samples):
        if samples[0]["index"] == whole[1][0]:
            raise OSError("the disk is gone")
        return samples

    def resumed():
        again = load(batch_size=4, bucket=True, seed=1)
        again.load_state_dict(loader.state_dict())
        return indices(again)

    loader = load(batch_size=4, bucket=True, seed=1, layouts=None, collate_fn=collate, num_workers=workers)
    batches = iter(loader)
    next(batches)
    with pytest.raises(OSError, match="disk is gone"):
        next(batches)
    assert resumed() == whole[1:]
    next(batches)
    assert resumed() == whole[3:]


def test_a_state_saved_between_epochs_resumes_with_a_whole_epoch():
    loader, resumed = load(batch_size=8, bucket=True), load(batch_size=8, bucket=True)
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert indices(resumed) == indices(loader)


def test_a_loader_with_no_plan_does_not_pretend_to_resume():
    loader = load(batch_size=8)
    with pytest.warns(ab.BatchWarning, match="start of an epoch"):
        loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="saved with a plan"):
        loader.load_state_dict(load(batch_size=8, bucket=True).state_dict())


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("workers", [0, 2])
def test_torchdata_resumes_exactly(workers):
    stateful = need("torchdata.stateful_dataloader")

    def build():
        sampler = ab.BatchSampler(Pictures().shapes, budget=15_000)
        collate = ab.Collate(LABEL)
        return stateful.StatefulDataLoader(
            Pictures(), batch_sampler=sampler, collate_fn=collate, num_workers=workers
        )

    loader = build()
    loader.batch_sampler.set_epoch(2)
    batches = iter(loader)
    list(islice(batches, 4))
    state, rest = loader.state_dict(), indices(batches)
    resumed = build()
    resumed.load_state_dict(state)
    assert indices(resumed) == rest
    assert flat(resumed) == list(range(96))


@pytest.mark.parametrize(
    "options",
    [
        {"multiple_of": 16},
        {
            "layouts": {
                "image": ab.Pad(axes=(-2, -1), multiple_of=16),
                "label": ab.Pad(fill=0, axes=(0, 1), multiple_of=16),
                "boxes": ab.Pad(),
            }
        },
    ],
)
def test_a_budget_counts_the_padding_of_multiples_and_the_default_batch_size_is_no_cap(options):
    batches = list(load(budget=40_000, **options))
    assert flat(batches) == list(range(96))
    assert all(batch["label"].shape[1] % 16 == batch["image"].shape[3] % 16 == 0 for batch in batches)
    assert all(batch["image"].shape[1] == 3 and batch["boxes"].shape[1] < 5 for batch in batches)
    assert 30_000 < max(2 * batch["label"].numel() for batch in batches) <= 40_000
    assert max(len(batch["index"]) for batch in load(budget=40_000, batch_size=3, **options)) == 3


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("named", [False, True])
def test_samples_larger_than_their_sizes_are_caught_at_collation(workers, named):
    stale = Pictures().shapes // 4
    loader = load(budget=4_000, sizes={"image": stale} if named else stale, num_workers=workers)
    batches = iter(loader)
    for batch in list(loader.batch_sampler):
        if len(batch) * Pictures().shapes[batch].max(axis=0).prod() <= 4_000:
            assert next(batches)["index"].tolist() == batch
            continue
        with pytest.raises(ab.BatchError, match=r"(?s)'image'.*over the budget of 4,000.*dataset index \d+"):
            next(batches)
    assert list(batches) == []


def test_sizes_may_be_width_first_or_whole_shapes_or_a_file(tmp_path):
    shapes = Pictures().shapes
    ab.save_sizes(ab.find_sizes(Pictures()), tmp_path / "sizes.npz")
    for sizes in (shapes[:, ::-1], np.c_[np.full(96, 3), shapes], tmp_path / "sizes.npz"):
        batch = next(iter(load(budget=90_000, sizes=sizes, multiple_of=16)))
        assert batch["image"].shape[1] == 3
        assert batch["image"].shape[2] % 16 == batch["image"].shape[3] % 16 == 0


def test_static_shapes_fix_every_field_and_flag_the_filler_rows():
    loader = load(batch_size=7, max_shapes=3, multiple_of=8, real="real")
    batches = list(loader) + list(loader)
    shapes = {tuple((key, value.shape) for key, value in batch.items()) for batch in batches}
    assert len(shapes) == loader.batch_sampler.stats().distinct_shapes == 3
    assert {len(batch["image"]) for batch in batches} == {7}
    real = torch.cat([batch["index"][batch["real"]] for batch in batches])
    assert sorted(real.tolist()) == sorted(2 * list(range(96)))


def test_static_shapes_under_a_budget_have_a_batch_size_each():
    lengths = np.array([len(sample["ids"]) for sample in sentences()])
    loader = DataLoader(sentences(), budget=120, max_shapes=3, sizes=lengths, fill=0, real="real")
    shapes = loader.batch_sampler.shapes
    assert {tuple(batch["ids"].shape) for batch in loader} == {(120 // n, n) for (n,) in shapes}


def test_repeats_that_keep_ranks_in_step_are_flagged():
    ranks = [load(Pictures(21), bucket=True, rank=rank, world_size=2, real="real") for rank in (0, 1)]
    batches = [batch for loader in ranks for batch in loader]
    assert len(batches) == 22
    assert sorted(batch["index"].item() for batch in batches if batch["real"].item()) == list(range(21))


def test_packing_fills_rows_and_loses_nothing():
    layouts = {"ids": ab.Pack(fill=0, segments="segments")}
    batches = list(DataLoader(sentences(), batch_size=4, pack=64, layouts=layouts, shuffle=True))
    assert {batch["ids"].shape for batch in batches} == {(4, 64)}
    ids = torch.cat([batch["ids"][batch["segments"] >= 0] for batch in batches])
    assert ids.bincount()[1:].tolist() == [len(sample["ids"]) for sample in sentences()]
    assert len(ids) / (len(batches) * 4 * 64) > 0.9


def test_packing_cuts_a_long_sample_only_when_asked_and_counts_it():
    samples, layouts = [{"ids": [1] * 20}, {"ids": [2] * 3}], {"ids": ab.Pack(fill=0, offsets="offsets")}
    with pytest.raises(ab.BatchError, match="dataset index 0"):
        DataLoader(samples, pack=8, layouts=layouts)
    loader = DataLoader(samples, pack=8, layouts=layouts, oversize="truncate")
    assert [batch["ids"].tolist() for batch in loader] == [[1] * 8, [2] * 3 + [0] * 5]
    assert loader.batch_sampler.stats().truncated == 12


def test_a_cost_can_follow_a_small_field():
    loader = load(budget=12, cost=lambda count, size: count * (1 + size["boxes"][0]))
    assert all(len(batch["boxes"]) * (1 + batch["boxes"].shape[1]) <= 12 for batch in loader)


def test_a_collate_fn_of_ones_own_gets_the_planned_samples():
    batches = list(DataLoader(Pictures(), batch_size=8, bucket=True, collate_fn=list))
    assert sum(len({sample["image"].shape[1] > 40 for sample in batch}) > 1 for batch in batches) <= 1
    texts = ["a" * length for length in (1, 50, 2, 51)]
    loader = DataLoader(texts, batch_size=2, sizes=list(map(len, texts)), collate_fn=sorted)
    assert [list(map(len, batch)) for batch in loader] == [[50, 51], [1, 2]]


def test_given_sizes_need_no_sample_before_iteration():
    load(dataset := Pictures(), budget=20_000, sizes=dataset.shapes, probe=0)
    assert dataset.reads == []


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_sizes_that_change_are_reported_and_grouped_after_loading(workers):
    random.seed(0)
    with pytest.warns(ab.BatchWarning, match="'image' change between reads: dataset index"):
        loader = load(RandomlyResized(100), batch_size=8, bucket=True, buffer_size=48, **workers)
    first, second = list(loader), list(loader)
    assert len(first) == len(second) == len(loader) == 13
    assert flat(first) == flat(second) == list(range(100))
    assert padding(first) < 0.3
    assert flat(first[:6:2] + first[6:7]) != flat(second[:6:2] + second[6:7])


def test_ranks_share_samples_whose_sizes_change():
    with pytest.warns(ab.BatchWarning):
        ranks = [load(RandomlyResized(100), batch_size=8, bucket=True, rank=r, world_size=2) for r in (0, 1)]
    batches = [list(loader) for loader in ranks]
    assert len(batches[0]) == len(batches[1]) == len(ranks[0])
    assert flat(batches[0] + batches[1]) == list(range(100))
    with pytest.raises(ValueError, match="different numbers of steps"):
        load(RandomlyResized(), budget=40_000, rank=0, world_size=2)


def test_a_budget_holds_after_a_random_resize():
    with pytest.warns(ab.BatchWarning):
        loader = load(RandomlyResized(), budget=40_000, num_workers=1)
    batches = list(loader)
    assert flat(batches) == list(range(96))
    assert all(2 * batch["label"].numel() <= 40_000 for batch in batches)
    with pytest.raises(TypeError, match="not known beforehand"):
        len(loader)


class Stream(torch.utils.data.IterableDataset):
    first, step = 0, 1

    def __iter__(self):
        return iter(sentences()[self.first :: self.step])


def take_a_share(worker):
    info = torch.utils.data.get_worker_info()
    info.dataset.first, info.dataset.step = worker, info.num_workers


@pytest.mark.parametrize("workers", [0, 2])
def test_an_iterable_dataset_is_grouped_in_each_worker(workers):
    loader = DataLoader(
        Stream(), budget=100, buffer_size=64, fill=0, num_workers=workers, worker_init_fn=take_a_share
    )
    batches = [batch["ids"] for batch in loader]
    assert sorted(torch.cat([ids[:, 0] for ids in batches]).tolist()) == list(range(1, 201))
    assert max(ids.numel() for ids in batches) <= 100
    assert sum((ids == 0).sum() for ids in batches) / sum(ids.numel() for ids in batches) < 0.12


def test_an_iterable_dataset_can_be_packed():
    batches = list(DataLoader(Stream(), batch_size=2, pack=64, layouts={"ids": ab.Pack(fill=0)}))
    assert {batch["ids"].shape for batch in batches} == {(2, 64)}
    assert sum((batch["ids"] > 0).sum() for batch in batches) == sum(len(s["ids"]) for s in sentences())


def test_what_goes_to_a_spawned_worker_pickles():
    loader = load(budget=30_000, max_shapes=2, real="real", seed=0)
    collate, sampler = pickle.loads(pickle.dumps((loader.collate_fn, loader.batch_sampler)))
    batch = collate([Pictures()[index] for index in next(iter(sampler))])
    assert torch.equal(batch["image"], next(iter(loader))["image"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": np.ones(95, int)}, "95 rows, but the dataset has 96"),
        ({"sizes": {"imgae": np.ones(96, int)}}, "Did you mean 'image'"),
        ({"bucket": True, "sampler": range(96), "shuffle": False}, "cannot go with sampler"),
        ({"mixing": 3}, "mixing only applies to planned batches"),
        ({"budget": 100}, "Too large for the budget of 100"),
        ({"pack": 100}, "which fields to pack"),
        ({"budget": 9_000, "drop_last": True}, "Leave drop_last out"),
    ],
)
def test_options_that_cannot_work_raise_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        load(**options)
