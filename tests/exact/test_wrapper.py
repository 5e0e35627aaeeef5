"""What `exact` promises around the arithmetic: calls, outputs, errors and training."""

import copy
import inspect
import pickle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import anybatch as ab
from anybatch.torch import register_rule
from tests.exact.loop import assert_close, assert_exact, disturb, draw, exact, loss_of, pad, torch

nn, F = torch.nn, torch.nn.functional
SHAPES = [(3, 17, 9), (3, 6, 21), (3, 11, 11)]


def net(*tail):
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(3, 4, 3, 2, 1),
        nn.BatchNorm2d(4),
        nn.ReLU(True),
        nn.MaxPool2d(3, 1, 1),
        nn.Conv2d(4, 4, 3, 1, 1),
    )
    return disturb(nn.Sequential(*layers, *tail)).eval()


class Median(nn.Module):
    """An operation without a rule."""

    def forward(self, x):
        return x - x.median()


def classifier():
    return net(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5))


def test_outputs_are_padded_with_zeros_and_come_with_sizes_that_uncollate_takes():
    model, samples = net(), draw(SHAPES)
    batch, sizes = ab.Collate({"image": ab.Pad(axes=(1, 2), multiple_of=8)}, with_sizes=True)(
        [{"image": x} for x in samples]
    )
    with torch.no_grad():
        output, found = exact(model, with_sizes=True)(batch["image"], sizes["image"])
        expected = [model(x[None])[0] for x in samples]
        assert output.shape == model(batch["image"]).shape
    for a, b in zip(ab.uncollate(output, found), expected, strict=True):
        assert_close(a, b)
    assert output.count_nonzero() == sum(x.numel() for x in expected)


class Pair(NamedTuple):
    scores: object
    loss: object


def pairing(image, tokens, scale=1.0):
    return {
        "pair": Pair(image.mean((2, 3))[:, None] * tokens[..., None] * scale, image.sum() + tokens.sum()),
        "tag": "a",
    }


CALLS = {
    "tuple": lambda a, b, sa, sb: exact(pairing)(a, b, (sa, sb)),
    "lists and arrays": lambda a, b, sa, sb: exact(pairing)(a, b, [sa.tolist(), sb.numpy()[:, 0]]),
    "positions": lambda a, b, sa, sb: exact(pairing)(a, b, 1.0, {"0": sa, 1: sb}),
    "keywords": lambda a, b, sa, sb: exact(pairing)(image=a, tokens=b, sizes={"image": sa, "tokens": sb}),
    "shared scalar": lambda a, b, sa, sb: exact(pairing)(a, b, (sa, sb), scale=torch.tensor(1.0)),
    "one dict": lambda a, b, sa, sb: exact(lambda d: pairing(d["a"], d["in"]["b"]))(
        {"a": a, "in": {"b": b}}, {"a": sa, "in.b": sb}
    ),
    "one tuple": lambda a, b, sa, sb: exact(lambda both: pairing(*both))((a, b), (sa, sb)),
}


@pytest.mark.parametrize("name", CALLS)
def test_several_inputs_and_nested_outputs(name):
    images, tokens = draw(SHAPES), draw([(2,), (5,), (1,)])
    (a, sa), (b, sb) = pad(images), pad(tokens)
    output = CALLS[name](a, b, sa, sb)
    expected = [pairing(x[None], t[None])["pair"] for x, t in zip(images, tokens)]
    assert output["tag"] == "a"
    assert_close(output["pair"].scores, pad([one.scores[0] for one in expected], 0)[0])
    assert_close(output["pair"].loss, torch.stack([one.loss for one in expected]))


def test_other_arguments_are_read_on_every_call():
    fast, (batch, sizes) = (
        exact(lambda x, gain, shift: x.sum() * gain + shift, strict=True),
        pad(draw(SHAPES), 0),
    )
    for gain, shift in [(1, 0.0), (2, 0.0), (2, 5.0)]:
        assert_close(fast(batch, gain, torch.tensor(shift), (sizes,)), batch.sum((1, 2, 3)) * gain + shift)


