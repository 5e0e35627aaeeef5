"""Stock layers against the loop, with options and sizes that Hypothesis draws."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.exact.loop import assert_exact, disturb, draw, torch
from tests.exact.test_rules import shapes

nn, F = torch.nn, torch.nn.functional


def per_axis(count, low, high):
    return st.tuples(*[st.integers(low, high)] * count)


def check_layer(data, layer, count, low=7, high=12, **options):
    samples = draw(data.draw(shapes(count, low, high)))
    assert_exact(disturb(layer), samples, extra=data.draw(st.integers(0, 2)), **options)


each_rank = pytest.mark.parametrize("count", [1, 2, 3])
few = settings(max_examples=12)


@each_rank
@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel lengths:UserWarning")
@few
@given(st.data())
def test_convolution(count, data):
    kernel, stride, dilation = (data.draw(per_axis(count, 1, high)) for high in (4, 3, 2))
    padding = data.draw(per_axis(count, 0, 2) | st.sampled_from(["same", "valid"]))
    mode = data.draw(st.sampled_from(["zeros", "zeros", "reflect", "replicate", "circular"]))
    options = 1 if padding == "same" else stride, padding, dilation, data.draw(st.sampled_from([1, 2, 4]))
    check_layer(data, getattr(nn, f"Conv{count}d")(4, 4, kernel, *options, padding_mode=mode), count)


@each_rank
@few
@given(st.data())
def test_transposed_convolution(count, data):
    kernel, stride, dilation = (data.draw(per_axis(count, 1, high)) for high in (4, 3, 2))
    extra = [data.draw(st.integers(0, step - 1)) for step in stride]
    options = data.draw(per_axis(count, 0, 1)), extra, data.draw(st.sampled_from([1, 2])), True, dilation
    check_layer(data, getattr(nn, f"ConvTranspose{count}d")(4, 2, kernel, stride, *options), count, 3, 6)


@each_rank
@pytest.mark.parametrize("kind", ["Max", "Avg"])
@few
@given(st.data())
def test_pooling(kind, count, data):
    kernel, stride = data.draw(per_axis(count, 1, 4)), data.draw(per_axis(count, 1, 3))
    padding = [data.draw(st.integers(0, k // 2)) for k in kernel]
    option = {"dilation": st.integers(1, 2)} if kind == "Max" else {"count_include_pad": st.booleans()}
    options = data.draw(st.fixed_dictionaries({"ceil_mode": st.booleans(), **option}))
    check_layer(data, getattr(nn, f"{kind}Pool{count}d")(kernel, stride, padding, **options), count)


@each_rank
@pytest.mark.parametrize("kind", ["Max", "Avg"])
@few
@given(st.data())
def test_adaptive_pooling(kind, count, data):
    check_layer(
        data, getattr(nn, f"Adaptive{kind}Pool{count}d")(data.draw(per_axis(count, 1, 7))), count, 1, 11
    )


MODES = [(1, "linear"), (2, "bilinear"), (2, "bicubic"), (3, "trilinear"), (2, "area"), (2, "nearest-exact")]


@pytest.mark.parametrize(("count", "mode"), [*MODES, (1, "nearest"), (2, "nearest"), (3, "nearest")])
@few
@given(st.data())
def test_interpolation(count, mode, data):
    scaled = {
        "scale_factor": st.sampled_from([0.5, 0.7, 1.5, 2, 3, 2.6]),
        "recompute_scale_factor": st.booleans(),
    }
    options = data.draw(
        st.fixed_dictionaries({"size": per_axis(count, 1, 15)}) | st.fixed_dictionaries(scaled)
    )
    corners = data.draw(st.booleans()) if "linear" in mode or mode == "bicubic" else None
    check_layer(data, nn.Upsample(mode=mode, align_corners=corners, **options), count, 2, 11)


@few
@example([(4, 11, 2), (4, 3, 4)], (6, 1), "bilinear")
@given(shapes(2, 2, 20), per_axis(2, 1, 15), st.sampled_from(["bilinear", "bicubic"]))
def test_antialiased_interpolation(sizes, size, mode):
    def model(x):
        return [F.interpolate(x, *how, mode=mode, antialias=True) for how in ((size, None), (None, 0.6))]

    assert_exact(model, draw(sizes), strict=size[1] > 1 and min(shape[2] for shape in sizes) > 3)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(4, 8), (8, 4), (6, 6)])
def test_antialiasing_spreads_an_infinity_only_over_its_window(mode, size):
    def model(x):
        return F.interpolate(x.masked_fill(x > 2, -torch.inf), size, mode=mode, antialias=True)

    assert_exact(model, draw([(8, 6, 16), (8, 16, 6), (8, 4, 4)]), grad=False)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@few
@given(st.data(), st.integers(1, 2), st.booleans(), st.booleans())
def test_recurrent_layers(kind, data, layers, bidirectional, batch_first):
    class Model(nn.ModuleList):
        def forward(self, x):
            return self[0](x.permute(0, 2, 1) if batch_first else x.permute(2, 0, 1))

    check_layer(
        data, Model([kind(4, 3, layers, bidirectional=bidirectional, batch_first=batch_first)]), 1, 1, 9
    )


@few
@given(st.data(), st.booleans(), st.booleans())
def test_multi_head_attention(data, need_weights, masked):
    class Model(nn.ModuleList):
        def forward(self, x):
            x = x.permute(2, 0, 1)
            mask = torch.ones(x.shape[0], x.shape[0], dtype=torch.bool).triu(1) if masked else None
            return self[0](x, x, x, need_weights=need_weights, attn_mask=mask)

    check_layer(data, Model([nn.MultiheadAttention(4, 2)]).eval(), 1, 1, 9)
