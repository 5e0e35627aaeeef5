"""Small models, and ways to make them run out of memory."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import anybatch as ab

collate = ab.Collate({"ids": ab.Pad(fill=0), "labels": ab.Pad(fill=-100)}, framework="torch")
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def sentences(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        {name: torch.randint(0, 11, (length,), generator=generator) for name in ("ids", "labels")}
        for length in lengths
    ]


def exhaust_memory():
    """The real error of PyTorch's allocator."""
    torch.empty(2**62, dtype=torch.uint8)


class Bottleneck(nn.Module):
    """Runs out of memory on more than `most` rows: going forward, or after later layers have gradients."""

    def __init__(self):
        super().__init__()
        self.most, self.where, self.failures = float("inf"), "backward", 0

    def forward(self, x):
        if len(x) > self.most:
            self.failures += 1
            if self.where == "forward":
                exhaust_memory()
            x.register_hook(lambda _: exhaust_memory())
        return x


class Tagger(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.neck = nn.Embedding(11, 8, sparse=sparse), Bottleneck()
        self.head = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 11))
        self.unused = nn.Parameter(torch.ones(3))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, ids):
        self.seen += len(ids)
        return self.head(self.neck(self.embed(ids)))


def token_loss(model):
    def loss_fn(batch):
        logits, labels = model(batch["ids"]).flatten(0, 1), batch["labels"].flatten()
        return cross_entropy(logits.float(), labels, reduction="sum"), (labels != -100).sum()

    return loss_fn


def gradients(model):
    return {name: p.grad if p.grad is None else p.grad.to_dense() for name, p in model.named_parameters()}


def full_batch(model, samples):
    """The mean loss and its gradients, by one plain backward pass of a copy."""
    model = copy.deepcopy(model)
    model.zero_grad()
    model.neck.most = float("inf")
    batch = collate(samples)
    loss = cross_entropy(model(batch["ids"]).flatten(0, 1), batch["labels"].flatten())
    loss.backward()
    return loss.detach(), gradients(model)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-7)
