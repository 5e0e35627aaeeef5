"""Building one of a PaddleSeg config's datasets as the toolkit's scripts would, and finding its files."""

from __future__ import annotations

import inspect
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from anybatch._collate import to_source
from anybatch._core import BatchError
from anybatch._doctor import ImageLabelPairs, PaddleSegList
from anybatch._toolkits.configs._yaml import YamlMapping, to_builtins

if TYPE_CHECKING:
    from paddleseg.datasets import Dataset

SPLITS = ("train_dataset", "val_dataset")

# For each key of another section, the dataset's argument that PaddleSeg 2.7 sets from it.
_SYNCED_KEYS = {"num_classes": "num_classes", "img_channels": "img_channels", "in_channels": "img_channels"}


@dataclass(frozen=True)
class SegSection:
    """The section of a config that describes one dataset."""

    file: str
    config: YamlMapping
    name: str

    @property
    def content(self) -> YamlMapping:
        content: YamlMapping = self.config[self.name]
        return content

    @property
    def title(self) -> str:
        """What messages call it."""
        return f"{self.name} ({self.config.lines[self.name]})"


def dataset_arguments(section: SegSection) -> dict[str, Any]:
    """With the dataset's `type`. It raises if the folder is missing, since the dataset would download it."""
    arguments: dict[str, Any] = to_builtins(section.content)
    if "type" not in arguments:
        raise BatchError(f"{section.title} has no `type`.")
    parameters = inspect.signature(_component_class(arguments["type"])).parameters
    root = arguments.get("dataset_root")
    if "dataset_root" in parameters and root is None:
        raise BatchError(f"{section.title} has no `dataset_root`, and the doctor downloads nothing.")
    if root is not None and not os.path.exists(root):
        raise BatchError(
            f"There is no folder {root}, the dataset_root at {section.content.lines['dataset_root']}. "
            "It is looked for from the working folder, so run the doctor where you train."
        )
    if hasattr(import_module("paddleseg.cvlibs").Config, "check_sync_info"):
        _add_synced_arguments(arguments, parameters, section.config)
    return arguments


def _add_synced_arguments(
    arguments: dict[str, Any], parameters: Collection[str], config: YamlMapping
) -> None:
    """PaddleSeg 2.7 passes some numbers on from the model and from the other dataset."""
    model = config.get("model") or {}
    datasets = [config.get(split) or {} for split in SPLITS]
    for other in [model, model.get("backbone") or {}, *datasets]:
        for key, parameter in _SYNCED_KEYS.items():
            if key in other and parameter in parameters:
                arguments.setdefault(parameter, other[key])


def build_component(value: object) -> Any:
    """Every mapping with a `type` becomes that component, as in PaddleSeg's builder."""
    if isinstance(value, list):
        return [build_component(item) for item in value]
    if not isinstance(value, dict) or "type" not in value:
        return value
    arguments = {key: build_component(item) for key, item in value.items() if key != "type"}
    return _component_class(value["type"])(**arguments)


def _component_class(name: str) -> type:
    manager = import_module("paddleseg.cvlibs.manager")
    for registry in (manager.DATASETS, manager.TRANSFORMS):
        if name in registry.components_dict:
            component: type = registry[name]
            return component
    raise LookupError(
        f"PaddleSeg has no dataset or transform {to_source(name)}. If it is your own, import its module in Python "
        "and call ab.doctor there."
    )


def transforms_of(dataset: Dataset) -> Sequence[object]:
    compose = getattr(dataset, "transforms", None)
    return getattr(compose, "transforms", [])


def read_list_file(arguments: dict[str, Any]) -> PaddleSegList | None:
    """The list of a plain `Dataset`. Unlike the toolkit, we can read one that has bad lines."""
    mode = str(arguments.get("mode", "train")).lower()
    file = arguments.get(f"{mode}_path")
    if arguments["type"] != "Dataset" or mode == "test" or not file or not os.path.isfile(file):
        return None
    return PaddleSegList(file, arguments["dataset_root"], False, arguments.get("separator", " "))


def file_pairs(
    section: SegSection, dataset: Dataset, list_file: PaddleSegList | None
) -> ImageLabelPairs | None:
    """The dataset's files, unless it gives their labels another meaning than one class a pixel."""
    reads_as_usual = type(dataset).__getitem__ is import_module("paddleseg.datasets").Dataset.__getitem__
    is_multi_label = "MultiLabel" in str([section.config.get("loss"), section.content])
    if not reads_as_usual or is_multi_label:
        return None
    if list_file is not None and len(list_file) == len(dataset):
        return list_file
    pairs = []
    for pair in dataset.file_list:
        pairs.append([file for file in pair if file])
    return ImageLabelPairs(section.name, pairs, decode=False, transformed=True)
