"""Ranks hold one plan, or say that they do not."""

import copy
import itertools
import pickle
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import anybatch as ab
from anybatch._loader._ranks import _agreement
from anybatch.torch import DataLoader
from tests.ranks.job import Refused, attempt, clips, flat, indices, lengths, planned, run_ranks

EVERY = list(range(41))


def at_epoch(loader, epoch):
    loader.set_epoch(epoch)
    return loader


def stock(samples, **options):
    sampler = ab.BatchSampler(lengths(samples), budget=90, **options)
    return data.DataLoader(samples, batch_sampler=sampler, collate_fn=ab.Collate(real="real"))


DIFFERENCES = {
    "sizes": (lambda rank: planned(clips(seed=rank)), "sizes: not the same"),
    "samples": (lambda rank: planned(clips(41 + 20 * rank)), "samples: "),
    "seed": (lambda rank: planned(seed=rank), "seed: "),
    "budget": (lambda rank: planned(budget=90 + 30 * rank), "budget: "),
    "epoch": (lambda rank: at_epoch(planned(), rank), "epoch: "),
    "a stock loader": (lambda rank: stock(clips(), seed=rank), "seed: "),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_ranks_on_different_plans_all_raise_with_the_difference(name):
    build, difference = DIFFERENCES[name]
    for answer in run_ranks(2, lambda rank: indices(build(rank))):
        assert "different plans" in answer.message
        assert difference in answer.message


def test_ranks_that_train_in_step_on_different_plans_raise_and_do_not_hang():
    def train(rank):
        for _ in planned(seed=rank):
            dist.barrier()

    assert all("different plans" in answer.message for answer in run_ranks(2, train))


def test_ranks_that_are_seeded_apart_follow_the_first():
    def two_epochs(first_seed):
        def load(rank):
            torch.manual_seed(first_seed + 100 * rank)
            loader = planned()
            return indices(loader), indices(loader), indices(planned())

        return list(zip(*run_ranks(3, load)))

    epochs = two_epochs(1)
    assert [flat(*shares) for shares in epochs] == [EVERY] * 3
    assert len(set(map(str, epochs))) == 3
    assert two_epochs(1) == epochs != two_epochs(2)


@pytest.mark.parametrize("alone", [0, 1])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_loader_that_one_rank_runs_raises_with_a_fix_that_works(alone, shuffle):
    def load(rank):
        if rank != alone:
            return None
        return attempt(indices, planned(shuffle=shuffle)), indices(planned(shuffle=shuffle, world_size=1))

    refusal, whole = run_ranks(2, load, patience=0.3)[alone]
    assert "\n  world_size=1\n" in refusal.message
    assert flat(whole) == EVERY


def test_a_loader_that_all_ranks_ran_once_is_still_checked_when_one_runs_it_again():
    def load(rank):
        loader = planned(shuffle=False)
        dist.barrier()
        together = indices(loader)
        return together, attempt(indices, loader) if rank == 0 else None

    (first, again), (second, _) = run_ranks(2, load, patience=1.5)
    assert flat(first, second) == EVERY
    assert isinstance(again, Refused)


def test_one_rank_may_look_at_a_batch_be_late_or_run_a_loader_of_its_own():
    def load(rank):
        torch.manual_seed(rank)
        loader = planned()
        if rank == 0:
            next(iter(loader))
            indices(planned(clips(9), world_size=1))
        time.sleep(0.3 * rank)
        return indices(loader), indices(loader)

    assert [flat(*shares) for shares in zip(*run_ranks(2, load))] == [EVERY] * 2


@pytest.mark.parametrize(
    "build", [lambda: planned(shuffle=False), lambda: stock(clips())], ids=["ours", "stock"]
)
def test_a_pass_that_all_ranks_left_early_does_not_cover_for_a_later_one_alone(build):
    def load(rank):
        list(itertools.islice(build(), 2))
        dist.barrier()
        return indices(build()) if rank == 0 else None

    assert "world_size=1" in run_ranks(2, load, patience=0.3)[0].message


def test_a_rank_with_fewer_steps_names_the_difference_while_the_other_waits_in_a_collective(monkeypatch):
    monkeypatch.setattr(_agreement, "_PEEK_SECONDS", 0.5)

    def train(rank):
        for step, _ in enumerate(planned(clips(400 if rank == 0 else 41))):
            if step == 2:
                time.sleep(2 * (rank == 0))
                if rank == 0:
                    break

    assert "samples: 41 on rank 1, 400 on rank 0" in run_ranks(2, train)[1].message


def test_epochs_that_are_cut_short_add_up_until_different_plans_are_found(monkeypatch):
    monkeypatch.setattr(_agreement, "_PEEK_SECONDS", 0.3)

    def train(rank):
        loader = planned(clips(seed=rank))
        started = time.monotonic()
        while time.monotonic() - started < 3:
            for _ in itertools.islice(loader, 5):
                time.sleep(0.02)

    assert any(isinstance(answer, Refused) for answer in run_ranks(2, train))


LOOKS = {
    "two batches": lambda loader: list(itertools.islice(loader, 2)),
    "a loader built for it": lambda _: next(iter(planned())),
    "a loader of one step": lambda _: next(iter(planned(budget=5000))),
    "the sampler": lambda loader: list(loader.sampler),
    "a stream": lambda _: list(planned(Shard(0), budget=None, batch_size=4, bucket=True)),
}


@pytest.mark.parametrize("look", LOOKS)
def test_training_goes_on_after_the_first_rank_has_looked_at(look):
    def load(rank):
        torch.manual_seed(rank)
        loader = planned()
        if rank == 0:
            LOOKS[look](loader)
        dist.barrier()
        return [indices(at_epoch(loader, epoch)) for epoch in range(2)]

    assert [flat(*shares) for shares in zip(*run_ranks(2, load))] == [EVERY] * 2


@pytest.mark.parametrize("rebuilt", [False, True])
def test_ranks_that_take_a_first_batch_at_every_step_get_on(rebuilt):
    def load(rank):
        loader = planned()
        return indices(next(iter(planned() if rebuilt else loader)) for _ in range(30))

    assert len(set(flat(*run_ranks(2, load)))) > 30


def test_two_loaders_side_by_side_and_rebuilt_loaders_of_one_rank_have_orders_of_their_own():
    def load(rank):
        pairs = [indices(pair) for pair in zip(planned(), planned())]
        return *zip(*pairs), indices(planned(world_size=1)), indices(planned(world_size=1))

    first, second, whole, again = zip(*run_ranks(2, load))
    assert first != second
    assert flat(*first) == flat(*second) == EVERY
    assert whole[0] == whole[1] != again[0] == again[1]


def test_ranks_that_are_seeded_apart_list_one_plan_and_can_copy_their_loader():
    def load(rank):
        torch.manual_seed(rank)
        loader = planned()
        listed = list(loader.sampler)
        batches = iter(loader)
        next(batches)
        copy.deepcopy(loader)
        return listed, len(pickle.loads(pickle.dumps(loader.batch_sampler))) == len(loader)

    (first, copied), (second, _) = run_ranks(2, load)
    assert copied
    assert sorted(first + second) == EVERY


def test_loading_issues_no_collective():
    def count(rank):
        group = dist.distributed_c10d._get_default_group()
        before = group._get_sequence_number_for_group()
        indices(planned())
        loaded = group._get_sequence_number_for_group()
        dist.barrier()
        return loaded - before, group._get_sequence_number_for_group() - loaded

    assert run_ranks(2, count) == [(0, 1)] * 2


class Shard(data.IterableDataset):
    def __init__(self, rank, endless=False):
        self.samples, self.endless = clips(60)[rank::2], endless
        if rank:
            self.samples = [{**sample, "x": sample["x"][:3]} for sample in self.samples]

    def __iter__(self):
        return itertools.cycle(self.samples) if self.endless else iter(self.samples)


class CountedShard(Shard):
    def __len__(self):
        return len(self.samples)


def test_bucketed_streams_of_equal_length_take_equal_steps():
    def load(rank):
        loader = planned(CountedShard(rank), budget=None, batch_size=4, bucket=True, buffer_size=7)
        return len(loader), indices(loader)

    (first_length, first), (second_length, second) = run_ranks(2, load)
    assert first_length == len(first) == second_length == len(second) == 8
    assert flat(first, second) == list(range(60))


@pytest.mark.parametrize("stream", [Shard, CountedShard])
def test_streams_that_a_budget_cuts_into_unequal_steps_are_refused(stream):
    def load(rank):
        batches = iter(planned(stream(rank)))
        next(batches)
        dist.barrier()
        return indices(batches)

    assert all("different numbers of steps" in answer.message for answer in run_ranks(2, load))


def test_an_endless_stream_may_have_a_budget_on_several_ranks():
    def load(rank):
        loader = DataLoader(Shard(rank, endless=True), budget=90, buffer_size=20)
        return len(list(itertools.islice(loader, 30)))

    assert run_ranks(2, load) == [30, 30]
