"""One batch on its way through the pipeline.

    Batch(samples, ...)   finds the structure, and reads each field as a column           steps 1 and 2
    batch.plan(...)       checks the shapes, and decides the shape and dtype of each array   steps 3 and 4
    batch.write(...)      allocates, copies, and builds the containers                    step 5

Samples are checked before anything is allocated. Loaders use the first two calls alone to measure or try samples.
"""

import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np

from anybatch._backends import Backend, NativeArray, backend_of, get_backend
from anybatch._collate import _errors as errors
from anybatch._collate._field import Column, Field, SampleOrigin
from anybatch._collate._fixes import pad_fix
from anybatch._collate._layouts import Drop, Keep, Nested, Pack, Pad, Stack
from anybatch._collate._pack import lift_capacities, plan_pack, prepare_packing, to_nested
from anybatch._collate._pad import FillContext, plan_pad
from anybatch._collate._read import read_column
from anybatch._collate._rules import LayoutRules
from anybatch._collate._shape_checks import check_shapes
from anybatch._collate._size_tables import (
    DROPPED_BEFORE,
    LEFT_PADDING,
    PACKED_ROW,
    ExtraSizeTable,
    SampleAxes,
    extra_size_tables,
)
from anybatch._collate._static_shapes import choose_sampler_entry
from anybatch._collate._structure import ContainerNode, SampleStructure
from anybatch._collate._values import MISSING, NotNumbers, describe_value, kind_of
from anybatch._collate._write import Allocator, PlannedArray, UnpicklableValues, check_memory, plan_copy
from anybatch._core import (
    Array,
    BatchError,
    BatchWarning,
    Path,
    Tree,
    dtype_kind,
    format_path,
    rebuild,
    storage_dtype,
)

_WIDEST_COMMON_DTYPES = {"u": "int64", "f": "float32", "c": "complex64"}


