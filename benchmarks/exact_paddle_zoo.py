"""Check full-size architectures under `anybatch.paddle.exact`, and print a row of the manual's table for each.

The padding holds NaN. Where rounding in float32 moves a gradient by more than the tolerance, as it does when it puts
an activation on the other side of a ReLU's kink, the gradients are compared again in float64.
"""

import argparse
import logging
import re
import warnings

import paddle

import anybatch as ab
from benchmarks._harness import table
from tests.paddle_exact.compare import TOLERANCE, measure
from tests.paddle_exact.zoo import ZOO, in_float64, with_gradients

HEADER = ["Model", "Data", "Error", "Gradients", "Plain padding"]


def check(entry):
    """The row's figures, and whether they pass."""
    model, samples = entry.model(), entry.samples()
    with paddle.no_grad():
        plain = ab.check_padding(model, samples).error
    outputs, gradients = measure(with_gradients(model), samples)
    text = f"{gradients:.0e}"
    if gradients >= TOLERANCE:
        gradients = measure(*in_float64(model, samples)).gradients
        text += f", and {gradients:.0e} in float64"
    passes = max(outputs, gradients) < TOLERANCE and plain > 10 * TOLERANCE
    return [f"{outputs:.0e}" if outputs else "0", text, f"{plain:.0e}"], passes


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exact_paddle_zoo", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a pattern for the model's name")
    pattern = parser.parse_args().only
    names = [name for name in ZOO if re.search(pattern, name)]
    if not names:
        raise SystemExit(f"No model matches {pattern!r}.")
    logging.disable()
    warnings.simplefilter("ignore")
    rows, failed = [], []
    for name in names:
        figures, passes = check(ZOO[name])
        rows.append([name, ZOO[name].data, *figures])
        print(*rows[-1], sep="  ", flush=True)
        if not passes:
            failed.append(name)
    print(f"\n{table(HEADER, rows)}")
    raise SystemExit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
