"""Wrapping PaddleDetection's readers, which tell us what a loader's batches are for, and its evaluation."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from anybatch._patching import Batching, Patches, PatchOptions
from anybatch._toolkits._old_paddle import restore_old_paddle
from anybatch._toolkits.paddledet._batches import Purpose, ReaderCollate, one_at_a_time_where_apart
from anybatch._toolkits.paddledet._evaluation import evaluate_in_groups


def install(patches: Patches) -> None:
    restore_old_paddle(patches, "ppdet")
    readers = import_module("ppdet.data.reader")
    trainer = import_module("ppdet.engine.trainer").Trainer
    voc = import_module("ppdet.metrics.map_utils").DetectionMAP
    patches.set(voc, "update", _with_flat_labels(voc.update))
    purposes: WeakKeyDictionary[Any, Purpose] = WeakKeyDictionary()
    patches.set(
        readers.BaseDataLoader,
        "__call__",
        _noting_purpose(readers.BaseDataLoader.__call__, purposes, patches.options),
    )
    patches.toolkits.append(partial(_batching, purposes, patches))
    if patches.options.eval_batch_size is not None:
        patches.set(trainer, "_eval_with_loader", evaluate_in_groups(trainer._eval_with_loader, patches))


def _with_flat_labels(update: Callable[..., Any]) -> Any:
    """The VOC metric calls `int` on rows of the shape [1], which NumPy 2.4 refuses."""

    @wraps(update)
    def flat(
        metric: Any, bbox: Any, score: Any, label: Any, gt_box: Any, gt_label: Any, difficult: Any = None
    ) -> Any:
        if difficult is not None:
            difficult = np.ravel(difficult)
        return update(metric, bbox, score, label, gt_box, np.ravel(gt_label), difficult)

    return flat


def _noting_purpose(
    start: Callable[..., Any], purposes: WeakKeyDictionary[Any, Purpose], options: PatchOptions
) -> Any:
    @wraps(start)
    def noting(
        reader: Any, dataset: Any, worker_num: int, batch_sampler: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        # The reader's batch transforms become its loader's `collate_fn`.
        purposes[reader._batch_transforms] = _purpose(reader, dataset, batch_sampler, options)
        return start(reader, dataset, worker_num, batch_sampler, *args, **kwargs)

    return noting


def _purpose(reader: Any, dataset: Any, batch_sampler: Any, options: PatchOptions) -> Purpose:
    """The compression scripts calibrate on an `EvalReader` with no sampler, over `TrainDataset`."""
    if isinstance(reader, import_module("ppdet.data.reader").TrainReader):
        return Purpose.TRAINING
    if batch_sampler is not None:
        return Purpose.EVALUATION
    is_training_set = dataset is import_module("ppdet.core.workspace").global_config.get("TrainDataset")
    return Purpose.CALIBRATION if is_training_set or options.calibration_size else Purpose.EVALUATION


def _batching(purposes: WeakKeyDictionary[Any, Purpose], patches: Patches, loader: Any) -> Batching | None:
    if not isinstance(loader.collate_fn, import_module("ppdet.data.reader").BatchCompose):
        return None
    # In a loader of the program's own making, nothing tells us that padding would be harmless.
    purpose = purposes.get(loader.collate_fn, Purpose.EVALUATION)
    return Batching(ReaderCollate.of(loader, purpose, patches.options), one_at_a_time_where_apart)
