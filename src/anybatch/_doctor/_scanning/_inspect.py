"""Walks one sample, and writes each field's form, shape and marks into the log.

    >>> inspector = SampleInspector(Collate())
    >>> inspector.sample(0, {"signal": np.array([1.0, np.nan])})
    >>> inspector.log.examples(("nan", ("signal",), "NaN"))
    {0: '1 NaN'}

This runs for every sample, so it must cost little beside loading it. Pixels that are integers are not looked at,
and an array is copied from its device only if its values are needed.

The walk is not a `TreeWalker`'s: it logs the containers too, and what it takes for one depends on the user's layouts.
"""

from __future__ import annotations

import dataclasses
import os
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from math import isfinite
from typing import Any, NamedTuple

import numpy as np

from anybatch._backends import Backend, backend_of
from anybatch._collate import (
    MAX_CHANNELS,
    Drop,
    Field,
    Fields,
    Keep,
    Layout,
    NotNumbers,
    SampleOrigin,
    foreign_container_kind,
    foreign_to_dict,
    is_object_array,
    key_matches,
    kind_of,
    numbers_to_array,
    role_from_key,
    unwrap_foreign_containers,
)
from anybatch._core import (
    Array,
    BatchError,
    Children,
    Path,
    Tree,
    check_depth,
    children,
    decode_raw,
    dtype_kind,
    import_optional,
    is_number,
)
from anybatch._doctor._results import SampleWithFlaws
from anybatch._doctor._scanning._boxes import flaws_of_boxes
from anybatch._doctor._scanning._log import ScanLog, ValueForm
from anybatch._doctor._scanning._masks import WHITE, channels_agree, mask_content
from anybatch._doctor._scanning._roles import role_of, spatial_axes
from anybatch._doctor._scanning._sparse import SparseParts, as_sparse
from anybatch._doctor._sources import CocoAnnotations, CocoIndex, ImageSize, LazyImage, is_foreign_spelling
from anybatch._loader import Collate
from anybatch._sizes import ImageHeader, is_image_path, read_header

_NONE = ValueForm("none")
_ENTRIES = ValueForm("entries", 1)
_BOX_ENTRIES = ValueForm("entries", 1, role="boxes")
_TUPLE = ValueForm("tuple", 1)
_MAPPING = ValueForm("mapping", mode="dict")
_NUMBER = ValueForm("number")
_UNDECODED = (LazyImage, ImageHeader)
_MOST_CAUSES = 8
_EDGES = r"edge_?index$|^faces?$|^(senders|receivers)$"
_TEXT = (str, bytes, os.PathLike)


class _ArrayType(NamedTuple):
    """What all arrays of one class and dtype share."""

    backend: Backend
    dtype: str
    kind: str
    """The dtype's kind, as NumPy's letter."""
    typed_role: str | None


