import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from anybatch.torch import accumulate
from tests.memory.models import (
    Tagger,
    assert_same,
    collate,
    exhaust_memory,
    full_batch,
    gradients,
    sentences,
    token_loss,
)

SAMPLES = sentences([3, 9, 1, 4, 4, 12, 2, 7, 5, 6])
BATCHES = [collate(SAMPLES[:2]), collate(SAMPLES[2:9]), collate(SAMPLES[9:])]


@given(
    st.lists(st.lists(st.integers(1, 12), min_size=1, max_size=7), min_size=1, max_size=4),
    st.integers(1, 7),
    st.sampled_from(["forward", "backward"]),
    st.booleans(),
    st.booleans(),
)
def test_gradients_are_the_full_batchs_wherever_memory_runs_out(lengths, most, where, zeroed, sparse):
    groups = [sentences(group, seed) for seed, group in enumerate(lengths)]
    samples, model = [sample for group in groups for sample in group], Tagger(sparse)
    expected = full_batch(model, samples)
    if zeroed:
        model.head[0].weight.grad = torch.zeros(8, 8)
    model.neck.most, model.neck.where = most, where
    loss = accumulate(model, (collate(group) for group in groups), token_loss(model))
    assert_same((loss, gradients(model)), expected)
    assert model.seen == len(samples), "an abandoned pass stayed in a buffer"
    assert (model.neck.failures > 0) == (max(map(len, lengths)) > most)


def test_it_adds_to_earlier_gradients_as_backward_does():
    model = Tagger()
    _, once = full_batch(model, SAMPLES)
    model.neck.most = 2
    for _ in range(2):
        accumulate(model, BATCHES, token_loss(model))
    assert_same(gradients(model), {name: g if g is None else 2 * g for name, g in once.items()})


def test_the_shapes_that_ran_out_are_logged(caplog):
    model = Tagger()
    model.neck.most = 3
    accumulate(model, BATCHES, token_loss(model))
    assert caplog.messages == [
        "Out of memory in micro-batch 1 (ids (7, 12), labels (7, 12)). Going on with it in 2 parts.",
        "Out of memory in micro-batch 1, items 3 to 6 (ids (4, 12), labels (4, 12)). Going on with it in 2 parts.",
    ]


def test_activations_of_a_failed_pass_are_freed_before_the_next():
    model, activations, alive = nn.Linear(1, 1), [], []

    def loss_fn(batch):
        alive.extend(reference() is not None for reference in activations)
        hidden = model(batch).exp()
        if len(batch) > 1:
            activations.append(weakref.ref(hidden))
            exhaust_memory()
        return hidden.sum(), len(batch)

    accumulate(model, [torch.ones(2, 1)], loss_fn)
    assert alive == [False, False]


@pytest.mark.parametrize("before", [None, 0.0, 3.0])
def test_a_sample_that_cannot_fit_is_named_and_gradients_are_as_they_were(before):
    model = Tagger()
    for parameter in model.parameters():
        parameter.grad = None if before is None else torch.full_like(parameter, before)
    expected = {name: g if g is None else g.clone() for name, g in gradients(model).items()}
    batches = [collate([{**SAMPLES[at], "file": f"{at}.txt"} for at in run]) for run in ([0], [3, 4, 5, 6])]

    def loss_fn(batch):
        if "5.txt" in batch["file"]:
            exhaust_memory()
        return token_loss(model)(batch)

    with pytest.raises(torch.OutOfMemoryError, match=r"single sample: micro-batch 1, item 2 .*'5.txt'"):
        accumulate(model, batches, loss_fn)
    assert_same(gradients(model), expected)


class Opaque:
    def __init__(self, samples):
        self.samples = samples


def halves(batch):
    middle = len(batch.samples) // 2
    return [Opaque(part) for part in (batch.samples[:middle], batch.samples[middle:]) if part]


def test_a_batch_of_another_kind_is_refused_until_it_has_a_split():
    model = Tagger()
    model.neck.most = 2

    def loss_fn(batch):
        return token_loss(model)(collate(batch.samples))

    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)cannot be split safely.*split=lambda"):
        accumulate(model, [Opaque(SAMPLES)], loss_fn)
    loss = accumulate(model, [Opaque(SAMPLES)], loss_fn, split=halves)
    assert_same((loss, gradients(model)), full_batch(model, SAMPLES))


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    ("batch", "split"),
    [
        (Opaque([1]), halves),
        (Opaque([1]), lambda batch: [batch, batch]),
        ({"x": torch.ones(1, 3), "task": "tag"}, lambda b: [{**b, "x": b["x"][:0]}, b]),
    ],
)
def test_a_split_that_gets_nowhere_ends(batch, split):
    with pytest.raises(torch.OutOfMemoryError, match="single sample"):
        accumulate(Tagger(), [batch], lambda _: exhaust_memory(), split=split)


