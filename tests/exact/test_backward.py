"""Derivatives other than a plain backward pass, and what a program may overwrite before one."""

import copy

import pytest

from anybatch import BatchWarning
from tests.exact.loop import assert_close, assert_exact, draw, exact, loss_of, pad, torch

from torch.autograd import forward_ad  # isort: skip
from torch.func import functional_call  # isort: skip
from torch.utils.checkpoint import checkpoint  # isort: skip

nn, F = torch.nn, torch.nn.functional
# PyTorch scripts some functions when it first takes a forward derivative.
SCRIPT_IS_DEPRECATED = "ignore:.*torch.jit.script"
GRADCHECK_ON_2_6 = "ignore:Please use `torch.vmap` instead:FutureWarning"
SHAPES = [(4, 5), (4, 8), (4, 7)]
# Each takes a sample, and a [1, 4, 20] tensor that all samples share.
USES = {
    "masked_scatter": lambda x, table: x.masked_scatter(x > 0, table),
    "interpolate": lambda x, table: x + F.interpolate(table, x.shape[2], mode="linear"),
    "nearest": lambda x, table: x + F.interpolate(table, x.shape[2]),
    "slice": lambda x, table: x + table[..., -x.shape[2] :],
    "roll": lambda x, table: x + table[..., : x.shape[2]].roll(2, 2),
    "flip": lambda x, table: x + table[..., : x.shape[2]].flip(2),
    "circular": lambda x, table: F.pad(table[..., : x.shape[2]], (1, 2), "circular"),
    "cat": lambda x, table: torch.cat([table[..., : x.shape[2]], x, table], 2),
    "sort": lambda x, table: x + table[..., : x.shape[2]].sort(2).values,
    "topk": lambda x, table: table[..., : x.shape[2]].topk(2, 2).values,
    "index_select": lambda x, table: table[:, : x.shape[1], : x.shape[2]].index_select(
        2, torch.arange(x.shape[2])
    ),
    "instance_norm": lambda x, table: F.instance_norm(x, weight=table[0, :, 0], bias=table[0, :, 1]),
    "instance_norm with statistics": lambda x, table: F.instance_norm(
        x, table[0, :, 0].detach(), table[0, :, 1].detach().abs(), table[0, :, 2], use_input_stats=False
    ),
}
# Empty samples run through vmap, whose `index_select` is a gather.
CASES = [*((name, SHAPES) for name in USES), ("index_select", [(0, 5), (4, 6), (0, 5)])]


@pytest.mark.parametrize(("name", "shapes"), CASES)
def test_a_shared_tensor_may_be_overwritten_after_its_use(name, shapes):
    (weight,) = draw([(1, 4, 20)], seed=1)
    weight.requires_grad_()

    def model(x):
        table = weight.clone()
        result = USES[name](x, table)
        table += 1
        return result

    samples = draw(shapes)
    batch, sizes = pad(samples)
    found = exact(model, strict=True).per_sample(batch.requires_grad_(), sizes)
    expected = [model(x[None].requires_grad_()) for x in samples]
    assert_close(*(torch.autograd.grad(loss_of(outputs), weight)[0] for outputs in (found, expected)))


@pytest.mark.filterwarnings(SCRIPT_IS_DEPRECATED, GRADCHECK_ON_2_6)
def test_a_gathering_kernel_has_every_kind_of_derivative():
    batch, sizes = pad(draw(SHAPES, dtype=torch.float64), fill=0)
    fast = exact(lambda x: F.pad(x, (1, 2), "circular").sin(), strict=True)

    def function(x):
        return fast(x, sizes)

    assert torch.autograd.gradcheck(function, batch.requires_grad_(), fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, batch, fast_mode=True)
    direction = batch.detach().cos()
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(function(forward_ad.make_dual(batch, direction))).tangent
    assert_close(found, torch.autograd.functional.jvp(function, batch, direction)[1])


# Each takes a function of the weights and the batch, and then those two.
TRANSFORMS = {
    "grad": lambda f, weights, x: torch.func.grad(lambda x: f(weights, x).sum())(x),
    "grad of weights": lambda f, weights, x: torch.func.grad(lambda w: f(w, x).sum())(weights)["0.weight"],
    "jvp": lambda f, weights, x: torch.func.jvp(lambda x: f(weights, x), (x,), (x.cos(),))[1],
    "hessian": lambda f, weights, x: torch.func.hessian(lambda x: f(weights, x).sum())(x),
    "vmap": lambda f, weights, x: torch.func.vmap(lambda x: f(weights, x))(torch.stack([x, 2 * x])),
}


@pytest.mark.filterwarnings(SCRIPT_IS_DEPRECATED)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_of_torch_func_gives_the_loops_result(name):
    model = nn.Sequential(nn.Conv1d(4, 3, 3, padding=1), nn.Tanh(), nn.AdaptiveAvgPool1d(1))
    fast, weights = exact(model), dict(model.named_parameters())
    batch, sizes = pad(draw(SHAPES), fill=9)

    def batched(weights, x):
        return functional_call(fast, weights, (x, sizes))

    def loop(weights, x):
        samples = [row[None, :, :length] for row, (_, length) in zip(x, SHAPES)]
        return torch.cat([functional_call(model, weights, sample) for sample in samples])

    # Just after a seed is set, a call moves the generator on, which a transform does not allow.
    torch.manual_seed(0)
    with pytest.warns(BatchWarning, match="inside a transform of torch.func"):
        found = TRANSFORMS[name](batched, weights, batch)
    assert_close(found, TRANSFORMS[name](loop, weights, batch))
    fast(batch, sizes)
    assert not fast.fallbacks


@pytest.mark.parametrize("seeded", [False, True])
def test_a_model_may_use_a_transform_itself(seeded):
    if seeded:
        torch.manual_seed(0)
    assert_exact(torch.func.grad(lambda x: x.sin().mean()), draw(SHAPES), strict=False)


# Large enough for padding to be filled by bitwise operations.
LONG = [(4, 300), (4, 900), (4, 450)]


def convolutions():
    layers = [nn.Conv1d(4, 4, 3, padding=1), nn.Tanh(), nn.Conv1d(4, 4, 3, padding=1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1))


@pytest.mark.filterwarnings(SCRIPT_IS_DEPRECATED)
def test_the_tangents_of_weights_do_not_pass_through_the_padding():
    model, samples = convolutions(), draw(LONG)
    with forward_ad.dual_level():
        weights = {}
        for name, weight in model.named_parameters():
            weights[name] = forward_ad.make_dual(weight.detach(), torch.ones_like(weight))
        found = functional_call(exact(model, strict=True), weights, pad(samples))
        expected = torch.cat([functional_call(model, weights, x[None]) for x in samples])
        assert_close(*(forward_ad.unpack_dual(output).tangent for output in (found, expected)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_whole_call_may_be_checkpointed(reentrant):
    if not reentrant and torch.__version__ < "2.8":
        pytest.skip("PyTorch does not tell whose hooks are set")
    # A width of its own, so that these operations are first rehearsed inside the checkpoint.
    width = 23 + reentrant
    model = nn.Sequential(nn.Conv1d(4, width, 3, padding=1), nn.Tanh(), nn.Conv1d(width, 2, 3, padding=1))
    twin, samples = copy.deepcopy(model), draw(SHAPES)
    batch, sizes = pad(samples)
    output = checkpoint(exact(model, strict=True), batch.requires_grad_(), sizes, use_reentrant=reentrant)
    output.square().sum().backward()
    sum(twin(x[None]).square().sum() for x in samples).backward()
    assert_close(model[0].weight.grad, twin[0].weight.grad)
