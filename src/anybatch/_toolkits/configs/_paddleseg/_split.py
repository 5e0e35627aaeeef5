"""Examining one dataset of a PaddleSeg config: first its files, and then its samples."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from anybatch._collate import to_source
from anybatch._core import BatchError
from anybatch._doctor import (
    CheckContext,
    DoctorOptions,
    Finding,
    ImageLabelPairs,
    Skipped,
    check_failures,
    check_forms,
    check_values,
    list_skipped,
    run_checks,
    scan_dataset,
    with_fixes,
)
from anybatch._toolkits.configs._paddleseg._dataset import (
    SPLITS,
    SegSection,
    build_component,
    dataset_arguments,
    file_pairs,
    read_list_file,
    transforms_of,
)
from anybatch._toolkits.configs._paddleseg._labels import (
    WHITE,
    LabelledSamples,
    check_classes,
    is_settled_by_transforms,
)
from anybatch._toolkits.configs._paddleseg._sizes import check_sizes
from anybatch._toolkits.configs._split_report import RAISES_ADVICE, SplitJobs, SplitReport
from anybatch._toolkits.configs._toolkit import building
from anybatch._toolkits.configs._yaml import YamlMapping


def split_jobs(file: str, config: YamlMapping, options: DoctorOptions) -> SplitJobs:
    jobs: SplitJobs = {}
    for name in SPLITS:
        if config.get(name):
            jobs[name] = partial(_examine, SegSection(file, config, name), options)
    if not jobs:
        raise BatchError(f"The datasets of {file} are empty.")
    return jobs


def _examine(section: SegSection, options: DoctorOptions) -> SplitReport:
    with building(section.title):
        arguments = dataset_arguments(section)
        list_file = read_list_file(arguments)
    try:
        with building(section.title):
            dataset = build_component(arguments)
            count = len(dataset)
    except BatchError:
        if list_file is None or not list_file.remarks:
            raise
        # The toolkit stops at the list's first bad line. We can still report all of them, and check the files.
        listed = _scan_files(section, list_file, options, arguments.get("ignore_index", WHITE))
        skipped = [*list_skipped(listed), Skipped("check", "The transforms, until the list is corrected.")]
        return SplitReport(listed, list(with_fixes(listed, "")), "the list and its files", skipped)
    if not count:
        raise BatchError(f"{section.title} has no samples.")
    ignore_index = options.ignore_index
    if ignore_index is None:
        ignore_index = getattr(dataset, "ignore_index", WHITE)

    pairs = file_pairs(section, dataset, list_file)
    files = None if pairs is None else _scan_files(section, pairs, options, ignore_index)
    if files and files.scan.stopped == "interrupted":
        return SplitReport(files, list(with_fixes(files, "")), "the files", [*list_skipped(files)])

    # PaddleSeg's own transforms keep the classes, and a user's may renumber them.
    keeps_classes = all(type(step).__module__.startswith("paddleseg.") for step in transforms_of(dataset))
    labelled = LabelledSamples(
        dataset, ignore_index, section.config.get("model"), pairs if keeps_classes else None
    )
    doctor_call = options.call_on(to_source(section.file))
    with scan_dataset(labelled, options, doctor_call, split=section.name, judge_labels=False) as samples:
        file_findings = _check_samples(section, samples, files)
        commands = check_sizes(section, samples, options.batch_size)
    checked = "the samples and their classes after the transforms"
    if files:
        checked = f"the image and label files, and {checked}"
    return SplitReport(
        samples, [*file_findings, *samples.findings], checked, [*list_skipped(samples)], commands
    )


def _scan_files(
    section: SegSection, pairs: ImageLabelPairs, options: DoctorOptions, ignore_index: int | None
) -> CheckContext:
    doctor_call = options.call_on(to_source(section.file))
    if options.ignore_index is None:
        options = replace(options, ignore_index=ignore_index)
    with scan_dataset(pairs, options, doctor_call, split=section.name) as files:
        run_checks(files)
    # The transforms decide which sizes reach the loader.
    files.findings = [finding for finding in files.findings if finding.kind != "outlier"]
    return files


def _check_samples(section: SegSection, samples: CheckContext, files: CheckContext | None) -> list[Finding]:
    """Check what the transforms gave. Returns the findings on the files that still hold."""
    file_findings = []
    if files:
        file_findings = [f for f in with_fixes(files, "") if not is_settled_by_transforms(f, samples)]
    # A sample whose file is faulty is not reported a second time.
    reported: set[int] = set()
    for finding in file_findings:
        if finding.severity != "note" and finding.kind not in ("mask-values", "blank"):
            reported.update(finding.indices)

    for check in (check_failures, check_forms, check_values):
        check(samples)
    findings = []
    for finding in samples.findings:
        # Different dtypes are no problem here, since NumPy stacks them.
        if finding.kind != "dtype" and not reported.issuperset(finding.indices):
            findings.append(replace(finding, fix="", advice=_advice_without_code(finding)))
    samples.findings = findings

    if files:
        is_reported = np.isin(np.arange(samples.count), list(reported))
        samples.faulty |= files.faulty[: samples.count] & is_reported
    if not any(finding.kind == "mask-values" for finding in file_findings):
        check_classes(section, samples, files, reported)
    return file_findings


def _advice_without_code(finding: Finding) -> str:
    """The user has a config, and no dataset in Python to apply a fix to."""
    if finding.kind == "raises":
        return RAISES_ADVICE
    if finding.fix:
        return "Save these files as the others are."
    return finding.advice
