"""Building one of a PaddleDetection config's datasets, with its reader, as the toolkit's scripts would."""

from __future__ import annotations

import copy
import os
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

from anybatch._collate import to_source
from anybatch._core import BatchError, Tree
from anybatch._toolkits.configs._toolkit import describe_error
from anybatch._toolkits.configs._yaml import YamlMapping, to_builtins

if TYPE_CHECKING:
    from ppdet.data.reader import BaseDataLoader
    from ppdet.data.source.dataset import DetDataset

BATCH_STEPS = "batch_transforms"

_DEFAULT_CLASSES = 80
_IMAGES_IN_A_SAMPLE = {"mosaic": 5, "mixup": 2, "cutmix": 2}


@dataclass(frozen=True)
class DetSections:
    """The two sections of a config that describe a dataset and its reader.

    Attributes:
        file: The file that the user gave.
        config: Its content, or for auto-compression that of its reader_config.
        dataset_name: "TrainDataset" or "EvalDataset".
        reader_name: "TrainReader" or "EvalReader".
        calibrates: Whether the config is for auto-compression, or is the reader_config of one.
        is_compression: Whether `file` is the auto-compression config itself.
    """

    file: str
    config: YamlMapping
    dataset_name: str
    reader_name: str
    calibrates: bool
    is_compression: bool

    @property
    def dataset_title(self) -> str:
        return f"{self.dataset_name} ({self.config.lines[self.dataset_name]})"

    @property
    def reader_title(self) -> str:
        return f"{self.reader_name} ({self.config.lines[self.reader_name]})"

    @property
    def evaluates(self) -> bool:
        return self.dataset_name == "EvalDataset" and not self.calibrates

    @cached_property
    def reader_arguments(self) -> dict[str, Any]:
        """With what the toolkit's `Trainer` adds."""
        arguments: dict[str, Any] = to_builtins(self.config[self.reader_name])
        if arguments.get("num_classes") is None:
            arguments["num_classes"] = self.config.get("num_classes", _DEFAULT_CLASSES)
        if self.evaluates and self.config.get("metric") == "VOC":
            arguments["collate_batch"] = False
        return arguments


def build_reader(sections: DetSections, **changes: object) -> BaseDataLoader:
    """A reader with no dataset yet, which therefore has started no loader."""
    reader_class = getattr(import_module("ppdet.data.reader"), sections.reader_name)
    return reader_class(**copy.deepcopy(sections.reader_arguments | changes))


def build_dataset(sections: DetSections, reader: BaseDataLoader) -> DetDataset:
    """As the reader prepares it, except that a missing folder is not downloaded."""
    section = sections.config[sections.dataset_name]
    arguments = to_builtins(section)
    class_name = section.tag or arguments.pop("name", None)
    if class_name is None:
        raise BatchError(f"{sections.dataset_title} has neither a `name` nor a tag such as !COCODataSet.")
    dataset = getattr(import_module("ppdet.data.source"), class_name)(**arguments)
    folder = getattr(dataset, "dataset_dir", None)
    if folder and not os.path.isdir(folder):
        dataset.dataset_dir = _downloaded_folder(folder, section)

    try:
        dataset.parse_dataset()
    except KeyError as error:
        if not has_json_annotations(dataset):
            raise
        raise BatchError(
            f"{sections.dataset_title} cannot be built: {describe_error(error)}. A record in "
            f"{annotation_file(dataset)} lacks that key, or names an id that the file does not have. For its ids, use "
            f"{coco_doctor_call(dataset)}."
        ) from error
    dataset.set_transform(reader._sample_transforms)
    dataset.set_kwargs(**reader.kwargs)
    dataset.repeat = 1
    if not len(dataset):
        raise BatchError(f"{sections.dataset_title} has no samples.")
    return dataset


def _downloaded_folder(folder: str, section: YamlMapping) -> str:
    """Where the toolkit keeps the dataset of this name, if it has downloaded it before."""
    download = import_module("ppdet.utils.download")
    name = os.path.basename(folder.strip().lower())
    downloaded = os.path.join(download.DATASET_HOME, name)
    if name not in download.DATASETS or not os.path.isdir(downloaded):
        raise BatchError(
            f"There is no folder {folder}, the dataset_dir at {section.lines['dataset_dir']}. It is looked "
            "for from the working folder, so run the doctor where you train. The doctor downloads nothing."
        )
    return downloaded


def has_json_annotations(dataset: DetDataset) -> bool:
    return str(getattr(dataset, "anno_path", "")).endswith(".json")


def annotation_file(dataset: DetDataset) -> str:
    return str(os.path.join(dataset.dataset_dir, dataset.anno_path))


def coco_doctor_call(dataset: DetDataset) -> str:
    """The source of the call that checks a dataset's COCO file."""
    images = os.path.join(dataset.dataset_dir, dataset.image_dir)
    return f"ab.doctor({to_source(annotation_file(dataset))}, images={to_source(images)})"


class IsolatedSamples:
    """A dataset in which only a sample's own files make it raise. Mixup and mosaic also read random others."""

    def __init__(self, dataset: DetDataset) -> None:
        self.dataset = dataset
        self._images_in_a_sample = 1
        for method, images in _IMAGES_IN_A_SAMPLE.items():
            if getattr(dataset, f"{method}_epoch", -1) >= 0:
                self._images_in_a_sample = max(self._images_in_a_sample, images)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Tree:
        try:
            return self.dataset[index]
        except Exception:
            if self._images_in_a_sample == 1:
                raise
        alone = copy.copy(self.dataset)
        alone.roidbs = [self.dataset.roidbs[index]]
        return alone[0]

    def most_boxes(self) -> int:
        """The most that a sample can have, with those of the images that are mixed into it."""
        most_in_an_image = max(len(record.get("gt_bbox", ())) for record in self.dataset.roidbs)
        return max(most_in_an_image * self._images_in_a_sample, 1)
