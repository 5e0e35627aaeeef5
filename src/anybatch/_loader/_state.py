"""Saved positions: what identifies a plan, and refusing a state that belongs to another."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from anybatch._core import newer_format
from anybatch._plan import Planner, checksum

VERSION = 1

_CHECKSUMS = ("sizes", "weights", "groups", "cost")


def identity(planner: Planner) -> dict[str, Any]:
    """Everything but the world size that decides a plan, as JSON values. Tables stand as checksums."""
    options, schema = planner.options, planner.schema
    plain = (
        "batch_size",
        "budget",
        "max_shapes",
        "oversize",
        "shuffle",
        "mixing",
        "worst_first",
        "drop_last",
    )
    tables = {
        "weights": planner.weights,
        "groups": planner.groups,
        # Single precision, since the last bit of a power or a logarithm may differ between machines.
        "cost": None if options.cost is None else planner.limits.cost(2, planner.real[:, :64]).astype("f4"),
    }
    return {
        "samples": planner.count,
        "sizes": checksum(np.array([field.ndim for field in schema.fields]), *planner.real),
        "seed": options.seed,
        **{name: getattr(options, name) for name in plain},
        "multiple_of": schema.per_axis(options.multiple_of, "multiple_of", default=1).tolist(),
        "pack": None if planner.capacity is None else planner.capacity.tolist(),
        **{name: None if table is None else checksum(table) for name, table in tables.items()},
    }


def list_differences(first: Mapping[str, Any], second: Mapping[str, Any], where: str, there: str) -> str:
    """One line for each entry in which two descriptions of a plan differ."""
    lines = []
    for name, value in second.items():
        if first.get(name) == value:
            continue
        if name in _CHECKSUMS:
            lines.append(f"  {name}: not the same")
        else:
            lines.append(f"  {name}: {first.get(name)!r} {where}, {value!r} {there}")
    return "\n".join(lines)


def read_position(state: object) -> tuple[int, int]:
    """The epoch and position in a saved state."""
    if not isinstance(state, Mapping) or not _is_count(state.get("version")) or state["version"] < 1:
        raise ValueError(f"This is not a state from anybatch's state_dict(): {state!r:.200}")
    if state["version"] > VERSION:
        raise newer_format("The state", state["version"], VERSION)
    for key in ("epoch", "position"):
        if not _is_count(state.get(key)):
            raise ValueError(f"The state is corrupt: its {key!r} is {state.get(key)!r}, not a count.")
    return state["epoch"], state["position"]


def check_options(state: Mapping[str, Any], expected: Mapping[str, Any], steps: int) -> None:
    """Refuse a state that belongs to another plan."""
    saved = state.get("options")
    if not isinstance(saved, Mapping) or expected.keys() - saved.keys():
        raise ValueError("The state is corrupt: its 'options' are missing or incomplete.")
    if "order" not in state and saved["mixing"] == 0 and saved["max_shapes"] is not None:
        # States without an order were planned as if `mixing` had not been given beside `max_shapes`.
        saved = {**saved, "mixing": None}
    if saved["budget"] is None and saved["pack"] is None:
        saved = {**saved, "oversize": expected["oversize"]}  # It had no effect.
    if differences := list_differences(saved, expected, "when saved", "now"):
        raise other_plan(f"for other data or options:\n{differences}", state["epoch"])
    if state["position"] > steps:
        raise ValueError(f"The state is corrupt: it is at batch {state['position']} of an epoch of {steps}.")


def read_seed(state: Mapping[str, Any]) -> int:
    """The seed among a state's options, or 0 if it has none."""
    options = state.get("options")
    seed = options.get("seed") if isinstance(options, Mapping) else None
    return seed if isinstance(seed, int) and _is_count(seed) else 0


def read_order(state: Mapping[str, Any]) -> tuple[int, int] | None:
    """The seed that shuffled a state's loader, and its first epoch. None if no pass had begun."""
    if "order" not in state:
        return read_seed(state), 0
    order = state["order"]
    if order is None:
        return None
    if not isinstance(order, Mapping) or not all(
        _is_count(order.get(key)) for key in ("seed", "first_epoch")
    ):
        raise ValueError(f"The state is corrupt: its 'order' is {order!r:.200}.")
    return order["seed"], order["first_epoch"]


def other_plan(reason: str, epoch: int) -> ValueError:
    return ValueError(
        f"Cannot resume: the state was saved {reason}\n"
        f"To start that epoch again with today's plan, call set_epoch({epoch}) and load no state."
    )


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0
