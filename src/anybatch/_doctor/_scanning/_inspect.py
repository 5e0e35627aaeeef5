"""Looking at one sample. This runs for every sample, so it must cost little beside loading it."""

from __future__ import annotations

import dataclasses
import os
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from math import isfinite
from typing import Any

import numpy as np

from anybatch._backends import backend_of
from anybatch._collate import (
    MOST_CHANNELS,
    Drop,
    Field,
    Fields,
    Keep,
    NotNumbers,
    SampleOrigin,
    as_dict,
    container_of,
    holds_objects,
    key_has,
    kind_of,
    named,
    to_array,
    unwrap,
)
from anybatch._core import (
    Array,
    BatchError,
    Path,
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
from anybatch._doctor._sources import CocoAnnotations, LazyImage, is_foreign_spelling
from anybatch._loader import Collate
from anybatch._sizes import Header, is_image_path, read_header

_NONE, _ENTRIES, _TUPLE, _MAPPING = (
    ValueForm("none"),
    ValueForm("entries", 1),
    ValueForm("tuple", 1),
    ValueForm("mapping", mode="dict"),
)
_NUMBER = ValueForm("number")
_UNDECODED = (LazyImage, Header)
_MOST_CAUSES = 8
_EDGES = r"edge_?index$|^faces?$|^(senders|receivers)$"
_TEXT = (str, bytes, os.PathLike)


@dataclass
class SampleInspector:
    """Writes each sample into a ledger. `coco` is the dataset's index of annotations, if it has one.

    Without `judge_labels`, masks and boxes are only measured.
    """

    collator: Collate
    coco: Any = None
    judge_labels: bool = False
    log: ScanLog = dataclasses.field(default_factory=ScanLog)

    def __post_init__(self) -> None:
        self._row = 0
        self._size: tuple[int, int] | None = None
        self._turned = False
        self._boxes: list[tuple[Path, Any]] = []
        self._edges: list[tuple[Path, Array]] = []
        self._longest = 0
        self._arrays: dict[tuple[type, Any], tuple[Any, str, str, str | None]] = {}
        self._layouts: dict[Path, Any] = {}

    def sample(self, row: int, sample: Any) -> None:
        self._row, self._size, self._turned = row, None, False
        self._boxes, self._edges, self._longest = [], [], 0
        self._visit((), sample)
        for path, flaw in sample.flaws if type(sample) is SampleWithFlaws else ():
            self.log.mark(row, ("flaw", path, flaw.topic), flaw.seen)
        for path, edges in self._edges if self._longest else ():
            if edges.min() < 0 or edges.max() >= self._longest:
                seen = f"{edges.min()} to {edges.max()}, and no field has over {self._longest} entries"
                self.log.mark(row, ("astray", path, ""), seen)
        for path, boxes in self._boxes if self.judge_labels else ():
            try:
                for flaw in flaws_of_boxes(boxes, self._size, self._turned, self.coco):
                    self.log.mark(row, ("flaw", path, flaw.topic), flaw.seen)
            except (TypeError, ValueError, LookupError, RuntimeError, AttributeError):
                # What only looks like boxes may hold anything.
                self.log.unread[path] = "holds boxes of a kind that the doctor cannot read"

    def failure(self, row: int, error: BaseException, path: Path = ()) -> None:
        text = str(error).strip().partition("\n")[0][:200]
        cause = type(error).__name__
        name = "unreadable" if isinstance(error, OSError) else "raises"
        name = "bomb" if cause.startswith("DecompressionBomb") else name
        if name == "raises":
            *_, (frame, line) = traceback.walk_tb(error.__traceback__)
            cause += f" in {frame.f_code.co_name} ({os.path.basename(frame.f_code.co_filename)}:{line})"
            known = [mark for mark in self.log.marks if mark[0] == name]
            cause = cause if len(known) < _MOST_CAUSES or (name, path, cause) in known else "other errors"
        elif isinstance(error, FileNotFoundError) and is_foreign_spelling(str(error.filename)):
            cause = "misspelt"
        else:
            cause = ""
        self.log.mark(row, (name, path, cause), f"{type(error).__name__}: {text}")

    def _visit(self, path: Path, value: Any) -> None:
        what, add = "picture" if isinstance(value, _UNDECODED) else kind_of(value), self.log.add
        if (what == "other" and container_of(value)) or (what == "array" and holds_objects(value)):
            value = _plain(path, value)
            what = kind_of(value)
        if self.collator.layouts and isinstance(self._layout(path), (Keep, Drop, Fields)):
            add(self._row, path, ValueForm("other", mode=type(value).__name__), ())
            self.log.unread[path] = f"has the layout {type(self._layout(path)).__name__}"
        elif what in ("array", "other", "mapping") and (sparse := as_sparse(value)):
            self._sparse(path, sparse)
        elif what == "array":
            self._array(path, value)
        elif what == "number":
            add(self._row, path, _NUMBER, ())
            if isinstance(value, (float, np.floating)) and not isfinite(value):
                self._nonfinite(path, np.asarray(value))
        elif what == "mapping" or what == "record":
            add(
                self._row,
                path,
                _MAPPING if what == "mapping" else ValueForm(what, mode=type(value).__name__),
                (),
            )
            self._inside(path, children(value) or {})
        elif what == "tuple" or what == "list":
            self._sequence(path, value, what)
        elif what == "picture":
            try:
                self._picture(path, value)
            except Exception as error:
                self.failure(self._row, error, path)
        elif what == "absent":
            add(self._row, path, _NONE, ())
        else:
            self._other(path, value)

    def _other(self, path: Path, value: Any) -> None:
        self.log.add(self._row, path, ValueForm("other", mode=type(value).__name__), ())
        if not isinstance(value, _TEXT):
            self.log.unread[path] = f"is of type {type(value).__name__}"
        elif is_image_path(value):
            self.log.unread[path] = "names image files, which were not decoded"
            if named(path) != "label":
                with suppress(Exception):
                    self._note_header((), read_header(os.fsdecode(value)))

    def _sparse(self, path: Path, sparse: SparseParts) -> None:
        backend = backend_of(sparse.values)
        assert backend is not None
        dtype = backend.dtype_name(sparse.values)
        form = _form("sparse", len(sparse.shape), dtype, "", sparse.library)
        self.log.add(self._row, path, form, sparse.shape)
        if (
            dtype_kind(dtype) in "fc"
            and (values := self._on_host(path, sparse.values, backend, dtype)) is not None
        ):
            self._nonfinite(path, values)

    def _on_host(self, path: Path, value: Any, backend: Any, dtype: str) -> Array | None:
        if type(value) is np.ndarray:
            return value
        try:
            return decode_raw(backend.to_numpy(value), dtype)
        except (TypeError, ValueError, RuntimeError):  # Quantised, 8-bit floats, or on the meta device.
            self.log.unread[path] = f"holds {dtype} values that NumPy cannot read"
            return None

    def _inside(self, path: Path, inside: Mapping[Any, Any]) -> None:
        check_depth(path)
        if path not in self.log.overflowing or not path:
            for key, value in inside.items():
                self._visit((*path, key), value)

    def _layout(self, path: Path) -> Any:
        if path not in self._layouts:
            self._layouts[path] = layout_at(self.collator, path)
        return self._layouts[path]

    def _sequence(self, path: Path, value: Any, what: str) -> None:
        add, row, length = self.log.add, self._row, (len(value),)
        if not value:
            return add(row, path, ValueForm("empty", 1), length)
        is_boxes = named(path) == "boxes"
        if is_boxes and len(value) == 4 and is_number(value[0]):
            self._boxes.append((path, [value]))
        if is_number(value[0]):
            try:
                numbers = to_array(list(value))
            except (NotNumbers, ValueError):
                pass
            else:
                add(row, path, _list_form(what, numbers.dtype), length)
                return self._values(path, numbers, numbers.dtype.kind, "")
        if what == "tuple" or not path:
            add(row, path, _TUPLE, length)
            return self._inside(path, dict(enumerate(value)))
        first = value[0]
        if isinstance(first, Mapping):
            is_boxes = isinstance(value, CocoAnnotations) or any(
                "bbox" in e for e in value if isinstance(e, Mapping)
            )
        elif is_boxes:
            is_boxes = any(isinstance(row, (list, tuple)) and len(row) == 4 for row in value)
        elif isinstance(first, (list, tuple)):
            shape = len(value), len(first)
            is_boxes = role_of(path, shape, "float64", picture=False, after_image=True) == "boxes"
        if is_boxes:
            self._boxes.append((path, value))
            return add(row, path, _ENTRIES._replace(role="boxes"), length)
        if not isinstance(first, _TEXT):
            self.log.unread[path] = f"is a list of {type(first).__name__}, of which only the length was read"
        return add(row, path, _ENTRIES, length)

    def _array(self, path: Path, value: Any) -> None:
        key = type(value), value.dtype
        if key not in self._arrays:
            backend = backend_of(value)
            assert backend is not None
            dtype = backend.dtype_name(value)
            self._arrays[key] = backend, dtype, dtype_kind(dtype), backend.role(value)
        backend, dtype, family, typed = self._arrays[key]
        shape = () if getattr(value, "is_nested", False) else tuple(value.shape)
        if family not in "biufc" or None in shape:
            if family not in "SU" and "string" not in str(value.dtype):
                self.log.unread[path] = "is a ragged tensor, or an array of objects"
            return self.log.add(self._row, path, ValueForm("other", mode=type(value).__name__), ())
        if shape == (0,):
            return self.log.add(self._row, path, ValueForm("empty", 1, dtype), shape)
        # Typed boxes may be rotated, with five or eight numbers each.
        role = "" if typed in (None, "boxes") else typed
        if len(shape) > 1 and not role:
            role = role_of(path, shape, dtype, picture=False, after_image=self._size is not None)
            role = "boxes" if shape[1:] == (4,) and hasattr(value, "canvas_size") else role
        form = _form("array", len(shape), "" if 0 in shape else dtype, "", backend.name, role, typed)
        self.log.add(self._row, path, form, shape)
        if role == "image" and self._size is None and len(shape) > 1:
            height, width = spatial_axes(shape)
            self._size = shape[height], shape[width]
        if 0 in shape:
            return None
        if not role and shape[-2:] == self._size and named(path) in ("position", "label"):
            self.log.unread[path] = "has its image's size, but nothing says that it is a mask to judge"
        if role == "boxes" or (shape == (4,) and named(path) == "boxes"):
            self._boxes.append((path, value))
        elif len(shape) == 2 and shape[1] > 4 and self.judge_labels and family != "b":
            self._rows_with_boxes(path, value, backend, dtype)
        if family in "iu" and self.judge_labels and key_has(path, _EDGES):
            self._edges.append((path, backend.to_numpy(value)))
        elif len(shape) and not key_has(path, "^edge|^face"):
            self._longest = max(self._longest, shape[0])
        if family in "fc" or (role != "image" and (role == "mask" or self._fill(path) is not None)):
            host = self._on_host(path, value, backend, dtype)
            if host is not None:
                self._values(path, host, family, role)
        return None

    def _rows_with_boxes(self, path: Path, value: Any, backend: Any, dtype: str) -> None:
        """YOLO's rows are a class and four fractions. In other wide rows, nothing tells which numbers are the box."""
        name = named(path)
        may_be_yolo = value.shape[1] == 5 and (
            name == "boxes" or (name != "image" and self._size is not None)
        )
        rows = self._on_host(path, value, backend, dtype) if may_be_yolo else None
        if rows is not None and np.abs(rows[:, 1:]).max() <= 1 and (np.rint(rows[:, 0]) == rows[:, 0]).all():
            self._boxes.append((path, rows[:, 1:]))
        elif name == "boxes":
            self.log.unread[path] = f"has {value.shape[1]} numbers a row, so its boxes were not judged"

    def _picture(self, path: Path, value: Any) -> None:
        if type(value) is Header:
            header = value
        elif isinstance(value, LazyImage):
            header = value.header()
        else:
            # Pillow reads a file on first use, and only then finds that it is cut short.
            value.load()
            header = Header.of(value)
        size, mode = (header.height, header.width), header.mode
        bands, dtype = _bands(mode)
        shape = size if bands == 1 else (*size, bands)
        role = role_of(path, shape, dtype, picture=True, after_image=self._size is not None)
        if isinstance(value, LazyImage) and path == ("label",):
            role = "mask"
        self.log.add(self._row, path, _form("picture", len(shape), dtype, mode, None, role), shape)
        if header.has_frames:
            self.log.mark(self._row, ("frames", path, ""))
        if role == "image" and self._size is None:
            self._size = size
            self._note_header(path, header)
        if role == "mask" and self.judge_labels:
            values = np.asarray(value.open() if isinstance(value, LazyImage) else value)
            self._values(path, values, dtype_kind(dtype), role)
            if header.format == "JPEG":
                self.log.mark(self._row, ("jpeg", path, ""))
        elif mode == "F" and (not isinstance(value, LazyImage) or value.decode):
            self._nonfinite(path, np.asarray(value.open() if isinstance(value, LazyImage) else value))

    def _note_header(self, path: Path, header: Header) -> None:
        if header.orientation != 1:
            self.log.mark(self._row, ("turned", path, str(header.orientation)))
            self._turned = header.upright != (header.height, header.width)

    def _fill(self, path: Path) -> Any:
        own = getattr(self._layout(path), "fill", None) if self.collator.layouts else None
        return self.collator.fill if own is None else own

    def _values(self, path: Path, values: Array, family: str, role: str) -> None:
        log = self.log
        if family in "fc":
            # One pass in BLAS, with nothing allocated: any NaN or infinity shows in the sum of squares.
            flat = values.ravel("K")
            total = flat.dot(flat) if flat.itemsize > 2 else np.inf
            if total - total != 0:
                self._nonfinite(path, flat)
        if role == "mask" and self.judge_labels and family != "c":
            self._mask(path, values)
        fill = self._fill(path) if family in "iu" and role in ("", "mask") else None
        if fill is not None and is_number(fill) and (count := np.count_nonzero(values == fill)):
            log.mark(self._row, ("fill", path, ""), f"{count:,} of its values")

    def _mask(self, path: Path, values: Array) -> None:
        content = mask_content(values)
        self.log.mark(self._row, ("mask", path, content))
        if values.itemsize > 1 and content not in ("zeros", "ones", "white") and values.max() > WHITE:
            self.log.mark(self._row, ("many-classes", path, ""))
        if (
            content in ("white", "classes")
            and values.flat[0] == values.flat[-1] == values.min() == values.max()
        ):
            self.log.mark(self._row, ("constant", path, f"{values.flat[0]:g}"))
        if values.ndim == 3 and min(values.shape) <= MOST_CHANNELS and not channels_agree(values):
            self.log.mark(self._row, ("coloured", path, ""))

    def _nonfinite(self, path: Path, values: Array) -> None:
        if not np.isfinite(values).all():
            counts = {"NaN": np.isnan(values).sum(), "infinite": np.isinf(values).sum()}
            seen = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
            self.log.mark(self._row, ("nan", path, "NaN" if counts["NaN"] else "infinity"), seen)


def layout_at(collator: Collate, path: Path) -> Any:
    """The user's layout for a path as the doctor reads it, which under `Flatten()` begins with a position."""
    if collator._rules.flattens:
        return collator._rules.layout(path[1:]) if path else None
    return collator._rules.layout(path)


def _plain(path: Path, value: Any) -> Any:
    """Another library's container as the collator would read it. A graph is opened, to see its attributes."""
    if holds_objects(value):
        return list(value)
    if container_of(value) == "graph":
        return as_dict(value)
    field = Field(path, [value], None, SampleOrigin([0], None))
    with suppress(BatchError):
        unwrap(field)
    return field.values[0]


_form = cache(ValueForm)


@cache
def _list_form(what: str, dtype: np.dtype[Any]) -> ValueForm:
    return ValueForm("list" if what == "list" else "numbers", 1, dtype.name)


@cache
def _bands(mode: str) -> tuple[int, str]:
    described = import_optional("PIL.ImageMode").getmode(mode)
    return len(described.bands), np.dtype(described.typestr).name
