"""Writes the loader call that suits a dataset, as source code that runs as it stands.

The code expects a variable `dataset`, and defines `loader`. For PyTorch, with one faulty sample, it is:

    import anybatch as ab
    from anybatch.torch import DataLoader
    from torch.utils.data import Subset

    # Leave out the faulty sample until it is corrected.
    faulty = {7}
    dataset = Subset(dataset, [index for index in range(len(dataset)) if index not in faulty])
    layouts = {
        "label": ab.Pad(fill=255),
    }
    loader = DataLoader(dataset, batch_size=16, shuffle=True, bucket=True, layouts=layouts)
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from anybatch._collate import to_source
from anybatch._core import Path, format_path
from anybatch._doctor._context import CheckContext
from anybatch._doctor._fixes._layouts import ChosenLayouts
from anybatch._doctor._results import Finding, printable
from anybatch._doctor._sources import FileDataset

_MOST_LISTED = 20
_FRAMEWORK_OF_PACKAGE = {"torch": "torch", "paddle": "paddle", "tensorflow": "tensorflow", "grain": "jax"}
_DATA_MODULES = {"torch": "torch.utils.data", "paddle": "paddle.io"}
"""The frameworks for which we have a `DataLoader`, with the module of their `Subset`."""


def choose_framework(context: CheckContext, wanted: str | None = None) -> str:
    """The one wanted if its loader takes this dataset, or else the dataset's own, its arrays', or one at hand."""
    if context.file_dataset:
        framework = wanted or context.file_dataset.framework
        if framework:
            return framework
    own = _framework_of_class(type(context.dataset))
    has_faulty = context.faulty.any()
    if wanted == "numpy" or (context.stream and has_faulty and own != "tensorflow"):
        return "numpy"  # Leaving samples out of a stream makes it a plain generator.
    if wanted and not context.stream and not (wanted == "tensorflow" and has_faulty):
        return wanted
    if own:
        return own
    used = {field.usual.framework for field in context.arrays}
    if context.stream or used & {"tensorflow", "jax"}:
        return "numpy"
    for name in _DATA_MODULES:
        if name in used:
            return name
    for name in _DATA_MODULES:
        if sys.modules.get(name):
            return name
    return "torch" if find_spec("torch") else "numpy"


def _framework_of_class(dataset_class: type) -> str | None:
    for base in dataset_class.__mro__:
        package = str(base.__module__).partition(".")[0]
        if package in _FRAMEWORK_OF_PACKAGE:
            return _FRAMEWORK_OF_PACKAGE[package]
    return None


def loader_call(
    context: CheckContext, layouts: ChosenLayouts, *, framework: str, batch_size: int, bucket_by: Path | None
) -> str:
    """`bucket_by` is the field to group samples by, or None if grouping would save little."""
    imports = []
    if context.file_dataset:
        lines = _describe_samples(context, context.file_dataset)
    else:
        lines = _leave_out(context, framework)

    collate_options = []
    if framework == "torch" and layouts.for_pyg:
        imports.append("from torch_geometric.data import Batch")
        collate_options.append("collate_fn=Batch.from_data_list")
        bucket_by = None
    else:
        if layouts.by_path:
            lines += _layout_lines(layouts)
            collate_options.append("layouts=layouts")
        if context.collator.fill is not None:
            collate_options.append(f"fill={to_source(context.collator.fill)}")

    if framework == "numpy":
        arguments = ", ".join(collate_options).removeprefix("layouts=")
        lines.append(f"collate = ab.Collate({arguments})")
        lines += _numpy_loader(context, batch_size, bucket_by, is_filtered="__getitem__" in "".join(lines))
    else:
        function = f"ab.{framework}.batch"
        options = ["dataset", f"batch_size={batch_size}"]
        if framework in _DATA_MODULES:
            function = "DataLoader"
            imports.append(f"from anybatch.{framework} import DataLoader")
            if any("Subset(" in line for line in lines):
                imports.append(f"from {_DATA_MODULES[framework]} import Subset")
            if not context.stream:
                options.append("shuffle=True")
        if bucket_by and framework == "tensorflow":
            options.append(f"bucket_by={to_source(format_path(bucket_by))}")
        elif bucket_by is not None:
            options.append("bucket=True")
        lines.append(f"loader = {function}({', '.join(options + collate_options)})")

    if any("ab." in line for line in lines):
        imports.insert(0, "import anybatch as ab")
    if framework == "numpy" and bucket_by is not None:
        imports.insert(0, "import numpy as np")
    return "\n".join([*imports, "", *lines])


def _describe_samples(context: CheckContext, dataset: FileDataset) -> list[str]:
    """Comments for a user who gave a path, and so has yet to write the dataset."""
    keys = ", ".join(f"{to_source(field.path[0])}: ..." for field in context.fields if len(field.path) == 1)
    condition = ", once the files are corrected" if context.faulty.any() else ""
    lines = [f"# For a dataset that returns {{{keys}}}{condition}."]
    if dataset.caution:
        lines.append(f"# {dataset.caution}")
    return lines


def _layout_lines(layouts: ChosenLayouts) -> list[str]:
    lines = ["layouts = {"]
    for path, layout in layouts.by_path.items():
        if path in layouts.remarks:
            lines.append(f"    # {printable(layouts.remarks[path])}")
        lines.append(f"    {to_source(format_path(path))}: ab.{layout!r},")
    lines.append("}")
    return lines


def _numpy_loader(
    context: CheckContext, batch_size: int, bucket_by: Path | None, *, is_filtered: bool
) -> list[str]:
    """`is_filtered` says that earlier lines have made `dataset` an iterator."""
    lines = []
    samples = "dataset"
    if not context.stream and not is_filtered:
        samples = "samples"
        lines.append("samples = map(dataset.__getitem__, range(len(dataset)))")
    key = "1" if bucket_by is None else f"np.shape({_field_expression(context, bucket_by)})"
    batches = f"ab.bucket({samples}, key=lambda sample: {key}, batch_size={batch_size})"
    lines.append(f"loader = map(collate, {batches})")
    return lines


def _field_expression(context: CheckContext, path: Path) -> str:
    """Source for one field of `sample`, such as `sample["target"].boxes`."""
    expression = "sample"
    for depth, key in enumerate(path):
        if context.all_fields[path[:depth]].usual.kind == "record":
            expression += f".{key}"
        else:
            expression += f"[{to_source(key)}]"
    return expression


def _leave_out(context: CheckContext, framework: str) -> list[str]:
    """Lines that take the faulty samples out of `dataset`."""
    count = int(context.faulty.sum())
    if not count:
        return []
    if context.scan.stopped == "failing" or count == context.count:
        return ["# The errors above have to be corrected first."]
    if count == 1:
        lines = ["# Leave out the faulty sample until it is corrected."]
    else:
        lines = [f"# Leave out the {count:,} faulty samples until they are corrected."]
    if context.stream:
        lines.append("# They are found by position, so examine and filter the stream before any shuffle.")

    if count <= _MOST_LISTED:
        as_list = to_source(np.flatnonzero(context.faulty).tolist())
        as_set = f"{{{as_list[1:-1]}}}"
    else:
        as_list = f"{context.doctor_call}.faulty"
        as_set = f"set({as_list})"
    if framework == "tensorflow":
        kept = "dataset.enumerate().filter(lambda at, _: tf.reduce_all(at != faulty)).map(lambda _, sample: sample)"
        return [
            *lines,
            "import tensorflow as tf",
            f'faulty = tf.constant({as_list}, "int64")',
            f"dataset = {kept}",
        ]

    lines.append(f"faulty = {as_set}")
    valid = "[index for index in range(len(dataset)) if index not in faulty]"
    if context.stream:
        lines.append("dataset = (sample for index, sample in enumerate(dataset) if index not in faulty)")
    elif framework in _DATA_MODULES:
        lines.append(f"dataset = Subset(dataset, {valid})")
    elif framework == "jax":
        lines.append("import grain")
        lines.append(f"dataset = grain.MapDataset.source({valid}).map(dataset.__getitem__)")
    else:
        lines.append(f"dataset = map(dataset.__getitem__, {valid})")
    return lines


def with_fixes(context: CheckContext, loader: str) -> Sequence[Finding]:
    """The findings, each with a fix. One that has none of its own gets the loader call, or a filter of files."""
    findings = []
    for finding in context.findings:
        if not finding.fix:
            further_advice, fix = _default_fix(context, finding, loader)
            advice = f"{finding.advice} {further_advice}".rstrip()
            finding = replace(finding, advice=advice, fix=fix)
        findings.append(finding)
    return findings


def _default_fix(context: CheckContext, finding: Finding, loader: str) -> tuple[str, str]:
    """Further advice, which may be empty, and the fix."""
    is_left_out = finding.indices and context.faulty[list(finding.indices)].all()
    if not is_left_out:
        return "", loader
    if not context.file_dataset:
        if context.faulty.all():
            return "", loader
        return "Until then, the loader call leaves them out.", loader
    words = context.file_dataset.leave_out(finding.indices)
    if words is not None:
        return words, loader

    if len(finding.files) <= _MOST_LISTED:
        lines = [f"faulty = {{{', '.join(map(to_source, finding.files))}}}"]
    else:
        lines = [
            "import anybatch as ab",
            "",
            f"findings = {context.doctor_call}.findings",
            f"faulty = {{file for f in findings if f.kind == {to_source(finding.kind)} for file in f.files}}",
        ]
    lines.append("files = [file for file in files if str(file) not in faulty]")
    return "Until then, leave their samples out:", "\n".join(lines)
