"""Saved positions: what identifies a plan, and refusing a state that belongs to another."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from anybatch._errors import newer_format
from anybatch._plan._planner import Planner
from anybatch._plan._steps import checksum

VERSION = 1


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


def read_state(state: Mapping[str, Any], expected: Mapping[str, Any], steps: int) -> tuple[int, int]:
    """The same, once the state is known to belong to this sampler."""
    read_position(state)
    saved = state.get("options")
    if not isinstance(saved, Mapping) or expected.keys() - saved.keys():
        raise ValueError("The state is corrupt: its 'options' are missing or incomplete.")
    differences = [
        f"  {name}: not the same"
        if name in ("sizes", "weights", "groups", "cost")
        else f"  {name}: {saved[name]!r} when saved, {value!r} now"
        for name, value in expected.items()
        if saved[name] != value
    ]
    if differences:
        raise other_plan("for other data or options:\n" + "\n".join(differences), state["epoch"])
    if state["position"] > steps:
        raise ValueError(f"The state is corrupt: it is at batch {state['position']} of an epoch of {steps}.")
    return state["epoch"], state["position"]


def other_plan(reason: str, epoch: int) -> ValueError:
    return ValueError(
        f"Cannot resume: the state was saved {reason}\n"
        f"To start that epoch again with today's plan, call set_epoch({epoch}) and load no state."
    )


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0
