"""Check many seeds, and count the verdicts."""

import multiprocessing
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.programs._framework import load
from tests.programs._result import OUTCOMES, VERDICTS
from tests.programs._shrink import shrink

_COLUMNS = ("programs", "right", "batched", *VERDICTS[1:])
_COMMON_REASONS = 30


def sweep(name, seeds, *, jobs=1, each_recipe=False):
    """Yield each seed and its result, in order."""
    check_seed = partial(_check_seed, name, each_recipe)
    if jobs == 1:
        yield from zip(seeds, map(check_seed, seeds))
        return
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, initializer=_set_up, initargs=(name,)) as pool:
        yield from zip(seeds, pool.map(check_seed, seeds, chunksize=20))


def program_of(framework, seed, *, each_recipe):
    """With `each_recipe`, successive seeds give short programs that end in each recipe in turn."""
    if not each_recipe:
        return framework.generate(seed)
    recipes = list(framework.recipes)
    recipe = recipes[seed % len(recipes)]
    program = next(framework.programs_ending_in(recipe, start=1000 * seed), None)
    assert program is not None, f"{framework.name} rejects every step made from {recipe.template}"
    return program


def _set_up(name):
    load(name).use_one_thread()


def _check_seed(name, each_recipe, seed):
    framework = load(name)
    return framework.check(program_of(framework, seed, each_recipe=each_recipe))


def minimal_script(framework, program, result):
    """A failing program, shrunk, as a file whose first lines say what goes wrong."""
    program, result = shrink(framework, program, result)
    lines = [f"{result.verdict}: {result.symptom}", *result.detail.splitlines()[:6]]
    return "".join(f"# {line}\n" for line in lines) + framework.script(program)


def summary(framework, results):
    """A table with a row for each profile. "batched" counts the right programs that had no fallback."""
    rows = {}
    total = Counter()
    for seed, result in results.items():
        counts = Counter(["programs", result.verdict])
        counts["batched"] = int(result.verdict == "right" and result.batched and result.compared > 0)
        rows.setdefault(framework.profile_of(seed), Counter()).update(counts)
        total.update(counts)
        total.update(compared=result.compared, gradients=result.differentiated, faults=result.loop_faults)
    lines = _table(_COLUMNS, [*sorted(rows.items()), ("all", total)])
    lines.append(
        f"Outputs were compared for {total['compared']} runs of a batch, gradients for {total['gradients']}."
    )
    lines.append(f"The loop was wrong about {total['faults']} gradients.")
    return "\n".join(lines + _by_route(results) + _common_reasons(results))


def _by_route(results):
    rows = {}
    for result in results.values():
        for (route, outcome), count in result.runs.items():
            rows.setdefault(route, Counter())[outcome] += count
    return ["", "Batches, by route:", *_table(OUTCOMES, rows.items())] if rows else []


def _common_reasons(results):
    seeds = {}
    for seed, result in results.items():
        for reason in result.reasons:
            seeds.setdefault(re.sub(r"(?<!\w)\d+", "N", reason), {})[seed] = None
    lines = ["", "Programs that fell back or were refused, by reason:"] if seeds else []
    for reason in sorted(seeds, key=lambda reason: -len(seeds[reason]))[:_COMMON_REASONS]:
        lines.append(f"{len(seeds[reason]):6}  {reason:.200}, as seed {next(iter(seeds[reason]))}")
    return lines


def _table(columns, rows):
    lines = [" " * 10 + "".join(f"{column:>16}" for column in columns)]
    for name, counts in rows:
        lines.append(f"{name:10}" + "".join(f"{counts[column]:16}" for column in columns))
    return lines
