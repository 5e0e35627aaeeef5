"""A PaddleSeg config's datasets, read twice: the files as they are, and the samples as the transforms leave them.

The files show what the transforms would hide or blur: a crop pads labels with 255, so afterwards a mask of 0 and 1
may hold only 0 and 255. The samples show what the loader has to stack, and what the loss is given.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np

from anybatch._collate import source
from anybatch._core import Array, BatchError, first_few, import_optional
from anybatch._doctor import (
    Case,
    Finding,
    Flaw,
    ListFile,
    Options,
    Pairs,
    Sample,
    Severity,
    Skipped,
    check_failures,
    check_forms,
    check_values,
    run_checks,
    scanned,
    what_was_skipped,
    white_files_to_one,
    with_fixes,
)
from anybatch._toolkits.configs._part import EVAL_BATCH_SIZE, FOR_EVALUATION, RUN, Part
from anybatch._toolkits.configs._steps import Cause, add_steps, find_cause, unlike_pair
from anybatch._toolkits.configs._toolkit import building, run_command, script
from anybatch._toolkits.configs._yaml import Items, Table, plain

SPLITS = ("train_dataset", "val_dataset")

_IMAGE, _LABEL = ("img",), ("label",)
_WHITE = 255
_FEW_SAMPLES = 32
"""So few may all have one size by chance."""


def plan(file: str, config: Table, options: Options) -> dict[str, Callable[[], Part]]:
    splits = [split for split in SPLITS if config.get(split)]
    if not splits:
        raise BatchError(f"The datasets of {file} are empty.")
    return {split: _Split(file, config, split, options).examine for split in splits}


class _Loaded:
    """The arrays of a dataset's samples, with the classes in each label noted.

    One random crop shows only some of a label's classes. So those in `files` count too, if it is given.
    """

    def __init__(self, dataset: Any, ignore_index: int, model: Any, files: Pairs | None) -> None:
        self.dataset, self.ignore_index, self._files = dataset, ignore_index, files
        counts = [getattr(dataset, "num_classes", None)]
        if isinstance(model, Table):
            counts.append(model.get("num_classes"))
        fewest = min((count for count in counts if isinstance(count, int) and count), default=np.inf)
        # With one class, the loss is binary.
        self.classes = max(fewest, 2)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Sample:
        sample = Sample()
        sample.update(
            {key: value for key, value in self.dataset[index].items() if isinstance(value, np.ndarray)}
        )
        if "label" not in sample:
            return sample
        counted = sample["label"][sample["label"] != self.ignore_index]
        if counted.size < sample["label"].size:
            sample.add(_LABEL, Flaw("ignored", ""))
        if counted.any():
            sample.add(_LABEL, Flaw("foreground", ""))
        strays = self._strays(counted)
        if not strays and self._files is not None:
            strays = self._strays(_read_label(self._files.files(index)[-1]))
        if strays:
            sample.add(
                _LABEL, Flaw("white" if strays == [_WHITE] else "strays", f"holds {first_few(strays)}")
            )
        return sample

    def _strays(self, label: Array) -> list[int]:
        is_stray = ((label < 0) | (label >= self.classes)) & (label != self.ignore_index)
        strays: list[int] = np.unique(label[is_stray]).tolist()
        return strays


@dataclass
class _Split:
    file: str
    config: Table
    name: str
    options: Options

    def __post_init__(self) -> None:
        self.again = self.options.call_on(source(self.file))
        self.what = f"{self.name} ({self.config.places[self.name]})"

    def examine(self) -> Part:
        with building(self.what):
            entry = self._entry()
            listed = self._list_file(entry)
        try:
            with building(self.what):
                dataset = _build(entry)
                count = len(dataset)
        except BatchError:
            if listed is None or not listed.remarks:
                raise
            files = self._read_files(listed, entry.get("ignore_index", _WHITE))
            skipped = [
                *what_was_skipped(files),
                Skipped("check", "The transforms, until the list is mended."),
            ]
            return Part(files, list(with_fixes(files, "")), "the list and its files", skipped)
        if not count:
            raise BatchError(f"{self.what} has no samples.")
        self.transforms = getattr(getattr(dataset, "transforms", None), "transforms", [])
        ignore_index = getattr(dataset, "ignore_index", _WHITE)
        if self.options.ignore_index is not None:
            ignore_index = self.options.ignore_index

        pairs = self._pairs(dataset, listed)
        files_case = None if pairs is None else self._read_files(pairs, ignore_index)
        if files_case and files_case.scan.stopped == "interrupted":
            return Part(
                files_case, list(with_fixes(files_case, "")), "the files", [*what_was_skipped(files_case)]
            )
        # PaddleSeg's own transforms keep the classes, and a user's may renumber them.
        keeps_classes = all(type(step).__module__.startswith("paddleseg.") for step in self.transforms)
        loaded = _Loaded(dataset, ignore_index, self.config.get("model"), pairs if keeps_classes else None)
        with scanned(loaded, self.options, self.again, split=self.name, judge_labels=False) as case:
            of_files = self._check_samples(case, files_case)
            commands = self._check_sizes(case)
        checked = "the samples and their classes after the transforms"
        if files_case:
            checked = f"the image and label files, and {checked}"
        return Part(case, [*of_files, *case.findings], checked, [*what_was_skipped(case)], commands)

    def _entry(self) -> dict[str, Any]:
        """The dataset's arguments. It must not be built without its folder, which it would download."""
        entry: dict[str, Any] = plain(self.config[self.name])
        if "type" not in entry:
            raise BatchError(f"{self.what} has no `type`.")
        parameters = inspect.signature(_component(entry["type"])).parameters
        root = entry.get("dataset_root")
        if "dataset_root" in parameters and root is None:
            raise BatchError(f"{self.what} has no `dataset_root`, and the doctor downloads nothing.")
        if root is not None and not os.path.exists(root):
            raise BatchError(
                f"There is no folder {root}, the dataset_root at {self.config[self.name].places['dataset_root']}. "
                "It is looked for from the working folder, so run the doctor where you train."
            )
        # PaddleSeg 2.7 hands these on from the model and from the other dataset.
        if hasattr(import_module("paddleseg.cvlibs").Config, "check_sync_info"):
            model = self.config.get("model") or {}
            others = [model, model.get("backbone") or {}, *(self.config.get(split) or {} for split in SPLITS)]
            for other in others:
                for theirs, ours in (
                    ("num_classes",) * 2,
                    ("img_channels",) * 2,
                    ("in_channels", "img_channels"),
                ):
                    if theirs in other and ours in parameters:
                        entry.setdefault(ours, other[theirs])
        return entry

    def _list_file(self, entry: dict[str, Any]) -> ListFile | None:
        mode = str(entry.get("mode", "train")).lower()
        file = entry.get(f"{mode}_path")
        if entry["type"] != "Dataset" or mode == "test" or not file or not os.path.isfile(file):
            return None
        return ListFile(file, entry["dataset_root"], False, entry.get("separator", " "))

    def _pairs(self, dataset: Any, listed: ListFile | None) -> Pairs | None:
        """The files, unless the dataset gives their labels another meaning than one class a pixel."""
        is_plain = type(dataset).__getitem__ is import_module("paddleseg.datasets").Dataset.__getitem__
        is_multi_label = "MultiLabel" in str([self.config.get("loss"), self.config[self.name]])
        if not is_plain or is_multi_label:
            return None
        if listed is not None and len(listed) == len(dataset):
            return listed
        pairs = [[file for file in pair if file] for pair in dataset.file_list]
        return Pairs(self.name, pairs, decode=False, transformed=True)

    def _read_files(self, pairs: Pairs, ignore_index: int) -> Case:
        options = self.options
        if options.ignore_index is None:
            options = replace(options, ignore_index=ignore_index)
        with scanned(pairs, options, self.again, split=self.name) as case:
            run_checks(case)
        # The transforms decide which sizes reach the loader.
        case.findings = [finding for finding in case.findings if finding.kind != "outlier"]
        return case

    def _check_samples(self, case: Case, files: Case | None) -> list[Finding]:
        """Check what the transforms gave. Returns the findings on the files that still hold."""
        foreground = case.ledger.rows(("flaw", _LABEL, "foreground"))
        of_files = []
        for finding in with_fixes(files, "") if files else ():
            is_about_white = finding.kind == "mask-values" and "only 0 and 255" in finding.message
            is_remapped = (
                bool(np.isin(finding.indices, foreground).all()) and not _strays(case, "white", "strays").size
            )
            if not (is_about_white and is_remapped):
                of_files.append(finding)
        told: set[int] = set()
        for finding in of_files:
            if finding.severity != "note" and finding.kind not in ("mask-values", "blank"):
                told.update(finding.indices)

        for check in (check_failures, check_forms, check_values):
            check(case)
        # NumPy stacks different dtypes.
        case.findings = [
            replace(finding, fix="", advice=_in_words(finding))
            for finding in case.findings
            if finding.kind != "dtype" and not told.issuperset(finding.indices)
        ]
        if files:
            case.faulty |= files.faulty[: case.count] & np.isin(np.arange(case.count), list(told))
        if not any(finding.kind == "mask-values" for finding in of_files):
            self._check_classes(case, files, told)
        return of_files

    def _check_classes(self, case: Case, files: Case | None, told: set[int]) -> None:
        ignore_index, classes = case.dataset.ignore_index, case.dataset.classes
        ignored = case.ledger.rows(("flaw", _LABEL, "ignored"))
        if files is None and len(ignored) and not len(case.ledger.rows(("flaw", _LABEL, "foreground"))):
            message = (
                f"'label' holds only 0 and the ignore_index, {ignore_index}, so no foreground is learnt."
            )
            advice = f"If {ignore_index} is the foreground, make it class 1."
            case.report("mask-values", "warning", _LABEL, ignored, message, advice=advice)
        rows = np.setdiff1d(_strays(case, "white", "strays"), list(told)).astype(np.int64)
        if not len(rows):
            return
        message = (
            f"'label' holds values that are neither a class from 0 to {classes - 1} nor the ignore_index, "
            f"{ignore_index}, in {case.share(rows)}."
        )
        advice, fix = "Number the classes from 0, and set each num_classes to how many there are.", ""
        if not len(_strays(case, "strays")):
            in_files = np.array(
                [row for row in rows.tolist() if _holds_white(case.file(row, _LABEL))], np.int64
            )
            padders = [
                at
                for at, step in enumerate(self.transforms)
                if getattr(step, "label_padding_value", 0) == _WHITE
            ]
            if (
                len(in_files)
                and files
                and classes == 2
                and not len(files.ledger.rows(("mask", _LABEL, "classes")))
            ):
                rows = files.ledger.rows(("mask", _LABEL, "white"))
                advice, fix = white_files_to_one(files, "class", rows, is_clean=True)
            elif len(in_files):
                advice = "If 255 marks pixels without a class, set the dataset's ignore_index to 255."
            elif padders:
                step, place = (
                    self.transforms[padders[0]],
                    self.config[self.name]["transforms"].places[padders[0]],
                )
                message += f" {type(step).__name__} ({place}) pads labels with 255."
                advice, fix = "Add this to that step:", f"label_padding_value: {ignore_index}"
        seen = case.ledger.examples(("flaw", _LABEL, "white")) | case.ledger.examples(
            ("flaw", _LABEL, "strays")
        )
        case.report("class", "error", _LABEL, rows, message, advice=advice, fix=fix, seen=seen)

    def _check_sizes(self, case: Case) -> dict[str, str]:
        """Report images of different sizes. Returns the commands that pad them."""
        track = case.all_tracks.get(_IMAGE)
        if track is None or case.faulty.all():
            return {}
        pair = unlike_pair(case, track)
        if pair is None and case.count > _FEW_SAMPLES:
            return {}
        rows = pair or (int(case.faulty.argmin()),)
        is_training = self.name == "train_dataset"
        items = self.config[self.name].get("transforms")
        cause = None
        if is_training and isinstance(items, Items) and len(items) == len(self.transforms):
            cause = find_cause(case, rows, self.transforms, items)
        if pair is None and cause is None:
            return {}
        if not is_training:
            message = (
                "'img' differs in size. That is no fault, since PaddleSeg evaluates one image at a time."
            )
            case.report("ragged", "note", _IMAGE, sorted(rows), message, advice=FOR_EVALUATION)
            weights = "output/best_model/model.pdparams"
            arguments = [script("val.py"), "--config", self.file, "--model_path", weights]
            return {
                "Evaluate. Put in the path of your weights.": run_command(
                    "--eval-batch-size", EVAL_BATCH_SIZE, *arguments
                )
            }

        batch_size = self.options.batch_size or self.config.get("batch_size", 1)
        severity: Severity = "error"
        message = f"'img' and 'label' differ in size, so a batch of {batch_size} cannot be stacked."
        if batch_size == 1:
            severity = "note"
            message = "'img' and 'label' differ in size. Batch size 1 trains, and any larger one fails."
        advice, fix = RUN, ""
        if cause:
            message += f" {cause.words}"
            where, fix = self._crop(cause, case.dataset.ignore_index)
            advice += f" Or crop to one size, such as this one from your data: {where}:"
        kind, details = (cause.kind, cause.details) if cause else ("ragged", [])
        case.report(kind, severity, _IMAGE, sorted(rows), message, advice=advice, fix=fix, details=details)
        arguments = [script("train.py"), "--config", self.file]
        if self.options.batch_size:
            arguments += ["--batch_size", str(batch_size)]
        return {"Train.": run_command(*arguments)}

    def _crop(self, cause: Cause, ignore_index: int) -> tuple[str, str]:
        height, width = cause.size
        step: dict[str, Any] = {"type": "RandomPaddingCrop", "crop_size": [width, height]}
        position = cause.last_resize + 1
        if "Normalize" in [type(earlier).__name__ for earlier in self.transforms[:position]]:
            step["im_padding_value"] = 0
        if ignore_index != _WHITE:
            step["label_padding_value"] = ignore_index
        return add_steps(self.config, self.name, "transforms", position, step)


