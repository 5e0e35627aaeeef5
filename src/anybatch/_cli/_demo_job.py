"""The demo's three parts: the stock failure, planned training, and an exact evaluation."""

import textwrap
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

import torch
import torch.nn.functional as F
from torchvision.models.resnet import BasicBlock, ResNet

from anybatch._cli._demo_data import Task
from anybatch.torch import DataLoader, exact


def run(task: Task, *, steps: int, batch_size: int, workers: int) -> None:
    torch.manual_seed(0)
    print(f"Data: {task.about}.")
    print(f"\n1. torch.utils.data.DataLoader(dataset, batch_size={batch_size})")
    try:
        next(iter(torch.utils.data.DataLoader(task.train, batch_size=batch_size)))
        print("   Its first batch happens to have equal shapes.")
    except RuntimeError as error:
        print(textwrap.indent(f"RuntimeError: {error}", "   "))

    options: dict[str, Any] = {"batch_size": batch_size, "num_workers": workers, "bucket": True}
    options |= {"layouts": task.layouts, "with_sizes": True, "persistent_workers": workers > 0}
    # With the usual momentum, the running statistics would not settle in so few steps.
    norm = partial(torch.nn.BatchNorm2d, momentum=0.3)
    model = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=task.classes, norm_layer=norm)
    print(
        f"\n2. anybatch.torch.DataLoader(dataset, batch_size={batch_size}, bucket=True), training a ResNet-10"
    )
    unplanned: DataLoader[Any] = DataLoader(
        task.train, batch_size, shuffle=True, layouts=task.layouts, with_sizes=True
    )
    loader: DataLoader[Any] = DataLoader(task.train, shuffle=True, **options)
    _train(model, loader, steps)
    print(f"   padding {_padding(loader):.1%}, against {_padding(unplanned):.1%} in random batches")

    print(f"\n3. Evaluating on {len(task.test)} other images")
    _evaluate(model.eval(), list(DataLoader(task.test, **options)))


def _train(model: torch.nn.Module, loader: DataLoader[Any], steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    batched, images, start = exact(model), 0, time.perf_counter()
    for step, (batch, sizes) in enumerate(islice(chain.from_iterable(repeat(loader)), steps), 1):
        loss = F.cross_entropy(batched(batch["image"], sizes["image"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        images += len(batch["image"])
        if step in (1, steps) or step % max(steps // 5, 1) == 0:
            shapes = "  ".join(
                f"{key} {list(batch[key].shape)}" for key in ("image", "boxes") if key in batch
            )
            print(f"   step {step:>3}  loss {loss.item():.2f}  {shapes}", flush=True)
    print(f"   {images / (time.perf_counter() - start):.0f} images a second")


def _padding(loader: Iterable[Any]) -> float:
    counts = torch.tensor([(sizes["image"].prod(1).sum(), batch["image"].numel()) for batch, sizes in loader])
    return float(1 - counts[:, 0].sum() / counts[:, 1].sum())


@torch.no_grad()
def _evaluate(model: torch.nn.Module, batches: list[Any]) -> None:
    def one_by_one(images: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        return torch.cat([model(image[None, :, :h, :w]) for image, (_, h, w) in zip(images, sizes.tolist())])

    ways: dict[str, Callable[..., torch.Tensor]] = {
        "one image at a time": one_by_one,
        "padded batches": lambda images, _: model(images),
        "exact(model) on them": exact(model),
    }
    labels, reference = torch.cat([batch["label"] for batch, _ in batches]), None
    print(f"   {'':22}{'accuracy':>9}{'images/s':>10}   largest change in a logit")
    for name, forward in ways.items():
        forward(batches[0][0]["image"], batches[0][1]["image"])
        start = time.perf_counter()
        logits = torch.cat([forward(batch["image"], sizes["image"]) for batch, sizes in batches])
        speed = len(labels) / (time.perf_counter() - start)
        change = "" if reference is None else f"{(logits - reference).abs().max():.6f}"
        reference = logits if reference is None else reference
        print(f"   {name:22}{(logits.argmax(1) == labels).float().mean():>9.1%}{speed:>10.0f}   {change}")
