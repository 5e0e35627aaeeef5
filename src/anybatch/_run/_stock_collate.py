"""A collator that gives what the stock one gives, and pads the fields on which that would fail.

The program was written for the stock collator's structure, so only the failing fields come from ours:

    samples  {"image": [3, 20, 30], "size": [20, 30]}, {"image": [3, 24, 28], "size": [24, 28]}
    batch    {"image": [2, 3, 24, 30] from ours, "size": [tensor([20, 24]), tensor([30, 28])] as ever}

Lists are the hard case. The stock collator transposes lists of equal length, and ours gives one row, or one
list, for each sample. A program must not get now one form and now the other. So a few samples are read
beforehand, and a list whose length varies within a batch of them is ours in every batch. If that shows only later, the
collator asks for a layout.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from anybatch._collate import Allocator, Layout, Pad
from anybatch._core import (
    BatchError,
    Path,
    check_depth,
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
from anybatch._loader import Collate, Fetched, call_collate_fn
from anybatch._patching import Notice, PatchOptions
from anybatch._run._order import Order
from anybatch._sizes import CannotCopy, DatasetCopy, load_sample, probe, read_spread

_PROBED = 16
_HOW_TO_PASS = (
    "Pass such a dict to `anybatch run --layouts '{...}'` or to `anybatch.patch({...})`. "
    "For a fill alone there is `--fill FIELD=VALUE`."
)


@dataclass(frozen=True)
class StockCollate:
    stock: Callable[[Any], Any]
    ours: Collate
    new_allocator: Callable[[], Allocator]
    dataset_name: str
    varying: frozenset[Path] = frozenset()
    """Fields that are ours in every batch, since the stock collator would fail on them in some."""
    notice: Notice = field(default_factory=Notice)
    absence_notice: Notice = field(default_factory=Notice)

    @classmethod
    def of(
        cls,
        dataset: Any,
        order: Order | None,
        options: PatchOptions,
        stock: Callable[[Any], Any],
        *,
        framework: str,
        new_allocator: Callable[[], Allocator],
    ) -> StockCollate:
        ours = Collate(options.read_layouts(), fill=options.fill, framework=framework)
        varying: frozenset[Path] = frozenset()
        if order is not None and order.batch_size > 1 and (order.any_may_meet or order.is_sequential):
            with DatasetCopy(dataset) as dataset_copy, suppress(CannotCopy):
                varying = dataset_copy.call(_varying_fields, order)
                if varying:
                    # It learns the dtypes that an empty field lacks. Any fault is for a real batch to report.
                    with suppress(BatchError):
                        ours = probe(dataset_copy, ours, mixed=False)
        return cls(stock, ours, new_allocator, type(dataset).__name__, varying)

    def __call__(self, fetched: Fetched) -> Any:
        samples = fetched.samples
        if not isinstance(samples, list) or not samples:
            return self.stock(samples)
        ours = self._for_fields_of(samples)
        layouts = ours.layouts or {}
        if not all(map(_is_only_a_fill, layouts.values())):
            self.notice.print(f"batching {self.dataset_name} with {ours!r}")
            return self._collate_with(ours, fetched)

        patterns = [parse_path(spelling) for spelling in layouts]
        failing = dict(_failing_fields(samples, (), self.varying, patterns))
        if not failing:
            with suppress(TypeError):
                return self.stock(samples)
            # It knows no such type, in any batch: a PIL image, a dataclass.
            failing = dict(_failing_fields(samples, (), self.varying, patterns, self.stock))
        if not failing:
            return self.stock(samples)

        as_tuples = [_lists_to_tuples(sample, (), failing) for sample in samples]
        padded = self._collate_with(ours, replace(fetched, samples=as_tuples))
        for path, values in failing.items():
            is_expected = path in self.varying or any(path_matches(pattern, path) for pattern in patterns)
            if not is_expected:
                _refuse_change_of_form(path, values, get_field(padded, path), fetched)
        names = first_few([repr(format_path(path)) for path in failing if path]) or "the samples"
        self.notice.print(f"batching {names} of {self.dataset_name}, which the stock collator cannot stack")
        return self._merge(samples, (), failing, padded)

    def _for_fields_of(self, samples: list[Any]) -> Collate:
        """One set of layouts serves all of a program's loaders, and a test set may have no labels."""
        layouts = self.ours.layouts or {}
        absent = []
        for spelling, layout in layouts.items():
            may_be_missing = getattr(layout, "empty", None) is not None
            if not may_be_missing and not any(_has_field(sample, parse_path(spelling)) for sample in samples):
                absent.append(spelling)
        if not absent:
            return self.ours
        self.absence_notice.print(f"{self.dataset_name} has no field {first_few(list(map(repr, absent)))}")
        return replace(self.ours, layouts={key: layouts[key] for key in layouts if key not in absent})

    def _collate_with(self, ours: Collate, fetched: Fetched) -> Any:
        try:
            return call_collate_fn(ours, fetched, self.new_allocator)
        except BatchError as error:
            if "Collate(" in str(error):
                error.args = (f"{error}\n{_HOW_TO_PASS}",)
            raise

    def _merge(self, values: list[Any], path: Path, failing: Mapping[Path, Any], padded: Any) -> Any:
        if path in failing:
            return get_field(padded, path)
        if not any(inner[: len(path)] == path for inner in failing):
            return self.stock(values)
        first = values[0]
        parts = {}
        for key, column in _columns(values).items():
            parts[key] = self._merge(column, (*path, key), failing, padded)
        if isinstance(first, MutableMapping):
            batch = copy.copy(first)
            batch.update(parts)
            return batch
        if isinstance(first, Mapping):
            return parts
        return first._make(parts.values()) if is_namedtuple(first) else list(parts.values())


