"""What tests need from their surroundings. Anything missing skips on a user's machine and fails in CI."""

import importlib
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
DATA = Path(os.environ.get("ANYBATCH_DATA", ROOT.parent / "shared" / "data"))


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def need(module):
    """Import a framework or a peer. What it warns of while loading is not ours to mend."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return importlib.import_module(module)
    except ModuleNotFoundError as error:
        reason = f"{module} is not installed: {error}"
    return missing(reason)


def data_path(name):
    path = DATA / name
    if not path.exists():
        missing(f"the real data is not at {path}; ANYBATCH_DATA names its folder")
    return path


def run_python(args, *, timeout=120, check=True, env=None, cwd=ROOT):
    """Run Python in a new process and return the finished process, with its output as text."""
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
        env={**os.environ, **(env or {})},
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done
