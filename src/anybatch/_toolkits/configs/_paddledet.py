"""A PaddleDetection config's datasets, each through the reader that its script pairs it with.

Whether ragged ground truth breaks a batch depends on the reader's batch transforms, of which there are many. So
none is known by name: unlike samples are put through the reader's own batch step, and so is each change that the
doctor would suggest. That a batch stacks does not show that the model can read it, so a change to TrainReader
also has the form that the model's head takes.
"""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np

from anybatch._collate import source
from anybatch._core import BatchError, first_few
from anybatch._doctor import (
    Case,
    Options,
    Remark,
    Severity,
    Skipped,
    check_failures,
    check_values,
    counted,
    scanned,
    what_was_skipped,
)
from anybatch._toolkits._heads import Form, class_names, form_for, is_ground_truth, reads_pad_mask
from anybatch._toolkits.configs._part import EVAL_BATCH_SIZE, FOR_EVALUATION, RUN, Part
from anybatch._toolkits.configs._steps import add_steps, find_cause, set_key, unlike_pair
from anybatch._toolkits.configs._toolkit import building, describe, run_command, script
from anybatch._toolkits.configs._yaml import Items, Table, plain

SPLITS = ("TrainDataset", "EvalDataset")

_STEPS = "batch_transforms"
_PAD_BATCH: dict[str, Any] = {"PadBatch": {"pad_to_stride": 32}}
_PAD_MASK_BATCH: dict[str, Any] = {"PadMaskBatch": {"pad_to_stride": 32, "return_pad_mask": True}}
_IMAGES_IN_A_SAMPLE = {"mosaic": 5, "mixup": 2, "cutmix": 2}
_ROUNDS = 3
"""Each pair is read this often, since a random crop may happen to leave both with as many boxes."""
_MOST_PAIRS = 6

Batch = list[Any]


def plan(
    file: str, config: Table, options: Options, *, is_compression: bool
) -> dict[str, Callable[[], Part]]:
    """`is_compression` says that `file` is an auto-compression config, and `config` its reader_config."""
    # Auto-compression reads the training set through EvalReader, and has no use for a TrainReader.
    calibrates = is_compression or not any(
        key in config for key in ("TrainReader", "SemiTrainReader", "architecture")
    )
    readers = {"TrainDataset": "EvalReader" if calibrates else "TrainReader", "EvalDataset": "EvalReader"}
    jobs = {}
    for split, reader in readers.items():
        if config.get(split) and isinstance(config.get(reader), Table):
            jobs[split] = _Split(file, config, split, reader, options, calibrates, is_compression).examine
    if not jobs:
        raise BatchError(f"{file} has no TrainReader or EvalReader. Give the file that you train with.")
    return jobs


