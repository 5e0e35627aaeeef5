"""Compare `exact` with the loop on many generated programs. Exits with 1 if one is wrong or crashes."""

import argparse
import sys
from pathlib import Path

from tqdm import tqdm

from tests.programs import load, minimal_script
from tests.programs._framework import MODULES
from tests.programs._sweep import program_of, summary, sweep


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.programs", description=__doc__)
    parser.add_argument("--framework", choices=MODULES, required=True)
    parser.add_argument("--count", type=int, default=1000, help="how many programs")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    parser.add_argument(
        "--each-recipe", action="store_true", help="short programs that end in each recipe in turn"
    )
    parser.add_argument("--shrink", type=int, default=10, help="how many failures to shrink and show")
    parser.add_argument(
        "--save", type=Path, help="a folder for the shrunk programs, in place of printing them"
    )
    parser.add_argument("--show", type=int, metavar="SEED", help="print one seed's program and stop")
    options = parser.parse_args()
    framework = load(options.framework)
    framework.use_one_thread()
    if options.show is not None:
        program = program_of(framework, options.show, each_recipe=options.each_recipe)
        print(framework.script(program), end="")
        return 0

    seeds = range(options.start, options.start + options.count)
    checked = sweep(framework.name, seeds, jobs=options.jobs, each_recipe=options.each_recipe)
    results = {}
    for seed, result in tqdm(checked, total=len(seeds), disable=None):
        results[seed] = result
        if result.failed:
            tqdm.write(f"seed {seed}, {result.verdict}: {result.symptom}")
    failures = [seed for seed, result in results.items() if result.failed]
    for seed in failures[: options.shrink]:
        program = program_of(framework, seed, each_recipe=options.each_recipe)
        script = minimal_script(framework, program, results[seed])
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
            (options.save / f"seed_{seed}.py").write_text(script)
        else:
            print(f"\n# seed {seed}\n{script}")
    print(summary(framework, results))
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