def _is_only_a_fill(layout: Layout) -> bool:
    """Whether a layout leaves samples of equal shapes as the stock collator stacks them."""
    return isinstance(layout, Pad) and layout == Pad(fill=layout.fill)


def _has_field(node: Any, pattern: Path) -> bool:
    if not pattern:
        return True
    inside: Mapping[Any, Any] = dict(enumerate(node)) if isinstance(node, list) else children(node) or {}
    return any(path_matches(pattern[:1], (key,)) and _has_field(inside[key], pattern[1:]) for key in inside)


def _columns(values: list[Any]) -> dict[Hashable, list[Any]]:
    """What the stock collator would look into, by key. Nothing if the values are not structures alike."""
    first = values[0]
    if all(isinstance(value, Mapping) for value in values):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: [value[key] if key in value else None for value in values] for key in keys}
    if all(is_sequence(value) and len(value) == len(first) for value in values):
        positions = first._fields if is_namedtuple(first) else range(len(first))
        return dict(zip(positions, map(list, zip(*values))))
    return {}


def _failing_fields(
    values: list[Any],
    path: Path,
    varying: frozenset[Path] = frozenset(),
    patterns: Sequence[Path] = (),
    stock: Callable[[Any], Any] | None = None,
) -> Iterator[tuple[Path, list[Any]]]:
    """The fields that ours must batch, with their values. `stock` is tried on those that look alike."""
    check_depth(path)
    first = values[0]
    has_fill = isinstance(first, list) and any(path_matches(pattern, path) for pattern in patterns)
    if path in varying or has_fill:
        yield path, values
    elif columns := _columns(values):
        for key, column in columns.items():
            # The stock collator takes its keys from the first sample.
            if not isinstance(first, Mapping) or key in first or (*path, key) in varying:
                yield from _failing_fields(column, (*path, key), varying, patterns, stock)
    elif not isinstance(first, (str, bytes)) and len(set(map(_form, values))) > 1:
        yield path, values
    elif stock is not None:
        try:
            stock(values)
        except TypeError:
            yield path, values


def _form(value: Any) -> object:
    """What has to be equal for values to be stacked."""
    if is_number(value):
        return ()
    if hasattr(value, "shape"):
        return tuple(value.shape)
    return ("sequence", len(value)) if is_sequence(value) else type(value)


def _varying_fields(dataset: Any, order: Order) -> frozenset[Path]:
    varying: set[Path] = set()
    for samples in _possible_batches(dataset, order):
        varying.update(dict(_failing_fields(samples, ())))
    return frozenset(varying)


def _possible_batches(dataset: Any, order: Order) -> Iterator[list[Any]]:
    """A few lists of samples that the loader could be asked to batch."""
    if order.any_may_meet:
        samples = list(read_spread(dataset, _PROBED).values())
        # Each sample takes a turn at being the first, whose keys count.
        for start in range(len(samples)):
            yield samples[start:] + samples[:start]
        return

    starts = range(0, len(dataset), order.batch_size)
    length = min(order.batch_size, _PROBED // 2)
    for start in starts[:: -(-len(starts) * length // _PROBED) or 1]:
        # A sample that cannot be read is for the loader to report.
        with suppress(Exception):
            yield [
                load_sample(dataset, index, index)
                for index in range(start, min(start + length, len(dataset)))
            ]


def _lists_to_tuples(value: Any, path: Path, failing: Mapping[Path, Any]) -> Any:
    """To our collator a list is one field. Where the stock one looks into a list, ours must too."""
    if path in failing:
        return list(value) if type(value) is tuple else value
    if isinstance(value, Mapping):
        return {key: _lists_to_tuples(inner, (*path, key), failing) for key, inner in value.items()}
    if not is_sequence(value):
        return value
    inside = children(value) or dict(enumerate(value))
    items = [_lists_to_tuples(inner, (*path, key), failing) for key, inner in inside.items()]
    return value._make(items) if is_namedtuple(value) else tuple(items)


def _refuse_change_of_form(path: Path, values: list[Any], batched: Any, fetched: Fetched) -> None:
    """Raise if other batches may hold this field in the stock collator's form, and this one would not."""
    first = values[0]
    are_lists = all(map(is_sequence, values))
    became_a_list = all(hasattr(value, "shape") for value in values) and not hasattr(batched, "shape")
    if not are_lists and not became_a_list:
        return
    name = format_path(path)
    fixes = [f"  {{{name!r}: Keep()}}".replace("'", '"')]
    if are_lists and all(np.isscalar(item) and is_number(item) for item in first):
        fixes.append(f"  {{{name!r}: Pad(fill=FILL)}}".replace("'", '"'))
    raise BatchError(
        f"Cannot batch {name!r}: its length varies in {fetched.describe()}. Where the lengths are equal, the "
        "stock collator gives it another form than this batch would have. Choose one form for all batches:\n"
        + "\n".join([*fixes, _HOW_TO_PASS])
    )
