"""Compare `exact` with the loop on many generated programs. Exits with 1 if one is wrong or crashes."""

import argparse
import sys
from pathlib import Path

import torch
from tqdm import tqdm

from tests.exact.programs import generate, minimal_script, summary, sweep


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.exact.programs", description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="how many programs")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    parser.add_argument("--shrink", type=int, default=10, help="how many failures to shrink and show")
    parser.add_argument(
        "--save", type=Path, help="a folder for the shrunk programs, in place of printing them"
    )
    parser.add_argument("--show", type=int, metavar="SEED", help="print one seed's program and stop")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.show is not None:
        print(generate(options.show).script(), end="")
        return 0

    seeds = range(options.start, options.start + options.count)
    results = dict(tqdm(sweep(seeds, jobs=options.jobs), total=len(seeds), disable=None))
    failures = [seed for seed, result in results.items() if result.failed]
    for seed in failures:
        print(f"seed {seed}, {results[seed].verdict}: {results[seed].symptom}")
    for seed in failures[: options.shrink]:
        script = minimal_script(generate(seed), results[seed])
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
            (options.save / f"seed_{seed}.py").write_text(script)
        else:
            print(f"\n# seed {seed}\n{script}")
    print(summary(results))
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
