"""Lightning on two ranks."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import anybatch as ab
from anybatch.torch import DataLoader
from tests.trainers.jobs import LENGTHS, SAMPLES, error_of, planned, report

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained.append(batch["index"].tolist())
        return (self.weight - batch["x"].sum()).square()

    def validation_step(self, batch):
        self.validated.append([self.current_epoch, batch["index"].tolist()])

    def predict_step(self, batch):
        return {"index": batch["index"].tolist(), "shape": list(batch["x"].shape)}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def results(self):
        return {"trained": self.trained, "validated": self.validated, "weight": self.weight.item()}


class Hooks(lightning.LightningDataModule):
    """Lightning records the arguments of loaders made here, and rebuilds them from those."""

    def train_dataloader(self):
        return planned()

    def val_dataloader(self):
        return DataLoader(SAMPLES, batch_size=4, fill=0)

    def predict_dataloader(self):
        return DataLoader(SAMPLES, batch_size=4, max_shapes=2, real="real")


def trainer(saver=None, **options):
    settings = {"max_epochs": 3, "num_sanity_val_steps": 0, "enable_checkpointing": bool(saver)}
    return lightning.Trainer(callbacks=saver, **QUIET | settings | options)


def two_ranks(saver=None, **options):
    return trainer(saver, devices=2, strategy="ddp", **options)


def fit_and_resume(folder):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    whole, resumed, loader = Model(), Model(), planned(num_workers=1)
    two_ranks(saver).fit(whole, loader, planned(shuffle=False))
    step = len(loader) + 2
    two_ranks().fit(resumed, planned(num_workers=1), ckpt_path=folder / f"step={step}.ckpt")
    return {"whole": whole.results(), "resumed": resumed.results(), "step": step}


def from_hooks(folder):
    two_ranks().fit(model := Model(), Hooks())
    return model.results() | {"predicted": two_ranks().predict(model, Hooks())}


def predict(folder):
    return two_ranks().predict(Model(), planned(shuffle=False))


def stock_loader(folder):
    def fit(**flag):
        sampler = ab.BatchSampler(LENGTHS, budget=90)
        loader = torch.utils.data.DataLoader(SAMPLES, batch_sampler=sampler, collate_fn=ab.Collate())
        two_ranks(**flag).fit(model := Model(), loader)
        return model.trained

    return {"without": error_of(fit), "with": fit(use_distributed_sampler=False)}


def fabric(folder):
    runner = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    runner.launch()
    loader = runner.setup_dataloaders(planned())
    return [batch["index"].tolist() for _ in range(3) for batch in loader]


def main(folder):
    report(folder, fit_and_resume, from_hooks, predict, stock_loader, fabric)
