"""What a table of rules against the loop cannot show: clamping, random draws, refusals, devices and large samples."""

import pytest

from tests.exact.loop import assert_close, assert_exact, disturb, draw, exact, pad, torch
from tests.exact.test_rules import TABLE, assign

nn, F = torch.nn, torch.nn.functional
torch.manual_seed(0)


CLAMPED = {
    "head": lambda x: x[..., :6],
    "tail": lambda x: x[..., -6:],
    "middle": lambda x: x[..., 1:6:2],
    "all but the end of the tail": lambda x: x[..., -6:-1],
    "assignment": lambda x: assign(x, (..., slice(-6, None)), x[..., :6]),
}


@pytest.mark.parametrize("name", CLAMPED)
def test_a_slice_that_clamps_for_some_samples_keeps_the_batch_whole(name):
    calls = []

    def model(x):
        calls.append(name)
        return CLAMPED[name](x)

    samples = draw([(4, 9), (4, 2), (4, 6), (4, 5)])
    fast = assert_exact(model, samples, extra=1)
    calls.clear()
    fast(*pad(samples))
    assert len(calls) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_lines_from_sizes_have_the_bits_of_a_sample_alone(dtype):
    def model(x):
        count = x.shape[1]
        return (
            torch.linspace(0, count - 1, 15, dtype=dtype),
            torch.linspace(-1, 1, count, dtype=dtype),
            torch.linspace(0, count, 7, dtype=torch.int64),
            torch.logspace(0, 1, count, dtype=dtype),
            torch.arange(0, 1 - 1e-6, 1 / count, dtype=dtype),
            torch.arange(0.1, count, 0.7, dtype=dtype),
            torch.arange(3, count * 9, 7, dtype=dtype),
        )

    assert_exact(model, draw([(count,) for count in range(16, 70)]), grad=False, tolerance=0)


READS = {
    "roll": lambda y: y.roll(1, -1),
    "flip": lambda y: y.flip(-1),
    "tail": lambda y: y[..., -2:].sum(-1, keepdim=True),
    "flattening": lambda y: y.flatten(1).sum(),
}


@pytest.mark.parametrize("name", READS)
def test_backward_works_after_a_tensor_is_read_and_then_overwritten(name):
    def model(x):
        y = x * 2
        y += READS[name](y)
        return y

    assert_exact(model, draw([(3, 4), (3, 7), (3, 5)]))


DRAWS = {
    "randint": lambda x: torch.randint(0, 99, x.shape),
    "randint with a fixed shape": lambda x: torch.randint(high=99, size=(1, 4, 2)),
    "randint_like": lambda x: torch.randint_like(x, low=3, high=99),
    "rand": lambda x: torch.rand(x.shape[0], 4, 2),
    "randn_like": lambda x: torch.randn_like(x),
    "bernoulli_": lambda x: x.new_empty(x.shape[0], 99, 2).bernoulli_(0.5),
    "bernoulli of shared odds": lambda x: torch.bernoulli(torch.full((99, 2), 0.5)),
    "dropout of a shared tensor": lambda x: F.dropout(TABLE, 0.5),
}


@pytest.mark.parametrize("name", DRAWS)
def test_each_sample_draws_its_own_numbers(name):
    torch.manual_seed(0)
    samples = draw([(4, 3), (4, 5), (4, 3), (4, 5)])
    found = exact(DRAWS[name], strict=True).per_sample(*pad(samples))
    for output, sample in zip(found, samples):
        expected = DRAWS[name](sample[None])
        assert (output.shape, output.dtype) == (expected.shape, expected.dtype)
    assert len({tuple(output[..., :2].flatten().tolist()) for output in found}) == len(samples)


def test_random_integers_stay_within_each_samples_bounds():
    torch.manual_seed(0)
    fast = exact(lambda x: torch.randint(1, x.shape[1], (300,)), strict=True)
    found = fast.per_sample(*pad(draw([(2,), (7,), (4,)])))
    assert [output.unique().tolist() for output in found] == [[1], [1, 2, 3, 4, 5, 6], [1, 2, 3]]


REFUSED = {
    "integer": lambda x: x[..., 4],
    "index": lambda x: x[..., [0, 4]],
    "negative index_select": lambda x: x.index_select(1, torch.tensor([-1])),
    "gather": lambda x: x.gather(2, torch.full((1, 4, 1), 4)),
    "narrow": lambda x: x.narrow(2, 1, 4),
    "unfold": lambda x: x.unfold(2, 5, 1),
    "reflection": lambda x: F.pad(x, (4, 0), "reflect"),
    "view": lambda x: x.view(1, -1, 7),
    "negative length": lambda x: torch.zeros(x.shape[2] - 5),
    "arange": lambda x: torch.arange(5, x.shape[2], 2),
    "randint": lambda x: torch.randint(4, x.shape[2], (2,)),
}


@pytest.mark.filterwarnings("ignore::anybatch.BatchWarning")
@pytest.mark.parametrize("name", REFUSED)
def test_what_raises_for_a_short_sample_alone_raises_in_a_batch(name):
    samples = draw([(4, 7), (4, 4)])
    with pytest.raises((RuntimeError, IndexError)):
        REFUSED[name](samples[1][None])
    with pytest.raises((RuntimeError, IndexError)):
        exact(REFUSED[name])(*pad(samples))


def test_unflatten_infers_a_length_beside_an_empty_axis():
    assert_exact(lambda x: x[..., 4:].unflatten(1, (2, -1)), draw([(4, 3), (4, 6)]), strict=False)


