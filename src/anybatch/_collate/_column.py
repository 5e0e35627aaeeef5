"""Reading a field's values as arrays of one dtype and rank, or saying why they are not."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from math import prod
from typing import Any

import numpy as np

from anybatch._backends import Backend, backend_of, get_backend
from anybatch._backends._base import Shape
from anybatch._collate._field import MISSING, Field
from anybatch._collate._kinds import describe, kind_of, kinds_of
from anybatch._collate._layouts import Keep, Stack
from anybatch._collate._numbers import NotNumbers, flatten, to_array
from anybatch._dtypes import Array, decode, encode, kind, storage

_NUMPY = get_backend("numpy")
_COLOUR_MODES = frozenset({"RGB", "RGBA", "RGBX", "RGBa", "CMYK", "YCbCr", "LAB", "HSV"})


@dataclass(slots=True)
class Column:
    """A field's samples, either as one array each in `arrays` or as all their elements in `flat`."""

    field: Field
    shapes: list[Shape]
    dtype: str
    arrays: list[Any] | None = None
    flat: Array | None = None
    backend: Backend = _NUMPY
    """The library that `arrays` belong to."""
    framework: str | None = None
    """The library that the samples used, if any."""
    native: bool = False
    """Whether the arrays must stay in their library, for their device or gradient."""
    role: str | None = None
    channel_axis: int | None = None
    levels: list[list[int]] | None = None
    """The lengths at each level of nested lists that do not fill their own shapes."""
    numbers: bool = False

    def samples(self) -> list[Any]:
        """One array a sample: in NumPy, unless the column is native."""
        if self.arrays is not None:
            return self.arrays if self.native else self.backend.to_numpy_all(self.arrays)
        assert self.flat is not None
        parts = np.split(self.flat, np.cumsum([prod(shape) for shape in self.shapes[:-1]], dtype=np.int64))
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes)]

    def seen(self) -> list[str]:
        return [f"{self.dtype} {tuple(shape)}" for shape in self.shapes]


def read(field: Field) -> Column:
    """The field as a column. Raises NotNumbers for a list that holds something else."""
    values, kinds = field.values, kinds_of(field.values)
    if kinds == {"array"}:
        return _from_arrays(field, values)
    if kinds == {"number"}:
        flat = _explained(field, to_array, values, lambda value: to_array([value]))
        return _from_flat(field, flat, [()] * len(values), numbers=True)
    if kinds - {"absent", "array", "number", "picture", "list", "tuple"}:
        raise _unbatchable(field, "it holds values that are not numeric")
    if "absent" in kinds:
        if getattr(field.layout, "empty", None) is None:
            raise _absent(field)
        values = [[] if kind_of(value) == "absent" else value for value in values]
    if "picture" in kinds:
        return _from_pictures(field, values)
    if kinds & {"array", "number"}:
        return _from_arrays(field, _as_arrays(field, values))
    return _from_frames(field, values) or _from_lists(field, values)


def not_numbers(field: Field) -> Exception:
    return _unbatchable(field, "its lists do not hold numbers alone, all at one depth")


def _from_arrays(field: Field, arrays: list[Any]) -> Column:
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
            raise _ranks_differ(field, shapes)
    native, role = backend.is_native(arrays), backend.role(arrays[0])
    names = {backend.dtype_name(a) for a in _one_per_dtype(arrays)}
    if any(kind(name) not in "biufc" for name in names):
        raise _unbatchable(field, "its arrays are not numeric")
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
            widest = np.result_type(*(decode(np.zeros(0, storage(name)), name) for name in names)).name
            advice = f"Convert them in the dataset, or here:\n{field.fix(dtype=widest)}"
            seen, dtypes = list(map(describe, arrays)), list(map(backend.dtype_name, arrays))
            raise field.fault("its dtype differs between samples", seen, advice, odd=True, by=dtypes)
        column.dtype = names.pop()
    if column.native:
        column.arrays = [backend.cast(array, column.dtype) for array in arrays]
        return

    def convert(array: Any) -> Array:
        name, host = backend.dtype_name(array), backend.to_numpy(array)
        return host if name == column.dtype else encode(decode(host, name), column.dtype)

    column.arrays = _explained(field, lambda all_: list(map(convert, all_)), arrays, convert)
    column.backend = _NUMPY


def _empty_shape(field: Field) -> Shape | None:
    return getattr(field.layout, "empty", None) or (field.hint.empty if field.hint else None)


def _replace_empties(field: Field, backend: Backend, arrays: list[Any]) -> list[Any]:
    """Give arrays made from `[]` the rank of the others."""
    shape = _empty_shape(field)
    if shape is None:
        return arrays
    return [backend.module.reshape(array, shape) if tuple(array.shape) == (0,) else array for array in arrays]


