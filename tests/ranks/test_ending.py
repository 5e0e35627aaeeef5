"""Without torchrun the first process holds the job's store, and may end while the others are still loading."""

import time

import pytest
import torch.distributed as dist

import anybatch as ab
from anybatch.torch import DataLoader
from tests.plan.launch import SECONDS, fork_ranks
from tests.ranks.job import clips, indices, lengths, planned
from tests.ranks.test_agreement import Shard

SECOND_SHARE = list(ab.BatchSampler(lengths(clips()), budget=90, seed=0, rank=1, world_size=2))


def run_job(first, second):
    def rank():
        dist.init_process_group("gloo")
        (first, second)[dist.get_rank()]()

    fork_ranks(rank)


def wait_until_the_first_has_ended():
    store, deadline = dist.distributed_c10d._get_default_store(), time.monotonic() + SECONDS
    while time.monotonic() < deadline:
        try:
            store.add("still there", 0)
        except dist.DistError:
            return
        time.sleep(0.01)
    raise AssertionError("the first rank has not ended")


def test_a_slow_rank_finishes_its_share_after_the_first_has_ended():
    def first():
        batches = iter(planned(seed=0))
        next(batches)
        dist.barrier()
        list(batches)

    def second():
        dist.barrier()
        batches = iter(planned(seed=0))
        taken = [next(batches), next(batches)]
        wait_until_the_first_has_ended()
        assert indices([*taken, *batches]) == SECOND_SHARE

    run_job(first, second)


def test_a_rank_that_began_earlier_learns_of_the_first_before_it_ends():
    def first():
        dist.barrier()
        list(planned(seed=0))

    def second():
        batches = iter(planned(seed=0))
        taken = [next(batches)]
        dist.barrier()
        time.sleep(0.5)
        assert indices([*taken, *batches]) == SECOND_SHARE

    run_job(first, second)


def test_a_rank_that_was_left_to_run_the_loader_alone_is_told_so():
    def second():
        batches = iter(planned(seed=0))
        next(batches)
        dist.barrier()
        wait_until_the_first_has_ended()
        with pytest.raises(ValueError, match=r"(?s)process 0 has ended.*world_size=1.*barrier"):
            list(batches)

    run_job(dist.barrier, second)


def test_a_stream_reaches_its_end_after_the_first_rank_has_ended():
    def second():
        batches = iter(DataLoader(Shard(1), budget=90))
        taken = [next(batches)]
        dist.barrier()
        wait_until_the_first_has_ended()
        assert sum(len(batch["index"]) for batch in [*taken, *batches]) == 30

    run_job(dist.barrier, second)
