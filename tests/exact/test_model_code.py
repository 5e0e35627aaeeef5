"""Model code that stand-ins could get wrong. It must match the loop, and say so where it is no batch."""

import contextlib
import functools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.exact.loop import assert_exact, draw, exact, torch

nn, F = torch.nn, torch.nn.functional
BATCHES = [
    [(2, 6, 6), (2, 9, 7), (2, 6, 11)],
    [(2, 12, 5), (2, 4, 4), (2, 7, 10), (2, 12, 5)],
    [(2, 8, 8), (2, 8, 8)],
    [(2, 5, 9)],
    [(2, 1, 3), (2, 3, 1), (2, 2, 2), (2, 1, 1)],
]


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.mean()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


@functools.lru_cache
def ramp(length):
    return torch.arange(length) / length


def guarded(x):
    try:
        return x.view(1, 2, -1, 3).sum(2).sum()
    except RuntimeError:
        return -x.sum()


def swallows(x):
    with contextlib.suppress(Exception):
        x = x * math.sqrt(x.shape[2])
    return x


def write_through(view):
    def model(x):
        y = x * 1
        view(y).mul_(3)
        return y + 1

    return model


def write_behind(view):
    def model(x):
        y = x * 1
        seen = view(y)
        y += y.mean()
        return seen * 1

    return model


def canvas(x):
    board = torch.zeros(2, 16, 16)
    board[:, : x.shape[2], : x.shape[3]] = x[0]
    return board.cumsum(1)


def view_of_a_canvas(x):
    board = torch.zeros(2, 16)
    row = board[0]
    board += x.mean()
    return row * 1


def overwrites_input(x):
    x += 1
    return F.conv2d(x, torch.ones(1, 2, 3, 3), padding=1)


def refilled(x):
    y = x * 1
    first = y.sum()
    y += 1
    return first, y.sum(), y.amax()


def halving(x):
    while x.shape[3] > 2:
        x = F.avg_pool2d(x, (1, 2))
    return x.sum()


def without_gradients(x):
    with torch.no_grad():
        scale = x.abs().sum()
    return x / scale + x.abs().sum()


def clipped_unseen(x):
    y = (x * 2).flatten(2)
    with torch.no_grad():
        y.clamp_(max=1)
    return y.square()


def elsewhere(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: x.detach().mean()).result() + x


def into(x):
    out = torch.empty_like(x)
    torch.add(x.detach(), 1, out=out)
    return out.sum()


def hooked(x):
    y = x * 1
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient / gradient.norm())
    return y


