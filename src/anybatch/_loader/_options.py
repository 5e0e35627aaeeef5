"""What the loaders' options mean, in every framework."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, ParamSpec, TypeVar

import numpy as np

from anybatch._core import BatchWarning, PathSpec
from anybatch._loader._collate_fn import Collate
from anybatch._loader._epochs import RandomSource
from anybatch._loader._ranks import FindJob, torch_job
from anybatch._sizes import PROBE_SAMPLE_COUNT

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# Any of these turns the planner on. The other planning options only say how it plans.
_OPTIONS_THAT_PLAN = ("bucket", "sizes", "budget", "max_shapes", "pack")


@dataclass(frozen=True, kw_only=True)
class LoaderRequest:
    """What a loader has been asked for, apart from its dataset and its collator."""

    options: Mapping[str, Any]
    """The planning options, such as `bucket` and `budget`. None or False stands for one that was not given."""
    batch_size: int | None
    """None if the user gave none, so that a budget alone decides."""
    shuffle: bool = False
    drop_last: bool = False
    stream: bool = False
    """Whether the dataset is to be iterated, not indexed."""
    probe: int = PROBE_SAMPLE_COUNT
    """With 0, no sample is read if sizes are given and no layout has to be fitted to them."""
    num_workers: int = 0
    """The processes to use if every sample has to be loaded."""
    bucket_by: Sequence[PathSpec] = ()
    find_job: FindJob = torch_job
    generator: RandomSource | None = None
    """What chooses the order if no seed is given."""
    default_seed: int = 0
    """The planner's seed if none is given. With a `generator`, it fixes only the number of steps."""
    fillers: bool = True
    """Whether short batches get filler rows. If not, their shapes count towards `max_shapes`."""
    one_shape_a_step: bool = False
    """Whether the ranks run one program, whose arrays have the same shapes on all of them."""

    @property
    def any_two_may_meet(self) -> bool:
        """Whether any two samples may share a batch."""
        if not self.shuffle or self.options.get("mixing") == 0 or self.options.get("pack") is not None:
            return False
        return self.options.get("budget") is not None or (self.batch_size or 0) > 1


def suggests_option_names(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Answer a mistyped keyword with the nearest parameter, which Python itself does only from 3.13 on."""
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        for name in kwargs:
            if name not in known:
                raise _no_such_option(name, known)
        return function(*args, **kwargs)

    return checked


def _no_such_option(name: str, known: Iterable[str]) -> TypeError:
    message = f"There is no option {name!r}."
    nearest = get_close_matches(name, known, 1)
    if nearest:
        message += f" Did you mean {nearest[0]!r}?"
    return TypeError(message)


def wants_plan(options: Mapping[str, object]) -> bool:
    """Whether these planning options turn the planner on. An option that would be ignored raises."""
    if not isinstance(options.get("bucket") or False, (bool, np.bool_)):
        raise TypeError(f"bucket is True or False; got {options['bucket']!r}.")
    given = given_options(options)
    if given.get("oversize", "raise") != "raise" and "budget" not in given and "pack" not in given:
        raise ValueError("oversize is for samples over a budget or a row of pack. Give one, or leave it out.")
    if any(name in given for name in _OPTIONS_THAT_PLAN):
        return True
    if given:
        raise ValueError(f"{', '.join(given)} only applies to planned batches. Add:\n  bucket=True")
    return False


def given_options(options: Mapping[str, object]) -> dict[str, Any]:
    """The options without those that are None or False."""
    return {name: value for name, value in options.items() if value is not None and value is not False}


def has_own_collator_options(own: Collate, collate_fn: object) -> bool:
    """Whether the loader's `own` collator was given options. Raises if a `collate_fn` would replace it."""
    configured = repr(own) != "Collate()"
    if configured and collate_fn is not None:
        raise ValueError(
            "layouts, fill, with_sizes, real and skip_none cannot go with collate_fn, which replaces the "
            f"collator that they configure. Pass this as collate_fn, or call it from yours:\n  anybatch.{own!r}"
        )
    return configured


def warn_of_stock_order() -> None:
    """For `load_state_dict` on a loader that has no plan."""
    message = "Batches in the stock order resume at the start of an epoch. Only planned ones resume exactly."
    warnings.warn(message, BatchWarning, stacklevel=3)
