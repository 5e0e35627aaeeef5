"""What a check works with: the scanned dataset, the findings so far, and the decisions that they led to."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from anybatch._collate import Column, Field, Keep, Layout, Pad, SampleOrigin, to_source
from anybatch._core import Array, Path, Tree, format_path, get_field
from anybatch._doctor._results import DatasetRemark, Finding, Severity, Skipped, pluralize
from anybatch._doctor._scanning import MOST_EXAMPLES, ScannedField, ScanResult, layout_at
from anybatch._doctor._sources import FileDataset, files_in, find_on_disk, listed_files, refuse_huge_images
from anybatch._doctor._transforms import TransformPipeline
from anybatch._loader import Collate
from anybatch._sizes import ImageHeader, MeasuredField, ShapeSurvey, is_image_path, read_header

Descriptions: TypeAlias = Mapping[int, str] | Callable[[int], str]
"""What a sample holds, by its index."""

FieldAxis: TypeAlias = tuple[Path, int]

_MOST_FILES_LOOKED_UP = 1000
_MOST_FILES_IN_CODE = 20
_PROBED_ROWS = 256


@dataclass
class CheckContext:
    """One dataset during its examination.

    A check reads `fields`, `arrays`, `image` and `log`, and calls `report`. It may read a few samples again with
    `sample` or `value`. The attributes from `findings` on are what checks write, and shape the loader call.
    """

    dataset: Any
    scan: ScanResult
    stream: bool
    """Whether the dataset has no indices, so that it cannot be read again."""
    pipeline: TransformPipeline
    collator: Collate
    """It holds the user's own layouts and fill."""
    ignore_index: int
    ignore_index_is_known: bool
    """Whether the caller or the dataset gave it. Otherwise it is only the usual one."""
    doctor_call: str
    """The source of an `ab.doctor` call that examines the dataset as this one does."""
    split: str = ""
    """The dataset's name in a config."""

    findings: list[Finding] = dataclasses.field(default_factory=list)
    skipped: list[Skipped] = dataclasses.field(default_factory=list)
    """The checks that were not made, or not on every sample."""
    faulty: Array = dataclasses.field(init=False)
    """A flag for each sample that the loader call leaves out. Later checks ignore these samples."""
    kept: set[Path] = dataclasses.field(default_factory=set)
    """Fields that cannot be batched, and get the layout `Keep()`."""
    optional: set[Path] = dataclasses.field(default_factory=set)
    """Fields that some samples lack, for which an empty array stands in."""
    layout_changes: dict[Path, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """Options of a field's layout that a finding asks for."""
    linked_axes: list[list[FieldAxis]] = dataclasses.field(default_factory=list)
    """Groups of axes that vary together."""
    flattens: bool = False
    """Whether each item is a list of samples. Paths then begin with a position, which a layout leaves out."""

    def __post_init__(self) -> None:
        self.log = self.scan.log
        self.count = self.log.count
        self.faulty = np.zeros(self.count, bool)
        self.all_fields = {
            path: ScannedField(path, groups, self.count) for path, groups in self.log.groups().items()
        }

    @property
    def file_dataset(self) -> FileDataset | None:
        """The dataset, if the doctor made it from a path. The user's code then has not run."""
        return self.dataset if isinstance(self.dataset, FileDataset) else None

    @property
    def is_read_by_toolkit(self) -> bool:
        return self.file_dataset is not None and self.file_dataset.is_read_by_toolkit

    @property
    def fields(self) -> list[ScannedField]:
        """Every field and every container, apart from what lies inside a kept one."""
        return [field for field in self.all_fields.values() if not self._is_inside_kept(field.path)]

    def _is_inside_kept(self, path: Path) -> bool:
        return any(path[:depth] in self.kept for depth in range(len(path)))

    @property
    def fields_images_first(self) -> list[ScannedField]:
        """Images and boxes before the fields that follow their sizes."""
        return sorted(self.fields, key=lambda field: {"image": 0, "boxes": 1}.get(field.role, 2))

    @property
    def arrays(self) -> list[ScannedField]:
        """The fields that are batched as arrays: arrays, PIL images and lists of numbers."""
        return [field for field in self.fields if field.is_array and field.path not in self.kept]

    @cached_property
    def image(self) -> ScannedField | None:
        """The first field that looks like an image."""
        for field in self.arrays:
            if field.role == "image":
                return field
        return None

    def valid_rows(self, field: ScannedField) -> Array:
        """The indices of the samples that are not faulty, and in which the field has its usual rank."""
        return np.flatnonzero(field.has_shape & ~self.faulty)

    def extent(self, field: ScannedField) -> tuple[tuple[int, int], ...]:
        """The least and greatest length of each axis, among the valid samples."""
        return field.extent(~self.faulty)

    def ragged_axes(self, field: ScannedField) -> list[int]:
        """The axes whose length varies among the valid samples."""
        return [axis for axis, (low, high) in enumerate(self.extent(field)) if low < high]

    def is_linked(self, path: Path, axis: int) -> bool:
        """Whether this axis varies together with one of another field."""
        return any((path, axis) in group for group in self.linked_axes)

    def partners(self, path: Path) -> list[Path]:
        """The other fields that share an axis with this one."""
        others: list[Path] = []
        for group in self.linked_axes:
            paths = [own for own, _ in group]
            if path in paths:
                others += [other for other in paths if other != path]
        return list(dict.fromkeys(others))

    def user_layout(self, path: Path) -> Layout | None:
        """The layout that the user gave this field, or `Keep()` if a check has kept it."""
        return Keep() if path in self.kept else layout_at(self.collator, path)

    def column(self, field: ScannedField) -> Column:
        """A field as the collator's own rules take it, with no data and the shapes of some valid samples."""
        rows = np.flatnonzero(~self.faulty)
        if not len(rows):
            rows = np.zeros(1, int)
        rows = rows[:: len(rows) // _PROBED_ROWS + 1]
        shapes = list(map(tuple, field.shapes[rows].clip(min=0).tolist()))
        layout = self.user_layout(field.path) or Pad()
        path = field.path[1:] if self.flattens else field.path
        collated = Field(path, [], layout, SampleOrigin((), None), rules=self.collator._rules)
        usual = field.usual
        channel_axis = -3 if usual.typed == "image" else None
        return Column(collated, shapes, usual.dtype or "float32", role=usual.typed, channel_axis=channel_axis)

    def survey(self) -> ShapeSurvey:
        """The valid samples' shapes, as the loaders look at them to choose the fields to plan on."""
        valid = ~self.faulty if self.faulty.any() else slice(None)  # A slice makes no copy.
        tables = {}
        with_layouts = {}
        for field in self.arrays:
            if not field.has_shape[valid].any():
                continue
            tables[field.path] = field.shapes[valid]
            if layout := self.user_layout(field.path):
                with_layouts[field.path] = MeasuredField((), layout, ())
        return ShapeSurvey(tables, with_layouts)

    def sample(self, row: int) -> Tree:
        """The sample, read again. None if that raises, or if a stream's sample was not kept."""
        if self.stream:
            return self.scan.stream_samples.get(row)
        with suppress(Exception), refuse_huge_images():
            return self.dataset[row]
        return None

    def value(self, row: int, path: Path) -> Tree:
        """One field of the sample, read again, or None."""
        with suppress(Exception):
            return get_field(self.sample(row), path)
        return None

    def files(self, row: int, *, load: bool = True) -> list[str]:
        """The files that the dataset lists for a sample or, with `load`, those that the sample itself names."""
        # A dataset is free to give its attributes any meaning.
        with suppress(Exception):
            files = [] if self.stream else listed_files(self.dataset, row)
            if not files and load:
                files = files_in(self.sample(row))
            return files
        return []

    def files_on_disk(self, row: int, *, load: bool = True) -> list[str]:
        """The sample's image files that can be found, the label's last."""
        with suppress(Exception):
            return find_on_disk(self.dataset, row, self.files(row, load=load))
        return []

    def file(self, row: int, path: Path, *, load: bool = True) -> str:
        """The file behind one field of a sample, or an empty string."""
        files = self.files(row, load=load)
        if not files:
            return ""
        if self.file_dataset:
            is_label = path == ("label",)
        else:
            is_label = path in self.all_fields and self.all_fields[path].role == "mask"
        return files[-1] if is_label else files[0]

    def header(self, file: str) -> ImageHeader | None:
        """The header of an image file, or None if it cannot be read."""
        with suppress(Exception), refuse_huge_images():
            if is_image_path(file):
                return read_header(file)
        return None

    def share(self, rows: Sequence[int] | Array) -> str:
        """How many samples these are, as in "3 of 50 samples"."""
        if len(rows) == self.count > 1:
            return f"all {self.count:,} samples"
        return f"{len(rows):,} of {pluralize(self.count, 'sample')}"

    def note_partial_check(self, rows: Sequence[int] | Array, checked: int, question: str) -> None:
        """List a check as skipped if it was made on only `checked` of these samples."""
        if checked < len(rows):
            message = f"{question}, in all but {checked} of {len(rows):,} samples."
            self.skipped.append(Skipped("check", message))

    def label_files_code(self, kind: str, files: Sequence[str]) -> tuple[str, str]:
        """Source for the label files of a finding: lines that must come first, and an expression.

        A few files are written out. For many, the code runs the doctor again and takes them from its findings.
        """
        if len(files) <= _MOST_FILES_IN_CODE:
            return "", to_source(list(dict.fromkeys(files)))
        call = self.doctor_call
        if self.scan.stopped is not None:
            call = f"{call[:-1]}, limit={self.count})"
        wanted = to_source((kind, "label", self.split))
        preamble = (
            "import anybatch as ab\n\n"
            f"findings = [f for f in {call}.findings if (f.kind, f.path, f.split) == {wanted}]\n"
        )
        return preamble, "{file for finding in findings for file in finding.files}"

    def remark(self, remark: DatasetRemark, path: Path = ()) -> None:
        """Add a finding that belongs to no sample."""
        details = [f"  {line}" for line in remark.details[:MOST_EXAMPLES]]
        if len(remark.details) > MOST_EXAMPLES:
            details.append(f"  and {len(remark.details) - MOST_EXAMPLES:,} more")
        self.report(
            remark.kind,
            remark.severity,
            path,
            (),
            remark.message,
            advice=remark.advice,
            seen={},
            details=details,
        )

    def report(
        self,
        kind: str,
        severity: Severity,
        path: Path,
        rows: Sequence[int] | Array,
        message: str,
        *,
        advice: str,
        fix: str = "",
        seen: Descriptions | None = None,
        file: Callable[[int], str] | None = None,
        details: Sequence[str] = (),
        leave_out: bool = False,
    ) -> None:
        """Add a finding.

        Args:
            kind: One of `KINDS`.
            severity: "error" if training would stop, "warning" for a likely mistake, or "note".
            path: The field, or `()` for the whole sample.
            rows: The indices of the samples, in order.
            message: What was found. `share(rows)` words their number.
            advice: What to do, in words.
            fix: Source code that does it. Without any, the fix is the loader call.
            seen: What each sample holds. By default its type and shape, which needs `path` to be a field.
            file: Gives the file behind a sample, where the `file` method would choose the wrong one.
            details: Further lines, shown as they are.
            leave_out: Flag the samples as faulty, so that later checks and the loader call skip them. A warning
                about most of the dataset flags none.
        """
        indices = tuple(np.asarray(rows).tolist())
        if seen is None:
            seen = self.all_fields[path].describe
        files = self._finding_files(indices, path, file)
        examples = indices[:MOST_EXAMPLES]
        if callable(seen):
            descriptions = tuple(map(seen, examples))
        else:
            descriptions = tuple(seen.get(row, "") for row in examples)
        if leave_out and (severity == "error" or 2 * len(indices) <= self.count):
            self.faulty[list(indices)] = True
        elif leave_out:
            advice += " They are too many to leave out."
        finding = Finding(
            kind=kind,
            severity=severity,
            path=format_path(path),
            message=message[0].upper() + message[1:],
            indices=indices,
            files=files,
            seen=descriptions,
            details=tuple(details),
            advice=advice,
            fix=fix,
            split=self.split,
        )
        self.findings.append(finding)

    def _finding_files(
        self, rows: Sequence[int], path: Path, find_file: Callable[[int], str] | None
    ) -> tuple[str, ...]:
        """The examples may be read again to name their files. The other samples are only looked up."""
        find_file = find_file or partial(self.file, path=path)
        files = list(map(find_file, rows[:MOST_EXAMPLES]))
        if not any(files):
            return ()
        if not self.file_dataset:
            rows = rows[:_MOST_FILES_LOOKED_UP]
        others = [self.file(row, path, load=False) for row in rows[MOST_EXAMPLES:]]
        if any(others):
            files += others
        return tuple(files)