@dataclass
class SampleInspector:
    """Writes samples into `log`. `coco` is the dataset's pycocotools index, if it has one.

    Without `judge_labels`, masks and boxes are only measured.
    """

    collator: Collate
    coco: CocoIndex | None = None
    judge_labels: bool = False
    log: ScanLog = dataclasses.field(default_factory=ScanLog)

    def __post_init__(self) -> None:
        self._array_types: dict[tuple[type, object], _ArrayType] = {}
        self._layouts: dict[Path, Layout | None] = {}
        # The rest describes the current sample. Boxes and edges are judged after the walk, against other fields.
        self._row = 0
        self._image_size: ImageSize | None = None
        self._is_on_its_side = False
        self._boxes: list[tuple[Path, object]] = []
        self._edges: list[tuple[Path, Array]] = []
        self._most_nodes = 0

    def sample(self, row: int, sample: Tree) -> None:
        self._row = row
        self._image_size = None
        self._is_on_its_side = False
        self._boxes = []
        self._edges = []
        self._most_nodes = 0
        self._visit((), sample)
        if type(sample) is SampleWithFlaws:
            for path, flaw in sample.flaws:
                self.log.mark(row, ("flaw", path, flaw.topic), flaw.seen)
        if self._edges and self._most_nodes:
            self._judge_edges()
        if self._boxes and self.judge_labels:
            self._judge_boxes()

    def failure(self, row: int, error: BaseException, path: Path = ()) -> None:
        """Mark a sample that raised. Samples with the same cause end up in one finding."""
        error_type = type(error).__name__
        cause = ""
        if error_type.startswith("DecompressionBomb"):
            name = "bomb"
        elif isinstance(error, OSError):
            name = "unreadable"
            if isinstance(error, FileNotFoundError) and is_foreign_spelling(str(error.filename)):
                cause = "misspelt"
        else:
            name = "raises"
            *_, (frame, line) = traceback.walk_tb(error.__traceback__)
            file = os.path.basename(frame.f_code.co_filename)
            cause = f"{error_type} in {frame.f_code.co_name} ({file}:{line})"
            known = [mark for mark in self.log.marks if mark[0] == name]
            if len(known) >= _MOST_CAUSES and (name, path, cause) not in known:
                cause = "other errors"
        first_line = str(error).strip().partition("\n")[0]
        self.log.mark(row, (name, path, cause), f"{error_type}: {first_line[:200]}")

    def _visit(self, path: Path, value: Tree) -> None:
        kind = "picture" if isinstance(value, _UNDECODED) else kind_of(value)
        if (kind == "other" and foreign_container_kind(value)) or (
            kind == "array" and is_object_array(value)
        ):
            value = _as_plain_container(path, value)
            kind = kind_of(value)
        if self.collator.layouts and isinstance(self._layout(path), (Keep, Drop, Fields)):
            self.log.add(self._row, path, ValueForm("other", mode=type(value).__name__), ())
            self.log.unread[path] = f"has the layout {type(self._layout(path)).__name__}"
        elif kind in ("array", "other", "mapping") and (sparse := as_sparse(value)):
            self._sparse(path, sparse)
        elif kind == "array":
            self._array(path, value)
        elif kind == "number":
            self.log.add(self._row, path, _NUMBER, ())
            if isinstance(value, (float, np.floating)) and not isfinite(value):
                self._mark_nonfinite(path, np.asarray(value))
        elif kind == "mapping":
            self.log.add(self._row, path, _MAPPING, ())
            self._visit_children(path, children(value) or {})
        elif kind == "record":
            self.log.add(self._row, path, ValueForm(kind, mode=type(value).__name__), ())
            self._visit_children(path, children(value) or {})
        elif kind == "tuple" or kind == "list":
            self._sequence(path, value, kind)
        elif kind == "picture":
            try:
                self._picture(path, value)
            except Exception as error:
                self.failure(self._row, error, path)
        elif kind == "absent":
            self.log.add(self._row, path, _NONE, ())
        else:
            self._other(path, value)

    def _visit_children(self, path: Path, items: Children) -> None:
        check_depth(path)
        if path not in self.log.overflowing or not path:
            for key, value in items.items():
                self._visit((*path, key), value)

    def _sequence(self, path: Path, value: Sequence[Tree], kind: str) -> None:
        log, row = self.log, self._row
        shape = (len(value),)
        if not value:
            log.add(row, path, ValueForm("empty", 1), shape)
            return
        if is_number(value[0]):
            if len(value) == 4 and role_from_key(path) == "boxes":
                self._boxes.append((path, [value]))
            try:
                numbers = numbers_to_array(list(value))
            except (NotNumbers, ValueError):
                pass
            else:
                log.add(row, path, _list_form(kind, numbers.dtype), shape)
                self._values(path, numbers, numbers.dtype.kind, "")
                return
        if kind == "tuple" or not path:
            log.add(row, path, _TUPLE, shape)
            self._visit_children(path, dict(enumerate(value)))
        elif _is_list_of_boxes(path, value):
            log.add(row, path, _BOX_ENTRIES, shape)
            self._boxes.append((path, value))
        else:
            log.add(row, path, _ENTRIES, shape)
            if not isinstance(value[0], _TEXT):
                log.unread[path] = (
                    f"is a list of {type(value[0]).__name__}, of which only the length was read"
                )

    def _array(self, path: Path, value: Any) -> None:
        array_type = self._array_types.get((type(value), value.dtype)) or self._new_array_type(value)
        backend, dtype, kind, typed_role = array_type
        shape = () if getattr(value, "is_nested", False) else tuple(value.shape)
        if kind not in "biufc" or None in shape:
            self.log.add(self._row, path, ValueForm("other", mode=type(value).__name__), ())
            if kind not in "SU" and "string" not in str(value.dtype):
                self.log.unread[path] = "is a ragged tensor, or an array of objects"
            return
        if shape == (0,):
            self.log.add(self._row, path, ValueForm("empty", 1, dtype), shape)
            return

        # A type that says "boxes" is not enough: rotated ones have five or eight numbers each.
        if typed_role and typed_role != "boxes":
            role = typed_role
        elif len(shape) < 2:
            role = ""
        elif shape[1:] == (4,) and hasattr(value, "canvas_size"):
            role = "boxes"
        else:
            role = role_of(path, shape, dtype, picture=False, after_image=self._image_size is not None)
        is_empty = 0 in shape
        form = _form("array", len(shape), "" if is_empty else dtype, "", backend.name, role, typed_role)
        self.log.add(self._row, path, form, shape)
        if role == "image" and self._image_size is None and len(shape) > 1:
            height_axis, width_axis = spatial_axes(shape)
            self._image_size = shape[height_axis], shape[width_axis]
        if is_empty:
            return

        if not role and shape[-2:] == self._image_size and role_from_key(path) in ("position", "label"):
            self.log.unread[path] = "has its image's size, but nothing says that it is a mask to judge"
        if role == "boxes" or (shape == (4,) and role_from_key(path) == "boxes"):
            self._boxes.append((path, value))
        elif len(shape) == 2 and shape[1] > 4 and self.judge_labels and kind != "b":
            self._wide_rows(path, value, array_type)
        if kind in "iu" and self.judge_labels and key_matches(path, _EDGES):
            self._edges.append((path, backend.to_numpy(value)))
        elif shape and not key_matches(path, "^edge|^face"):
            self._most_nodes = max(self._most_nodes, shape[0])
        if kind in "fc" or role == "mask" or (role != "image" and self._fill(path) is not None):
            values = self._on_host(path, value, array_type)
            if values is not None:
                self._values(path, values, kind, role)

    def _new_array_type(self, value: Any) -> _ArrayType:
        backend = backend_of(value)
        assert backend is not None
        dtype = backend.dtype_name(value)
        array_type = _ArrayType(backend, dtype, dtype_kind(dtype), backend.role(value))
        self._array_types[type(value), value.dtype] = array_type
        return array_type

    def _on_host(self, path: Path, value: object, array_type: _ArrayType) -> Array | None:
        """An array of any library as a NumPy array, or None if it cannot be read."""
        if type(value) is np.ndarray:
            return value
        try:
            return decode_raw(array_type.backend.to_numpy(value), array_type.dtype)
        except (TypeError, ValueError, RuntimeError):  # Quantised, 8-bit floats, or on the meta device.
            self.log.unread[path] = f"holds {array_type.dtype} values that NumPy cannot read"
            return None

    def _wide_rows(self, path: Path, value: Any, array_type: _ArrayType) -> None:
        """YOLO's rows are a class and four fractions. In other wide rows, nothing says which numbers are the box."""
        name = role_from_key(path)
        columns = value.shape[1]
        follows_image = name != "image" and self._image_size is not None
        if columns == 5 and (name == "boxes" or follows_image):
            rows = self._on_host(path, value, array_type)
            if rows is not None and _is_yolo(rows):
                self._boxes.append((path, rows[:, 1:]))
                return
        if name == "boxes":
            self.log.unread[path] = f"has {columns} numbers a row, so its boxes were not judged"

    def _sparse(self, path: Path, sparse: SparseParts) -> None:
        array_type = self._new_array_type(sparse.values)
        form = _form("sparse", len(sparse.shape), array_type.dtype, "", sparse.library)
        self.log.add(self._row, path, form, sparse.shape)
        if array_type.kind in "fc":
            values = self._on_host(path, sparse.values, array_type)
            if values is not None:
                self._mark_nonfinite(path, values)

    def _picture(self, path: Path, value: Any) -> None:
        """`value` is a PIL image, a `LazyImage`, or an `ImageHeader` that stands for a file that was not found."""
        is_file = isinstance(value, LazyImage)
        if is_file:
            header = value.header()
        elif type(value) is ImageHeader:
            header = value
        else:
            # Pillow reads a file on first use, and only then finds that it is cut short.
            value.load()
            header = ImageHeader.of(value)
        size = header.height, header.width
        bands, dtype = _bands_and_dtype(header.mode)
        shape = size if bands == 1 else (*size, bands)
        if is_file and path == ("label",):
            role = "mask"
        else:
            role = role_of(path, shape, dtype, picture=True, after_image=self._image_size is not None)
        self.log.add(self._row, path, _form("picture", len(shape), dtype, header.mode, None, role), shape)
        if header.has_frames:
            self.log.mark(self._row, ("frames", path, ""))
        if role == "image" and self._image_size is None:
            self._image_size = size
            self._mark_rotation(path, header)
        if role == "mask" and self.judge_labels:
            self._values(path, _decode(value), dtype_kind(dtype), role)
            if header.format == "JPEG":
                self.log.mark(self._row, ("jpeg", path, ""))
        elif header.mode == "F" and (not is_file or value.decode):
            self._mark_nonfinite(path, _decode(value))

    def _other(self, path: Path, value: object) -> None:
        self.log.add(self._row, path, ValueForm("other", mode=type(value).__name__), ())
        if not isinstance(value, _TEXT):
            self.log.unread[path] = f"is of type {type(value).__name__}"
        elif is_image_path(value):
            self.log.unread[path] = "names image files, which were not decoded"
            if role_from_key(path) != "label":
                with suppress(Exception):
                    self._mark_rotation((), read_header(os.fsdecode(value)))

    def _layout(self, path: Path) -> Layout | None:
        if path not in self._layouts:
            self._layouts[path] = layout_at(self.collator, path)
        return self._layouts[path]

    def _fill(self, path: Path) -> object:
        """The fill that the user has chosen for a field, or None."""
        if self.collator.layouts:
            fill = getattr(self._layout(path), "fill", None)
            if fill is not None:
                return fill
        return self.collator.fill

    def _values(self, path: Path, values: Array, kind: str, role: str) -> None:
        if kind in "fc":
            # One pass in BLAS, with nothing allocated: any NaN or infinity shows in the sum of squares.
            flat = values.ravel("K")
            total = flat.dot(flat) if flat.itemsize > 2 else np.inf
            if total - total != 0:
                self._mark_nonfinite(path, flat)
        if role == "mask" and self.judge_labels and kind != "c":
            self._mark_mask(path, values)
        if kind in "iu" and role in ("", "mask"):
            fill = self._fill(path)
            if fill is not None and is_number(fill):
                count = np.count_nonzero(values == fill)
                if count:
                    self.log.mark(self._row, ("fill", path, ""), f"{count:,} of its values")

    def _mark_mask(self, path: Path, values: Array) -> None:
        content = mask_content(values)
        self.log.mark(self._row, ("mask", path, content))
        if values.itemsize > 1 and content not in ("zeros", "ones", "white") and values.max() > WHITE:
            self.log.mark(self._row, ("many-classes", path, ""))
        first = values.flat[0]
        if content in ("white", "classes") and first == values.flat[-1] == values.min() == values.max():
            self.log.mark(self._row, ("constant", path, f"{first:g}"))
        if values.ndim == 3 and min(values.shape) <= MAX_CHANNELS and not channels_agree(values):
            self.log.mark(self._row, ("coloured", path, ""))

    def _mark_nonfinite(self, path: Path, values: Array) -> None:
        if not np.isfinite(values).all():
            counts = {"NaN": np.isnan(values).sum(), "infinite": np.isinf(values).sum()}
            seen = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
            self.log.mark(self._row, ("nan", path, "NaN" if counts["NaN"] else "infinity"), seen)

    def _mark_rotation(self, path: Path, header: ImageHeader) -> None:
        if header.orientation != 1:
            self.log.mark(self._row, ("turned", path, str(header.orientation)))
            self._is_on_its_side = header.upright != (header.height, header.width)

    def _judge_edges(self) -> None:
        for path, edges in self._edges:
            if edges.min() < 0 or edges.max() >= self._most_nodes:
                seen = f"{edges.min()} to {edges.max()}, and no field has over {self._most_nodes} entries"
                self.log.mark(self._row, ("bad-edges", path, ""), seen)

    def _judge_boxes(self) -> None:
        for path, boxes in self._boxes:
            try:
                for flaw in flaws_of_boxes(boxes, self._image_size, self._is_on_its_side, self.coco):
                    self.log.mark(self._row, ("flaw", path, flaw.topic), flaw.seen)
            except (TypeError, ValueError, LookupError, RuntimeError, AttributeError):
                # What only looks like boxes may hold anything.
                self.log.unread[path] = "holds boxes of a kind that the doctor cannot read"


