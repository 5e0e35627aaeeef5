"""Reading and writing at computed positions.

XLA's gather and scatter name the corner of a window. The rules take an index for every element, so each corner
becomes `corner + arange(size)` along an axis of its own:

    x[:, starts[i] : starts[i] + 3]        index [n, 3] for axis 1

Where the corner is a formula, as in `x[:, -3:]`, a slice does the same.
"""

from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from anybatch._exact import Dim, PaddingContent, Unsupported, respec, rules, traced
from anybatch.jax._exact._operations._shapes import (
    WHOLE,
    cast_to,
    index_range,
    narrowed,
    permuted,
    with_axes_at,
)
from anybatch.jax._exact._walk import OPERATIONS, Computed, Equation, Operand, register

_WRITING = {
    "scatter": "replace",
    "scatter-add": "add",
    "scatter-mul": "multiply",
    "scatter-min": "min",
    "scatter-max": "max",
}
_BOOL = np.dtype(bool)


class _WindowIndices:
    """An index tensor for some axes of `x`. Their axes are those of the corners, and then one for each window."""

    def __init__(
        self,
        builder: traced.Builder,
        x: Operand,
        corners: dict[int, Operand],
        outer: Sequence[Dim],
        windows: dict[int, Dim],
    ) -> None:
        self.axes = sorted(corners)
        self.shape = [*outer, *windows.values()]
        self.indices: list[Computed] = []
        self.in_range: list[Computed] = []
        """For each axis, whether the window lies within `x`. If not, it has been moved there."""
        rank = len(self.shape)
        dtype = builder.arrays.index_dtype
        for axis in self.axes:
            corner = cast_to(builder, corners[axis], dtype)
            corner = with_axes_at(builder, corner, range(corner.rank), rank)
            last = traced.Known(x.shape[axis] - windows.get(axis, 1), dtype)
            index = builder.pointwise("clamp", lambda at, most: jnp.clip(at, 0, most), [corner, last])
            self.in_range.append(builder.pointwise("eq", jnp.equal, [index, corner], _BOOL))
            if axis in windows:
                place = len(outer) + list(windows).index(axis)
                offsets = with_axes_at(builder, index_range(builder, windows[axis]), [place], rank)
                index = builder.pointwise("add", jnp.add, [index, offsets])
            self.indices.append(index)

    def all_in_range(self, builder: traced.Builder) -> Computed:
        return builder.pointwise("and", lambda *flags: reduce(jnp.logical_and, flags), self.in_range)


def _corners(
    builder: traced.Builder, indices: Operand, axes: Sequence[int], batching: dict[int, int]
) -> dict[int, Operand]:
    """For each indexed axis, its column of `indices`. An axis that is paired with one of theirs counts along it."""
    corners: dict[int, Operand] = {}
    outer = indices.rank - 1
    for column, axis in enumerate(axes):
        if isinstance(indices, traced.Known):
            corners[axis] = traced.Known(indices.numbers[..., column], indices.dtype)
        elif indices.shared:
            form = indices.shape[:-1], indices.dtype
            (corners[axis],) = builder.shared(lambda table, at=column: [table[..., at]], [indices], [form])
        else:
            corners[axis] = builder.apply(rules.read_slice, indices, [*[WHOLE] * outer, column])
    for axis, own in batching.items():
        corners[axis] = with_axes_at(builder, index_range(builder, indices.shape[own]), [own], outer)
    return corners


def _known_starts(
    equation: Equation, x: Operand, corners: dict[int, Operand], sizes: Sequence[Dim]
) -> list[Dim] | None:
    """The first position along each axis, if formulas say it. A window that would stick out is moved inside."""
    guards = equation.builder.guards
    starts: list[Dim] = [0] * x.rank
    for axis, corner in corners.items():
        if not isinstance(corner, traced.Known) or corner.rank:
            return None
        start = guards.larger(equation, corner.lengths()[0], 0)
        starts[axis] = guards.smaller(equation, start, x.shape[axis] - sizes[axis])
    return starts


