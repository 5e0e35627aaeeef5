"""Step 1: walking all samples side by side, to find the containers that they share and the fields inside.

    samples   [{"image": a, "target": (7, "cat")}, {"image": b, "target": (8, "dog")}]
    fields    "image"     [a, b]            Pad()
              "target.0"  [7, 8]            Pad()     a number has the shape (), so Pad stacks it
              "target.1"  ["cat", "dog"]    Keep()

Mappings, tuples and dataclasses are containers. A list is one field, such as the tokens of a sentence, unless it
is the whole sample or has `Fields()`. A field with no layout gets `Pad()` if it is numeric, and else `Keep()`.

This is not a `TreeWalker`, because what counts as a container depends on all the samples and on the layouts.
"""

import warnings
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import chain

from anybatch._backends import backend_of
from anybatch._collate import _errors as errors
from anybatch._collate._field import Field, SampleOrigin, approximate_column, empty_shape_like
from anybatch._collate._layouts import Drop, Fields, Flatten, Keep, Layout, Nested, Pack, Pad
from anybatch._collate._rules import LayoutRules
from anybatch._collate._unwrap import refuse_crops, unwrap_foreign_containers
from anybatch._collate._values import (
    MISSING,
    NUMERIC_KINDS,
    describe_value,
    holds_only_numbers,
    is_nan,
    is_object_array,
    kind_of,
    kinds_of,
)
from anybatch._core import (
    WILDCARD,
    BatchError,
    BatchWarning,
    Path,
    Tree,
    check_depth,
    children,
    dtype_kind,
    format_path,
    no_such_path,
    path_matches,
)

_CONTAINER_KINDS = frozenset({"mapping", "record", "tuple"})
_KEEP = Keep()
_PAD = Pad()


@dataclass(slots=True)
class ContainerNode:
    """A container that all samples share."""

    like: Tree
    """One sample's container, whose type the batch takes."""
    children: dict[Hashable, "ContainerNode | Field"]


