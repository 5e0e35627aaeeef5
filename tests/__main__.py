"""Run every folder of tests, or the named ones, each in a process of its own.

Frameworks start threads that make a later fork unsafe, and some tests check what is not imported.

    python -m tests                  everything
    python -m tests quick            the files in QUICK, for use while editing
    python -m tests plan paddle      these folders, on the newest frameworks
    python -m tests oldest/paddle    a folder's share of OLDEST, on the oldest frameworks
    python -m tests oldest           all of OLDEST
"""

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

HERE = Path(__file__).resolve().parent
OLDEST_PYTHON = HERE.parent / ".venv-oldest" / "bin" / "python"

# What runs in .venv-oldest as well: for each folder, the files in it, or "." for all of them.
OLDEST = {
    "paddle": (
        "test_backend.py",
        "test_conformance.py",
        "test_kills.py",
        "test_loader.py",
        "test_padded.py",
        "test_planning.py",
        "test_stateful.py",
        "test_stock_loader.py",
        "test_tensors.py",
    ),
    "toolkits": (".",),
    "tensorflow": (
        "test_conformance.py",
        "test_distribute.py",
        "test_equal_shapes.py",
        "test_keras.py",
        "test_stored.py",
    ),
    "tensorflow_exact": ("test_keras.py", "test_internals.py"),
    "paddle_exact": ("test_predict.py",),
    "doctor_frameworks": ("test_paddle.py", "test_paddledet_configs.py", "test_paddleseg_configs.py"),
}

# The main tests of each part, with PyTorch as the only framework. Together they must stay under a minute on two cores.
QUICK = {
    "exact": ("test_inputs.py", "test_rules.py", "test_wrapper.py"),
    "collate": ("test_defaults.py", "test_faults.py", "test_laws.py", "test_layouts.py", "test_uncollate.py"),
    "plan": ("test_loader.py", "test_sampler.py", "test_stored.py", "test_stored_loaders.py"),
    "doctor": ("test_boxes.py", "test_fixes.py", "test_masks.py", "test_odd_samples.py"),
    "geometry": ("test_record_format.py", "test_resize.py", "test_restore.py"),
    "loader": ("test_stock_arguments.py",),
    "product": ("test_source.py",),
}

SUBSETS = {"oldest": OLDEST, "quick": QUICK}

# The longest start first, so that the last ones to finish are short.
SLOWEST = (
    "jax_exact",
    "tensorflow_exact",
    "oldest/toolkits",
    "toolkits",
    "tensorflow",
    "exact",
    "paddle",
    "paddle_exact",
    "oldest/paddle",
    "plan",
    "memory",
    "exact_models",
    "doctor",
    "product",
    "predict",
    "ranks",
    "loader",
    "manual",
)
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "2", "NO_ALBUMENTATIONS_UPDATE": "1"}


def outcomes(report):
    """How many tests of a JUnit report passed, failed and were skipped."""
    counts = Counter()
    for case in ElementTree.parse(report).iter("testcase"):
        if case.find("failure") is not None or case.find("error") is not None:
            counts["failed"] += 1
        elif case.find("skipped") is not None:
            counts["skipped"] += 1
        else:
            counts["passed"] += 1
    return counts


def run(name):
    """Run one folder, such as `plan` or `oldest/paddle`, and count its outcomes."""
    subset, _, folder = name.rpartition("/")
    python = OLDEST_PYTHON if subset == "oldest" else Path(sys.executable)
    files = SUBSETS[subset][folder] if subset else (".",)
    if not python.exists():
        print(f"\n==== {name}\n{python} is missing. `make setup` makes it.", flush=True)
        return Counter(failed=1) if os.environ.get("CI") else Counter()

    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        paths = [HERE / folder / file for file in files]
        done = subprocess.run(
            [python, "-m", "pytest", "-q", "--durations=3", f"--junitxml={report}", *paths],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=HERE.parent,
            env={**os.environ, **ENVIRONMENT},
        )
        counts = outcomes(report) if report.exists() else Counter()
    print(f"\n==== {name}, {time.monotonic() - start:.0f} s\n{done.stdout}", end="", flush=True)

    # pytest exits with 5 where a missing framework skips a whole folder. In CI that fails instead.
    accepted = (0,) if os.environ.get("CI") else (0, 5)
    if done.returncode not in accepted:
        # A crash counts as a failure, though no test reported one.
        counts["failed"] = max(counts["failed"], 1)
    return counts


def chosen(arguments):
    """The names to run, the slowest first."""
    folders = sorted({path.parent.name for path in HERE.glob("*/test_*.py")})
    shares = {subset: [f"{subset}/{folder}" for folder in files] for subset, files in SUBSETS.items()}
    names = []
    for argument in arguments or [*folders, "oldest"]:
        if argument in shares:
            names.extend(shares[argument])
        elif argument in folders or any(argument in share for share in shares.values()):
            names.append(argument)
        else:
            sys.exit(f"There is no folder {argument!r}. Choose from: {', '.join([*SUBSETS, *folders])}.")
    # An environment's first import of a framework compiles it, so the other oldest folders are not short either.
    first = [name for name in (*SLOWEST, *shares["oldest"]) if name in names]
    return list(dict.fromkeys(first + names))


def in_words(counts):
    parts = [
        f"{counts[outcome]:,} {outcome}" for outcome in ("passed", "failed", "skipped") if counts[outcome]
    ]
    if not counts["passed"] and not counts["failed"]:
        parts.insert(0, "nothing ran")
    return ", ".join(parts)


def main():
    """Print what ran in each folder. The run succeeds if no test failed and at least one passed."""
    names = chosen(sys.argv[1:])
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        results = dict(zip(names, pool.map(run, names)))

    print()
    for name, counts in sorted(results.items()):
        print(f"{name:<26}{in_words(counts)}")
    total = sum(results.values(), Counter())
    print(f"\nIn all: {in_words(total)}.")
    idle = [name for name, counts in results.items() if not counts["passed"] and not counts["failed"]]
    failed = [name for name, counts in results.items() if counts["failed"]]
    if idle:
        print(f"No test ran in: {', '.join(idle)}")
    if failed:
        print(f"Failed: {', '.join(failed)}")
    return bool(failed) or not total["passed"]


if __name__ == "__main__":
    sys.exit(main())