class Batch:
    """The fields of some samples, read and ready to be planned and written.

    Attributes:
        count: The number of samples.
        rows: The batch size. It is larger than `count` if filler rows complete a static batch size.
        fillers: Whether filler rows may be added.
        columns: The fields that become arrays.
        kept: The fields that become lists.
        only: If set, the one field to batch. The others then serve only to check it.
    """

    def __init__(
        self, samples: list[Tree], rules: LayoutRules, origin: SampleOrigin, *, fillers: bool = True
    ) -> None:
        self.count = len(samples)
        self.rows = len(samples)
        self.first_sample = samples[0]
        self.origin = origin
        self.structure = SampleStructure(samples, rules, origin)
        self.columns: list[Column] = []
        self.kept: list[Field] = []
        self.only: Path | None = None
        self._rules = rules
        self.fillers = fillers
        self._planned: dict[Path, list[PlannedArray]] = {}
        self._packed_rows: list[int] = []
        for field in self.structure.fields:
            if not isinstance(field.layout, (Keep, Drop)):
                original_values = field.values
                try:
                    self.columns.append(read_column(field))
                except NotNumbers:
                    if rules.layout(field.path) or (field.hint and field.hint.dtype):
                        problem = "its lists do not hold numbers alone, all at one depth"
                        raise errors.not_numeric(field, problem) from None
                    # The default layout was chosen from the first entries of the lists.
                    field.layout = Keep()
                    field.values = original_values
            if isinstance(field.layout, Keep):
                self.kept.append(field)

    def require_dtypes(self) -> None:
        """Raise if a field is empty in all samples and its layout gives no dtype. For a collator with no hints."""
        for field in self.structure.fields:
            if not all(map(_is_absent_or_empty_list, field.values)):
                continue
            layout = self._rules.layout(field.path)
            if layout is None:
                if any(kind_of(value) == "list" for value in field.values):
                    raise errors.unknown_dtype(field, Pad())
            elif not isinstance(layout, (Keep, Drop)) and getattr(layout, "dtype", None) is None:
                raise errors.unknown_dtype(field, layout)

    def plan(
        self,
        fill: float | Sequence[float] | str | None,
        *,
        real: bool,
        with_sizes: bool,
        trial: bool = False,
    ) -> None:
        """Decide the shape and dtype of every array.

        Args:
            real: Whether the batch will flag its real rows.
            trial: The samples are only being tried, and will not be one batch. So they need not fit the memory,
                a static batch size or a packed length together.
        """
        sampler_entry = None
        if self._rules.layouts:
            sampler_entry, static_rows = choose_sampler_entry(self.columns, 1 if trial else self.rows)
            if self.fillers:
                self.rows = max(self.rows, static_rows)
            if trial:
                lift_capacities(self.columns)
            self._packed_rows = prepare_packing(self.columns)
        self._check_shapes()

        filling = FillContext(fill, self.rows, real, self.columns)
        if self.only is not None:
            self.columns = [column for column in self.columns if column.field.path == self.only]
            self.kept = []
        for column in self.columns:
            field = column.field
            if isinstance(field.layout, (Pad, Stack)):
                self._planned[field.path] = plan_pad(column, filling, sampler_entry)
            elif isinstance(field.layout, (Pack, Nested)):
                self._planned[field.path] = plan_pack(column, filling, self._packed_rows)
            else:
                raise NotImplementedError(f"Batch.plan has no branch for the layout {field.layout!r}.")
        if not trial:
            check_memory(list(chain.from_iterable(self._planned.values())))
        if not real and self._has_unmarked_fillers(with_sizes):
            message = (
                'This batch has filler rows, and nothing marks them. Pass real="real" to get a flag a row.'
            )
            warnings.warn(message, BatchWarning, stacklevel=4)

    def _check_shapes(self) -> None:
        """Refuse faulty samples. If no field at all is padded, nothing would hide them."""
        padded = [column for column in self.columns if isinstance(column.field.layout, (Pad, Stack))]
        if any(map(_gets_padding, padded)):
            for column in padded:
                if column.rank and self.only in (None, column.field.path):
                    check_shapes(column, self.columns)

    def _has_unmarked_fillers(self, with_sizes: bool) -> bool:
        if self.origin.fillers:
            return True  # A repeated sample has ordinary sizes and masks.
        if self.rows == self.count or with_sizes:
            return False
        return not any(column.field.layout._siblings for column in self.columns)

    def write(
        self,
        allocator: Allocator,
        framework: str | None,
        extras: Mapping[str, Array],
        *,
        real: str | None,
        with_sizes: bool,
    ) -> Tree:
        """Allocate and write the batch. `extras` are small arrays to store at its root, after the flag `real`."""
        backend = get_backend(allocator.framework or framework or self._framework_of_samples())
        if real:
            extras = {real: self._real_flags(), **extras}
        planned_extras = {name: plan_copy(None, array) for name, array in extras.items()}
        planned_sizes = self._plan_sizes() if with_sizes else {}
        values = {field.path: [self._kept_list(field, allocator)] for field in self.kept}

        planned = [
            *chain.from_iterable(self._planned.values()),
            *planned_extras.values(),
            *planned_sizes.values(),
        ]
        arrays = _write_arrays(planned, backend, allocator)
        # `arrays` is an iterator, which the rest of this method consumes in the order of `planned`.
        for column in self.columns:
            group = [next(arrays) for _ in self._planned[column.field.path]]
            values[column.field.path] = _finish_field(column, group, backend)
        if self.only is not None:
            return values[self.only][0]
        batch = assemble_batch(self.structure.root, values, dict(zip(planned_extras, arrays)))
        if with_sizes:
            return batch, dict(zip(planned_sizes, arrays))
        return batch

    def _real_flags(self) -> Array:
        is_real = [position not in self.origin.fillers for position in self.origin.positions]
        return np.array(is_real + [False] * (self.rows - self.count))

    def _framework_of_samples(self) -> str:
        """The one library besides NumPy that the samples use, or NumPy."""
        field_by_framework = {}
        for column in self.columns:
            if column.framework not in (None, "numpy"):
                field_by_framework[str(column.framework)] = column.field
        for field in self.kept:
            backend = backend_of(field.values[0])
            if backend and backend.name != "numpy":
                field_by_framework.setdefault(backend.name, field)
        names = list(field_by_framework)
        if len(names) > 1:
            uses = [
                f"{format_path(field.path)!r} is from {name}" for name, field in field_by_framework.items()
            ]
            raise BatchError(
                f'The samples mix libraries: {" and ".join(uses)}. Choose one:\n  Collate(framework="{names[0]}")'
            )
        return names[0] if names else "numpy"

    def _plan_sizes(self) -> dict[str | Path, PlannedArray]:
        """The tables of `sizes`, by the key that the user sees. `_size_tables.py` describes them."""
        shape_tables: dict[Path, Array] = {}
        axes: dict[Path, SampleAxes] = {}
        for column in self.columns:
            field = column.field
            is_plain_number = column.numbers and not self._rules.layout(field.path)
            if is_plain_number or isinstance(field.layout, Stack):
                continue
            table = np.zeros((self.rows, len(column.shapes[0])), np.int64)
            table[: self.count] = column.shapes
            shape_tables[field.path] = table
            axes[field.path] = SampleAxes(table.shape[1], column.declared_axes())
        tables = dict(shape_tables)
        if self._rules.layouts:
            for extra in extra_size_tables(self.structure.root, axes):
                tables[extra.path] = self._compute_table(extra, shape_tables[extra.field])
        return {format_path(path): plan_copy(None, table) for path, table in tables.items()}

    def _compute_table(self, extra: ExtraSizeTable, shapes: Array) -> Array:
        if extra.kind == DROPPED_BEFORE:
            return np.full((self.rows, 1), extra.dropped, np.int64)
        if extra.kind == PACKED_ROW:
            filler_rows = [-1] * (self.rows - self.count)
            return np.array(self._packed_rows + filler_rows, np.int64)[:, None]
        if extra.kind == LEFT_PADDING:
            padded_shape = self._planned[extra.field][0].shape[1:]
            shapes = np.array(padded_shape, np.int64) - shapes
        return shapes[:, list(extra.axes)]

    def _kept_list(self, field: Field, allocator: Allocator) -> list[Tree]:
        values = [None if value is MISSING else value for value in field.values]
        try:
            return allocator.keep(values + [None] * (self.rows - self.count))
        except UnpicklableValues as error:
            descriptions = [""] * len(values)
            for item, value in enumerate(values):
                if item in error.reasons:
                    descriptions[item] = f"{describe_value(value)}: {error.reasons[item]}"
            problem = "it cannot be pickled, so it cannot leave the worker"
            advice = f"Store plain data in it, or leave it out:\n{field.fix(Drop())}"
            raise field.error(problem, descriptions, advice) from error


