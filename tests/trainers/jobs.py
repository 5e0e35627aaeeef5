"""What the two-process jobs share: their data, and the report that each rank leaves for the tests."""

import json
import os

import numpy as np

import anybatch as ab
from anybatch.torch import DataLoader
from tests.plan.launch import fork_ranks

COUNT = 41
LENGTHS = np.random.default_rng(0).integers(2, 30, COUNT)
SAMPLES = [{"x": np.full(n, at / COUNT, np.float32), "index": at} for at, n in enumerate(LENGTHS)]


def planned(**options):
    return DataLoader(SAMPLES, **{"budget": 90, "shuffle": True} | options)


def expected(epoch, rank=0, world_size=1, **options):
    """The batches of a sampler that no trainer has touched."""
    sampler = ab.BatchSampler(LENGTHS, rank=rank, world_size=world_size, **{"budget": 90} | options)
    sampler.set_epoch(epoch)
    return list(sampler)


def three_epochs(rank=0, world_size=1, **options):
    return [batch for epoch in range(3) for batch in expected(epoch, rank, world_size, **options)]


def error_of(call):
    try:
        call()
    except (TypeError, ValueError) as error:
        return str(error)
    return "no error"


def report(folder, *scenarios):
    """In a rank: run each scenario, and write down what it returns."""
    results = {scenario.__name__: scenario(folder / scenario.__name__) for scenario in scenarios}
    (folder / f"rank_{os.environ['RANK']}.json").write_text(json.dumps(results))


def run(job, folder):
    """In a test: each scenario's results, by rank."""
    fork_ranks(job, folder)
    ranks = [json.loads((folder / f"rank_{rank}.json").read_text()) for rank in (0, 1)]
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


def once_each(batches):
    return sorted(index for batch in batches for index in batch) == list(range(COUNT))
