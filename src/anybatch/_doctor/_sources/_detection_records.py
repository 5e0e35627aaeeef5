"""TFRecords of the TensorFlow Object Detection API as a dataset, with the flaws that would stop or mislead its decoder.

    the image    its format, and its size against `image/height` and `image/width`
    the objects  the types and lengths of the lists under `image/object`; boxes outside 0 to 1, inside out or flat;
                 classes below 1

Masks are only counted, and keypoints are not read. A finding names the file, the record's number in it, and its
`image/filename`.
"""

from __future__ import annotations

import io
import os
import re
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import isfinite
from typing import Any, BinaryIO

import numpy as np

from anybatch._core import BatchError, first_few, import_optional
from anybatch._doctor._results import Flaw, SampleWithFlaws, Skipped, pluralize, short_repr
from anybatch._doctor._sources._base import FileDataset, LazyImage
from anybatch._doctor._sources._tf_example import ExampleFeature, parse_example
from anybatch._doctor._sources._tfrecord import RecordFile, begins_as_records

_IMAGE, _NAME, _HEIGHT, _WIDTH = "image/encoded", "image/filename", "image/height", "image/width"
_OBJECT = "image/object/"
_LABEL, _TEXT, _MASK = f"{_OBJECT}class/label", f"{_OBJECT}class/text", f"{_OBJECT}mask"
_SIDES = tuple(f"{_OBJECT}bbox/{side}" for side in ("ymin", "xmin", "ymax", "xmax"))
_OF_EACH_OBJECT = {
    **dict.fromkeys([*_SIDES, f"{_OBJECT}area", f"{_OBJECT}weight"], "float_list"),
    **dict.fromkeys([f"{_OBJECT}{key}" for key in ("is_crowd", "difficult", "group_of")], "int64_list"),
    _LABEL: "int64_list",
    _TEXT: "bytes_list",
}
_OF_THE_IMAGE = {
    **dict.fromkeys([_IMAGE, _NAME, "image/format", "image/source_id", "image/key/sha256"], "bytes_list"),
    **dict.fromkeys([_HEIGHT, _WIDTH], "int64_list"),
}
_KINDS = _OF_THE_IMAGE | _OF_EACH_OBJECT
_DECODABLE = ("JPEG", "MPO", "PNG", "GIF", "BMP")
_ROUNDING = 1e-3
_PROBED = 20
_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d+)-of-(?P<total>\d+)(\.\w+)*")


@dataclass(slots=True)
class EmbeddedImage(LazyImage):
    """An image file whose bytes are in a record."""

    content: bytes = b""

    def stream(self) -> BinaryIO:
        return io.BytesIO(self.content)


class DetectionRecords(FileDataset):
    """The records of all the files, in order. With a `limit`, files beyond it are not opened."""

    framework = "tensorflow"
    caution = "Scale the boxes to pixels first: as fractions they do not fit a padded image."

    def __init__(self, title: str, files: Sequence[str], decode: bool, limit: int | None) -> None:
        self.title, self.decode = title, decode
        self.root = os.path.dirname(files[0]) or os.curdir
        self._files: list[RecordFile] = []
        self._first_indices: list[int] = []
        self._positions = array("q")
        self._last_read: RecordFile | None = None
        empty = []
        for file_number, path in enumerate(files):
            if limit is not None and len(self) > limit:
                message = f"{pluralize(len(files) - file_number, 'file')} from {path} on, which the total leaves out."
                self.skipped += (Skipped("files", message, files=tuple(files[file_number:])),)
                break
            file, first = RecordFile(path), len(self)
            self._positions.extend(file.positions())
            file.rewind()
            if len(self) == first:
                empty.append(path)
            else:
                self._files.append(file)
                self._first_indices.append(first)
        if not len(self):
            raise BatchError(f"There are no records in {title}. Close the writer after the last example.")
        if not any(begins_as_records(file.path) for file in self._files):
            raise BatchError(f"{self._files[0].path} is not a TFRecord file: it does not begin as one.")
        if empty:
            message = f"{pluralize(len(empty), 'file')} with no record: {first_few(empty, 3)}."
            self.skipped += (Skipped("files", message, files=tuple(empty)),)
        self.skipped += tuple(_absent_shards(files))
        self._check_features()

    def _check_features(self) -> None:
        keys: set[str] = set()
        parsed = 0
        for index in range(min(len(self), _PROBED)):
            with suppress(OSError):
                keys.update(self._example(index))
                parsed += 1
        if parsed and _IMAGE not in keys:
            raise BatchError(
                f"The records in {self.title} are not those of the Object Detection API: they have no "
                f'"{_IMAGE}", but {first_few([short_repr(key) for key in sorted(keys)], 8) or "no features at all"}.\n'
                "Parse them, and give the doctor that dataset:\n  ab.doctor(dataset.map(parse))"
            )
        if others := sorted(keys - _KINDS.keys()):
            self.skipped += (Skipped("annotations", f"The features {first_few(others)}."),)

    def __len__(self) -> int:
        return len(self._positions)

    def _locate(self, index: int) -> tuple[RecordFile, int]:
        """The record's file, and its number there."""
        file_number = bisect_right(self._first_indices, index) - 1
        return self._files[file_number], index - self._first_indices[file_number]

    def _example(self, index: int) -> dict[str, ExampleFeature]:
        file = self._locate(index)[0]
        if self._last_read is not None and self._last_read is not file:
            self._last_read.rewind()  # It lets go of its buffer.
        self._last_read = file
        return parse_example(file.record(self._positions[index]))

    def __getitem__(self, index: int) -> SampleWithFlaws:
        features = self._example(index)
        sample = SampleWithFlaws()
        values: dict[str, list[Any]] = {}
        for key, kind in _KINDS.items():
            feature = features.get(key, ExampleFeature(kind, []))
            if feature.kind != kind:
                sample.add(("image",), Flaw("feature", f'"{key}" is a {feature.kind}, not a {kind}'))
            elif key in _OF_THE_IMAGE and len(feature.values) > 1:
                sample.add(("image",), Flaw("feature", f'"{key}" has {len(feature.values)} values, not one'))
            values[key] = feature.values if feature.kind == kind else []
        if not values[_IMAGE]:
            raise OSError(f'it has no bytes in "{_IMAGE}"')
        image = sample["image"] = EmbeddedImage("", self.decode, values[_IMAGE][0])
        has_right_types = not sample.flaws
        for flaw in _flaws_of_image(image, values):
            sample.add(("image",), flaw)

        boxes = list(zip(*(values[key] for key in _SIDES)))
        masks = features.get(_MASK)
        if masks is not None and masks.kind == "bytes_list":
            values[_MASK] = masks.values
        if has_right_types:
            for flaw in _flaws_of_objects(boxes, values):
                sample.add(("boxes",), flaw)
        # Boxes and classes have been judged here, by their known format, so only their numbers go on.
        sample["boxes"] = np.zeros((len(boxes), 4), np.float32)
        sample["classes"] = np.zeros(len(boxes), np.int64)
        return sample

    def files(self, index: int) -> list[str]:
        file, number = self._locate(index)
        name = ""
        with suppress(OSError, LookupError, AttributeError):
            name = f" ({self._example(index)[_NAME].values[0].decode(errors='replace')})"
        return [f"{file.path}, record {number}{name}"]

    def checked(self, count: int) -> list[str]:
        pixels = "pixels" if self.decode else "headers"
        return [f"the checksums and features of the records; the {pixels} of their images; boxes and classes"]

    def leave_out(self, rows: Sequence[int]) -> str:
        return "Then write the records again."


