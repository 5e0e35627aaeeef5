"""Say which field, which files and which transform break a dataset's batches.

examples:
  anybatch doctor train.py:make_dataset
  anybatch doctor my_package.data:dataset --num-workers 8 --html report.html
  anybatch doctor photos/
  anybatch doctor images/ labels/
  anybatch doctor instances.json --images val2017/
  anybatch doctor my_config.yml --batch-size 4
  anybatch doctor data/train_list.txt
  anybatch doctor train.record-*
  anybatch doctor clips/

exit codes: 0 no fault in what was checked, 1 errors or warnings, 2 bad input, 130 interrupted
"""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from anybatch._cli._arguments import at_least
from anybatch._cli._exit_codes import FOUND_PROBLEMS, INTERRUPTED
from anybatch._cli._target import load_target
from anybatch._core import BatchError, import_optional
from anybatch._doctor import KINDS, Report, is_path_or_shards

_PASSED_ON = ("images", "decode", "limit", "batch_size", "ignore_index", "framework", "num_workers")
"""The options that `anybatch.doctor` takes under the same name."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "target",
        help="module:name or file.py:name of a dataset or its factory; a folder of images or videos; a COCO "
        "file; a PaddleSeg or PaddleDetection config; a PaddleSeg list; TFRecords",
    )
    add("labels", nargs="*", help="after a folder of images, that of their labels; after a shard, the others")
    add("--images", metavar="FOLDER", help="the images of a COCO file or a list, if they are not beside it")
    add("--decode", action="store_true", help="decode every image and frame instead of reading headers")
    add("--limit", type=at_least(1), metavar="N", help="read only the first N samples")
    add("--num-workers", type=at_least(0), default=0, metavar="N", help="processes that read samples")
    add(
        "--batch-size",
        type=at_least(1),
        metavar="N",
        help="for the costs and the loader call (16), or in place of a config's",
    )
    add("--ignore-index", type=int, metavar="N", help="the class your loss ignores (the dataset's, or 255)")
    add("--framework", choices=("torch", "paddle", "tensorflow", "jax", "numpy"), help="for the loader call")
    add(
        "--allow",
        action="append",
        default=[],
        choices=KINDS,
        metavar="KIND",
        help="count findings of this kind as notes; may be repeated",
    )
    add("--json", action="store_true", help="print JSON instead of text")
    add("--html", type=Path, metavar="FILE", help="also write the report as one page")


def run(options: argparse.Namespace) -> int:
    if options.html:
        _check_html_target(options.html)
    # What the dataset prints must not end up in the report.
    with redirect_stdout(sys.stderr):
        report = _allow(_examine(options), options.allow)
    print(report.to_json() if options.json else report, flush=True)
    if options.html:
        with redirect_stdout(sys.stderr):
            options.html.write_text(report.to_html(), "utf-8")
    if report.stopped == "interrupted":
        return INTERRUPTED
    return 0 if report.ok else FOUND_PROBLEMS


def _check_html_target(file: Path) -> None:
    """Fail now if the page cannot be written, and not after a long scan."""
    import_optional("jinja2")
    import_optional("PIL")
    if file.is_dir() or not file.parent.is_dir():
        raise BatchError(f"Cannot write {file}: --html takes a file in a folder that exists.")


def _examine(options: argparse.Namespace) -> Report:
    from anybatch._toolkits import doctor

    target = options.target
    is_code = ":" in os.path.splitdrive(target)[1] and not os.path.exists(target)
    if not is_code and target.endswith(".py"):
        raise BatchError(f"Name the dataset in that file, or a function that returns it: {target}:dataset")
    dataset = load_target(target) if is_code else target
    arguments = {name: getattr(options, name) for name in _PASSED_ON if getattr(options, name) is not None}
    if options.labels and is_path_or_shards([target, *options.labels]):
        # The shell has turned a pattern of shards into several arguments.
        dataset = [target, *options.labels]
    elif len(options.labels) > 1:
        raise BatchError("Only shards of TFRecords can be given together. Name their folder instead.")
    elif options.labels:
        arguments["labels"] = options.labels[0]
    try:
        report = doctor(dataset, **arguments)
    except TypeError as error:
        raise BatchError(str(error)) from error
    return replace(report, name=target) if is_code else report


def _allow(report: Report, kinds: list[str]) -> Report:
    """The report with the findings of these kinds as notes."""
    findings = []
    for finding in report.findings:
        if finding.kind in kinds:
            finding = replace(finding, severity="note")
        findings.append(finding)
    findings.sort(key=lambda finding: finding.severity == "note")
    return replace(report, findings=tuple(findings))
