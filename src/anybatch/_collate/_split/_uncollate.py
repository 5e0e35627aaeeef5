"""`uncollate`: from a batch, or a model's output, to one sample at a time without padding.

A batch comes with the whole of `sizes`, and is split field by field. An output comes with the sizes of the one input
that it follows, and every array in it is cropped alike.

Layouts are optional, because most batches can be read from their sizes alone. Without them this module raises
wherever the values suggest a layout that the sizes do not show.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from anybatch._backends import NativeArray, backend_of
from anybatch._collate import _options as options
from anybatch._collate._layouts import Fields, Layout, Pack
from anybatch._collate._names import INDEX_KEYS, key_matches
from anybatch._collate._pack import assign_rows, starts_in_rows
from anybatch._collate._rules import LayoutRules
from anybatch._collate._size_tables import PACKED_ROW
from anybatch._collate._split._collated import (
    BatchNode,
    CollatedBatch,
    cumulative_bounds,
    is_boolean_array,
    is_positional,
    slice_axis,
    to_host,
)
from anybatch._collate._split._crop import (
    crop_output,
    crop_rows,
    cuts_only_padding,
    infer_packed_axis,
    split_output,
)
from anybatch._collate._split._mask import SizedAxis
from anybatch._core import (
    BATCH_WALKER,
    Array,
    BatchError,
    Path,
    PathSpec,
    Tree,
    children,
    dtype_kind,
    format_path,
    leaves,
    no_such_path,
    parse_path,
    rebuild,
)

_PASS_LAYOUTS = (
    "Pass the layouts that built the batch ({} if there were none):\n"
    "  uncollate(batch, sizes, layouts=layouts)"
)  # fmt: skip


def uncollate(
    batch: Tree,
    sizes: Mapping[PathSpec, NativeArray] | NativeArray,
    *,
    layouts: Mapping[Any, Layout] | None = None,
    real: NativeArray | None = None,
    axes: int | Sequence[int] | None = None,
    stride: int | Sequence[int] = 1,
    side: str = "right",
) -> list[Tree]:
    """Split a batch, or a model's output, into samples of their own sizes. Arrays are views, not copies.

    Args:
        batch: What `Collate` returned; or an output, which is an array or a structure of arrays.
        sizes: For a batch, the `sizes` that came with it. For an output, one entry of those.
        layouts: The batch's layouts. Needed to undo `rows`, `shift_by`, `Fields`, uneven nested lists
            and `Drop` in a tuple, and to leave out masks. Without them, masks are cropped like their
            fields, and it is an error if what would be cut off does not look like fill. For the output
            of a packed field, pass `{"": Pack()}`.
        real: The batch's boolean `[B]`, to leave out filler rows.
        axes: The axes of an output to crop. Needed unless the shapes make them evident.
        stride: How much smaller an output is along those axes. Sizes are divided by it and rounded up.
        side: The side of an output that the padding is on.

    Returns:
        A list of B samples, each with the structure of the batch.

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
        samples = _Uncollator(CollatedBatch(batch, sizes, layouts), real).samples()
    else:
        table = to_host(sizes)
        if table.ndim == 1:
            table = table[:, None]
        layout = LayoutRules(layouts or {}, {}).layout(())
        if isinstance(layout, Pack):
            split = partial(split_output, sizes=table, layout=layout)
        else:
            split = partial(crop_output, sizes=table, axes=axes, stride=stride, left=left)
        samples = _split_outputs(batch, len(table), split)
    if real is None:
        return samples
    return [sample for sample, is_real in zip(samples, to_host(real)) if is_real]


def _split_outputs(output: Tree, count: int, split: Callable[[NativeArray], list[NativeArray]]) -> list[Tree]:
    """Split each array of an output. Every sample gets the other values as they are."""
    if backend_of(output):
        return split(output)
    items = BATCH_WALKER.children(output)
    if items is None:
        return [output] * count
    columns = {key: _split_outputs(value, count, split) for key, value in items.items()}
    samples = []
    for item in range(count):
        samples.append(rebuild(output, {key: column[item] for key, column in columns.items()}))
    return samples


