"""Everything known about the dataset under examination, and the findings so far."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from anybatch._collate import Column, Field, Keep, Layout, Pad, SampleOrigin, source
from anybatch._core import Array, Path, format_path, get_field
from anybatch._doctor._finding import Finding, Severity
from anybatch._doctor._flaws import Remark
from anybatch._doctor._inspect import layout_at
from anybatch._doctor._ledger import EXAMPLES
from anybatch._doctor._names import files_in, listed_files, on_disk
from anybatch._doctor._pipeline import Pipeline
from anybatch._doctor._scan import Scan, guarded
from anybatch._doctor._skipped import Skipped
from anybatch._doctor._sources import Source
from anybatch._doctor._track import Track
from anybatch._loader import Collate
from anybatch._sizes import Header, Seen, Survey, is_image_path, read_header

Descriptions: TypeAlias = Mapping[int, str] | Callable[[int], str]
"""What a sample holds, by its index."""

_NAMED = 1000
_WRITTEN_OUT = 20
_GLANCE = 256


@dataclass
class Case:
    """`faulty` flags the samples to leave out until they are mended, and `kept` the fields to keep as lists."""

    dataset: Any
    scan: Scan
    stream: bool
    pipeline: Pipeline
    collator: Collate
    ignore_index: int
    ignore_index_is_known: bool
    """Whether the caller or the dataset gave it. Otherwise it is only the usual one."""
    again: str
    """The source of a call that examines the dataset as this one does."""
    split: str = ""
    """The dataset's name in a config."""
    findings: list[Finding] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    """The checks that were not made, or not on every sample."""
    kept: set[Path] = field(default_factory=set)
    optional: set[Path] = field(default_factory=set)
    """Fields for which an empty array stands in."""
    changes: dict[Path, dict[str, Any]] = field(default_factory=dict)
    """Options of a field's layout that a finding asks for."""
    links: list[list[tuple[Path, int]]] = field(default_factory=list)
    """Axes that vary together."""
    flattens: bool = False
    """Whether each item is a list of samples. Paths then begin with a position, which a layout leaves out."""

    def __post_init__(self) -> None:
        self.ledger = self.scan.ledger
        self.count = self.ledger.count
        self.faulty = np.zeros(self.count, bool)
        self.all_tracks = {
            path: Track(path, groups, self.count) for path, groups in self.ledger.groups().items()
        }

    @property
    def source(self) -> Source | None:
        return self.dataset if isinstance(self.dataset, Source) else None

    @property
    def is_read_by_toolkit(self) -> bool:
        return self.source is not None and self.source.is_read_by_toolkit

    @property
    def tracks(self) -> list[Track]:
        """Every field and structure, apart from what lies inside a kept one."""
        paths = self.all_tracks.items()
        return [
            track for path, track in paths if not any(path[:depth] in self.kept for depth in range(len(path)))
        ]

    @property
    def leaders_first(self) -> list[Track]:
        """Images and boxes before the fields that follow their sizes."""
        return sorted(self.tracks, key=lambda track: {"image": 0, "boxes": 1}.get(track.role, 2))

    @property
    def arrays(self) -> list[Track]:
        return [track for track in self.tracks if track.is_array and track.path not in self.kept]

    @cached_property
    def image(self) -> Track | None:
        return next((track for track in self.arrays if track.role == "image"), None)

    def declared(self, path: Path) -> Any:
        """The user's own layout for a field, or None."""
        return Keep() if path in self.kept else layout_at(self.collator, path)

    def column(self, track: Track) -> Column:
        """A field as the collator's own rules take it, with no data and the shapes of some sound samples."""
        usual, rows = track.usual, np.flatnonzero(~self.faulty)
        rows = rows[:: len(rows) // _GLANCE + 1] if len(rows) else np.zeros(1, int)
        shapes = list(map(tuple, track.table[rows].clip(min=0).tolist()))
        layout = self.declared(track.path) or Pad()
        field = Field(
            track.path[self.flattens :], [], layout, SampleOrigin((), None), rules=self.collator._rules
        )
        channel_axis = -3 if usual.typed == "image" else None
        return Column(field, shapes, usual.dtype or "float32", role=usual.typed, channel_axis=channel_axis)

    def survey(self, layouts: Mapping[Path, Layout] | None = None) -> Survey:
        """The sound samples' shapes, as the loaders look at them."""
        sound = ~self.faulty if self.faulty.any() else slice(None)
        tables = {t.path: t.table[sound] for t in self.arrays if t.known[sound].any()}
        chosen = {path: (layouts or {}).get(path) or self.declared(path) for path in tables}
        return Survey(tables, {path: Seen((), layout, ()) for path, layout in chosen.items() if layout})

    def sample(self, row: int) -> Any:
        """The sample, or None if it cannot be had again."""
        if self.stream:
            return self.scan.witnesses.get(row)
        with suppress(Exception), guarded():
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
            return on_disk(self.dataset, row, self.files(row, load=load))
        return []

    def file(self, row: int, path: Path, *, load: bool = True) -> str:
        files, track = self.files(row, load=load), self.all_tracks.get(path)
        label = path == ("label",) if self.source else track is not None and track.role == "mask"
        return files[-1 if label else 0] if files else ""

    def header(self, file: str) -> Header | None:
        with suppress(Exception), guarded():
            return read_header(file) if is_image_path(file) else None
        return None

    def share(self, rows: Sequence[int] | Array) -> str:
        if len(rows) == self.count > 1:
            return f"all {self.count:,} samples"
        return f"{len(rows):,} of {self.count:,} sample{'s' if self.count > 1 else ''}"

    def checked_some(self, rows: Sequence[int] | Array, checked: int, question: str) -> None:
        """Own up to a check that was made on only `checked` of these samples."""
        if checked < len(rows):
            self.skipped.append(
                Skipped("check", f"{question}, in all but {checked} of {len(rows):,} samples.")
            )

    def remark(self, remark: Remark, path: Path = ()) -> None:
        details = [f"  {line}" for line in remark.details[:EXAMPLES]]
        if len(remark.details) > EXAMPLES:
            details.append(f"  and {len(remark.details) - EXAMPLES:,} more")
        kind, severity, message, advice, _ = remark
        self.report(kind, severity, path, (), message, advice=advice, seen={}, details=details)

    def files_of(self, kind: str, files: Sequence[str]) -> tuple[str, str]:
        """Source for the label files of a finding: lines that must come first, and an expression."""
        if len(files) <= _WRITTEN_OUT:
            return "", source(list(dict.fromkeys(files)))
        again = self.again if self.scan.stopped is None else f"{self.again[:-1]}, limit={self.count})"
        wanted = source((kind, "label", self.split))
        lines = [
            "import anybatch as ab",
            "",
            f"findings = [f for f in {again}.findings if (f.kind, f.path, f.split) == {wanted}]",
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
            seen = self.all_tracks[path].describe
        describe = seen if callable(seen) else lambda row: seen.get(row, "")
        first = indices[:EXAMPLES]
        files = [file(row) if file else self.file(row, path) for row in first]
        if any(files):
            rest = indices[EXAMPLES : None if self.source else _NAMED]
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
