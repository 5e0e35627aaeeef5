"""Every route gives the loop's results, and the chosen one does little work on padding."""

import copy
import pickle
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest

from tests.exact.loop import assert_close, assert_exact, disturb, draw, exact, loss_of, pad, torch
from tests.exact.routes import ROUTES, as_if_large
from tests.support import need

from torch.autograd import forward_ad  # isort: skip
from torch.nn.attention import SDPBackend, sdpa_kernel  # isort: skip
from torch.utils.checkpoint import checkpoint  # isort: skip
from torch.utils.flop_counter import FlopCounterMode  # isort: skip
from anybatch._exact import tight_groups  # isort: skip
from anybatch.torch._exact._kernels import _packed_attention  # isort: skip
from benchmarks._models import Bert, UNet, conformer  # isort: skip
from benchmarks._ways import operators, peak_bytes, ways  # isort: skip

nn, F = torch.nn, torch.nn.functional
routes = pytest.mark.parametrize("route", ROUTES)
LENGTHS = (9, 30, 2, 30, 17, 1)
IMAGES = [(3, 17, 30), (3, 28, 9), (3, 17, 30), (3, 8, 8), (3, 26, 11)]


def tokens(lengths):
    return [
        torch.randint(50, (length,), generator=torch.Generator().manual_seed(length)) for length in lengths
    ]


def multiplications(function, *arguments):
    with torch.no_grad():
        # The first call also rehearses.
        function(*arguments)
        with FlopCounterMode(display=False) as counter:
            function(*arguments)
    return counter.get_total_flops()


