"""Accelerate and the Hugging Face Trainer get the plan as it is, or are told what to change."""

import pytest

import anybatch as ab
from tests.plan.datasets import RandomlyResized
from tests.support import need

accelerate = need("accelerate")
need("transformers")
from anybatch.torch import DataLoader  # noqa: E402
from tests.trainers import accelerate_job, jobs  # noqa: E402
from tests.trainers.jobs import expected, once_each, three_epochs  # noqa: E402


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return jobs.run(accelerate_job.main, tmp_path_factory.mktemp("accelerate"))


def test_prepare_does_not_shard_the_plan_again(ranks):
    for rank in (0, 1):
        assert ranks["train"][rank] == {"seen": three_epochs(rank, 2), "length": len(expected(0, rank, 2))}
        assert ranks["stock_loader"][rank] == three_epochs(rank, 2)


def test_gathered_results_hold_each_sample_once_though_the_count_is_odd(ranks):
    assert all(once_each(gathered) for gathered in ranks["gather"])


@pytest.mark.parametrize("way", ["skip", "stateful"])
def test_accelerate_resumes_in_the_middle_of_a_later_epoch(ranks, way):
    for rank in (0, 1):
        assert ranks[way][rank] == expected(1, rank, 2)[2:] + expected(2, rank, 2)


def test_ways_of_sharing_that_would_lose_samples_are_refused_on_every_rank(ranks):
    for rank in ranks["refusals"]:
        assert "DataLoaderConfiguration(dispatch_batches=False)" in rank["dispatch"]
        assert all("Leave the loader out of accelerator.prepare" in error for error in rank["regrouped"])
    seen = [index for rank in ranks["refusals"] for batch in rank["unprepared"] for index in batch]
    assert sorted(seen) == list(range(40))


@pytest.mark.parametrize("way", ["prepared", "unprepared"])
def test_the_trainer_follows_the_plan_evaluates_every_epoch_and_resumes(ranks, way):
    for rank, results in enumerate(ranks[way]):
        assert results["whole"] == three_epochs(rank, 2, seed=42)  # The Trainer seeds PyTorch.
        assert results["evaluations"] == [list(range(41))] * 3
        assert results["resumed"] == results["whole"][results["step"] :]
        assert results["weights"][0] == results["weights"][1] != 0


def test_the_trainer_is_stopped_from_gathering_batches_of_unequal_size(ranks):
    assert all("data_collator=anybatch.Collate" in error for error in ranks["planned_evaluation"])


def test_one_process_gets_a_new_order_each_epoch_too():
    runner = accelerate.Accelerator(cpu=True)
    loader = runner.prepare(jobs.planned())
    assert [batch["index"].tolist() for _ in range(3) for batch in loader] == three_epochs()
    with pytest.warns(ab.BatchWarning, match="change between reads"):
        loader = runner.prepare(DataLoader(RandomlyResized(41), 4, True, bucket=True, buffer_size=4, fill=0))
    first, second = ([sorted(batch["index"].tolist()) for batch in loader] for _ in range(2))
    assert once_each(first)
    assert once_each(second)
    assert first != second
