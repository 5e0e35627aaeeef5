"""Matching the entries of `sizes` with the model's arguments.

`sizes` is one table, a tuple with an entry for each argument, or a mapping by path. All three become entries at
paths that start with an argument's position or keyword:

    fast(images, table)                         (0,)          table
    fast(images, labels, (table, None))         (0,)          table
    fast({"x": images}, {"x": table})           (0, "x")      table
    fast(x=images, sizes={"x": table})          ("x",)        table

Each entry remembers how the user's code reaches it, so that an error can print sizes that work when pasted.
"""

from collections.abc import Hashable, Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np

from anybatch._collate import DROPPED_BEFORE, LEFT_PADDING, PACKED_ROW
from anybatch._core import WILDCARD, BatchError, Children, Path, Tree, format_path, nearest_path, parse_path
from anybatch._exact._arguments._conventions import Conventions
from anybatch._exact._ir import Tensor

EACH = "each"
SHARED = "shared"

USAGE = """Pass each sample's shape before padding as the last argument, for example:
  batch, sizes = Collate(with_sizes=True)(samples)
  exact(model)(batch["image"], sizes["image"])"""

PAD_FIX = """  Collate({FIELD: Pad(fill=0)}, with_sizes=True)
For FIELD, put its path. Any fill will do, since the model never sees it."""


class SizeEntry(NamedTuple):
    """What `sizes` gives for one tensor."""

    tensor: Tensor
    value: object
    keys: tuple[Hashable, ...]
    """The keys that lead from `sizes` to the value."""

    def source(self) -> str:
        """The expression that gives the value in the user's code."""
        return "sizes" + "".join(f"[{_quoted(key)}]" for key in self.keys)


