"""A config from its file to one report on all of its datasets."""

from __future__ import annotations

import os
import random
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from anybatch._core import BatchError, preserved_random_state
from anybatch._doctor import (
    SEVERITIES,
    USUAL_BATCH_SIZE,
    Exhibits,
    Finding,
    Options,
    Report,
    Skipped,
    summarise,
)
from anybatch._toolkits.configs import _paddledet, _paddleseg
from anybatch._toolkits.configs._part import Part
from anybatch._toolkits.configs._toolkit import import_toolkit, origin
from anybatch._toolkits.configs._yaml import Table, load_config


def examine_config(file: str, options: Options) -> Report:
    if options.layouts or options.collator.fill is not None or options.labels or options.images:
        raise TypeError("layouts, fill, labels and images do not go with a config, which has its own.")
    config, is_compression = load_config(file), False
    if isinstance(config.get("Global"), Table) and "reader_config" in config["Global"]:
        config, is_compression = _reader_config(config["Global"]), True
    _check_numbers(config)
    if any(split in config for split in _paddleseg.SPLITS):
        toolkit = import_toolkit("paddleseg")
        jobs = _paddleseg.plan(file, config, options)
    elif any(split in config for split in _paddledet.SPLITS):
        toolkit = import_toolkit("ppdet")
        jobs = _paddledet.plan(file, config, options, is_compression=is_compression)
    else:
        raise BatchError(
            f"{file} is not the config of a PaddleSeg or PaddleDetection run: neither it nor its bases have "
            "train_dataset, val_dataset, TrainDataset or EvalDataset. Give the file that you train with."
        )
    # Seeded, so that random transforms give the same report each time.
    with preserved_random_state(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about the toolkit's own code.
        random.seed(0)
        np.random.seed(0)
        parts, is_interrupted = _run(jobs)
    return _join(file, parts, origin(toolkit), is_interrupted)


def _reader_config(section: Table) -> Table:
    file = str(section["reader_config"])
    if not os.path.isfile(file):
        raise BatchError(
            f"There is no file {file}, the reader_config at {section.places['reader_config']}. It is looked for "
            "from the working folder, so run the doctor where you run the script."
        )
    return load_config(file)


def _check_numbers(config: Table) -> None:
    """Those that the doctor computes with. The toolkits fail on them too, far from the line."""
    sections = [config.get(name) for name in (*_paddleseg.SPLITS, "TrainReader", "EvalReader")]
    for table in (config, *sections):
        for key in ("batch_size", "num_classes", "ignore_index"):
            value = table.get(key) if isinstance(table, Table) else None
            if table and value is not None and not isinstance(value, int):
                raise BatchError(f"{table.places[key]}: {key} must be a whole number, and is {value!r}.")


def _run(jobs: Mapping[str, Callable[[], Part]]) -> tuple[dict[str, Part], bool]:
    """A part for each split, and whether the user interrupted. One that cannot be built is a finding."""
    parts: dict[str, Part] = {}
    for split, job in jobs.items():
        try:
            parts[split] = part = job()
        except BatchError as error:
            finding = Finding("raises", "error", "", str(error), advice="Correct the config.", split=split)
            parts[split] = Part(None, [finding])
        except KeyboardInterrupt:
            if not any(part.case for part in parts.values()):
                raise
            return parts, True
        else:
            if part.case and part.case.scan.stopped == "interrupted":
                return parts, True
    return parts, False


def _join(file: str, parts: Mapping[str, Part], toolkit: str, is_interrupted: bool) -> Report:
    cases = {split: part.case for split, part in parts.items() if part.case}
    findings = [finding for part in parts.values() for finding in part.findings]
    if not cases:
        raise BatchError("\n".join(finding.message for finding in findings))
    findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))

    checked = [f"{split}: {part.checked}" for split, part in parts.items() if part.checked]
    skipped: list[Skipped] = []
    lines = []
    for split, part in parts.items():
        skipped += [replace(entry, message=f"{split}: {entry.message}") for entry in part.skipped]
        for purpose, command in part.commands.items():
            if command not in lines:
                lines += [f"# {purpose}", command]
    first = next(iter(cases.values()))
    stops = [case.scan.stopped for case in cases.values() if case.scan.stopped]
    return Report(
        name=file,
        findings=tuple(findings),
        fields=summarise(first),
        costs=(),
        loader="\n".join(lines),
        faulty=tuple(np.flatnonzero(first.faulty).tolist()),
        read=sum(case.count for case in cases.values()),
        total=sum(case.scan.total or 0 for case in cases.values()),
        stopped="interrupted" if is_interrupted else next(iter(stops), None),
        checked=(*checked, f"all with the classes of {toolkit}"),
        skipped=tuple(skipped),
        _exhibits={split: Exhibits(case, {}, USUAL_BATCH_SIZE) for split, case in cases.items()},
        _loader_title="The commands for this config, which mend ragged batches and no other fault",
    )
