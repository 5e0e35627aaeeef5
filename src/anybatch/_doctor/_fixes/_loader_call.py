"""The loader call that suits a dataset, as source code to paste, and a trial of its layouts."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from anybatch._collate import source
from anybatch._core import Path, format_path
from anybatch._doctor._context import CheckContext
from anybatch._doctor._fixes._layouts import ChosenLayouts
from anybatch._doctor._results import Finding, printable

_LISTED = 20
_BY_PACKAGE = {"torch": "torch", "paddle": "paddle", "tensorflow": "tensorflow", "grain": "jax"}
_SUBSETS = {"torch": "torch.utils.data", "paddle": "paddle.io"}


def choose_framework(context: CheckContext, wanted: str | None = None) -> str:
    """The one wanted if its loader takes this dataset, or else the dataset's own, its arrays', or one at hand."""
    if context.file_dataset and (for_format := wanted or context.file_dataset.framework):
        return for_format
    packages = (str(base.__module__).partition(".")[0] for base in type(context.dataset).__mro__)
    own = next((_BY_PACKAGE[package] for package in packages if package in _BY_PACKAGE), None)
    if context.stream and context.faulty.any() and own != "tensorflow":
        return "numpy"  # Leaving samples out makes it a plain generator.
    if wanted == "numpy" or (
        wanted and not context.stream and (wanted != "tensorflow" or not context.faulty.any())
    ):
        return wanted
    if own or context.stream:
        return own or "numpy"
    used = {field.usual.framework for field in context.arrays}
    if used & {"tensorflow", "jax"}:
        return "numpy"
    present = [name for name in _SUBSETS if name in used] + [
        name for name in _SUBSETS if sys.modules.get(name)
    ]
    return next(iter(present), "torch" if find_spec("torch") else "numpy")


def loader_call(
    context: CheckContext,
    layouts: ChosenLayouts,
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
    fill = [f"fill={source(context.collator.fill)}"] * (context.collator.fill is not None)
    options = ["layouts=layouts"] * bool(entries) + fill
    imports, lines = ["import anybatch as ab"], _leave_out(context, framework)
    if framework == "torch" and layouts.for_pyg:
        imports += ["from torch_geometric.data import Batch"]
        entries, options, bucket_by = [], ["collate_fn=Batch.from_data_list"], None
    if context.file_dataset:
        keys = ", ".join(f"{source(field.path[0])}: ..." for field in context.fields if len(field.path) == 1)
        lines = [f"# For a dataset that returns {{{keys}}}{', once the files are mended' * bool(lines)}."]
        if context.file_dataset.caution:
            lines.append(f"# {context.file_dataset.caution}")
    lines += [f"layouts = {table}"] * bool(entries)
    size = f"batch_size={batch_size}"
    if framework in _SUBSETS:
        imports += [f"from anybatch.{framework} import DataLoader"]
        if any("Subset(" in line for line in lines):
            imports += [f"from {_SUBSETS[framework]} import Subset"]
        order = ["shuffle=True"] * (not context.stream) + ["bucket=True"] * (bucket_by is not None)
        lines += [f"loader = DataLoader({', '.join(['dataset', size, *order, *options])})"]
    elif framework in ("tensorflow", "jax"):
        order = ["bucket=True"] * (bucket_by is not None)
        if bucket_by and framework == "tensorflow":
            order = [f"bucket_by={source(format_path(bucket_by))}"]
        lines += [f"loader = ab.{framework}.batch({', '.join(['dataset', size, *order, *options])})"]
    else:
        lines += [f"collate = ab.Collate({', '.join(['layouts'] * bool(entries) + fill)})"]
        key = "1" if bucket_by is None else f"np.shape({_accessor(context, bucket_by)})"
        imports = ["import numpy as np"] * (bucket_by is not None) + imports
        samples = "dataset" if context.stream or any("__getitem__" in line for line in lines) else "samples"
        lines += ["samples = map(dataset.__getitem__, range(len(dataset)))"] * (samples == "samples")
        lines += [f"loader = map(collate, ab.bucket({samples}, key=lambda sample: {key}, {size}))"]
    used = [
        line for line in imports if line != "import anybatch as ab" or any("ab." in code for code in lines)
    ]
    return "\n".join([*used, "", *lines])


def _accessor(context: CheckContext, path: Path) -> str:
    parents = (context.all_fields[path[:depth]].usual.kind for depth in range(len(path)))
    return "sample" + "".join(
        f".{key}" if parent == "record" else f"[{source(key)}]" for parent, key in zip(parents, path)
    )


def _leave_out(context: CheckContext, framework: str) -> list[str]:
    if not (count := int(context.faulty.sum())):
        return []
    if context.scan.stopped == "failing" or count == context.count:
        return ["# The errors above have to be mended first."]
    listed = (
        source(np.flatnonzero(context.faulty).tolist())
        if count <= _LISTED
        else f"{context.doctor_call}.faulty"
    )
    which = "faulty sample until it is" if count == 1 else f"{count:,} faulty samples until they are"
    lines = [f"# Leave out the {which} mended."]
    if context.stream:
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
    valid = "[index for index in range(len(dataset)) if index not in faulty]"
    if context.stream:
        return [*lines, "dataset = (sample for index, sample in enumerate(dataset) if index not in faulty)"]
    if framework in _SUBSETS:
        return [*lines, f"dataset = Subset(dataset, {valid})"]
    if framework == "jax":
        return [
            *lines,
            "import grain",
            f"dataset = grain.MapDataset.source({valid}).map(dataset.__getitem__)",
        ]
    return [*lines, f"dataset = map(dataset.__getitem__, {valid})"]


def with_fixes(context: CheckContext, loader: str) -> Sequence[Finding]:
    """The findings, with the loader call as the fix of each that has none of its own."""
    findings = []
    for finding in context.findings:
        fix = finding.fix or loader
        leaves_out = bool(finding.indices) and bool(context.faulty[list(finding.indices)].all())
        words = (
            context.file_dataset.leave_out(finding.indices) if context.file_dataset and leaves_out else None
        )
        if words is not None and not finding.fix:
            finding = replace(finding, advice=f"{finding.advice} {words}".rstrip())
        elif context.file_dataset and leaves_out and not finding.fix:
            fix = f"faulty = {{{', '.join(map(source, finding.files[:_LISTED]))}}}"
            if len(finding.files) > _LISTED:
                fix = f"import anybatch as ab\n\nfindings = {context.doctor_call}.findings\n"
                fix += f"faulty = {{file for f in findings if f.kind == {source(finding.kind)} for file in f.files}}"
            fix += "\nfiles = [file for file in files if str(file) not in faulty]"
            finding = replace(finding, advice=f"{finding.advice} Until then, leave their samples out:")
        elif leaves_out and not finding.fix and not context.faulty.all():
            finding = replace(
                finding, advice=f"{finding.advice} Until then, the loader call leaves them out."
            )
        findings.append(replace(finding, fix=fix))
    return findings
