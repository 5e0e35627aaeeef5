"""Lightning gets the plan as it is: on two ranks, and from a checkpoint taken anywhere."""

import pytest

import anybatch as ab
from tests.plan.datasets import RandomlyResized
from tests.support import need

need("lightning")
from anybatch.torch import DataLoader  # noqa: E402
from tests.trainers import jobs, lightning_job  # noqa: E402
from tests.trainers.jobs import expected, once_each, three_epochs  # noqa: E402
from tests.trainers.lightning_job import Model, ModelCheckpoint, trainer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*LeafSpec")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return jobs.run(lightning_job.main, tmp_path_factory.mktemp("lightning"))


def test_each_rank_trains_on_its_whole_share_in_a_new_order_each_epoch(ranks):
    assert expected(0, 0, 2) != expected(1, 0, 2)
    assert once_each(expected(1, 0, 2) + expected(1, 1, 2))
    for rank in (0, 1):
        assert ranks["fit_and_resume"][rank]["whole"]["trained"] == three_epochs(rank, 2)
        assert ranks["from_hooks"][rank]["trained"] == three_epochs(rank, 2)
        assert ranks["fabric"][rank] == three_epochs(rank, 2)


def test_fabric_goes_on_from_a_loaded_state():
    def build():
        return DataLoader([[1.0] * (1 + index * 7 % 23) for index in range(40)], 4, True, bucket=True, seed=1)

    loader = build()
    loader.set_epoch(2)
    batches = iter(loader)
    next(batches)
    resumed = build()
    resumed.load_state_dict(loader.state_dict())
    wrapped = need("lightning").Fabric(accelerator="cpu", devices=1).setup_dataloaders(resumed)
    for uninterrupted in (batches, loader, loader):
        assert [batch.tolist() for batch in wrapped] == [batch.tolist() for batch in uninterrupted]
    assert resumed.state_dict() == loader.state_dict()


def test_every_epoch_validates_each_sample_once(ranks):
    validated = [step for rank in ranks["fit_and_resume"] for step in rank["whole"]["validated"]]
    assert all(once_each(batch for at, batch in validated if at == epoch) for epoch in range(3))


def test_a_loader_in_the_stock_order_is_still_sharded_by_lightning(ranks):
    first, second = ([i for at, b in rank["validated"] if at == 0 for i in b] for rank in ranks["from_hooks"])
    assert (first, second[:-1]) == (list(range(0, 41, 2)), list(range(1, 41, 2)))


def test_two_ranks_resume_in_the_middle_of_an_epoch(ranks):
    for rank in ranks["fit_and_resume"]:
        assert rank["resumed"]["trained"] == rank["whole"]["trained"][rank["step"] :]
        assert rank["resumed"]["weight"] == rank["whole"]["weight"]


def test_prediction_rebuilds_the_loader_and_keeps_its_plan_and_shapes(ranks):
    for rank in (0, 1):
        assert [batch["index"] for batch in ranks["predict"][rank]] == expected(0, rank, 2, shuffle=False)
    static = [batch for rank in ranks["from_hooks"] for batch in rank["predicted"]]
    assert {index for batch in static for index in batch["index"]} == set(range(41))
    assert [rows for rows, _ in {tuple(batch["shape"]) for batch in static}] == [4, 4]


def test_the_stock_loader_with_our_sampler_is_told_the_flag_that_it_needs(ranks):
    for rank, results in enumerate(ranks["stock_loader"]):
        assert "use_distributed_sampler=False" in results["without"]
        assert results["with"] == three_epochs(rank, 2)


@pytest.mark.parametrize(
    ("when", "options"),
    [
        ({"every_n_train_steps": 5}, {}),
        ({"save_on_train_epoch_end": True}, {}),
        ({"save_on_train_epoch_end": False}, {"val_check_interval": 5}),
    ],
    ids=["by steps", "at epoch end", "after validation"],
)
def test_every_kind_of_checkpoint_resumes_exactly(tmp_path, when, options):
    assert len(jobs.planned()) % 5 == 0

    def fit(saver=None, checkpoint=None):
        loaders = jobs.planned(), jobs.planned(shuffle=False)
        trainer(saver, limit_val_batches=1, **options).fit(model := Model(), *loaders, ckpt_path=checkpoint)
        return model.trained

    assert fit(ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)) == three_epochs()
    checkpoints = {int(path.stem.removeprefix("step=")): path for path in tmp_path.iterdir()}
    assert len(checkpoints) >= 3
    for step, path in checkpoints.items():
        assert fit(checkpoint=path) == three_epochs()[step:]


def test_samples_grouped_after_loading_resume_with_the_next_epoch(tmp_path):
    class Sizes(Model):
        def training_step(self, batch):
            return super().training_step(batch | {"x": batch["boxes"]})

    def fit(epochs, saver=None, checkpoint=None):
        with pytest.warns(ab.BatchWarning, match="change between reads"):
            loader = DataLoader(RandomlyResized(24), 4, True, bucket=True, buffer_size=4, fill=0)
        trainer(saver, max_epochs=epochs).fit(model := Sizes(), loader, ckpt_path=checkpoint)
        return [sorted(batch) for batch in model.trained]

    first = fit(1, ModelCheckpoint(tmp_path, "last"))
    assert first + fit(2, checkpoint=tmp_path / "last.ckpt") == fit(2) != 2 * first
