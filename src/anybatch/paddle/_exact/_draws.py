"""The functions that draw from the global generators of Python and NumPy.

A trace would freeze their numbers. The generators' states cannot tell of a draw, since a loader's thread draws too.
"""

import random
from types import ModuleType
from typing import Any

import numpy as np

NEW_NUMPY_GENERATOR = np.random, "default_rng"
PYTHON_SEEDING = random.Random, "seed"


def _functions() -> list[tuple[ModuleType, str]]:
    found: list[tuple[ModuleType, str]] = []
    for module in (random, np.random):
        for name in module.__all__:
            function = getattr(module, name)
            if callable(function) and not isinstance(function, type) and name != "default_rng":
                found.append((module, name))
    return found


FUNCTIONS = _functions()
_BY_IDENTITY = {id(getattr(module, name)): getattr(module, name) for module, name in FUNCTIONS}


def is_draw(item: Any) -> bool:
    return id(item) in _BY_IDENTITY
