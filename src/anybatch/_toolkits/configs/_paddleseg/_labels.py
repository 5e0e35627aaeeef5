"""Checking that the labels which reach the loss hold only classes and the `ignore_index`.

`LabelledSamples` marks each sample during the scan with what its label holds:

    "ignored"       some pixels are the ignore_index
    "foreground"    some pixels have a class above 0
    "white"         its only invalid value is 255
    "invalid"       it has other invalid values
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from anybatch._core import Array, first_few, import_optional
from anybatch._doctor import (
    CheckContext,
    Finding,
    Flaw,
    ImageLabelPairs,
    SampleWithFlaws,
    white_label_files_fix,
)
from anybatch._toolkits.configs._paddleseg._dataset import SegSection, transforms_of
from anybatch._toolkits.configs._yaml import YamlMapping

if TYPE_CHECKING:
    from paddleseg.datasets import Dataset

WHITE = 255
_LABEL = ("label",)


class LabelledSamples:
    """The arrays of a dataset's samples, marked with what each label holds.

    One random crop shows only some of a label's classes. So those in `files` count too, if it is given.
    """

    def __init__(
        self, dataset: Dataset, ignore_index: int, model: object, files: ImageLabelPairs | None
    ) -> None:
        self.dataset = dataset
        self.ignore_index = ignore_index
        self._files = files
        declared = [getattr(dataset, "num_classes", None)]
        if isinstance(model, YamlMapping):
            declared.append(model.get("num_classes"))
        counts = [count for count in declared if isinstance(count, int) and count]
        # With one class, the loss is binary.
        self.classes = max(min(counts, default=np.inf), 2)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> SampleWithFlaws:
        sample = SampleWithFlaws()
        for key, value in self.dataset[index].items():
            if isinstance(value, np.ndarray):
                sample[key] = value
        if "label" not in sample:
            return sample

        label = sample["label"]
        counted = label[label != self.ignore_index]
        if counted.size < label.size:
            sample.add(_LABEL, Flaw("ignored", ""))
        if counted.any():
            sample.add(_LABEL, Flaw("foreground", ""))
        invalid = self._invalid_values(counted)
        if not invalid and self._files is not None:
            invalid = self._invalid_values(_read_label(self._files.files(index)[-1]))
        if invalid:
            topic = "white" if invalid == [WHITE] else "invalid"
            sample.add(_LABEL, Flaw(topic, f"holds {first_few(invalid)}"))
        return sample

    def _invalid_values(self, label: Array) -> list[int]:
        is_invalid = ((label < 0) | (label >= self.classes)) & (label != self.ignore_index)
        values: list[int] = np.unique(label[is_invalid]).tolist()
        return values


def is_settled_by_transforms(finding: Finding, samples: CheckContext) -> bool:
    """Whether a finding says that label files hold only 0 and 255, and a transform makes a class of that 255."""
    if finding.kind != "mask-values" or "only 0 and 255" not in finding.message:
        return False
    all_have_foreground = bool(np.isin(finding.indices, _marked(samples, "foreground")).all())
    return all_have_foreground and not len(_marked(samples, "white", "invalid"))


def check_classes(
    section: SegSection, samples: CheckContext, files: CheckContext | None, reported: Collection[int]
) -> None:
    """`files` is the scan of the dataset's files, and `reported` has the samples that it has found faulty."""
    ignore_index = samples.dataset.ignore_index
    ignored = _marked(samples, "ignored")
    if files is None and len(ignored) and not len(_marked(samples, "foreground")):
        message = f"'label' holds only 0 and the ignore_index, {ignore_index}, so no foreground is learnt."
        advice = f"If {ignore_index} is the foreground, make it class 1."
        samples.report("mask-values", "warning", _LABEL, ignored, message, advice=advice)

    rows = np.setdiff1d(_marked(samples, "white", "invalid"), list(reported)).astype(np.int64)
    if len(rows):
        _report_invalid_values(section, samples, files, rows)


def _report_invalid_values(
    section: SegSection, samples: CheckContext, files: CheckContext | None, rows: Array
) -> None:
    labelled: LabelledSamples = samples.dataset
    message = (
        f"'label' holds values that are neither a class from 0 to {labelled.classes - 1} nor the ignore_index, "
        f"{labelled.ignore_index}, in {samples.share(rows)}."
    )
    advice = "Number the classes from 0, and set each num_classes to how many there are."
    fix = ""

    is_only_white = not len(_marked(samples, "invalid"))
    if is_only_white and any(_file_holds_white(samples.file(row, _LABEL)) for row in rows.tolist()):
        if files and labelled.classes == 2 and not len(files.log.rows(("mask", _LABEL, "classes"))):
            rows = files.log.rows(("mask", _LABEL, "white"))
            advice, fix = white_label_files_fix(files, "class", rows, is_clean=True)
        else:
            advice = "If 255 marks pixels without a class, set the dataset's ignore_index to 255."
    elif is_only_white:
        for position, step in enumerate(transforms_of(labelled.dataset)):
            if getattr(step, "label_padding_value", 0) == WHITE:
                line = section.content["transforms"].lines[position]
                message += f" {type(step).__name__} ({line}) pads labels with 255."
                advice = "Add this to that step:"
                fix = f"label_padding_value: {labelled.ignore_index}"
                break

    seen = samples.log.examples(("flaw", _LABEL, "white")) | samples.log.examples(("flaw", _LABEL, "invalid"))
    samples.report("class", "error", _LABEL, rows, message, advice=advice, fix=fix, seen=seen)


def _marked(samples: CheckContext, *topics: str) -> Array:
    """The indices of the samples that have any of these marks."""
    rows = [samples.log.rows(("flaw", _LABEL, topic)) for topic in topics]
    return np.unique(np.concatenate(rows))


def _read_label(file: str) -> Array:
    """Empty for a file that cannot be read."""
    with suppress(OSError, ValueError), import_optional("PIL.Image").open(file) as label:
        return np.asarray(label)
    return np.zeros(0, np.uint8)


def _file_holds_white(file: str) -> bool:
    return bool((_read_label(file) == WHITE).any())