class GivenSizes:
    """What `sizes` says about the arguments, by their paths."""

    def __init__(
        self, args: tuple[Tree, ...], kwargs: dict[str, Tree], sizes: Tree, conventions: Conventions
    ) -> None:
        self.conventions = conventions
        self.tables: dict[Path, SizeEntry] = {}
        self.left_padding: dict[Path, Tree] = {}
        self.lists: dict[Path, str] = {}
        """`EACH` or `SHARED`, for the lists and other values that have such an entry."""
        self.each_counts: list[int] = []
        """The length of each list whose entry is `EACH`."""
        self.structures: set[Path] = set()
        """The containers that have an entry for something inside them."""
        self.by_path = isinstance(sizes, Mapping)
        self.one_argument = len(args) == 1
        self.arguments: dict[Hashable, Tree] = dict(enumerate(args))
        self.arguments.update(kwargs.items())
        self._is_bare = self.one_argument and not self.by_path and not self._is_wrapped(sizes, args[0])
        """Whether `sizes` is the entry of the only argument, with no tuple or mapping around it."""
        self._unmatched: dict[Path, object] = {}
        if self._is_bare:
            self._add_entry((0,), args[0], sizes, ())
        elif self.by_path:
            self._add_by_path(sizes)
        elif isinstance(sizes, (tuple, list)) and not conventions.is_shape(sizes):
            self._add_children((), self.arguments, dict(enumerate(sizes)), ())
        else:
            raise BatchError(
                f"The model gets {len(args) or len(kwargs)} inputs, so say whose sizes these are. Give one "
                "entry for each, with None for one that is not padded, for example:\n"
                "  exact(model)(images, labels, (image_sizes, None))"
            )
        for path, value in self._unmatched.items():
            if not self._is_of_unused_mask(path, value):
                raise self._no_input(path)

    def name(self, path: Path) -> str:
        """An argument, or something inside one, as messages call it."""
        if path[0] != 0 or not self.one_argument:
            return f"argument {format_path(path)!r}"
        if len(path) == 1:
            return "the input"
        return repr(format_path(path[1:]))

    def is_shared(self, path: Path) -> bool:
        """Whether the tensors at a path go to every sample whole, since they are under an entry `SHARED`."""
        if not self.conventions.shares_tensors:
            return False
        return any(self.lists.get(path[:length]) == SHARED for length in range(1, len(path) + 1))

    def fix(self, added: Mapping[Path, str]) -> str:
        """The user's sizes with further entries, each given as source code, as a line to paste."""
        if self.by_path:
            entries = ["**sizes"]
        elif self._is_bare:
            entries = ['"": sizes']
        else:
            entries = [f"**{self.conventions.sizes_by_position}"]
        for path, value in added.items():
            entries.append(f"{_quoted(format_path(self._as_written(path)))}: {value}")
        return f"  sizes={{{', '.join(entries)}}}"

    def _as_written(self, path: Path) -> Path:
        if self.one_argument and path[0] == 0:
            return path[1:]
        return path

    def _add_by_path(self, sizes: Children) -> None:
        """Paths start inside the only positional argument, if there is one, or else at the arguments."""
        root: Path = (0,)
        first = self.arguments.get(0)
        starts_with_tensor = isinstance(first, tuple) and first and self.conventions.is_tensor(first[0])
        if starts_with_tensor and self.conventions.table_rank(sizes.get("")) == 2:
            # A bare array that gained a mask or flags comes first in a tuple, and keeps the path "".
            root = (0, 0)
        for key, value in sizes.items():
            steps = _steps(key)
            if steps[-1:] == (DROPPED_BEFORE,) and format_path(steps[:-1]) in sizes:
                raise _renumbered(steps[:-1])
            if not steps or (steps in ((LEFT_PADDING,), (PACKED_ROW,)) and "" in sizes):
                candidates = [(*root, *steps), (0, *steps)]
            elif self.one_argument:
                candidates = [(0, *steps), steps]
            else:
                candidates = [steps]
            for candidate in candidates:
                if self._follow((), self.arguments, candidate, value, (key,)):
                    break
            else:
                self._add_unmatched(steps, value)

    def _add_children(self, path: Path, node: Tree, entries: Children, keys: Path) -> None:
        self.structures.add(path)
        for key, value in entries.items():
            steps = _steps(key)
            if not self._follow(path, node, steps, value, (*keys, key)):
                self._add_unmatched((*path, *steps), value)

    def _follow(self, path: Path, node: Tree, steps: Path, value: object, keys: Path) -> bool:
        """Give `value` to whatever `steps` reach from `node`. False if they reach nothing."""
        if not steps:
            self._add_entry(path, node, value, keys)
            return True
        if self.conventions.is_tensor(node):
            return self._add_placement(path, steps, value)
        items = self.conventions.children(node) or {}
        found = False
        for key in _matching(steps[0], items):
            if self._follow((*path, key), items[key], steps[1:], value, keys):
                self.structures.add(path)
                found = True
        return found

    def _add_placement(self, path: Path, steps: Path, value: object) -> bool:
        """Take a key such as "image.left_padding", which goes on past the tensor. False for any other."""
        if steps == (PACKED_ROW,):
            raise _packed(self.name(path))
        if steps != (LEFT_PADDING,):
            return False
        if value is not None:
            self.left_padding[path] = value
        return True

    def _add_entry(self, path: Path, node: Tree, value: object, keys: Path) -> None:
        if value is None:
            return
        if isinstance(value, str) and value == SHARED and self.conventions.shares_tensors:
            self.lists[path] = SHARED
        elif self.conventions.is_batch(node) and not isinstance(value, Mapping):
            self.tables[path] = SizeEntry(node, value, keys)
        elif isinstance(value, str) and isinstance(node, (list, tuple)):
            self._add_list(path, node, value)
        elif isinstance(node, np.ndarray) and not self.conventions.is_tensor(node):
            raise BatchError(
                f"exact takes tensors, but {self.name(path)} is a NumPy array. Collate with:\n"
                '  Collate(..., framework="torch")'
            )
        else:
            entries = self.conventions.children(value)
            if entries is None:
                raise self._no_input(path)
            self._add_children(path, node, entries, keys)

    def _add_list(self, path: Path, node: Tree, word: str) -> None:
        if word not in (EACH, SHARED):
            raise BatchError(
                f'The entry of sizes for the list {self.name(path)} must be "{EACH}", if it has an entry for '
                f'each sample, or "{SHARED}"; got {word!r}.'
            )
        self.lists[path] = word
        if word == EACH:
            self.each_counts.append(len(node))

    def _add_unmatched(self, path: Path, value: object) -> None:
        if value is not None:
            self._unmatched[path] = value

    def _is_of_unused_mask(self, path: Path, value: object) -> bool:
        """Whether an entry can be that of a mask which the model does not get, and cannot be a typing error."""
        if path[-1:] == (LEFT_PADDING,):
            return path[:-1] in self._unmatched
        conventions = self.conventions
        if not self.by_path or conventions.table_rank(value) != 2:
            return False
        for own_path, leaf in conventions.leaves_with_paths(self.arguments):
            has_no_entry = own_path not in self.tables and not self.is_shared(own_path)
            if has_no_entry and conventions.is_tensor(leaf) and len(conventions.shape(leaf)) > 1:
                return False
        unused = conventions.integers(value)
        if unused is None:
            # It is traced. Whatever it was meant for, no input is left without sizes.
            return bool(self.tables)
        for entry in self.tables.values():
            table = conventions.integers(entry.value)
            if table is None or table.ndim != 2:
                continue
            for columns in combinations(range(table.shape[1]), unused.shape[1]):
                if np.array_equal(table[:, list(columns)], unused):
                    return True
        return False

    def _is_wrapped(self, sizes: Tree, argument: Tree) -> bool:
        """Whether the sizes of an only argument come as a tuple of one table."""
        if not isinstance(sizes, (tuple, list)) or len(sizes) != 1:
            return False
        if isinstance(sizes[0], str):
            return True
        if not self.conventions.is_tensor(argument):
            return False
        return isinstance(sizes[0], Mapping) or self.conventions.table_rank(sizes[0]) == 2

    def _no_input(self, path: Path) -> BatchError:
        known = []
        for own_path, leaf in self.conventions.leaves_with_paths(self.arguments):
            if self.conventions.is_batch(leaf) and not self.is_shared(own_path):
                known.append(self._as_written(own_path))
        if not known:
            return no_batch_error()
        near = nearest_path(path, known)
        advice = "The input is a single tensor."
        if near:
            advice = f"Did you mean {format_path(near)!r}?"
        return BatchError(
            f"sizes has an entry for {format_path(path)!r}, but no input is there. {advice}\n"
            f"Give only the sizes of what the model gets.\n{USAGE}"
        )


