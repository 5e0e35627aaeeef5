"""What the loaders' arguments mean, in every framework."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import Any, ParamSpec, TypedDict, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from anybatch._core import BatchWarning
from anybatch._loader._collate_fn import Collate
from anybatch._plan import CostFunction, Multiples, Oversize, Sizes


class Planning(TypedDict, total=False):
    """The options that every loader hands to the planner. All but the first three are `BatchSampler`'s."""

    bucket: bool
    sizes: Sizes | str | os.PathLike[str] | None
    buffer_size: int | None
    budget: float | None
    cost: CostFunction | None
    multiple_of: Multiples | None
    max_shapes: int | None
    pack: Multiples | None
    oversize: Oversize | None
    mixing: int | None
    weights: ArrayLike | None
    groups: ArrayLike | None
    worst_first: bool
    seed: int | None
    rank: int | None
    world_size: int | None


_SWITCHES = ("bucket", "sizes", "budget", "max_shapes", "pack")


_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def suggests_option_names(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Answer a mistyped keyword with the nearest parameter, which Python itself does only from 3.13 on."""
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        _refuse_unknown(kwargs, known)
        return function(*args, **kwargs)

    return checked


def _refuse_unknown(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            message = f"There is no option {name!r}."
            nearest = get_close_matches(name, known, 1)
            if nearest:
                message += f" Did you mean {nearest[0]!r}?"
            raise TypeError(message)


def wants_plan(options: Mapping[str, Any]) -> bool:
    """Whether these options turn the planner on. Unknown ones raise, and so do ones that would be ignored."""
    _refuse_unknown(options, Planning.__annotations__)
    if not isinstance(options.get("bucket") or False, (bool, np.bool_)):
        raise TypeError(f"bucket is True or False; got {options['bucket']!r}.")
    given = given_options(options)
    if given.get("oversize", "raise") != "raise" and not given.keys() & {"budget", "pack"}:
        raise ValueError("oversize is for samples over a budget or a row of pack. Give one, or leave it out.")
    if any(name in given for name in _SWITCHES):
        return True
    if given:
        raise ValueError(f"{', '.join(given)} only applies to planned batches. Add:\n  bucket=True")
    return False


def given_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options without those that stand at None or False."""
    return {name: value for name, value in options.items() if value is not None and value is not False}


def is_configured(own: Collate, collate_fn: object) -> bool:
    """Whether the loader's `own` collator was given options. With a `collate_fn` they would be ignored."""
    configured = repr(own) != "Collate()"
    if configured and collate_fn is not None:
        raise ValueError(
            "layouts, fill, with_sizes, real and skip_none cannot go with collate_fn, which replaces the "
            f"collator that they configure. Pass this as collate_fn, or call it from yours:\n  anybatch.{own!r}"
        )
    return configured


def any_may_meet(options: Mapping[str, Any], *, batch_size: int | None, shuffle: bool | None) -> bool:
    """Whether any two samples may share a batch under these planning options."""
    several = options.get("budget") is not None or (batch_size or 0) > 1
    return bool(shuffle) and several and options.get("mixing") != 0 and options.get("pack") is None


def warn_of_stock_order() -> None:
    """For `load_state_dict` on a loader that has no plan."""
    message = "Batches in the stock order resume at the start of an epoch. Only planned ones resume exactly."
    warnings.warn(message, BatchWarning, stacklevel=3)
