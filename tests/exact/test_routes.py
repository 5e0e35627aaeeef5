"""Every route gives the loop's results."""

import copy
from unittest.mock import patch

import pytest

from tests.exact.loop import assert_close, assert_exact, disturb, draw, exact, loss_of, pad, torch
from tests.exact.routes import LENGTHS, as_if_large, routes, tokens

from torch.autograd import forward_ad  # isort: skip
from anybatch.torch._exact._kernels import _packed_attention  # isort: skip
from benchmarks._models import Bert, UNet, conformer  # isort: skip
from benchmarks._ways import operators  # isort: skip

nn, F = torch.nn, torch.nn.functional
IMAGES = [(3, 17, 30), (3, 28, 9), (3, 17, 30), (3, 8, 8), (3, 26, 11)]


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
@pytest.mark.parametrize("shapes", [IMAGES, IMAGES[:1] * 2])
def test_group_norm_trains_on_channels_that_lie_last_and_need_no_gradient(route, shapes):
    norm, samples = disturb(nn.GroupNorm(1, 3)), draw(shapes)
    batch, sizes = pad(samples)
    with as_if_large():
        fast = exact(norm, strict=True, route=route)
        found = fast.per_sample(batch.contiguous(memory_format=torch.channels_last), sizes)
    expected = [norm(x[None]) for x in samples]
    assert_close(*(torch.autograd.grad(loss_of(outputs), norm.weight)[0] for outputs in (found, expected)))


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
