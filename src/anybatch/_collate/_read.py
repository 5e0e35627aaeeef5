"""Step 2: reading a field's values as a `Column`, which has one dtype and one rank.

A field may arrive as arrays of any library, numbers, nested lists, PIL images, lists of frames, or a mixture:

    [tensor(3, 4), tensor(5, 4)]    arrays, which are not copied here
    [tensor(3, 4), []]              the list becomes a tensor (0, 4) like its neighbour
    [[5], [6, 7]]                   one flat array [5, 6, 7], with the shapes (1,) and (2,)

No value changes on the way, except that floats may round under `dtype=`. Anything else raises, and the error
names the samples that caused it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from math import prod

import numpy as np

from anybatch._backends import Backend, NativeArray, Shape, backend_of
from anybatch._collate import _errors as errors
from anybatch._collate._field import MAX_LIST_DEPTH, NUMPY_BACKEND, Column, Field
from anybatch._collate._layouts import Keep
from anybatch._collate._values import (
    COLOUR_MODES,
    MAX_EXACT_INTEGER,
    NUMERIC_KINDS,
    NotNumbers,
    describe_value,
    flatten_lists,
    is_nan,
    is_object_array,
    kind_of,
    kinds_of,
    numbers_to_array,
    refuse_rounding,
)
from anybatch._core import Array, BatchError, Tree, cast_exactly, decode_raw, dtype_kind, storage_dtype

_READABLE_KINDS = frozenset({"absent", "array", "number", "picture", "list", "tuple"})


def read_column(field: Field) -> Column:
    """The field as a column. Raises NotNumbers for a list that holds something else."""
    values = field.values
    kinds = kinds_of(values)
    if kinds == {"array"}:
        dtype_examples = _dtype_examples(values)
        holds_lists = any(map(is_object_array, dtype_examples)) or (field.written and _any_ragged(values))
        if not holds_lists:
            return _from_arrays(field, values, dtype_examples)
    if kinds == {"number"} and not (field.empty and all(map(is_nan, values))):
        return _from_numbers(field, values)
    if not kinds <= _READABLE_KINDS:
        raise errors.not_numeric(field, "it holds values that are not numeric")

    if kinds & {"array", "number"}:
        values = field.values = _as_lists_and_gaps(values)
        kinds = kinds_of(values)
    if "absent" in kinds:
        if field.empty is None:
            raise errors.absent_in_some(field)
        values = [[] if kind_of(value) == "absent" else value for value in values]
    if "picture" in kinds:
        return _from_pictures(field, values)
    if "array" in kinds and any(map(_has_uneven_rows, values)):
        return _from_lists(field, [list(value) for value in values])
    if kinds & {"array", "number"}:
        return _from_arrays(field, _as_arrays(field, values))
    return _from_frames(field, values) or _from_lists(field, values)


def _as_lists_and_gaps(values: list[Tree]) -> list[Tree]:
    """Object arrays and ragged tensors as lists, and as None the NaN that pandas writes for a missing list."""
    others = [value for value in values if not is_nan(value) and kind_of(value) != "absent"]
    if others:
        nan_is_gap = all(kind_of(value) != "number" and getattr(value, "ndim", 1) for value in others)
    else:
        nan_is_gap = all(map(is_nan, values))
    plain: list[Tree] = []
    for value in values:
        if is_object_array(value):
            plain.append(_objects_to_lists(value))
        elif nan_is_gap and is_nan(value):
            plain.append(None)
        else:
            plain.append(_ragged_to_lists(value))
    return plain


def _objects_to_lists(objects: Array, depth: int = 0) -> list[Tree]:
    entries: list[Tree] = objects.tolist()
    if depth == MAX_LIST_DEPTH:
        return entries
    return [_objects_to_lists(entry, depth + 1) if is_object_array(entry) else entry for entry in entries]


def _ragged_to_lists(value: Tree) -> Tree:
    """A framework's ragged tensor as nested lists of its dense rows. Any other value is returned as it is."""
    backend = backend_of(value)
    rows = backend.unnest(value) if backend else None
    if rows is None:
        return value
    return list(map(_ragged_to_lists, rows))


def _any_ragged(arrays: list[NativeArray]) -> bool:
    one_of_each_type = {type(array): array for array in arrays}
    return any(_ragged_to_lists(array) is not array for array in one_of_each_type.values())


