"""`anybatch.jax.exact` against the plain padded model, both under `jit`, on planned batches of small samples."""

import os
from functools import partial

os.environ["KERAS_BACKEND"] = "jax"

import jax
import numpy as np

import anybatch as ab
from anybatch.jax import exact
from benchmarks._harness import interleave, main, shape_table, table
from benchmarks._plan_tables import coco
from tests.jax_exact import models_flax, models_keras
from tests.jax_exact.models import padded, random_sample


def planned(sizes, rows):
    """The planned batch with the median padding, among those that have any."""
    plan = [each for each in ab.BatchSampler(sizes, batch_size=rows) if len(each) == rows]
    plan = [each for each in plan if np.ptp(sizes[each], axis=0).any()]
    plan.sort(key=lambda each: sizes[each].max(axis=0).prod() / sizes[each].prod(axis=1).sum())
    return sizes[plan[len(plan) // 2]].astype(np.int32)


def images(rows, short, long):
    return np.pad(planned(coco(short, long), rows), [(0, 0), (0, 1)], constant_values=3)


def sentences(rows):
    return planned(shape_table("multi30k_en_de")["source_tokens"][:, None], rows)


def with_batch_statistics(module):
    """Gives the output and the new running statistics."""
    return partial(module.apply, train=True, mutable=["batch_stats"])


def training_step(forward, weights, *batch):
    def loss(weights):
        output = forward(weights, *batch)
        output, state = output if isinstance(output, tuple) else (output, None)
        return (output**2).mean(), state

    gradients, state = jax.grad(loss, has_aux=True)(weights)
    return jax.tree.map(lambda weight, gradient: weight - 1e-3 * gradient, weights, gradients), state


def with_sizes(apply):
    fast = exact(apply, strict=True)
    return lambda weights, batch, sizes: fast(weights, batch, ("shared", sizes))


def finished(function, *arguments):
    return jax.block_until_ready(function(*arguments))


def measure(name, model, sizes, scale, train=None):
    rng = np.random.default_rng(0)
    sizes = np.tile(sizes, (scale, 1))
    samples = [random_sample(rng, tuple(shape)) for shape in sizes.tolist()]
    batch = padded(samples, (len(sizes), *sizes.max(0)), 0)
    row = [name, f"{1 - sizes.prod(1).sum() / batch.size:.0%}"]
    weights, batch, sizes = jax.device_put((model.weights, batch, sizes))
    train = train or model.apply
    passes = [
        (model.apply, with_sizes(model.apply), 9),
        (partial(training_step, train), partial(training_step, with_sizes(train)), 5),
    ]
    for plain, fast, rounds in passes:
        work = {
            "plain": partial(finished, jax.jit(plain), weights, batch),
            "exact": partial(finished, jax.jit(fast), weights, batch, sizes),
        }
        seconds = interleave(work, rounds=rounds)
        row += [f"{1000 * seconds['exact']:,.0f}", f"{seconds['plain'] / seconds['exact']:.2f}"]
    print(*row, sep="  ", flush=True)
    return row


def cases():
    yield (
        "ResNet-50, 16 images at 48/80",
        models_flax.resnet50(True),
        images(16, 48, 80),
        with_batch_statistics(models_flax.ResNet()),
    )
    mobile = models_keras.application("MobileNetV3Small", None, True, include_preprocessing=False)
    yield "MobileNetV3-Small, 16 images at 100/171", mobile, images(16, 100, 171), None
    unet = models_flax.from_nnx(partial(models_flax.UNet, (16, 32, 64, 128)))
    yield "U-Net, 16 wide, 8 images at 64/110", unet, images(8, 64, 110), None
    yield "Transformer encoder, 32 sentences", models_flax.transformer(True), sentences(32), None
    yield "Bidirectional LSTM, 32 sentences", models_flax.lstm(True), sentences(32), None


def run(scale):
    rows = [measure(name, model, sizes, scale, train) for name, model, sizes, train in cases()]
    header = [
        "Model and batch",
        "Padding",
        "Forward, ms",
        "Against plain",
        "Training step, ms",
        "Against plain",
    ]
    return f"""## Exact batches in JAX

One planned batch under `jit` with traced sizes, in float32 on {os.cpu_count()} CPU cores. Images have COCO's shapes,
and sentences Multi30k's lengths. The ratios are the speed of `exact` over that of the plain padded model, which has no
mask and gives wrong results. In the training step ResNet-50 takes batch statistics, and the other models keep theirs
frozen.

{table(header, rows)}"""


if __name__ == "__main__":
    main(run)
