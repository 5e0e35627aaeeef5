"""Interleaved timing, and writing a benchmark's section into docs/benchmarks.md."""

import argparse
import os
import random
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
DATA = Path(os.environ.get("ANYBATCH_DATA", ROOT.parent / "shared" / "data"))
PAGE = ROOT / "docs" / "benchmarks.md"
SECTIONS = re.findall(r"<!-- (\w+) -->", PAGE.read_text("utf-8"))
"""The benchmarks, in the page's order. A new one adds itself to the page when it first runs."""
_scale = 1
"""Work that is this many times larger is timed in as many times fewer rounds."""


def interleave(work: Mapping[str, Callable[[], object]], *, rounds: int = 15, warmup: int = 1) -> dict:
    """Median seconds per call. Each round runs every candidate once, in a new order."""
    rounds = -(-rounds // _scale)
    times = {name: [] for name in work}
    order = random.Random(0)
    for round_ in range(-warmup, rounds):
        for name in order.sample(list(work), len(work)):
            start = time.perf_counter()
            work[name]()
            if round_ >= 0:
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def shape_table(name: str) -> dict:
    """The integer columns of one table of real sizes, by header."""
    rows = np.genfromtxt(DATA / "shapes" / f"{name}.csv", delimiter=",", names=True, dtype=np.int64)
    return {column: rows[column] for column in rows.dtype.names}


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def plot_path(name: str) -> Path:
    """Where a section saves a plot; the page shows it as `![...](plots/<name>)`."""
    (PAGE.parent / "plots").mkdir(exist_ok=True)
    return PAGE.parent / "plots" / name


def publish(name: str, section: str) -> None:
    block = f"<!-- {name} -->\n{section.strip()}\n\nCommand: `python -m benchmarks.{name}`\n<!-- /{name} -->"
    page, found = re.subn(
        f"<!-- {name} -->.*?<!-- /{name} -->", lambda _: block, PAGE.read_text("utf-8"), flags=re.DOTALL
    )
    PAGE.write_text(page if found else f"{page}\n{block}\n", "utf-8")


def main(run: Callable[[int], str]) -> None:
    """Run one benchmark. Only a run at the ordinary size rewrites the page."""
    global _scale
    parser = argparse.ArgumentParser(description=sys.modules[run.__module__].__doc__)
    parser.add_argument("--scale", type=int, default=1, help="multiply the size of the work")
    parser.add_argument("--dry", action="store_true", help="print the figures and leave the page alone")
    options = parser.parse_args()
    _scale = options.scale
    section = run(options.scale)
    print(section)
    if options.scale == 1 and not options.dry:
        publish(Path(sys.modules[run.__module__].__file__).stem, section)
