"""One field across the dataset: its usual form, the samples that depart from it, and its shapes."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from anybatch._core import Array, Path, format_path
from anybatch._doctor._ledger import BRANCHES, Form, Group
from anybatch._doctor._roles import plane

_ARRAYS = ("array", "picture")


@dataclass(eq=False)
class Track:
    path: Path
    groups: list[Group]
    count: int
    """The samples read, with or without this field."""

    @property
    def spelling(self) -> str | Path:
        return format_path(self.path)

    @property
    def name(self) -> str:
        return repr(self.spelling) if self.path else "the sample"

    @cached_property
    def usual(self) -> Form:
        """The commonest form. A label with one channel, or a tie's colour image, is taken to be the right one."""
        votes: Counter[Form] = Counter()
        for group in self.groups:
            votes[group.form] += len(group.rows)
        masks = 2 * sum(n for form, n in votes.items() if form.role == "mask") >= votes.total()

        def rank(form: Form) -> tuple[object, ...]:
            telling = form.kind not in ("none", "empty"), form.kind != "array" or bool(form.dtype)
            flat = masks and form.role == "mask" and form.rank == 2
            alike = sum(n for other, n in votes.items() if other[:4] == form[:4])
            return telling, flat, alike, form.mode == "RGB" or form.rank == 3, votes[form]

        return max(votes, key=rank)

    @property
    def role(self) -> str:
        return self.usual.role

    @cached_property
    def kept(self) -> bool:
        """Whether the collator leaves it as a list, whatever it holds."""
        kinds = {group.form.kind for group in self.groups}
        return not kinds & {*_ARRAYS, "number", "numbers", *BRANCHES} and (
            "list" not in kinds or bool(kinds & {"entries", "other"})
        )

    @property
    def is_array(self) -> bool:
        return not self.kept and self.usual.kind in (*_ARRAYS, "list", "numbers") and self.usual.rank > 0

    def difference(self, form: Form) -> str | None:
        """Why a value of this form cannot share a batch with the usual ones, if it cannot."""
        usual = self.usual
        if self.kept or form.kind in ("none", "empty"):
            return None
        kinds = {form.kind, usual.kind}
        if kinds & {*BRANCHES, "other", "sparse"}:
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
    def table(self) -> Array:
        """Shapes as `[count, rank]`, with -1 where the field is absent or has another rank."""
        rank = self.usual.rank
        longest = max(group.shapes.max(initial=0) for group in self.groups)
        table = np.full((self.count, rank), -1, np.min_scalar_type(-max(int(longest) + 1, 2**15)))
        for group in self.groups:
            if group.form.rank == rank and (group.form.kind != "empty" or rank == 1):
                table[group.rows] = group.shapes
        return table

    @property
    def known(self) -> Array:
        """A flag for each sample that has a row in `table`."""
        return self.table[:, 0] >= 0 if self.usual.rank else np.zeros(self.count, bool)

    def sides(self) -> Array:
        """Heights and widths as `[count, 2]`."""
        axes = (0, 1) if self.usual.kind == "picture" else plane(self.table.max(axis=0).tolist())
        return self.table[:, axes]

    def extent(self, among: Array) -> tuple[tuple[int, int], ...]:
        """The least and greatest length of each axis, among the flagged samples if the field is in any."""
        known = self.known
        chosen = known & among if (known & among).any() else known
        return tuple(
            (int((own := axis[chosen]).min()), int(own.max())) for axis in self.table.T if known.any()
        )

    def describe(self, row: int) -> str:
        for group in self.groups:
            at = int(np.searchsorted(group.rows, row))
            if at < len(group.rows) and group.rows[at] == row:
                return group.form.describe(tuple(group.shapes[at].tolist()))
        return "missing"
