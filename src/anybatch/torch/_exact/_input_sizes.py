"""Matching the entries of `sizes` with the model's arguments.

`sizes` is one table, a tuple with an entry for each argument, or a mapping by path. All three become entries at
paths that start with an argument's position or keyword. Each entry remembers how the user's code reaches it, so
that an error can print sizes that work when pasted.
"""

from collections.abc import Hashable, Mapping
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anybatch._collate import DROPPED_BEFORE, LEFT_PADDING, PACKED_ROW
from anybatch._dtypes import Array
from anybatch._errors import BatchError, some
from anybatch._paths import ANY, Path, nearest, parse, spell
from anybatch.torch._exact._internals import is_transforming
from anybatch.torch._exact._nested import inside, walk

EACH = "each"
SHARED = "shared"

USAGE = """Pass each sample's shape before padding as the last argument, for example:
  batch, sizes = Collate(with_sizes=True)(samples)
  exact(model)(batch["image"], sizes["image"])"""

_PAD_FIX = """  Collate({FIELD: Pad(fill=0)}, with_sizes=True)
For FIELD, put its path. Any fill will do, since the model never sees it."""


class SizeEntry(NamedTuple):
    """What `sizes` gives for one tensor."""

    tensor: Tensor
    value: Any
    keys: tuple[Hashable, ...]
    """The keys that lead from `sizes` to the value."""

    def source(self) -> str:
        return "sizes" + "".join(f"[{_quoted(key)}]" for key in self.keys)


class GivenSizes:
    """What `sizes` says about the arguments, by their paths."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], sizes: Any) -> None:
        self.tables: dict[Path, SizeEntry] = {}
        self.left_padding: dict[Path, Any] = {}
        self.lists: dict[Path, str] = {}
        """`EACH` or `SHARED`, for the lists that have such an entry."""
        self.each_counts: list[int] = []
        self.structures: set[Path] = set()
        """The containers that have an entry for something inside them."""
        self.by_path = isinstance(sizes, Mapping)
        self.one_argument = len(args) == 1
        self.arguments: dict[Hashable, Any] = dict(enumerate(args))
        self.arguments.update(kwargs.items())
        self._bare = self.one_argument and not self.by_path and not _is_boxed(sizes, args[0])
        self._unmatched: dict[Path, Any] = {}
        if self._bare:
            self._take((0,), args[0], sizes, ())
        elif self.by_path:
            self._take_paths(sizes)
        elif isinstance(sizes, (tuple, list)) and not isinstance(sizes, torch.Size):
            self._take_inside((), self.arguments, dict(enumerate(sizes)), ())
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
            return f"argument {spell(path)!r}"
        if len(path) == 1:
            return "the input"
        return repr(spell(path[1:]))

    def fix(self, added: Mapping[Path, str]) -> str:
        """The user's sizes with further entries, each given as source code, as a line to paste."""
        if self.by_path:
            entries = ["**sizes"]
        elif self._bare:
            entries = ['"": sizes']
        else:
            entries = ["**dict(enumerate(sizes))"]
        for path, value in added.items():
            entries.append(f"{_quoted(spell(self._as_written(path)))}: {value}")
        return f"  sizes={{{', '.join(entries)}}}"

    def _as_written(self, path: Path) -> Path:
        if self.one_argument and path[0] == 0:
            return path[1:]
        return path

    def _take_paths(self, sizes: Mapping[Any, Any]) -> None:
        """Paths start inside the only positional argument, if there is one, or else at the arguments."""
        root: Path = (0,)
        first = self.arguments.get(0)
        if isinstance(first, tuple) and first and isinstance(first[0], Tensor) and _rank(sizes.get("")) == 2:
            # A bare array that gained a mask or flags comes first in a tuple, and keeps the path "".
            root = (0, 0)
        for key, value in sizes.items():
            steps = _steps(key)
            if steps[-1:] == (DROPPED_BEFORE,) and spell(steps[:-1]) in sizes:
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
                self._leave(steps, value)

    def _take_inside(self, path: Path, node: Any, entries: Mapping[Any, Any], keys: Path) -> None:
        self.structures.add(path)
        for key, value in entries.items():
            steps = _steps(key)
            if not self._follow(path, node, steps, value, (*keys, key)):
                self._leave((*path, *steps), value)

    def _follow(self, path: Path, node: Any, steps: Path, value: Any, keys: Path) -> bool:
        """Give `value` to whatever `steps` lead to from `node`. False if they lead nowhere."""
        if not steps:
            self._take(path, node, value, keys)
            return True
        if isinstance(node, Tensor):
            return self._take_placement(path, steps, value)
        items = inside(node) or {}
        found = False
        for key in _matching(steps[0], items):
            if self._follow((*path, key), items[key], steps[1:], value, keys):
                self.structures.add(path)
                found = True
        return found

    def _take_placement(self, path: Path, steps: Path, value: Any) -> bool:
        if steps == (PACKED_ROW,):
            raise _packed(self.name(path))
        if steps != (LEFT_PADDING,):
            return False
        if value is not None:
            self.left_padding[path] = value
        return True

    def _take(self, path: Path, node: Any, value: Any, keys: Path) -> None:
        if value is None:
            return
        if isinstance(node, Tensor) and node.ndim and not isinstance(value, Mapping):
            self.tables[path] = SizeEntry(node, value, keys)
        elif isinstance(value, str) and isinstance(node, (list, tuple)):
            self._take_list(path, node, value)
        elif isinstance(node, np.ndarray):
            raise BatchError(
                f"exact takes tensors, but {self.name(path)} is a NumPy array. Collate with:\n"
                '  Collate(..., framework="torch")'
            )
        elif (entries := inside(value)) is not None:
            self._take_inside(path, node, entries, keys)
        else:
            raise self._no_input(path)

    def _take_list(self, path: Path, node: Any, word: str) -> None:
        if word not in (EACH, SHARED):
            raise BatchError(
                f'The entry of sizes for the list {self.name(path)} must be "{EACH}", if it has an entry for '
                f'each sample, or "{SHARED}"; got {word!r}.'
            )
        self.lists[path] = word
        if word == EACH:
            self.each_counts.append(len(node))

    def _leave(self, path: Path, value: Any) -> None:
        if value is not None:
            self._unmatched[path] = value

    def _is_of_unused_mask(self, path: Path, value: Any) -> bool:
        """Whether an entry can be that of a mask which the model does not get, and cannot be a typing error."""
        if path[-1:] == (LEFT_PADDING,):
            return path[:-1] in self._unmatched
        if not self.by_path or _rank(value) != 2:
            return False
        for own_path, leaf in walk(self.arguments):
            if isinstance(leaf, Tensor) and leaf.ndim > 1 and own_path not in self.tables:
                return False
        unused = _array(value)
        for entry in self.tables.values():
            if _rank(entry.value) != 2:
                continue
            table = _array(entry.value)
            for columns in combinations(range(table.shape[1]), unused.shape[1]):
                if np.array_equal(table[:, list(columns)], unused):
                    return True
        return False

    def _no_input(self, path: Path) -> BatchError:
        known = []
        for own_path, leaf in walk(self.arguments):
            if isinstance(leaf, Tensor) and leaf.ndim:
                known.append(self._as_written(own_path))
        if not known:
            return no_tensor()
        near = nearest(path, known)
        advice = "The input is a single tensor."
        if near:
            advice = f"Did you mean {spell(near)!r}?"
        return BatchError(
            f"sizes has an entry for {spell(path)!r}, but no input is there. {advice}\n"
            f"Give only the sizes of what the model gets.\n{USAGE}"
        )