VIEWS = {
    "slice": lambda y: y[..., : y.shape[3] // 2 + 1],
    "tail": lambda y: y[..., -1],
    "flat": lambda y: y.view(-1)[::2],
    "transposed": lambda y: y.mT,
    "corner": lambda y: y[0, 1, 0],
    "diagonal": lambda y: y.diagonal(0, 2, 3),
    "detached": lambda y: y.detach()[:, 0],
}
BATCHED = {
    "size arithmetic": lambda x: (
        x * (x.shape[2] * x.shape[3]) / x.numel() + x.size(-1) % 3 - math.ceil(x.size(2) / 3)
    ),
    "view by sizes": lambda x: x.view(x.shape[0], 2, x.shape[2] * x.shape[3]).softmax(-1).view(x.shape),
    "size in the output": lambda x: (x.shape[2], x.shape[3] / 2, x.ndim, len(x)),
    "branch on parity": lambda x: x + 1 if x.shape[2] % 2 else x.flip(3),
    "branch on shape": lambda x: x * 2 if x.shape[2:] == (6, 6) else x,
    "branch on aspect": lambda x: (x.mT if x.shape[2] > x.shape[3] else x).cumsum(2),
    "max of sizes": lambda x: F.pad(
        x, (0, max(x.shape[2:]) - x.shape[3], 0, max(x.shape[2:]) - x.shape[2]), value=1
    ),
    "loop on a size": halving,
    "statistics over the batch axis": lambda x: x - x.mean(0) + x.std() if x.numel() > 2 else x,
    "folds the batch axis": lambda x: x.reshape(-1, x.shape[3]).softmax(0),
    "loops over the batch": lambda x: torch.stack([one - one.mean() for one in x]),
    "batch_norm as instance norm": lambda x: F.batch_norm(
        torch.cat([x, x.square() + 1], 2), None, None, training=True
    ),
    "broadcasts one ragged axis": lambda x: x[:, :, :1] + x[..., :1] * x,
    "writes into a constant": canvas,
    "overwrites its input": overwrites_input,
    "reads, writes and reads": refilled,
    "no_grad inside": without_gradients,
    "constant output": lambda x: {
        "table": torch.arange(3.0),
        "name": "a",
        "none": None,
        "x": [x, (x.sum(),)],
    },
    "int and float": lambda x: x[..., : int(x.shape[3] * 0.7) + 1] * int(-x.shape[2] / 4) / float(x.shape[2]),
    "len": lambda x: x * len(x[0, 0]) + len([1, 2]),
    "integer item": lambda x: x * int((x > 0).sum()) + torch.arange((x > 0).sum().item() + 1).sum(),
    "isinstance": lambda x: x * isinstance(x.shape[2], int) * torch.is_tensor(x),
    "log of padding": lambda x: (x.abs().log() / x.square().sqrt()).tanh().mean(),
}
ANYHOW = {
    "range": lambda x: sum(x[..., t] * t for t in range(x.shape[3])),
    "int by another name": lambda x, whole=int: x * whole(x.shape[2] * 0.5),
    "math": lambda x: x / math.sqrt(x.shape[3]) + math.log(x.shape[2]),
    "numpy of sizes": lambda x: x * float(np.prod(x.shape[2:])) + np.sqrt(x.shape[2]),
    "iterates": lambda x: torch.stack([row.sum() for row in x[0, 0]]),
    "size as text": lambda x: x * len(f"{x.shape[2]}{x.shape[3]}"),
    "size as a key": lambda x: x * {6: 2, 12: 3}.get(x.shape[2], 1),
    "size in a set": lambda x: x * (x.shape[2] in {6, 7}),
    "indexes a list": lambda x: x * [*range(20)][x.shape[2]],
    "type of a size": lambda x: x * 2 if type(x.shape[2]) in (int, float) else x,
    "Size.numel": lambda x: x / x.shape[2:].numel(),
    "cached by size": lambda x: x * ramp(x.shape[3]),
    "strides": lambda x: x * x.contiguous().stride(1),
    "as_strided": lambda x: x.contiguous().as_strided((2,), (1,)),
    "item": lambda x: x * x.detach().max().item(),
    "slices by an item": lambda x: x[..., : (x[0, 0, 0] > 0).sum().item() + 1],
    "tolist": lambda x: x * sum(x[0, :, 0, 0].tolist()),
    "numpy": lambda x: torch.from_numpy(np.sort(x.detach().numpy())),
    "branch on data": lambda x: x * 2 if x[0, 0, 0, 0] * 1000 % 2 > 1 else x - 1,
    "boolean mask": lambda x: x[x > 0].square().sum() + x,
    "sometimes empty": lambda x: x[x > 2.2],
    "nonzero": lambda x: (x > 0.5).nonzero().float().sum(0),
    "sort and median": lambda x: x.sort(3).values + x.median(),
    "fft": lambda x: torch.fft.rfft2(x).abs().cumsum(3),
    "stacks of windows": lambda x: F.unfold(x, 3, padding=1).softmax(-1),
    "pool indices": lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
    "flat argmax": lambda x: x.argmax(),
    "empty slices": lambda x: torch.cat([x[..., 3:], x[..., :3]], 3),
    "slices past the end": lambda x: x[:, :, -8:7].sum() + x[..., 5:-2].sum(),
    "squeezes ragged axes": lambda x: x.squeeze().sum(-1),
    "custom gradient": lambda x: Twice.apply(x * 1).square(),
    "gradient hook": hooked,
    "catches an error": guarded,
    "swallows every error": swallows,
    "writes without gradients": clipped_unseen,
    "another thread": elsewhere,
    "out=": into,
    "in-place transpose": lambda x: (x * 1).transpose_(2, 3).cumsum(3),
    "assigns data": lambda x: (setattr(y := x.detach() * 1, "data", y.flip(3)), y)[1],
    "view of a constant": view_of_a_canvas,
    "vmap": lambda x: torch.vmap(lambda row: row.softmax(0))(x[0, 0]),
    "checkpoint": lambda x: torch.utils.checkpoint.checkpoint(lambda y: y.softmax(3), x, use_reentrant=False),
    "distribution": lambda x: torch.distributions.Normal(x, 1.0).log_prob(x.mean()),
    **{f"writes through a {name} view": write_through(view) for name, view in VIEWS.items()},
    **{f"writes behind a {name} view": write_behind(view) for name, view in VIEWS.items()},
}


def check_batches(model, strict):
    fast = exact(model, strict=strict)
    for grad in (True, False):
        for seed, shapes in enumerate(BATCHES):
            assert_exact(model, draw(shapes, seed), fast=fast, grad=grad, extra=seed % 2)
    return fast


@pytest.mark.parametrize("name", BATCHED)
def test_code_that_stays_batched(name):
    check_batches(BATCHED[name], strict=True)


@pytest.mark.parametrize("name", ANYHOW)
def test_code_that_may_fall_back(name):
    check_batches(ANYHOW[name], strict=False)


class Inside(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_a_stand_in_has_the_type_of_the_real_thing():
    def model(x):
        is_plain = (
            type(x) is torch.Tensor and isinstance(x.shape[2], int) and isinstance(x.shape[2] / 2, float)
        )
        return x * (2 if is_plain else 3)

    assert_exact(model, draw([(2, 5), (2, 9)]))
