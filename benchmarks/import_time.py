"""What `import anybatch` and the first batch cost in a new process, beyond `import numpy`."""

import os
import random
import statistics
import subprocess
import sys
import tempfile

from benchmarks._harness import main, table

STEPS = {
    "`import numpy`": "import numpy",
    "`import anybatch`": "import anybatch",
    "`import numpy, anybatch`": "import numpy, anybatch",
    "the same, then the first `ab.collate` of a ragged batch": (
        "import numpy, anybatch; anybatch.collate([numpy.ones(2), numpy.ones(3)])"
    ),
}


def seconds(statement: str, cache: str) -> float:
    """Timed inside the process, which leaves out the interpreter's own start."""
    script = f"from time import perf_counter as now; start = now(); {statement}; print(now() - start)"
    env = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
    return float(
        subprocess.run([sys.executable, "-c", script], capture_output=True, check=True, env=env).stdout
    )


def run(scale: int) -> str:
    times, order = {name: [] for name in STEPS}, random.Random(0)
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(1 + 21 * scale):
            for name in order.sample(list(STEPS), len(STEPS)):
                times[name].append(1000 * seconds(STEPS[name], cache))
    medians = {name: statistics.median(found[1:]) for name, found in times.items()}
    rows = [[name, f"{ms:.0f}", f"{ms - medians['`import numpy`']:+.0f}"] for name, ms in medians.items()]
    header = ["In a new process", "Milliseconds", "Beyond NumPy"]
    return f"## Import time\n\nMedians, with bytecode cached.\n\n{table(header, rows)}"


if __name__ == "__main__":
    main(run)
