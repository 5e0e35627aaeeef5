"""The entry point: a collator's options, and the pure function from samples to their batch.

`collate_samples(collator, samples, context)` depends on its three arguments and on nothing else. The public `Collate`
in `_loader` is a `Collator` that finds out which loader is calling, and builds the context from that.
"""

import logging
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, NoReturn

import numpy as np

from anybatch._backends import FRAMEWORKS
from anybatch._collate import _options as options
from anybatch._collate._batch import Batch
from anybatch._collate._containers import foreign_container_kind
from anybatch._collate._equal_shapes import stack_equal_shapes
from anybatch._collate._field import Column, Field, SampleOrigin
from anybatch._collate._layouts import Layout, to_source
from anybatch._collate._rules import FieldHint, LayoutRules, UserArguments
from anybatch._collate._structure import ContainerNode, SampleStructure
from anybatch._collate._unwrap import flatten_items, samples_from_columns, samples_from_table
from anybatch._collate._write import PRIVATE_MEMORY, Allocator
from anybatch._core import BatchError, Path, PathSpec, Tree, children, is_namedtuple

_log = logging.getLogger("anybatch")
_PUBLIC_OPTIONS = ("fill", "with_sizes", "framework", "real", "skip_none")
# Keras reads a batch as `x`, `(x, y)` or `(x, y, sample_weight)`.
_MAX_KERAS_ITEMS = 3


@dataclass(slots=True)
class CollateContext:
    """Everything that a batch depends on, apart from its samples and the collator's options."""

    indices: Sequence[Hashable] | None = None
    """The dataset index of each sample, for errors to name."""
    fillers: frozenset[int] = frozenset()
    """The batch positions of repeated samples, which only give a rank something to do."""
    allocator: Allocator = PRIVATE_MEMORY


class _FrozenLayouts(dict[PathSpec, Layout]):
    """A dict that refuses changes but, unlike a mapping proxy, pickles."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("A collator's layouts cannot change. Build another Collate.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[object, ...]:
        return _FrozenLayouts, (dict(self),)


@dataclass(frozen=True, repr=False, eq=False)
class Collator:
    """How to batch. The public `Collate` documents the public options, and adds the call that a loader makes.

    Members with a leading underscore are hidden from users, and meant for the loaders in other packages.
    """

    layouts: Mapping[Any, Layout] | None = None
    _: KW_ONLY
    fill: float | Sequence[float] | str | None = None
    with_sizes: bool = False
    framework: str | None = None
    real: str | None = None
    skip_none: bool | str = False
    _hints: Mapping[Path, FieldHint] = field(default_factory=dict)
    _probe_failed: bool = False
    """Whether a loader tried to read samples for hints, and could read none."""
    _written: Mapping[Any, Layout] | None = None
    """The user's own layouts, once a loader has fitted `layouts` to its plan."""
    _loader: str | None = None
    """See `UserArguments.loader`."""
    _fillers: bool | None = True
    """Whether short batches get filler rows. With None they do, unless they have the form that Keras reads."""
    _rules: LayoutRules = field(init=False)
    _plain: bool = field(init=False)
    """Whether no option changes the batch of samples that have equal shapes."""

    def __post_init__(self) -> None:
        if self.layouts is not None and not isinstance(self.layouts, Mapping):
            raise TypeError(
                f"layouts must be a dict of paths and layouts; got {type(self.layouts).__name__}.\n"
                "A loader takes an instance: collate_fn=anybatch.collate, or collate_fn=Collate({...})"
            )
        if self.framework not in (None, *FRAMEWORKS):
            raise ValueError(f"framework must be one of {FRAMEWORKS}; got {self.framework!r}.")
        if self.real is not None:
            options.key("real", self.real)
        layouts = _FrozenLayouts(self.layouts or {})
        object.__setattr__(self, "layouts", layouts)
        if self.fill is not None:
            object.__setattr__(self, "fill", options.fill(self.fill))
        arguments = UserArguments(self._written, self._changed_options(), self._loader)
        object.__setattr__(self, "_rules", LayoutRules(layouts, self._hints, arguments))
        object.__setattr__(self, "_plain", not (layouts or self.with_sizes or self.real or self.skip_none))

    def __repr__(self) -> str:
        arguments = []
        if self.layouts:
            entries = ", ".join(f"{to_source(path)}: {layout!r}" for path, layout in self.layouts.items())
            arguments.append(f"{{{entries}}}")
        for name, value in self._changed_options().items():
            arguments.append(f"{name}={to_source(value)}")
        return f"Collate({', '.join(arguments)})"

    def _changed_options(self) -> dict[str, Any]:
        """The public options, apart from the layouts, that are not at their defaults."""
        changed = {}
        for name in _PUBLIC_OPTIONS:
            if getattr(self, name) is not getattr(Collator, name):
                changed[name] = getattr(self, name)
        return changed

    def _read(self, samples: list[Tree], context: CollateContext) -> Batch | None:
        """Steps 1 and 2 of the pipeline. None if `skip_none` leaves no sample."""
        if not samples and not self.skip_none:
            raise BatchError(
                "There are no samples to batch. To get None for such a batch:\n  Collate(skip_none=True)"
            )
        origin = SampleOrigin(range(len(samples)), context.indices, context.fillers)
        if type(None) in set(map(type, samples)):
            samples, origin = self._without_none(samples, origin)
        if self._rules.flattens and samples:
            samples, origin = flatten_items(samples, origin)
            if not samples and not self.skip_none:
                raise BatchError(
                    "Every list of samples in this batch is empty. To get None for it: skip_none=True"
                )
        if not samples:
            return None
        return Batch(samples, self._rules, origin, fillers=self._adds_fillers(samples[0]))

    def _without_none(self, samples: list[Tree], origin: SampleOrigin) -> tuple[list[Tree], SampleOrigin]:
        if not self.skip_none:
            if self._loader:
                fix = "skip_none=True"
            else:
                changed = self._changed_options()
                changed["skip_none"] = True
                fix = repr(Collator(self._rules.user_layouts, **changed))
            descriptions = ["None" if sample is None else "" for sample in samples]
            root = Field((), samples, None, origin)
            raise root.error(
                "some are None", descriptions, f"Leave such samples out:\n  {fix}", bad_data=True
            )
        skipped = [item for item, sample in enumerate(samples) if sample is None]
        present = [item for item, sample in enumerate(samples) if sample is not None]
        # With a key, the batch itself reports the number, unless there is no batch.
        if self.skip_none is True or not present:
            message = "Skipped %d of %d samples that are None: %s"
            _log.warning(message, len(skipped), len(samples), origin.name(skipped))
        return [samples[item] for item in present], origin.select(present)

    def _adds_fillers(self, sample: object) -> bool:
        """Whether a short batch of such samples is completed with filler rows."""
        if self._fillers is not None:
            return self._fillers
        return self.with_sizes or not _has_keras_form(sample)

    def _flag(self, sample: object, structure: SampleStructure, columns: Sequence[Column]) -> str | None:
        """The key for the flag on real rows. With no filler rows to mark, it is left out if Keras would misread it."""
        if self._adds_fillers(sample) or self.with_sizes or not _has_keras_form(sample):
            return self.real
        if _keras_can_read_flag(structure, columns):
            return self.real
        return None