class SampleStructure:
    """The structure that some samples share.

    Attributes:
        root: The tree of containers, with a `Field` at each leaf.
        fields: Those leaves in order, each with its layout.
    """

    def __init__(self, samples: list[Tree], rules: LayoutRules, origin: SampleOrigin) -> None:
        self.rules = rules
        self.origin = origin
        self.fields: list[Field] = []
        self._visited: list[Path] = []
        self._weak_self = weakref.ref(self)
        self.root = self._visit(samples, ())
        for pattern, layout in rules.layouts.items():
            is_used = any(path_matches(pattern, path) for path in self._visited)
            if not is_used and not _may_match_nothing(pattern, layout):
                raise self._unused_layout(pattern, layout)

    def _visit(self, values: list[Tree], path: Path) -> ContainerNode | Field:
        check_depth(path)
        self._visited.append(path)
        rules = self.rules
        layout = rules.layout(path) if rules.layouts else None
        field = Field(path, values, layout, self.origin, rules.hints.get(path), rules, self._weak_self)
        if not isinstance(layout, (Keep, Drop)):
            kinds = kinds_of(values)
            if "other" in kinds or isinstance(layout, Fields):
                unwrap_foreign_containers(field)
                kinds = kinds_of(field.values)
            if layout is None or isinstance(layout, Fields):
                has_gaps = "absent" in kinds
                kinds.discard("absent")
                container = self._visit_container(field, kinds, has_gaps)
                if container is not None:
                    return container
                field.layout = _default_layout(field, kinds)
        self.fields.append(field)
        return field

    def _visit_container(self, field: Field, kinds: set[str], has_gaps: bool) -> ContainerNode | None:
        """None if the values make one field. `kinds` are those of the values that are present."""
        values = field.values
        has_fields_layout = isinstance(field.layout, Fields)
        if not kinds:
            if has_fields_layout or self.rules.optional_keys(field.path):
                return self._visit_mappings(field.path, values, of_columns=has_fields_layout)
            return None
        if "list" in kinds and kinds <= {"list", "tuple"}:
            return self._visit_lists(field)
        if not kinds & _CONTAINER_KINDS:
            if has_fields_layout:
                raise field.error("Fields() is for lists", list(map(describe_value, values)))
            return None

        present = _present(values) if has_gaps else values
        if len(kinds) > 1 or (kinds == {"record"} and len(set(map(type, present))) > 1):
            raise errors.structure_differs(field, "its type differs between samples")
        if kinds == {"tuple"}:
            return self._visit_positions(field)
        if kinds == {"record"}:
            as_mapping = self._visit_mappings(field.path, list(map(children, values)), fixed_keys=True)
            return ContainerNode(present[0], as_mapping.children)
        return self._visit_mappings(field.path, values)

    def _visit_lists(self, field: Field) -> ContainerNode | None:
        if isinstance(field.layout, Fields):
            entries = list(chain.from_iterable(_present(field.values)))
            if kinds_of(entries) <= {"mapping"}:
                return self._visit_mappings(field.path, list(map(_to_columns, field.values)), of_columns=True)
            return self._visit_positions(field)
        # The longest list decides. If another holds more than numbers, reading finds that and keeps them all.
        if field.path or holds_only_numbers(max(field.values, key=len)):
            return None
        addresses_positions = any(
            isinstance(pattern[0], int) or pattern[0] == WILDCARD for pattern in self.rules.layouts
        )
        if not addresses_positions:
            refuse_crops(field)
        return self._visit_positions(field)

    def _visit_mappings(
        self, path: Path, values: list[Tree], *, of_columns: bool = False, fixed_keys: bool = False
    ) -> ContainerNode:
        """Visit the union of the keys.

        Args:
            of_columns: The mappings were lists of dicts, so an empty one has `[]` for every key.
            fixed_keys: The mappings were records, which cannot gain a key that a layout names.
        """
        mappings: list[Tree] = [
            value if type(value) is dict or kind_of(value) != "absent" else {} for value in values
        ]
        keys = dict.fromkeys(chain.from_iterable(mappings))
        if (self.rules.layouts or self.rules.hints) and not (fixed_keys and keys):
            keys.update(dict.fromkeys(self._absent_keys(path, list(keys), of_columns)))
        nodes = {}
        for key in keys:
            # `in` comes first, because a defaultdict would invent a value.
            column = [mapping[key] if key in mapping else MISSING for mapping in mappings]
            if of_columns:
                column = [value if mapping else [] for value, mapping in zip(column, mappings)]
            nodes[key] = self._visit(column, (*path, key))
        if min(map(len, mappings)) < len(keys):
            _allow_samples_without_objects([node for node in nodes.values() if isinstance(node, Field)])
        return ContainerNode({}, nodes)

    def _absent_keys(self, path: Path, present: list[Hashable], of_columns: bool) -> list[Hashable]:
        """The keys that belong in the batch although none of these samples has them."""
        rules = self.rules
        if of_columns and not present:
            depth = len(path)
            expected = [hinted[depth] for hinted in rules.hints if hinted[:depth] == path and hinted != path]
            expected += rules.named_keys(path)
        else:
            expected = rules.optional_keys(path)
        absent = []
        for key in expected:
            if not any(path_matches((key,), (other,)) for other in present):
                absent.append(key)
                if (*path, key) not in rules.hints:
                    self._warn_if_misspelt(path, key, present)
        return absent

    def _warn_if_misspelt(self, path: Path, key: Hashable, present: list[Hashable]) -> None:
        without_layout = [str(other) for other in present if not self.rules.matching((*path, other))]
        similar = get_close_matches(str(key), without_layout, n=1, cutoff=0.8)
        if similar:
            message = (
                f"No sample of this batch has {format_path((*path, key))!r}. Did you mean {similar[0]!r}?"
            )
            warnings.warn(message, BatchWarning, stacklevel=3)

    def _visit_positions(self, field: Field) -> ContainerNode:
        rows = field.values
        present = _present(rows)
        if len(set(map(len, present))) > 1:
            problem = "its length differs between samples, so its positions do not line up"
            raise errors.structure_differs(field, problem)
        if len(present) < len(rows):
            missing_row = [MISSING] * len(present[0])
            rows = [missing_row if kind_of(row) == "absent" else row for row in rows]
        nodes: dict[Hashable, ContainerNode | Field] = {}
        for position, column in enumerate(zip(*rows)):
            nodes[position] = self._visit(list(column), (*field.path, position))
        return ContainerNode(present[0], nodes)

    def _unused_layout(self, pattern: Path, layout: Layout) -> BatchError:
        """The error for a layout that matches no field. Often a list hides the field that it is meant for."""
        name = format_path(pattern)
        root_is_list = isinstance(self.root, ContainerNode) and isinstance(self.root.like, list)
        if root_is_list and any(path_matches((0, *pattern), path) for path in self._visited):
            root = Field((), [], None, self.origin, rules=self.rules)
            advice = f"Batch the entries of all lists as samples:\n{root.fix(Flatten())}"
            return root.error(f"each is a list, and {name!r} is a field of its entries", advice=advice)
        for field in self.fields:
            prefix = pattern[: len(field.path)]
            if prefix == pattern or WILDCARD in prefix or not path_matches(prefix, field.path):
                continue
            if not isinstance(field.layout, (Keep, Drop)) or kinds_of(field.values) != {"list"}:
                break
            advice = f"Make the list structure:\n{field.fix_all({field.path: Fields(), pattern: layout})}"
            return field.error(
                f"the layout for {name!r} is inside this list, which is one field", advice=advice
            )
        known = [path for path in self._visited if path]
        return no_such_path(pattern, known or [()])


def _present(values: list[Tree]) -> list[Tree]:
    return [value for value in values if kind_of(value) != "absent"]