def take_sizes(
    args: tuple[Tree, ...], kwargs: dict[str, Tree]
) -> tuple[tuple[Tree, ...], dict[str, Tree], Tree]:
    """A call of `exact` as the model's arguments and the sizes."""
    sizes = None
    if "sizes" in kwargs:
        kwargs = dict(kwargs)
        sizes = kwargs.pop("sizes")
    elif len(args) > 1:
        args, sizes = args[:-1], args[-1]
    if sizes is None:
        raise BatchError(f"exact needs the sizes of the samples.\n{USAGE}")
    return args, kwargs, sizes


def no_batch_error() -> BatchError:
    return BatchError(f"exact needs a padded tensor before the sizes.\n{USAGE}")


def _packed(name: str) -> BatchError:
    return BatchError(f"exact takes a row for each sample, but {name} is packed. Pad it instead:\n{PAD_FIX}")


def _renumbered(path: Path) -> BatchError:
    key = _quoted(format_path(path))
    return BatchError(
        f"The field {format_path(path)!r} has another position in the batch, because Drop() took out one before it. "
        "Give the entries of sizes in the order of the arguments, with None for one that is not padded, "
        f"for example:\n  exact(model)(images, labels, (sizes[{key}], None))"
    )


def _steps(key: Hashable) -> Path:
    if isinstance(key, (str, tuple)):
        return parse_path(key)
    return (key,)


def _matching(step: Hashable, items: Children) -> list[Hashable]:
    """The keys that one step of a path names."""
    if step in items:
        return [step]
    if step == WILDCARD:
        return list(items)
    if isinstance(step, int) and str(step) in items:
        return [str(step)]
    return []


def _quoted(key: Hashable) -> str:
    text = repr(key)
    if '"' in text or "\\" in text:
        return text
    return text.replace("'", '"')