def _has_uneven_rows(value: Tree) -> bool:
    """Hugging Face gives a sample as one array if its rows are of equal length, and else as a list of rows."""
    if kind_of(value) != "list" or not kinds_of(value) <= {"list", "array"}:
        return False
    row_lengths = {(len(row),) if kind_of(row) == "list" else tuple(row.shape[:1]) for row in value}
    return len(row_lengths) > 1


def _from_arrays(
    field: Field, arrays: list[NativeArray], dtype_examples: list[NativeArray] | None = None
) -> Column:
    """`dtype_examples` is `_dtype_examples(arrays)`, if the caller has computed it already."""
    backend = backend_of(arrays[0])
    assert backend is not None
    if len(set(map(type, arrays))) > 1 and len(set(map(backend_of, arrays))) > 1:
        descriptions = [f"{getattr(backend_of(array), 'name', '')} array" for array in arrays]
        advice = "Convert them to one library in the dataset."
        raise field.error("its arrays come from different libraries", descriptions, advice, bad_data=True)
    if objection := backend.check(arrays):
        problem, descriptions = objection
        raise field.error(problem, descriptions, f"Or keep them as they are:\n{field.fix(Keep())}")

    shapes = backend.shapes(arrays)
    if len(set(map(len, shapes))) > 1 or (shapes[0] == (0,) and _empty_shape(field)):
        arrays = _reshape_empty_arrays(field, backend, arrays)
        shapes = backend.shapes(arrays)
        if len(set(map(len, shapes))) > 1:
            raise errors.ranks_differ(field, shapes)

    native = backend.is_native(arrays)
    role = backend.role(arrays[0]) or backend.role(arrays[-1])
    dtypes = set(map(backend.dtype_name, dtype_examples or _dtype_examples(arrays)))
    for dtype in dtypes:
        if dtype_kind(dtype) not in NUMERIC_KINDS:
            raise errors.not_numeric(field, "its arrays are not numeric")
    dtype = field.layout.dtype or next(iter(dtypes))
    column = Column(field, shapes, dtype, arrays, None, backend, backend.name, native, role)
    if role == "image":
        column.channel_axis = -3
    if dtypes != {dtype}:
        _convert_arrays(column, arrays, dtypes)
    return column


def _dtype_examples(arrays: list[NativeArray]) -> list[NativeArray]:
    """Arrays among which every dtype occurs: the first alone if all agree, and else all of them."""
    dtypes = [array.dtype for array in arrays]
    if dtypes.count(dtypes[0]) == len(dtypes):
        return arrays[:1]
    return arrays


def _convert_arrays(column: Column, arrays: list[NativeArray], dtypes: set[str]) -> None:
    """Bring the column's arrays, which have these `dtypes`, to one."""
    field = column.field
    backend = column.backend
    if field.layout.dtype is None:
        # An empty array has no value to lose, and `np.array([])` is float64 by accident.
        non_empty = [array for array, shape in zip(arrays, column.shapes) if prod(shape)]
        dtypes = set(map(backend.dtype_name, non_empty)) or dtypes
        if len(dtypes) > 1:
            raise errors.dtypes_differ(column, dtypes)
        column.dtype = dtypes.pop()

    def convert_on_host(array: NativeArray) -> Array:
        dtype = backend.dtype_name(array)
        host = backend.to_numpy(array)
        if dtype == column.dtype:
            return host
        return cast_exactly(decode_raw(host, dtype), column.dtype)

    if column.native:
        # Only from floats to floats may a value change, so any other conversion is tried on the host first.
        if any(dtype_kind(dtype) != "f" for dtype in (column.dtype, *dtypes)):
            _convert_each(field, convert_on_host, arrays)
        column.arrays = [backend.cast(array, column.dtype) for array in arrays]
    else:
        column.arrays = _convert_each(field, convert_on_host, arrays)
        column.backend = NUMPY_BACKEND


def _empty_shape(field: Field) -> Shape | None:
    """The shape that `[]` stands for, if the layout or a hint gives one."""
    if field.hint is None:
        return field.empty
    return field.empty or field.hint.empty


def _reshape_empty_arrays(field: Field, backend: Backend, arrays: list[NativeArray]) -> list[NativeArray]:
    """Give arrays made from `[]` the rank of the others."""
    shape = _empty_shape(field)
    if shape is None:
        return arrays
    return [backend.module.reshape(array, shape) if tuple(array.shape) == (0,) else array for array in arrays]


