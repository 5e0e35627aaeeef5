"""A trial of the loader call: the real collator gets a few samples, to catch what no other check knows."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

import numpy as np

from anybatch._collate import check_batchable, with_inferred_hints
from anybatch._core import BatchError, Tree, format_path
from anybatch._doctor._context import CheckContext
from anybatch._doctor._fixes import choose_framework, choose_layouts
from anybatch._doctor._results import Skipped
from anybatch._loader import Collate

_TRIAL_SAMPLES = 12
_MOST_ROUNDS = 4


def try_collating(context: CheckContext) -> dict[int, Tree]:
    """Report and keep each field that the collator refuses. Returns the samples that were tried, by index."""
    if context.file_dataset:
        return {}  # Its files are not loaded.
    if choose_framework(context) == "tensorflow":
        # A graph also batches what the collator refuses, such as ragged tensors.
        context.skipped.append(Skipped("check", "A trial of the loader call, which is not made for tf.data."))
        return {}
    for _ in range(_MOST_ROUNDS):
        kept = len(context.kept)
        samples = _trial_samples(context)
        if samples:
            _collate(context, samples)
        if len(context.kept) == kept:
            break
    if context.count > _TRIAL_SAMPLES:
        message = "A trial of the loader call on every sample. Only a few of each type and size were batched."
        context.skipped.append(Skipped("check", message))
    return samples


def _trial_samples(context: CheckContext) -> dict[int, Tree]:
    """The smallest and the largest valid sample of each form, and those that were kept from a stream."""
    rows = []
    for field in context.fields:
        if context.stream and field.path:
            continue
        for group in field.groups:
            valid = ~context.faulty[group.rows]
            if valid.any():
                elements = group.shapes[valid].prod(axis=1, dtype=np.float64)
                rows += group.rows[valid][[elements.argmin(), elements.argmax()]].tolist()
    rows += [row for row in context.scan.stream_samples if row < context.count and not context.faulty[row]]
    chosen = list(dict.fromkeys(rows))[:_TRIAL_SAMPLES]
    samples = {row: context.sample(row) for row in sorted(chosen)}
    return {row: sample for row, sample in samples.items() if sample is not None}


def _collate(context: CheckContext, samples: Mapping[int, Tree]) -> None:
    chosen = choose_layouts(context, samples).by_path
    layouts = {format_path(path): layout for path, layout in chosen.items()}
    collator = Collate(layouts, fill=context.collator.fill)
    batch = list(samples.values())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            check_batchable(with_inferred_hints(collator, batch), batch, list(samples))
    except BatchError as error:
        # The collator's error names the field on its first line, and the samples on the lines below.
        message, *lines = str(error).splitlines()
        blamed = [field.path for field in context.fields if field.path and f" {field.name}: " in message]
        if not blamed and context.collator.layouts:
            raise  # It is about the user's own layouts.
        path = blamed[0] if blamed else ()
        context.kept.add(path)
        details = [line for line in lines if line.startswith("  dataset")]
        named_rows = set()
        for line in details:
            named_rows.update(line.partition(":")[0].replace(",", " ").split())
        rows = [row for row in samples if str(row) in named_rows]
        advice = "Correct it, or keep it as a list."
        context.report("unbatchable", "error", path, rows, message, advice=advice, details=details)
