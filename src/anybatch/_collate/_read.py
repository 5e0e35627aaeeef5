"""Reading a field's values as arrays of one dtype and rank."""

from collections.abc import Callable
from itertools import chain
from math import prod
from typing import Any

import numpy as np

from anybatch._backends import Backend, Shape, backend_of, get_backend
from anybatch._collate import _read_faults as faults
from anybatch._collate._column import COLOUR_MODES, Column
from anybatch._collate._containers import holds_objects, is_nan
from anybatch._collate._field import Field
from anybatch._collate._kinds import describe, kind_of, kinds_of
from anybatch._collate._layouts import Keep
from anybatch._collate._numbers import NotNumbers, flatten, refuse_rounding, to_array
from anybatch._core import Array, cast_exactly, decode_raw, dtype_kind, storage_dtype

_NUMPY = get_backend("numpy")


def read(field: Field) -> Column:
    """The field as a column. Raises NotNumbers for a list that holds something else."""
    values, kinds = field.values, kinds_of(field.values)
    if kinds == {"array"}:
        distinct = _one_per_dtype(values)
        if not any(map(holds_objects, distinct)) and not (field.written and _any_ragged(values)):
            return _from_arrays(field, values, distinct)
    if kinds == {"number"} and not (field.empty and all(map(is_nan, values))):
        return _from_numbers(field, values)
    if kinds - {"absent", "array", "number", "picture", "list", "tuple"}:
        raise faults.unbatchable(field, "it holds values that are not numeric")
    if kinds & {"array", "number"}:
        field.values = values = _as_lists_and_gaps(values)
        kinds = kinds_of(values)
    if "absent" in kinds:
        if field.empty is None:
            raise faults.absent(field)
        values = [[] if kind_of(value) == "absent" else value for value in values]
    if "picture" in kinds:
        return _from_pictures(field, values)
    if "array" in kinds and any(map(_has_uneven_rows, values)):
        return _from_lists(field, [list(value) for value in values])
    if kinds & {"array", "number"}:
        return _from_arrays(field, _as_arrays(field, values))
    return _from_frames(field, values) or _from_lists(field, values)


def _as_lists_and_gaps(values: list[Any]) -> list[Any]:
    """Arrays of objects as lists, and as None the NaN that pandas writes for a missing list."""
    sized = [value for value in values if not is_nan(value) and kind_of(value) != "absent"]
    nan_is_gap = all(kind_of(value) != "number" and getattr(value, "ndim", 1) for value in sized)
    nan_is_gap = nan_is_gap and (bool(sized) or all(map(is_nan, values)))
    plain: list[Any] = []
    for value in values:
        if holds_objects(value):
            plain.append(_listed(value))
        elif (rows := _ragged_rows(value)) is not None:
            plain.append(rows)
        else:
            plain.append(None if nan_is_gap and is_nan(value) else value)
    return plain


def _ragged_rows(value: Any) -> list[Any] | None:
    """A framework's ragged tensor as nested lists of its dense rows."""
    backend = backend_of(value)
    rows = backend.unnest(value) if backend else None
    if rows is None:
        return None
    return [row if (inner := _ragged_rows(row)) is None else inner for row in rows]


def _any_ragged(arrays: list[Any]) -> bool:
    one_of_each_type = {type(array): array for array in arrays}
    return any(_ragged_rows(array) is not None for array in one_of_each_type.values())


def _listed(objects: Array, depth: int = 0) -> list[Any]:
    entries = objects.tolist()
    return [_listed(entry, depth + 1) if holds_objects(entry) and depth < 8 else entry for entry in entries]


def _has_uneven_rows(value: Any) -> bool:
    """Hugging Face gives a sample as one array if its rows are of equal length, and else as a list of rows."""
    if kind_of(value) != "list" or not kinds_of(value) <= {"list", "array"}:
        return False
    return len({(len(row),) if kind_of(row) == "list" else tuple(row.shape[:1]) for row in value}) > 1


def _from_numbers(field: Field, numbers: list[Any]) -> Column:
    if field.layout.dtype and len(set(map(type, numbers))) > 1:
        numbers = [number.item() if isinstance(number, np.generic) else number for number in numbers]
    flat = _explained(field, to_array, numbers, lambda value: to_array([value]))
    return _from_flat(field, flat, numbers, [()] * len(numbers), numbers=True)


