"""From a batch back to its samples."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from anybatch._backends import backend_of
from anybatch._collate import _options as options
from anybatch._collate._crop import (
    crop,
    crop_output,
    cuts_only_padding,
    on_host,
    packed_axis,
    split,
    split_output,
)
from anybatch._collate._layouts import Fields, Keep, Layout, Pack, Pad
from anybatch._collate._pack import place, starts_within
from anybatch._collate._rules import Rules
from anybatch._collate._size_keys import LEFT_PADDING, PACKED_ROW, is_placement
from anybatch._core import (
    Array,
    BatchError,
    Path,
    check_depth,
    children,
    format_path,
    leaves,
    no_such_path,
    parse_path,
    rebuild,
)


def uncollate(
    batch: Any,
    sizes: Any,
    *,
    layouts: Mapping[Any, Layout] | None = None,
    real: Any = None,
    axes: int | Sequence[int] | None = None,
    stride: int | Sequence[int] = 1,
    side: str = "right",
) -> list[Any]:
    """Split a batch, or a model's output, into samples of their own sizes. Arrays are views, not copies.

    Args:
        batch: What `Collate` returned; or an output, which is an array or a structure of arrays.
        sizes: For a batch, the `sizes` that came with it. For an output, one entry of those.
        layouts: The batch's layouts. Needed to undo `rows`, `shift_by`, `Fields` and uneven nested
            lists, and to leave out masks. For the output of a packed field, `{"": Pack()}`.
        real: The batch's boolean `[B]`, to leave out filler rows.
        axes: The axes of an output to crop. Needed unless the shapes make them evident.
        stride: How much smaller an output is along those axes. Sizes are divided by it and rounded up.
        side: The side of an output that the padding is on.

    Examples:
        >>> import numpy as np, anybatch as ab
        >>> batch, sizes = ab.Collate(with_sizes=True)([{"x": np.ones((3, 20, 9))}, {"x": np.ones((3, 8, 16))}])
        >>> [sample["x"].shape for sample in ab.uncollate(batch, sizes)]
        [(3, 20, 9), (3, 8, 16)]
        >>> features = np.zeros((2, 64, 5, 4))
        >>> [one.shape for one in ab.uncollate(features, sizes["x"], axes=(-2, -1), stride=4)]
        [(64, 5, 3), (64, 2, 4)]
    """
    left = options.side(side) == "left"
    if isinstance(sizes, Mapping):
        if axes is not None or stride != 1 or left:
            raise ValueError("axes, stride and side are for an output: pass one entry, such as sizes[path].")
        samples = _Splitter(batch, sizes, layouts, real).samples()
    else:
        table = on_host(sizes)
        table, layout = table[:, None] if table.ndim == 1 else table, Rules(layouts or {}, {}).layout(())
        if isinstance(layout, Pack):
            cut = partial(split_output, sizes=table, layout=layout)
        else:
            cut = partial(crop_output, sizes=table, axes=axes, stride=stride, left=left)
        samples = _outputs(batch, len(table), cut)
    return samples if real is None else [sample for sample, flag in zip(samples, on_host(real)) if flag]


def _outputs(node: Any, count: int, cut: Callable[[Any], list[Any]]) -> list[Any]:
    if backend_of(node):
        return cut(node)
    inside = children(node, lists=True)
    if inside is None:
        return [node] * count
    parts = {key: _outputs(value, count, cut) for key, value in inside.items()}
    return [rebuild(node, {key: part[at] for key, part in parts.items()}) for at in range(count)]


class _Splitter:
    """Splits a collated batch field by field."""

    def __init__(self, batch: Any, sizes: Mapping[Any, Any], layouts: Any, real: Any) -> None:
        self.batch, self.real, self.told = batch, real, layouts is not None
        self.rules = Rules(layouts or {}, {})
        tables = {parse_path(path): on_host(table) for path, table in sizes.items()}
        self.placements = {path: table for path, table in tables.items() if is_placement(path, tables)}
        self.sizes = {path: table for path, table in tables.items() if path not in self.placements}
        self.count = len(next(iter(self.sizes.values()))) if self.sizes else _count(batch)
        self.unused = set(self.sizes)
        self.masks = [v for path, v in leaves(batch) if path not in self.sizes and _is_host_mask(v)]
        rowed: list[tuple[Array, Any]] = [
            (t, p) for path, t in self.sizes.items() if getattr(p := self.rules.layout(path), "rows", None)
        ]
        self.rows = place([t[:, p.axis].tolist() for t, p in rowed], [p.length for _, p in rowed])

    def samples(self) -> list[Any]:
        root, layout = self.batch, self.rules.layout(())
        if isinstance(root, tuple) and (() in self.sizes or isinstance(layout, Keep)):
            names = layout._siblings if layout else ()
            samples = self._field(root[0], (), dict(zip(names, root[1:])))
            self.unused -= {(position,) for position in range(1, len(root))}
        else:
            samples = self._visit(root, (), {})
        for path in self.unused:
            raise no_such_path(path, [known for known, _ in leaves(self.batch)])
        return samples

    def _visit(self, node: Any, path: Path, around: Mapping[Hashable, Any]) -> list[Any]:
        check_depth(path)
        inside = children(node, lists=self._is_structure(node, path))
        if inside is None:
            return self._field(node, path, around)
        inside = dict(inside)
        siblings = self._take_siblings(node, inside, path)
        parts = {key: self._visit(value, (*path, key), siblings) for key, value in inside.items()}
        samples = [{key: part[at] for key, part in parts.items()} for at in range(self.count)]
        if isinstance(node, Mapping) and isinstance(self.rules.layout(path), Fields):
            return [_entries(columns) for columns in samples]
        return [rebuild(node, sample) for sample in samples]

    def _is_structure(self, node: Any, path: Path) -> bool:
        """Whether a list holds fields, rather than one kept entry a sample."""
        if not isinstance(node, list) or isinstance(self.rules.layout(path), Keep):
            return False
        if isinstance(self.rules.layout(path), Fields) or any(p[: len(path)] == path for p in self.sizes):
            return True
        return not path and all(_length(column) == self.count for column in node)

    def _take_siblings(self, node: Any, inside: dict[Hashable, Any], path: Path) -> dict[Hashable, Any]:
        """Remove what the collator added beside the fields of one container."""
        positional = isinstance(node, (tuple, list))
        fields = [(key, self.rules.layout((*path, key))) for key in inside if (*path, key) in self.sizes]
        # A wildcard's layout also matches the mask that it added, and would name it twice.
        names = list(dict.fromkeys(name for _, layout in fields if layout for name in layout._siblings))
        for key, value in list(inside.items()):
            known = (*path, key) in self.sizes
            if value is self.real is not None or (
                not known and self._is_whole_batch(value, key, names, positional)
            ):
                del inside[key]
        keys = list(inside)[len(inside) - len(names) :] if positional else names
        self.unused -= {(*path, key) for key in keys}
        return {name: inside.pop(key) for name, key in zip(names, keys) if key in inside}

    def _is_whole_batch(self, value: Any, key: Hashable, names: list[str], positional: bool) -> bool:
        """Whether an unnamed array has no row a sample, as offsets and counts of skipped samples do not."""
        if not backend_of(value) or (value.shape and (key in names or (positional and names))):
            return False
        return _length(value) != self.count

    def _field(self, value: Any, path: Path, around: Mapping[Hashable, Any]) -> list[Any]:
        name, backend, layout = repr(format_path(path)), backend_of(value), self.rules.layout(path)
        self.unused.discard(path)
        if backend and (parts := backend.unnest(value)) is not None:
            return parts
        sizes = self.sizes.get(path)
        if sizes is None or backend is None:
            if _length(value) != self.count:
                raise BatchError(
                    f"Cannot split {name}: it does not have one entry for each of {self.count} samples."
                )
            return list(value)
        shape = tuple(value.shape)
        if isinstance(layout, Pack) or len(shape) == sizes.shape[1]:
            return self._unpack(value, sizes, layout, name)
        left = isinstance(layout, Pad) and layout.side == "left"
        left = left or bool(np.any(self.placements.get((*path, LEFT_PADDING), False)))
        # Only a host array is looked into: reading a device would stall it.
        doubtful = not self.told and (
            shape[0] != self.count
            or not (left or backend.is_native([value]) or cuts_only_padding(value, sizes, self.masks))
        )
        if doubtful or len(shape) != sizes.shape[1] + 1 or (*path, PACKED_ROW) in self.placements:
            raise BatchError(
                f"Cannot crop {name} {shape}: it is not right-padded to these sizes, so data would be lost.\n"
                "Pass the layouts that built the batch ({} if there were none):\n"
                "  uncollate(batch, sizes, layouts=layouts)"
            )
        pairs = [(axis, axis, 1) for axis in range(sizes.shape[1])]
        samples = crop(value, sizes, pairs, left, name)
        masks = [around[key] for key in (layout._siblings if layout else ()) if key in around]
        if masks and tuple(masks[-1].shape) == shape and len(shape) > 2:
            kept = [crop(on_host(m), sizes, pairs[: len(m.shape) - 1], left, name) for m in masks]
            return [_uneven(sample, [level[at] for level in kept]) for at, sample in enumerate(samples)]
        return samples

    def _unpack(self, value: Any, sizes: Array, layout: Layout | None, name: str) -> list[Any]:
        if not isinstance(layout, Pack):
            layout = Pack(axis=packed_axis(tuple(value.shape), sizes, name))
        axis = layout.axis % sizes.shape[1]
        lengths = sizes[:, axis].tolist()
        if layout.rows:
            places = zip(self.rows, starts_within(self.rows, lengths), lengths)
            return [split(value[row], axis, [length], [start])[0] for row, start, length in places]
        samples = split(value, axis, lengths)
        if layout.shift_by is None:
            return samples
        counts = self._counts(parse_path(layout.shift_by))
        return [sample - int(start) for sample, start in zip(samples, np.cumsum(counts) - counts)]

    def _counts(self, path: Path) -> Array:
        """How many entries each sample has in the field that an index field points into."""
        if path in self.sizes and self.sizes[path].shape[1]:
            return self.sizes[path][:, getattr(self.rules.layout(path), "axis", 0)]
        return on_host(dict(leaves(self.batch))[path])


def _is_host_mask(value: Any) -> bool:
    backend = backend_of(value)
    return backend is not None and backend.dtype_name(value) == "bool" and not backend.is_native([value])


def _length(value: Any) -> int | None:
    if backend_of(value):
        return value.shape[0] if len(value.shape) else None
    if isinstance(value, list):
        return len(value)
    inside = children(value)
    return next((n for n in map(_length, (inside or {}).values()) if n is not None), None)


def _count(batch: Any) -> int:
    """The batch size, where no field has sizes. A root list is structure if its entries are columns."""
    lengths = set(map(_length, batch)) if isinstance(batch, list) else set()
    count = lengths.pop() if len(lengths) == 1 and None not in lengths else _length(batch)
    if not count:
        raise BatchError("Cannot split this batch: it has no field with one entry a sample.")
    return count


def _entries(columns: dict[Hashable, Any]) -> list[dict[Hashable, Any]]:
    """A dict of columns as the list of dicts that it was made from."""
    return [dict(zip(columns, row)) for row in zip(*columns.values())]


def _uneven(array: Any, masks: list[Array]) -> Any:
    """Nested lists again, if the masks show that they did not fill their box."""
    if masks[-1].all():
        return array
    if masks[-1].ndim == 1:
        return array[int(masks[-1].argmax()) :][: int(masks[-1].sum())]
    rows = masks[0] if masks[0].ndim == 1 else np.ones(len(masks[0]), bool)
    inner = [mask for mask in masks if mask.ndim > 1]
    return [_uneven(array[at], [mask[at] for mask in inner]) for at in range(len(rows)) if rows[at]]
