"""The functions whose results a trace would freeze: random draws, the clock and the file system.

A trace replaces each of them, and gives up if the model calls one. Comparing the state of the global random
generators would not show a draw, because a loader's thread draws from them too.
"""

import codecs
import gzip
import io
import os
import pathlib
import random
import time
from collections.abc import Collection
from types import ModuleType

import numpy as np
import paddle

NEW_NUMPY_GENERATOR = np.random, "default_rng"
PYTHON_SEEDING = random.Random, "seed"

_CLOCK_NAMES = """time time_ns perf_counter perf_counter_ns monotonic monotonic_ns process_time
    localtime gmtime strftime ctime"""
_PATH_NAMES = "exists isfile isdir getmtime getsize"


def _random_functions() -> list[tuple[ModuleType, str]]:
    found: list[tuple[ModuleType, str]] = []
    for module in (random, np.random):
        for name in module.__all__:
            function = getattr(module, name)
            if callable(function) and not isinstance(function, type) and name != "default_rng":
                found.append((module, name))
    return found


RANDOM_FUNCTIONS = _random_functions()
CLOCK_FUNCTIONS = [(time, name) for name in _CLOCK_NAMES.split()]
# `_builtins` watches the model's own calls of `open`. These functions open files for it.
FILE_FUNCTIONS: list[tuple[ModuleType | type, str]] = [
    (codecs, "open"),
    (gzip, "open"),
    (np, "load"),
    (np, "fromfile"),
    (paddle, "load"),
    (io, "open"),
    (pathlib.Path, "stat"),
]
FILE_FUNCTIONS += [(os.path, name) for name in _PATH_NAMES.split()]

# The lists keep the functions alive, so that no other object gets one of their identities.
_CLOCKS = [getattr(module, name) for module, name in CLOCK_FUNCTIONS]
_DRAWS = [getattr(module, name) for module, name in RANDOM_FUNCTIONS]
_CLOCK_IDS = frozenset(map(id, _CLOCKS))
_DRAW_IDS = frozenset(map(id, _DRAWS))


def is_clock(item: object) -> bool:
    return id(item) in _CLOCK_IDS


def is_draw(item: object) -> bool:
    return id(item) in _DRAW_IDS


def may_read_the_date(names: Collection[str]) -> bool:
    """Whether a function with these names may call `datetime.now()`, which cannot be replaced."""
    names_the_class = "datetime" in names or "date" in names
    return names_the_class and any(method in names for method in ("now", "today", "utcnow"))
