"""A collator that gives what the framework's default one gives, and pads the fields on which that would fail.

The program was written for the default collator's structure, so only the failing fields come from ours:

    samples  {"image": [3, 20, 30], "size": [20, 30]}, {"image": [3, 24, 28], "size": [24, 28]}
    batch    {"image": [2, 3, 24, 30] from ours, "size": [tensor([20, 24]), tensor([30, 28])] as before}

Lists are the hard case. The default collator transposes lists of equal length, and ours gives one row, or one list,
for each sample. A program must not get one form in some batches and the other form in the rest. So up to 16 samples
are read beforehand from a copy of the dataset, and a list whose length varies among them is ours in every batch. If a
list's length turns out to vary only later, the collator raises and asks for a layout.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from anybatch._collate import Allocator, Layout, Pad
from anybatch._core import (
    BatchError,
    Children,
    Path,
    Tree,
    TreeWalker,
    children,
    first_few,
    format_path,
    get_field,
    is_namedtuple,
    is_number,
    is_sequence,
    parse_path,
    path_matches,
)
from anybatch._loader import Collate, Fetched, call_collate_fn, probe_dataset
from anybatch._patching import OnceNotice, PatchOptions
from anybatch._run._failing_fields import columns, failing_fields, find_varying_fields
from anybatch._run._order import SamplingOrder
from anybatch._sizes import CannotCopyError, DatasetCopy

FailingFields: TypeAlias = Mapping[Path, list[Tree]]

_HOW_TO_PASS = (
    "Pass such a dict to `anybatch run --layouts '{...}'` or to `anybatch.patch({...})`. "
    "For a fill alone there is `--fill FIELD=VALUE`."
)


@dataclass(frozen=True)
class StockCollate:
    """The collator of one of the program's loaders."""

    default_collate: Callable[[Tree], Tree]
    ours: Collate
    new_allocator: Callable[[], Allocator]
    dataset_name: str
    varying: frozenset[Path] = frozenset()
    """Fields that are ours in every batch, since the default collator would fail on them in some."""
    notice: OnceNotice = field(default_factory=OnceNotice)
    absence_notice: OnceNotice = field(default_factory=OnceNotice)

    @classmethod
    def of(
        cls,
        dataset: object,
        order: SamplingOrder | None,
        options: PatchOptions,
        default_collate: Callable[[Tree], Tree],
        *,
        framework: str,
        new_allocator: Callable[[], Allocator],
    ) -> StockCollate:
        """`order` is None for a stream, and for a batch sampler of the program's own."""
        ours = Collate(options.read_layouts(), fill=options.fill, framework=framework)
        varying: frozenset[Path] = frozenset()
        if order is not None and order.batch_size > 1 and (order.mixes_freely or order.is_sequential):
            with DatasetCopy(dataset) as dataset_copy, suppress(CannotCopyError):
                varying = dataset_copy.call(find_varying_fields, order)
                if varying:
                    # This finds the dtypes that an empty field lacks. A real batch will report any error.
                    with suppress(BatchError):
                        ours = probe_dataset(dataset_copy, ours, mixed=False)
        return cls(default_collate, ours, new_allocator, type(dataset).__name__, varying)

    def __call__(self, fetched: Fetched) -> Tree:
        samples = fetched.samples
        if not isinstance(samples, list) or not samples:
            return self.default_collate(samples)
        ours = self._without_absent_fields(samples)
        layouts = ours.layouts or {}
        if not all(map(_is_only_a_fill, layouts.values())):
            self.notice.print(f"batching {self.dataset_name} with {ours!r}")
            return self._collate_with(ours, fetched)

        filled = [parse_path(key) for key in layouts]
        failing = dict(failing_fields(samples, (), self.varying, filled))
        if not failing:
            with suppress(TypeError):
                return self.default_collate(samples)
            # Some field has a type that the default collator does not know, such as a PIL image or a dataclass.
            failing = dict(failing_fields(samples, (), self.varying, filled, self.default_collate))
        if not failing:
            return self.default_collate(samples)

        walker = _ListsAsTuples(failing)
        padded = self._collate_with(ours, replace(fetched, samples=list(map(walker.convert, samples))))
        for path, values in failing.items():
            is_always_ours = path in self.varying or any(path_matches(pattern, path) for pattern in filled)
            if not is_always_ours:
                _refuse_change_of_form(path, values, get_field(padded, path), fetched)
        names = first_few([repr(format_path(path)) for path in failing if path]) or "the samples"
        self.notice.print(f"batching {names} of {self.dataset_name}, which the stock collator cannot stack")
        return self._merge(samples, (), failing, padded)

    def _without_absent_fields(self, samples: list[Tree]) -> Collate:
        """One set of layouts serves all of a program's loaders, and a test set may have no labels."""
        layouts = self.ours.layouts or {}
        absent = []
        for key, layout in layouts.items():
            may_be_missing = getattr(layout, "empty", None) is not None
            if not may_be_missing and not any(_has_field(sample, parse_path(key)) for sample in samples):
                absent.append(key)
        if not absent:
            return self.ours
        self.absence_notice.print(f"{self.dataset_name} has no field {first_few(list(map(repr, absent)))}")
        return replace(self.ours, layouts={key: layouts[key] for key in layouts if key not in absent})

    def _collate_with(self, ours: Collate, fetched: Fetched) -> Tree:
        try:
            return call_collate_fn(ours, fetched, self.new_allocator)
        except BatchError as error:
            if "Collate(" in str(error):
                error.args = (f"{error}\n{_HOW_TO_PASS}",)
            raise

    def _merge(self, values: list[Tree], path: Path, failing: FailingFields, padded: Tree) -> Tree:
        """The batch in the default collator's structure, with the failing fields taken from `padded`."""
        if path in failing:
            return get_field(padded, path)
        if not any(failing_path[: len(path)] == path for failing_path in failing):
            return self.default_collate(values)
        parts = {}
        for key, column in columns(values).items():
            parts[key] = self._merge(column, (*path, key), failing, padded)

        first = values[0]
        if isinstance(first, MutableMapping):
            batch = copy.copy(first)
            batch.update(parts)
            return batch
        if isinstance(first, Mapping):
            return parts
        if is_namedtuple(first):
            return first._make(parts.values())
        return list(parts.values())