def no_tensor() -> BatchError:
    return BatchError(f"exact needs a padded tensor before the sizes.\n{USAGE}")


def _packed(name: str) -> BatchError:
    return BatchError(f"exact takes a row for each sample, but {name} is packed. Pad it instead:\n{_PAD_FIX}")


def _renumbered(path: Path) -> BatchError:
    key = _quoted(spell(path))
    return BatchError(
        f"The field {spell(path)!r} has another position in the batch, because Drop() took out one before it. "
        "Give the entries of sizes in the order of the arguments, with None for one that is not padded, "
        f"for example:\n  exact(model)(images, labels, (sizes[{key}], None))"
    )


def refuse_unpadded(tensor: Tensor, name: str) -> None:
    if tensor.is_nested or tensor.layout != torch.strided:
        raise BatchError(f"exact takes padded tensors, but {name} is nested or sparse. Pad it:\n{_PAD_FIX}")


def checked_shapes(tensor: Tensor, sizes: Any, name: str) -> Array:
    """The int64 `[B, ndim]` shapes of a tensor's samples."""
    refuse_unpadded(tensor, name)
    shape = tuple(tensor.shape)
    given = _integers(sizes)
    if given is None:
        raise BatchError(f"The sizes of {name} must be a table of integers, not {sizes!r:.80}.\n{USAGE}")
    table = _as_columns(given, shape)
    if table.shape != (shape[0], len(shape) - 1):
        advice = USAGE
        if _adds_up_to(table, shape):
            advice = f"If {name} is packed, pad it instead:\n{_PAD_FIX}"
        raise BatchError(
            f"As {name} has shape {shape}, its sizes need shape {(shape[0], len(shape) - 1)}: the "
            f"whole shape of each sample. They have shape {given.shape}.\n{advice}"
        )
    # Read as unsigned, a negative size is too large.
    misfits = table.view(np.uint64) > np.array(shape[1:], np.uint64)
    if misfits.any():
        raise BatchError(
            f"These sizes do not fit {name}, whose samples are padded to {shape[1:]}:"
            f"{_listed(table, misfits)}\n{USAGE}"
        )
    return table


