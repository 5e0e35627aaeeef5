"""Wrapping PaddleDetection's readers, which tell us what a loader's batches are for, and its evaluation."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from typing import TYPE_CHECKING, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from anybatch._core import Array
from anybatch._patching import Batching, Patcher, PatchOptions
from anybatch._toolkits._old_paddle import restore_old_paddle
from anybatch._toolkits.paddledet._batches import ReaderCollate, ReaderPurpose, unpack_split_batches
from anybatch._toolkits.paddledet._evaluation import evaluate_in_groups

if TYPE_CHECKING:
    import paddle
    from ppdet.data.reader import BaseDataLoader

_Purposes: TypeAlias = WeakKeyDictionary[object, ReaderPurpose]
"""By a reader's `BatchCompose`, which becomes its loader's `collate_fn`."""


def install(patcher: Patcher) -> None:
    restore_old_paddle(patcher, "ppdet")
    readers = import_module("ppdet.data.reader")
    trainer = import_module("ppdet.engine.trainer").Trainer
    voc = import_module("ppdet.metrics.map_utils").DetectionMAP
    patcher.set(voc, "update", _with_flat_labels(voc.update))
    purposes: _Purposes = WeakKeyDictionary()
    patcher.set(
        readers.BaseDataLoader,
        "__call__",
        _recording_purpose(readers.BaseDataLoader.__call__, purposes, patcher.options),
    )
    patcher.toolkit_batchings.append(partial(_batching, purposes, patcher))
    if patcher.options.eval_batch_size is not None:
        patcher.set(trainer, "_eval_with_loader", evaluate_in_groups(trainer._eval_with_loader, patcher))


def _with_flat_labels(update: Callable[..., object]) -> Callable[..., object]:
    """The VOC metric calls `int` on rows of the shape [1], which NumPy 2.4 refuses."""

    @wraps(update)
    def flat(
        metric: object,
        bbox: Array,
        score: Array,
        label: Array,
        gt_box: Array,
        gt_label: Array,
        difficult: Array | None = None,
    ) -> object:
        if difficult is not None:
            difficult = np.ravel(difficult)
        return update(metric, bbox, score, label, gt_box, np.ravel(gt_label), difficult)

    return flat


def _recording_purpose(
    start: Callable[..., object], purposes: _Purposes, options: PatchOptions
) -> Callable[..., object]:
    @wraps(start)
    def call_and_record(
        reader: BaseDataLoader,
        dataset: object,
        worker_num: int,
        batch_sampler: object = None,
        *args: object,
        **kwargs: object,
    ) -> object:
        purposes[reader._batch_transforms] = _purpose_of(reader, dataset, batch_sampler, options)
        return start(reader, dataset, worker_num, batch_sampler, *args, **kwargs)

    return call_and_record


def _purpose_of(
    reader: BaseDataLoader, dataset: object, batch_sampler: object, options: PatchOptions
) -> ReaderPurpose:
    """The compression scripts calibrate on an `EvalReader` with no sampler, over `TrainDataset`."""
    if isinstance(reader, import_module("ppdet.data.reader").TrainReader):
        return ReaderPurpose.TRAINING
    if batch_sampler is not None:
        return ReaderPurpose.EVALUATION
    is_training_set = dataset is import_module("ppdet.core.workspace").global_config.get("TrainDataset")
    return (
        ReaderPurpose.CALIBRATION if is_training_set or options.calibration_size else ReaderPurpose.EVALUATION
    )


def _batching(purposes: _Purposes, patcher: Patcher, loader: paddle.io.DataLoader) -> Batching | None:
    if not isinstance(loader.collate_fn, import_module("ppdet.data.reader").BatchCompose):
        return None
    # In a loader of the program's own making, nothing tells us that padding would be harmless.
    purpose = purposes.get(loader.collate_fn, ReaderPurpose.EVALUATION)
    return Batching(ReaderCollate.of(loader, purpose, patcher.options), unpack_split_batches)