def _as_arrays(field: Field, values: list[Tree]) -> list[NativeArray]:
    """Numbers and lists among arrays, as arrays of the same library, dtype and device."""
    arrays = [value for value in values if kind_of(value) == "array"]
    if not arrays:
        shapes = [() if kind_of(value) == "number" else (len(value),) for value in values]
        raise errors.ranks_differ(field, shapes)
    like = arrays[0]
    for array in arrays:
        if 0 not in array.shape:
            like = array
            break
    backend = backend_of(like)
    assert backend is not None
    dtype = field.layout.dtype or backend.dtype_name(like)

    def convert(value: Tree) -> NativeArray:
        if kind_of(value) == "array":
            return value
        flat, levels, _ = flatten_lists([[value]])
        if any(len(set(lengths)) > 1 for lengths in levels):
            raise ValueError("a list among its arrays has rows of different lengths")
        refuse_rounding([value], flat, dtype)
        host = cast_exactly(flat, dtype).reshape([lengths[0] for lengths in levels[1:]])
        if host.shape == (0,) and len(like.shape) == 2 and not _empty_shape(field):
            host = host.reshape(0, like.shape[1])  # A list of no rows.
        array = backend.from_numpy(host, dtype)
        if backend.is_native([like]):
            return backend.to_device_of(array, like)
        return array

    return _convert_each(field, convert, values)


def _from_pictures(field: Field, values: list[Tree]) -> Column:
    modes = {value.mode for value in values if kind_of(value) == "picture"}
    if len(modes) > 1:
        raise errors.modes_differ(field, list(map(_describe_mode, values)), modes)
    arrays = [np.asarray(value) if kind_of(value) == "picture" else value for value in values]
    column = _from_arrays(field, _as_arrays(field, arrays))
    column.framework = None
    if modes <= COLOUR_MODES:
        column.role = "image"
        column.channel_axis = -1
    return column


def _describe_mode(value: Tree) -> str:
    if kind_of(value) == "picture":
        return f"PIL image in mode {value.mode}"
    return describe_value(value)


def _from_frames(field: Field, clips: list[Tree]) -> Column | None:
    """Lists of images, as decoders give them, or None for other lists.

    `_from_lists` would give the same column, at the cost of a Python object for each pixel.
    """
    first_clip = next(filter(None, clips), None)
    if first_clip is None or kind_of(first_clip[0]) not in ("array", "picture"):
        return None
    frames = list(chain.from_iterable(clips))
    if kinds_of(frames) == {"picture"}:
        return _from_picture_frames(field, clips, {frame.mode for frame in frames})
    backend = backend_of(frames[0])
    if backend is None or not all(clips) or not _are_plain_frames(backend, frames):
        return None
    if any(len(set(backend.shapes(clip))) > 1 for clip in clips):
        return None
    column = _from_arrays(field, [np.stack(backend.to_numpy_all(list(clip))) for clip in clips])
    column.framework = backend.name
    return column


def _are_plain_frames(backend: Backend, frames: list[NativeArray]) -> bool:
    """Whether these are host arrays of one type, dtype and rank, which NumPy can stack."""
    if len(set(map(type, frames))) > 1 or len(frames[0].shape) < 2:
        return False
    if backend.check(frames) or backend.is_native(frames) or len(_dtype_examples(frames)) > 1:
        return False
    dtype = backend.dtype_name(frames[0])
    ranks = {len(frame.shape) for frame in frames}
    return dtype_kind(dtype) in NUMERIC_KINDS and dtype != "bfloat16" and len(ranks) == 1


def _from_picture_frames(field: Field, clips: list[Tree], modes: set[str]) -> Column:
    if len(modes) > 1:
        descriptions = []
        for clip in clips:
            clip_modes = sorted({frame.mode for frame in clip})
            descriptions.append(f"PIL images in mode {' and '.join(clip_modes)}")
        raise errors.modes_differ(field, descriptions, modes)
    arrays = [list(map(np.asarray, clip)) for clip in clips]
    column = _from_frames(field, arrays) or _from_lists(field, arrays)
    column.role = "image" if modes <= COLOUR_MODES else None
    return column


def _from_numbers(field: Field, numbers: list[Tree]) -> Column:
    if field.layout.dtype and len(set(map(type, numbers))) > 1:
        numbers = [number.item() if isinstance(number, np.generic) else number for number in numbers]
    try:
        flat = numbers_to_array(numbers)
    except ValueError as error:
        raise _conversion_error(field, error, numbers, lambda number: numbers_to_array([number])) from error
    return _from_flat(field, flat, numbers, [()] * len(numbers), numbers=True)


