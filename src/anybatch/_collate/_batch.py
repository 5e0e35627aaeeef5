"""One batch, from reading its fields to handing it over. Every check comes before the first allocation."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from anybatch._backends import Backend, backend_of, get_backend
from anybatch._collate._advice import pad_fix
from anybatch._collate._column import Column
from anybatch._collate._context import Allocator, Unsendable
from anybatch._collate._field import MISSING, Field, SampleOrigin
from anybatch._collate._fill import Filling
from anybatch._collate._kinds import describe
from anybatch._collate._layouts import Drop, Keep, Nested, Pack, Pad, Stack
from anybatch._collate._numbers import NotNumbers
from anybatch._collate._output import Output, check_memory, ready
from anybatch._collate._pack import plan_pack, prepare
from anybatch._collate._pad import plan_pad
from anybatch._collate._read import read
from anybatch._collate._read_faults import not_numbers
from anybatch._collate._rules import Rules
from anybatch._collate._shape_checks import run_checks
from anybatch._collate._size_keys import (
    DROPPED_BEFORE,
    LEFT_PADDING,
    PACKED_ROW,
    AddedTable,
    FieldAxes,
    added_tables,
)
from anybatch._collate._target import choose_entry
from anybatch._collate._walk import Branch, Walk
from anybatch._core import (
    Array,
    BatchError,
    BatchWarning,
    Path,
    dtype_kind,
    format_path,
    rebuild,
    storage_dtype,
)


class Batch:
    """The fields of some samples, read and checked."""

    def __init__(
        self, samples: list[Any], rules: Rules, origin: SampleOrigin, *, fillers: bool = True
    ) -> None:
        self.count = self.rows = len(samples)
        self.fillers = fillers
        """Whether filler rows complete a static shape's batch size."""
        self.first_sample = samples[0]
        self.origin = origin
        self.walk = Walk(samples, rules, origin)
        self.columns: list[Column] = []
        self.kept: list[Field] = []
        self.only: Path | None = None
        """The one field to batch, if the others are there just to judge it by."""
        self._outputs: dict[Path, list[Output]] = {}
        self._packed_rows: list[int] = []
        for field in self.walk.fields:
            if not isinstance(field.layout, (Keep, Drop)):
                given = field.values
                try:
                    self.columns.append(read(field))
                except NotNumbers:
                    if rules.layout(field.path) or (field.hint and field.hint.dtype):
                        raise not_numbers(field) from None
                    field.layout, field.values = Keep(), given
            if isinstance(field.layout, Keep):
                self.kept.append(field)

    def plan(self, fill: Any, *, real: bool, with_sizes: bool, limit_memory: bool = True) -> None:
        """Decide the shape and dtype of every output."""
        ruled = bool(self.walk.rules.layouts)
        entry, rows = choose_entry(self.columns, self.rows) if ruled else (None, self.rows)
        if self.fillers:
            self.rows = rows
        self._packed_rows = placed = prepare(self.columns) if ruled else []
        self._check_shapes()
        filling = Filling(fill, self.rows, real, self.columns)
        if self.only is not None:
            self.columns = [column for column in self.columns if column.field.path == self.only]
            self.kept = []
        for column in self.columns:
            packed = isinstance(column.field.layout, (Pack, Nested))
            outputs = plan_pack(column, filling, placed) if packed else plan_pad(column, filling, entry)
            self._outputs[column.field.path] = outputs
        if limit_memory:
            check_memory([output for outputs in self._outputs.values() for output in outputs])
        marked = with_sizes or any(column.field.layout._siblings for column in self.columns)
        if not real and (self.origin.fillers or (self.rows > self.count and not marked)):
            message = (
                'This batch has filler rows, and nothing marks them. Pass real="real" to get a flag a row.'
            )
            warnings.warn(message, BatchWarning, stacklevel=4)

    def write(
        self,
        allocator: Allocator,
        framework: str | None,
        extras: Mapping[str, Any],
        *,
        real: str | None,
        with_sizes: bool,
    ) -> Any:
        """Allocate and write the batch. `extras` are small NumPy arrays to store at its root."""
        backend = get_backend(allocator.framework or framework or self._framework())
        if real:
            extras = {
                real: np.array([not r for r in self._repeats()] + [False] * (self.rows - self.count)),
                **extras,
            }
        added = {name: ready(None, array) for name, array in extras.items()}
        sizes = self._sizes() if with_sizes else {}
        outputs = [o for group in self._outputs.values() for o in group] + [*added.values(), *sizes.values()]
        lists = {field.path: self._kept(field, allocator) for field in self.kept}
        buffers = iter(
            allocator.allocate([(o.shape, storage_dtype(o.dtype)) for o in outputs if not o.native])
        )
        arrays = {id(output): _finish(output, buffers, backend, allocator) for output in outputs}
        values: dict[Path, list[Any]] = {path: [kept] for path, kept in lists.items()}
        for column in self.columns:
            group = [arrays[id(output)] for output in self._outputs[column.field.path]]
            values[column.field.path] = _beside(column, group, backend)
        if self.only is not None:
            return values[self.only][0]
        batch = assemble(self.walk.root, values, {name: arrays[id(o)] for name, o in added.items()})
        return (batch, {path: arrays[id(output)] for path, output in sizes.items()}) if with_sizes else batch

    def _check_shapes(self) -> None:
        """Refuse faulty samples. Where nothing at all is padded, nothing would hide them."""
        padded = [column for column in self.columns if isinstance(column.field.layout, (Pad, Stack))]
        if any(map(_gets_padding, padded)):
            for column in padded:
                if column.rank and self.only in (None, column.field.path):
                    run_checks(column, self.columns)

    def _repeats(self) -> list[bool]:
        return [position in self.origin.fillers for position in self.origin.positions]

    def _framework(self) -> str:
        """The one library besides NumPy that the samples use."""
        used = {column.framework: column.field for column in self.columns}
        for field in self.kept:
            if backend := backend_of(field.values[0]):
                used.setdefault(backend.name, field)
        names = [name for name in used if name not in (None, "numpy")]
        if len(names) > 1:
            listed = " and ".join(f"{format_path(used[name].path)!r} is from {name}" for name in names)
            raise BatchError(
                f'The samples mix libraries: {listed}. Choose one:\n  Collate(framework="{names[0]}")'
            )
        return str(names[0]) if names else "numpy"

    def _sizes(self) -> dict[Any, Output]:
        shapes: dict[Path, Array] = {}
        sized: dict[Path, FieldAxes] = {}
        for column in self.columns:
            field = column.field
            if not isinstance(field.layout, Stack) and not (
                column.numbers and not self.walk.rules.layout(field.path)
            ):
                table = np.zeros((self.rows, len(column.shapes[0])), np.int64)
                table[: self.count] = column.shapes
                shapes[field.path] = table
                sized[field.path] = FieldAxes(table.shape[1], column.declared_axes())
        tables = dict(shapes)
        if self.walk.rules.layouts:
            for added in added_tables(self.walk.root, sized):
                tables[added.path] = self._added_table(added, shapes[added.field])
        return {format_path(path): ready(None, table) for path, table in tables.items()}

    def _added_table(self, added: AddedTable, shapes: Array) -> Array:
        if added.kind == DROPPED_BEFORE:
            return np.full((self.rows, 1), added.dropped, np.int64)
        if added.kind == PACKED_ROW:
            fillers = [-1] * (self.rows - self.count)
            return np.array(self._packed_rows + fillers, np.int64)[:, None]
        if added.kind == LEFT_PADDING:
            padded = self._outputs[added.field][0].shape[1:]
            shapes = np.array(padded, np.int64) - shapes
        return shapes[:, list(added.axes)]

    def _kept(self, field: Field, allocator: Allocator) -> list[Any]:
        values = [None if value is MISSING else value for value in field.values]
        try:
            return allocator.keep(values + [None] * (self.rows - self.count))
        except Unsendable as error:
            seen = [
                f"{describe(value)}: {error.reasons[at]}" if at in error.reasons else ""
                for at, value in enumerate(values)
            ]
            advice = f"Store plain data in it, or leave it out:\n{field.fix(Drop())}"
            raise field.fault("it cannot be pickled, so it cannot leave the worker", seen, advice) from error