def _from_arrays(field: Field, arrays: list[Any], distinct: list[Any] | None = None) -> Column:
    """`distinct` has an array of each dtype that occurs, if the caller has found them."""
    backend = backend_of(arrays[0])
    assert backend is not None
    if len(set(map(type, arrays))) > 1 and len(set(map(backend_of, arrays))) > 1:
        seen = [f"{getattr(backend_of(array), 'name', '')} array" for array in arrays]
        advice = "Convert them to one library in the dataset."
        raise field.fault("its arrays come from different libraries", seen, advice, odd=True)
    if fault := backend.check(arrays):
        raise field.fault(*fault, f"Or keep them as they are:\n{field.fix(Keep())}")
    shapes = backend.shapes(arrays)
    if len(set(map(len, shapes))) > 1 or (shapes[0] == (0,) and _empty_shape(field)):
        arrays = _replace_empties(field, backend, arrays)
        shapes = backend.shapes(arrays)
        if len(set(map(len, shapes))) > 1:
            raise faults.ranks_differ(field, shapes)
    native, role = backend.is_native(arrays), backend.role(arrays[0]) or backend.role(arrays[-1])
    names = {backend.dtype_name(a) for a in distinct or _one_per_dtype(arrays)}
    if any(dtype_kind(name) not in "biufc" for name in names):
        raise faults.unbatchable(field, "its arrays are not numeric")
    dtype = field.layout.dtype or next(iter(names))
    column = Column(field, shapes, dtype, arrays, None, backend, backend.name, native, role)
    column.channel_axis = -3 if role == "image" else None
    if names != {dtype}:
        _convert(column, names)
    return column


def _one_per_dtype(arrays: list[Any]) -> list[Any]:
    dtypes = [array.dtype for array in arrays]
    return arrays[:1] if dtypes.count(dtypes[0]) == len(dtypes) else arrays


def _convert(column: Column, names: set[str]) -> None:
    field, backend, arrays = column.field, column.backend, column.arrays
    assert arrays is not None
    if field.layout.dtype is None:
        # An empty array has no value to lose, and `np.array([])` is float64 by accident.
        names = {
            backend.dtype_name(array) for array, shape in zip(arrays, column.shapes) if prod(shape)
        } or names
        if len(names) > 1:
            raise faults.dtypes_differ(column, names)
        column.dtype = names.pop()

    def convert(array: Any) -> Array:
        name, host = backend.dtype_name(array), backend.to_numpy(array)
        return host if name == column.dtype else cast_exactly(decode_raw(host, name), column.dtype)

    if column.native:
        # Only from floats to floats may a value change, so any other conversion is tried on the host first.
        if dtype_kind(column.dtype) != "f" or any(dtype_kind(name) != "f" for name in names):
            _explained(field, lambda all_: list(map(convert, all_)), arrays, convert)
        column.arrays = [backend.cast(array, column.dtype) for array in arrays]
        return

    column.arrays = _explained(field, lambda all_: list(map(convert, all_)), arrays, convert)
    column.backend = _NUMPY


def _empty_shape(field: Field) -> Shape | None:
    return field.empty or (field.hint.empty if field.hint else None)


def _replace_empties(field: Field, backend: Backend, arrays: list[Any]) -> list[Any]:
    """Give arrays made from `[]` the rank of the others."""
    shape = _empty_shape(field)
    if shape is None:
        return arrays
    return [backend.module.reshape(array, shape) if tuple(array.shape) == (0,) else array for array in arrays]


def _as_arrays(field: Field, values: list[Any]) -> list[Any]:
    """Numbers and lists among arrays, as arrays of the same library, dtype and device."""
    arrays = [value for value in values if kind_of(value) == "array"]
    if not arrays:
        raise faults.ranks_differ(
            field, [() if kind_of(value) == "number" else (len(value),) for value in values]
        )
    like = next((array for array in arrays if 0 not in array.shape), arrays[0])
    backend = backend_of(like)
    assert backend is not None
    dtype = field.layout.dtype or backend.dtype_name(like)

    def convert(value: Any) -> Any:
        if kind_of(value) == "array":
            return value
        flat, levels, _ = flatten([[value]])
        if any(len(set(lengths)) > 1 for lengths in levels):
            raise ValueError("a list among its arrays has rows of different lengths")
        refuse_rounding([value], flat, dtype)
        host = cast_exactly(flat, dtype).reshape([lengths[0] for lengths in levels[1:]])
        if host.shape == (0,) and len(like.shape) == 2 and not _empty_shape(field):
            host = host.reshape(0, like.shape[1])  # A list of no rows.
        array = backend.from_numpy(host, dtype)
        return backend.beside(array, like) if backend.is_native([like]) else array

    return _explained(field, lambda all_: list(map(convert, all_)), values, convert)  # type: ignore[no-any-return]


def _from_pictures(field: Field, values: list[Any]) -> Column:
    modes = {value.mode for value in values if kind_of(value) == "picture"}
    if len(modes) > 1:
        seen = [f"PIL image in mode {v.mode}" if kind_of(v) == "picture" else describe(v) for v in values]
        raise faults.modes_differ(field, seen, modes)
    arrays = [np.asarray(value) if kind_of(value) == "picture" else value for value in values]
    column = _from_arrays(field, _as_arrays(field, arrays))
    column.framework = None
    if modes <= COLOUR_MODES:
        column.role, column.channel_axis = "image", -1
    return column