def _read_windows(
    equation: Equation,
    x: Operand,
    corners: dict[int, Operand],
    outer: Sequence[Dim],
    sizes: Sequence[Dim],
    collapsed: Sequence[int],
) -> tuple[Computed, list[Hashable], _WindowIndices | None]:
    """The windows, and what each of their axes is: ("outer", n), or an axis of `x`. Axes in `collapsed` have size 1."""
    builder = equation.builder
    starts = None if outer else _known_starts(equation, x, corners, sizes)
    if starts is not None:
        window = narrowed(builder, x, starts, sizes)
        kept: list[Hashable] = [axis for axis in range(x.rank) if axis not in collapsed]
        if collapsed:
            window = builder.apply(rules.squeeze, window, collapsed)
        return window, kept, None
    for axis in collapsed:
        corners.setdefault(axis, traced.Known(0, builder.arrays.index_dtype))
    lengths = [x.shape[axis] if axis in corners else sizes[axis] for axis in range(x.rank)]
    x = narrowed(builder, x, [0] * x.rank, lengths)
    windows = {axis: sizes[axis] for axis in sorted(corners) if axis not in collapsed}
    window_indices = _WindowIndices(builder, x, corners, outer, windows)
    first = builder.apply(rules.expand, window_indices.indices[0], window_indices.shape)
    picked = builder.apply(
        rules.lookup, x, window_indices.axes, [first, *window_indices.indices[1:]], wraps=True
    )
    others: list[Hashable] = [axis for axis in range(x.rank) if axis not in corners]
    # As in NumPy, the indices' axes take the place of adjacent indexed axes, and otherwise come first.
    axes = window_indices.axes
    are_adjacent = axes[-1] - axes[0] == len(axes) - 1
    place = axes[0] if are_adjacent else 0
    own = [*[("outer", number) for number in range(len(outer))], *windows]
    return picked, [*others[:place], *own, *others[place:]], window_indices


def _axis_labels(rank: int, window_axes: Sequence[int], kept: Sequence[int]) -> list[Hashable]:
    """What each axis of a gather's result or a scatter's updates is."""
    of_operand = iter(kept)
    outer = iter(range(rank))
    return [next(of_operand) if axis in window_axes else ("outer", next(outer)) for axis in range(rank)]


@register(OPERATIONS, "dynamic_slice")
def dynamic_slice(equation: Equation, x: Operand, *starts: Operand) -> Computed:
    sizes = equation.walk.dims(equation.params["slice_sizes"])
    corners = {axis: start for axis, start in enumerate(starts) if sizes[axis] != x.shape[axis]}
    window, labels, _ = _read_windows(equation, x, corners, [], sizes, [])
    return permuted(equation.builder, window, [labels.index(axis) for axis in range(x.rank)])


@register(OPERATIONS, "gather")
def gather(equation: Equation, x: Operand, indices: Operand) -> Computed:
    builder = equation.builder
    params = equation.params
    numbers = params["dimension_numbers"]
    sizes = equation.walk.dims(params["slice_sizes"])
    batching = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
    corners = _corners(builder, indices, numbers.start_index_map, batching)
    collapsed = sorted([*numbers.collapsed_slice_dims, *batching])
    fills_out_of_range = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    if fills_out_of_range:
        corners = {axis: builder.tensor(corner) for axis, corner in corners.items()}
    if indices.rank > 1 and not corners and not collapsed:
        raise Unsupported
    window, labels, window_indices = _read_windows(equation, x, corners, indices.shape[:-1], sizes, collapsed)
    kept = [axis for axis in range(x.rank) if axis not in collapsed]
    wanted = _axis_labels(len(equation.shape), numbers.offset_dims, kept)
    if fills_out_of_range and window_indices is not None:
        own = [axis for axis, label in enumerate(labels) if label in corners or isinstance(label, tuple)]
        in_range = with_axes_at(builder, window_indices.all_in_range(builder), own, window.rank)
        fill = builder.constant(params["fill_value"], x.dtype)
        filled = builder.pointwise("where", jnp.where, [in_range, window, fill], x.dtype)
        if filled.category == "float" and np.isnan(params["fill_value"]):
            # NaN marks a faulty index, as it may a faulty input. It is not infinite on purpose, as a mask is.
            filled = builder.converted(
                filled, respec(filled.spec, padding=PaddingContent.ZEROS, bounded=window.spec.bounded)
            )
        window = filled
    return permuted(builder, window, [labels.index(label) for label in wanted])