def test_inputs_of_one_size_combine_and_inputs_of_two_raise():
    fast = assert_exact(torch.add, draw(SHAPES), draw(SHAPES, 1))
    (a, sa), (b, sb) = pad(draw(SHAPES)), pad(draw([*SHAPES[:2], (3, 11, 10)]))
    with pytest.raises(ab.BatchError, match="batch item 2"):
        fast(a, b, (sa, sb))


def test_the_batch_axis_stays_where_the_model_puts_it():
    model = nn.LSTM(3, 4, batch_first=True)
    _, (state, _) = exact(model, strict=True)(*pad(draw([(5, 3), (2, 3), (4, 3)])))
    assert state.shape == (1, 3, 4)


def test_outputs_that_make_no_batch_name_the_way_out():
    fast, arguments = exact(lambda x: x.sum() if x.shape[2] > 7 else [x]), pad(draw(SHAPES))
    with pytest.raises(
        ab.BatchError, match=r"batch items 0 and 1 have different structures(.|\n)*per_sample"
    ):
        fast(*arguments)
    assert [type(output) for output in fast.per_sample(*arguments)] == [torch.Tensor, list, torch.Tensor]


def test_the_model_and_the_batch_are_untouched():
    model, (batch, sizes) = net(), pad(draw(SHAPES), 9)
    before, kept = pickle.dumps(model.state_dict()), batch.clone()
    attributes, random = [dict(vars(module)) for module in model.modules()], torch.get_rng_state()
    fast = exact(model)
    fast(batch, sizes)
    assert torch.equal(batch, kept)
    assert torch.equal(torch.get_rng_state(), random)
    assert [vars(module) for module in model.modules()] == attributes
    assert list(fast.named_parameters()) == list(model.named_parameters())
    torch.testing.assert_close(fast.state_dict(), pickle.loads(before), rtol=0, atol=0)


def test_the_wrapper_loads_converts_and_copies_like_the_model():
    model, samples = net(), draw(SHAPES)
    fast = assert_exact(model, samples)
    fast.load_state_dict(disturb(net(), 3).state_dict())
    nn.Sequential(fast).load_state_dict(nn.Sequential(disturb(net(), 4)).state_dict())
    assert_exact(disturb(net(), 4).requires_grad_(False), samples, fast=fast)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        disturb(twin, 5)
        assert_exact(disturb(net(), 5).requires_grad_(False), samples, fast=twin)
    assert_exact(model, [x.double() for x in samples], fast=fast.double(), tolerance=1e-10)
    assert fast.train().training
    assert model[1].training


def test_the_wrapper_is_the_model_apart_from_the_call():
    class Scaled(nn.Sequential):
        gain = 1

        def forward(self, x, shift=0):
            return super().forward(x) * self.gain + shift

        def doubled(self):
            return self.gain * 2

    model = Scaled(nn.Conv2d(3, 2, 1), nn.Tanh())
    fast = assert_exact(model, draw(SHAPES))
    fast.gain, fast.extra = 3, nn.Linear(1, 1)
    assert (model.gain, fast.doubled(), len(fast), fast[0], model.extra) == (3, 6, 3, model[0], fast.extra)
    del fast.extra
    assert_exact(model, draw(SHAPES), fast=fast)
    assert isinstance(fast, Scaled)
    assert list(inspect.signature(fast.forward).parameters) == ["x", "shift", "sizes"]
    model.eval()
    assert not fast.training
    del fast[1]
    model.append(nn.Conv2d(2, 2, 1))
    assert list(nn.Sequential(fast).parameters()) == list(model.parameters())


def test_a_wrapper_that_the_first_release_pickled_still_runs():
    fast = torch.load(Path(__file__).parent / "stored" / "wrapper-0.1.0.pt", weights_only=False)
    samples = draw([(2, 4), (2, 7)])
    output, sizes = fast(*pad(samples))
    assert_close(output[:1, :, :4], fast[0](samples[0][None]))
    assert sizes[""].tolist() == [[2, 4], [2, 7]]