def _from_frames(field: Field, clips: list[Any]) -> Column | None:
    """Lists of images, as decoders give them. Read as nested lists, each pixel would cost a Python object."""
    if kind_of(next((clip[0] for clip in clips if clip), None)) not in ("array", "picture"):
        return None
    frames = list(chain.from_iterable(clips))
    kinds = kinds_of(frames)
    if kinds == {"picture"}:
        modes = [" and ".join(sorted({frame.mode for frame in clip})) for clip in clips]
        if len(used := {frame.mode for frame in frames}) > 1:
            raise faults.modes_differ(field, [f"PIL images in mode {mode}" for mode in modes], used)
        arrays = [[np.asarray(frame) for frame in clip] for clip in clips]
        column = _from_frames(field, arrays) or _from_lists(field, arrays)
        column.role = "image" if frames[0].mode in COLOUR_MODES else None
        return column
    backend = backend_of(frames[0])
    if backend is None or not all(clips) or len(set(map(type, frames))) > 1 or len(frames[0].shape) < 2:
        return None
    if backend.check(frames) or backend.is_native(frames) or len(_one_per_dtype(frames)) > 1:
        return None
    dtype = backend.dtype_name(frames[0])
    if dtype_kind(dtype) not in "biufc" or dtype == "bfloat16" or len({len(f.shape) for f in frames}) > 1:
        return None
    if any(len(set(backend.shapes(clip))) > 1 for clip in clips):
        return None
    column = _from_arrays(field, [np.stack(backend.to_numpy_all(list(clip))) for clip in clips])
    column.framework = backend.name
    return column


def _from_lists(field: Field, lists: list[Any]) -> Column:
    flat, levels, backend = _explained(field, flatten, lists, lambda value: flatten([value]))
    shapes: list[Shape] = [(length,) for length in levels[0]] if len(levels) == 1 else _bounds(levels)
    if (empty := _empty_shape(field)) and (len(empty) == len(levels) or not any(levels[0])):
        shapes = [shape if shape[0] else empty for shape in shapes]
    if not flat.size and field.hint and field.hint.dtype:
        column = Column(field, shapes, field.layout.dtype or field.hint.dtype, framework=field.hint.framework)
        column.flat = np.zeros(0, storage_dtype(column.dtype))
        return column
    column = _from_flat(field, flat, lists, shapes)
    column.framework = backend.name if backend else None
    if len(levels) > 1 and any(_is_jagged(lengths, column.shapes, at) for at, lengths in enumerate(levels)):
        column.levels = levels
    return column


def _is_jagged(lengths: list[int], shapes: list[Shape], level: int) -> bool:
    return sum(lengths) != sum(prod(shape[: level + 1]) for shape in shapes)


def _bounds(levels: list[list[int]]) -> list[Shape]:
    """The smallest box around each sample. Below an empty list, it takes the length that all others share."""
    count = len(levels[0])
    owners, bounds = np.arange(count), []
    for lengths in levels:
        longest = np.full(count, lengths[0] if len(set(lengths)) == 1 else 0)
        np.maximum.at(longest, owners, lengths)
        bounds.append(longest.tolist())
        if lengths is not levels[-1]:
            owners = np.repeat(owners, lengths)
    return list(zip(*bounds))


def _from_flat(
    field: Field, flat: Array, values: list[Any], shapes: list[Shape], *, numbers: bool = False
) -> Column:
    """`flat` has the numbers of all `values`, which are a list or a number for each sample."""
    own = _NUMPY.dtype_name(flat)
    # Whole numbers in one batch must not change the dtype of a field that holds floats in others.
    floats = own == "int64" and field.hint is not None and field.hint.dtype == "float64"
    dtype = field.layout.dtype or ("float64" if floats and np.abs(flat).max() <= 2**53 else own)

    def convert(some: list[Any], their_numbers: Array) -> Array:
        refuse_rounding(some, their_numbers, dtype)
        return cast_exactly(their_numbers, dtype)

    if dtype != own:
        lists = [[number] for number in values] if numbers else values
        flat = _explained(
            field, lambda all_: convert(all_, flat), lists, lambda one: convert([one], flatten([one])[0])
        )
    return Column(field, shapes, dtype, flat=flat, numbers=numbers)


def _explained(
    field: Field, whole: Callable[[Any], Any], values: list[Any], one: Callable[[Any], Any]
) -> Any:
    """`whole(values)`; if that would change a value, the error that names the samples to blame."""
    try:
        return whole(values)
    except ValueError as error:
        seen = [_complaint(one, value) for value in values]
        seen = seen if any(seen) else [_brief(value) for value in field.values]
        advice = f"Mend those values in the dataset, or keep the field as it is:\n{field.fix(Keep())}"
        raise field.fault(str(error), seen, advice, odd=True) from error


def _complaint(convert: Callable[[Any], Any], value: Any) -> str:
    try:
        convert(value)
    except ValueError as error:
        return str(error)
    except (NotNumbers, TypeError):
        pass
    return ""


def _brief(value: Any) -> str:
    return f"{type(value).__name__} {value}" if kind_of(value) == "number" else describe(value)
