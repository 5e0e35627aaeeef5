"""Run every benchmark, or the named ones, each in its own process, and rewrite docs/benchmarks.md."""

import argparse
import os
import subprocess
import sys
import time

from benchmarks._harness import ROOT, SECTIONS

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SECTIONS))
parser.add_argument("--scale", default="1", help="multiply the size of the work, and leave the page alone")
options = parser.parse_args()
environment = {"TF_CPP_MIN_LOG_LEVEL": "2", "NO_ALBUMENTATIONS_UPDATE": "1", **os.environ}
failed = []
for name in options.names or SECTIONS:
    start = time.perf_counter()
    command = [sys.executable, "-m", f"benchmarks.{name}", "--scale", options.scale]
    if subprocess.run(command, cwd=ROOT, env=environment).returncode:
        failed.append(name)
    print(f"{name} took {time.perf_counter() - start:.0f} s\n", flush=True)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
