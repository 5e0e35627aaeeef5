"""One field across the dataset: its usual form, the samples that depart from it, and its shapes."""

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
    path: Path
    groups: list[FormGroup]
    count: int
    """The samples read, with or without this field."""

    @property
    def path_spec(self) -> str | Path:
        return format_path(self.path)

    @property
    def name(self) -> str:
        return repr(self.path_spec) if self.path else "the sample"

    @cached_property
    def usual(self) -> ValueForm:
        """The commonest form. A label with one channel, or a tie's colour image, is taken to be the right one."""
        votes: Counter[ValueForm] = Counter()
        for group in self.groups:
            votes[group.form] += len(group.rows)
        masks = 2 * sum(n for form, n in votes.items() if form.role == "mask") >= votes.total()

        def rank(form: ValueForm) -> tuple[object, ...]:
            telling = form.kind not in ("none", "empty"), form.kind != "array" or bool(form.dtype)
            flat = masks and form.role == "mask" and form.rank == 2
            alike = sum(n for other, n in votes.items() if other[:4] == form[:4])
            return telling, flat, alike, form.mode == "RGB" or form.rank == 3, votes[form]

        return max(votes, key=rank)

    @property
    def role(self) -> str:
        return self.usual.role

    @cached_property
    def stays_list(self) -> bool:
        """Whether the collator leaves it as a list, whatever it holds."""
        kinds = {group.form.kind for group in self.groups}
        return not kinds & {*_ARRAYS, "number", "numbers", *CONTAINER_KINDS} and (
            "list" not in kinds or bool(kinds & {"entries", "other"})
        )

    @property
    def is_array(self) -> bool:
        return (
            not self.stays_list and self.usual.kind in (*_ARRAYS, "list", "numbers") and self.usual.rank > 0
        )

    def difference(self, form: ValueForm) -> str | None:
        """Why a value of this form cannot share a batch with the usual ones, if it cannot."""
        usual = self.usual
        if self.stays_list or form.kind in ("none", "empty"):
            return None
        kinds = {form.kind, usual.kind}
        if kinds & {*CONTAINER_KINDS, "other", "sparse"}:
            same = kinds <= {"tuple", "numbers"} or (
                len(kinds) == 1 and (form.kind != "record" or form == usual)
            )
            return None if same else "type"
        if "entries" in kinds:
            return "type" if "number" in kinds else None
        if kinds == {"picture"} and form.mode != usual.mode:
            return "mode"
        if form.rank != usual.rank:
            return "rank"
        if kinds == {"array"} and form.framework != usual.framework:
            return "type"
        return "dtype" if kinds <= {*_ARRAYS} and form.dtype not in ("", usual.dtype) else None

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
        table = np.full((self.count, rank), -1, np.min_scalar_type(-max(int(longest) + 1, 2**15)))
        for group in self.groups:
            if group.form.rank == rank and (group.form.kind != "empty" or rank == 1):
                table[group.rows] = group.shapes
        return table

    @property
    def has_shape(self) -> Array:
        """A flag for each sample that has a row in `shapes`."""
        return self.shapes[:, 0] >= 0 if self.usual.rank else np.zeros(self.count, bool)

    # TEMPORARY: the names that _toolkits.configs still uses.
    table = property(lambda self: self.shapes)
    known = property(lambda self: self.has_shape)

    def sides(self) -> Array:
        """Heights and widths as `[count, 2]`."""
        axes = (0, 1) if self.usual.kind == "picture" else spatial_axes(self.shapes.max(axis=0).tolist())
        return self.shapes[:, axes]

    def extent(self, among: Array) -> tuple[tuple[int, int], ...]:
        """The least and greatest length of each axis, among the flagged samples if the field is in any."""
        known = self.has_shape
        chosen = known & among if (known & among).any() else known
        return tuple(
            (int((own := axis[chosen]).min()), int(own.max())) for axis in self.shapes.T if known.any()
        )

    def describe(self, row: int) -> str:
        for group in self.groups:
            position = int(np.searchsorted(group.rows, row))
            if position < len(group.rows) and group.rows[position] == row:
                return group.form.describe(tuple(group.shapes[position].tolist()))
        return "missing"
