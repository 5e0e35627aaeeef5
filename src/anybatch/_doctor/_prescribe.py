"""The loader call that suits a dataset, as source code to paste, and a trial of its layouts."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from anybatch._collate import Layout, learn, rehearse, source
from anybatch._core import BatchError, Path, format_path
from anybatch._doctor._case import Case
from anybatch._doctor._finding import Finding, printable
from anybatch._doctor._layouts import Layouts
from anybatch._loader import Collate

_REHEARSED = 12
_LISTED = 20
_BY_PACKAGE = {"torch": "torch", "paddle": "paddle", "tensorflow": "tensorflow", "grain": "jax"}
_SUBSETS = {"torch": "torch.utils.data", "paddle": "paddle.io"}


def sound_samples(case: Case) -> dict[int, Any]:
    """A few samples by index: the smallest and the largest of each form, and those that a stream left."""
    if case.source or choose_framework(case) == "tensorflow":
        return {}  # Files are not loaded, and a graph also batches what the collator refuses, such as ragged tensors.
    rows: dict[int, None] = {}
    for track in case.tracks:
        for group in track.groups:
            sound = ~case.faulty[group.rows]
            if sound.any() and (not case.stream or track.path == ()):
                elements = group.shapes[sound].prod(axis=1, dtype=np.float64)
                rows.update(dict.fromkeys(group.rows[sound][[elements.argmin(), elements.argmax()]].tolist()))
    rows.update(
        dict.fromkeys(row for row in case.scan.witnesses if row < case.count and not case.faulty[row])
    )
    read = {row: case.sample(row) for row in sorted([*rows][:_REHEARSED])}
    return {row: sample for row, sample in read.items() if sample is not None}


def check_layouts(case: Case, layouts: Mapping[Path, Layout], samples: Mapping[int, Any]) -> None:
    """Have the collator itself judge some samples of every form, for faults that no other check knows."""
    if not samples:
        return
    collator = Collate(
        {format_path(path): layout for path, layout in layouts.items()}, fill=case.collator.fill
    )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            rehearse(learn(collator, [*samples.values()]), [*samples.values()], [*samples])
    except BatchError as error:
        message, *details = str(error).splitlines()
        blamed = [track.path for track in case.tracks if track.path and f" {track.name}: " in message]
        if not blamed and case.collator.layouts:
            raise
        case.kept.add(path := blamed[0] if blamed else ())
        details = [line for line in details if line.startswith("  dataset")]
        indices = [
            row
            for row in samples
            if any(f" {row}{end}" in line.partition(":")[0] + "," for line in details for end in " ,")
        ]
        case.report(
            "unbatchable",
            "error",
            path,
            indices,
            message,
            advice="Mend it, or keep it as a list.",
            details=details,
        )


def choose_framework(case: Case, wanted: str | None = None) -> str:
    """The one wanted if its loader takes this dataset, or else the dataset's own, its arrays', or one at hand."""
    if case.source and (for_format := wanted or case.source.framework):
        return for_format
    packages = (str(base.__module__).partition(".")[0] for base in type(case.dataset).__mro__)
    own = next((_BY_PACKAGE[package] for package in packages if package in _BY_PACKAGE), None)
    if case.stream and case.faulty.any() and own != "tensorflow":
        return "numpy"  # Leaving samples out makes it a plain generator.
    if wanted == "numpy" or (
        wanted and not case.stream and (wanted != "tensorflow" or not case.faulty.any())
    ):
        return wanted
    if own or case.stream:
        return own or "numpy"
    used = {track.usual.framework for track in case.arrays}
    if used & {"tensorflow", "jax"}:
        return "numpy"
    present = [name for name in _SUBSETS if name in used] + [
        name for name in _SUBSETS if sys.modules.get(name)
    ]
    return next(iter(present), "torch" if find_spec("torch") else "numpy")


def loader_call(
    case: Case,
    layouts: Layouts,
    *,
    framework: str,
    batch_size: int,
    bucket_by: Path | None,
) -> str:
    entries = []
    for path, layout in layouts.by_path.items():
        if path in layouts.remarks:
            entries.append(f"# {printable(layouts.remarks[path])}")
        entries.append(f"{source(format_path(path))}: ab.{layout!r},")
    table = "{\n" + "".join(f"    {entry}\n" for entry in entries) + "}"
    fill = [f"fill={source(case.collator.fill)}"] * (case.collator.fill is not None)
    options = ["layouts=layouts"] * bool(entries) + fill
    imports, lines = ["import anybatch as ab"], _leave_out(case, framework)
    if framework == "torch" and layouts.for_pyg:
        imports += ["from torch_geometric.data import Batch"]
        entries, options, bucket_by = [], ["collate_fn=Batch.from_data_list"], None
    if case.source:
        keys = ", ".join(f"{source(track.path[0])}: ..." for track in case.tracks if len(track.path) == 1)
        lines = [f"# For a dataset that returns {{{keys}}}{', once the files are mended' * bool(lines)}."]
        if case.source.caution:
            lines.append(f"# {case.source.caution}")
    lines += [f"layouts = {table}"] * bool(entries)
    size = f"batch_size={batch_size}"
    if framework in _SUBSETS:
        imports += [f"from anybatch.{framework} import DataLoader"]
        if any("Subset(" in line for line in lines):
            imports += [f"from {_SUBSETS[framework]} import Subset"]
        order = ["shuffle=True"] * (not case.stream) + ["bucket=True"] * (bucket_by is not None)
        lines += [f"loader = DataLoader({', '.join(['dataset', size, *order, *options])})"]
    elif framework in ("tensorflow", "jax"):
        order = ["bucket=True"] * (bucket_by is not None)
        if bucket_by and framework == "tensorflow":
            order = [f"bucket_by={source(format_path(bucket_by))}"]
        lines += [f"loader = ab.{framework}.batch({', '.join(['dataset', size, *order, *options])})"]
    else:
        lines += [f"collate = ab.Collate({', '.join(['layouts'] * bool(entries) + fill)})"]
        key = "1" if bucket_by is None else f"np.shape({_accessor(case, bucket_by)})"
        imports = ["import numpy as np"] * (bucket_by is not None) + imports
        samples = "dataset" if case.stream or any("__getitem__" in line for line in lines) else "samples"
        lines += ["samples = map(dataset.__getitem__, range(len(dataset)))"] * (samples == "samples")
        lines += [f"loader = map(collate, ab.bucket({samples}, key=lambda sample: {key}, {size}))"]
    used = [
        line for line in imports if line != "import anybatch as ab" or any("ab." in code for code in lines)
    ]
    return "\n".join([*used, "", *lines])


def _accessor(case: Case, path: Path) -> str:
    parents = (case.all_tracks[path[:depth]].usual.kind for depth in range(len(path)))
    return "sample" + "".join(
        f".{key}" if parent == "record" else f"[{source(key)}]" for parent, key in zip(parents, path)
    )


def _leave_out(case: Case, framework: str) -> list[str]:
    if not (count := int(case.faulty.sum())):
        return []
    if case.scan.stopped == "failing" or count == case.count:
        return ["# The errors above have to be mended first."]
    listed = source(np.flatnonzero(case.faulty).tolist()) if count <= _LISTED else f"{case.again}.faulty"
    which = "faulty sample until it is" if count == 1 else f"{count:,} faulty samples until they are"
    lines = [f"# Leave out the {which} mended."]
    if case.stream:
        lines += ["# They are found by position, so examine and filter the stream before any shuffle."]
    if framework == "tensorflow":
        kept = "dataset.enumerate().filter(lambda at, _: tf.reduce_all(at != faulty)).map(lambda _, sample: sample)"
        return [
            *lines,
            "import tensorflow as tf",
            f'faulty = tf.constant({listed}, "int64")',
            f"dataset = {kept}",
        ]
    lines += [f"faulty = set({listed})" if count > _LISTED else f"faulty = {{{listed[1:-1]}}}"]
    sound = "[index for index in range(len(dataset)) if index not in faulty]"
    if case.stream:
        return [*lines, "dataset = (sample for index, sample in enumerate(dataset) if index not in faulty)"]
    if framework in _SUBSETS:
        return [*lines, f"dataset = Subset(dataset, {sound})"]
    if framework == "jax":
        return [
            *lines,
            "import grain",
            f"dataset = grain.MapDataset.source({sound}).map(dataset.__getitem__)",
        ]
    return [*lines, f"dataset = map(dataset.__getitem__, {sound})"]


def with_fixes(case: Case, loader: str) -> Sequence[Finding]:
    """The findings, with the loader call as the fix of each that has none of its own."""
    findings = []
    for finding in case.findings:
        fix = finding.fix or loader
        leaves_out = bool(finding.indices) and bool(case.faulty[list(finding.indices)].all())
        words = case.source.leave_out(finding.indices) if case.source and leaves_out else None
        if words is not None and not finding.fix:
            finding = replace(finding, advice=f"{finding.advice} {words}".rstrip())
        elif case.source and leaves_out and not finding.fix:
            fix = f"faulty = {{{', '.join(map(source, finding.files[:_LISTED]))}}}"
            if len(finding.files) > _LISTED:
                fix = f"import anybatch as ab\n\nfindings = {case.again}.findings\n"
                fix += f"faulty = {{file for f in findings if f.kind == {source(finding.kind)} for file in f.files}}"
            fix += "\nfiles = [file for file in files if str(file) not in faulty]"
            finding = replace(finding, advice=f"{finding.advice} Until then, leave their samples out:")
        elif leaves_out and not finding.fix and not case.faulty.all():
            finding = replace(
                finding, advice=f"{finding.advice} Until then, the loader call leaves them out."
            )
        findings.append(replace(finding, fix=fix))
    return findings
