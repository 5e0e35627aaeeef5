"""`accumulate` gives every leaf what one backward pass of the overall mean would give it."""

import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.overrides import has_torch_function
from torch.utils.checkpoint import checkpoint

from anybatch.torch import accumulate
from tests.memory.models import Bottleneck, cuda, exhaust_memory

SIZES = [1, 3, 9]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


def leaf(*shape, device="cpu"):
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.rand(shape, generator=generator) + 0.5).to(device).requires_grad_()


class Recompute(torch.autograd.Function):
    """Checkpointing as reversible layers write it, with nothing of `torch.utils.checkpoint`."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach()
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(gradient)
        return None, x.grad


def reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


CALLS = {
    "plain": lambda function, x: function(x),
    "checkpoint": lambda function, x: checkpoint(function, x, use_reentrant=False),
    "reentrant": reentrant,
    "own function": Recompute.apply,
    "nested": lambda function, x: reentrant(lambda y: Recompute.apply(function, y * 1), x),
}


def compare_with_one_pass(sizes, most, where, call, earlier, late_from, device="cpu"):
    """`late` is used from sample `late_from` on, so that earlier micro-batches do not reach it."""
    torch.manual_seed(0)
    model, neck, total = nn.Linear(2, 2).to(device), Bottleneck(), sum(sizes)
    temperature, late = leaf(device=device), leaf(2, device=device)
    inputs = [leaf(size, 2, device=device) for size in sizes]
    batches = [{"x": x, "id": ids} for x, ids in zip(inputs, torch.arange(total, device=device).split(sizes))]

    def summed(batch, call):
        def head(hidden):
            is_late = batch["id"][:, None] >= late_from
            if is_late.any():
                hidden = hidden + late * is_late
            return hidden / temperature

        return call(head, neck(model(batch["x"]))).square().sum()

    leaves = [*model.parameters(), temperature, late, *inputs]
    mean = sum(summed(batch, CALLS["plain"]) for batch in batches) / total
    expected = list(torch.autograd.grad(mean, leaves, allow_unused=True))
    if earlier is not None:
        for at, tensor in enumerate(leaves):
            tensor.grad = torch.full_like(tensor, earlier)
            expected[at] = tensor.grad + (0 if expected[at] is None else expected[at])
    neck.most, neck.where = most, where
    loss = accumulate(model, batches, lambda batch: (summed(batch, CALLS[call]), len(batch["x"])))
    assert_close(loss, mean.detach())
    assert_close([tensor.grad for tensor in leaves], expected)


@settings(max_examples=40)
@given(
    sizes=st.lists(st.integers(1, 6), min_size=1, max_size=4),
    most=st.integers(1, 6),
    where=st.sampled_from(["forward", "backward"]),
    call=st.sampled_from(list(CALLS)),
    earlier=st.sampled_from([None, 0.0, 3.0]),
    late_from=st.integers(0, 8),
)
def test_a_leaf_gets_the_gradient_of_the_overall_mean(sizes, most, where, call, earlier, late_from):
    compare_with_one_pass(sizes, most, where, call, earlier, late_from)


@cuda
@pytest.mark.parametrize("call", CALLS)
def test_leaves_are_found_from_the_backward_thread_of_a_gpu(call):
    compare_with_one_pass(SIZES, 4, "backward", call, 3.0, 2, device="cuda")


def test_the_loss_may_be_a_leaf_itself():
    loss = leaf()
    accumulate(nn.Linear(1, 1), SIZES, lambda count: (loss, count))
    assert_close(loss.grad, torch.tensor(3 / 13))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("earlier", [None, 0.0, 3.0])
def test_a_failed_step_leaves_a_leafs_gradient_as_it_was(call, earlier):
    model, temperature = nn.Linear(2, 2), leaf()
    if earlier is not None:
        temperature.grad = torch.tensor(earlier)

    def loss_fn(batch):
        return CALLS[call](lambda y: y * temperature, model(batch["x"])).sum(), 2

    with pytest.raises(KeyError, match="x"):
        accumulate(model, [{"x": torch.ones(2, 2)}, {}], loss_fn)
    assert temperature.grad == earlier


def test_a_dense_gradient_is_added_to_an_earlier_sparse_one():
    table = leaf(3, 2)
    nn.functional.embedding(torch.tensor([1]), table, sparse=True).sum().backward()
    accumulate(nn.Linear(1, 1), [1, 3], lambda count: (table.sum(), count))
    assert_close(table.grad, torch.tensor([[0.5, 0.5], [1.5, 1.5], [0.5, 0.5]]))


def test_leaves_that_autograd_gives_one_gradient_are_kept_apart():
    first, second, inputs = leaf(4), leaf(4), torch.rand(13, 2, 2)

    def loss_fn(x):
        return ((first.view(2, 2) + second.view(2, 2)) * x).sum(), len(x)

    accumulate(nn.Linear(1, 1), inputs.split(SIZES), loss_fn)
    assert_close([first.grad, second.grad], [inputs.mean(0).flatten()] * 2)


def by_index(batch):
    return [batch[indices] for indices in torch.arange(len(batch)).chunk(2)]


@pytest.mark.parametrize("split", [None, by_index])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_gradients_reach_what_computed_the_inputs_through_splits_and_retries(where, split):
    encoder, model, neck, inputs = nn.Linear(2, 2), nn.Linear(2, 2), Bottleneck(), leaf(13, 2)
    leaves = [*encoder.parameters(), *model.parameters(), inputs]
    features = encoder(inputs).tanh()
    *expected, of_features = torch.autograd.grad(model(features).square().sum() / 13, [*leaves, features])
    batches = encoder(inputs).tanh().split(SIZES)
    batches[1].retain_grad()
    neck.most, neck.where = 4, where
    accumulate(model, batches, lambda x: (neck(model(x)).square().sum(), len(x)), split=split)
    assert neck.failures
    assert_close([tensor.grad for tensor in leaves], expected)
    assert_close(batches[1].grad, of_features[1:4])


def test_slices_of_a_leaf_do_not_make_the_graph_stay():
    model, losses = nn.Linear(2, 2), []

    def loss_fn(x):
        losses.append(model(x).square().sum())
        return losses[-1], len(x)

    accumulate(model, [leaf(5, 2)[1:]], loss_fn)
    with pytest.raises(RuntimeError, match="already been freed"):
        losses[0].backward()


def test_the_leaves_that_checkpointing_makes_of_activations_are_freed_at_once():
    model, recomputed, alive = nn.Linear(2, 2), [], []

    def block(x):
        if torch.is_grad_enabled():
            alive.extend(reference() is not None for reference in recomputed)
            recomputed.append(weakref.ref(x))
        return x.tanh()

    accumulate(
        model, [torch.ones(2, 2)] * 2, lambda x: (reentrant(block, reentrant(block, model(x))).sum(), 2)
    )
    assert alive == [False] * 6


def test_a_failed_pass_leaves_no_mode_behind():
    model, inputs = nn.Linear(2, 2), torch.ones(2, 2)

    def block(x):
        if torch.is_grad_enabled() and len(x) > 1:
            exhaust_memory()
        return x.tanh()

    expected = torch.autograd.grad(model(inputs).tanh().sum() / 2, model.weight)
    accumulate(model, [inputs], lambda x: (reentrant(block, model(x)).sum(), len(x)))
    assert_close(model.weight.grad, expected[0])
    assert not has_torch_function((inputs,))


@pytest.mark.filterwarnings(
    "ignore:The .grad attribute of a Tensor that is not a leaf"
)  # The tracer reads it.
def test_a_leaf_is_found_in_a_compiled_block_inside_a_checkpoint():
    model, temperature, inputs = nn.Linear(2, 2), leaf(), torch.rand(6, 2)
    block = torch.compile(lambda y: (y / temperature).tanh(), backend="aot_eager", fullgraph=True)
    expected = torch.autograd.grad((model(inputs) / temperature).tanh().sum() / 6, temperature)
    accumulate(model, inputs.split(2), lambda x: (reentrant(block, model(x)).sum(), len(x)))
    assert_close(temperature.grad, expected[0])


def test_watching_compiles_nothing_again():
    temperature, inputs = leaf(), torch.rand(2, 2)
    block = torch.compile(lambda x: (x / temperature).tanh(), backend="aot_eager")

    def loss_fn(x):
        return checkpoint(block, x, use_reentrant=False).sum(), len(x)

    expected = torch.autograd.grad(loss_fn(inputs)[0] / 2, temperature)
    with torch.compiler.set_stance("fail_on_recompile"):
        accumulate(nn.Linear(1, 1), [inputs] * 3, loss_fn)
    assert_close(temperature.grad, expected[0])
