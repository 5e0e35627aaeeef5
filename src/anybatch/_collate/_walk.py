"""Walking the samples side by side, down to their fields."""

import warnings
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import chain
from typing import Any

from anybatch._backends import backend_of
from anybatch._collate._advice import pad_fix
from anybatch._collate._column import outline
from anybatch._collate._containers import holds_objects, is_nan
from anybatch._collate._field import MISSING, Field, SampleOrigin
from anybatch._collate._kinds import STRUCTURES, describe, kind_of, kinds_of
from anybatch._collate._layouts import Drop, Fields, Flatten, Keep, Layout, Pad
from anybatch._collate._objects import mark_objects
from anybatch._collate._rules import Rules
from anybatch._collate._unwrap import refuse_crops, unwrap
from anybatch._core import (
    WILDCARD,
    BatchError,
    BatchWarning,
    Path,
    check_depth,
    children,
    dtype_kind,
    format_path,
    no_such_path,
    path_matches,
)

_KEEP, _PAD = Keep(), Pad()


@dataclass(slots=True)
class Branch:
    """A structure that all samples share. `like` is one sample's, and gives its kind."""

    like: Any
    children: dict[Hashable, "Branch | Field"]


class Walk:
    """The shared structure of some samples in `root`, and its `fields`, each with its layout."""

    def __init__(self, samples: list[Any], rules: Rules, origin: SampleOrigin) -> None:
        self.rules = rules
        self.origin = origin
        self.fields: list[Field] = []
        self._paths: list[Path] = []
        self._itself = weakref.ref(self)
        self.root = self._visit(samples, ())
        for pattern, layout in rules.layouts.items():
            if not any(path_matches(pattern, path) for path in self._paths) and not _is_optional(
                pattern, layout
            ):
                raise self._unmatched(pattern, layout)

    def _visit(self, values: list[Any], path: Path) -> Branch | Field:
        check_depth(path)
        self._paths.append(path)
        layout = self.rules.layout(path) if self.rules.layouts else None
        field = Field(path, values, layout, self.origin, self.rules.hints.get(path), self.rules, self._itself)
        if not isinstance(layout, (Keep, Drop)):
            kinds = kinds_of(values)
            if "other" in kinds or isinstance(layout, Fields):
                unwrap(field)
                kinds = kinds_of(field.values)
        if layout is None or isinstance(layout, Fields):
            if branch := self._structure(field, kinds - {"absent"}, "absent" in kinds):
                return branch
            field.layout = _default_layout(field, kinds - {"absent"})
        self.fields.append(field)
        return field

    def _structure(self, field: Field, kinds: set[str], gaps: bool) -> Branch | None:
        values, opted = field.values, isinstance(field.layout, Fields)
        if not kinds:
            return (
                self._mapping(field, values, opted) if opted or self.rules.optional_keys(field.path) else None
            )
        if "list" in kinds and kinds <= {"list", "tuple"}:
            if opted:
                inner = kinds_of(list(chain.from_iterable(v for v in values if kind_of(v) != "absent")))
                if inner <= {"mapping"}:
                    return self._mapping(field, [_columns(value) for value in values], True)
            elif field.path or not _root_is_structure(values):
                return None
            elif not any(
                isinstance(pattern[0], int) or pattern[0] == WILDCARD for pattern in self.rules.layouts
            ):
                refuse_crops(field)
            return self._sequence(field)
        if not kinds & STRUCTURES:
            if opted:
                raise field.fault("Fields() is for lists", list(map(describe, values)))
            return None
        present = [value for value in values if kind_of(value) != "absent"] if gaps else values
        if len(kinds) > 1 or (kinds == {"record"} and len(set(map(type, present))) > 1):
            raise _differs(field, "its type differs between samples")
        if kinds == {"tuple"}:
            return self._sequence(field)
        if kinds == {"record"}:
            fields = self._mapping(field, list(map(children, values)), False, fixed_keys=True)
            return Branch(present[0], fields.children)
        return self._mapping(field, values, False)

    def _mapping(self, field: Field, values: list[Any], columns: bool, *, fixed_keys: bool = False) -> Branch:
        """The union of the keys. Under `columns`, a sample with no entries has `[]` for each."""
        values = [value if type(value) is dict or kind_of(value) != "absent" else {} for value in values]
        keys = dict.fromkeys(chain.from_iterable(values))
        if (self.rules.layouts or self.rules.hints) and not (fixed_keys and keys):
            keys.update(dict.fromkeys(self._absent_keys(field.path, list(keys), columns)))
        inside = {}
        for key in keys:
            # `in` comes first, because a defaultdict would invent a value.
            column: list[Any] = [v[key] if key in v else [] if columns and not v else MISSING for v in values]
            inside[key] = self._visit(column, (*field.path, key))
        if min(map(len, values)) < len(keys):
            mark_objects([child for child in inside.values() if isinstance(child, Field)])
        return Branch({}, inside)

    def _absent_keys(self, path: Path, present: list[Hashable], columns: bool) -> list[Hashable]:
        wanted = self.rules.optional_keys(path)
        if columns and not present:
            known = [p[len(path)] for p in self.rules.hints if p[: len(path)] == path != p]
            wanted = [*known, *self.rules.named_keys(path)]
        absent = [key for key in wanted if not any(path_matches((key,), (other,)) for other in present)]
        for key in absent:
            unruled = [str(other) for other in present if not self.rules.matching((*path, other))]
            if (*path, key) not in self.rules.hints and (
                near := get_close_matches(str(key), unruled, 1, 0.8)
            ):
                message = (
                    f"No sample of this batch has {format_path((*path, key))!r}. Did you mean {near[0]!r}?"
                )
                warnings.warn(message, BatchWarning, stacklevel=2)
        return absent

    def _sequence(self, field: Field) -> Branch:
        present = [value for value in field.values if kind_of(value) != "absent"]
        if len(set(map(len, present))) > 1:
            raise _differs(field, "its length differs between samples, so its positions do not line up")
        rows = [
            value if kind_of(value) != "absent" else [MISSING] * len(present[0]) for value in field.values
        ]
        columns = enumerate(zip(*rows))
        return Branch(
            present[0], {at: self._visit(list(column), (*field.path, at)) for at, column in columns}
        )

    def _unmatched(self, pattern: Path, layout: Layout) -> BatchError:
        in_a_list = isinstance(self.root, Branch) and isinstance(self.root.like, list)
        if in_a_list and any(path_matches((0, *pattern), path) for path in self._paths):
            root = Field((), [], None, self.origin, rules=self.rules)
            problem = f"each is a list, and {format_path(pattern)!r} is a field of its entries"
            return root.fault(
                problem, advice=f"Batch the entries of all lists as samples:\n{root.fix(Flatten())}"
            )
        for field in self.fields:
            depth = len(field.path)
            if (
                depth < len(pattern)
                and WILDCARD not in pattern[:depth]
                and path_matches(pattern[:depth], field.path)
            ):
                if not isinstance(field.layout, (Keep, Drop)) or kinds_of(field.values) != {"list"}:
                    break
                both = field.fix_all({field.path: Fields(), pattern: layout})
                problem = f"the layout for {format_path(pattern)!r} is inside this list, which is one field"
                return field.fault(problem, advice=f"Make the list structure:\n{both}")
        return no_such_path(pattern, [path for path in self._paths if path] or [()])