class Gated(nn.Module):
    """Each position gets a vector of its sample's, and the positions of an image are flattened on the way."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 6), nn.Linear(6, 2)

    def forward(self, x):
        y = self.first(x.movedim(1, -1))
        y = y * y.mean((1, 2), keepdim=True).sigmoid()
        y = y + y.transpose(1, 2).flatten(1, 2).cumsum(1)[:, -1]
        return self.second(y.flatten(1, 2)), y.movedim(-1, 1).contiguous()


MODELS = {
    "encoder": lambda: (Bert(8, 2, 2, words=50), tokens(LENGTHS)),
    "conformer": lambda: (conformer(8, 1), draw([(length, 80) for length in LENGTHS])),
    "u-net": lambda: (UNet(2, 2, bilinear=True), draw(IMAGES)),
    "gated": lambda: (Gated(), draw(IMAGES)),
}


@routes
@pytest.mark.parametrize("name", MODELS)
def test_a_route_gives_the_loops_results(name, route):
    model, samples = MODELS[name]()
    for seed in range(3):
        with as_if_large(seed):
            fast = exact(disturb(model).eval(), strict=True, route=route)
            assert_exact(model, samples, fast=fast, extra=seed, grad=seed > 0)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, "scores", "keys", "shared"])
@pytest.mark.parametrize("seed", range(4))
def test_packed_attention_has_other_keys_than_queries(causal, mask, seed):
    def model(query, key):
        masks = {
            None: lambda: None,
            "scores": lambda: query[:, :1] @ key[:, :1].mT,
            "keys": lambda: (key[:, :1, None, :, 0] > -1).index_fill(-1, torch.tensor([0]), True),
            "shared": lambda: torch.arange(4.0).view(1, 4, 1, 1),
        }
        is_causal = causal and mask is None
        return F.scaled_dot_product_attention(
            query, key, key.sin(), masks[mask](), 0, is_causal, enable_gqa=True
        )

    queries, keys = (
        draw([(4, n, 3) for n in LENGTHS]),
        draw([(2, n, 3) for n in (4, 25, 3, 28, 1, 6)], seed=1),
    )
    with as_if_large(seed):
        assert_exact(model, queries, keys, fast=exact(model, strict=True, route="packed"))


@pytest.mark.skipif(torch.__version__ < "2.11", reason="needs varlen_attn with a scale")
@pytest.mark.parametrize(("dropout", "causal", "calls"), [(0, False, 1), (0, True, 1), (0.1, False, 0)])
def test_pytorchs_kernel_for_variable_lengths_accepts_our_call(dropout, causal, calls):
    """On the meta device, where it checks its arguments. tests/gpu compares the values."""

    def model(x):
        return F.scaled_dot_product_attention(x, x[:, :2], x[:, :2], None, dropout, causal, enable_gqa=True)

    batch = torch.empty(3, 4, 9, 16, dtype=torch.bfloat16, device="meta", requires_grad=True)
    fast, sizes = exact(model, strict=True, route="packed"), [(4, length, 16) for length in (9, 2, 5)]
    with patch.object(_packed_attention, "_has_flash_attention", lambda device: True):
        names = operators(lambda: fast(batch, sizes).sum().backward())
    assert (names.count("_varlen_attn"), names.count("_varlen_attn_backward")) == (calls, calls)
    assert batch.grad.shape == batch.shape


@routes
@pytest.mark.parametrize("name", MODELS)
def test_no_value_is_read_on_the_host(name, route):
    """A read would wait for a device. On the meta device it raises, and the call would fall back."""
    model, samples = MODELS[name]()
    batch, sizes = pad(samples)
    exact(model.to("meta"), strict=True, route=route)(batch.to("meta"), sizes)[0].sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_linear_layers_do_no_arithmetic_on_padding():
    model, samples = Bert(128, 2, 2, words=50).eval(), tokens([60, 5, 31, 8, 12, 47, 3, 20])
    needed = sum(multiplications(model, sample[None]) for sample in samples)
    assert multiplications(exact(model), *pad(samples)) <= 1.1 * needed
    assert multiplications(exact(model, route="padded"), *pad(samples)) > 2 * needed


@pytest.mark.parametrize("training", [False, True])
def test_a_large_image_among_small_ones_runs_apart_from_them(training):
    model, samples = UNet(16, 1).train(training), draw([(3, 20, 20 + n) for n in range(7)] + [(3, 150, 160)])
    needed = sum(multiplications(model, sample[None]) for sample in samples)
    assert multiplications(exact(model), *pad(samples)) <= 1.1 * needed


def test_padding_beyond_the_longest_sample_is_cut_off_and_put_back():
    model, samples = nn.Conv1d(64, 64, 9, padding=4), draw([(64, 50), (64, 49)])
    batch, sizes = pad(samples, extra=3000)
    assert multiplications(exact(model), batch, sizes) == multiplications(model, batch[..., :50])
    assert exact(model)(batch, sizes).shape == batch.shape


def test_a_batch_without_much_padding_stays_one_batch():
    model, samples = UNet(8, 2), draw([(3, 32, 40 - n % 2) for n in range(8)])
    counts = [
        operators(work).count("convolution") for work in map(ways(model, [samples]).get, ("exact", "plain"))
    ]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("seed", range(20))
def test_groups_hold_each_sample_once_and_cost_no_more_than_the_whole(seed):
    rng = np.random.default_rng(seed)
    lengths, fixed = rng.integers(1, 100, (rng.integers(1, 4), rng.integers(1, 40))), 10 ** rng.uniform(0, 5)

    def price(groups):
        return (fixed + groups.counts * groups.longest.prod(axis=0),) * 2

    groups = tight_groups(lengths, lengths, price)
    assert sorted(np.concatenate(groups)) == list(range(lengths.shape[1]))
    costs = [
        fixed + len(rows) * lengths[:, rows].max(axis=1).prod() for rows in (*groups, np.concatenate(groups))
    ]
    assert sum(costs[:-1]) <= costs[-1]


@routes
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("affine", [False, True])
def test_batch_norm_pools_its_statistics_over_the_groups(route, layout, affine):
    """To the second derivative, and for a mean that is large against the spread."""
    samples = [x.double().add(1e3).requires_grad_() for x in draw(IMAGES)]
    norm = disturb(nn.BatchNorm2d(3, affine=affine)).double()

    def derivatives(outputs, layer):
        leaves = [*samples, *layer.parameters()]
        slopes = torch.autograd.grad(loss_of([y.tanh() for y in outputs]), leaves, create_graph=True)
        return [*outputs, *slopes, *torch.autograd.grad(loss_of(slopes), leaves), *layer.buffers()]

    twin = copy.deepcopy(norm)
    lines = twin(torch.cat([x.flatten(1) for x in samples], 1)[None, :, None]).flatten(2)
    pieces = lines.split([x[0].numel() for x in samples], 2)
    expected = derivatives([piece.reshape(1, *x.shape) for piece, x in zip(pieces, samples)], twin)
    batch = torch.stack(
        [F.pad(x, (0, 30 - x.shape[2], 0, 28 - x.shape[1]), value=torch.nan) for x in samples]
    )
    with as_if_large():
        fast = exact(norm, strict=True, route=route)
        found = derivatives(fast.per_sample(batch.contiguous(memory_format=layout), IMAGES), norm)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 1e-9)


@routes
@pytest.mark.parametrize("heights", [(16, 16, 13, 14, 16), (9, 16, 16, 16, 16), (15, 16, 16, 16, 13)])
def test_padding_that_strides_remove_from_some_samples_or_from_all(route, heights):
    model = nn.Sequential()
    for _ in range(3):
        model.extend([nn.Conv2d(2, 2, 3, 2, 1), nn.BatchNorm2d(2), nn.ReLU(True)])
    disturb(model).double()
    samples = [x.double() for x in draw([(2, height, 9) for height in heights])]
    twin, expected = copy.deepcopy(model), [x[None] for x in samples]
    for convolve, norm in zip(twin[::3], twin[1::3]):
        maps = [convolve(x) for x in expected]
        expected = norm(torch.cat(maps, 2)).relu().split([x.shape[2] for x in maps], 2)
    with as_if_large():
        found = exact(model, strict=True, route=route).per_sample(*pad(samples))
        slopes = torch.autograd.grad(loss_of(found), model.parameters())
    wanted = torch.autograd.grad(loss_of(expected), twin.parameters())
    for ours, theirs in zip([*found, *slopes], [*expected, *wanted], strict=True):
        torch.testing.assert_close(ours, theirs)


@routes
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_route_carries_tangents(route):
    model, samples = Gated(), draw(IMAGES)
    batch, sizes = pad(samples)
    with as_if_large(), forward_ad.dual_level():
        found = exact(model, strict=True, route=route).per_sample(
            forward_ad.make_dual(batch, batch.cos()), sizes
        )
        for ours, x in zip(found, samples):
            theirs = model(forward_ad.make_dual(x[None], x[None].cos()))
            assert_close(forward_ad.unpack_dual(ours[0]).tangent, forward_ad.unpack_dual(theirs[0]).tangent)


@routes
def test_an_output_can_be_viewed_as_the_loops_can(route):
    batch, sizes = pad(draw(IMAGES))
    assert all(x.is_contiguous() for x in exact(Gated(), route=route)(batch, sizes))


@pytest.mark.parametrize("name", ["resnet", "u-net", "conformer"])
def test_few_operations_are_added(name):
    images = draw([(3, 32 - n, 40 - 2 * n) for n in range(4)])
    model, samples = {
        "resnet": lambda: (need("torchvision").models.resnet18(), images),
        "u-net": lambda: (UNet(4), images),
        "conformer": lambda: (conformer(64), draw([(50 - n, 80) for n in range(4)])),
    }[name]()
    for training, most in ((False, 1.5), (True, 2)):
        work = ways(model.train(training), [samples])
        assert len(operators(work["exact"])) <= most * len(operators(work["plain"]))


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


def test_a_route_is_kept_by_a_copy_and_a_wrong_one_is_refused():
    batch, sizes = pad(draw([(200, 8), (3, 8)]))
    fast = pickle.loads(pickle.dumps(copy.deepcopy(exact(nn.Linear(8, 8), route="packed"))))
    assert multiplications(fast, batch, sizes) == 2 * 203 * 8 * 8
    with pytest.raises(ValueError, match="route must be one of"):
        exact(fast, route="quick")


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


def test_a_dilated_window_without_a_real_cell_is_minus_infinity_after_a_relu():
    assert_exact(lambda x: F.max_pool1d(x.relu(), 2, 1, 1, 3), draw([(2, 2), (2, 7)]), grad=False)


def written_after_no_grad(x):
    with torch.no_grad():
        y = x * 2
    y[..., 1:] = x[..., 1:]
    return y


@routes
@pytest.mark.parametrize("model", [written_after_no_grad, lambda x: torch.fft.ifft(x, dim=1).imag])
def test_a_kernels_result_may_be_a_view_that_resists_writes(model, route):
    with as_if_large():
        assert_exact(model, draw(IMAGES), fast=exact(model, strict=True, route=route))
