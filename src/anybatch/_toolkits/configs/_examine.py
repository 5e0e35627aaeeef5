"""From a config's file to one report on all of its datasets."""

from __future__ import annotations

import os
import random
import warnings
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from anybatch._core import BatchError, preserved_random_state
from anybatch._doctor import (
    SEVERITIES,
    USUAL_BATCH_SIZE,
    CheckContext,
    DoctorOptions,
    Finding,
    Previews,
    Report,
    Skipped,
    summarise_fields,
)
from anybatch._toolkits.configs import _paddledet, _paddleseg
from anybatch._toolkits.configs._split_report import SplitJobs, SplitReport
from anybatch._toolkits.configs._toolkit import describe_toolkit, import_toolkit
from anybatch._toolkits.configs._yaml import YamlMapping, load_config


def examine_config(file: str, options: DoctorOptions) -> Report:
    if options.layouts or options.collator.fill is not None or options.labels or options.images:
        raise TypeError("layouts, fill, labels and images do not go with a config, which has its own.")
    config = load_config(file)
    # An auto-compression config has no datasets of its own, and names another config that has.
    is_compression = isinstance(config.get("Global"), YamlMapping) and "reader_config" in config["Global"]
    if is_compression:
        config = _load_reader_config(config["Global"])
    _check_numbers(config)

    if any(split in config for split in _paddleseg.SPLITS):
        toolkit = import_toolkit("paddleseg")
        jobs = _paddleseg.split_jobs(file, config, options)
    elif any(split in config for split in _paddledet.SPLITS):
        toolkit = import_toolkit("ppdet")
        jobs = _paddledet.split_jobs(file, config, options, is_compression=is_compression)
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
        splits, is_interrupted = _run_jobs(jobs)
    return _combine(file, splits, describe_toolkit(toolkit), is_interrupted)


def _load_reader_config(section: YamlMapping) -> YamlMapping:
    file = str(section["reader_config"])
    if not os.path.isfile(file):
        raise BatchError(
            f"There is no file {file}, the reader_config at {section.lines['reader_config']}. It is looked for "
            "from the working folder, so run the doctor where you run the script."
        )
    return load_config(file)


def _check_numbers(config: YamlMapping) -> None:
    """Check the numbers that the doctor computes with. The toolkits fail on them too, but far from the line."""
    sections = [config.get(name) for name in (*_paddleseg.SPLITS, "TrainReader", "EvalReader")]
    for section in (config, *sections):
        if not isinstance(section, YamlMapping):
            continue
        for key in ("batch_size", "num_classes", "ignore_index"):
            value = section.get(key)
            if value is not None and not isinstance(value, int):
                raise BatchError(f"{section.lines[key]}: {key} must be a whole number, and is {value!r}.")


def _run_jobs(jobs: SplitJobs) -> tuple[dict[str, SplitReport], bool]:
    """A report for each split, and whether the user interrupted. A dataset that cannot be built is a finding."""
    splits: dict[str, SplitReport] = {}
    for name, job in jobs.items():
        try:
            splits[name] = job()
        except BatchError as error:
            finding = Finding("raises", "error", "", str(error), advice="Correct the config.", split=name)
            splits[name] = SplitReport(None, [finding])
        except KeyboardInterrupt:
            if not any(split.context for split in splits.values()):
                raise
            return splits, True
        context = splits[name].context
        if context and context.scan.stopped == "interrupted":
            return splits, True
    return splits, False


def _combine(file: str, splits: Mapping[str, SplitReport], toolkit: str, is_interrupted: bool) -> Report:
    contexts: dict[str, CheckContext] = {}
    findings: list[Finding] = []
    checked: list[str] = []
    skipped: list[Skipped] = []
    command_lines: list[str] = []
    for name, split in splits.items():
        if split.context:
            contexts[name] = split.context
        findings += split.findings
        if split.checked:
            checked.append(f"{name}: {split.checked}")
        skipped += [replace(entry, message=f"{name}: {entry.message}") for entry in split.skipped]
        for purpose, command in split.commands.items():
            if command not in command_lines:
                command_lines += [f"# {purpose}", command]
    if not contexts:
        raise BatchError("\n".join(finding.message for finding in findings))
    findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))

    first = next(iter(contexts.values()))
    return Report(
        name=file,
        findings=tuple(findings),
        fields=summarise_fields(first),
        costs=(),
        loader="\n".join(command_lines),
        faulty=tuple(np.flatnonzero(first.faulty).tolist()),
        read=sum(context.count for context in contexts.values()),
        total=sum(context.scan.total or 0 for context in contexts.values()),
        stopped="interrupted" if is_interrupted else _why_stopped(contexts),
        checked=(*checked, f"all with the classes of {toolkit}"),
        skipped=tuple(skipped),
        _previews={name: Previews(context, {}, USUAL_BATCH_SIZE) for name, context in contexts.items()},
        _loader_title="The commands for this config, which pad ragged batches and fix nothing else",
    )


def _why_stopped(contexts: Mapping[str, CheckContext]) -> str | None:
    for context in contexts.values():
        if context.scan.stopped:
            return context.scan.stopped
    return None