class _Samples:
    """A dataset in which only a sample's own files make it raise. Mixup and mosaic also read random others."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._mixes = any(getattr(dataset, f"{way}_epoch", -1) >= 0 for way in _IMAGES_IN_A_SAMPLE)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        try:
            return self.dataset[index]
        except Exception:
            if not self._mixes:
                raise
        alone = copy.copy(self.dataset)
        alone.roidbs = [self.dataset.roidbs[index]]
        return alone[0]

    def most_boxes(self) -> int:
        """The most that a sample can have, with those of the images that are mixed into it."""
        counts = [len(record.get("gt_bbox", ())) for record in self.dataset.roidbs]
        images = 1
        for way, mixed in _IMAGES_IN_A_SAMPLE.items():
            if getattr(self.dataset, f"{way}_epoch", -1) >= 0:
                images = max(images, mixed)
        return max(max(counts) * images, 1)


@dataclass(frozen=True)
class _Outcome:
    """What a reader made of the trial batches: the keys that it could not stack, or the step that raised."""

    ragged: tuple[str, ...] = ()
    position: int | None = None
    error: str = ""

    @property
    def stacks(self) -> bool:
        return not self.ragged and not self.error


@dataclass
class _Split:
    file: str
    config: Table
    name: str
    reader_name: str
    options: Options
    calibrates: bool
    is_compression: bool

    def __post_init__(self) -> None:
        self.what = f"{self.name} ({self.config.places[self.name]})"
        self.reader_what = f"{self.reader_name} ({self.config.places[self.reader_name]})"
        self.evaluates = self.name == "EvalDataset" and not self.calibrates
        self.arguments: dict[str, Any] = plain(self.config[self.reader_name])
        if self.arguments.get("num_classes") is None:
            self.arguments["num_classes"] = self.config.get("num_classes", 80)
        if self.evaluates and self.config.get("metric") == "VOC":
            self.arguments["collate_batch"] = False  # As the Trainer does.

    def examine(self) -> Part:
        with _logged() as warned:
            with building(self.reader_what):
                reader = self._reader()
            try:
                with building(self.what):
                    dataset = self._dataset(reader)
            except BatchError as error:
                if not warned:
                    raise
                raise BatchError(f"{error}. Its first warning: {warned[0]}") from error
            passed_over = warned.copy()
            again = self.options.call_on(source(self.file))
            with scanned(_Samples(dataset), self.options, again, split=self.name, judge_labels=False) as case:
                check_failures(case)
                check_values(case)
                advice = "Replace these files, or correct the step that raised."
                case.findings = [
                    replace(f, advice=advice) if f.kind == "raises" else f for f in case.findings
                ]
                self._check_classes(case, dataset)
                commands = self._check_batches(case, reader)
        if passed_over:
            message = (
                f"PaddleDetection leaves out images or boxes, with {counted(len(passed_over), 'warning')}."
            )
            case.remark(
                Remark("record", "warning", message, "Correct these records, or remove them.", passed_over)
            )
        skipped = [entry for entry in what_was_skipped(case) if entry.kind != "field"]
        if str(getattr(dataset, "anno_path", "")).endswith(".json") and hasattr(dataset, "catid2clsid"):
            file = os.path.join(dataset.dataset_dir, dataset.anno_path)
            message = f"The boxes against their images. Use {_check_coco(dataset)}."
            skipped.append(Skipped("annotations", message, files=(file,)))
        checked = f"the samples after the transforms of {self.reader_name}, and a few batches of unlike ones"
        return Part(case, case.findings, checked, skipped, commands)

    def _reader(self, **changes: Any) -> Any:
        """A reader with no dataset yet, which therefore has started no loader."""
        kind = getattr(import_module("ppdet.data.reader"), self.reader_name)
        return kind(**copy.deepcopy(self.arguments | changes))

    def _dataset(self, reader: Any) -> Any:
        """As the reader prepares it, apart from the download of a folder that is missing."""
        table = self.config[self.name]
        arguments = plain(table)
        kind = table.tag or arguments.pop("name", None)
        if kind is None:
            raise BatchError(f"{self.what} has neither a `name` nor a tag such as !COCODataSet.")
        dataset = getattr(import_module("ppdet.data.source"), kind)(**arguments)
        folder = getattr(dataset, "dataset_dir", None)
        if folder and not os.path.isdir(folder):
            download = import_module("ppdet.utils.download")
            name = os.path.basename(folder.strip().lower())
            dataset.dataset_dir = os.path.join(download.DATASET_HOME, name)
            if name not in download.DATASETS or not os.path.isdir(dataset.dataset_dir):
                raise BatchError(
                    f"There is no folder {folder}, the dataset_dir at {table.places['dataset_dir']}. It is looked "
                    "for from the working folder, so run the doctor where you train. The doctor downloads nothing."
                )
        try:
            dataset.parse_dataset()
        except KeyError as error:
            if not str(getattr(dataset, "anno_path", "")).endswith(".json"):
                raise
            file = os.path.join(dataset.dataset_dir, dataset.anno_path)
            raise BatchError(
                f"{self.what} cannot be built: {describe(error)}. A record in {file} lacks that key, or names an "
                f"id that the file does not have. For its ids, use {_check_coco(dataset)}."
            ) from error
        dataset.set_transform(reader._sample_transforms)
        dataset.set_kwargs(**reader.kwargs)
        dataset.repeat = 1
        if not len(dataset):
            raise BatchError(f"{self.what} has no samples.")
        return dataset

    def _check_classes(self, case: Case, dataset: Any) -> None:
        classes = self.config.get("num_classes")
        if not isinstance(classes, int) or self.calibrates or not hasattr(dataset, "cname2cid"):
            return
        highest = {}
        for row, record in enumerate(dataset.roidbs[: case.count]):
            if (top := np.max(record.get("gt_class", 0), initial=0)) >= classes:
                highest[row] = f"class {top}"
        if highest:
            place = self.config.places["num_classes"]
            message = (
                f"'gt_class' goes beyond the num_classes of {classes} ({place}) in {case.share([*highest])}."
            )
            fix = f"num_classes: {len(dataset.cname2cid)}"
            advice = f"Classes are numbered as the annotations list them. Put this in {self.file}:"
            case.report(
                "class", "error", ("gt_class",), [*highest], message, advice=advice, fix=fix, seen=highest
            )

    def _check_batches(self, case: Case, reader: Any) -> dict[str, str]:
        """Report what the reader cannot stack. Returns the commands that pad it."""
        pairs = _unlike_pairs(case)
        batches = []
        for rows in pairs * _ROUNDS:
            batch = [case.sample(row) for row in rows]
            if all(sample is not None for sample in batch):
                batches.append(batch)
        batch_size = reader.batch_size
        if self.options.batch_size and not self.evaluates:
            batch_size = self.options.batch_size
        outcome = _try(reader, [batch[:batch_size] for batch in batches])
        severity: Severity = "error"
        if outcome.stacks and batch_size == 1:
            outcome, severity = _try(reader, batches), "note"
        if outcome.stacks or (outcome.error and severity == "note"):
            return {}
        if outcome.error:
            where = self.reader_what
            if outcome.position is not None:
                step = reader._batch_transforms.transforms_cls[outcome.position]
                where = f"{type(step).__name__} ({self.config[self.reader_name][_STEPS].places[outcome.position]})"
            message = f"{where} raised on a batch: {outcome.error}"
            advice = "Look at what it needs of the steps before it, and of the dataset's data_fields."
            fix = ""
            # On NumPy 2.4, Gt2YoloTarget raises on boxes that PadBox has not padded.
            if Form.ZERO_BOXES in self._forms() and (change := self._change(case.dataset, batches, ())):
                advice, fix = f"It needs padded boxes, so {change[0]}:", change[1]
            case.report("raises", "error", (), (), message, advice=advice, fix=fix, seen={})
            return {}
        return self._report_ragged(case, reader, batches, outcome, severity, batch_size)

    def _report_ragged(
        self,
        case: Case,
        reader: Any,
        batches: list[Batch],
        outcome: _Outcome,
        severity: Severity,
        batch_size: int,
    ) -> dict[str, str]:
        keys = sorted(outcome.ragged, key=lambda key: (key != "image", key != "gt_bbox"))
        names = first_few([repr(key) for key in keys], 8)
        message = f"{self.reader_what} stacks {names}, whose shapes differ between samples"
        if severity == "error":
            message += f", so a batch of {batch_size} fails."
        else:
            message += ". Its batch size of 1 works, and any larger one fails."
        if self.reader_name == "EvalReader" and self.name == "TrainDataset":
            message += " Auto-compression reads TrainDataset through this reader."
        track = case.all_tracks.get((keys[0],))
        rows = (unlike_pair(case, track) if track else None) or ()
        kind, details = "ragged", []
        items = self.config[self.reader_name].get("sample_transforms")
        if "image" in keys and rows and isinstance(items, Items):
            transforms = reader._sample_transforms.transforms_cls
            if len(items) == len(transforms) and (cause := find_cause(case, rows, transforms, items)):
                kind, details = cause.kind, cause.details
                message += f" {cause.words}"

        commands: dict[str, str] = {}
        advice, change = "", self._change(case.dataset, batches, keys)
        if self.evaluates and severity == "note":
            advice, change = FOR_EVALUATION, None
            arguments = ["--eval-batch-size", EVAL_BATCH_SIZE, script("eval.py"), "-c", self.file]
            commands = {"Evaluate the config's `weights`.": run_command(*arguments)}
        elif self._run_mends(keys):
            commands = self._command(batch_size)
            advice = "Put `anybatch run` in place of `python` in your command, and it pads each batch."
            if commands:
                advice = RUN
        if change:
            advice = f"{advice} Or {change[0]}:" if advice else f"{change[0][0].upper()}{change[0][1:]}:"
        advice = advice or "Add steps that give these one shape, as the configs of this model do."
        path, fix = (keys[0],), change[1] if change else ""
        seen = track.describe if track else lambda row: ""
        case.report(
            kind, severity, path, sorted(rows), message, advice=advice, fix=fix, seen=seen, details=details
        )
        return commands

    def _command(self, batch_size: int) -> dict[str, str]:
        if self.is_compression:
            return {"Compress.": run_command("run.py", "--config_path", self.file)}
        if self.calibrates:
            return {}  # The script takes another config, which names this one.
        if self.evaluates:
            return {"Evaluate the config's `weights`.": run_command(script("eval.py"), "-c", self.file)}
        arguments = [script("train.py"), "-c", self.file]
        if self.options.batch_size:
            arguments += ["-o", f"TrainReader.batch_size={batch_size}"]
        return {"Train.": run_command(*arguments)}

    def _run_mends(self, keys: Sequence[str]) -> bool:
        """Whether `anybatch run` can batch these ragged keys. It does not guess at what a model reads."""
        if self.reader_name != "TrainReader":
            return True
        if "image" in keys and self._image_step() is None:
            return False
        return bool(self._forms()) or not any(map(is_ground_truth, keys))

    def _image_step(self) -> dict[str, Any] | None:
        """The step that pads images. None if their boxes are fractions, which padding would move."""
        if reads_pad_mask(self._classes()):
            return _PAD_MASK_BATCH
        steps = [*(self.arguments.get("sample_transforms") or []), *(self.arguments.get(_STEPS) or [])]
        return None if any("NormalizeBox" in step for step in steps) else _PAD_BATCH

    def _classes(self) -> list[str]:
        """The classes of the model's parts, if the config has a model."""
        architecture = self.config.get("architecture")
        parts = self.config.get(architecture) if isinstance(architecture, str) else None
        return class_names(parts) if isinstance(parts, Table) else []

    def _forms(self) -> list[Form]:
        """The forms of ground truth that what follows the reader can take, the likeliest first."""
        architecture = self.config.get("architecture")
        classes = self._classes()
        if self.reader_name == "TrainReader" and classes:
            form = form_for(classes)
            return [] if form is None else [form]
        # The two-stage detectors take a list of each image's ground truth, and most others padded arrays.
        forms = [] if "RCNN" in str(architecture) else [Form.MASKED]
        if not self.calibrates:
            forms.append(Form.LISTS)
        return forms

    def _change(self, samples: _Samples, batches: list[Batch], keys: Sequence[str]) -> tuple[str, str] | None:
        """Where to change the config and to what, if a change that suits the model lets the batches stack."""
        if self.evaluates and "image" in keys:
            # Padding would change the detections, and so the score.
            return set_key(self.config, self.reader_name, "batch_size", 1)
        added = []
        forms: list[Form | None] = [*self._forms()]
        if "image" in keys:
            image_step = self._image_step()
            if image_step is None:
                return None
            added.append(image_step)
            forms.insert(0, None)

        # Targets are made from the padded image and boxes, so the new steps come before them.
        steps = self.arguments.get(_STEPS) or []
        targets = [at for at, step in enumerate(steps) if any(name.startswith("Gt2") for name in step)]
        position = min(targets, default=len(steps))
        for form in forms:
            new = list(added)
            if form is Form.ZERO_BOXES:
                # PadBox cuts off the boxes beyond its number.
                new.append({form.value: {"num_max_boxes": samples.most_boxes()}})
            elif form is not None and form is not Form.LISTS:
                new.append({form.value: {}})
            changes: dict[str, Any] = {_STEPS: [*steps[:position], *new, *steps[position:]]}
            if form is Form.LISTS:
                changes["collate_batch"] = False
            if not _try(self._reader(**changes), batches).stacks:
                continue
            if form is not Form.LISTS:
                return add_steps(self.config, self.reader_name, _STEPS, position, *new)
            where, line = set_key(self.config, self.reader_name, "collate_batch", False)
            if not new:
                return where, line
            first, lines = add_steps(self.config, self.reader_name, _STEPS, position, *new)
            return f"set `{line}` in {self.reader_name}, and {first}", lines
        return None


