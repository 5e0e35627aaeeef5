"""Run every folder of tests, or the named ones, each in a process of its own.

Frameworks start threads that make a later fork unsafe, and some tests check what is not imported.

    python -m tests                  everything
    python -m tests plan paddle      these folders, on the newest frameworks
    python -m tests oldest/paddle    a folder's share of OLDEST, on the oldest frameworks
    python -m tests oldest           all of OLDEST
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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


def run(name):
    folder = name.removeprefix("oldest/")
    if folder == name:
        python, paths = sys.executable, [HERE / folder]
    else:
        python, paths = OLDEST_PYTHON, [HERE / folder / file for file in OLDEST[folder]]
    if not Path(python).exists():
        print(f"\n==== {name}\n{python} is missing. `make setup` makes it.", flush=True)
        return not os.environ.get("CI")

    start = time.monotonic()
    done = subprocess.run(
        [python, "-m", "pytest", "-q", "--durations=3", *paths],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=HERE.parent,
        env={**os.environ, **ENVIRONMENT},
    )
    print(f"\n==== {name}, {time.monotonic() - start:.0f} s\n{done.stdout}", end="", flush=True)
    # pytest exits with 5 where a missing framework skips a whole folder. In CI that fails instead.
    return done.returncode in ((0,) if os.environ.get("CI") else (0, 5))


def chosen(arguments):
    """The names to run, the slowest first."""
    oldest = [f"oldest/{folder}" for folder in OLDEST]
    names = []
    for argument in arguments:
        names.extend(oldest if argument == "oldest" else [argument])
    if not names:
        names = sorted({path.parent.name for path in HERE.glob("*/test_*.py")}) + oldest
    first = [name for name in SLOWEST if name in names]
    # An environment's first import of a framework compiles it, so the other oldest folders are not short either.
    return list(dict.fromkeys(first + [name for name in oldest if name in names] + names))


def main():
    names = chosen(sys.argv[1:])
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        failed = [name for name, passed in zip(names, pool.map(run, names)) if not passed]
    print(f"\nFailed: {', '.join(failed)}" if failed else f"\nAll {len(names)} folders passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
