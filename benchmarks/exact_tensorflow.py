"""Keras models through `exact` against the plain padded model, both in a `tf.function`, on planned batches."""

from functools import partial

import numpy as np
import tensorflow as tf

import anybatch as ab
from anybatch.tensorflow import exact
from benchmarks import exact_tensorflow_zoo as zoo
from benchmarks._harness import interleave, main, shape_table, table
from benchmarks._plan_tables import coco
from benchmarks.exact_tensorflow_models import padded

ROWS = 16


def planned(sizes):
    """The sizes in the planned batch with the median padding, among those that have any."""
    plan = [rows for rows in ab.BatchSampler(sizes, batch_size=ROWS) if len(rows) == ROWS]
    plan = [rows for rows in plan if np.ptp(sizes[rows], axis=0).any()]
    plan.sort(key=lambda rows: sizes[rows].max(axis=0).prod() / sizes[rows].prod(axis=1).sum())
    return sizes[plan[len(plan) // 2]].tolist()


def images(short, long, multiple=1):
    sizes = -(-coco(short, long) // multiple) * multiple
    return [(*size, 3) for size in planned(sizes)]


def recordings(*features):
    """The lengths of 256 of LibriSpeech's recordings, at 6 frames a second."""
    lengths = np.random.default_rng(0).choice(shape_table("librispeech")["samples"], 256) // 2560
    return [(*size, *features) for size in planned(lengths[:, None])]


CASES = {
    "ResNet-50, images at 64/110": lambda: zoo.CASES["ResNet-50"]._replace(shapes=images(64, 110)),
    "MobileNetV3-Small, images at 100/171": lambda: zoo.CASES["MobileNetV3-Small"]._replace(
        shapes=images(100, 171)
    ),
    "EfficientNet-B0, images at 64/110": lambda: zoo.CASES["EfficientNet-B0"]._replace(
        shapes=images(64, 110)
    ),
    "U-Net, 16 wide, images at 64/110": lambda: zoo.Case(partial(zoo.unet, 16), "images", images(64, 110, 8)),
    "Transformer encoder, 256 wide": lambda: zoo.Case(
        partial(zoo.transformer, 256, 4), "tokens", recordings()
    ),
    "LSTM, 256 wide": lambda: zoo.Case(partial(zoo.lstm, 256), "frames", recordings(8)),
}


def passes(case, training, jit_compile=False):
    """A pass through `exact`, and one through the plain model. Their shapes are unknown, unless XLA compiles them."""
    model = case.build()
    batch, sizes = padded(zoo.samples_of(case), fill=0, margin=0)
    optimizer = tf.keras.optimizers.SGD(1e-6)
    optimizer.build(model.trainable_weights)

    def step(call, *inputs):
        if not training:
            return call(*inputs, training=False)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(call(*inputs, training=True)))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))
        return loss

    specs = [
        tf.TensorSpec(model.inputs[0].shape, batch.dtype),
        tf.TensorSpec([None, sizes.shape[1]], tf.int64),
    ]
    inputs = [batch, tf.constant(sizes)]
    work = {}
    for name, call, count in (("exact", exact(model, strict=True), 2), ("plain", model, 1)):
        signature = None if jit_compile else specs[:count]
        function = tf.function(partial(step, call), signature, autograph=False, jit_compile=jit_compile)
        work[name] = partial(function, *inputs[:count])
    return work


def run(scale: int = 1) -> str:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    rows = []
    for name, make in CASES.items():
        row = [name]
        for training in (False, True):
            times = interleave(passes(make(), training), rounds=(5 if training else 11) * scale**2)
            row += [f"{ROWS / times['exact']:.0f}", f"{times['plain'] / times['exact']:.2f}"]
        rows.append(row)
    header = ["Model", "Inference, samples a second", "Against plain padding"]
    header += ["Training step, samples a second", "Against plain padding"]
    return f"""## Exact batches in TensorFlow

Keras models in a `tf.function` with unknown shapes, as `fit` runs them on a CPU: one thread, float32, and one planned
batch of {ROWS}. Images have COCO's shapes, and sequences LibriSpeech's lengths at 6 frames a second. Each ratio is the
throughput of `exact` over that of the plain padded model, whose results are wrong.

{table(header, rows)}"""


if __name__ == "__main__":
    main(run)
