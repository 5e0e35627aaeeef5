"""Patching a toolkit when the program imports it, if it is a version that we know."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from operator import attrgetter
from types import ModuleType

from anybatch._patching import Patcher


@dataclass(frozen=True)
class KnownToolkit:
    title: str
    package: str
    patched_by: str
    """Our package, whose `install` patches the toolkit."""
    releases: tuple[str, ...]
    interface: Mapping[str, tuple[str, ...]]
    """The functions that we wrap, and the parameters that each must begin with.

    Checkouts from 2023 on call themselves 0.0.0, or nothing. They are known by these alone.
    """


_TOOLKITS = (
    KnownToolkit(
        title="PaddleSeg",
        package="paddleseg",
        patched_by="anybatch._toolkits.paddleseg",
        releases=("2.6", "2.7", "2.8", "2.9"),
        interface={
            "core.train:train": ("model", "train_dataset"),
            "core.val:evaluate": ("model", "eval_dataset"),
            "core.predict:predict": ("model", "model_path", "transforms"),
            "core.infer:inference": ("model", "im", "trans_info"),
            "core.infer:aug_inference": ("model", "im", "trans_info"),
            "transforms:Compose.__call__": ("self", "data"),
        },
    ),
    KnownToolkit(
        title="PaddleDetection",
        package="ppdet",
        patched_by="anybatch._toolkits.paddledet",
        releases=("2.5", "2.6", "2.7", "2.8"),
        interface={
            "data.reader:BaseDataLoader.__call__": ("self", "dataset", "worker_num", "batch_sampler"),
            "data.reader:BatchCompose.__init__": ("self", "transforms", "num_classes", "collate_batch"),
            "data.transform:PadGT.__init__": ("self", "return_gt_mask"),
            "engine.trainer:Trainer._eval_with_loader": ("self", "loader"),
        },
    ),
)


def watch_toolkits(patcher: Patcher) -> None:
    for toolkit in _TOOLKITS:
        patcher.when_imported(toolkit.package, partial(_patch, toolkit, patcher))


def _patch(toolkit: KnownToolkit, patcher: Patcher, package: ModuleType) -> None:
    version = str(getattr(package, "__version__", "0.0"))
    release = ".".join(version.split(".")[:2])
    if release == "0.0":
        name = f"the {toolkit.title} in {os.path.dirname(package.__file__ or '')}"
    else:
        name = f"{toolkit.title} {version}"

    if release not in ("0.0", *toolkit.releases):
        reason = f"anybatch knows {toolkit.releases[0]} to {toolkit.releases[-1]}"
    else:
        reason = _interface_difference(toolkit)
    if reason:
        patcher.notify_once(
            f"{name} is not a version that anybatch knows ({reason}). Its loaders are treated as any "
            "script's: nothing is taken from its config, and it evaluates as it always has."
        )
        return
    import_module(toolkit.patched_by).install(patcher)


def _interface_difference(toolkit: KnownToolkit) -> str:
    """The first way in which the toolkit is not what we expect, or nothing."""
    for place, expected in toolkit.interface.items():
        module, _, attributes = place.partition(":")
        try:
            function = attrgetter(attributes)(import_module(f"{toolkit.package}.{module}"))
            parameters = tuple(inspect.signature(function).parameters)
        except (ImportError, AttributeError) as error:
            return str(error)
        if parameters[: len(expected)] != expected:
            return f"its {attributes} takes ({', '.join(parameters)})"
    return ""
