"""Reading a few samples before workers start, and leaving no trace of it."""

from contextlib import suppress
from typing import Any

from anybatch._collate import Collate
from anybatch._collate._learn import learn, rehearse
from anybatch._random import preserved_random_state

PROBED = 8


def probe(dataset: Any, collate: Collate, *, count: int = PROBED, mixed: bool = False) -> Collate:
    """A collator that has seen `count` samples of a map-style dataset.

    `mixed` says that any two samples may share a batch, so that a fault among these is raised now.
    """
    found = read_spread(dataset, count)
    collate = learn(collate, list(found.values()))
    if mixed and found:
        rehearse(collate, list(found.values()), list(found))
    return collate


def read_spread(dataset: Any, count: int) -> dict[int, Any]:
    """Evenly spaced samples, by index. One that cannot be read here is left for the loader to report."""
    found: dict[int, Any] = {}
    if not hasattr(dataset, "__len__"):
        return found
    with preserved_random_state(), suppress(Exception):
        twin, length = stand_in(dataset), len(dataset)
        count = min(count, length)
        for index in (step * (length - 1) // max(count - 1, 1) for step in range(count)):
            with suppress(Exception):
                found[index] = twin[index]
    return found


def stand_in(dataset: Any) -> Any:
    """A shallow copy to read from, so that a file opened on first use is not inherited by the workers."""
    kind: Any = type(dataset)
    # A copy with a finaliser would close what the original still uses.
    if kind.__new__ is not object.__new__ or hasattr(kind, "__del__") or not hasattr(dataset, "__dict__"):
        return dataset
    if any(getattr(base, "__slots__", ()) for base in kind.__mro__):
        return dataset
    twin = object.__new__(kind)
    vars(twin).update(vars(dataset))
    if "dataset" in vars(twin):
        vars(twin)["dataset"] = stand_in(twin.dataset)
    if isinstance(vars(twin).get("datasets"), list):
        vars(twin)["datasets"] = [stand_in(part) for part in twin.datasets]
    return twin
