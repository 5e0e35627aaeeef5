"""Activation checkpointing, on every route."""

import copy
from contextlib import nullcontext

import pytest

from tests.exact.loop import assert_close, draw, exact, loss_of, pad, torch
from tests.exact.routes import LENGTHS, as_if_large, routes

from torch.nn.attention import SDPBackend, sdpa_kernel  # isort: skip
from torch.utils.checkpoint import checkpoint  # isort: skip
from benchmarks._ways import peak_bytes  # isort: skip

nn, F = torch.nn, torch.nn.functional


class Checkpointed(nn.Sequential):
    is_on = True

    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False) if self.is_on else block(x)
        return x


def kept_for_backward(function):
    """The bytes that a forward pass leaves allocated, beside its output."""
    outputs = []
    return peak_bytes(lambda: outputs.extend([function(), torch.empty(10**8, dtype=torch.uint8)])) - 10**8


@routes
@pytest.mark.skipif(torch.__version__ < "2.8", reason="PyTorch does not tell whose hooks are set")
@pytest.mark.parametrize("around", ["blocks", "call"])
def test_checkpointing_saves_memory_and_changes_no_result(route, around):
    def block():
        layers = nn.Conv1d(4, 64, 3, padding=1), nn.BatchNorm1d(64), nn.GELU(), nn.Conv1d(64, 4, 1)
        return nn.Sequential(*layers)

    model, (batch, sizes) = (
        Checkpointed(*(block() for _ in range(3))),
        pad(draw([(4, 9 * n) for n in LENGTHS])),
    )
    twin = copy.deepcopy(model)
    model.is_on, twin.is_on = around == "blocks", False
    ours, theirs = exact(model, strict=True, route=route), exact(twin, strict=True, route=route)

    def call():
        return ours(batch, sizes) if model.is_on else checkpoint(ours, batch, sizes, use_reentrant=False)

    for run in (call, lambda: theirs(batch, sizes)):
        loss_of([run()]).backward()
    gradients = [torch.cat([weight.grad.flatten() for weight in each.parameters()]) for each in (model, twin)]
    assert_close(*gradients)
    for found, expected in zip(model.buffers(), twin.buffers()):
        assert_close(found, expected)
    assert kept_for_backward(call) < 0.2 * kept_for_backward(lambda: theirs(batch, sizes))


@routes
def test_a_checkpoint_draws_the_same_dropout_again(route):
    model = Checkpointed(nn.Sequential(nn.Dropout(), nn.Linear(8, 8, bias=False)))
    batch, sizes = pad(draw([(length, 8) for length in LENGTHS]), fill=0)
    output = exact(model, strict=True, route=route)(batch.requires_grad_(), sizes)
    # The model is linear, given its dropout.
    assert_close((torch.autograd.grad(output.sum(), batch)[0] * batch).sum(), output.sum())


class Block(nn.Module):
    """A checkpointed function of the module and its input."""

    def __init__(self, function):
        super().__init__()
        self.function, self.is_on = function, True
        self.norm, self.shift = nn.BatchNorm1d(4), nn.Parameter(torch.rand(4, 1))
        with torch.inference_mode():
            self.table = torch.rand(4, 70_000)

    def forward(self, x):
        with torch.no_grad():
            self.shift.clamp_(0, 1)
        return (
            checkpoint(self.function, self, x, use_reentrant=False) if self.is_on else self.function(self, x)
        )


def with_a_chosen_kernel(module, x):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*[x.mT[:, None].contiguous()] * 3)


BLOCKS = {
    "chooses a kernel": with_a_chosen_kernel,
    "reads an edited weight": lambda module, x: (x + module.shift).sin(),
    "reads a table from inference mode": lambda module, x: (x + module.table[:, : x.shape[2]]).sin(),
    "reads what it has moved": lambda module, x: F.batch_norm(
        module.norm(x).sin(), module.norm.running_mean, module.norm.running_var
    ).sin(),
}


@routes
@pytest.mark.parametrize("name", BLOCKS)
def test_a_checkpoint_runs_again_as_it_first_ran(name, route):
    model, gradients = Block(BLOCKS[name]), []
    batch, sizes = pad(draw([(4, length) for length in LENGTHS]))
    for is_on in (False, True):
        model.is_on = is_on
        model.norm.reset_running_stats()
        fast = exact(model, strict=True, route=route)
        outputs = [fast(batch.requires_grad_(), sizes) for _ in range(1 + ("edited" in name))]
        gradients += torch.autograd.grad(loss_of(outputs), batch)
    assert_close(*gradients)


@routes
@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.filterwarnings("ignore:.*(performance drop|torch.vmap)")
def test_a_backward_pass_may_be_vectorised(route, is_large, is_checkpointed):
    layers = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.Sigmoid(), nn.Conv1d(4, 2, 3, padding=1)
    model, (batch, sizes) = Checkpointed(nn.Sequential(*layers)), pad(draw([(4, n) for n in LENGTHS]))
    model.is_on = is_checkpointed
    with as_if_large() if is_large else nullcontext():
        output = exact(model, strict=True, route=route)(batch.requires_grad_(), sizes)
        seeds = torch.randn(3, *output.shape)

        def pull(seed, **options):
            return torch.autograd.grad(output, batch, seed, retain_graph=True, **options)[0]

        expected = torch.stack([pull(seed) for seed in seeds])
        assert_close(pull(seeds, is_grads_batched=True), expected)
        assert_close(torch.vmap(pull)(seeds), expected)
