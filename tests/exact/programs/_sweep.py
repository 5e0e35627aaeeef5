"""Check many seeds, and count the verdicts."""

import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch

from tests.exact.programs._check import VERDICTS, check_program
from tests.exact.programs._generate import generate, profile_of
from tests.exact.programs._shrink import shrink

_COLUMNS = ("programs", "right", "batched", *VERDICTS[1:])


def sweep(seeds, *, jobs=1):
    """Yield each seed and its result, in order."""
    if jobs == 1:
        yield from zip(seeds, map(_check_seed, seeds))
        return
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        yield from zip(seeds, pool.map(_check_seed, seeds, chunksize=50))


def _check_seed(seed):
    return check_program(generate(seed))


def minimal_script(program, result):
    """A failing program, shrunk, as a file whose first lines say what goes wrong."""
    program, result = shrink(program, result)
    lines = [f"{result.verdict}: {result.symptom}", *result.detail.splitlines()[:6]]
    return "".join(f"# {line}\n" for line in lines) + program.script()


def summary(results):
    """A table with a row for each profile. "batched" counts the right programs that had no fallback."""
    rows = {}
    total = Counter()
    for seed, result in results.items():
        counts = Counter(["programs", result.verdict])
        counts["batched"] = int(result.verdict == "right" and result.batched and result.compared > 0)
        rows.setdefault(profile_of(seed), Counter()).update(counts)
        total.update(counts)
        total.update(compared=result.compared, gradients=result.differentiated, faults=result.loop_faults)
    lines = [" " * 10 + "".join(f"{column:>16}" for column in _COLUMNS)]
    for name, counts in [*sorted(rows.items()), ("all", total)]:
        lines.append(f"{name:10}" + "".join(f"{counts[column]:16}" for column in _COLUMNS))
    lines.append(
        f"Outputs were compared for {total['compared']} runs of a batch, gradients for {total['gradients']}."
    )
    lines.append(f"The loop was wrong about {total['faults']} gradients.")
    return "\n".join(lines)
