"""Accelerate and the Hugging Face Trainer on two ranks."""

import warnings
from itertools import islice

import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches

import anybatch as ab
from anybatch.torch import DataLoader
from tests.plan.datasets import RandomlyResized
from tests.trainers.jobs import LENGTHS, SAMPLES, error_of, planned, report


def accelerator(**options):
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))


def indices(batches):
    return [batch["index"].tolist() for batch in batches]


def train(folder):
    early = planned(num_workers=1)
    runner, model = accelerator(), torch.nn.Linear(1, 1)
    model, optimizer, loader = runner.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), early)
    seen = []
    for _ in range(3):
        for batch in loader:
            runner.backward(model(batch["x"][..., None]).square().mean())
            optimizer.step()
            seen += indices([batch])
    return {"seen": seen, "length": len(loader)}


def stock_loader(folder):
    sampler = ab.BatchSampler(LENGTHS, budget=90)
    loader = torch.utils.data.DataLoader(SAMPLES, batch_sampler=sampler, collate_fn=ab.Collate())
    loader = accelerator().prepare(loader)
    return [batch for _ in range(3) for batch in indices(loader)]


def gather(folder):
    runner = accelerator()
    loader = runner.prepare(planned(budget=None, bucket=True, shuffle=False, real="real"))
    kept = (batch["index"][batch["real"]].tolist() for batch in loader)
    return [runner.gather_for_metrics(own, use_gather_object=True) for own in kept]


def skip(folder):
    loader = accelerator().prepare(planned())
    rest = skip_first_batches(loader, 2)
    rest.set_epoch(1)
    seen = indices(rest)
    loader.set_epoch(2)
    return seen + indices(loader)


def stateful(folder):
    def build():
        runner = accelerator(use_stateful_dataloader=True)
        return runner, runner.prepare(planned(num_workers=1))

    runner, loader = build()
    indices(loader)
    list(islice(iter(loader), 2))
    runner.save_state(folder)
    runner.wait_for_everyone()
    runner, loader = build()
    runner.load_state(folder)
    return [batch for epoch in (1, 2) for batch in loader.set_epoch(epoch) or indices(loader)]


def refusals(folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ab.BatchWarning)
        regrouped = DataLoader(RandomlyResized(40), batch_size=4, bucket=True, fill=0)
    return {
        "dispatch": error_of(lambda: list(accelerator(dispatch_batches=True).prepare(planned()))),
        "regrouped": [
            error_of(lambda: list(accelerator(dispatch_batches=dispatch).prepare(regrouped)))  # noqa: B023
            for dispatch in (None, False)
        ],
        "unprepared": indices(regrouped),
    }


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained = []

    def forward(self, x, index):
        if self.training:
            self.trained.append(index.tolist())
        return {"loss": (self.weight - x.sum()).square(), "sums": x.sum(dim=1)}


class Prepared(transformers.Trainer):
    def get_train_dataloader(self):
        return self.accelerator.prepare(planned())


class Unprepared(transformers.Trainer):
    def get_train_dataloader(self):
        return planned()


class PlannedEvaluation(Prepared):
    def get_eval_dataloader(self, eval_dataset=None):
        return self.accelerator.prepare(planned(shuffle=False))


def build_trainer(kind, folder, evaluations=None, **options):
    def metrics(found):
        evaluations.append(found.label_ids.tolist())
        return {}

    settings = {"use_cpu": True, "disable_tqdm": True, "logging_strategy": "no", "label_names": ["index"]}
    arguments = transformers.TrainingArguments(folder, learning_rate=0.1, **settings | options)
    collate = ab.Collate(framework="torch")
    return kind(Model(), arguments, collate, SAMPLES, SAMPLES, compute_metrics=metrics)


def fit_and_resume(kind, folder):
    evaluations, step = [], len(planned()) + 2
    whole = build_trainer(kind, folder, evaluations, save_steps=step, eval_strategy="epoch")
    whole.train()
    resumed = build_trainer(kind, folder, save_strategy="no")
    resumed.train(resume_from_checkpoint=str(folder / f"checkpoint-{step}"))
    return {
        "whole": whole.model.trained,
        "resumed": resumed.model.trained,
        "weights": [trainer.model.weight.item() for trainer in (whole, resumed)],
        "evaluations": evaluations,
        "step": step,
    }


def prepared(folder):
    return fit_and_resume(Prepared, folder)


def unprepared(folder):
    return fit_and_resume(Unprepared, folder)


def planned_evaluation(folder):
    return error_of(build_trainer(PlannedEvaluation, folder, []).evaluate)


def main(folder):
    report(
        folder,
        train,
        stock_loader,
        gather,
        skip,
        stateful,
        refusals,
        prepared,
        unprepared,
        planned_evaluation,
    )
    torch.distributed.destroy_process_group()
