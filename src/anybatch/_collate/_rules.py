"""Which layout applies at a path, and what a loader's probe has learnt about it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from anybatch._collate._layouts import Layout, source
from anybatch._paths import ANY, Path, Spelling, matches, parse, spell


@dataclass(frozen=True)
class Hint:
    """What other samples showed of a field, for a batch whose own samples do not tell."""

    dtype: str | None = None
    """None for a field that is kept."""
    empty: tuple[int, ...] | None = None
    """The shape that `[]` stands for."""
    ragged: tuple[int, ...] = ()
    """Axes that are known not to be channels."""
    framework: str | None = None


class Rules:
    """The user's layouts by path. The most specific pattern wins."""

    def __init__(self, layouts: Mapping[Spelling, Layout], hints: Mapping[Path, Hint]) -> None:
        for spelling, layout in layouts.items():
            if not isinstance(layout, Layout):
                called = f"{layout.__name__}()" if isinstance(layout, type) else "Pad(fill=0)"
                raise TypeError(
                    f"The layout for {spelling!r} is {layout!r}. Give a layout, for example:\n"
                    f"  Collate({{{source(spelling)}: {called}}})"
                )
        patterns = sorted(map(parse, layouts), key=lambda pattern: [part == ANY for part in pattern])
        given = {parse(spelling): layout for spelling, layout in layouts.items()}
        if len(given) < len(layouts):
            twice = next(pattern for pattern in patterns if patterns.count(pattern) > 1)
            raise ValueError(f"Two layouts are given for {spell(twice)!r}.")
        self.layouts = {pattern: given[pattern] for pattern in patterns}
        self.hints = dict(hints)
        self._chosen: dict[Path, Layout | None] = {}

    def matching(self, path: Path) -> list[Path]:
        return [pattern for pattern in self.layouts if matches(pattern, path)]

    def layout(self, path: Path) -> Layout | None:
        if path in self._chosen:
            return self._chosen[path]
        layout = self._choose(path)
        if len(self._chosen) < 4096:  # Keys can be data, such as object ids.
            self._chosen[path] = layout
        return layout

    def _choose(self, path: Path) -> Layout | None:
        for pattern in self.matching(path):
            # `{"*": Keep(), "target.boxes": Pad()}` must still look inside "target".
            if ANY not in pattern or not any(ANY not in inner[: len(path)] for inner in self._below(path)):
                return self.layouts[pattern]
        return None

    def named_keys(self, path: Path) -> list[Hashable]:
        """The keys directly under `path` that a layout names."""
        return [inner[len(path)] for inner in self._below(path) if inner[len(path)] != ANY]

    def optional_keys(self, path: Path) -> list[Hashable]:
        """The keys directly under `path` that belong in the batch even if none of its samples has them."""
        optional = [inner for inner in self._below(path) if getattr(self.layouts[inner], "empty", None)]
        optional += [
            known
            for known, hint in self.hints.items()
            if known[: len(path)] == path != known
            and (hint.dtype is None or getattr(self.layout(known), "empty", None))
        ]
        return [inner[len(path)] for inner in optional if ANY not in inner[len(path) :]]

    def _below(self, path: Path) -> list[Path]:
        return [p for p in self.layouts if len(p) > len(path) and matches(p[: len(path)], path)]