@pytest.mark.parametrize("how", ["sum", "mean"])
def test_the_losses_of_the_samples_become_one_when_asked(how):
    model, arguments = lambda x: {"loss": x.square().mean(), "y": x}, pad(draw(SHAPES))
    each = exact(model)(*arguments)["loss"]
    assert each.shape == (3,)
    assert_close(exact(model, loss=how)(*arguments)["loss"], getattr(each, how)())
    with pytest.raises(ab.BatchError, match="returns a tuple"):
        exact(lambda x: (x.sum(), x), loss=how)(*arguments)


@pytest.mark.parametrize("count", [7, torch.tensor(7)])
@pytest.mark.parametrize("plainly", [False, True])
@pytest.mark.filterwarnings("ignore::anybatch.BatchWarning")
def test_a_trainers_count_of_items_gets_one_loss(plainly, count):
    def model(x, divides, num_items_in_batch):
        total = x.square().sum() * (not plainly or x.data_ptr() > 0)
        return {"loss": total / num_items_in_batch.to(total) + 5 if divides else total}

    totals, (batch, sizes) = torch.stack([x.square().sum() for x in draw(SHAPES)]), pad(draw(SHAPES))
    for divides, expected in [(True, totals.sum() / 7 + 5), (False, totals.mean())]:
        assert_close(exact(model)(batch, divides, (sizes, None), num_items_in_batch=count)["loss"], expected)


def test_a_mean_cross_entropy_is_weighted_by_each_samples_labels():
    def model(x, labels, **_):
        return {"loss": F.cross_entropy(x[0], labels[0])}

    scores, labels = draw([(3, 4), (2, 4), (5, 4)]), [[1, -100, 2], [-100, -100], [0, 1, 2, 3, 0]]
    (x, sizes), (y, lengths) = pad(scores), pad([torch.tensor(own) for own in labels])
    found = exact(model)(x=x, labels=y, num_items_in_batch=7, sizes={"x": sizes, "labels": lengths})["loss"]
    assert_close(found, F.cross_entropy(torch.cat(scores), torch.tensor([n for own in labels for n in own])))


def test_a_model_may_ask_for_the_gradient_of_its_input():
    def model(x):
        y = x[:, None].detach()
        y.requires_grad = True
        return y * 2

    assert exact(model, strict=True)(*pad(draw(SHAPES))).requires_grad


def test_a_result_of_per_sample_can_be_edited_in_place():
    model, samples = net(), draw(SHAPES)
    outputs = exact(model).per_sample(*pad(samples))
    loss = outputs[1].square().sum()
    outputs[0] *= 2
    expected = model(samples[1][None]).square().sum() + model(samples[0][None]).sum() * 2
    assert_close(
        *(torch.autograd.grad(total, model[0].weight)[0] for total in (loss + outputs[0].sum(), expected))
    )