def _strays(case: Case, *topics: str) -> Any:
    return np.unique(np.concatenate([case.ledger.rows(("flaw", _LABEL, topic)) for topic in topics]))


def _read_label(file: str) -> Array:
    """Empty for a file that cannot be read."""
    with suppress(OSError, ValueError), import_optional("PIL.Image").open(file) as label:
        return np.asarray(label)
    return np.zeros(0, np.uint8)


def _holds_white(file: str) -> bool:
    return bool((_read_label(file) == _WHITE).any())


def _in_words(finding: Finding) -> str:
    """Advice for one who has a config, and no dataset in Python to read or to mend."""
    if finding.kind == "raises":
        return "Replace these files, or correct the step that raised."
    if finding.fix:
        return "Save these files as the others are."
    return finding.advice


def _component(name: str) -> Any:
    manager = import_module("paddleseg.cvlibs.manager")
    for registry in (manager.DATASETS, manager.TRANSFORMS):
        if name in registry.components_dict:
            return registry[name]
    raise LookupError(
        f"PaddleSeg has no dataset or transform {source(name)}. If it is your own, import its module in Python "
        "and call ab.doctor there."
    )


def _build(value: Any) -> Any:
    """Every mapping with a `type` becomes that component, as in PaddleSeg's builder."""
    if isinstance(value, list):
        return [_build(item) for item in value]
    if not isinstance(value, dict) or "type" not in value:
        return value
    arguments = {key: _build(inner) for key, inner in value.items() if key != "type"}
    return _component(value["type"])(**arguments)
