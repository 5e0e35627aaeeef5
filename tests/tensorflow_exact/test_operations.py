"""Each operation that has a reader, as hand-written code uses it."""

import numpy as np
import pytest
import tensorflow as tf

from anybatch.tensorflow import exact
from benchmarks.exact_tensorflow_models import padded
from tests.tensorflow_exact.checks import arrays, assert_close, assert_exact

FRAMES = arrays((9, 4), (5, 4), (6, 4))
IMAGES = arrays((9, 12, 4), (12, 7, 4), (8, 8, 4))
EVEN_IMAGES = arrays((4, 8, 4), (6, 2, 4))
CLIPS = arrays((5, 6, 4, 4), (3, 4, 7, 4))
MATRIX, LINE, KERNEL, SMALL_KERNEL, CUBE, TABLE = map(
    tf.constant, arrays((4, 4), (3, 4, 4), (3, 3, 4, 4), (2, 2, 4, 4), (3, 2, 3, 4, 4), (40, 4), seed=1)
)


def length(x, axis=1):
    return tf.shape(x)[axis]


def real(number):
    return tf.cast(number, tf.float32)


def classes(x):
    return tf.argmax(x, -1, output_type=tf.int32)


def scores(x):
    return tf.matmul(x, x, transpose_b=True)


def with_channels(x, channels):
    return tf.concat([tf.shape(x)[:-1], [channels]], 0)


def counted_loop(x):
    total = tf.zeros_like(x[:, 0])
    for index in tf.range(1, length(x), 2):
        total = tf.tanh(total @ MATRIX + x[:, index] * real(index))
    return total


def collecting_loop(x):
    outputs = tf.TensorArray(tf.float32, length(x))
    for index in tf.range(length(x)):
        outputs = outputs.write(index, x[:, index] - x[:, 0])
    return tf.transpose(outputs.stack(), [1, 0, 2])


def fixed_loop(x):
    def step(index, y):
        return index + 1, tf.tanh(y - tf.reduce_mean(y, 1, keepdims=True))

    return tf.while_loop(lambda index, _: index < 3, step, (0, x), maximum_iterations=3)[1]


def branch_on_values(x):
    if tf.reduce_sum(x[:, 1]) > 0:
        return tf.sqrt(tf.reduce_sum(x[:, 1])) * x
    return -x


@tf.custom_gradient
def reversed_gradient(x):
    return tf.identity(x), lambda upstream: -0.5 * upstream


@tf.custom_gradient
def offset_gradient(x):
    y = tf.exp(x)
    return tf.round(y), lambda upstream: upstream / y + 1


@tf.function
def inner_function(x):
    return tf.nn.silu(x) - tf.reduce_max(x, 1, keepdims=True)


