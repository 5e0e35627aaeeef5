"""A trial of the chosen layouts."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from anybatch._collate import Layout, learn, rehearse
from anybatch._core import BatchError, Path, format_path
from anybatch._doctor._context import CheckContext
from anybatch._doctor._fixes import choose_framework
from anybatch._loader import Collate

_TRIAL_SAMPLES = 12


def trial_samples(context: CheckContext) -> dict[int, Any]:
    """A few samples by index: the smallest and the largest of each form, and those that a stream left."""
    if context.file_dataset or choose_framework(context) == "tensorflow":
        return {}  # Files are not loaded, and a graph also batches what the collator refuses, such as ragged tensors.
    rows: dict[int, None] = {}
    for field in context.fields:
        for group in field.groups:
            valid = ~context.faulty[group.rows]
            if valid.any() and (not context.stream or field.path == ()):
                elements = group.shapes[valid].prod(axis=1, dtype=np.float64)
                rows.update(dict.fromkeys(group.rows[valid][[elements.argmin(), elements.argmax()]].tolist()))
    rows.update(
        dict.fromkeys(
            row for row in context.scan.stream_samples if row < context.count and not context.faulty[row]
        )
    )
    read = {row: context.sample(row) for row in sorted([*rows][:_TRIAL_SAMPLES])}
    return {row: sample for row, sample in read.items() if sample is not None}


def check_layouts(context: CheckContext, layouts: Mapping[Path, Layout], samples: Mapping[int, Any]) -> None:
    """Have the collator itself judge some samples of every form, for faults that no other check knows."""
    if not samples:
        return
    collator = Collate(
        {format_path(path): layout for path, layout in layouts.items()}, fill=context.collator.fill
    )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            rehearse(learn(collator, [*samples.values()]), [*samples.values()], [*samples])
    except BatchError as error:
        message, *details = str(error).splitlines()
        blamed = [field.path for field in context.fields if field.path and f" {field.name}: " in message]
        if not blamed and context.collator.layouts:
            raise
        context.kept.add(path := blamed[0] if blamed else ())
        details = [line for line in details if line.startswith("  dataset")]
        indices = [
            row
            for row in samples
            if any(f" {row}{end}" in line.partition(":")[0] + "," for line in details for end in " ,")
        ]
        context.report(
            "unbatchable",
            "error",
            path,
            indices,
            message,
            advice="Mend it, or keep it as a list.",
            details=details,
        )