def _may_match_nothing(pattern: Path, layout: Layout) -> bool:
    """Whether this is a wildcard over keys that perhaps only some samples have."""
    return isinstance(layout, (Keep, Drop)) and len(pattern) > 1 and pattern[-1] == WILDCARD


def _to_columns(entries: Sequence[Mapping[Hashable, Tree]]) -> dict[Hashable, list[Tree]]:
    """A list of dicts as a dict of lists."""
    if kind_of(entries) == "absent":
        return {}
    columns = {}
    for key in dict.fromkeys(chain.from_iterable(entries)):
        columns[key] = [entry[key] if key in entry else None for entry in entries]
    return columns


def _default_layout(field: Field, kinds: set[str]) -> Layout:
    """Pad for anything numeric, and Keep for the rest. `kinds` are those of the values that are present."""
    values = field.values
    hinted_array = field.hint is not None and field.hint.dtype is not None
    hinted_kept = field.hint is not None and field.hint.dtype is None
    if kinds == {"other"}:
        return _KEEP
    if "number" in kinds and (len(kinds) > 1 or hinted_kept):
        values = [value for value in values if not is_nan(value)]
        kinds = kinds_of(values) - {"absent"}
        if kinds <= {"other"}:
            return _KEEP
    if kinds == {"number"}:
        return _PAD

    if "array" in kinds:
        for value in values:
            backend = backend_of(value)
            if backend is None or is_object_array(value):
                continue
            if dtype_kind(backend.dtype_name(value)) not in NUMERIC_KINDS:
                return _KEEP
            # `np.array([])` is float64 by accident, in a field of strings for example.
            if hinted_kept and _has_only_empty_arrays(field):
                return _KEEP
            return _PAD
        values = [list(value) if is_object_array(value) else value for value in values]
        kinds = kinds_of(values) - {"absent"}
    if kinds & {"number", "picture"}:
        return _PAD

    # Only the first entries are looked at here. Reading finds any other entry, and then keeps the lists.
    first_entries = [value[0] for value in values if isinstance(value, list) and value]
    if not first_entries:
        return _PAD if hinted_array else _KEEP
    if kinds != {"list"} or hinted_kept:
        return _KEEP
    entry_kinds = kinds_of(first_entries)
    if entry_kinds == {"number"} or (hinted_array and entry_kinds == {"array"}):
        return _PAD
    return _KEEP


def _has_only_empty_arrays(field: Field) -> bool:
    for value in field.values:
        if kind_of(value) == "array" and not is_object_array(value) and tuple(value.shape) != (0,):
            return False
    return True


def _allow_samples_without_objects(fields: Sequence[Field]) -> None:
    """Let the per-object fields of one container be empty in the samples that lack them."""
    for field in per_object_fields(fields):
        if isinstance(field.layout, (Pad, Pack, Nested)):
            field.shape_without_objects = empty_shape_like(approximate_column(field).shapes[0])
    # If no sample of this batch has objects, only the hints know these fields.
    hinted = [(field, field.hint) for field in fields if field.hint and field.hint.per_object]
    if all(_is_missing_everywhere(field) for field, _ in hinted):
        for field, hint in hinted:
            field.shape_without_objects = hint.empty


def per_object_fields(fields: Sequence[Field]) -> list[Field]:
    """The fields that have an entry for each object in the image, and are missing only where there is none.

    torchvision's wrapper gives `{"image_id": 7}` for an image with no objects, and adds `boxes` and `labels` for
    any other. A missing key is an error in general. But a field typed as boxes or as a stack of masks lists
    objects, and so does a field beside it that has as many entries in every sample.
    """
    found = []
    for typed in fields:
        if not _lists_objects(typed):
            continue
        counts = _entry_counts(typed)
        for field in fields:
            if field.path[:-1] == typed.path[:-1] and _entry_counts(field) == counts:
                found.append(field)
    return found


def _lists_objects(field: Field) -> bool:
    for value in field.values:
        if backend := backend_of(value):
            role = backend.role(value)
            if role == "boxes" or (role == "mask" and len(value.shape) == 3 and value.shape[0] > 1):
                return True
    # One mask alone may be a class map, unless other samples have shown stacks of them.
    if field.hint and field.hint.per_object and not _is_missing_everywhere(field):
        return approximate_column(field).role == "mask"
    return False


def _is_missing_everywhere(field: Field) -> bool:
    return all(value is MISSING for value in field.values)


def _entry_counts(field: Field) -> list[int | None]:
    """The length of each sample's list or array: 0 if the key is missing, and None for any other value."""
    counts: list[int | None] = []
    for value in field.values:
        if value is MISSING:
            counts.append(0)
        elif kind_of(value) == "list" or (kind_of(value) == "array" and len(value.shape)):
            counts.append(len(value))
        else:
            counts.append(None)
    return counts