def _from_lists(field: Field, lists: list[Tree]) -> Column:
    try:
        flat, levels, backend = flatten_lists(lists)
    except ValueError as error:
        raise _conversion_error(field, error, lists, lambda value: flatten_lists([value])) from error
    shapes = _bounding_shapes(levels)
    empty = _empty_shape(field)
    if empty and (len(empty) == len(levels) or not any(levels[0])):
        shapes = [shape if shape[0] else empty for shape in shapes]
    if not flat.size and field.hint and field.hint.dtype:
        dtype = field.layout.dtype or field.hint.dtype
        flat = np.zeros(0, storage_dtype(dtype))
        return Column(field, shapes, dtype, flat=flat, framework=field.hint.framework)
    column = _from_flat(field, flat, lists, shapes)
    if backend:
        column.framework = backend.name
    if len(levels) > 1 and not _fills_shapes(levels, shapes):
        column.levels = levels
    return column


def _bounding_shapes(levels: list[list[int]]) -> list[Shape]:
    """The smallest shape around each sample's lists. Below an empty list, it takes the length that all others share."""
    if len(levels) == 1:
        return [(length,) for length in levels[0]]
    count = len(levels[0])
    owners = np.arange(count)  # The sample that each list of the current level belongs to.
    lengths_by_axis = []
    for lengths in levels:
        shared_length = lengths[0] if len(set(lengths)) == 1 else 0
        longest = np.full(count, shared_length)
        np.maximum.at(longest, owners, lengths)
        lengths_by_axis.append(longest.tolist())
        if lengths is not levels[-1]:
            owners = np.repeat(owners, lengths)
    return list(zip(*lengths_by_axis))


def _fills_shapes(levels: list[list[int]], shapes: list[Shape]) -> bool:
    """Whether each sample's lists are rectangular."""
    for depth, lengths in enumerate(levels, start=1):
        if sum(lengths) != sum(prod(shape[:depth]) for shape in shapes):
            return False
    return True


def _from_flat(
    field: Field, flat: Array, values: list[Tree], shapes: list[Shape], *, numbers: bool = False
) -> Column:
    """`flat` has the numbers of all `values`, which are a list or a number for each sample."""
    flat_dtype = NUMPY_BACKEND.dtype_name(flat)
    dtype = field.layout.dtype or flat_dtype
    # Whole numbers in one batch must not change the dtype of a field that holds floats in others.
    hinted_float = field.hint is not None and field.hint.dtype == "float64" and not field.layout.dtype
    if hinted_float and flat_dtype == "int64" and np.abs(flat).max() <= MAX_EXACT_INTEGER:
        dtype = "float64"
    if dtype != flat_dtype:
        lists = [[number] for number in values] if numbers else values
        try:
            refuse_rounding(lists, flat, dtype)
            flat = cast_exactly(flat, dtype)
        except ValueError as error:
            raise _conversion_error(field, error, lists, partial(_cast_list, dtype=dtype)) from error
    return Column(field, shapes, dtype, flat=flat, numbers=numbers)


def _cast_list(value: Tree, dtype: str) -> Array:
    flat, _, _ = flatten_lists([value])
    refuse_rounding([value], flat, dtype)
    return cast_exactly(flat, dtype)


def _convert_each(
    field: Field, convert: Callable[[Tree], NativeArray], values: list[Tree]
) -> list[NativeArray]:
    try:
        return list(map(convert, values))
    except ValueError as error:
        raise _conversion_error(field, error, values, convert) from error


def _conversion_error(
    field: Field, error: ValueError, values: Sequence[Tree], convert: Callable[[Tree], object]
) -> BatchError:
    """The error for a conversion that would change a value. Converting each sample alone finds those to blame."""
    descriptions = []
    for value in values:
        description = ""
        try:
            convert(value)
        except ValueError as own_error:
            description = str(own_error)
        except (NotNumbers, TypeError):
            pass
        descriptions.append(description)
    if not any(descriptions):
        # Each sample converts alone, so the trouble is in their combination.
        descriptions = list(map(_describe_with_value, field.values))
    advice = f"Correct those values in the dataset, or keep the field as it is:\n{field.fix(Keep())}"
    return field.error(str(error), descriptions, advice, bad_data=True)


def _describe_with_value(value: Tree) -> str:
    if kind_of(value) == "number":
        return f"{type(value).__name__} {value}"
    return describe_value(value)
