"""Check full-size architectures under `anybatch.jax.exact`, and print a row of the manual's table for each."""

import argparse
import os
import re
import traceback

from benchmarks._harness import table

HEADER = ["Model", "Written in", "Data", "Error", "Gradients", "Plain padding"]


def architectures():
    os.environ["KERAS_BACKEND"] = "jax"
    from tests.jax_exact import models_equinox, models_flax, models_keras
    from tests.jax_exact.test_models import ARCHITECTURES

    return [
        *ARCHITECTURES,
        *models_flax.FULL_SIZE_ONLY,
        *models_equinox.FULL_SIZE_ONLY,
        *models_keras.FULL_SIZE_ONLY,
    ]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exact_jax_zoo", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a pattern for the model's name or library")
    pattern = parser.parse_args().only
    chosen = [each for each in architectures() if re.search(pattern, f"{each.name} {each.library}")]
    if not chosen:
        raise SystemExit(f"No model matches {pattern!r}.")

    import jax

    from tests.jax_exact.models import TOLERANCE, compare

    rows, failed = [], []
    for architecture in chosen:
        row = [architecture.name, architecture.library, architecture.data]
        try:
            errors = compare(architecture, full=True)
        except Exception:
            traceback.print_exc()
            failed.append(architecture.name)
            row += ["CRASH", "", ""]
        else:
            row += [f"{error:.0e}" for error in (errors.output, errors.gradient, errors.plain_padding)]
            # A model whose output ignores its input or its padding would pass whatever `exact` did.
            is_telling = min(errors.plain_padding, errors.other_input) > 10 * TOLERANCE
            if not is_telling or not max(errors.output, errors.gradient) < TOLERANCE:
                failed.append(architecture.name)
        print(*row, sep="  ", flush=True)
        rows.append(row)
        jax.clear_caches()
    print(f"\n{table(HEADER, rows)}")
    raise SystemExit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
