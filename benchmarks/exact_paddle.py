"""`anybatch.paddle.exact` on planned batches of small samples, against the plain padded model and the loop."""

import logging
import warnings
from functools import partial

import numpy as np
import paddle

import anybatch as ab
from anybatch.paddle import exact
from benchmarks._harness import interleave, main, table
from tests.paddle_exact.compare import pad, tensors_in
from tests.paddle_exact.zoo import ZOO

BATCH = 16
POOL = 512
"""The batches are planned from so many samples."""


def images(low, high, multiple=1):
    return lambda rng: (3, *(rng.integers(low // multiple, high // multiple + 1, 2) * multiple).tolist())


CASES = {
    "ResNet-50": ("32 to 64 pixels", images(32, 64)),
    "MobileNetV3": ("32 to 96 pixels", images(32, 96)),
    "EfficientNet-B0": ("32 to 64 pixels", images(32, 64)),
    "PaddleSeg U-Net": ("16 to 32 pixels", images(16, 32)),
    "PaddleSeg PP-LiteSeg": ("32 to 96 pixels", images(32, 96)),
    "PaddleSeg BiSeNetV2": ("32 to 96 pixels", images(32, 96)),
    "Transformer encoder": ("8 to 64 tokens", lambda rng: (int(rng.integers(8, 65)),)),
    "LSTM": ("8 to 64 frames", lambda rng: (int(rng.integers(8, 65)), 12)),
}


def planned_batches(entry, draw, count):
    """Some of an epoch's batches, from its smallest to its largest."""
    rng = np.random.default_rng(0)
    shapes = [draw(rng) for _ in range(POOL)]
    plan = [rows for rows in ab.BatchSampler(np.array(shapes), batch_size=BATCH) if len(rows) == BATCH]
    plan.sort(key=lambda rows: sum(np.prod(shapes[row]) for row in rows))
    chosen = [plan[(2 * index + 1) * len(plan) // (2 * count)] for index in range(count)]
    return [entry.samples([shapes[row] for row in rows]) for rows in chosen]


def infer(call, inputs):
    with paddle.no_grad():
        for arguments in inputs:
            call(*arguments)


def train(model, call, inputs):
    for arguments in inputs:
        sum(x.mean() for x in tensors_in(call(*arguments))).backward()
        model.clear_gradients(False)


def work_for(name, count):
    """The model, and each way's work in inference and in training."""
    entry = ZOO[name]
    model, batches = entry.model(), planned_batches(entry, CASES[name][1], count)
    padded = [pad(samples, 0) for samples in batches]
    ways = {
        "padded": (model, [(batch,) for batch, _ in padded]),
        "exact": (exact(model, strict=True), padded),
    }
    alone = [(paddle.to_tensor(sample[None]),) for samples in batches for sample in samples]
    inference = {way: partial(infer, *own) for way, own in {**ways, "loop": (model, alone)}.items()}
    return model, inference, {way: partial(train, model, *own) for way, own in ways.items()}


def row(name, count):
    model, inference, training = work_for(name, count)
    inferring = interleave(inference, rounds=3)
    model.train()
    stepping = interleave(training, rounds=3)
    rate = count * BATCH / inferring["exact"]
    ratios = inferring["padded"] / inferring["exact"], inferring["loop"] / inferring["exact"]
    ratios += (stepping["padded"] / stepping["exact"],)
    return name, CASES[name][0], f"{rate:.0f}", *(f"{ratio:.2f}" for ratio in ratios)


def run(scale):
    logging.disable()
    warnings.filterwarnings("ignore", module="paddle")
    rows = [row(name, 2 * scale) for name in CASES]
    header = [
        "Model",
        "Sizes",
        "Samples a second",
        "Against padding",
        "Against the loop",
        "Training, against padding",
    ]
    return f"""
## Exact batches in Paddle

`exact` on planned batches of {BATCH}, in Paddle {paddle.__version__}. The ratios are of speed:
above 1, `exact` is faster. Plain padding gives wrong results. Training is a forward and a backward pass.

{table(header, rows)}
"""


if __name__ == "__main__":
    main(run)
