"""One field across the samples of a batch, and how its faults are worded."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anybatch._collate._layouts import Drop, Keep, Layout, Pad, source
from anybatch._collate._rules import Hint, Rules
from anybatch._core import BatchError, Path, first_few, format_path, parse_path


class _Missing:
    def __repr__(self) -> str:
        return "missing"


MISSING: Any = _Missing()
"""Stands for a key that a sample lacks."""

_DOCTOR = "To find every such sample and its cause: print(anybatch.doctor(dataset))"
_SHOWN = 4
_NO_RULES = Rules({}, {})


@dataclass(slots=True)
class SampleOrigin:
    """Where the samples came from: their batch positions and, if the loader tells, their dataset indices."""

    positions: Sequence[int]
    indices: Sequence[Hashable] | None
    fillers: frozenset[int] = frozenset()
    """The batch positions of samples that only keep a rank in step."""

    def name(self, items: Sequence[int]) -> str:
        # The crops of one item share its position.
        items = list({self.positions[item]: item for item in items}.values())
        many = len(items) > 1
        if self.indices is None:
            return f"batch item{'s' if many else ''} {first_few([self.positions[item] for item in items])}"
        return f"dataset {'indices' if many else 'index'} {first_few([self.indices[item] for item in items])}"

    def select(self, items: Sequence[int]) -> "SampleOrigin":
        """The origin of some of these samples, which may repeat."""
        indices = self.indices and [self.indices[item] for item in items]
        return SampleOrigin([self.positions[item] for item in items], indices, self.fillers)

    def name_one(self, item: int) -> str:
        position = "" if self.indices is None else f" (batch item {self.positions[item]})"
        return self.name([item]) + position


@dataclass(slots=True)
class Field:
    path: Path
    values: list[Any]
    layout: Any
    origin: SampleOrigin
    hint: Hint | None = None
    rules: Rules = _NO_RULES
    walk: Callable[[], Any] | None = None
    """A weak reference to what holds all fields. A cycle would keep the samples alive after their batch."""
    no_objects: tuple[int, ...] | None = None
    """The field's shape in a sample that has no objects, if types say that it has an entry for each."""

    @property
    def written(self) -> Any:
        """The layout that the user wrote for this field, or None."""
        return self.rules.written(self.path)

    @property
    def own_layout(self) -> Any:
        """The layout without what a loader has added to it for its plan. A fix starts from this."""
        if isinstance(self.written, type(self.layout)):
            return self.written
        return Pad() if isinstance(self.layout, Pad) else self.layout

    @property
    def options(self) -> Mapping[str, Any]:
        return self.rules.given.options

    @property
    def empty(self) -> tuple[int, ...] | None:
        """The shape that stands in for a missing value, if one may be missing."""
        return getattr(self.layout, "empty", None) or self.no_objects

    @property
    def can_keep(self) -> bool:
        """Whether the loader can hand over arrays of different shapes."""
        return self.rules.given.loader not in ("tensorflow", "padded")

    @property
    def can_add_keys(self) -> bool:
        """Whether the batch can gain a mask or offsets."""
        return self.rules.given.loader != "padded"

    def neighbours(self) -> Sequence["Field"]:
        """All fields of the samples, with this one."""
        walk = self.walk and self.walk()
        return walk.fields if walk else [self]

    def fix(self, layout: Layout | None = None, **changes: Any) -> str:
        """A collator to paste, with another layout for this field or with changes to its own."""
        return self.fix_all({self.path: replace(layout or self.own_layout, **changes)})

    def fix_all(self, changed: Mapping[Path, Layout]) -> str:
        """The user's collator, with its other layouts and its options, and these layouts."""
        layouts = {}
        for spelling, layout in self.rules.spelt.items():
            path = parse_path(spelling)
            closed = [outer for outer, how in changed.items() if isinstance(how, (Keep, Drop))]
            if not any(outer != path and path[: len(outer)] == outer for outer in closed):
                layouts[path] = layout
        layouts.update(changed)
        entries = ", ".join(f"{source(format_path(path))}: {layout!r}" for path, layout in layouts.items())
        if self.rules.given.loader:
            return f"  layouts={{{entries}}}"
        options = "".join(f", {name}={source(value)}" for name, value in self.options.items())
        return f"  Collate({{{entries}}}{options})"

    def fault(
        self,
        problem: str,
        seen: Sequence[str] = (),
        advice: str = "",
        *,
        verb: str = "batch",
        odd: bool = False,
        by: Sequence[Hashable] = (),
    ) -> BatchError:
        """The error for this field. `seen` describes each sample, or is empty for one not worth showing.

        `odd` says that the data is at fault rather than the options. `by` is, for each sample, the one
        thing in which they ought to agree, so that the odd ones are shown even if all sizes differ too.
        """
        name = repr(format_path(self.path)) if self.path else "the samples"
        offenders = self._offenders(seen, by or seen)
        lines = [f"Cannot {verb} {name}: {problem}.", *offenders, advice, _DOCTOR if odd else ""]
        return BatchError("\n".join(line for line in lines if line))

    def _offenders(self, seen: Sequence[str], by: Sequence[Hashable]) -> list[str]:
        """One line for each of the rarest descriptions, and one for the commonest to compare them with."""
        counts = Counter(text for text in seen if text)
        groups, group_of = Counter(by), dict(zip(seen, by))
        order = {group: at for at, group in enumerate(sorted(groups, key=groups.__getitem__))}
        rarest = sorted(counts, key=lambda text: (order[group_of[text]], counts[text]))
        shown = rarest if len(rarest) <= _SHOWN else [*rarest[: _SHOWN - 1], rarest[-1]]
        lines = []
        for text in shown:
            items = [item for item, other in enumerate(seen) if other == text]
            who = self.origin.name(items) if len(items) > 1 else self.origin.name_one(items[0])
            lines.append(f"  {who}: {text}")
        rest = sum(counts.values()) - sum(counts[text] for text in shown)
        return [*lines, f"  and {rest:,} more"] if rest else lines
