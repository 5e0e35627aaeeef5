"""The planner's options, checked once."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Literal, TypeAlias, get_args

from anybatch._plan._limits import EXACT_UP_TO, UNLIMITED_COUNT, CostFunction
from anybatch._plan._table import Multiples

Oversize: TypeAlias = Literal["raise", "alone", "skip", "truncate"]


def check_integer(name: str, value: object, least: int) -> int:
    """`value` as a Python integer, if it is one of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}; got {value}.")
    return int(value)


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """See `BatchSampler` for what each means."""

    batch_size: int | None = None
    budget: float | None = None
    cost: CostFunction | None = None
    multiple_of: Multiples = 1
    max_shapes: int | None = None
    pack: Multiples | None = None
    oversize: Oversize = "raise"
    shuffle: bool = True
    mixing: int | None = None
    worst_first: bool = False
    drop_last: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        # Values become plain Python ones, since they are compared and stored in a loader's state.
        assign = partial(object.__setattr__, self)
        assign("seed", check_integer("seed", self.seed, 0))
        for name, least in (("batch_size", 1), ("max_shapes", 1), ("mixing", 0)):
            value = getattr(self, name)
            if value is not None:
                assign(name, min(check_integer(name, value, least), UNLIMITED_COUNT))
        for name in ("shuffle", "worst_first", "drop_last"):
            assign(name, bool(getattr(self, name)))
        if self.budget is not None:
            if isinstance(self.budget, bool) or not isinstance(self.budget, Real):
                raise TypeError(f"budget must be a number; got {self.budget!r}.")
            if not 0 < self.budget <= EXACT_UP_TO:
                raise ValueError(f"budget must be above 0 and at most 2**53; got {self.budget}.")
            assign("budget", float(self.budget))
        if self.cost is not None and not callable(self.cost):
            raise TypeError(f"cost must be a function of a count and a padded size; got {self.cost!r}.")
        if self.oversize not in get_args(Oversize):
            raise ValueError(f"oversize must be one of {get_args(Oversize)}; got {self.oversize!r}.")
        self._check_combinations()

    def _check_combinations(self) -> None:
        if self.pack is not None:
            for name in ("budget", "cost", "max_shapes", "mixing"):
                if getattr(self, name) is not None:
                    raise ValueError(
                        f"{name} does not apply with pack, where a batch is batch_size rows of a fixed "
                        f"capacity. Leave {name} out."
                    )
            if not (isinstance(self.multiple_of, Integral) and self.multiple_of == 1):
                raise ValueError("multiple_of does not apply with pack, which pads rows and not samples.")
        elif self.batch_size is None and self.budget is None:
            raise ValueError("Say how large a batch may be: give batch_size, budget or both.")
        elif self.oversize == "truncate":
            raise ValueError("oversize='truncate' needs pack. With a budget, choose 'alone' or 'skip'.")
        if self.oversize == "alone" and self.max_shapes is not None:
            raise ValueError(
                "oversize='alone' would add shapes beyond max_shapes. Raise the budget, or choose 'skip'."
            )
        if self.drop_last and (self.budget is not None or self.pack is not None):
            raise ValueError(
                "drop_last drops batches of fewer than batch_size samples, but with budget or pack "
                "the number of samples is meant to vary. Leave drop_last out."
            )
        if not self.shuffle and self.mixing not in (None, 0, 1):
            raise ValueError("mixing above 1 needs shuffle=True.")