def _check_coco(dataset: Any) -> str:
    """The call that checks a dataset's COCO file."""
    file = os.path.join(dataset.dataset_dir, dataset.anno_path)
    images = os.path.join(dataset.dataset_dir, dataset.image_dir)
    return f"ab.doctor({source(file)}, images={source(images)})"


def _unlike_pairs(case: Case) -> list[tuple[int, int]]:
    """Pairs of sound samples that between them differ in every field that ever does."""
    sound = np.flatnonzero(~case.faulty)
    pairs = []
    for track in case.tracks:
        if pair := unlike_pair(case, track):
            pairs.append(pair)
        lacking = sound[~track.rows()[sound]]
        if 0 < len(lacking) < len(sound):
            pairs.append((int(sound[track.rows()[sound]][0]), int(lacking[0])))
    if len(sound):
        pairs.append((int(sound[0]), int(sound[-1])))
    return list(dict.fromkeys(pairs))[:_MOST_PAIRS]


def _try(reader: Any, batches: Sequence[Batch]) -> _Outcome:
    whole = reader._batch_transforms
    # The same step with no transforms, to stack one key at a time.
    stack = copy.copy(whole)
    stack.transforms_cls = []
    ragged: dict[str, None] = {}
    for batch in batches:
        try:
            whole(copy.deepcopy(batch))
            continue
        except Exception as error:
            failure = describe(error)
        samples = copy.deepcopy(batch)
        for position, step in enumerate(whole.transforms_cls):
            try:
                samples = step(samples)
            except Exception as error:
                return _Outcome(position=position, error=describe(error))
        if not all(isinstance(sample, Mapping) for sample in samples):
            return _Outcome(error=failure)
        for key in samples[0]:
            try:
                # A key that only some samples have may be one that the step drops, such as `flipped`.
                stack([{key: sample[key]} if key in sample else {} for sample in samples])
            except TypeError:
                return _Outcome(error=f"{failure} ({key!r})")
            except Exception:
                ragged[key] = None
    return _Outcome(tuple(ragged))


@contextmanager
def _logged() -> Iterator[list[str]]:
    """Collect the toolkit's warnings in place of printing them. It logs a traceback for each faulty sample."""
    messages: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and ".source" in record.name:
            messages.append(record.getMessage())
        return False

    names = [
        name for name in logging.root.manager.loggerDict if name.startswith("ppdet.data") or name == "reader"
    ]
    for name in names:
        logging.getLogger(name).addFilter(collect)
    try:
        yield messages
    finally:
        for name in names:
            logging.getLogger(name).removeFilter(collect)
