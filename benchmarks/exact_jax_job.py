"""A whole job in JAX on 200 images of different sizes, compilation included: `predict` and `exact` against the loop."""

import os
import time
from functools import partial

import jax
import numpy as np

import anybatch as ab
from anybatch.jax import exact, predict
from benchmarks._harness import main, table
from benchmarks._plan_tables import coco
from tests.jax_exact.models import TOLERANCE, difference, random_sample
from tests.jax_exact.models_flax import IMAGE, ResNet, from_linen


def loop(apply, weights, images):
    compiled = jax.jit(apply)
    return [compiled(weights, image[None])[0] for image in images]


def with_predict(apply, weights, images):
    return predict(partial(apply, weights), images, strict=True, progress=False)


def with_batches(apply, weights, images, max_shapes):
    fast = exact(apply, strict=True)
    compiled = jax.jit(lambda weights, batch, sizes: fast(weights, batch, ("shared", sizes)))
    samples = [{"image": image, "index": index} for index, image in enumerate(images)]
    results = [None] * len(images)
    for batch, sizes in ab.jax.batch(
        samples, batch_size=16, max_shapes=max_shapes, with_sizes=True, real="real"
    ):
        outputs = np.asarray(compiled(weights, batch["image"], sizes["image"]))
        for row in np.flatnonzero(batch["real"]):
            results[np.asarray(batch["index"])[row]] = outputs[row]
    return results


def run(scale):
    rng = np.random.default_rng(0)
    shapes = np.unique(np.concatenate([coco(short, 110) for short in (48, 56, 64, 72)]), axis=0)
    shapes = rng.permutation(shapes)[:200].tolist() * scale
    images = [random_sample(rng, (*shape, 3)) for shape in shapes]
    apply, weights = from_linen(ResNet((1, 1, 1, 1)), IMAGE, gain=1.0)
    weights = jax.device_put(weights)
    ways = {
        "`predict`": with_predict,
        "`exact` under `jit`, on `batch(max_shapes=4)`": partial(with_batches, max_shapes=4),
        "`exact` under `jit`, on `batch(max_shapes=8)`": partial(with_batches, max_shapes=8),
        "The loop under `jit`": loop,
    }
    seconds, results = {}, {}
    for name, way in ways.items():
        jax.clear_caches()
        start = time.perf_counter()
        results[name] = np.stack(jax.device_get(way(apply, weights, images)))
        seconds[name] = time.perf_counter() - start
        print(f"{name}  {seconds[name]:.1f} s", flush=True)

    rows = []
    *_, baseline = ways
    for name in ways:
        error = difference(results[name], results[baseline])
        assert error < TOLERANCE, f"{name} is off by {error}"
        rows.append(
            [name, f"{seconds[name]:.1f}", f"{seconds[baseline] / seconds[name]:.1f}", f"{error:.0e}"]
        )
    different = len(set(map(tuple, shapes)))
    return f"""## A whole job in JAX

ResNet-14 on {len(images)} images of {different} different sizes, from COCO's shapes at 48/110 to 72/110, on
{os.cpu_count()} CPU cores. Each way runs once from empty caches, so its time includes planning, tracing and compiling.
The loop compiles for every size. The error is the largest difference from the loop's outputs, as a share of their
scale.

{table(["Way", "Seconds", "Against the loop", "Error"], rows)}"""


if __name__ == "__main__":
    main(run)
