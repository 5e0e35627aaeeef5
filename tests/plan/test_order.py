"""A planned loader with no seed follows PyTorch's generator, and a run can still be resumed."""

import json
from itertools import islice

import pytest

import anybatch as ab
from tests.plan.datasets import Pictures
from tests.support import need, run_python

torch = need("torch")
from anybatch.torch import DataLoader  # noqa: E402

PICTURES = [Pictures(60)[index] for index in range(60)]


def planned(**options):
    return DataLoader(PICTURES, budget=8000, shuffle=True, fill=0, **options)


def indices(batches):
    return [batch["index"].tolist() for batch in batches]


def run(global_seed, **options):
    torch.manual_seed(global_seed)
    loader = planned(**options)
    return [indices(loader) for _ in range(3)]


def test_the_order_follows_manual_seed_unless_a_seed_is_given():
    assert run(1) == run(1) != run(2)
    assert run(1, seed=5) == run(2, seed=5)
    assert len({str(epoch) for epoch in run(1)}) == 3


def test_a_generator_takes_the_place_of_the_global_one():
    def with_generator(seed, own):
        return run(seed, generator=torch.Generator().manual_seed(own))

    assert with_generator(1, 7) == with_generator(2, 7) != with_generator(1, 8)


def test_a_loader_built_anew_for_each_epoch_has_a_new_order():
    def rebuilt():
        torch.manual_seed(3)
        return [str(indices(planned())) for _ in range(3)]

    assert len(set(rebuilt())) == 3
    assert rebuilt() == rebuilt()


def test_seeding_again_repeats_the_order_as_it_does_for_the_stock_loader():
    loader, orders = planned(), []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        orders.append(indices(loader))
    assert orders[0] == orders[2] != orders[1]


def test_a_named_epoch_is_the_same_however_much_has_been_drawn():
    whole = run(4)
    torch.manual_seed(4)
    torch.rand(100)
    loader = planned()
    loader.set_epoch(2)
    assert indices(loader) == whole[2]


def seed_each_epoch(epoch):
    torch.manual_seed(7 + epoch)


def seed_for_validation(epoch):
    if epoch:
        torch.manual_seed(0)
        torch.rand(100)


@pytest.mark.parametrize("restore", [False, True], ids=["seeded anew", "generator restored"])
@pytest.mark.parametrize("before_epoch", [seed_each_epoch, seed_for_validation])
def test_a_program_that_seeds_while_it_trains_resumes_with_the_same_plan(before_epoch, restore):
    def train(first, state=None):
        torch.manual_seed(7)
        loader = planned()
        torch.rand(100)
        if state is not None:
            torch.set_rng_state(state)
        for epoch in range(first, 3):
            if epoch > first or before_epoch is seed_each_epoch:
                before_epoch(epoch)
            loader.set_epoch(epoch)
            batches = indices(loader)
        return batches, torch.get_rng_state()

    batches, state = train(0)
    assert train(2, state if restore else None)[0] == batches


def test_a_loader_that_is_seeded_after_it_was_built_follows_that_seed():
    loader, orders = planned(), []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        for epoch in range(2):
            loader.set_epoch(epoch)
            orders.append(indices(loader))
    assert orders[:2] == orders[4:]
    assert len(set(map(str, orders))) == 4


def test_the_loaders_sampler_lists_the_coming_pass():
    torch.manual_seed(8)
    for loader in (planned(), planned()):
        assert list(loader.sampler) == [index for batch in indices(loader) for index in batch]


def test_the_batch_sampler_may_be_listed_beside_a_named_pass():
    loader = planned()
    for epoch in range(3):
        loader.set_epoch(epoch)
        assert list(loader.batch_sampler) == indices(loader)


def test_a_state_holds_its_order_whatever_the_generator_is_at():
    torch.manual_seed(5)
    indices(planned())
    loader = planned()
    batches = iter(loader)
    list(islice(batches, 3))
    state = json.loads(json.dumps(loader.state_dict()))
    rest = indices(batches), indices(loader)
    torch.manual_seed(6)
    resumed = planned()
    resumed.load_state_dict(state)
    assert (indices(resumed), indices(resumed)) == rest
    with pytest.raises(ValueError, match="Cannot resume"):
        planned(seed=0).load_state_dict(state)


NAMED_EPOCH = """
import torch
from tests.plan.test_order import indices, planned

def first_epoch(**options):
    loader = planned(**options)
    loader.set_epoch(0)
    return indices(loader)

torch.default_generator.manual_seed(2**60)  # As a process that is never seeded starts.
assert first_epoch() == first_epoch(seed=0)
torch.manual_seed(2**60)
assert first_epoch() != first_epoch(seed=0)
"""


def test_a_large_seed_is_followed_in_named_epochs():
    assert run_python(["-c", NAMED_EPOCH], check=False).stderr == ""


def test_mixing_zero_holds_beside_static_shapes():
    sizes = [5, 6, 7, 30] * 10
    for batch in ab.BatchSampler(sizes, batch_size=4, max_shapes=2, mixing=0):
        assert len({sizes[index] for index in batch}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_shapes": 2, "collate_fn": list}, "max_shapes needs a collator"),
        ({"max_shapes": 2, "layouts": {"": ab.Keep()}}, "keep every array"),
        ({"bucket": True, "buffer_size": 8, "fill": 0}, "buffer_size is for a stream"),
        ({"probe": 3, "collate_fn": list}, "probe teaches"),
        ({"bucket": True, "oversize": "skip"}, "oversize is for"),
        ({"seed": 3}, "seed"),
        ({"world_size": 2, "rank": 0}, "rank"),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DataLoader(PICTURES, 4, **options)
