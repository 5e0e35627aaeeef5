"""Run the models of Transformers, timm and torchvision through `exact`, and write docs/exact-models.md.

Each result is saved as it comes, so --resume continues a sweep that was stopped.
"""

import argparse
import json
import multiprocessing
import os
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks._exact_check import Result, judge
from benchmarks._harness import ROOT, table
from benchmarks._transformers_cases import transformers_cases
from benchmarks._vision_cases import timm_cases, torchvision_cases

PAGE = ROOT / "docs" / "exact-models.md"
LIBRARIES = {"transformers": transformers_cases, "timm": timm_cases, "torchvision": torchvision_cases}
VERDICTS = ("fast", "partly per sample", "per sample", "WRONG", "CRASH")


def choose(only: str | None) -> list[str]:
    """The models, as library/name, of one library, of a pattern, or all."""
    names = []
    for library, cases in LIBRARIES.items():
        if only in LIBRARIES and only != library:
            continue
        for model in cases():
            name = f"{library}/{model}"
            if only is None or re.search(only, name):
                names.append(name)
    return names


def measure(name: str) -> Result:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    library, model = name.split("/")
    return judge(LIBRARIES[library]()[model]())


def measure_all(names: Sequence[str], jobs: int) -> Iterator[Result]:
    if jobs == 1:
        yield from map(measure, names)
        return
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        yield from pool.map(measure, names)
    finally:
        pool.shutdown(cancel_futures=True)


def rounded(number: float | None) -> str:
    if number is None:
        return ""
    if number == 0:
        return "0"
    return f"{number:.0e}"


def summary(results: Mapping[str, Result]) -> str:
    counts = Counter(result.verdict for result in results.values())
    parts = [f"{verdict} {counts[verdict]}" for verdict in VERDICTS]
    return f"{len(results)} models: {', '.join(parts)}."


def section(library: str, results: Mapping[str, Result]) -> str:
    with_gradients = any(result.gradient_error is not None for result in results.values())
    rows = []
    for name, result in results.items():
        second = result.gradient_error if with_gradients else result.plain_error
        detail = result.detail.partition("\n")[0][:120].replace("|", "\\|")
        rows.append(
            (f"`{name.split('/')[1]}`", result.verdict, rounded(result.error), rounded(second), detail)
        )
    header = ["Model", "Runs", "Error", "Gradients" if with_gradients else "Plain padding", "Why, or remark"]
    title = f"## {library} {version(library).partition('+')[0]}"
    return "\n\n".join([title, summary(results), table(header, rows)])


def publish(library: str, results: Mapping[str, Result]) -> None:
    start, end = f"<!-- {library} -->", f"<!-- /{library} -->"
    before, _, rest = PAGE.read_text("utf-8").partition(start)
    after = rest.partition(end)[2]
    PAGE.write_text(f"{before}{start}\n{section(library, results)}\n{end}{after}", "utf-8")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exact_models", description=__doc__)
    parser.add_argument(
        "only", nargs="?", help=f"one of {', '.join(LIBRARIES)}; or a pattern, which leaves the page alone"
    )
    parser.add_argument("--jobs", type=int, default=2, help="the number of processes (default: 2)")
    parser.add_argument("--dry", action="store_true", help="print the results and leave the page alone")
    parser.add_argument("--verbose", action="store_true", help="print every fallback and traceback")
    parser.add_argument("--resume", action="store_true", help="keep the results that the last run saved")
    saved = Path(tempfile.gettempdir()) / "anybatch-exact-sweep.json"
    parser.add_argument("--results", type=Path, default=saved, help="the file that holds the saved results")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    names = choose(options.only)
    if not names:
        raise SystemExit(f"No model matches {options.only!r}. Names look like timm/resnet18d.")

    saved = {}
    if options.resume and options.results.exists():
        saved = json.loads(options.results.read_text())
    pending = [name for name in names if name not in saved]
    for name, result in zip(pending, measure_all(pending, options.jobs), strict=True):
        saved[name] = asdict(result)
        options.results.write_text(json.dumps(saved))
        errors = [rounded(result.error), rounded(result.gradient_error)]
        print(name, result.verdict, *errors, result.detail.partition("\n")[0], flush=True)
        if options.verbose:
            for note in result.log:
                print(f"    {note}", flush=True)

    results = {name: Result(**saved[name]) for name in names}
    for library in LIBRARIES:
        own = {name: result for name, result in results.items() if name.startswith(f"{library}/")}
        if own:
            print(f"{library}, {summary(own)}")
        if options.only in (None, library) and not options.dry:
            publish(library, own)
    raise SystemExit(any(result.verdict in ("WRONG", "CRASH") for result in results.values()))


if __name__ == "__main__":
    main()