def test_a_view_as_another_type_runs_per_sample():
    fast = assert_exact(lambda x: x.view(torch.int16), draw([(4, 3), (4, 5)]), strict=False, grad=False)
    assert fast.fallbacks


KEEP_THE_BATCH = {
    "full slices": lambda x: x[:][: x.shape[0]][0:1],
    "an inferred length": lambda x: x.reshape(-1, 2, 2),
    "a leading 1": lambda x: x.view(1, 2, -1),
    "repeat": lambda x: x.repeat(1, 2),
    "repeat_interleave": lambda x: x.repeat_interleave(1, 0),
    "cat": lambda x: torch.cat([TABLE[:1], x], 1),
    "arange": lambda x: x[torch.arange(x.shape[0]), x.argmax(1)][:, None],
    "expand": lambda x: TABLE[:1].expand(x.shape[0], -1),
    "split": lambda x: x.split(1)[0],
}


@pytest.mark.parametrize("name", KEEP_THE_BATCH)
def test_outputs_are_joined_along_the_batch_axis_wherever_it_goes(name):
    def model(x):
        return KEEP_THE_BATCH[name](x.mean(2)).movedim(0, -1)

    samples = draw([(4, 3), (4, 5), (4, 2)])
    expected = torch.cat([model(sample[None]) for sample in samples], -1)
    assert_close(exact(model, strict=True)(*pad(samples)), expected)


BESIDE_ANOTHER_DEVICE = {
    "a shared number": lambda x: x * torch.tensor(2.0),
    "a size": lambda x: x / torch.tensor(x.shape[2]).sqrt(),
    "in place": lambda x: (x * 1).mul_(torch.tensor(x.shape[2] / 2)),
    "a 0-d result": lambda x: x.mean() * torch.tensor(x.shape[2] / 2),
    "where": lambda x: torch.where(x > 0, x, torch.tensor(x.shape[2] / 2)),
    "assignment": lambda x: assign(x, (..., -1), torch.tensor(x.shape[2] / 2)),
    "indices": lambda x: x[..., torch.arange(x.shape[2]).flip(0)] + x[..., torch.tensor([-1])],
}


@pytest.mark.parametrize("name", BESIDE_ANOTHER_DEVICE)
def test_cpu_numbers_and_indices_mix_with_tensors_on_another_device(name):
    def model(x):
        return BESIDE_ANOTHER_DEVICE[name](x.to("meta"))

    samples = draw([(4, 3), (4, 5)])
    found = exact(model, strict=True).per_sample(*pad(samples))
    for output, sample in zip(found, samples):
        expected = model(sample[None])
        assert (output.shape, output.dtype, output.device) == (
            expected.shape,
            expected.dtype,
            expected.device,
        )


UNARY = """abs neg sign square floor ceil round trunc frac sin cos tan atan tanh sinh cosh asinh erf erfc sinc sigmoid
    exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal lgamma digamma asin acos atanh erfinv logit isnan
    isfinite nan_to_num relu relu6 leaky_relu elu selu celu gelu silu mish hardtanh hardswish hardsigmoid hardshrink
    softshrink softplus logsigmoid softsign tanhshrink"""
BINARY = """add sub mul div remainder fmod pow atan2 hypot xlogy maximum minimum logaddexp copysign eq ne lt
    le gt ge logical_and logical_or"""


@pytest.mark.parametrize("name", [*UNARY.split(), *BINARY.split()])
def test_pointwise_functions_make_no_nan_in_the_padding(name):
    function = getattr(torch, name, None) or getattr(F, name)
    before, after = nn.Conv1d(4, 4, 1, bias=False), nn.Conv1d(4, 2, 1)

    class Model(nn.ModuleList):
        def forward(self, x):
            # Inside (0, 1) for real elements, and zero in the padding.
            y = before(x).tanh().square() * 0.8 + x.sigmoid().sub(0.5).abs() * 0.1
            return after((function(y, y.flip(1)) if name in BINARY.split() else function(y)).float())

    assert_exact(Model([before, after]), draw([(4, 3), (4, 9), (4, 1)]), tolerance=1e-3)


@pytest.mark.parametrize("grad", [False, True])
def test_large_samples_whose_padding_is_written_by_slices(grad):
    layers = (
        nn.Conv2d(4, 4, 1),
        nn.MaxPool2d(3, 1, 1),
        nn.GroupNorm(2, 4),
        nn.Conv2d(4, 4, 3, 1, 1),
        nn.InstanceNorm2d(4),
    )
    # In float32, the gradient of a bias before a norm is nothing but rounding.
    samples = draw([(4, 90, 31), (4, 45, 80)], dtype=torch.float64)
    assert_exact(disturb(nn.Sequential(*layers)).double(), samples, extra=1, grad=grad, tolerance=1e-9)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [(90, 3, 41), (90, 90, 90)])
@pytest.mark.parametrize("heads", [1, 2, 4])
def test_attention_between_two_long_ragged_inputs(heads, lengths, causal):
    def model(queries, keys):
        return F.scaled_dot_product_attention(
            queries, keys, keys.sin(), is_causal=causal, enable_gqa=heads == 2
        )

    queries, keys = draw([(4, n, 64) for n in lengths]), draw([(heads, n, 64) for n in (7, 120, 60)])
    assert_exact(model, queries, keys, extra=1)
