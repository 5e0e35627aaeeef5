"""A stream is told its epoch, and its length is its number of steps or is absent."""

from itertools import product

import numpy as np
import pytest
from torch.utils import data

from anybatch.torch import DataLoader
from tests.stateful.datasets import Epochs


@pytest.mark.parametrize("plan", [{}, {"bucket": True}], ids=["plain", "bucketed"])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_set_epoch_reaches_the_stream(plan, workers):
    loader = DataLoader(Epochs(), 2, **plan, **workers)

    def epochs():
        return {epoch for batch in loader for epoch in batch["epoch"].tolist()}

    assert epochs() == {-1}
    for epoch in (3, 0, 4):
        loader.set_epoch(epoch)
        assert epochs() == {epoch}


class Counted(data.IterableDataset):
    def __len__(self):
        return 23

    def __iter__(self):
        worker = data.get_worker_info()
        indices = range(23) if worker is None else range(worker.id, 23, worker.num_workers)
        return (np.ones(index * 7 % 11 + 5, np.float32) for index in indices)


def test_a_length_is_the_number_of_steps_or_is_absent():
    plans = [{}, {"bucket": True}, {"bucket": True, "buffer_size": 7}, {"budget": 40}]
    known = 0
    for plan, workers, drop_last in product(plans, (0, 2), (False, True)):
        if "budget" in plan and drop_last:
            continue
        loader = DataLoader(Counted(), 5, num_workers=workers, drop_last=drop_last, **plan)
        try:
            length = len(loader)
        except TypeError:
            assert workers or "budget" in plan
            continue
        assert length == sum(1 for _ in loader) == (4 if drop_last else 5)
        known += 1
    assert known == 6


@pytest.mark.filterwarnings("ignore:::torch")
def test_a_data_pipe_is_shuffled_alike_and_sharded_among_the_workers():
    samples = [{"index": index, "wave": np.ones(index % 5 + 5, np.float32)} for index in range(24)]
    pipe = data.datapipes.iter.IterableWrapper(samples).shuffle().sharding_filter()
    loader = DataLoader(pipe, 4, bucket=True, num_workers=2)
    assert sorted(index for batch in loader for index in batch["index"].tolist()) == list(range(24))
