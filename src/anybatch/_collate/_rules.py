"""Finding the layout for a path.

Users give layouts by pattern, and several patterns may match one field. The most specific wins:

    >>> import anybatch as ab
    >>> rules = ab.Collate({"target.*": ab.Keep(), "target.boxes": ab.Pack()})._rules
    >>> rules.layout(("target", "boxes")), rules.layout(("target", "area")), rules.layout(("image",))
    (Pack(), Keep(), None)

A field with no layout gets its default in `_structure.py`.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from anybatch._collate._layouts import Drop, Flatten, Keep, Layout, to_source
from anybatch._core import WILDCARD, Path, PathSpec, format_path, parse_path, path_matches

# Keys can be data, such as object ids, so the cache of paths needs a bound.
_MAX_CACHED_PATHS = 4096


@dataclass(frozen=True)
class FieldHint:
    """What other samples showed about a field, for a batch whose own samples do not show it. See `_hints.py`."""

    dtype: str | None = None
    """None for a field that is kept as a list."""
    empty: tuple[int, ...] | None = None
    """The shape that `[]` stands for."""
    ragged: tuple[int, ...] = ()
    """Axes that are known not to be channels."""
    framework: str | None = None
    per_object: bool = False
    """Whether it has an entry for each of a sample's typed boxes, and so is empty in a sample that has none."""
    fits_image: bool | None = None
    """Whether it is a map with the height and width of its sample's image. None if that is not known."""


@dataclass(frozen=True)
class UserArguments:
    """The collator as the user wrote it. A fix repeats these arguments, so that it can be pasted over them."""

    layouts: Mapping[PathSpec, Layout] | None = None
    """None unless a loader has changed the layouts to follow its plan."""
    options: Mapping[str, object] = field(default_factory=dict)
    """The options that are not at their defaults."""
    loader: str | None = None
    """Set if the user gave layouts to a loader: "tensorflow", its "graph", "jax", or Paddle's "padded"."""


class LayoutRules:
    """A collator's layouts and hints, by path.

    Attributes:
        layouts: The layouts by pattern, the most specific first. `Flatten()` is not among them.
        flattens: Whether the root has `Flatten()`.
        user_layouts: The user's own layouts, with their paths as the user wrote them.
    """

    def __init__(
        self,
        layouts: Mapping[PathSpec, Layout],
        hints: Mapping[Path, FieldHint],
        arguments: UserArguments | None = None,
    ) -> None:
        self.layouts = _parse_layouts(layouts)
        self.flattens = isinstance(self.layouts.get(()), Flatten)
        if self.flattens:
            del self.layouts[()]
        self.hints = dict(hints)
        self.arguments = arguments or UserArguments()
        self.user_layouts = layouts
        self._user_rules = None
        if self.arguments.layouts is not None:
            self.user_layouts = self.arguments.layouts
            self._user_rules = LayoutRules(self.arguments.layouts, {})
        self._cache: dict[Path, Layout | None] = {}

    def layout(self, path: Path) -> Layout | None:
        if path in self._cache:
            return self._cache[path]
        layout = self._find_layout(path)
        if len(self._cache) < _MAX_CACHED_PATHS:
            self._cache[path] = layout
        return layout

    def written(self, path: Path) -> Layout | None:
        """The layout that the user wrote for a field. One that a loader added for its plan does not count."""
        return (self._user_rules or self).layout(path)

    def matching(self, path: Path) -> list[Path]:
        return [pattern for pattern in self.layouts if path_matches(pattern, path)]

    def reaches_into(self, path: Path) -> bool:
        """Whether a layout is for something inside `path`."""
        return any(WILDCARD not in pattern[: len(path)] for pattern in self._patterns_below(path))

    def named_keys(self, path: Path) -> list[Hashable]:
        """The keys directly under `path` that a layout names."""
        keys = [pattern[len(path)] for pattern in self._patterns_below(path)]
        return [key for key in keys if key != WILDCARD]

    def optional_keys(self, path: Path) -> list[Hashable]:
        """The keys directly under `path` that belong in the batch even if none of its samples has them."""
        depth = len(path)
        optional = [
            pattern for pattern in self._patterns_below(path) if _may_be_absent(self.layouts[pattern])
        ]
        for hinted, hint in self.hints.items():
            if hinted[:depth] != path or hinted == path:
                continue
            if hint.dtype is None or hint.per_object or _may_be_absent(self.layout(hinted)):
                optional.append(hinted)
        return [inner[depth] for inner in optional if WILDCARD not in inner[depth:]]

    def _find_layout(self, path: Path) -> Layout | None:
        for pattern in self.matching(path):
            # `{"*": Keep(), "target.boxes": Pad()}` must still look inside "target".
            if WILDCARD not in pattern or not self.reaches_into(path):
                return self.layouts[pattern]
        return None

    def _patterns_below(self, path: Path) -> list[Path]:
        depth = len(path)
        return [
            pattern
            for pattern in self.layouts
            if len(pattern) > depth and path_matches(pattern[:depth], path)
        ]


def _parse_layouts(layouts: Mapping[PathSpec, Layout]) -> dict[Path, Layout]:
    """The layouts by parsed pattern, the most specific first."""
    for spec, layout in layouts.items():
        if not isinstance(layout, Layout):
            example = f"{layout.__name__}()" if isinstance(layout, type) else "Pad()"
            raise TypeError(
                f"The layout for {spec!r} is {layout!r}. Give a layout, for example:\n"
                f"  Collate({{{to_source(spec)}: {example}}})"
            )
    by_pattern: dict[Path, Layout] = {}
    for spec, layout in layouts.items():
        pattern = parse_path(spec)
        if pattern in by_pattern:
            raise ValueError(f"Two layouts are given for {format_path(pattern)!r}.")
        if pattern and isinstance(layout, Flatten):
            raise ValueError(f'Flatten() is for the path "", the whole item; got {format_path(pattern)!r}.')
        by_pattern[pattern] = layout
    return {pattern: by_pattern[pattern] for pattern in sorted(by_pattern, key=_wildcard_flags)}


def _wildcard_flags(pattern: Path) -> list[bool]:
    return [step == WILDCARD for step in pattern]


def _may_be_absent(layout: Layout | None) -> bool:
    return isinstance(layout, (Keep, Drop)) or getattr(layout, "empty", None) is not None
