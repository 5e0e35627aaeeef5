"""Small `tf.data` pipelines for the tests."""

import numpy as np

from tests.support import need

tf = need("tensorflow")


def stream(samples):
    """A dataset whose graph knows only the lengths that all of the samples share."""

    def spec(*values):
        if isinstance(values[0], str):
            return tf.TensorSpec((), tf.string)
        shapes = zip(*map(np.shape, values))
        return tf.TensorSpec(
            [n[0] if len(set(n)) == 1 else None for n in shapes], np.asarray(values[0]).dtype
        )

    return tf.data.Dataset.from_generator(
        lambda: samples, output_signature=tf.nest.map_structure(spec, *samples)
    )


def images(sizes, channels=3):
    """Sample `i` has its id and an image full of `i + 1`, made in the graph."""

    def make(index, size):
        image = tf.fill([size[0], size[1], channels], tf.cast(index + 1, tf.float32))
        return {"id": index, "image": image}

    sizes = tf.data.Dataset.from_tensor_slices(np.asarray(sizes, np.int32)).enumerate()
    return sizes.map(tf.autograph.experimental.do_not_convert(make))


def random_sizes(count, seed=0, low=8, high=40):
    return np.random.default_rng(seed).integers(low, high, (count, 2))
