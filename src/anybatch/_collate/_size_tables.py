"""Which tables `sizes` has, besides one with the shapes of each padded or packed field.

A mask is padded like its field, so it has shapes too, under its own path in the batch. And shapes alone read the
same for right padding, left padding and packed rows. So a field that does not lie at the start of its own rows
gets a second table, under a path inside its own. No field can have that path, because an array holds no fields:

    "ids"                [[1], [3]]    each sample's shape
    "mask"               [[1], [3]]    under Pad(mask="mask")
    "ids.left_padding"   [[2], [0]]    under Pad(side="left"): the padding before the sample, along each axis
    "ids.packed_row"     [[0], [0]]    under Pack(rows=...): the row that holds the sample
    "2.dropped_before"   [[1], [1]]    in a tuple: how many positions before the field Drop() has taken out

These second tables are called placements. This module only lists the tables: the collator computes them in NumPy,
and `tf.data` in its graph.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from anybatch._collate._field import Field
from anybatch._collate._layouts import Drop, Pack, Pad
from anybatch._collate._structure import ContainerNode
from anybatch._core import Path, is_namedtuple

SHAPES = "shapes"
LEFT_PADDING = "left_padding"
PACKED_ROW = "packed_row"
DROPPED_BEFORE = "dropped_before"
PLACEMENTS = (LEFT_PADDING, PACKED_ROW, DROPPED_BEFORE)


class ExtraSizeTable(NamedTuple):
    """One further entry of `sizes`, and what to compute it from."""

    path: Path
    kind: str
    """`SHAPES`, or one of `PLACEMENTS`."""
    field: Path
    """The field whose shapes it is computed from."""
    axes: tuple[int, ...] = ()
    """For shapes and left padding, the axes of the field that the table has a column for."""
    dropped: int = 0
    """For `DROPPED_BEFORE`, the number that it holds."""


class SampleAxes(NamedTuple):
    """The axes of one sample of a field."""

    rank: int
    declared: Sequence[int] | None
    """The axes that its layout names, counted from 0."""


def is_placement(path: Path, paths: Container[Path]) -> bool:
    """Whether the entry at `path` says where a field lies, given the paths of all entries."""
    return bool(path) and path[-1] in PLACEMENTS and path[:-1] in paths


def mask_axes(layout: Pad, axes: SampleAxes) -> list[tuple[int, ...]]:
    """For each mask of a layout, the axes of the field that it covers."""
    covered = tuple(range(axes.rank))
    if axes.declared is not None:
        covered = tuple(sorted(axes.declared))
    if isinstance(layout.mask, str):
        return [covered]
    return [covered[: level + 1] for level in range(len(layout._siblings))]


def extra_size_tables(root: ContainerNode | Field, sized: Mapping[Path, SampleAxes]) -> list[ExtraSizeTable]:
    """The further entries for a batch of this structure, whose fields at the paths in `sized` have shapes."""
    if isinstance(root, ContainerNode):
        return list(_tables_of_container(root, (), 0, sized))
    # A bare array comes first in a tuple with its siblings.
    siblings: list[Path] = [(1 + at,) for at in range(len(root.layout._siblings))]
    return list(_tables_of_field(root, siblings, 0, sized))


def _tables_of_container(
    node: ContainerNode, path: Path, dropped: int, sized: Mapping[Path, SampleAxes]
) -> Iterator[ExtraSizeTable]:
    is_positional = isinstance(node.like, (tuple, list)) and not is_namedtuple(node.like)
    next_position = _first_sibling_position(node, path, sized)
    for key, child in node.children.items():
        if isinstance(child, ContainerNode):
            yield from _tables_of_container(child, (*path, key), dropped, sized)
        elif _is_dropped(child):
            if is_positional:
                dropped += 1
        else:
            siblings: list[Path] = []
            for name in child.layout._siblings:
                siblings.append((*path, next_position if is_positional else name))
                next_position += 1
            yield from _tables_of_field(child, siblings, dropped, sized)


def _first_sibling_position(node: ContainerNode, path: Path, sized: Mapping[Path, SampleAxes]) -> int:
    """Siblings follow the fields that are kept."""
    position = sum(not _is_dropped(child) for child in node.children.values())
    # A field that Drop() has moved keeps its old position as its path, which a sibling must not take.
    for field in sized:
        if field[: len(path)] == path:
            key = field[len(path)]
            if isinstance(key, int):
                position = max(position, key + 1)
    return position


def _is_dropped(node: ContainerNode | Field) -> bool:
    return isinstance(node, Field) and isinstance(node.layout, Drop)


def _tables_of_field(
    field: Field, siblings: Sequence[Path], dropped: int, sized: Mapping[Path, SampleAxes]
) -> Iterator[ExtraSizeTable]:
    path, layout = field.path, field.layout
    if path not in sized:
        return
    if dropped:
        yield ExtraSizeTable((*path, DROPPED_BEFORE), DROPPED_BEFORE, path, dropped=dropped)
    if isinstance(layout, Pack) and layout.rows:
        yield ExtraSizeTable((*path, PACKED_ROW), PACKED_ROW, path)
    if not isinstance(layout, Pad):
        return
    if layout.side == "left":
        yield ExtraSizeTable((*path, LEFT_PADDING), LEFT_PADDING, path, tuple(range(sized[path].rank)))
    for sibling, axes in zip(siblings, mask_axes(layout, sized[path])):
        yield ExtraSizeTable(sibling, SHAPES, path, axes)
        if layout.side == "left":
            yield ExtraSizeTable((*sibling, LEFT_PADDING), LEFT_PADDING, path, axes)