def _write_windows(
    equation: Equation,
    x: Operand,
    corners: dict[int, Operand],
    updates: Operand,
    labels: list[Hashable],
    writing: Any,
    *,
    drops: bool,
) -> Computed:
    """`labels` says what each axis of the updates is. With `drops`, a window that sticks out is not written."""
    builder = equation.builder
    if not x.rank:
        line = _write_windows(
            equation, with_axes_at(builder, x, [], 1), {}, updates, labels, writing, drops=drops
        )
        return builder.apply(rules.squeeze, line, [0])
    sizes: list[Dim] = [updates.shape[labels.index(axis)] if axis in labels else 1 for axis in range(x.rank)]
    for axis, size in enumerate(sizes):
        if size != x.shape[axis] or axis not in labels:
            corners.setdefault(axis, traced.Known(0, builder.arrays.index_dtype))
    if not corners:
        corners[0] = traced.Known(0, builder.arrays.index_dtype)
    outer = [label for label in labels if isinstance(label, tuple)]
    windows = {axis: sizes[axis] for axis in sorted(corners) if axis in labels}
    window_indices = _WindowIndices(
        builder, x, corners, [updates.shape[labels.index(label)] for label in outer], windows
    )
    first = window_indices.indices[0]
    if drops:
        first = builder.pointwise(
            "where",
            lambda in_range, at: jnp.where(in_range, at, -1),
            [window_indices.all_in_range(builder), first],
            first.dtype,
        )
    first = builder.apply(rules.expand, first, window_indices.shape)
    others = [axis for axis in range(x.rank) if axis not in corners]
    updates = permuted(builder, updates, [labels.index(label) for label in (*outer, *windows, *others)])
    order = [*window_indices.axes, *others]
    indices = [first, *window_indices.indices[1:]]
    written = builder.apply(
        rules.put, permuted(builder, x, order), 0, indices, updates, writing, general=False
    )
    return permuted(builder, written, np.argsort(order).tolist())


@register(OPERATIONS, "dynamic_update_slice")
def dynamic_update_slice(equation: Equation, x: Operand, update: Operand, *starts: Operand) -> Computed:
    corners = {axis: start for axis, start in enumerate(starts) if update.shape[axis] != x.shape[axis]}
    return _write_windows(equation, x, corners, update, list(range(x.rank)), "replace", drops=False)


@register(OPERATIONS, *_WRITING)
def scatter(equation: Equation, x: Operand, indices: Operand, updates: Operand) -> Computed:
    numbers = equation.params["dimension_numbers"]
    # `x.at[i].apply(f)` is a scatter with a function of its own.
    if equation.name == "scatter" and equation.params["update_jaxpr"] is not None:
        raise Unsupported
    batching = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims))
    corners = _corners(equation.builder, indices, numbers.scatter_dims_to_operand_dims, batching)
    kept = [axis for axis in range(x.rank) if axis not in (*numbers.inserted_window_dims, *batching)]
    labels = _axis_labels(updates.rank, numbers.update_window_dims, kept)
    drops = equation.params["mode"] != lax.GatherScatterMode.CLIP
    return _write_windows(equation, x, corners, updates, labels, _WRITING[equation.name], drops=drops)
