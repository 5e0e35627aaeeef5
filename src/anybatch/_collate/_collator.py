"""A collator's options, and the pure function from samples and a context to their batch."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

import numpy as np

from anybatch._backends import FRAMEWORKS
from anybatch._collate import _options as options
from anybatch._collate._batch import Batch
from anybatch._collate._column import Column
from anybatch._collate._context import Context
from anybatch._collate._empty import require_dtypes
from anybatch._collate._equal import stack_equal
from anybatch._collate._field import Field, SampleOrigin
from anybatch._collate._items import flatten
from anybatch._collate._keras_form import has_keras_form, has_room_for_flag
from anybatch._collate._layouts import Layout, source
from anybatch._collate._rules import Given, Hint, Rules
from anybatch._collate._walk import Walk
from anybatch._core import BatchError, Path

_log = logging.getLogger("anybatch")


class _Frozen(dict[Any, Any]):
    """A dict that refuses changes but, unlike a mapping proxy, pickles."""

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("A collator's layouts cannot change. Build another Collate.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return _Frozen, (dict(self),)


@dataclass(frozen=True, repr=False, eq=False)
class Collator:
    """How to batch. The public `Collate` describes the options, and adds the call that a loader makes."""

    layouts: Mapping[Any, Layout] | None = None
    _: KW_ONLY
    fill: float | Sequence[float] | str | None = None
    with_sizes: bool = False
    framework: str | None = None
    real: str | None = None
    skip_none: bool | str = False
    _hints: Mapping[Path, Hint] = field(default_factory=dict)
    _probe_failed: bool = False
    """Whether a loader could read no sample to learn hints from."""
    _written: Mapping[Any, Layout] | None = None
    """The user's own layouts, once a loader has fitted `layouts` to its plan."""
    _loader: str | None = None
    """See `Given.loader`."""
    _fillers: bool | None = True
    """Whether short batches get filler rows. With None they do, unless they have the form that Keras reads."""
    _rules: Rules = field(init=False)
    _plain: bool = field(init=False)

    def __post_init__(self) -> None:
        if self.layouts is not None and not isinstance(self.layouts, Mapping):
            raise TypeError(
                f"layouts must be a dict of paths and layouts; got {type(self.layouts).__name__}.\n"
                "A loader takes an instance: collate_fn=anybatch.collate, or collate_fn=Collate({...})"
            )
        if self.framework not in (None, *FRAMEWORKS):
            raise ValueError(f"framework must be one of {FRAMEWORKS}; got {self.framework!r}.")
        if self.real is not None:
            options.sibling("real", self.real)
        object.__setattr__(self, "layouts", _Frozen(self.layouts or {}))
        object.__setattr__(self, "fill", None if self.fill is None else options.fill(self.fill))
        given = Given(self._written, self._options(), self._loader)
        object.__setattr__(self, "_rules", Rules(self.layouts or {}, self._hints, given))
        adds = self.layouts or self.with_sizes or self.real or self.skip_none
        object.__setattr__(self, "_plain", not adds)

    def __repr__(self) -> str:
        parts = [f"{name}={source(value)}" for name, value in self._options().items()]
        if self.layouts:
            entries = ", ".join(f"{source(path)}: {layout!r}" for path, layout in self.layouts.items())
            parts.insert(0, f"{{{entries}}}")
        return f"Collate({', '.join(parts)})"

    def _options(self) -> dict[str, Any]:
        """The public options, apart from the layouts, that are not at their defaults."""
        changed = {}
        for option in fields(Collator)[1:]:
            if not option.name.startswith("_") and getattr(self, option.name) is not option.default:
                changed[option.name] = getattr(self, option.name)
        return changed

    def _read(self, samples: list[Any], context: Context) -> Batch | None:
        if not samples and not self.skip_none:
            raise BatchError(
                "There are no samples to batch. To get None for such a batch:\n  Collate(skip_none=True)"
            )
        origin = SampleOrigin(range(len(samples)), context.indices, context.fillers)
        gaps = type(None) in set(map(type, samples))
        absent = [at for at, sample in enumerate(samples) if sample is None] if gaps else []
        if absent and not self.skip_none:
            seen = ["None" if sample is None else "" for sample in samples]
            fix = "skip_none=True" if self._loader else repr(self._as_written(skip_none=True))
            advice = f"Leave such samples out:\n  {fix}"
            raise Field((), samples, None, origin).fault("some are None", seen, advice, odd=True)
        if absent:
            if self.skip_none is True or len(absent) == len(samples):
                _log.warning(
                    "Skipped %d of %d samples that are None: %s",
                    len(absent),
                    len(samples),
                    origin.name(absent),
                )
            present = [at for at, sample in enumerate(samples) if sample is not None]
            samples, origin = [samples[at] for at in present], origin.select(present)
        if self._rules.flattens and samples:
            samples, origin = flatten(samples, origin)
            if not samples and not self.skip_none:
                raise BatchError(
                    "Every list of samples in this batch is empty. To get None for it: skip_none=True"
                )
        if not samples:
            return None
        return Batch(samples, self._rules, origin, fillers=self._adds_fillers(samples[0]))

    def _adds_fillers(self, sample: object) -> bool:
        """Whether a short batch of such samples is completed with filler rows."""
        if self._fillers is not None:
            return self._fillers
        return self.with_sizes or not has_keras_form(sample)

    def _flag(self, sample: object, walk: Walk, columns: Sequence[Column]) -> str | None:
        """The name of the flag on real rows. With no filler rows to mark, it gives way to Keras' own items."""
        if self._adds_fillers(sample) or self.with_sizes or not has_keras_form(sample):
            return self.real
        return self.real if has_room_for_flag(walk, columns) else None

    def _as_written(self, **changes: Any) -> "Collator":
        return Collator(self._rules.spelt, **{**self._options(), **changes})


def options_of(collator: Collator) -> dict[str, Any]:
    """The arguments that build a collator of any class with the same options and hints."""
    return {option.name: getattr(collator, option.name) for option in fields(Collator) if option.init}


def collate_samples(collator: Collator, samples: list[Any], context: Context) -> Any:
    """The batch of `samples`. It depends on these three arguments and on nothing else."""
    if collator._plain and context.allocator.adopts and not context.fillers:
        stacked = stack_equal(samples, collator.framework, collator._hints, context.allocator)
        if stacked is not None:
            return stacked
    batch = collator._read(samples, context)
    if batch is None:
        return None
    if collator._probe_failed:
        require_dtypes(batch.walk)
    real = collator.real and collator._flag(batch.first_sample, batch.walk, batch.columns)
    batch.plan(collator.fill, real=bool(real), with_sizes=collator.with_sizes)
    extras = {}
    if isinstance(collator.skip_none, str):
        extras[collator.skip_none] = np.array(sum(sample is None for sample in samples))
    return batch.write(
        context.allocator, collator.framework, extras, real=real, with_sizes=collator.with_sizes
    )
