"""The format of `state_dict()`: what identifies a plan, and refusing a state that belongs to another.

    {"version": 1, "epoch": 3,
     "position": 120,                          the batches of that epoch that the loop has received
     "order": {"seed": 5, "first_epoch": 0},   a `ShuffleOrder`; None if no pass had begun
     "options": {"samples": 5000, ...},        `plan_identity` and the world size; None without a plan
     "plan": 2213458801}                       the checksum of the epoch's batches; None at position 0

Users keep these states, so every later version must read them (tests/plan/stored).
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from anybatch._core import Array, newer_format
from anybatch._plan import Planner, checksum

STATE_VERSION = 1

LoaderState: TypeAlias = Mapping[str, Any]
"""What `state_dict()` gave, as JSON values. It may have been damaged since."""

_STORED_AS_CHECKSUMS = ("sizes", "weights", "groups", "cost")
_SAMPLES_COSTED = 64


@dataclass(frozen=True)
class ShuffleOrder:
    """A seed, and the loader's epoch at which the seed's own epoch 0 came.

    If a program seeds its generator again before epoch 3, that epoch takes the first plan of the new seed:

    >>> ShuffleOrder(seed=7, first_epoch=3).plan_epoch(3)
    0
    """

    seed: int
    first_epoch: int = 0

    def plan_epoch(self, epoch: int) -> int:
        if epoch < self.first_epoch:
            return epoch
        return epoch - self.first_epoch


def plan_identity(planner: Planner) -> dict[str, object]:
    """Everything but the world size that decides a plan, as JSON values. Arrays stand as checksums."""
    options = planner.options
    schema = planner.schema
    field_ranks = np.array([field.ndim for field in schema.fields])
    costs = None
    if options.cost is not None:
        # A function is known by its results. Single precision, since the last bit of a power or a logarithm
        # may differ between machines.
        costs = planner.limits.cost(2, planner.real[:, :_SAMPLES_COSTED]).astype("f4")
    return {
        "samples": planner.count,
        "sizes": checksum(field_ranks, *planner.real),
        "seed": options.seed,
        "batch_size": options.batch_size,
        "budget": options.budget,
        "max_shapes": options.max_shapes,
        "oversize": options.oversize,
        "shuffle": options.shuffle,
        "mixing": options.mixing,
        "worst_first": options.worst_first,
        "drop_last": options.drop_last,
        "multiple_of": schema.per_axis(options.multiple_of, "multiple_of", default=1).tolist(),
        "pack": None if planner.capacity is None else planner.capacity.tolist(),
        "weights": _optional_checksum(planner.weights),
        "groups": _optional_checksum(planner.groups),
        "cost": _optional_checksum(costs),
    }


def _optional_checksum(array: Array | None) -> int | None:
    return None if array is None else checksum(array)


def list_differences(
    first: Mapping[str, object], second: Mapping[str, object], first_label: str, second_label: str
) -> str:
    """One line for each entry in which two descriptions of a plan differ."""
    lines = []
    for name, value in second.items():
        if first.get(name) == value:
            continue
        if name in _STORED_AS_CHECKSUMS:
            lines.append(f"  {name}: not the same")
        else:
            lines.append(f"  {name}: {first.get(name)!r} {first_label}, {value!r} {second_label}")
    return "\n".join(lines)


def read_position(state: object) -> tuple[int, int]:
    """The epoch and the position in a saved state."""
    if not isinstance(state, Mapping) or not _is_count(state.get("version")) or state["version"] < 1:
        raise ValueError(f"This is not a state from anybatch's state_dict(): {state!r:.200}")
    if state["version"] > STATE_VERSION:
        raise newer_format("The state", state["version"], STATE_VERSION)
    for key in ("epoch", "position"):
        if not _is_count(state.get(key)):
            raise ValueError(f"The state is corrupt: its {key!r} is {state.get(key)!r}, not a count.")
    return state["epoch"], state["position"]


def read_seed(state: LoaderState) -> int:
    """The seed among a state's options, or 0 if it has none."""
    options = state.get("options")
    if not isinstance(options, Mapping):
        return 0
    seed = options.get("seed")
    return seed if _is_count(seed) else 0


def read_order(state: LoaderState) -> ShuffleOrder | None:
    """The order of the loader that saved the state. None if no pass had begun."""
    if "order" not in state:
        return ShuffleOrder(read_seed(state))
    order = state["order"]
    if order is None:
        return None
    if isinstance(order, Mapping) and _is_count(order.get("seed")) and _is_count(order.get("first_epoch")):
        return ShuffleOrder(order["seed"], order["first_epoch"])
    raise ValueError(f"The state is corrupt: its 'order' is {order!r:.200}.")


def check_options(state: LoaderState, expected: Mapping[str, object], steps: int) -> None:
    """Refuse a state that belongs to another plan."""
    saved = state.get("options")
    if not isinstance(saved, Mapping) or expected.keys() - saved.keys():
        raise ValueError("The state is corrupt: its 'options' are missing or incomplete.")
    saved = dict(saved)
    if "order" not in state and saved["mixing"] == 0 and saved["max_shapes"] is not None:
        # States without an order were planned as if `mixing` had not been given beside `max_shapes`.
        saved["mixing"] = None
    if saved["budget"] is None and saved["pack"] is None:
        saved["oversize"] = expected["oversize"]  # It had no effect.
    differences = list_differences(saved, expected, "when saved", "now")
    if differences:
        raise other_plan_error(f"for other data or options:\n{differences}", state["epoch"])
    if state["position"] > steps:
        raise ValueError(f"The state is corrupt: it is at batch {state['position']} of an epoch of {steps}.")


def other_plan_error(reason: str, epoch: int) -> ValueError:
    return ValueError(
        f"Cannot resume: the state was saved {reason}\n"
        f"To start that epoch again with today's plan, call set_epoch({epoch}) and load no state."
    )


def _is_count(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0
