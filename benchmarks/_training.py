"""Models whose memory follows different laws, and a measure of it that anybatch has no part in."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler announces each start and stop.


class Cnn(nn.Sequential):
    """Memory follows the padded pixels."""

    def __init__(self, width: int = 16, depth: int = 6) -> None:
        super().__init__()
        for channels in (3, *[width] * (depth - 1)):
            self.extend([nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()])

    def forward(self, batch: dict) -> torch.Tensor:
        return super().forward(batch["image"]).mean()


class Transformer(nn.Module):
    """Memory follows the square of the length too, since the attention weights are kept."""

    def __init__(self, width: int = 32, depth: int = 2) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(8, width),
            *(nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True) for _ in range(depth)),
        )

    def forward(self, batch: dict) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.MATH):
            return self.layers(batch["frames"]).square().mean()


class BoxHead(nn.Module):
    """Memory follows the number of boxes as much as the pixels."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.backbone, self.head = Cnn(width, 2), nn.Linear(4, 1000 * width)

    def forward(self, batch: dict) -> torch.Tensor:
        return self.backbone(batch) + self.head(batch["boxes"]).tanh().square().sum()


def training_step(model: nn.Module, optimizer: torch.optim.Optimizer):
    def step(batch: dict) -> None:
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def allocator_peak(model: nn.Module, optimizer: torch.optim.Optimizer, batch: dict) -> int:
    """The peak of one step in bytes, from the profiler's log of the CPU allocator.

    It includes the scratch space of kernels, which counting live tensors cannot see.
    """
    step = training_step(model, optimizer)
    if not optimizer.state:
        step(batch)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as log:
        step(batch)
    with tempfile.TemporaryDirectory() as folder:
        log.export_chrome_trace(str(path := Path(folder, "trace.json")))
        events = [
            event for event in json.loads(path.read_text())["traceEvents"] if event["name"] == "[memory]"
        ]
    changes = [event["args"]["Bytes"] for event in sorted(events, key=lambda event: event["ts"])]
    states = [value for state in optimizer.state.values() for value in state.values()]
    held = [*model.parameters(), *model.buffers(), *states, *batch.values()]
    return sum(tensor.nbytes for tensor in held) + int(np.cumsum(changes).max())
