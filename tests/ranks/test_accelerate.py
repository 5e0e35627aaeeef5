"""What Accelerate puts around a plan does not lose samples or repeat an epoch."""

from itertools import islice

import pytest
from torch.utils import data

import anybatch as ab
from tests.ranks.job import clips, flat, indices, lengths, planned, run_ranks
from tests.support import need

accelerate = need("accelerate")


class Listed(data.Sampler):
    """A wrapper that takes its length when it is built."""

    def __init__(self, inner):
        self.inner, self.length = inner, len(inner)

    def __iter__(self):
        return iter(list(self.inner))

    def __len__(self):
        return self.length


class Sized(Listed):
    batch_size = 4


def prepared(wrap, **options):
    sampler = wrap(ab.BatchSampler(lengths(clips()), budget=90, **options))
    loader = data.DataLoader(clips(), batch_sampler=sampler, collate_fn=ab.Collate(real="real"))
    return indices(accelerate.Accelerator(cpu=True).prepare(loader))


def test_a_wrapper_with_one_ranks_length_is_refused_with_a_fix_that_works():
    assert all("world_size=1" in answer.message for answer in run_ranks(2, lambda _: prepared(Listed)))
    assert set(flat(*run_ranks(2, lambda _: prepared(Listed, world_size=1)))) == set(range(41))


def test_a_wrapper_that_claims_one_batch_size_is_refused():
    assert all("has a batch_size" in answer.message for answer in run_ranks(2, lambda _: prepared(Sized)))


@pytest.mark.parametrize("count", [1, 2])
def test_an_epoch_that_is_cut_short_is_followed_by_a_new_order(count):
    def train(rank):
        loader = accelerate.Accelerator(cpu=True).prepare(planned())
        return [indices(islice(loader, 3)) for _ in range(3)], indices(loader)

    answers = run_ranks(count, train)
    assert len({str(epoch) for epoch in answers[0][0]}) == 3
    assert flat(*(whole for _, whole in answers)) == list(range(41))


def test_a_stateful_loader_whose_first_epoch_is_a_later_one_has_that_epochs_plan():
    need("torchdata.stateful_dataloader")

    def first_pass(stateful):
        def load(rank):
            config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=stateful)
            loader = accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(
                planned(num_workers=1, seed=3)
            )
            loader.set_epoch(1)
            return indices(loader)

        return run_ranks(2, load)

    assert first_pass(True) == first_pass(False)
