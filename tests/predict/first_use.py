"""Programs that use anybatch's names for the first time in a process. The argument names the one to run."""

import importlib
import importlib._bootstrap as bootstrap
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import SourceFileLoader

import anybatch as ab


def pause_in(module):
    """Stop whoever loads this module for a moment, with its lock held. The event tells when."""
    reached = threading.Event()
    create = SourceFileLoader.create_module

    def create_slowly(loader, spec):
        if spec.name == module:
            reached.set()
            time.sleep(0.3)
        return create(loader, spec)

    SourceFileLoader.create_module = create_slowly
    return reached


def in_child(function):
    """Whether the function returns in a forked process."""
    child = os.fork()
    if child == 0:
        signal.alarm(60)
        try:
            function()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def two_threads():
    """One thread enters the package `tangled` through its `__init__`, and the other through its part."""
    package = importlib.import_module("library")
    reached = pause_in("tangled")
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(getattr, package, "whole")
        assert reached.wait(60)
        assert package.part == first.result() == 1


def fork_while_loading():
    reached = pause_in("anybatch._plan")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(getattr, ab, "bucket")
        assert reached.wait(60)
        assert in_child(lambda: ThreadPoolExecutor(1).submit(getattr, ab, "Collate").result() and ab.bucket)
        assert pool.submit(getattr, ab, "Pad").result(60)


def import_order():
    """A plain `import` takes no lock of ours, so no module of ours may be asked for while it is being loaded."""
    importlib.import_module("anybatch.torch")
    importlib.import_module("torch._dynamo")  # Slow to load, so the children share it.
    find_and_load = bootstrap._find_and_load
    loading = []

    def watched(name, *rest):
        assert name not in loading or not name.startswith("anybatch"), [*loading, name]
        loading.append(name)
        try:
            return find_and_load(name, *rest)
        finally:
            loading.pop()

    bootstrap._find_and_load = watched
    for name in ("doctor", "find_sizes", "BatchSampler", "check_padding", "geometry"):
        assert in_child(lambda: getattr(ab, name)), name  # noqa: B023
    for name in ("DataLoader", "accumulate", "fit_budget", "check_padding", "predict"):
        assert in_child(lambda: getattr(ab.torch, name)), name  # noqa: B023


if __name__ == "__main__":
    globals()[sys.argv[1]]()
