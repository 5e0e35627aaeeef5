"""Each function, on a padded batch, against the samples alone: outputs and gradients, with no fallback."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from tests.paddle_exact.compare import assert_exact, noise

IMAGES = noise((4, 9, 14), (4, 12, 7), (4, 10, 11))
EVEN_IMAGES = noise((4, 8, 14), (4, 12, 6), (4, 10, 10))
SEQUENCES = noise((9, 4), (5, 4), (12, 4))
VOLUMES = noise((4, 5, 7, 6), (4, 3, 8, 9), (4, 6, 4, 5))

UNARY = """abs asinh atan ceil cos cosh erf exp expm1 floor neg round sign sin sinh square tanh trunc isnan isinf
    isfinite stanh frac nan_to_num deg2rad sgn"""
ON_POSITIVE = "log log2 log10 log1p sqrt rsqrt reciprocal lgamma digamma acosh"
ON_FRACTIONS = "asin acos atanh erfinv logit tan"
ACTIVATIONS = """relu relu6 gelu silu swish mish sigmoid hardswish hardsigmoid hardtanh leaky_relu elu selu celu
    softplus softsign softshrink hardshrink tanhshrink log_sigmoid thresholded_relu softmax log_softmax glu normalize"""
BINARY = "add subtract multiply divide maximum minimum fmax fmin atan2 logaddexp hypot less_than equal"
REDUCTIONS = "sum mean prod max min amax amin logsumexp var std nansum nanmean"


def weight(*shape):
    return paddle.to_tensor(np.random.default_rng(1).normal(size=shape).astype("float32"))


def last(x):
    return x.transpose([0, *range(2, x.ndim), 1])


def assigned(x, index, value):
    y = x * 1
    y[index] = value
    return y


def attend(x, **options):
    heads = x.reshape([0, 0, 2, 2])
    return F.scaled_dot_product_attention(heads, heads * 2, heads + 1, **options)


def causal_attention(x):
    steps = x.shape[1]
    mask = paddle.triu(paddle.full([steps, steps], -math.inf), 1)
    return F.softmax(x @ x.transpose([0, 2, 1]) / x.shape[-1] ** 0.5 + mask) @ x


def windows_of_two(x):
    b, c, h, w = x.shape
    x = F.pad(x, [0, -w % 2, 0, -h % 2])
    rows, columns = math.ceil(h / 2), (w + 1) // 2
    windows = x.reshape([b, c, rows, 2, columns, 2]).transpose([0, 2, 4, 3, 5, 1]).reshape([-1, 4, c])
    return F.softmax(windows, 1).reshape([b, rows, columns, -1])


ON_IMAGES = {
    **{name: getattr(paddle, name) for name in UNARY.split()},
    **{name: lambda x, name=name: getattr(paddle, name)(x * x + 1.5) for name in ON_POSITIVE.split()},
    **{name: lambda x, name=name: getattr(paddle, name)(F.sigmoid(x)) for name in ON_FRACTIONS.split()},
    **{name: lambda x, name=name: getattr(F, name)(last(x)) for name in ACTIVATIONS.split()},
    **{name: lambda x, name=name: getattr(paddle, name)(x, x[:, :1] ** 2 + 1) for name in BINARY.split()},
    **{
        f"{name} over {axis}": lambda x, name=name, axis=axis: getattr(paddle, name)(x, axis=axis)
        for name in REDUCTIONS.split()
        for axis in (None, 1, (2, 3))
    },
    "operators": lambda x: (2 / (x * x + 1) - x / 3, 2**x, (x * x + 1) ** -0.5, x % 2, x // 2, -x, 1 - x),
    "masks": lambda x: ((x > 0) & (x < 1) | ~(x >= -1), (x > 0).any(2), (x > 0).all(), (x > 0).sum([2, 3])),
    "mask arithmetic": lambda x: (x > 0).astype("float32") * x + (x > 1).astype("int64") * 2.5,
    "where": lambda x: (paddle.where(x > 0, x, 0.5), paddle.where(x[:, :1] > 0, x, x.mean())),
    "masked_fill": lambda x: F.softmax(x.masked_fill(x < -1, -math.inf).maximum(x[:, :1] - 9), -1),
    "clip": lambda x: (x.clip(-0.5, 0.5), x.clip(min=0), x.clip(max=x.shape[2] / 20)),
    "lerp, add_n, scale": lambda x: paddle.add_n([x.lerp(x * x, 0.3), paddle.scale(x, 2, 1, False), x]),
    "tied extremes": lambda x: [f(paddle.concat([x, x], 3), axis=3) for f in (paddle.max, paddle.amax)],
    "norms": lambda x: (
        paddle.norm(x),
        paddle.norm(x, 1, 3),
        paddle.norm(x, "fro", [2, 3]),
        F.normalize(x, axis=2),
    ),
    "argmax": lambda x: (x.argmax(), x.argmax(1), x.argmin(3, keepdim=True, dtype="int32")),
    "softmax of a ragged axis": lambda x: (F.softmax(x, 2), F.log_softmax(x, 3)),
    "cummax": lambda x: (paddle.cummax(x, 2), paddle.cummin(x, 1)),
    "diagonal": lambda x: x.diagonal(1, 2, 3),
    "grid_sample": lambda x: F.grid_sample(x, last(x[:, :2]).tanh() * 1.2, padding_mode="border"),
    "a constant range": lambda x: (
        last(x) + paddle.arange(paddle.shape(x)[1]).astype("float32") * paddle.linspace(0, 1, 4)
    ),
    "an index from paddle.shape": lambda x: x[..., paddle.shape(x)[3] // 2],
    "cumsum": lambda x: (x.cumsum(2), x.cumsum(), x.cumprod(3)),
    "sort": lambda x: (x.sort(3), x.argsort(2, descending=True), x.topk(3), x.topk(2, 1, largest=False)),
    "reshape": lambda x: (x.reshape([0, 2, -1]), x.flatten(2), x.flatten(), x.reshape([x.shape[0], -1, 4])),
    "reshape and back": lambda x: F.softmax(x.flatten(2)).reshape(paddle.shape(x)),
    "windows": windows_of_two,
    "squeeze": lambda x: (x.unsqueeze([0, -1]).squeeze(-1), x.mean(1, True).squeeze(), x.squeeze(2)),
    "moveaxis": lambda x: (x.moveaxis(1, 3), x.mT, x[0].T),
    "expand": lambda x: (x[:, :1].expand([-1, 3, -1, -1]), weight(1, 4, 1, 1).expand_as(x)),
    "broadcast_tensors": lambda x: paddle.broadcast_tensors([x[:, :, :1], x[:, :1]]),
    "tile": lambda x: (x.tile([1, 2, 2, 1]), x.repeat_interleave(2, 3)),
    "concat": lambda x: (
        paddle.concat([x, x * 2], 1),
        paddle.concat([x, x[:, :, 1:]], 2),
        paddle.stack([x, -x], 2),
    ),
    "split": lambda x: (
        x.split(2, 1),
        x.split([1, -1], 1),
        x.split([2, -1, 1], 3),
        x.unbind(1),
        x.unstack(1),
    ),
    "flip and roll": lambda x: (x.flip([1, 3]), x.roll([1, -2], [2, 3]), x.roll(5)),
    "slices": lambda x: (x[:, 1:3, 2:-1, ::2], x[..., -3:], x[0, :, None, -1], x[:, :, ::-1, -2:1:-2]),
    "slices by sizes": lambda x: (x[:, :, : x.shape[2] // 2], x[..., x.shape[3] - 2]),
    "paddle.slice": lambda x: (
        paddle.slice(x, [2, 3], [1, 0], [-1, 99]),
        x.strided_slice([3], [0], [99], [2]),
    ),
    "index tensors": lambda x: (x[:, [2, 0]], x[:, :, paddle.to_tensor([0, -1]), [1, 2]]),
    "gather": lambda x: (
        x.gather(paddle.to_tensor([3, 1]), 2),
        x.index_select(paddle.arange(x.shape[3] - 1), 3),
    ),
    "gather_nd": lambda x: paddle.gather_nd(x, paddle.to_tensor([[0, 1, 2], [0, 3, 4]])),
    "take_along_axis": lambda x: paddle.take_along_axis(x, x.argmax(3, keepdim=True), 3),
    "assignment": lambda x: (assigned(x, (..., slice(-2, None)), 0), assigned(x, (0, 1), x[0, 0] * 2)),
    "assignment by a mask": lambda x: assigned(x, x > 0, 0.5),
    "iteration": lambda x: [channel * len(x[0]) for channel in x[0]],
    **{
        f"pad, {mode}": lambda x, mode=mode: F.pad(x, [1, 2, 3, 0], mode, 0.5 * (mode == "constant"))
        for mode in ("constant", "reflect", "replicate", "circular")
    },
    "pad every axis": lambda x: F.pad(x, [0, 0, 1, 0, 0, 2, 1, 1]),
    "tril": lambda x: (x.tril(), x.triu(1)),
    "shuffles": lambda x: (F.pixel_shuffle(x, 2), F.channel_shuffle(last(x), 2, "NHWC")),
    "unfold": lambda x: F.unfold(x, 3, 2, 1),
    "convolution": lambda x: F.conv2d(x, weight(6, 2, 3, 2), weight(6), (2, 1), (1, 2), (1, 2), 2),
    "depthwise convolution": lambda x: F.conv2d(x, weight(4, 1, 3, 3), padding=1, groups=4),
    **{
        f"convolution, padding {padding}": lambda x, padding=padding: F.conv2d(
            x, weight(2, 4, 4, 3), None, 2, padding
        )
        for padding in ("SAME", "VALID", (0, 1, 2, 0))
    },
    "dilated SAME convolution": lambda x: F.conv2d(x, weight(2, 4, 3, 3), padding="SAME", dilation=2),
    "channels last": lambda x: F.conv2d(last(x), weight(2, 4, 3, 3), padding=1, data_format="NHWC"),
    "each sample's own filters": lambda x: F.conv2d(x, weight(2, 4, 3, 3) * x.mean(), padding=1),
    "frames as a batch": lambda x: F.conv2d(x.reshape([2, 2, *x.shape[2:]]), weight(3, 2, 3, 3), padding=1),
    "transposed convolution": lambda x: F.conv2d_transpose(x, weight(4, 2, 3, 3), weight(2), 2, 1, 1),
    "transposed convolution to a size": lambda x: F.conv2d_transpose(
        F.max_pool2d(x, 3, 2, 1), weight(4, 2, 3, 3), stride=2, padding=1, output_size=x.shape[2:]
    ),
    **{
        f"{pool.__name__}, {options}": lambda x, pool=pool, options=options: pool(x, 3, 2, **options)
        for pool in (F.max_pool2d, F.avg_pool2d)
        for options in ({}, {"padding": 1}, {"padding": "SAME"}, {"padding": 1, "ceil_mode": True})
    },
    "average with its padding": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, exclusive=False),
    "maximum after relu": lambda x: F.max_pool2d(F.relu(x), 3, 2, 1),
    "adaptive average": lambda x: [F.adaptive_avg_pool2d(x, size) for size in (1, (3, 5), 13, (None, 1))],
    "adaptive maximum": lambda x: [
        F.adaptive_max_pool2d(x.repeat_interleave(2, 3), size) for size in (1, (3, 4))
    ],
    **{
        f"{mode}, {options}": lambda x, mode=mode, options=options: F.interpolate(x, mode=mode, **options)
        for mode in ("nearest", "bilinear", "bicubic")
        for options in (
            {"size": [5, 17]},
            {"size": [1, 7]},
            {"scale_factor": 2},
            {"scale_factor": [0.7, 1.3]},
        )
    },
    **{
        f"to a size, {options}": lambda x, options=options: F.interpolate(
            F.max_pool2d(x, 3), paddle.shape(x)[2:], mode="bilinear", **options
        )
        for options in ({}, {"align_corners": True}, {"align_mode": 1})
    },
    "interpolation from one pixel": lambda x: F.interpolate(
        x.mean([2, 3], True), x.shape[2:], mode="bilinear"
    ),
    "interpolation of infinities": lambda x: F.interpolate(
        x.masked_fill(x > 1, math.inf), scale_factor=2
    ).clip(max=3),
    "a size in floats": lambda x: F.interpolate(
        x, (paddle.shape(x)[2:].astype("float32") * 0.7).ceil().astype("int32")
    ),
    "group_norm": lambda x: F.group_norm(x, 2, weight=weight(4), bias=weight(4)),
    "instance_norm": lambda x: F.instance_norm(x, weight=weight(4), bias=weight(4)),
    "layer_norm of ragged axes": lambda x: F.layer_norm(x, x.shape[1:]),
    "prelu": lambda x: (F.prelu(x, weight(4)), F.prelu(x, weight(1)), F.prelu(last(x), weight(4), "NHWC")),
    "dropout in evaluation": lambda x: F.dropout(x, 0.3, training=False, mode="downscale_in_infer"),
    "arithmetic with sizes": lambda x: (
        x.sum([2, 3]) / (x.shape[2] * x.shape[3]),
        x * x.shape[2] ** -0.5,
        x / x.size,
    ),
    "coordinates": lambda x: (
        x + sum(paddle.meshgrid(paddle.linspace(-1, 1, x.shape[2]), paddle.arange(0.5, x.shape[3])))
    ),
    "new tensors": lambda x: (
        paddle.ones_like(x).cumsum(2),
        paddle.zeros(x.shape) + x,
        paddle.eye(x.shape[2]),
    ),
    "sizes as a tensor": lambda x: (
        paddle.to_tensor(x.shape[2:]),
        paddle.full([2], x.shape[3]),
        paddle.numel(x),
    ),
    "a copy by to_tensor": lambda x: paddle.to_tensor(y := x * 2) * y,
    "view": lambda x: x.view([1, 2, -1]).contiguous(),
    "detach": lambda x: x * x.detach() + x.clone(),
    "segmentation loss": lambda x: F.cross_entropy(last(x), (x[:, 0] > 0).astype("int64"), ignore_index=0),
    "loss over the channels": lambda x: F.cross_entropy(x, (x[:, :1] > 0).astype("int64"), axis=1),
    "losses of elements": lambda x: [
        loss(F.sigmoid(x), F.sigmoid(x.detach() * 3))
        for loss in (
            F.mse_loss,
            F.l1_loss,
            F.smooth_l1_loss,
            F.binary_cross_entropy,
            F.binary_cross_entropy_with_logits,
        )
    ],
    "no rule, and nothing ragged": lambda x: paddle.linalg.inv(
        x.mean([2, 3]).reshape([1, 2, 2]) + paddle.eye(2)
    ),
    "no rule, on weights": lambda x: x * paddle.kron(weight(2), weight(2)).reshape([4, 1, 1]),
}
ON_SEQUENCES = {
    "linear": lambda x: F.linear(x, weight(4, 3), weight(3)),
    "products": lambda x: (
        paddle.matmul(x, x, True),
        paddle.bmm(x, x.mT),
        x @ weight(4),
        weight(2, 4) @ x.mT,
    ),
    "product with transposed weights": lambda x: paddle.matmul(x, weight(3, 4), transpose_y=True),
    "dot and addmm": lambda x: (paddle.dot(x[0], x[0] + 1), paddle.addmm(x[0], x[0], weight(4, 4), 2, 3)),
    "einsum": lambda x: (paddle.einsum("btc,bsc->bts", x, x), paddle.einsum("btc,cd->bd", x, weight(4, 2))),
    "cosine_similarity": lambda x: F.cosine_similarity(x, x * x),
    "attention": attend,
    "causal attention": lambda x: attend(x, is_causal=True),
    "attention by hand": causal_attention,
    "layer_norm": lambda x: F.layer_norm(x, 4, weight(4), weight(4)),
    "embedding": lambda x: (
        F.embedding(x.argmax(2), weight(4, 3), padding_idx=1) + F.one_hot(x.argmin(2), 4)[..., 1:]
    ),
    "table of positions": lambda x: x + weight(1, 16, 4)[:, : x.shape[1]],
    "class token": lambda x: paddle.concat([weight(1, 1, 4).expand([x.shape[0], -1, -1]), x], 1),
    "conv1d": lambda x: [
        F.conv1d(x, weight(2, 4, 3), None, 2, own, data_format="NLC") for own in (1, "SAME", [2, 0])
    ],
    "conv1d_transpose": lambda x: F.conv1d_transpose(x.mT, weight(4, 2, 3), stride=2),
    "pool1d": lambda x: (F.max_pool1d(x.mT, 2), F.avg_pool1d(x.mT, 3, 1, 1), F.adaptive_max_pool1d(x.mT, 2)),
    "linear interpolation": lambda x: F.interpolate(x, [7], mode="linear", data_format="NWC"),
    "sequence_mask": lambda x: F.sequence_mask((x[..., 0] > 0).sum(1), x.shape[1], "float32"),
    "time first": lambda x: F.softmax(x.transpose([1, 0, 2]), 0),
    "sinusoids": lambda x: (
        x + (paddle.arange(x.shape[1], dtype="float32")[:, None] / 10 ** paddle.arange(4.0)).sin()
    ),
}
ON_VOLUMES = {
    "conv3d": lambda x: [F.conv3d(x, weight(2, 4, 3, 3, 3), None, 2, padding) for padding in (1, "SAME")],
    "conv3d_transpose": lambda x: F.conv3d_transpose(x, weight(4, 2, 2, 3, 3), stride=2),
    "pool3d": lambda x: (
        F.max_pool3d(x, 3, 2, 1),
        F.avg_pool3d(x, 2, ceil_mode=True),
        F.adaptive_avg_pool3d(x, 2),
    ),
    "trilinear": lambda x: F.interpolate(x, scale_factor=1.5, mode="trilinear", data_format="NCDHW"),
    "frames into the batch": lambda x: F.max_pool2d(x.transpose([0, 2, 1, 3, 4]).flatten(0, 1), 3, 1, 1).mean(
        0
    ),
}
LAYERS = {
    "LSTM": lambda: nn.LSTM(4, 3, 2, "bidirect"),
    "GRU": lambda: nn.GRU(4, 3),
    "SimpleRNN": lambda: nn.SimpleRNN(4, 3, direction="bidirect"),
    "MultiHeadAttention": lambda: nn.MultiHeadAttention(4, 2),
    "weight_norm": lambda: nn.utils.weight_norm(nn.Conv1D(4, 2, 3, padding=1, data_format="NLC")),
    "BatchNorm, channels last": lambda: nn.BatchNorm1D(4, data_format="NLC"),
}


def named(cases):
    return pytest.mark.parametrize("function", cases.values(), ids=cases.keys())


@pytest.mark.filterwarnings("ignore:To copy construct")
@named(ON_IMAGES)
def test_on_images(function):
    assert_exact(function, IMAGES)


@named(ON_SEQUENCES)
def test_on_sequences(function):
    assert_exact(function, SEQUENCES, extra=2)


@named(ON_VOLUMES)
def test_on_volumes(function):
    assert_exact(function, VOLUMES)


@named(LAYERS)
def test_layers(function):
    paddle.seed(0)
    layer = function()
    # Paddle's recurrent layers have no gradient in evaluation mode.
    layer.training = isinstance(layer, nn.layer.rnn.RNNBase)
    assert_exact(layer, SEQUENCES)


def test_a_recurrent_layer_takes_the_models_own_lengths():
    paddle.seed(0)
    layer = nn.LSTM(4, 3, direction="bidirect")
    assert_exact(
        lambda x: layer(x, sequence_length=(x[..., 0] > -1).sum(1)), SEQUENCES, weights=layer.parameters()
    )


def test_pixel_unshuffle():
    assert_exact(lambda x: F.pixel_unshuffle(x, 2), EVEN_IMAGES)
