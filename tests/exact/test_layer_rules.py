"""The rules for layers against the loop: weights of a sample's own, infinities, autocast and direct spellings."""

import itertools

import pytest

from tests.exact.loop import assert_close, assert_exact, draw, exact, pad, torch

nn, F = torch.nn, torch.nn.functional
SHAPES = [(4, 5, 9), (4, 8, 6), (4, 7, 7)]
(TABLE,) = draw([(40, 4)], seed=1)
FILTERS = TABLE[:36].view(4, 4, 3, 3)
MEAN, VARIANCE = TABLE[2], TABLE[3].abs() + 0.5


def tokens(x):
    return x.flatten(2).transpose(1, 2)


def summary(x):
    """Four numbers that differ between samples."""
    return x.mean((0, 2, 3))


def own_filters(x):
    return FILTERS * summary(x)[:, None, None]


def attend(x, **options):
    return F.scaled_dot_product_attention(x, x.cos(), x.sin(), **options)


def adaptive_instance_norm(x):
    rows = x.shape[0]
    running = MEAN.repeat(rows), VARIANCE.repeat(rows)
    y = x.contiguous().view(1, rows * 4, *x.shape[2:])
    return F.batch_norm(y, *running, summary(x), summary(x).cos(), True)


CASES = {
    "addmm by keywords": lambda x: (
        torch.addmm(TABLE[0], mat1=tokens(x)[0], mat2=TABLE[:4], beta=0.5, alpha=2),
        x[0, 0].addmm(x[0, 1] @ x[0, 2].T, x[0, 3], alpha=x.shape[2] ** -0.5, beta=x.shape[3]),
    ),
    "baddbmm by keywords": lambda x: (
        x[0, :, None, :, 0].baddbmm(batch1=x[0], batch2=x[0].mT, beta=0.5, alpha=2),
        torch.baddbmm(torch.full((1,), torch.nan), x[0], x[0].mT, beta=0, alpha=0.3),
    ),
    "products by keywords": lambda x: (torch.matmul(x, other=x.mT), x[0].bmm(mat2=x[0].mT)),
    "linear with own weights": lambda x: (
        F.linear(tokens(x), TABLE * summary(x), TABLE @ summary(x)),
        F.linear(tokens(x), TABLE[:4], summary(x)),
        F.linear(tokens(x), summary(x)),
        F.linear(x, x[0, 0], x[0, 1, :, 0]),
        F.linear(TABLE, tokens(x)[0], MEAN[0]),
    ),
    "convolution with own weights": lambda x: (
        F.conv2d(x, own_filters(x), summary(x), padding=1, groups=x.shape[0]),
        F.conv2d(x[0], own_filters(x)[:, :2], MEAN, stride=2, groups=2),
        F.conv2d(torch.cat([x, -x]), FILTERS, summary(x), padding="same"),
        F.conv_transpose2d(x, own_filters(x), None, 2, 1, 1, groups=2),
    ),
    "norms with own weights": lambda x: (
        F.layer_norm(tokens(x), [4], summary(x), MEAN),
        F.rms_norm(x, x.shape[2:], x[0, 0]),
        F.group_norm(x, 2, MEAN, summary(x)),
        F.batch_norm(x, MEAN, VARIANCE, summary(x), summary(x).cos()),
    ),
    "adaptive instance norm": adaptive_instance_norm,
    "direct spellings": lambda x: (
        torch.layer_norm(tokens(x), [4], TABLE[0], TABLE[1], 1e-5, False),
        torch.group_norm(x, 2, TABLE[0], TABLE[1]),
        torch.rms_norm(tokens(x), [4], TABLE[0], 1e-6),
        torch.batch_norm(x, TABLE[0], TABLE[1], MEAN, VARIANCE, False, 0.1, 1e-5, False),
        torch.instance_norm(x, TABLE[0], TABLE[1], None, None, True, 0.1, 1e-5, False),
        torch.max_pool2d(x, 2),
    ),
    "flat indices": lambda x: (
        x.argmax(),
        x.argmin(keepdim=True),
        x[0, 0].T.argmax(),
        (x * 3).long().argmin(),
    ),
    "integer extremes": lambda x: ((x * 3).long().sub(20).amax(3), (x > 0).amin(2), *x.int().add(9).min(3)),
    "reductions of a scalar": lambda x: (x.sum().mean(), x.mean().sum(0), x.amax().max(), x.sum().argmax()),
    "product of all": lambda x: (x[:, 0].tanh() * 0.1 + 1).prod(),
    "pooling with indices": lambda x: (
        F.max_pool2d(x, 3, 2, 1, return_indices=True),
        F.max_pool2d(x[0].movedim(1, 0)[:, :, None], (1, 2), return_indices=True),
        F.max_pool1d(x[0], 2, ceil_mode=True, return_indices=True),
        F.max_pool3d(x, 2, return_indices=True),
    ),
    "unfold": lambda x: (
        F.unfold(x, 3, padding=1, stride=2),
        F.unfold(x[0], (2, 3), dilation=(2, 1)),
        F.unfold(x[..., :3], 2),
    ),
    "attention that follows the size": lambda x: (
        attend(tokens(x), scale=x.shape[2] ** -0.5),
        attend(x),
        attend(tokens(x), is_causal=bool(x.shape[2] > 1)),
    ),
    "distances": lambda x: (
        torch.cdist(x, x.cos()),
        torch.cdist(tokens(x), TABLE, p=1),
        torch.cdist(tokens(x), TABLE),
        torch.cdist(tokens(x)[:, ::2], x[0, :, 0].T + 1),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_layer_matches_the_loop(name):
    fast = assert_exact(CASES[name], draw(SHAPES), extra=1)
    assert_exact(CASES[name], draw([(4, 6, 5), (4, 5, 11)], seed=2), fast=fast, grad=False)


def test_a_short_sample_keeps_its_exact_zero_distances_beside_a_long_one():
    samples = [x * 100 for x in draw([(5, 8), (40, 8)])]
    short, _ = exact(lambda x: torch.cdist(x, x), strict=True).per_sample(*pad(samples))
    assert not short[0].diagonal().any()


def hide_rows(x):
    """Every second row is all -inf, and so is the first column."""
    rows = torch.arange(x.shape[2])[:, None] % 2 == 0
    return rows | (torch.arange(x.shape[3]) == 0)


INFINITE = {
    "amax": lambda x: (x.amax(3), x[:, :, 0].max(), (-x).amin(3)),
    "indices": lambda x: (*x.max(3), *(-x).min(3), x.argmax(3), x[:, :, ::2].argmax(), *x.cummax(3)),
    "pooling": lambda x: (
        F.max_pool2d(x, (1, 3), 1, (0, 1), return_indices=True),
        F.max_pool2d(x, (1, 2), ceil_mode=True),
        F.adaptive_max_pool2d(x, (None, 2)),
    ),
    "interpolation": lambda x: F.interpolate(x[:, :, 1], size=8, mode="linear"),
    "softmax": lambda x: (x.softmax(3), x.log_softmax(3), x.logsumexp(3), x.softmax(2)),
    "attention": lambda x: F.scaled_dot_product_attention(
        x.exp(), x.exp().mT @ x.exp(), x.exp().mT @ x.exp(), x
    ),
}


@pytest.mark.parametrize("name", INFINITE)
def test_the_padding_wins_no_tie_with_a_models_own_minus_infinity(name):
    def model(x):
        return INFINITE[name](x.masked_fill(hide_rows(x), -torch.inf))

    assert_exact(model, draw(SHAPES), extra=1)


def test_minus_infinity_in_an_input_keeps_the_whole_gradient_of_its_maximum():
    samples = [torch.full((2, 3), -torch.inf), *draw([(2, 7)])]
    assert_exact(lambda x: x.amax(2), samples)


class Layers(nn.ModuleList):
    """A model from a function of the input and some layers."""

    def __init__(self, function, *layers):
        super().__init__(layers)
        self.function = function
        generator = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            parameter.detach().normal_(0, 0.3, generator=generator)

    def forward(self, x):
        return self.function(x, *self)


def test_max_pooling_after_padding_with_minus_infinity_keeps_gradients_finite():
    def function(x, before, after):
        return after(F.max_pool2d(F.pad(before(x), (1, 1, 1, 1), value=-torch.inf), 3, 2))

    assert_exact(Layers(function, nn.Conv2d(4, 4, 1), nn.Conv2d(4, 2, 1)), draw(SHAPES), extra=2)


def test_a_softmax_row_that_the_model_masks_and_mends_keeps_gradients_finite():
    def function(x, layer):
        hidden = hide_rows(x)
        return layer(x.masked_fill(hidden, -torch.inf).softmax(3).masked_fill(hidden, 0))

    assert_exact(Layers(function, nn.Conv2d(4, 2, 1)), draw(SHAPES), extra=1)


AUTOCAST = {
    "convolution": lambda x: F.group_norm(F.conv2d(x, FILTERS, MEAN, padding=1), 2, TABLE[0], TABLE[1]),
    "own weights": lambda x: (F.conv2d(x, own_filters(x)), F.linear(tokens(x), TABLE[:4], summary(x))),
    "products": lambda x: (x @ x.mT, x @ x[0, 0, 0], x[0, 0].mv(x[0, 1, 0]), x[0, 0, 0].dot(x[0, 1, 0])),
    "einsum": lambda x: (torch.einsum("bchw,bdhw->bcd", x, x), torch.einsum("bchw,c->bchw", x, MEAN)),
    "baddbmm": lambda x: torch.baddbmm(x[0, :, :, :1], x[0], x[0].mT, alpha=0.5),
    "attention": lambda x: attend(tokens(x), attn_mask=tokens(x)[..., :1].mT),
    "reductions": lambda x: [f(x @ x.mT, 3) for f in (torch.mean, torch.sum, torch.var, torch.softmax)],
    "pooling": lambda x: (F.adaptive_avg_pool3d(x.bfloat16(), 2), F.avg_pool3d(x.bfloat16(), 2)),
}


@pytest.mark.parametrize("name", AUTOCAST)
def test_autocast_inside_the_model_gives_the_types_of_the_loop(name):
    def model(x):
        with torch.autocast("cpu", torch.bfloat16):
            return AUTOCAST[name](x)

    assert_exact(model, draw(SHAPES), tolerance=3e-2)


@pytest.mark.parametrize("affine", [False, True])
def test_training_batch_norm_passes_an_empty_batch_and_keeps_its_statistics(affine):
    model = Layers(lambda x, norm: norm(x.reshape(-1, 2)), nn.BatchNorm1d(2, affine=affine))
    outputs = exact(model).per_sample(torch.zeros(2, 3, 2), torch.tensor([[0, 2], [0, 2]]))
    assert [y.shape for y in outputs] == [(0, 2), (0, 2)]
    assert torch.equal(model[0].running_var, torch.ones(2))


TOO_SMALL = {
    "convolution": lambda x: F.conv2d(x, FILTERS),
    "transposed convolution": lambda x: F.conv_transpose2d(x, FILTERS, padding=2),
    "pooling": lambda x: F.max_pool2d(x, 3),
    "interpolation": lambda x: F.interpolate(x, scale_factor=0.25),
    "unfold": lambda x: F.unfold(x, 3),
}


@pytest.mark.parametrize("name", TOO_SMALL)
def test_a_sample_that_is_too_small_for_a_layer_raises_as_it_does_alone(name):
    with pytest.raises(Exception, match="size"):
        exact(TOO_SMALL[name])(*pad(draw([(4, 9, 9), (4, 2, 8)])))


def laid_out(x, order):
    """The same values, with the axes in this order in memory."""
    return x.permute(order).clone(memory_format=torch.contiguous_format).movedim((0, 1, 2, 3), order)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "shapes", [[(2, 3, 1), (2, 5, 1)], [(2, 1, 3), (2, 1, 3)], [(2, 3, 4)]], ids=["ragged", "equal", "one"]
)
def test_batch_norm_has_the_same_gradients_however_an_axis_of_length_one_lies_in_memory(shapes, training):
    def gradients(order, gradient_order):
        model = Layers(lambda x, norm: norm(x), nn.BatchNorm2d(2)).train(training)
        batch, sizes = pad(draw(shapes), fill=0.0)
        output = exact(model, strict=True)(laid_out(batch.requires_grad_(), order), sizes)
        (gradient,) = draw([output.shape], seed=1)
        return torch.autograd.grad(output, [batch, *model.parameters()], laid_out(gradient, gradient_order))

    plain, *others = itertools.permutations(range(4))
    expected = gradients(plain, plain)
    for order in others:
        torch.testing.assert_close(gradients(order, plain), expected)
        torch.testing.assert_close(gradients(plain, order), expected)


@pytest.mark.parametrize("length", [5, 4000])
def test_data_that_a_layer_keeps_for_its_weights_gradient_may_be_read_again(length):
    def function(x, layer):
        waves = x.cos()
        return layer(waves) + waves.mean(1, keepdim=True)

    model, samples = Layers(function, nn.Linear(4, 4)), draw([(length, 4), (3, 4)])
    found = sum(y.square().sum() for y in exact(model, strict=True).per_sample(*pad(samples)))
    expected = sum(model(x[None]).square().sum() for x in samples)
    assert_close(*(torch.autograd.grad(loss, model[0].weight)[0] for loss in (found, expected)))


def test_interpolation_keeps_an_infinity_that_has_passed_a_convolution():
    def model(x):
        scores = F.conv1d(x.masked_fill(x < 0, -torch.inf), torch.ones(2, 1, 1), groups=2)
        return F.interpolate(scores, scale_factor=2, mode="linear")

    assert_exact(model, draw([(2, 5), (2, 9)]), grad=False)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_call_on_large_samples_can_be_traced():
    model = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.Conv1d(4, 4, 3, padding=1)).requires_grad_(False)
    fast, (batch, sizes) = exact(model), pad(draw([(4, 500), (4, 1200)]))
    traced = torch.jit.trace(lambda x: fast(x, sizes), batch, check_trace=False)
    assert_close(traced(2 * batch), fast(2 * batch, sizes))
