"""The demo's three parts: the error of PyTorch's own loader, planned training, and an exact evaluation."""

import textwrap
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

import torch
import torch.nn.functional as F
from torchvision.models.resnet import BasicBlock, ResNet

from anybatch._cli._demo_data import DemoTask
from anybatch._core import Tree
from anybatch.torch import DataLoader, exact


def run(task: DemoTask, *, steps: int, batch_size: int, workers: int) -> None:
    torch.manual_seed(0)
    print(f"Data: {task.description}.")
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


def _train(model: torch.nn.Module, loader: Iterable[Tree], steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    exact_model = exact(model)
    endless = chain.from_iterable(repeat(loader))
    images = 0
    start = time.perf_counter()
    for step, (batch, sizes) in enumerate(islice(endless, steps), 1):
        loss = F.cross_entropy(exact_model(batch["image"], sizes["image"]), batch["label"])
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


def _padding(loader: Iterable[Tree]) -> float:
    real = padded = 0
    for batch, sizes in loader:
        real += int(sizes["image"].prod(1).sum())
        padded += batch["image"].numel()
    return 1 - real / padded


@torch.no_grad()
def _evaluate(model: torch.nn.Module, batches: list[Tree]) -> None:
    def one_by_one(images: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        logits = []
        for image, (_, height, width) in zip(images, sizes.tolist()):
            logits.append(model(image[None, :, :height, :width]))
        return torch.cat(logits)

    ways: dict[str, Callable[..., torch.Tensor]] = {
        "one image at a time": one_by_one,
        "padded batches": lambda images, _: model(images),
        "exact(model) on them": exact(model),
    }
    inputs = [(batch["image"], sizes["image"]) for batch, sizes in batches]
    labels = torch.cat([batch["label"] for batch, _ in batches])
    reference = None
    print(f"   {'':22}{'accuracy':>9}{'images/s':>10}   largest change in a logit")
    for name, forward in ways.items():
        forward(*inputs[0])  # A warm-up, which is not timed.
        start = time.perf_counter()
        logits = torch.cat([forward(images, sizes) for images, sizes in inputs])
        speed = len(labels) / (time.perf_counter() - start)
        accuracy = (logits.argmax(1) == labels).float().mean()
        if reference is None:
            reference = logits
            change = ""
        else:
            change = f"{(logits - reference).abs().max():.6f}"
        print(f"   {name:22}{accuracy:>9.1%}{speed:>10.0f}   {change}")
