"""Processes that hold parts of one model get the same samples. The trainers' own loaders say which those are."""

import pytest
import torch
from torch.utils import data

from tests.ranks.job import flat, indices, planned, run_ranks
from tests.support import need

accelerate = need("accelerate")
lightning = need("lightning")
need("torch.distributed.tensor.parallel")


def check(answers, shares):
    """Each answer is what a stock loader gave that process, and what ours did."""
    by_stock_share = {}
    for stock, ours in answers:
        assert by_stock_share.setdefault(str(stock), ours) == ours
    assert len(by_stock_share) == shares
    assert flat(*by_stock_share.values()) == list(range(41))
    assert len({len(ours) for _, ours in answers}) == 1


@pytest.mark.parametrize("prepared", [True, False], ids=["prepared", "unprepared"])
@pytest.mark.parametrize(
    ("sizes", "shares"),
    [
        ({"dp_shard_size": 2, "tp_size": 2}, 2),
        ({"dp_shard_size": 2, "cp_size": 2}, 2),
        ({"tp_size": 2, "cp_size": 2}, 1),
    ],
    ids=["tensor", "context", "both"],
)
def test_accelerate(sizes, shares, prepared):
    def load(rank):
        torch.manual_seed(rank)
        runner = accelerate.Accelerator(cpu=True)
        # The constructor refuses a mesh on CPUs, so this does what it would do next.
        config = accelerate.ParallelismConfig(**sizes)
        runner.state.parallelism_config = config
        runner.state.device_mesh = config.get_device_mesh("cpu")
        stock = [batch.tolist() for batch in runner.prepare_data_loader(data.DataLoader(range(8)))]
        loader = runner.prepare_data_loader(planned()) if prepared else planned()
        batches = indices(loader)
        assert len(loader) == len(batches)
        return stock, batches

    check(run_ranks(4, load), shares)


MESHES = pytest.mark.parametrize(("data_parallel", "tensor_parallel"), [(2, 2), (1, 2), (2, 1)])


@MESHES
def test_fabric(data_parallel, tensor_parallel):
    count = data_parallel * tensor_parallel

    def load(rank):
        torch.manual_seed(rank)
        strategy = lightning.fabric.strategies.ModelParallelStrategy(
            lambda model, mesh: model, data_parallel, tensor_parallel
        )
        early = planned()
        runner = lightning.Fabric(accelerator="cpu", devices=count, strategy=strategy)
        runner.launch()
        stock, loader = runner.setup_dataloaders(data.DataLoader(range(8)), early)
        return [batch.tolist() for batch in stock], indices(loader)

    check(run_ranks(count, load), data_parallel)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained, self.validated = [], []

    def configure_model(self):
        pass

    def training_step(self, batch):
        self.trained += indices([batch])
        return self.weight * batch["x"].sum()

    def validation_step(self, batch):
        self.validated.append(batch.tolist())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@MESHES
def test_lightning(data_parallel, tensor_parallel):
    count = data_parallel * tensor_parallel

    def fit(rank):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=count,
            strategy=lightning.pytorch.strategies.ModelParallelStrategy(data_parallel, tensor_parallel),
            max_epochs=1,
            barebones=True,
        )
        trainer.fit(model := Model(), planned(), data.DataLoader(range(8)))
        return model.validated, model.trained

    check(run_ranks(count, fit), data_parallel)