def _gets_padding(column: Column) -> bool:
    layout, shapes = column.field.layout, column.shapes
    if shapes[0] != shapes[-1] or shapes.count(shapes[0]) < len(shapes) or column.levels:
        return True
    return isinstance(layout, Pad) and (layout.multiple_of is not None or layout.shapes is not None)


def _finish(output: Output, buffers: Any, backend: Backend, allocator: Allocator) -> Any:
    column = output.column
    if output.native:
        assert column is not None
        if column.backend is not backend:
            problem = f"converting it to {backend.name} would lose its device or its gradient"
            raise column.field.fault(problem, advice="Detach it and move it to the CPU in the dataset.")
        array = output.write(None)
        if not allocator.carries_gradients and backend.has_gradient(array):
            advice = "Return tensor.detach() from the dataset, or load with num_workers=0."
            raise column.field.fault("its gradient cannot leave a worker process", advice=advice)
        return array
    buffer = next(buffers)
    output.write(buffer)
    try:
        return allocator.export(buffer, output.dtype, backend)
    except BatchError:
        raise
    except ValueError as error:
        if column is None:
            raise
        raise column.field.fault(str(error), column.seen(), _other_dtype(column, backend)) from error


def _other_dtype(column: Column, backend: Backend) -> str:
    """Advice for a field whose values the framework cannot hold. Integers never become floats."""
    dtype = {"u": "int64", "f": "float32", "c": "complex64"}.get(dtype_kind(column.dtype))
    if dtype is None or dtype == column.dtype:
        return f"Or keep the field as it is:\n{column.field.fix(Keep())}"
    return f"Give it a dtype that {backend.name} has:\n{pad_fix(column, dtype=dtype)}"