def test_other_errors_pass_through_untouched():
    calls = []
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        accumulate(Tagger(), BATCHES, lambda batch: calls.append(1) or torch.ones(2, 3) @ torch.ones(2, 3))
    assert calls == [1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_a_gradient_scaler(dtype):
    model, scaler = Tagger(), torch.amp.GradScaler("cpu", init_scale=2.0**12)
    optimizer, expected = torch.optim.SGD(model.parameters(), 0.1), full_batch(model, SAMPLES)
    model.neck.most = 2
    with torch.autocast("cpu", dtype):
        loss = accumulate(model, BATCHES, token_loss(model), scaler=scaler)
    scaler.unscale_(optimizer)
    torch.testing.assert_close((loss, gradients(model)), expected, rtol=0.02, atol=2e-3)
    before = model.embed.weight.clone()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**12
    assert not model.embed.weight.equal(before)


def test_many_tokens_do_not_overflow_half_precision():
    model, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu", init_scale=1024)
    with torch.autocast("cpu", torch.float16):
        accumulate(model, [torch.ones(5000, 1)] * 2, lambda x: (model(x).float().sum(), 5000), scaler=scaler)
    assert model.bias.grad.item() == pytest.approx(1024, rel=1e-2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_and_a_criterion_outside_the_model(reentrant):
    model, temperature = nn.Linear(2, 2), nn.Parameter(torch.tensor(0.5))
    inputs, trained = torch.randn(9, 2, requires_grad=True), [*model.parameters(), temperature]
    expected = torch.autograd.grad((model(inputs) * temperature).square().sum() / 9, trained)

    def loss_fn(x):
        return (checkpoint(model, x, use_reentrant=reentrant) * temperature).square().sum(), len(x)

    accumulate(model, [inputs[:1], inputs[1:]], loss_fn)
    assert_same([parameter.grad for parameter in trained], expected)


def test_no_targets_give_a_defined_result():
    model = Tagger()
    ignored = {**BATCHES[0], "labels": torch.full_like(BATCHES[0]["labels"], -100)}
    assert accumulate(model, [ignored], token_loss(model)) == 0
    assert not model.embed.weight.grad.any()
    assert accumulate(model, [], token_loss(model)) == 0

    def mean_times_count(batch):
        loss, count = token_loss(model)(batch)
        return loss / count * count, count

    loss = accumulate(model, [ignored, *BATCHES], mean_times_count)
    assert_same((loss, gradients(model)), full_batch(model, SAMPLES))


def test_an_image_without_boxes_adds_its_loss_and_no_count():
    model = nn.Linear(1, 1, bias=False)
    batches = [(torch.tensor([6.0]), 0), (torch.tensor([3.0]), 3)]
    accumulate(model, batches, lambda batch: (model(batch[0]), batch[1]))
    assert model.weight.grad == 3


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (lambda y: y.sum(), TypeError, r"must return \(summed loss, count\)"),
        (lambda y: (y, 2), TypeError, r"shape \(2, 1\). Return loss.sum\(\)"),
        (lambda y: (y.sum().item(), 2), TypeError, "not float"),
        (lambda y: (y.sum().detach(), 2), ValueError, "has no gradient"),
        (lambda y: (2, y.sum()), TypeError, "not int"),
        (lambda y: (y.sum(), -1), ValueError, "0 or more"),
        (lambda y: (y.sum(), None), ValueError, "0 or more"),
        (lambda y: (y.sum(), float("nan")), ValueError, "0 or more"),
        (lambda y: (y.sum(), torch.ones(2)), ValueError, "one number"),
    ],
)
def test_a_wrong_loss_function_is_explained(result, error, message):
    model = nn.Linear(1, 1)
    with pytest.raises(error, match=message):
        accumulate(model, [torch.ones(2, 1)], lambda x: result(model(x)))


def test_misuse_is_explained():
    model = Tagger()
    with pytest.raises(TypeError, match=r"pass \[batch\]"):
        accumulate(model, BATCHES[0], token_loss(model))
    with torch.no_grad(), pytest.raises(RuntimeError, match="no_grad"):
        accumulate(model, BATCHES, token_loss(model))
