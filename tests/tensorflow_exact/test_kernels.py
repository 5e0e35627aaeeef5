"""TensorFlow's own kernels against the neutral ones that they replace."""

import numpy as np
import tensorflow as tf

from anybatch._exact import traced
from anybatch.tensorflow._exact._kernels import KERNELS


def test_images_of_few_channels_move_as_they_do_axis_by_axis():
    rng = np.random.default_rng(0)
    for _ in range(30):
        images = tf.constant(rng.normal(size=(3, *rng.integers(1, 6, 2), 2)))
        moves = []
        for axis in (1, 2):
            least, most = sorted(rng.integers(0, 4, 2).tolist())
            amounts = tf.constant(rng.integers(least, most + 1, 3), tf.int32)
            moves.append((axis, amounts, least, most, int(rng.integers(1, 9))))
        expected = traced.Kernels.shift_axes(KERNELS, images, moves, -7.0)
        assert np.array_equal(KERNELS.shift_axes(images, moves, -7.0), expected)
