"""Our loader reads a dataset just as the stock loader does, whatever a read changes."""

import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils import data

from anybatch.torch import DataLoader
from tests.stateful import datasets
from tests.stateful.datasets import Stateful, StatefulStream, unpadded, write_records

EPOCHS = 2
PLANS = [{}, {"bucket": True}, {"budget": 100}]
# A spawned worker takes seconds to import PyTorch, so those cases are few and have every trait.
CASES = [(None, 24), ("fork", 18), ("forkserver", 6), ("spawn", 2)]

multiprocessing.set_forkserver_preload(["anybatch.torch", datasets.__name__])


def seed_everything(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def read(loader):
    return [[(batch["index"].tolist(), batch["marks"].tolist()) for batch in loader] for _ in range(EPOCHS)]


def by_sample(epochs):
    return [sorted(pair for batch in batches for pair in zip(*batch)) for batches in epochs]


class Replay:
    """A batch sampler that gives, pass by pass, the batches of an earlier run."""

    def __init__(self, epochs):
        self.epochs = iter(epochs)

    def __iter__(self):
        yield from (indices for indices, _ in next(self.epochs))


@pytest.mark.parametrize(("method", "number"), [(method, n) for method, count in CASES for n in range(count)])
def test_samples_and_dataset_come_out_as_under_the_stock_loader(tmp_path, method, number):
    if method not in (None, *multiprocessing.get_all_start_methods()):
        pytest.skip(f"this system cannot start processes by {method}")
    chance = random.Random(f"{method} {number}")
    path = write_records(tmp_path / "records")
    stream, once, plan = number % 2 == 1, chance.random() < 0.5, PLANS[(number // 2 + 1) % len(PLANS)]
    traits = [trait for trait in datasets.TRAITS if method == "spawn" or chance.random() < 0.7]
    options = {"batch_size": chance.choice([2, 3, 5])}
    if method is not None:
        traits = [trait for trait in traits if trait is not datasets.open_file]
        options["num_workers"] = 1 if method == "spawn" else chance.choice([1, 2])
        options["persistent_workers"] = method == "spawn" or chance.random() < 0.5
        options["multiprocessing_context"] = method
    if not stream:
        options["shuffle"] = chance.random() < 0.7
    if plan and options.get("shuffle"):
        # The order takes a draw, as the stock shuffle does. The replay below takes none.
        traits = [trait for trait in traits if trait is not datasets.global_generators]
    traits = traits or [datasets.counter]

    def build():
        seed_everything(number)
        return StatefulStream(path, traits, once) if stream else Stateful(path, traits)

    ours = build()
    seen = read(DataLoader(ours, **options, **plan))
    stock = build()
    if plan and not stream:
        options |= {"batch_size": 1, "shuffle": None, "batch_sampler": Replay(seen)}
    expected = read(data.DataLoader(stock, collate_fn=unpadded, **options))

    assert [index for index, _ in by_sample(seen)[0]] == list(range(datasets.COUNT))
    assert by_sample(seen) == by_sample(expected)
    assert (plan and stream) or seen == expected
    assert ours.state() == stock.state()