def layout_at(collator: Collate, path: Path) -> Layout | None:
    """The user's layout for a path as the doctor reads it, which under `Flatten()` begins with a position."""
    if collator._rules.flattens:
        return collator._rules.layout(path[1:]) if path else None
    return collator._rules.layout(path)


def _as_plain_container(path: Path, value: Tree) -> Tree:
    """Another library's container as the collator would read it. A graph is opened, to see its attributes."""
    if is_object_array(value):
        return list(value)
    if foreign_container_kind(value) == "graph":
        return foreign_to_dict(value)
    field = Field(path, [value], None, SampleOrigin([0], None))
    with suppress(BatchError):
        unwrap_foreign_containers(field)
    return field.values[0]


def _is_list_of_boxes(path: Path, entries: Sequence[object]) -> bool:
    first = entries[0]
    if isinstance(first, Mapping):
        if isinstance(entries, CocoAnnotations):
            return True
        return any(isinstance(entry, Mapping) and "bbox" in entry for entry in entries)
    if role_from_key(path) == "boxes":
        return any(isinstance(entry, (list, tuple)) and len(entry) == 4 for entry in entries)
    if isinstance(first, (list, tuple)):
        shape = len(entries), len(first)
        return role_of(path, shape, "float64", picture=False, after_image=True) == "boxes"
    return False


def _is_yolo(rows: Array) -> bool:
    classes, boxes = rows[:, 0], rows[:, 1:]
    return bool(np.abs(boxes).max() <= 1 and (np.rint(classes) == classes).all())


def _decode(picture: object) -> Array:
    return np.asarray(picture.open() if isinstance(picture, LazyImage) else picture)


_form = cache(ValueForm)


@cache
def _list_form(kind: str, dtype: np.dtype[Any]) -> ValueForm:
    return ValueForm("list" if kind == "list" else "numbers", 1, dtype.name)


@cache
def _bands_and_dtype(mode: str) -> tuple[int, str]:
    described = import_optional("PIL.ImageMode").getmode(mode)
    return len(described.bands), np.dtype(described.typestr).name