def _has_keras_form(sample: object) -> bool:
    """Whether Keras would read the batch by position: the sample is a short tuple, a list or one array.

    No such batch can hide a row from Keras. Its `metrics=`, its `predict` and its batch normalisation take no
    sample weight, and its mean loss counts the rows that weigh nothing. So the TensorFlow and JAX loaders add no
    filler rows to this form, unless they are asked to.
    """
    if isinstance(sample, tuple) and not is_namedtuple(sample):
        return len(sample) <= _MAX_KERAS_ITEMS
    return children(sample) is None and foreign_container_kind(sample) is None


def _keras_can_read_flag(structure: SampleStructure, columns: Sequence[Column]) -> bool:
    """Whether Keras could read a batch that ends in one flag a row, which it takes for the sample weight."""
    if not isinstance(structure.root, ContainerNode):
        return True
    item_count = len(structure.root.children)
    if item_count == 2:
        # A `[B]` weight does not broadcast over a loss for each element.
        return not any(column.rank for column in columns if column.field.path[0] == 1)
    return item_count != _MAX_KERAS_ITEMS  # A third item is the sample weight already.


def collator_options(collator: Collator) -> dict[str, Any]:
    """The arguments that build a collator of any class with the same options and hints."""
    return {option.name: getattr(collator, option.name) for option in fields(Collator) if option.init}


def as_samples(given: Iterable[Tree] | Mapping[Hashable, Tree]) -> list[Tree]:
    """A new list of the samples in a list, in a table, or in a dict of columns."""
    if type(given) is list:
        return list(given)
    if foreign_container_kind(given) == "table":
        return samples_from_table(given)
    if isinstance(given, Mapping):
        return samples_from_columns(given)
    return list(given)


def collate_samples(collator: Collator, samples: list[Tree], context: CollateContext) -> Tree:
    """The batch of `samples`, or None if `skip_none` leaves no sample."""
    if collator._plain and context.allocator.adopts and not context.fillers:
        stacked = stack_equal_shapes(samples, collator.framework, collator._hints, context.allocator)
        if stacked is not None:
            return stacked

    batch = collator._read(samples, context)
    if batch is None:
        return None
    if collator._probe_failed:
        batch.require_dtypes()
    real = None
    if collator.real:
        real = collator._flag(batch.first_sample, batch.structure, batch.columns)
    batch.plan(collator.fill, real=bool(real), with_sizes=collator.with_sizes)
    extras = {}
    if isinstance(collator.skip_none, str):
        extras[collator.skip_none] = np.array(sum(sample is None for sample in samples))
    return batch.write(
        context.allocator, collator.framework, extras, real=real, with_sizes=collator.with_sizes
    )
