"""Where the batch axis of each tensor in a result is.

Shapes cannot tell: `[1, 4]` is a batch of one vector, or a sample's only box. `exact` tracks the axis through the
model, and what it finds for one sample serves for plain calls on others of the same kind whose results have the
same form.

Where it cannot track the axis, the model runs on two copies of a sample, and the batch axis is the one that grows
from 1 to 2. So does a count of detections that happens to be 1, which is why every later result is checked.
"""

from collections.abc import Hashable, Mapping

from anybatch._core import BatchError, Path, format_path
from anybatch._exact._predict._items import PreparedSample, SampleKind

Shapes = Mapping[Path, tuple[int, ...]]
"""The shape of each tensor in an output."""

Axes = Mapping[Path, int | None]
"""The batch axis of each tensor in an output, or None for one that has none."""

_MOST_KINDS = 4096


class KnownAxes:
    """The batch axes that were found so far."""

    def __init__(self) -> None:
        self._tracked: dict[SampleKind, dict[Hashable, Axes]] = {}
        self._measured: dict[SampleKind, dict[Hashable, Axes]] = {}

    def has_seen(self, kind: SampleKind) -> bool:
        return kind in self._tracked or kind in self._measured

    def is_measured(self, kind: SampleKind) -> bool:
        """Whether `exact` could not track the axes for this kind."""
        return kind in self._measured

    def find(self, item: PreparedSample, shapes: Shapes) -> Axes | None:
        """The axes of a sample's output, or None if they have yet to be found."""
        if not any(1 in shape for shape in shapes.values()):
            return {}
        axes = self._tracked.get(item.kind, {}).get(_unit_axes(shapes))
        if axes is None:
            axes = self.measured(item.kind, shapes)
        return axes

    def measured(self, kind: SampleKind, shapes: Shapes) -> Axes | None:
        """The axes that two copies of a sample showed for outputs of these ranks."""
        return self._measured.get(kind, {}).get(_ranks(shapes))

    def check(self, item: PreparedSample, shapes: Shapes) -> None:
        """Raise if this output shows that a measured axis is no batch axis."""
        if item.kind not in self._measured:
            return
        for path, axis in self._measured[item.kind].get(_ranks(shapes), {}).items():
            if axis is not None and shapes[path][axis] != 1:
                shape = shapes[path]
                seen = f"axis {axis} was the batch axis for another sample, but here its shape is {shape}"
                raise unknown_axis_error(item, path, seen)

    def add_tracked(self, kind: SampleKind, shapes: Shapes, axes: Axes) -> None:
        _entry(self._tracked, kind)[_unit_axes(shapes)] = axes

    def add_measured(self, item: PreparedSample, shapes: Shapes, doubled_shapes: Shapes) -> Axes:
        """Compare the outputs for one and for two copies of a sample."""
        axes: dict[Path, int | None] = {}
        for path, shape in shapes.items():
            other = doubled_shapes.get(path)
            if other is None or len(other) != len(shape):
                raise unknown_axis_error(
                    item, path, "two copies of the sample give an output of another form"
                )
            grown = [axis for axis, lengths in enumerate(zip(shape, other)) if lengths == (1, 2)]
            if len(grown) > 1:
                raise unknown_axis_error(item, path, f"its shape is {shape} for one copy and {other} for two")
            axes[path] = grown[0] if grown else None
        _entry(self._measured, item.kind)[_ranks(shapes)] = axes
        return axes


def have_same_form(shapes: Shapes, other: Shapes) -> bool:
    return _unit_axes(shapes) == _unit_axes(other)


def unknown_axis_error(item: PreparedSample, path: Path, seen: str) -> BatchError:
    name = f"output {format_path(path)!r}" if path else "the output"
    return BatchError(
        f"Cannot tell which axis of {name} is the batch axis for sample {item.position}: {seen}.\n"
        "Ask for each result as the model gives it for a batch of one:\n"
        "  keep_batch_axis=True"
    )


def _entry(table: dict[SampleKind, dict[Hashable, Axes]], kind: SampleKind) -> dict[Hashable, Axes]:
    # In an endless stream, every sample may be of a new kind.
    if len(table) >= _MOST_KINDS and kind not in table:
        table.clear()
    return table.setdefault(kind, {})


def _ranks(shapes: Shapes) -> Hashable:
    return tuple((path, len(shape)) for path, shape in shapes.items())


def _unit_axes(shapes: Shapes) -> Hashable:
    """The paths, and which axes have length 1: only those can be a batch axis."""
    form = []
    for path, shape in shapes.items():
        form.append((path, tuple(length == 1 for length in shape)))
    return tuple(form)