def test_a_part_that_is_compiled_already_runs_on_the_batch():
    double = torch.compile(lambda x: x * 2 - x.mean(), backend="eager")
    assert_exact(lambda x: double(x).softmax(3), draw(SHAPES), grad=False)


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_poisoned_sample_reaches_no_other_output_or_input_gradient(poison):
    model, samples = (
        net(nn.GroupNorm(2, 4), nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.Softmax(3)),
        draw(SHAPES),
    )
    samples[1][0, 2, 3] = poison
    batch, sizes = pad(samples, poison)
    outputs = exact(model, strict=True).per_sample(batch.requires_grad_(), sizes)
    loss_of(outputs).backward()
    for row in (0, 2):
        x = samples[row].requires_grad_()
        loss_of(expected := model(x[None])).backward()
        assert_close(outputs[row], expected)
        assert_close(batch.grad[row], F.pad(x.grad, (0, 21 - x.shape[2], 0, 17 - x.shape[1])))


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
)
@pytest.mark.parametrize(
    "shapes", [SHAPES, [(3, 1, 1), (3, 2, 1)], [(3, 90, 100), (3, 70, 40)], [(3, 4, 5)] * 2]
)
def test_training_batch_norm_sees_the_real_elements_of_the_whole_batch(options, shapes):
    model = disturb(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4, **options), nn.Tanh()))
    twin, fast = copy.deepcopy(model), exact(model, strict=True)
    for seed in range(2):
        samples = [(x + 5).requires_grad_() for x in draw(shapes, seed)]
        batch, sizes = pad(samples, extra=1)
        found = fast.per_sample(batch.requires_grad_(), sizes)
        row = twin(torch.cat([x.flatten(1) for x in samples], 1)[None, :, None])
        expected = [y.reshape(a.shape) for y, a in zip(row.split([x[0].numel() for x in samples], 3), found)]
        (loss_of(found) + loss_of(expected)).backward()
        for a, b in zip(found, expected):
            assert_close(a, b, 1e-3)
        assert_close(batch.grad, pad([x.grad for x in samples], 0, 1)[0], 2e-3, floor=1)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    for a, b in zip(model.parameters(), twin.parameters()):
        assert_close(a.grad, b.grad, 2e-3, floor=10)


def test_training_batch_norm_over_tokens_in_the_batch_axis():
    norm, samples = disturb(nn.BatchNorm1d(3)), draw([(5, 3), (2, 3)])
    expected = copy.deepcopy(norm)(torch.cat(samples))
    assert_close(torch.cat(exact(lambda x: norm(x[0]), strict=True).per_sample(*pad(samples))), expected)


def test_a_fallback_warns_once_and_strict_raises():
    model, arguments = net(Median()), pad(draw(SHAPES))
    fast = exact(model)
    with pytest.warns(ab.BatchWarning, match="in '5' has no rule") as caught:
        fast(*arguments)
    fast(*arguments)
    assert len(caught) == len(fast.fallbacks) == 1
    assert caught[0].filename == __file__
    strict = exact(model, strict=True)
    for _ in range(2):
        with pytest.raises(ab.BatchError, match=r"in '5' has no rule(.|\n)*strict=False"):
            strict(*arguments)


