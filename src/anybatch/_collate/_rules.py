"""Which layout applies at a path, and what a loader's probe has learnt about it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from anybatch._collate._layouts import Drop, Flatten, Keep, Layout, source
from anybatch._core import WILDCARD, Path, PathSpec, format_path, parse_path, path_matches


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
    of_objects: bool = False
    """Whether it has an entry for each of a sample's typed boxes, and so is empty in a sample that has none."""
    fits_image: bool | None = None
    """Whether it is a map with the height and width of its sample's image. None if the samples did not tell."""


@dataclass(frozen=True)
class Given:
    """The collator as the user wrote it, which is what a fix has to repeat."""

    layouts: Mapping[PathSpec, Layout] | None = None
    """None unless a loader has fitted the layouts to its plan."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Those that are not at their defaults."""
    loader: str | None = None
    """Where a loader takes layouts and no collator: "tensorflow", its "graph", "jax", or Paddle's "padded"."""


class Rules:
    """A collator's layouts by path. The most specific pattern wins."""

    def __init__(
        self, layouts: Mapping[PathSpec, Layout], hints: Mapping[Path, Hint], given: Given | None = None
    ) -> None:
        for spelling, layout in layouts.items():
            if not isinstance(layout, Layout):
                called = f"{layout.__name__}()" if isinstance(layout, type) else "Pad()"
                raise TypeError(
                    f"The layout for {spelling!r} is {layout!r}. Give a layout, for example:\n"
                    f"  Collate({{{source(spelling)}: {called}}})"
                )
        patterns = sorted(
            map(parse_path, layouts), key=lambda pattern: [part == WILDCARD for part in pattern]
        )
        by_path = {parse_path(spelling): layout for spelling, layout in layouts.items()}
        if len(by_path) < len(layouts):
            twice = next(pattern for pattern in patterns if patterns.count(pattern) > 1)
            raise ValueError(f"Two layouts are given for {format_path(twice)!r}.")
        for pattern, layout in by_path.items():
            if pattern and isinstance(layout, Flatten):
                raise ValueError(
                    f'Flatten() is for the path "", the whole item; got {format_path(pattern)!r}.'
                )
        self.flattens = isinstance(by_path.get(()), Flatten)
        self.layouts = {pattern: by_path[pattern] for pattern in patterns if pattern or not self.flattens}
        self.given = given or Given()
        self.spelt = layouts if self.given.layouts is None else self.given.layouts
        self._written = None if self.given.layouts is None else Rules(self.given.layouts, {})
        self.hints = dict(hints)
        self._chosen: dict[Path, Layout | None] = {}

    def matching(self, path: Path) -> list[Path]:
        return [pattern for pattern in self.layouts if path_matches(pattern, path)]

    def layout(self, path: Path) -> Layout | None:
        if path in self._chosen:
            return self._chosen[path]
        layout = self._choose(path)
        if len(self._chosen) < 4096:  # Keys can be data, such as object ids.
            self._chosen[path] = layout
        return layout

    def written(self, path: Path) -> Layout | None:
        """The user's own layout for a field. One that a loader adds for its plan is no choice of theirs."""
        return (self._written or self).layout(path)

    def _choose(self, path: Path) -> Layout | None:
        for pattern in self.matching(path):
            # `{"*": Keep(), "target.boxes": Pad()}` must still look inside "target".
            if WILDCARD not in pattern or not self.reaches_into(path):
                return self.layouts[pattern]
        return None

    def reaches_into(self, path: Path) -> bool:
        """Whether a layout is for something inside `path`."""
        return any(WILDCARD not in inner[: len(path)] for inner in self._below(path))

    def named_keys(self, path: Path) -> list[Hashable]:
        """The keys directly under `path` that a layout names."""
        return [inner[len(path)] for inner in self._below(path) if inner[len(path)] != WILDCARD]

    def optional_keys(self, path: Path) -> list[Hashable]:
        """The keys directly under `path` that belong in the batch even if none of its samples has them."""
        optional = [inner for inner in self._below(path) if _may_be_absent(self.layouts[inner])]
        for known, hint in self.hints.items():
            if known[: len(path)] != path or known == path:
                continue
            if hint.dtype is None or hint.of_objects or _may_be_absent(self.layout(known)):
                optional.append(known)
        return [inner[len(path)] for inner in optional if WILDCARD not in inner[len(path) :]]

    def _below(self, path: Path) -> list[Path]:
        return [p for p in self.layouts if len(p) > len(path) and path_matches(p[: len(path)], path)]


def _may_be_absent(layout: Layout | None) -> bool:
    return isinstance(layout, (Keep, Drop)) or getattr(layout, "empty", None) is not None