def _beside(column: Column, group: list[Any], backend: Backend) -> list[Any]:
    """A field's value and then its siblings, all on one device."""
    if column.native:
        group[1:] = [backend.beside(sibling, group[0]) for sibling in group[1:]]
    layout = column.field.layout
    if not isinstance(layout, Nested):
        return group
    axis = layout.axis % len(column.shapes[0])
    try:
        return [backend.nested(group[0], group[1], axis, [shape[axis] for shape in column.shapes])]
    except ValueError as error:
        advice = (
            f'Ask for framework="torch", or pack it:\n{column.field.fix(Pack(axis=axis, offsets="offsets"))}'
        )
        raise column.field.fault(str(error), advice=advice) from error


def assemble(node: Branch | Field, values: dict[Path, list[Any]], extras: dict[str, Any]) -> Any:
    """The structure of the samples around the batched fields. Siblings follow the fields of their container."""
    if isinstance(node, Field):
        whole = [*values.get(node.path, [None]), *extras.values()]
        return tuple(whole) if len(whole) > 1 else whole[0]
    items: dict[Hashable, Any] = {}
    siblings: list[tuple[str, Any]] = []
    for key, child in node.children.items():
        if isinstance(child, Branch):
            items[key] = assemble(child, values, {})
        elif child.path in values:
            items[key], *others = values[child.path]
            siblings += zip(child.layout._siblings, others)
    for name, value in (*siblings, *extras.items()):
        if name in items:
            message = f"The name {name!r} is already a key of the batch. Choose another for what is added."
            if isinstance(own := node.children.get(name), Field):
                message += f"\nOr replace the samples' own, by adding this layout:\n{own.fix(Drop())}"
            raise BatchError(message)
        items[name] = value
    return rebuild(node.like, items)