class _ListsAsTuples(TreeWalker):
    """To our collator a list is one field, and a tuple is a container. This makes a sample say what is meant."""

    limits_depth = False

    def __init__(self, failing: FailingFields) -> None:
        self._failing = failing

    def convert(self, sample: Tree) -> Tree:
        return self.map_with_paths(_unchanged, sample)

    def map_with_paths(self, function: Callable[[Path, Tree], Tree], node: Tree, path: Path = ()) -> Tree:
        if path in self._failing:
            return list(node) if type(node) is tuple else node
        return super().map_with_paths(function, node, path)

    def children(self, node: Tree) -> Children | None:
        if isinstance(node, Mapping):
            return node
        if is_sequence(node):
            return children(node) or dict(enumerate(node))
        return None

    def rebuild(self, like: Tree, items: dict[Hashable, Tree]) -> Tree:
        if isinstance(like, Mapping):
            return items
        if is_namedtuple(like):
            return like._make(items.values())
        return tuple(items.values())


def _unchanged(path: Path, leaf: Tree) -> Tree:
    return leaf


def _is_only_a_fill(layout: Layout) -> bool:
    """Whether a layout leaves samples of equal shapes as the default collator stacks them."""
    return isinstance(layout, Pad) and layout == Pad(fill=layout.fill)


def _has_field(node: Tree, pattern: Path) -> bool:
    if not pattern:
        return True
    items: Children = dict(enumerate(node)) if isinstance(node, list) else children(node) or {}
    matching = [key for key in items if path_matches(pattern[:1], (key,))]
    return any(_has_field(items[key], pattern[1:]) for key in matching)


def _refuse_change_of_form(path: Path, values: list[Tree], batched: Tree, fetched: Fetched) -> None:
    """Raise if other batches may hold this field in the default collator's form, and this one would not."""
    are_lists = all(map(is_sequence, values))
    became_a_list = all(hasattr(value, "shape") for value in values) and not hasattr(batched, "shape")
    if not are_lists and not became_a_list:
        return
    name = format_path(path)
    layouts = ["Keep()"]
    if are_lists and all(np.isscalar(item) and is_number(item) for item in values[0]):
        layouts.append("Pad(fill=FILL)")
    # Double quotes, so that the dict can stand between a shell's single ones.
    fixes = [f"  {{{name!r}: {layout}}}".replace("'", '"') for layout in layouts]
    raise BatchError(
        f"Cannot batch {name!r}: its length varies in {fetched.describe()}. Where the lengths are equal, the "
        "stock collator gives it another form than this batch would have. Choose one form for all batches:\n"
        + "\n".join([*fixes, _HOW_TO_PASS])
    )
