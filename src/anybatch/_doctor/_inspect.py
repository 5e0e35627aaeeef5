"""Looking at one sample. This runs for every sample, so it must cost little beside loading it."""

from __future__ import annotations

import os
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from math import isfinite
from typing import Any

import numpy as np

from anybatch._backends import backend_of
from anybatch._collate import Drop, Fields, Keep
from anybatch._collate._kinds import kind_of
from anybatch._collate._numbers import NotNumbers, to_array
from anybatch._doctor._ledger import Form, Ledger
from anybatch._doctor._roles import plane, role_of
from anybatch._doctor._sources import OnDisk
from anybatch._dtypes import Array, decode, kind
from anybatch._errors import require
from anybatch._loader import Collate
from anybatch._paths import Path
from anybatch._sizes import Header
from anybatch._tree import check_depth, children, is_number

_NONE, _ENTRIES, _TUPLE, _MAPPING = (
    Form("none"),
    Form("entries", 1),
    Form("tuple", 1),
    Form("mapping", mode="dict"),
)
_NUMBER = Form("number")
_UNDECODED = (OnDisk, Header)
_MOST_CAUSES = 8
_OVERHANG = 1.05
"""Real boxes often reach a little beyond the edge."""


@dataclass
class Inspector:
    """Writes each sample into a ledger. `coco` is the dataset's index of annotations, if it has one."""

    collator: Collate
    coco: Any = None
    ledger: Ledger = field(default_factory=Ledger)

    def __post_init__(self) -> None:
        self._row = 0
        self._size: tuple[int, int] | None = None
        self._boxes: list[tuple[Path, Any]] = []
        self._arrays: dict[tuple[type, Any], tuple[Any, str, str, str | None]] = {}
        self._layouts: dict[Path, Any] = {}

    def sample(self, row: int, sample: Any) -> None:
        self._row, self._size = row, None
        self._boxes.clear()
        self._visit((), sample)
        if self._size is not None:
            for path, boxes in self._boxes:
                # What only looks like boxes may hold anything.
                with suppress(TypeError, ValueError, LookupError, RuntimeError):
                    self._check_boxes(path, boxes, *self._size)

    def failure(self, row: int, error: BaseException, path: Path = ()) -> None:
        text = str(error).strip().partition("\n")[0][:200]
        cause = type(error).__name__
        name = "unreadable" if isinstance(error, OSError) else "raises"
        name = "bomb" if cause.startswith("DecompressionBomb") else name
        if name == "raises":
            *_, (frame, line) = traceback.walk_tb(error.__traceback__)
            cause += f" in {frame.f_code.co_name} ({os.path.basename(frame.f_code.co_filename)}:{line})"
            known = [mark for mark in self.ledger.marks if mark[0] == name]
            cause = cause if len(known) < _MOST_CAUSES or (name, path, cause) in known else "other errors"
        self.ledger.mark(
            row, (name, path, cause if name == "raises" else ""), f"{type(error).__name__}: {text}"
        )

    def _visit(self, path: Path, value: Any) -> None:
        what, add = "picture" if type(value) in _UNDECODED else kind_of(value), self.ledger.add
        if self.collator.layouts and isinstance(self._layout(path), (Keep, Drop, Fields)):
            add(self._row, path, Form("other", mode=type(value).__name__), ())
        elif what == "array":
            self._array(path, value)
        elif what == "number":
            add(self._row, path, _NUMBER, ())
            if isinstance(value, (float, np.floating)) and not isfinite(value):
                self._nonfinite(path, np.asarray(value))
        elif what == "mapping" or what == "record":
            add(self._row, path, _MAPPING if what == "mapping" else Form(what, mode=type(value).__name__), ())
            self._inside(path, children(value) or {})
        elif what == "tuple" or what == "list":
            self._sequence(path, value, what)
        elif what == "picture":
            try:
                self._picture(path, value)
            except Exception as error:
                self.failure(self._row, error, path)
        else:
            add(self._row, path, _NONE if value is None else Form("other", mode=type(value).__name__), ())

    def _inside(self, path: Path, inside: Mapping[Any, Any]) -> None:
        check_depth(path)
        if path not in self.ledger.crowded or not path:
            for key, value in inside.items():
                self._visit((*path, key), value)

    def _layout(self, path: Path) -> Any:
        if path not in self._layouts:
            self._layouts[path] = self.collator._rules.layout(path)
        return self._layouts[path]

    def _sequence(self, path: Path, value: Any, what: str) -> None:
        add, row, length = self.ledger.add, self._row, (len(value),)
        if not value:
            return add(row, path, Form("empty", 1), length)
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
        annotated = isinstance(first, Mapping) and "bbox" in first
        nested = isinstance(first, (list, tuple)) and (len(value), len(first))
        if annotated or (
            nested and role_of(path, nested, "float64", picture=False, after_image=True) == "boxes"
        ):
            self._boxes.append((path, value))
            return add(row, path, _ENTRIES._replace(role="boxes"), length)
        return add(row, path, _ENTRIES, length)

    def _array(self, path: Path, value: Any) -> None:
        key = type(value), value.dtype
        if key not in self._arrays:
            backend = backend_of(value)
            assert backend is not None
            dtype = backend.dtype_name(value)
            self._arrays[key] = backend, dtype, kind(dtype), backend.role(value)
        backend, dtype, family, typed = self._arrays[key]
        shape = () if getattr(value, "is_nested", False) else tuple(value.shape)
        if family not in "biufc" or None in shape:
            return self.ledger.add(self._row, path, Form("other", mode=type(value).__name__), ())
        if shape == (0,):
            return self.ledger.add(self._row, path, Form("empty", 1, dtype), shape)
        role = typed or ""
        if len(shape) > 1 and not role:
            role = role_of(path, shape, dtype, picture=False, after_image=self._size is not None)
            role = "boxes" if shape[1:] == (4,) and hasattr(value, "canvas_size") else role
        form = _form("array", len(shape), "" if 0 in shape else dtype, "", backend.name, role, typed)
        self.ledger.add(self._row, path, form, shape)
        if role == "image" and self._size is None and len(shape) > 1:
            height, width = plane(shape)
            self._size = shape[height], shape[width]
        if 0 in shape:
            return None
        if role == "boxes":
            self._boxes.append((path, value))
        if family in "fc" or (role != "image" and (role == "mask" or self._fill(path) is not None)):
            try:
                host = value if type(value) is np.ndarray else decode(backend.to_numpy(value), dtype)
            except (TypeError, ValueError, RuntimeError):  # Sparse, quantised or 8-bit floats.
                return None
            self._values(path, host, family, role)
        return None

    def _picture(self, path: Path, value: Any) -> None:
        if type(value) in _UNDECODED:
            header = value if type(value) is Header else value.header()
            size, mode = (header.height, header.width), header.mode
            if header.upright != size:
                self.ledger.mark(self._row, ("turned", path, ""), f"EXIF orientation {header.orientation}")
        else:
            # Pillow reads a file on first use, and only then finds that it is cut short.
            value.load()
            size, mode = (value.height, value.width), value.mode
        bands, dtype = _bands(mode)
        shape = size if bands == 1 else (*size, bands)
        role = role_of(path, shape, dtype, picture=True, after_image=self._size is not None)
        self.ledger.add(self._row, path, _form("picture", len(shape), dtype, mode, None, role), shape)
        if role == "image" and self._size is None:
            self._size = size
        elif role == "mask" and (path not in self.ledger.multiclass or self._fill(path) is not None):
            self._values(
                path, np.asarray(value.open() if type(value) is OnDisk else value), kind(dtype), role
            )

    def _fill(self, path: Path) -> Any:
        own = getattr(self._layout(path), "fill", None) if self.collator.layouts else None
        return self.collator.fill if own is None else own

    def _values(self, path: Path, values: Array, family: str, role: str) -> None:
        ledger = self.ledger
        if family in "fc":
            # One pass in BLAS, with nothing allocated: any NaN or infinity shows in the sum of squares.
            flat = values.ravel("K")
            total = flat.dot(flat) if flat.itemsize > 2 else np.inf
            if total - total != 0:
                self._nonfinite(path, flat)
        if role == "mask" and path not in ledger.multiclass and family != "b":
            white = np.count_nonzero(values == 255)
            if white < np.count_nonzero(values):
                ledger.multiclass.add(path)
            elif white:
                ledger.mark(self._row, ("white", path, ""), f"{white / values.size:.0%} of it is 255")
        fill = self._fill(path) if family in "iu" and role in ("", "mask") else None
        if fill is not None and is_number(fill) and (count := np.count_nonzero(values == fill)):
            ledger.mark(self._row, ("fill", path, ""), f"{count:,} of its values")

    def _nonfinite(self, path: Path, values: Array) -> None:
        if not np.isfinite(values).all():
            counts = {"NaN": np.isnan(values).sum(), "infinite": np.isinf(values).sum()}
            seen = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
            self.ledger.mark(self._row, ("nan", path, "NaN" if counts["NaN"] else "infinity"), seen)

    def _check_boxes(self, path: Path, value: Any, height: int, width: int) -> None:
        made_for, orders = getattr(value, "canvas_size", None), ("xy", "yx")
        if isinstance(value, list) and isinstance(first := value[0], Mapping):
            corners = [(x + w, y + h) for x, y, w, h in (entry["bbox"] for entry in value)]
            right, bottom = map(max, zip(*corners))
            orders = orders[:1]  # type: ignore[assignment]
            stored = self.coco and self.coco.anns.get(first.get("id"))
            if stored and list(stored["bbox"]) == list(first["bbox"]):
                image = self.coco.imgs[stored["image_id"]]
                made_for = image["height"], image["width"]
        else:
            backend = backend_of(value)
            numbers = (backend.to_numpy(value) if backend else np.array(value)).ravel().tolist()
            right, bottom = max(numbers[::2]), max(numbers[1::2])
        mark = self.ledger.mark
        if made_for is not None and tuple(made_for) != (height, width):
            name = "swapped" if tuple(made_for) == (width, height) else "stale"
            seen = f"annotated at {made_for[0]} x {made_for[1]}, but the image is {height} x {width}"
            return mark(self._row, (name, path, ""), seen)
        if max(right, bottom) <= min(height, width):
            return None
        for order, x, y in zip(orders, (right, bottom), (bottom, right)):
            if x > width * _OVERHANG + 1 or y > height * _OVERHANG + 1:
                seen = f"they reach x={x:.0f}, y={y:.0f} in an image {width} wide and {height} high"
                mark(self._row, ("outside", path, order if len(orders) > 1 else ""), seen)
        return None


_form = cache(Form)


@cache
def _list_form(what: str, dtype: np.dtype[Any]) -> Form:
    return Form("list" if what == "list" else "numbers", 1, dtype.name)


@cache
def _bands(mode: str) -> tuple[int, str]:
    described = require("PIL.ImageMode", extra="images").getmode(mode)
    return len(described.bands), np.dtype(described.typestr).name