ON_FRAMES = {
    "unsafe functions": lambda x: (
        tf.math.log(x * x) + tf.math.rsqrt(tf.abs(x)) + x / (x - 9) + tf.exp(x) ** x
    ),
    "where": lambda x: tf.where(x > 0, x, tf.math.divide_no_nan(1.0, x)) + tf.add_n([x, x, x]),
    "old where": lambda x: tf.compat.v1.where(x[:, 0, 0] > 0, x, -x),
    "activations": lambda x: tf.nn.gelu(x) + tf.nn.softplus(x) + tf.clip_by_value(tf.nn.elu(x), -0.5, 1),
    "integers": lambda x: real(7 // (classes(x) + 1) % 3),
    "sizes as numbers": lambda x: x / tf.sqrt(real(length(x))) + real(tf.size(x)) + real(tf.rank(x)),
    "sizes compared": lambda x: (
        x * real(length(x) > 5) + real(tf.where(tf.equal(length(x), 6), 2, length(x)))
    ),
    "mean of everything": lambda x: (
        tf.reduce_sum(x) / real(tf.size(x)) + tf.reduce_mean(x) + tf.nn.l2_loss(x)
    ),
    "extremes": lambda x: tf.reduce_max(x, 1) * tf.reduce_min(x, 1) + tf.reduce_prod(x, 1),
    "any and all": lambda x: real(tf.reduce_any(x > 1, 1)) + real(tf.reduce_all(x > -1, 1)),
    "spread": lambda x: tf.math.reduce_std(x, 1) + tf.reduce_logsumexp(x, 1) + tf.norm(x, axis=1),
    "euclidean norm": lambda x: tf.math.reduce_euclidean_norm(x, 1) + tf.math.l2_normalize(x, 1)[:, 0],
    "argmin": lambda x: tf.argmin(x + 9, 1),
    "softmax": lambda x: tf.nn.softmax(x, 1) + tf.nn.log_softmax(x, 1) + tf.nn.softmax(x),
    "running totals": lambda x: tf.cumsum(x, 1, reverse=True) + tf.math.cumprod(x, 1, exclusive=True),
    "top": lambda x: tf.math.top_k(x[..., 0], 3).values + real(tf.math.top_k(x[..., 0], 3).indices),
    "sort": lambda x: tf.sort(x, 1),
    "attention": lambda x: tf.nn.softmax(scores(x)) @ x,
    "causal": lambda x: tf.nn.softmax(
        scores(x) - 1e9 * (1 - tf.linalg.band_part(tf.ones_like(scores(x)), -1, 0))
    ),
    "band": lambda x: tf.linalg.band_part(scores(x), 1, 2) + tf.eye(length(x)),
    "gram": lambda x: tf.einsum("btc,btd->bcd", x, x) + tf.matmul(x, x, adjoint_a=True),
    "tensordot": lambda x: tf.tensordot(x, MATRIX, 1) + tf.matmul(x, MATRIX, transpose_b=True),
    "heads": lambda x: tf.transpose(tf.reshape(x, [length(x, 0), -1, 2, 2]), [0, 2, 1, 3]),
    "merged batch": lambda x: tf.reshape(tf.reshape(x, [-1, 4]) @ MATRIX, [-1, length(x), 4]),
    "slices": lambda x: x[:, 1:-1, ::2] + x[:, :-2, None, -1] + x[:, -1:, :2],
    "backwards": lambda x: x[:, ::-1] + tf.reverse(x, [1, 2]) + tf.roll(x, 2, 1),
    "strided backwards": lambda x: x[:, -2:0:-2],
    "half": lambda x: tf.slice(x, [0, length(x) // 2, 1], [-1, -1, 2]),
    "split": lambda x: tf.concat(tf.split(x, [2, -1], 1)[::-1], 1) * tf.concat(tf.split(x, 2, -1)[::-1], -1),
    "stack": lambda x: tf.stack(tf.unstack(x, 4, axis=-1)[1:], 1),
    "tile": lambda x: tf.tile(x, [1, 2, 1]) + tf.tile(x[:, :1], [1, 2 * length(x), 1]),
    "class token": lambda x: tf.concat([tf.tile(LINE[:1], [length(x, 0), 1, 1]), x], 1),
    "repeat": lambda x: tf.repeat(x, 2, 1),
    "broadcast": lambda x: tf.broadcast_to(MATRIX[0], tf.shape(x)) + tf.fill(tf.shape(x), x[0, 0, 0]),
    "two batches": lambda x: tf.subtract(*tf.split(tf.tanh(tf.concat([x, 2 * x], 0)), 2)),
    "pad": lambda x: tf.pad(x, [(0, 0), (1, -length(x) % 4), (1, 0)], constant_values=2),
    "mirror": lambda x: sum(tf.pad(x, [(0, 0), (2, 3), (0, 0)], mode) for mode in ("REFLECT", "SYMMETRIC")),
    "positions": lambda x: x + TABLE[: length(x)] + tf.sin(tf.range(length(x), dtype=tf.float32))[:, None],
    "linspace": lambda x: x * tf.linspace(-1.0, 1.0, length(x))[:, None],
    "sequence mask": lambda x: x * real(tf.sequence_mask(classes(x[:, 0]) + 1, length(x)))[..., None],
    "embedding": lambda x: tf.gather(TABLE, classes(x)) + tf.one_hot(classes(x), 4) * x,
    "one hot in the middle": lambda x: tf.one_hot(classes(x), 5, 2.0, -1.0, axis=1),
    "gather": lambda x: tf.gather(x, [2, 0], axis=1) + tf.gather(x, tf.argmax(x[..., :2], 1), batch_dims=1),
    "gather in each frame": lambda x: tf.gather(x, classes(x), batch_dims=2),
    "gather_nd": lambda x: tf.gather_nd(x, tf.stack([tf.range(length(x, 0)), classes(x[..., 0])], 1)),
    "reverse sequence": lambda x: tf.reverse_sequence(x, classes(x[:, 0]) + 1, 1),
    "cross entropy": lambda x: tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(2 * x), x),
    "sparse cross entropy": lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(classes(-x), x),
    "pointer": lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(classes(x[..., 1]), x[..., 0]),
    "spectrum": lambda x: tf.abs(tf.signal.rfft(tf.ensure_shape(x, [None, None, 4]))),
    "conv1d": lambda x: tf.nn.conv1d(x, LINE, 2, "SAME") + tf.nn.avg_pool1d(x, 3, 2, "SAME"),
    "conv1d transposed": lambda x: tf.nn.conv1d_transpose(x, LINE, tf.shape(x) * [1, 2, 1], 2),
    "no rule, but equal shapes": lambda x: tf.linalg.inv(tf.matmul(x, x, adjoint_a=True) + tf.eye(4)),
    "nested function": inner_function,
    "reversed gradient": lambda x: reversed_gradient(x) * x,
    "offset gradient": lambda x: offset_gradient(x + tf.reduce_mean(x, 1, keepdims=True)),
    "counted loop": counted_loop,
    "collecting loop": collecting_loop,
    "fixed loop": fixed_loop,
    "scan": lambda x: tf.transpose(
        tf.scan(lambda a, b: tf.tanh(a) + b, tf.transpose(x, [1, 0, 2])), [1, 0, 2]
    ),
    "map over samples": lambda x: tf.map_fn(lambda sample: sample - tf.reduce_mean(sample, 0), x),
    "branch on values": branch_on_values,
    "branch on sizes": lambda x: tf.cond(length(x) > 5, lambda: tf.tanh(x), lambda: x @ MATRIX),
    "branch on a constant": lambda x: tf.cond(MATRIX[0, 0] > 0, lambda: tf.tanh(x), lambda: x * x),
    "switch": lambda x: tf.switch_case(classes(x[0, 0]), [lambda: x, lambda: -x, lambda: x * x]),
    "wide identity": lambda x: x[..., :1] * tf.eye(length(x), length(x) + 2),
}
ON_IMAGES = {
    "same, stride 2": lambda x: tf.nn.conv2d(x, KERNEL, 2, "SAME") + tf.nn.conv2d(x, SMALL_KERNEL, 2, "SAME"),
    "same, stride 3": lambda x: tf.nn.conv2d(x, SMALL_KERNEL, (3, 1), "SAME"),
    "explicit": lambda x: tf.nn.conv2d(x, KERNEL, 2, [(0, 0), (2, 0), (0, 1), (0, 0)]),
    "dilated": lambda x: tf.nn.atrous_conv2d(x, KERNEL, 3, "SAME") + tf.nn.conv2d(x, KERNEL, 1, "SAME"),
    "dilated, valid": lambda x: tf.nn.convolution(x, KERNEL, dilations=(2, 1)),
    "depthwise": lambda x: tf.nn.depthwise_conv2d(x, KERNEL, (1, 2, 2, 1), "SAME"),
    "transposed": lambda x: tf.nn.conv2d_transpose(
        x, KERNEL, tf.shape(x) * [1, 2, 2, 1] + [0, 1, 2, 0], 2, "VALID"
    ),
    "transposed to a shape": lambda x: tf.nn.conv2d_transpose(x[:, ::2, ::2], KERNEL, with_channels(x, 4), 2),
    "max pool": lambda x: tf.nn.max_pool2d(x - 9, 3, 2, "SAME") + tf.nn.max_pool2d(x - 9, 2, 2, "SAME"),
    "valid pools": lambda x: tf.nn.max_pool2d(x, 3, 2, "VALID") + tf.nn.avg_pool2d(x, 3, 2, "VALID"),
    "average pool": lambda x: tf.nn.avg_pool2d(x, (3, 4), 1, "SAME"),
    "patches": lambda x: tf.image.extract_patches(x, [1, 3, 3, 1], [1, 2, 2, 1], [1, 1, 1, 1], "SAME"),
    "local responses": lambda x: tf.nn.local_response_normalization(x, 1),
    "bilinear": lambda x: tf.image.resize(x, (5, 14)),
    "bilinear, doubled": lambda x: tf.image.resize(x, tf.shape(x)[1:3] * 2),
    "bicubic": lambda x: tf.image.resize(x, tf.shape(x)[1:3] + 3, "bicubic"),
    "nearest": lambda x: tf.image.resize(x, tf.cast(real(tf.shape(x)[1:3]) * 0.7, tf.int32), "nearest"),
    "old resizes": lambda x: sum(
        tf.compat.v1.image.resize(x, (13, 5), method, corners)
        for method in ("bilinear", "nearest")
        for corners in (False, True)
    ),
    "central crop": lambda x: tf.image.crop_to_bounding_box(x, length(x) // 4, 1, length(x) // 2, 4),
    "flattened": lambda x: tf.reshape(x, [length(x, 0), -1, 4])[:, 3:],
    "depth to space": lambda x: tf.nn.depth_to_space(x, 2),
    "standardised": tf.image.per_image_standardization,
    "coordinates": lambda x: (
        x[..., :2] + real(tf.stack(tf.meshgrid(tf.range(length(x, 2)), tf.range(length(x))), -1))
    ),
    "fused batch norm": lambda x: tf.compat.v1.nn.fused_batch_norm(
        x, MATRIX[0], MATRIX[1], MATRIX[2], MATRIX[3] ** 2, is_training=False
    )[0],
}
ON_CLIPS = {
    "conv3d": lambda x: tf.nn.conv3d(x, CUBE, (1, 2, 1, 2, 1), "SAME"),
    "conv3d transposed": lambda x: tf.nn.conv3d_transpose(x, CUBE, tf.shape(x) * [1, 2, 2, 2, 1], 2),
    "pools": lambda x: tf.nn.avg_pool3d(x, 2, 2, "SAME") + tf.nn.max_pool3d(x, 3, 2, "SAME"),
}
CASES = {
    **{name: (function, FRAMES) for name, function in ON_FRAMES.items()},
    **{name: (function, IMAGES) for name, function in ON_IMAGES.items()},
    **{name: (function, CLIPS) for name, function in ON_CLIPS.items()},
    "space to depth": (lambda x: tf.nn.space_to_depth(x, 2), EVEN_IMAGES),
}
IN_A_GRAPH = ("same, stride 2", "counted loop", "nearest", "offset gradient", "branch on sizes")


@pytest.mark.parametrize("name", CASES)
def test_an_operation_gives_the_outputs_and_gradients_of_the_loop(name):
    assert_exact(*CASES[name])


@pytest.mark.parametrize("name", IN_A_GRAPH)
def test_it_does_in_a_graph_of_unknown_shapes(name):
    assert_exact(*CASES[name], "unknown")


@pytest.mark.parametrize("factor", [0.1, 0.7])
def test_a_size_is_scaled_in_single_precision(factor):
    """In double precision, `10 * float32(0.7)` falls short of 7."""

    def crop(x):
        return x[:, : tf.cast(real(length(x)) * factor, tf.int32)]

    assert_exact(crop, [np.ones(size, "float32") for size in (10, 30, 70, 90)], "eager", "static")


def test_a_loop_that_values_end_stops_for_each_sample_at_its_own_step():
    def shrink(x):
        return tf.while_loop(lambda y: tf.reduce_sum(y * y) > 1.7, lambda y: [0.8 * y], [x])[0]

    # XLA cannot differentiate a loop without a bound.
    assert_exact(shrink, FRAMES, "eager", "unknown", only=True)


def test_an_axis_of_unknown_length_takes_that_of_the_weights():
    function = tf.function(
        exact(lambda x: x * MATRIX[0]).__call__,
        input_signature=[tf.TensorSpec([None] * 3), tf.TensorSpec([None, 2], tf.int64)],
    )
    assert_close(function(*padded(FRAMES))[1, :5], FRAMES[1] * MATRIX[0])