def test_a_registered_rule_ends_the_fallback():
    @torch.library.custom_op("anybatch_tests::pairs", mutates_args=())
    def pairs(x: torch.Tensor, gain: float) -> torch.Tensor:
        return F.pad(x, (0, x.shape[-1] % 2)).unflatten(-1, (-1, 2)).sum(-1) * gain

    def model(x):
        return pairs(x + 1, 2.0).softmax(-1)

    fast = assert_exact(model, draw(SHAPES), strict=False, grad=False)
    assert fast.fallbacks
    register_rule(pairs, fill=0, shape=lambda shape, gain: (*shape[:-1], (shape[-1] + 1) // 2))
    assert not assert_exact(model, draw(SHAPES), fast=fast, grad=False).fallbacks


def test_a_wrong_rule_is_caught():
    @torch.overrides.wrap_torch_function(lambda x: (x,))
    def centre(x):
        return x - x.mean(-1, keepdim=True)

    register_rule(centre)
    (note,) = assert_exact(centre, draw(SHAPES), strict=False).fallbacks
    assert "another result in the batch than alone" in note


BAD_SIZES = {
    r"batch item 1: \(3, 18, 21\)": [(3, 17, 9), (3, 18, 21), (3, 1, 1)],
    r"batch item 2: \(3, -1, 1\)": [(3, 17, 9), (3, 6, 21), (3, -1, 1)],
    r"need shape \(3, 3\).*have shape \(3, 2\)": [(17, 9), (6, 21), (11, 11)],
    r"need shape \(3, 3\).*have shape \(2, 3\)": SHAPES[:2],
    "table of integers": np.array(SHAPES) / 2,
    "table of integers, not .*3, 17": [(3, 17), (3, 6, 21), 4],
    "entry for 'image', but no input is there": {"image": SHAPES},
    "needs the sizes": None,
}


@pytest.mark.parametrize("message", BAD_SIZES)
def test_sizes_that_do_not_fit_are_refused(message):
    with pytest.raises(ab.BatchError, match=message):
        exact(net())(pad(draw(SHAPES))[0], BAD_SIZES[message])


def test_other_mistakes_are_named():
    batch, sizes = pad(draw(SHAPES))
    for message, call in {
        "needs the sizes": lambda: exact(net())(batch),
        "whose sizes these are": lambda: exact(torch.add)(batch, batch, sizes),
        r"argument '1' has shape \(21,\) in a batch of 3": lambda: exact(torch.add)(
            batch, torch.ones(21), (sizes, None)
        ),
        "Did you mean 'image'": lambda: exact(len)({"image": batch}, {"images": sizes}),
    }.items():
        with pytest.raises(ab.BatchError, match=message):
            call()
    with pytest.raises(TypeError, match="takes a model"):
        exact(nn.ReLU)


TOO_SMALL = {
    "convolution": nn.Conv2d(3, 2, 4),
    "pooling": nn.MaxPool2d(4),
    "reflection": nn.ReflectionPad2d(3),
    "index": lambda x: x[..., 3],
    "index tensor": lambda x: x[..., torch.tensor([3])],
    "top k": lambda x: x.topk(4).values,
}


@pytest.mark.filterwarnings("ignore::anybatch.BatchWarning")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", TOO_SMALL)
def test_a_sample_too_small_raises_with_its_position(name, strict):
    model, samples = TOO_SMALL[name], draw([(3, 4, 4), (3, 17, 3), (3, 11, 11)])
    with pytest.raises((RuntimeError, IndexError)) as alone:
        model(samples[1][None])
    fast = exact(model, strict=strict)
    for _ in range(2):
        with pytest.raises(alone.type, match=r"batch item 1, of shape \(3, 17, 3\)") as error:
            fast(*pad(samples))
        assert str(alone.value) in str(error.value)
        assert not assert_exact(model, draw(SHAPES), fast=fast).fallbacks


def test_an_empty_sample_is_padded():
    assert_exact(lambda x: F.pad(x, (1, 1), value=3).double(), draw([(2, 0, 3), (2, 0, 5)]))


def test_an_empty_sample_runs_as_it_would_alone():
    assert_exact(lambda x: x.sum(2) + 1, draw([(2, 0), (2, 3), (2, 5)]), strict=False)


@pytest.mark.filterwarnings("ignore::anybatch.BatchWarning")
def test_the_gradient_of_an_empty_sample_passes_through_complex_views():
    def model(x):
        parts = torch.view_as_real(torch.view_as_complex(torch.stack([x, x], -1)) * 1j)
        parts += x.shape[-1]
        return parts

    batch, sizes = pad(draw([(1, 2), (1, 0)]))
    (gradient,) = torch.autograd.grad(exact(model)(batch.requires_grad_(), sizes)[..., 1].sum(), batch)
    assert gradient.tolist() == [[[1, 1]], [[0, 0]]]


def test_two_inputs_that_are_empty_in_every_sample():
    samples = draw([(2, 0), (3, 0)])
    assert_exact(lambda x, y: x + y, samples, samples)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_padding_that_is_written_by_bits_has_first_and_second_derivatives(dtype):
    def model(x):
        return F.max_pool2d(x.sin(), 3, 1, 1).square().flip(3)

    samples = draw([(8, 30, 21), (8, 17, 40)], dtype=dtype)
    fast = assert_exact(model, samples, grad=dtype != torch.bfloat16)
    if dtype == torch.float64:
        batch, sizes = pad(samples)
        found = []
        for x, run in [(batch, lambda x: fast(x, sizes)), (samples[0][None], model)]:
            (slope,) = torch.autograd.grad(run(x.requires_grad_()).sum(), x, create_graph=True)
            found.append(torch.autograd.grad(slope.square().sum(), x)[0][0, :, :30, :21])
        assert_close(*found)