class _Uncollator:
    """Splits one batch. Each `_split` method returns a list with a value for each sample."""

    def __init__(self, batch: CollatedBatch, real: NativeArray | None) -> None:
        self._batch = batch
        self._real = real
        tables = list(batch.sizes.values())
        self._count = len(tables[0]) if tables else _count_samples(batch.root.value)
        self._unused_sizes = set(batch.sizes)
        # Without layouts: the masks that may show left padding, and the packed fields that were split so far.
        self._loose_masks = []
        for path, value in leaves(batch.root.value):
            if path not in batch.sizes and is_boolean_array(value) and _is_on_host(value):
                self._loose_masks.append(value)
        self._unpacked: dict[Path, tuple[Array, list[NativeArray]]] = {}

    def samples(self) -> list[Tree]:
        batch = self._batch
        if batch.has_dropped_positions and not batch.has_layouts:
            raise BatchError(
                f"Cannot split this batch: Drop() has moved the fields of a tuple.\n{_PASS_LAYOUTS}"
            )
        if batch.is_bare(batch.root):
            samples = self._split_field(batch.entries(batch.root)[0])
            self._unused_sizes -= {(position,) for position in range(1, len(batch.root.value))}
        else:
            samples = self._split(batch.root)
        if self._unused_sizes:
            raise no_such_path(self._unused_sizes.pop(), [path for path, _ in leaves(batch.root.value)])
        if not batch.has_layouts:
            self._refuse_shifted_indices()
        return samples

    def _split(self, node: BatchNode) -> list[Tree]:
        if children(node.value, lists=self._is_list_of_fields(node)) is None:
            return self._split_field(node)
        entries = self._batch.entries(node)
        # In a tuple with siblings every position is accounted for, so an odd array there is an error.
        is_accounted_for = is_positional(node.value) and any(entry.siblings for entry in entries)
        columns = {}
        for entry in entries:
            if not self._describes_whole_batch(entry, scalars_only=is_accounted_for):
                columns[entry.location[-1]] = self._split(entry)

        was_list_of_dicts = isinstance(node.value, Mapping) and isinstance(node.layout, Fields)
        samples = []
        for item in range(self._count):
            values = {key: column[item] for key, column in columns.items()}
            samples.append(_to_rows(values) if was_list_of_dicts else rebuild(node.value, values))
        return samples

    def _is_list_of_fields(self, node: BatchNode) -> bool:
        if not isinstance(node.value, list):
            return False
        holds_fields = self._batch.holds_fields(node)
        if holds_fields is not None:
            return holds_fields
        return not node.location and all(_first_length(column) == self._count for column in node.value)

    def _describes_whole_batch(self, node: BatchNode, *, scalars_only: bool) -> bool:
        """Whether this is the flag `real`, or an array with no row a sample, such as offsets or a count."""
        if self._real is not None and node.value is self._real:
            return True
        if node.sizes is not None or not backend_of(node.value) or (scalars_only and node.value.shape):
            return False
        return _first_length(node.value) != self._count

    def _split_field(self, node: BatchNode) -> list[Tree]:
        self._unused_sizes -= {node.path, *(sibling.path for sibling in node.siblings.values())}
        name = repr(format_path(node.path))
        backend = backend_of(node.value)
        ragged_rows = backend.unnest(node.value) if backend else None
        if ragged_rows is not None:
            return ragged_rows
        if node.sizes is None or backend is None:
            if _first_length(node.value) != self._count:
                raise BatchError(
                    f"Cannot split {name}: it does not have one entry for each of {self._count} samples."
                )
            return list(node.value)
        if node.is_packed:
            return self._split_packed(node, node.sizes, name)
        return self._split_padded(node, node.sizes, name)

    def _split_padded(self, node: BatchNode, sizes: Array, name: str) -> list[Tree]:
        shape = tuple(node.value.shape)
        rank = sizes.shape[1]
        left = self._batch.is_left_padded(node)
        is_packed_in_rows = (*node.path, PACKED_ROW) in self._batch.placements
        if is_packed_in_rows or len(shape) != rank + 1 or not self._is_safe_to_crop(node, sizes, left):
            raise BatchError(
                f"Cannot crop {name} {shape}: it is not right-padded to these sizes, so data would be lost.\n"
                + _PASS_LAYOUTS
            )
        axes = [SizedAxis(axis, column=axis, stride=1) for axis in range(rank)]
        samples = crop_rows(node.value, sizes, axes, left, name)

        masks = [sibling.value for sibling in node.siblings.values()]
        may_be_nested_lists = masks and tuple(masks[-1].shape) == shape and rank > 1
        if not may_be_nested_lists:
            return samples
        cropped_masks = [
            crop_rows(to_host(mask), sizes, axes[: len(mask.shape) - 1], left, name) for mask in masks
        ]
        return list(map(_to_uneven_lists, samples, zip(*cropped_masks)))

    def _is_safe_to_crop(self, node: BatchNode, sizes: Array, left: bool) -> bool:
        if self._batch.has_layouts:
            return True
        if node.value.shape[0] != self._count:
            return False
        # Only a host array is looked into: reading a device would stall it.
        return left or not _is_on_host(node.value) or cuts_only_padding(node.value, sizes, self._loose_masks)

    def _split_packed(self, node: BatchNode, sizes: Array, name: str) -> list[NativeArray]:
        layout = node.layout
        if not isinstance(layout, Pack):
            layout = Pack(axis=infer_packed_axis(tuple(node.value.shape), sizes, name))
        axis = layout.axis % sizes.shape[1]
        lengths = sizes[:, axis]
        if layout.rows:
            rows = self._packed_rows()
            places = zip(rows, starts_in_rows(rows, lengths.tolist()), lengths)
            return [slice_axis(node.value[row], axis, start, start + length) for row, start, length in places]

        bounds = cumulative_bounds(lengths)
        samples = [slice_axis(node.value, axis, start, stop) for start, stop in pairwise(bounds.tolist())]
        if layout.shift_by is None:
            self._unpacked[node.path] = (bounds, samples)
            return samples
        shifts = self._batch.index_shifts(layout)
        if shifts is None:
            raise no_such_path(
                parse_path(layout.shift_by), [path for path, _ in leaves(self._batch.root.value)]
            )
        return [sample - int(shift) for sample, shift in zip(samples, shifts)]

    def _packed_rows(self) -> list[int]:
        """The row of each sample, found as the collator found it."""
        lengths = []
        capacities = []
        for path, sizes in self._batch.sizes.items():
            layout = self._batch.rules.layout(path)
            if isinstance(layout, Pack) and layout.rows:
                lengths.append(sizes[:, layout.axis].tolist())
                capacities.append(layout._lengths[0])
        return assign_rows(lengths, capacities)

    def _refuse_shifted_indices(self) -> None:
        """Sizes do not record `shift_by`. Raise if a packed field of integers looks as if it had been shifted."""
        for path, (own_bounds, samples) in self._unpacked.items():
            backend = backend_of(samples[0])
            if backend is None or dtype_kind(backend.dtype_name(samples[0])) not in "iu":
                continue
            for other, (bounds, _) in self._unpacked.items():
                # A field of the same lengths is more likely aligned with this one, as labels are with tokens.
                may_be_indexed = key_matches(path, INDEX_KEYS) or not np.array_equal(bounds, own_bounds)
                if other != path and may_be_indexed and _are_shifted_into(samples, bounds):
                    raise BatchError(
                        f"Cannot split {format_path(path)!r}: it seems to hold indices into {format_path(other)!r} "
                        f"that shift_by has shifted, so they would point outside their samples.\n{_PASS_LAYOUTS}"
                    )


