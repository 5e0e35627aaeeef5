"""Run every folder of tests, or the named ones, each in a process of its own.

Frameworks start threads that make a later fork unsafe, and some tests check what is not imported.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
# The longest start first, so that the last ones to finish are short.
SLOWEST = ("exact_models", "exact", "trainers", "product", "plan", "tensorflow", "paddle", "loader", "ranks")
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "2", "NO_ALBUMENTATIONS_UPDATE": "1"}


def run(name):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--durations=3", HERE / name],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=HERE.parent,
        env={**os.environ, **ENVIRONMENT},
    )
    print(f"\n==== tests/{name}\n{done.stdout}", end="", flush=True)
    # pytest exits with 5 where a missing framework skips a whole folder. In CI that fails instead.
    return done.returncode in ((0,) if os.environ.get("CI") else (0, 5))


def main():
    found = sorted({path.parent.name for path in HERE.glob("*/test_*.py")})
    names = sys.argv[1:] or list(dict.fromkeys([*(name for name in SLOWEST if name in found), *found]))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        failed = [name for name, passed in zip(names, pool.map(run, names)) if not passed]
    print(f"\nFailed: {', '.join(failed)}" if failed else f"\nAll {len(names)} folders passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
