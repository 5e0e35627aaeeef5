"""One field across the dataset: its usual form, the samples that depart from it, and its shapes.

Here two of three images are in colour, so that form is the usual one. The grey image has no row in `shapes`:

    >>> colour = FormGroup(ValueForm("array", 3), np.array([0, 2]), np.array([[48, 64, 3], [32, 32, 3]]))
    >>> grey = FormGroup(ValueForm("array", 2), np.array([1]), np.array([[48, 64]]))
    >>> field = ScannedField(("image",), [colour, grey], count=3)
    >>> field.shapes.tolist()
    [[48, 64, 3], [-1, -1, -1], [32, 32, 3]]
    >>> field.difference(grey.form)
    'rank'
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from anybatch._core import Array, Path, format_path
from anybatch._doctor._scanning._log import CONTAINER_KINDS, FormGroup, ValueForm
from anybatch._doctor._scanning._roles import spatial_axes

_ARRAYS = ("array", "picture")


@dataclass(eq=False)
class ScannedField:
    """A field or a container. Its arrays have one entry for each sample, by dataset index."""

    path: Path
    groups: list[FormGroup]
    count: int
    """The samples read, with or without this field."""

    @property
    def path_spec(self) -> str | Path:
        return format_path(self.path)

    @property
    def name(self) -> str:
        """The field as messages name it."""
        return repr(self.path_spec) if self.path else "the sample"

    @cached_property
    def usual(self) -> ValueForm:
        """The form that is taken to be the right one. As a rule it is the commonest."""
        votes: Counter[ValueForm] = Counter()
        for group in self.groups:
            votes[group.form] += len(group.rows)
        mask_votes = sum(count for form, count in votes.items() if form.role == "mask")
        is_mask = 2 * mask_votes >= votes.total()

        def preference(form: ValueForm) -> tuple[int, ...]:
            has_value = form.kind not in ("none", "empty")
            has_elements = form.kind != "array" or bool(form.dtype)
            is_proper_mask = is_mask and form.role == "mask" and form.rank == 2
            votes_for_type = sum(count for other, count in votes.items() if other.has_type_of(form))
            is_colour = form.mode == "RGB" or form.rank == 3
            return has_value, has_elements, is_proper_mask, votes_for_type, is_colour, votes[form]

        return max(votes, key=preference)

    @property
    def role(self) -> str:
        return self.usual.role

    @cached_property
    def stays_list(self) -> bool:
        """Whether the collator leaves it as a list, whatever it holds, as it does text."""
        kinds = {group.form.kind for group in self.groups}
        if kinds & {*_ARRAYS, "number", "numbers", *CONTAINER_KINDS}:
            return False
        return "list" not in kinds or bool(kinds & {"entries", "other"})

    @property
    def dtypes(self) -> set[str]:
        """The dtypes of its arrays. An array with no elements has none."""
        return {group.form.dtype for group in self.groups if group.form.kind == "array"} - {""}

    @property
    def is_array(self) -> bool:
        return (
            not self.stays_list and self.usual.kind in (*_ARRAYS, "list", "numbers") and self.usual.rank > 0
        )

    def difference(self, form: ValueForm) -> str | None:
        """Why a value cannot share a batch with the usual ones: "type", "mode", "rank" or "dtype". Or None."""
        usual = self.usual
        if self.stays_list or form.kind in ("none", "empty"):
            return None
        kinds = {form.kind, usual.kind}
        if kinds <= {"tuple", "numbers"} and "tuple" in kinds:
            return None
        if kinds == {"record"}:
            return None if form == usual else "type"
        if kinds & {*CONTAINER_KINDS, "other", "sparse"}:
            return None if len(kinds) == 1 else "type"
        if "entries" in kinds:
            return "type" if "number" in kinds else None
        if kinds == {"picture"} and form.mode != usual.mode:
            return "mode"
        if form.rank != usual.rank:
            return "rank"
        if kinds == {"array"} and form.framework != usual.framework:
            return "type"
        if kinds <= set(_ARRAYS) and form.dtype not in ("", usual.dtype):
            return "dtype"
        return None

    def rows(self, *kinds: str) -> Array:
        """A flag for each sample: whether the field is there, as one of `kinds` if any are given."""
        flags = np.zeros(self.count, bool)
        for group in self.groups:
            flags[group.rows] = not kinds or group.form.kind in kinds
        return flags

    @cached_property
    def shapes(self) -> Array:
        """Shapes as `[count, rank]`, with -1 where the field is absent or has another rank."""
        rank = self.usual.rank
        longest = max(group.shapes.max(initial=0) for group in self.groups)
        # The narrowest signed type, from int16 up, that holds every length.
        dtype = np.min_scalar_type(-max(int(longest) + 1, 2**15))
        table = np.full((self.count, rank), -1, dtype)
        for group in self.groups:
            if group.form.rank == rank and (group.form.kind != "empty" or rank == 1):
                table[group.rows] = group.shapes
        return table

    @property
    def has_shape(self) -> Array:
        """A flag for each sample that has a row in `shapes`."""
        return self.shapes[:, 0] >= 0 if self.usual.rank else np.zeros(self.count, bool)

    def sides(self) -> Array:
        """Heights and widths as `[count, 2]`."""
        axes = (0, 1) if self.usual.kind == "picture" else spatial_axes(self.shapes.max(axis=0).tolist())
        return self.shapes[:, axes]

    def extent(self, among: Array) -> tuple[tuple[int, int], ...]:
        """The least and greatest length of each axis, among the flagged samples if the field is in any."""
        chosen = self.has_shape & among
        if not chosen.any():
            chosen = self.has_shape
        if not chosen.any():
            return ()
        extent = []
        for axis in self.shapes.T:
            lengths = axis[chosen]
            extent.append((int(lengths.min()), int(lengths.max())))
        return tuple(extent)

    def describe(self, row: int) -> str:
        """One sample's value, as in "float32 (3, 32, 32)"."""
        for group in self.groups:
            position = int(np.searchsorted(group.rows, row))
            if position < len(group.rows) and group.rows[position] == row:
                return group.form.describe(tuple(group.shapes[position].tolist()))
        return "missing"