def checked_starts(tensor: Tensor, shapes: Array, left_padding: Any, name: str) -> Array:
    """Where each sample starts along each axis. `left_padding` is that table, or True for all the padding."""
    room = np.array(tensor.shape[1:], np.int64) - shapes
    if isinstance(left_padding, bool):
        starts: Array = room * left_padding
        return starts
    given = _integers(left_padding)
    if given is None or _as_columns(given, tuple(tensor.shape)).shape != shapes.shape:
        raise BatchError(
            f"The {LEFT_PADDING} of {name} must be True, False, or a table of integers of shape "
            f"{shapes.shape}, not {left_padding!r:.80}."
        )
    starts = given.reshape(shapes.shape)
    misfits = (starts < 0) | (starts > room)
    if misfits.any():
        raise BatchError(
            f"After this {LEFT_PADDING}, samples do not fit {name}, which is padded to "
            f"{tuple(tensor.shape[1:])}:{_listed(starts, misfits)}\n"
            "If all its padding is on the left, give True in place of that table."
        )
    return starts


def _listed(table: Array, misfits: Array) -> str:
    rows = np.flatnonzero(misfits.any(axis=1))
    return some([f"\n  batch item {row}: {tuple(table[row].tolist())}" for row in rows])


def _as_columns(table: Array, shape: tuple[int, ...]) -> Array:
    """Samples with one axis may give their lengths as `[B]`."""
    if table.ndim == 1 and len(shape) == 2:
        return table[:, None]
    return table


def _adds_up_to(table: Array, shape: tuple[int, ...]) -> bool:
    """Whether samples of these shapes can have been packed into an array of this shape."""
    if table.ndim != 2 or not table.size:
        return False
    largest = table.max(axis=0)
    if table.shape[1] == len(shape) - 1:
        # Packed rows are fewer than their samples, and longer than any.
        return len(table) > shape[0] and table.prod(axis=1).sum() <= np.prod(shape)
    if table.shape[1] != len(shape):
        return False
    for axis, total in enumerate(table.sum(axis=0)):
        others_agree = np.array_equal(np.delete(largest, axis), np.delete(shape, axis))
        if others_agree and total <= shape[axis]:
            return True
    return False


def _is_boxed(sizes: Any, argument: Any) -> bool:
    """Whether the sizes of an only argument come as a tuple of one table."""
    if not isinstance(sizes, (tuple, list)) or len(sizes) != 1:
        return False
    if isinstance(sizes[0], str):
        return True
    return isinstance(argument, Tensor) and (isinstance(sizes[0], Mapping) or _rank(sizes[0]) == 2)


def _steps(key: Hashable) -> Path:
    if isinstance(key, (str, tuple)):
        return parse(key)
    return (key,)


def _matching(step: Hashable, items: Mapping[Hashable, Any]) -> list[Hashable]:
    if step in items:
        return [step]
    if step == ANY:
        return list(items)
    if isinstance(step, int) and str(step) in items:
        return [str(step)]
    return []


def _quoted(key: Hashable) -> str:
    text = repr(key)
    if '"' in text or "\\" in text:
        return text
    return text.replace("'", '"')


def _array(sizes: Any) -> Array:
    if isinstance(sizes, Tensor) and is_transforming():
        # In PyTorch 2.6 even `tolist` needs the memory.
        return np.reshape([length.item() for length in sizes.flatten()], sizes.shape)
    if isinstance(sizes, Tensor):
        try:
            return sizes.numpy()
        except (RuntimeError, TypeError):
            # It is on a device, or NumPy lacks its type.
            return np.array(sizes.tolist())
    if isinstance(sizes, (list, tuple)):
        return np.array([_array(item) for item in sizes])
    return np.asarray(sizes)


def _integers(sizes: Any) -> Array | None:
    """A copy of a table of integers as int64, or None for anything else."""
    try:
        table = _array(sizes)
    except ValueError:
        return None
    if not table.ndim or (table.size and table.dtype.kind not in "iu"):
        return None
    return table.astype(np.int64, order="C")


def _rank(sizes: Any) -> int:
    """The number of axes of a table of integers, or 0 for anything else."""
    table = _integers(sizes)
    if table is None:
        return 0
    return table.ndim