def _is_absent_or_empty_list(value: object) -> bool:
    return kind_of(value) == "absent" or (isinstance(value, list) and not value)


def _gets_padding(column: Column) -> bool:
    shapes = column.shapes
    if shapes[0] != shapes[-1] or shapes.count(shapes[0]) < len(shapes) or column.levels:
        return True
    layout = column.field.layout
    return isinstance(layout, Pad) and (layout.multiple_of is not None or layout.shapes is not None)


def _write_arrays(
    planned: list[PlannedArray], backend: Backend, allocator: Allocator
) -> Iterator[NativeArray]:
    """Allocate and write all arrays, in the library of `backend`."""
    specs = [(plan.shape, storage_dtype(plan.dtype)) for plan in planned if not plan.native]
    buffers = iter(allocator.allocate(specs))
    arrays = []
    for plan in planned:
        if plan.native:
            arrays.append(_write_native(plan, backend, allocator))
            continue
        buffer = next(buffers)
        plan.write(buffer)
        try:
            arrays.append(allocator.export(buffer, plan.dtype, backend))
        except BatchError:
            raise
        except ValueError as error:
            if plan.column is None:
                raise
            raise _unsupported_dtype(plan.column, backend, str(error)) from error
    return iter(arrays)


def _write_native(plan: PlannedArray, backend: Backend, allocator: Allocator) -> NativeArray:
    assert plan.column is not None
    field = plan.column.field
    if plan.column.backend is not backend:
        problem = f"converting it to {backend.name} would lose its device or its gradient"
        raise field.error(problem, advice="Detach it and move it to the CPU in the dataset.")
    array = plan.write()
    if not allocator.carries_gradients and backend.has_gradient(array):
        advice = "Return tensor.detach() from the dataset, or load with num_workers=0."
        raise field.error("its gradient cannot leave a worker process", advice=advice)
    return array


def _unsupported_dtype(column: Column, backend: Backend, problem: str) -> BatchError:
    """The error for values that the framework cannot hold. It never suggests floats for integers."""
    dtype = _WIDEST_COMMON_DTYPES.get(dtype_kind(column.dtype))
    if dtype is None or dtype == column.dtype:
        advice = f"Or keep the field as it is:\n{column.field.fix(Keep())}"
    else:
        advice = f"Give it a dtype that {backend.name} has:\n{pad_fix(column, dtype=dtype)}"
    return column.field.error(problem, column.descriptions(), advice)


def _finish_field(column: Column, arrays: list[NativeArray], backend: Backend) -> list[NativeArray]:
    """A field's value and then its siblings, all on one device."""
    if column.native:
        arrays[1:] = [backend.to_device_of(sibling, arrays[0]) for sibling in arrays[1:]]
    if isinstance(column.field.layout, Nested):
        values, offsets = arrays
        return [to_nested(column, values, offsets, backend)]
    return arrays


def assemble_batch(
    node: ContainerNode | Field, values: Mapping[Path, Sequence[Tree]], extras: Mapping[str, Tree]
) -> Tree:
    """Build the samples' containers around the batched fields.

    Args:
        values: For each field that is not dropped, its value and then its siblings, such as masks.
        extras: What to add to this container, after its fields and their siblings.
    """
    if isinstance(node, Field):
        # The sample is one bare value, so it needs a tuple if anything goes beside it.
        entries = [*values.get(node.path, [None]), *extras.values()]
        return tuple(entries) if len(entries) > 1 else entries[0]
    items: dict[Hashable, Tree] = {}
    additions: list[tuple[str, Tree]] = []
    for key, child in node.children.items():
        if isinstance(child, ContainerNode):
            items[key] = assemble_batch(child, values, {})
        elif child.path in values:
            items[key], *siblings = values[child.path]
            if siblings:
                additions += zip(child.layout._siblings, siblings)
    additions += extras.items()
    for name, value in additions:
        if name in items:
            raise _key_is_taken(name, node.children.get(name))
        items[name] = value
    return rebuild(node.like, items)


def _key_is_taken(name: str, owner: ContainerNode | Field | None) -> BatchError:
    message = f"The name {name!r} is already a key of the batch. Choose another for what is added."
    if isinstance(owner, Field):
        message += f"\nOr replace the samples' own, by adding this layout:\n{owner.fix(Drop())}"
    return BatchError(message)
