"""One field across the samples of a batch, and how its faults are worded."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anybatch._collate._layouts import Layout, source
from anybatch._collate._rules import Hint
from anybatch._errors import BatchError, some
from anybatch._paths import Path, spell


class _Missing:
    def __repr__(self) -> str:
        return "missing"


MISSING: Any = _Missing()
"""Stands for a key that a sample lacks."""

_DOCTOR = "To find every such sample and its cause: print(anybatch.doctor(dataset))"
_SHOWN = 4


@dataclass(slots=True)
class Origin:
    """Where the samples came from: their batch positions and, if the loader tells, their dataset indices."""

    positions: Sequence[int]
    indices: Sequence[Hashable] | None
    fillers: frozenset[int] = frozenset()
    """The batch positions of samples that only keep a rank in step."""

    def name(self, items: Sequence[int]) -> str:
        many = len(items) > 1
        if self.indices is None:
            return f"batch item{'s' if many else ''} {some([self.positions[item] for item in items])}"
        return f"dataset {'indices' if many else 'index'} {some([self.indices[item] for item in items])}"

    def name_one(self, item: int) -> str:
        position = "" if self.indices is None else f" (batch item {self.positions[item]})"
        return self.name([item]) + position


@dataclass(slots=True)
class Field:
    path: Path
    values: list[Any]
    layout: Any
    origin: Origin
    hint: Hint | None = None

    def fix(
        self,
        layout: Layout | None = None,
        *,
        path: Path | None = None,
        also: Mapping[Path, Layout] | None = None,
        **changes: Any,
    ) -> str:
        """A collator to paste, with another layout for this field or with changes to its own.

        `also` holds layouts for other paths.
        """
        layouts = {self.path if path is None else path: replace(layout or self.layout, **changes)}
        layouts.update(also or {})
        entries = ", ".join(f"{source(spell(where))}: {how!r}" for where, how in layouts.items())
        return f"  Collate({{{entries}}})"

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
        name = repr(spell(self.path)) if self.path else "the samples"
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
