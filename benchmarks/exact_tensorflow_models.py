"""Run the TensorFlow zoo through `exact` at full size, with NaN in the padding, and compare with the loop.

It prints a row for each model, and fails if an error is above the tolerance or if plain padding is right too.
"""

import argparse
import re
import sys
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from anybatch.tensorflow import exact
from benchmarks._harness import table
from benchmarks.exact_tensorflow_zoo import CASES, calibrated, samples_of

TOLERANCE = 1e-4
MODES = ("eager", "static", "unknown", "xla")


class Errors(NamedTuple):
    """The largest differences from the loop, as shares of the largest magnitude."""

    output: float
    gradient: float
    plain_padding: float


def padded(samples, *, fill=None, margin=1):
    """The batch and its sizes. Each axis that varies has some padding in every sample."""
    sizes = np.array([sample.shape for sample in samples])
    shape = sizes.max(0) + margin * (np.ptp(sizes, axis=0) > 0)
    if fill is None:
        fill = np.nan if samples[0].dtype.kind == "f" else 10**6
    batch = np.full((len(samples), *shape), fill, samples[0].dtype)
    for row, sample in zip(batch, samples):
        row[tuple(map(slice, sample.shape))] = sample
    return tf.constant(batch), sizes


def in_mode(mode, function, batch, sizes):
    """`function(batch, sizes)` eagerly, or in a graph whose shapes are static or unknown, or through XLA."""
    if mode == "eager":
        return function(batch, sizes)
    signature = None
    if mode == "unknown":
        shape = [None, *np.where(np.ptp(sizes, axis=0) > 0, None, batch.shape[1:])]
        signature = [tf.TensorSpec(shape, batch.dtype), tf.TensorSpec([None, sizes.shape[1]], tf.int64)]
    options = {"input_signature": signature, "jit_compile": mode == "xla", "autograph": False}
    return tf.function(function, **options)(batch, tf.constant(sizes, tf.int64))


def error(found, expected, scale=None):
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    if found.shape != expected.shape:
        return np.inf
    gap = np.abs(found - expected).max(initial=0)
    return np.inf if np.isnan(gap) else gap / (scale or np.abs(expected).max(initial=0) or 1)


def gradients(tape, loss, sources):
    found = tape.gradient(loss, sources)
    return [
        tf.zeros_like(x) if each is None else tf.convert_to_tensor(each) for x, each in zip(sources, found)
    ]


def loss_of(output):
    """It gives each element a gradient of its own, and the zeros in the padding none."""
    return tf.reduce_sum(tf.sin(output)) if output.dtype.is_floating else tf.zeros(())


def with_gradients(call, x, weights):
    sources = [x] if x.dtype.is_floating else []
    with tf.GradientTape() as tape:
        tape.watch(sources)
        output = call(x)
        loss = loss_of(output[0] if isinstance(output, tuple) else output)
    return output, gradients(tape, loss, [*weights, *sources])


def loop(model, samples):
    weights = getattr(model, "trainable_variables", ())
    return [with_gradients(model, tf.constant(sample[None]), weights) for sample in samples]


def errors_of(model, samples, alone, mode):
    """Those of the outputs and of the gradients, given the results of `loop`."""
    weights = getattr(model, "trainable_variables", ())
    fast = exact(model, strict=True, with_sizes=True)

    def run(batch, sizes):
        return with_gradients(lambda x: fast(x, sizes), batch, weights)

    batch, sizes = padded(samples)
    (output, output_sizes), found = in_mode(mode, run, batch, sizes)
    expected = np.zeros(output.shape)
    for row, (own, _) in enumerate(alone):
        own = own.numpy().reshape(own.shape[own.shape.rank == output.shape.rank :])
        assert tuple(output_sizes[""][row].numpy()) == own.shape
        expected[(row, *map(slice, own.shape))] = own
    totals = [sum(own[index] for _, own in alone) for index in range(len(weights))]
    # A weight whose gradient cancels, such as the bias of attention's keys, has only rounding left.
    scale = max((np.abs(total).max() for total in totals), default=0)
    gradient_errors = [error(ours, theirs, scale) for ours, theirs in zip(found, totals)]
    if batch.dtype.is_floating:
        inputs, _ = padded([own[-1].numpy()[0] for _, own in alone], fill=0)
        gradient_errors.append(error(found[-1], inputs))
    return error(output, expected), max(gradient_errors, default=0)


def plain_padding_error(model, samples, alone):
    outputs = model(padded(samples, fill=0 if samples[0].dtype.kind == "f" else 1, margin=0)[0]).numpy()
    return max(error(row[tuple(map(slice, own.shape[1:]))], own[0]) for row, (own, _) in zip(outputs, alone))


def measure(case, modes):
    model, samples = calibrated(case), samples_of(case)
    alone = loop(model, samples)
    found = [errors_of(model, samples, alone, mode) for mode in modes]
    return Errors(*np.max(found, axis=0), plain_padding_error(model, samples, alone))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the models' names")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["eager", "unknown"])
    options = parser.parse_args()
    rows, failed = [], []
    for name, case in CASES.items():
        if re.search(options.only, name):
            errors = measure(case, options.modes)
            rows.append([name, case.data, *(f"{number:.0e}" for number in errors)])
            print(*rows[-1], file=sys.stderr, flush=True)
            if max(errors.output, errors.gradient) > TOLERANCE or errors.plain_padding < 10 * TOLERANCE:
                failed.append(name)
    print(table(["Model", "Data", "Output error", "Gradient error", "Error of plain padding"], rows))
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