def _are_shifted_into(samples: list[NativeArray], bounds: Array) -> bool:
    """Whether each sample's values lie within its own bounds, and some sample's bounds start after 0."""
    is_shifted = False
    for sample, (start, stop) in zip(samples, pairwise(bounds)):
        if 0 in sample.shape:
            continue
        indices = to_host(sample)
        if indices.min() < start or indices.max() >= stop:
            return False
        is_shifted = is_shifted or start > 0
    return is_shifted


def _is_on_host(array: NativeArray) -> bool:
    backend = backend_of(array)
    return backend is not None and not backend.is_native([array])


def _first_length(value: Tree) -> int | None:
    """The length of an array or a list, or of the first one inside a container."""
    if backend_of(value):
        return value.shape[0] if len(value.shape) else None
    if isinstance(value, list):
        return len(value)
    for entry in (children(value) or {}).values():
        length = _first_length(entry)
        if length is not None:
            return length
    return None


def _count_samples(batch: Tree) -> int:
    """The batch size, where no field has sizes. A list at the root holds fields if its entries are of one length."""
    count = _first_length(batch)
    if isinstance(batch, list):
        lengths = set(map(_first_length, batch))
        if len(lengths) == 1 and None not in lengths:
            count = lengths.pop()
    if not count:
        raise BatchError("Cannot split this batch: it has no field with one entry a sample.")
    return count


def _to_rows(columns: dict[Hashable, Tree]) -> list[dict[Hashable, Tree]]:
    """A dict of columns as the list of dicts that it was made from."""
    return [dict(zip(columns, row)) for row in zip(*columns.values())]


def _to_uneven_lists(array: NativeArray, masks: Sequence[Array]) -> Tree:
    """Nested lists again, if the masks of one sample, outermost first, show that its lists were uneven."""
    innermost = masks[-1]
    if innermost.all():
        return array
    if innermost.ndim == 1:
        start = int(innermost.argmax())
        return array[start : start + int(innermost.sum())]
    inner_masks = [mask for mask in masks if mask.ndim > 1]
    rows = []
    for row in range(len(innermost)):
        if masks[0].ndim > 1 or masks[0][row]:
            rows.append(_to_uneven_lists(array[row], [mask[row] for mask in inner_masks]))
    return rows
