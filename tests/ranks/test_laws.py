"""Whatever the ranks, wrappers, seeds and resume point: every sample exactly once an epoch, or an error."""

import json
import random
from dataclasses import dataclass
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import anybatch as ab
from anybatch.torch import DataLoader
from tests.ranks.job import Refused, clips, flat, indices, lengths, run_ranks
from tests.support import need

accelerate = need("accelerate")

EPOCHS = 3
LIMITS = [{"budget": 90}, {"batch_size": 4}, {"batch_size": 3, "max_shapes": 2}, {"budget": 60, "mixing": 1}]
WRAPPERS = [
    "ours",
    "ours over a sampler",
    "stock",
    "wrapped",
    "prepared",
    "prepared stock",
    "prepared wrapped",
]
SEEDINGS = ["alike", "apart", "given", "never"]
FAULTS = ["sizes", "seed", "count"]


class Wrapped:
    """A user's batch sampler around ours."""

    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner

    def __len__(self):
        return len(self.inner)

    def set_epoch(self, epoch):
        self.inner.set_epoch(epoch)


@dataclass
class Case:
    ranks: int
    count: int
    limits: dict
    wrapper: str
    seeding: str
    fault: str | None
    resume: str
    epoch: int
    share_done: float

    @classmethod
    def draw(cls, number):
        chance = random.Random(number)
        ranks, wrapper = chance.choice([1, 2, 2, 3]), WRAPPERS[number % len(WRAPPERS)]
        return cls(
            ranks=ranks,
            count=chance.choice([2, 7, 30, 41, 64]),
            limits=chance.choice(LIMITS),
            wrapper=wrapper,
            seeding=chance.choice(SEEDINGS),
            fault=chance.choice(FAULTS) if ranks > 1 and chance.random() < 0.3 else None,
            resume="skip" if wrapper.startswith("prepared") else chance.choice(["state", "skip"]),
            epoch=chance.randrange(EPOCHS),
            share_done=chance.random(),
        )

    def build(self, rank):
        """The loader, and what holds its epoch and its state."""
        if self.seeding == "never":
            torch.default_generator.seed()
        else:
            torch.manual_seed(5 if self.seeding == "alike" else 5 + rank)
        fault = self.fault if rank == self.ranks - 1 else None
        samples = clips(self.count + 5 * (fault == "count"), seed=int(fault == "sizes"))
        options = dict(self.limits)
        if self.seeding == "given" or self.fault == "seed":
            options["seed"] = 7 + (fault == "seed")

        if self.wrapper in ("ours", "prepared"):
            owner = loader = DataLoader(samples, bucket=True, shuffle=True, real="real", **options)
        else:
            owner = sampler = ab.BatchSampler(lengths(samples), **options)
            kind = DataLoader if self.wrapper == "ours over a sampler" else data.DataLoader
            batches = Wrapped(sampler) if self.wrapper.endswith("wrapped") else sampler
            loader = kind(samples, batch_sampler=batches, collate_fn=ab.Collate(real="real"))
        if self.wrapper.startswith("prepared"):
            owner = loader = accelerate.Accelerator(cpu=True).prepare(loader)
        return loader, owner

    def train(self, rank):
        """Each epoch's batches, and the state and the step at which the run is to be resumed."""
        loader, owner = self.build(rank)
        stop = int(self.share_done * len(loader))
        epochs, state = [], None
        for epoch in range(EPOCHS):
            owner.set_epoch(epoch)
            torch.rand(rank + epoch)
            batches = iter(loader)
            epochs.append(indices(islice(batches, stop)))
            if epoch == self.epoch and self.resume == "state":
                state = owner.state_dict() if owner is loader else owner.state_dict(consumed=stop)
            epochs[-1] += indices(batches)
            assert len(epochs[-1]) == len(loader)
        dist.barrier()
        return epochs, json.dumps(state), stop

    def go_on(self, rank, state, stop):
        loader, owner = self.build(rank)
        torch.rand(3)
        if self.resume == "state":
            owner.load_state_dict(json.loads(state))
        owner.set_epoch(self.epoch)
        if self.wrapper.startswith("prepared"):
            rest = accelerate.skip_first_batches(loader, stop)
            rest.set_epoch(self.epoch)
            seen = indices(rest)
        else:
            seen = indices(loader)[0 if self.resume == "state" else stop :]
        for epoch in range(self.epoch + 1, EPOCHS):
            owner.set_epoch(epoch)
            seen += indices(loader)
        return seen


@pytest.mark.parametrize("number", range(42))
def test_every_sample_comes_once_or_the_ranks_raise(number):
    case = Case.draw(number)
    runs = run_ranks(case.ranks, case.train, patience=20 if case.fault is None else 1)
    if any(isinstance(run, Refused) for run in runs):
        assert case.fault is not None, (case, runs)
        assert all(isinstance(run, Refused) for run in runs), (case, runs)
        return

    for shares in zip(*(epochs for epochs, _, _ in runs)):
        assert flat(*shares) == list(range(case.count)), case
        assert len(set(map(len, shares))) == 1, case
    if case.fault is not None:
        return  # The ranks' plans came out alike, as those of a very few samples may.

    _, state, stop = runs[0]
    resumed = run_ranks(case.ranks, lambda rank: case.go_on(rank, state, stop))
    for (epochs, _, _), seen in zip(runs, resumed):
        assert seen == [batch for epoch in epochs[case.epoch :] for batch in epoch][stop:], case
