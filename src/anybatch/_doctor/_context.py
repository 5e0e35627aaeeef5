"""Everything known about the dataset under examination, and the findings so far."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from anybatch._collate import Column, Field, Keep, Layout, Pad, SampleOrigin, source
from anybatch._core import Array, Path, format_path, get_field
from anybatch._doctor._results import DatasetRemark, Finding, Severity, Skipped
from anybatch._doctor._scanning import MOST_EXAMPLES, ScannedField, ScanResult, layout_at
from anybatch._doctor._sources import FileDataset, files_in, find_on_disk, listed_files, refuse_huge_images
from anybatch._doctor._transforms import TransformPipeline
from anybatch._loader import Collate
from anybatch._sizes import Header, Seen, Survey, is_image_path, read_header

Descriptions: TypeAlias = Mapping[int, str] | Callable[[int], str]
"""What a sample holds, by its index."""

_NAMED = 1000
_WRITTEN_OUT = 20
_PROBED_ROWS = 256


@dataclass
class CheckContext:
    """`faulty` flags the samples to leave out until they are mended, and `kept` the fields to keep as lists."""

    dataset: Any
    scan: ScanResult
    stream: bool
    pipeline: TransformPipeline
    collator: Collate
    ignore_index: int
    ignore_index_is_known: bool
    """Whether the caller or the dataset gave it. Otherwise it is only the usual one."""
    doctor_call: str
    """The source of a call that examines the dataset as this one does."""
    split: str = ""
    """The dataset's name in a config."""
    findings: list[Finding] = dataclasses.field(default_factory=list)
    skipped: list[Skipped] = dataclasses.field(default_factory=list)
    """The checks that were not made, or not on every sample."""
    kept: set[Path] = dataclasses.field(default_factory=set)
    optional: set[Path] = dataclasses.field(default_factory=set)
    """Fields for which an empty array stands in."""
    layout_changes: dict[Path, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """Options of a field's layout that a finding asks for."""
    linked_axes: list[list[tuple[Path, int]]] = dataclasses.field(default_factory=list)
    """Axes that vary together."""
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
        return self.dataset if isinstance(self.dataset, FileDataset) else None

    @property
    def is_read_by_toolkit(self) -> bool:
        return self.file_dataset is not None and self.file_dataset.is_read_by_toolkit

    @property
    def fields(self) -> list[ScannedField]:
        """Every field and structure, apart from what lies inside a kept one."""
        paths = self.all_fields.items()
        return [
            field for path, field in paths if not any(path[:depth] in self.kept for depth in range(len(path)))
        ]

    @property
    def fields_images_first(self) -> list[ScannedField]:
        """Images and boxes before the fields that follow their sizes."""
        return sorted(self.fields, key=lambda field: {"image": 0, "boxes": 1}.get(field.role, 2))

    @property
    def arrays(self) -> list[ScannedField]:
        return [field for field in self.fields if field.is_array and field.path not in self.kept]

    @cached_property
    def image(self) -> ScannedField | None:
        return next((field for field in self.arrays if field.role == "image"), None)

    def partners(self, path: Path) -> list[Path]:
        """The other fields that share an axis with this one."""
        others: list[Path] = []
        for group in self.linked_axes:
            paths = [own for own, _ in group]
            if path in paths:
                others += [other for other in paths if other != path]
        return list(dict.fromkeys(others))

    # TEMPORARY: the names that _toolkits.configs still uses.
    ledger = property(lambda self: self.log)
    tracks = property(lambda self: self.fields)
    all_tracks = property(lambda self: self.all_fields)

    def user_layout(self, path: Path) -> Any:
        """The user's own layout for a field, or None."""
        return Keep() if path in self.kept else layout_at(self.collator, path)

    def column(self, field: ScannedField) -> Column:
        """A field as the collator's own rules take it, with no data and the shapes of some sound samples."""
        usual, rows = field.usual, np.flatnonzero(~self.faulty)
        rows = rows[:: len(rows) // _PROBED_ROWS + 1] if len(rows) else np.zeros(1, int)
        shapes = list(map(tuple, field.shapes[rows].clip(min=0).tolist()))
        layout = self.user_layout(field.path) or Pad()
        collated = Field(
            field.path[self.flattens :], [], layout, SampleOrigin((), None), rules=self.collator._rules
        )
        channel_axis = -3 if usual.typed == "image" else None
        return Column(collated, shapes, usual.dtype or "float32", role=usual.typed, channel_axis=channel_axis)

    def survey(self, layouts: Mapping[Path, Layout] | None = None) -> Survey:
        """The sound samples' shapes, as the loaders look at them."""
        valid = ~self.faulty if self.faulty.any() else slice(None)
        tables = {t.path: t.shapes[valid] for t in self.arrays if t.has_shape[valid].any()}
        chosen = {path: (layouts or {}).get(path) or self.user_layout(path) for path in tables}
        return Survey(tables, {path: Seen((), layout, ()) for path, layout in chosen.items() if layout})

    def sample(self, row: int) -> Any:
        """The sample, or None if it cannot be had again."""
        if self.stream:
            return self.scan.stream_samples.get(row)
        with suppress(Exception), refuse_huge_images():
            return self.dataset[row]
        return None

    def value(self, row: int, path: Path) -> Any:
        with suppress(Exception):
            return get_field(self.sample(row), path)
        return None

    def files(self, row: int, *, load: bool = True) -> list[str]:
        # A dataset is free to give these attributes any meaning.
        with suppress(Exception):
            listed = [] if self.stream else listed_files(self.dataset, row)
            return listed or (files_in(self.sample(row)) if load else [])
        return []

    def files_on_disk(self, row: int, *, load: bool = True) -> list[str]:
        """The sample's image files that can be found, the label's last."""
        with suppress(Exception):
            return find_on_disk(self.dataset, row, self.files(row, load=load))
        return []

    def file(self, row: int, path: Path, *, load: bool = True) -> str:
        files, field = self.files(row, load=load), self.all_fields.get(path)
        label = path == ("label",) if self.file_dataset else field is not None and field.role == "mask"
        return files[-1 if label else 0] if files else ""

    def header(self, file: str) -> Header | None:
        with suppress(Exception), refuse_huge_images():
            return read_header(file) if is_image_path(file) else None
        return None

    def share(self, rows: Sequence[int] | Array) -> str:
        if len(rows) == self.count > 1:
            return f"all {self.count:,} samples"
        return f"{len(rows):,} of {self.count:,} sample{'s' if self.count > 1 else ''}"

    def note_partial_check(self, rows: Sequence[int] | Array, checked: int, question: str) -> None:
        """Own up to a check that was made on only `checked` of these samples."""
        if checked < len(rows):
            self.skipped.append(
                Skipped("check", f"{question}, in all but {checked} of {len(rows):,} samples.")
            )

    def remark(self, remark: DatasetRemark, path: Path = ()) -> None:
        details = [f"  {line}" for line in remark.details[:MOST_EXAMPLES]]
        if len(remark.details) > MOST_EXAMPLES:
            details.append(f"  and {len(remark.details) - MOST_EXAMPLES:,} more")
        kind, severity, message, advice, _ = remark
        self.report(kind, severity, path, (), message, advice=advice, seen={}, details=details)

    def label_files_code(self, kind: str, files: Sequence[str]) -> tuple[str, str]:
        """Source for the label files of a finding: lines that must come first, and an expression."""
        if len(files) <= _WRITTEN_OUT:
            return "", source(list(dict.fromkeys(files)))
        doctor_call = (
            self.doctor_call if self.scan.stopped is None else f"{self.doctor_call[:-1]}, limit={self.count})"
        )
        wanted = source((kind, "label", self.split))
        lines = [
            "import anybatch as ab",
            "",
            f"findings = [f for f in {doctor_call}.findings if (f.kind, f.path, f.split) == {wanted}]",
        ]
        return "\n".join(lines) + "\n", "{file for finding in findings for file in finding.files}"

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
        """Add a finding. One with no `fix` of its own is mended by the loader call.

        `leave_out` has that call skip these samples, unless they are most of a dataset that could be batched.
        """
        indices = tuple(np.asarray(rows).tolist())
        if seen is None:
            seen = self.all_fields[path].describe
        describe = seen if callable(seen) else lambda row: seen.get(row, "")
        first = indices[:MOST_EXAMPLES]
        files = [file(row) if file else self.file(row, path) for row in first]
        if any(files):
            rest = indices[MOST_EXAMPLES : None if self.file_dataset else _NAMED]
            later = [self.file(row, path, load=False) for row in rest]
            files += later if any(later) else []
        if leave_out and (severity == "error" or 2 * len(indices) <= self.count):
            self.faulty[list(indices)] = True
        elif leave_out:
            advice += " They are too many to leave out."
        self.findings.append(
            Finding(
                kind,
                severity,
                format_path(path),
                message[0].upper() + message[1:],
                indices,
                tuple(files) if any(files) else (),
                tuple(map(describe, first)),
                tuple(details),
                advice,
                fix,
                self.split,
            )
        )