def _is_optional(pattern: Path, layout: Layout) -> bool:
    """Whether a layout may match nothing: a wildcard over keys that only some samples have."""
    return isinstance(layout, (Keep, Drop)) and len(pattern) > 1 and pattern[-1] == WILDCARD


def _columns(entries: Any) -> dict[Hashable, list[Any]]:
    """A list of dicts as a dict of lists."""
    entries = entries if kind_of(entries) != "absent" else []
    keys = dict.fromkeys(chain.from_iterable(entries))
    return {key: [entry[key] if key in entry else None for entry in entries] for key in keys}


def _root_is_structure(values: list[Any]) -> bool:
    # One list settles it: reading the numbers finds anything else in the others, and then keeps them.
    return not _all_numbers(max(values, key=len))


def _all_numbers(value: Any) -> bool:
    return kind_of(value[0]) == "number" and kinds_of(value) == {"number"} if value else True


def _default_layout(field: Field, kinds: set[str]) -> Layout:
    """Pad for anything numeric, Keep for the rest. A number's shape is `()`, so Pad serves it too."""
    hint, values = field.hint, field.values
    known_array = hint is not None and hint.dtype is not None
    if kinds == {"other"}:
        return _KEEP
    if "number" in kinds and (len(kinds) > 1 or (hint and not known_array)):
        # pandas writes NaN for a missing string or list.
        values = [value for value in values if not is_nan(value)]
        kinds = kinds_of(values) - {"absent"}
        if kinds <= {"other"}:
            return _KEEP
    if kinds == {"number"}:
        return _PAD
    if "array" in kinds:
        first = next((v for v in values if kind_of(v) == "array" and not holds_objects(v)), None)
        if backend := backend_of(first):
            is_numeric = dtype_kind(backend.dtype_name(first)) in "biufc"
            return _PAD if is_numeric and not _is_empty_among_kept(field) else _KEEP
        values = [list(value) if holds_objects(value) else value for value in values]
        kinds = kinds_of(values) - {"absent"}
    if kinds & {"number", "picture"}:
        return _PAD
    lists = [value for value in values if isinstance(value, list) and value]
    if not lists:
        return _PAD if known_array else _KEEP
    if kinds != {"list"} or (hint and not known_array):
        return _KEEP
    # Only the heads are looked at here. Reading the numbers finds any other entry, and then keeps the lists.
    heads = kinds_of([value[0] for value in lists])
    return _PAD if heads == {"number"} or (known_array and heads == {"array"}) else _KEEP


def _is_empty_among_kept(field: Field) -> bool:
    """Whether the only numeric arrays are `np.array([])`, in a field that holds something else in other samples."""
    if field.hint is None or field.hint.dtype is not None:
        return False
    return all(kind_of(v) != "array" or holds_objects(v) or tuple(v.shape) == (0,) for v in field.values)


def _differs(field: Field, problem: str) -> BatchError:
    keep = f"each sample's value as it is:\n{field.fix(_KEEP)}"
    advice = f"Keep {keep}"
    if all(kind_of(value) == "tuple" and _all_numbers(value) for value in field.values):
        advice += f"\nOr pad it as one array:\n{pad_fix(outline(field), Pad())}"
    elif not field.path and kinds_of(field.values) == {"list"}:
        advice = f"If each item is a list of samples, batch them all:\n{field.fix(Flatten())}\nOr keep {keep}"
    seen, kinds = list(map(describe, field.values)), list(map(kind_of, field.values))
    return field.fault(problem, seen, advice, odd=True, by=kinds)