def _absent_shards(files: Sequence[str]) -> Iterator[Skipped]:
    """A name such as train.record-00000-of-00003 says how many shards there are."""
    numbers: dict[tuple[str, int], set[str]] = {}
    for match in filter(None, map(_SHARD.fullmatch, files)):
        numbers.setdefault((match["stem"], int(match["total"])), set()).add(match["number"])
    for (stem, total), present in numbers.items():
        if len(present) < total:
            message = f"{total - len(present):,} of the {total:,} shards of {stem}, missing or not given."
            yield Skipped("files", message)


def _flaws_of_image(image: EmbeddedImage, values: Mapping[str, list[Any]]) -> Iterator[Flaw]:
    try:
        with import_optional("PIL.Image").open(image.stream()) as picture:
            size, file_format = (picture.height, picture.width), picture.format
    except Exception:
        return  # The scan opens it next, and reports why it cannot.
    if file_format not in _DECODABLE:
        yield Flaw("format", f"it is a {file_format} file")
    stated = (*values[_HEIGHT][:1], *values[_WIDTH][:1])
    if len(stated) == 2 and stated != size:
        yield Flaw("stated-size", "stated as {} x {}, the image is {} x {}".format(*stated, *size))


def _flaws_of_objects(boxes: Sequence[tuple[float, ...]], values: Mapping[str, list[Any]]) -> Iterator[Flaw]:
    counts = {}
    for key, entries in values.items():
        if key.startswith(_OBJECT) and (entries or key in _SIDES):
            counts[key.removeprefix(_OBJECT)] = len(entries)
    if len(set(counts.values())) > 1:
        lengths = list(counts.values())
        usual = max(lengths, key=lengths.count)
        odd = ", ".join(f"{key} has {count}" for key, count in counts.items() if count != usual)
        yield Flaw("lengths", f"{odd}, and the others have {usual}")
    elif boxes and not values[_LABEL] and not values[_TEXT]:
        yield Flaw("lengths", f"{len(boxes)} in bbox, and none in class/label or class/text")
    lowest = min(values[_LABEL], default=1)
    if lowest < 1:
        yield Flaw("background", f"class/label holds {lowest}")
    for box in boxes:
        top, left, bottom, right = box
        seen = f"xmin {left:g}, xmax {right:g}, ymin {top:g}, ymax {bottom:g}"
        if not isfinite(sum(box)):
            yield Flaw("malformed", seen)
        elif min(box) < -_ROUNDING or max(box) > 1 + _ROUNDING:
            yield Flaw("not-fractions", seen)
        elif right < left or bottom < top:
            yield Flaw("negative", seen)
        elif right == left or bottom == top:
            yield Flaw("flat", seen)