def _as_arrays(field: Field, values: list[Any]) -> list[Any]:
    """Numbers and lists among arrays, as arrays of the same library, dtype and device."""
    like = next((value for value in values if kind_of(value) == "array"), None)
    if like is None:
        raise _ranks_differ(field, [() if kind_of(value) == "number" else (len(value),) for value in values])
    backend = backend_of(like)
    assert backend is not None
    dtype = field.layout.dtype or backend.dtype_name(like)

    def convert(value: Any) -> Any:
        if kind_of(value) == "array":
            return value
        flat, levels, _ = flatten([[value]])
        if any(len(set(lengths)) > 1 for lengths in levels):
            raise ValueError("a list among its arrays has rows of different lengths")
        host = encode(flat, dtype).reshape([lengths[0] for lengths in levels[1:]])
        array = backend.from_numpy(host, dtype)
        return backend.beside(array, like) if backend.is_native([like]) else array

    return _explained(field, lambda all_: list(map(convert, all_)), values, convert)  # type: ignore[no-any-return]


def _from_pictures(field: Field, values: list[Any]) -> Column:
    modes = {value.mode for value in values if kind_of(value) == "picture"}
    if len(modes) > 1:
        seen = [f"PIL image in mode {v.mode}" if kind_of(v) == "picture" else describe(v) for v in values]
        raise _modes_differ(field, seen)
    arrays = [np.asarray(value) if kind_of(value) == "picture" else value for value in values]
    column = _from_arrays(field, _as_arrays(field, arrays))
    column.framework = None
    if modes <= _COLOUR_MODES:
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
        if len({frame.mode for frame in frames}) > 1:
            raise _modes_differ(field, [f"PIL images in mode {mode}" for mode in modes])
        arrays = [[np.asarray(frame) for frame in clip] for clip in clips]
        column = _from_frames(field, arrays) or _from_lists(field, arrays)
        column.role = "image" if frames[0].mode in _COLOUR_MODES else None
        return column
    backend = backend_of(frames[0])
    if backend is None or not all(clips) or len(set(map(type, frames))) > 1 or len(frames[0].shape) < 2:
        return None
    if backend.check(frames) or backend.is_native(frames) or len(_one_per_dtype(frames)) > 1:
        return None
    dtype = backend.dtype_name(frames[0])
    if kind(dtype) not in "biufc" or dtype == "bfloat16" or len({len(f.shape) for f in frames}) > 1:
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
        column.flat = np.zeros(0, storage(column.dtype))
        return column
    column = _from_flat(field, flat, shapes)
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


def _from_flat(field: Field, flat: Array, shapes: list[Shape], *, numbers: bool = False) -> Column:
    own = _NUMPY.dtype_name(flat)
    # Whole numbers in one batch must not change the dtype of a field that holds floats in others.
    floats = own == "int64" and field.hint is not None and field.hint.dtype == "float64"
    dtype = field.layout.dtype or ("float64" if floats and np.abs(flat).max() <= 2**53 else own)
    if dtype != own:
        each = [[value] if numbers else value for value in field.values]
        flat = _explained(
            field, lambda _: encode(flat, dtype), each, lambda v: encode(flatten([v])[0], dtype)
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


def _unbatchable(field: Field, problem: str) -> Exception:
    advice = f"Keep each sample's value as it is:\n{field.fix(Keep())}"
    seen, kinds = list(map(describe, field.values)), list(map(kind_of, field.values))
    return field.fault(problem, seen, advice, odd=True, by=kinds)


def _modes_differ(field: Field, seen: list[str]) -> Exception:
    advice = (
        'Convert them where the dataset opens them: image.convert("RGB") for photographs.\n'
        "Save every label file in one 8-bit mode."
    )
    return field.fault("its images have different modes", seen, advice, odd=True)


def _empty_like(shape: Shape) -> Shape:
    return (0, *shape[1:]) if len(shape) < 3 else (0,) * len(shape)


def _absent(field: Field) -> Exception:
    seen = list(map(describe, field.values))
    lacking = any(value is MISSING for value in field.values)
    problem = "some samples lack it" if lacking else "it is None in some samples"
    like: Any = next((value for value in field.values if kind_of(value) != "absent"), [])
    shape = (len(like),) if kind_of(like) in ("list", "tuple") else tuple(getattr(like, "shape", ()))
    if not shape or isinstance(field.layout, Stack):
        advice = f"Keep it as a list, with None for those samples:\n{field.fix(Keep())}"
    else:
        advice = f"Give the shape that stands in for it, for example:\n{field.fix(empty=_empty_like(shape))}"
    if len(field.path) > 1:
        advice += f"\nOr keep everything around it:\n{field.fix(Keep(), path=field.path[:-1])}"
    return field.fault(problem, seen, advice, odd=True, by=list(map(kind_of, field.values)))


def _ranks_differ(field: Field, shapes: list[Shape]) -> Exception:
    others = [tuple(shape) for shape in shapes if tuple(shape) != (0,)]
    if len(set(map(len, others))) == 1 and others[0] and not isinstance(field.layout, Stack):
        advice = f"Give the shape that an empty sample stands for:\n{field.fix(empty=_empty_like(others[0]))}"
    else:
        advice = (
            "A missing channel axis is the usual cause: a grey image or 8-bit label among colour ones, or\n"
            "mono sound among stereo. Convert those samples in the dataset, or keep the field as it is:\n"
            + field.fix(Keep())
        )
    seen, ranks = list(map(describe, field.values)), list(map(len, shapes))
    return field.fault("its rank differs between samples", seen, advice, odd=True, by=ranks)
