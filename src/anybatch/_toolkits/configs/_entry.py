"""`anybatch.doctor`: it checks the options, and passes a config or anything else to the code that reads it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from anybatch._backends import FRAMEWORKS
from anybatch._collate import Layout
from anybatch._doctor import USUAL_BATCH_SIZE, DoctorOptions, FilePath, Report, examine
from anybatch._loader import Collate
from anybatch._plan import check_integer
from anybatch._toolkits.configs._examine import examine_config


class _DefaultBatchSize(int):
    """Shows as a number in the signature, and yet differs from the same number given by the caller."""


_LOWEST_INT64 = -(2**63)
_NOT_GIVEN = _DefaultBatchSize(USUAL_BATCH_SIZE)


def doctor(
    dataset: object,
    *,
    batch_size: int = _NOT_GIVEN,
    layouts: Mapping[Any, Layout] | None = None,
    fill: float | Sequence[float] | str | None = None,
    ignore_index: int | None = None,
    framework: str | None = None,
    labels: FilePath | None = None,
    images: FilePath | None = None,
    decode: bool = False,
    limit: int | None = None,
    num_workers: int = 0,
    progress: bool = True,
) -> Report:
    """Read a dataset, and say which field, which files and which transform break its batches.

    A sample that raises is a finding, and Ctrl-C gives the report so far. `report.skipped` lists what was not read.

    The dataset is left as it was, except that an iterator is used up. Its samples are read once from a shallow copy,
    and a few of them again. The random generators of Python, NumPy, PyTorch and Paddle are put back afterwards, and so
    are those that the dataset and its transforms hold. TensorFlow's is not.

    Args:
        dataset: Anything that can be indexed or iterated. Or a path: a folder of images or of videos, a COCO
            file, a PaddleSeg or PaddleDetection config, a PaddleSeg list file, or TFRecords of the TensorFlow
            Object Detection API. Shards and videos may be given as a glob, and shards also as a list.
        batch_size: The batch size for the costs and the loader call. By default a config's own, or else 16.
        layouts: The layouts that you batch with. A difference that a layout allows is not reported.
        fill: The fill that you batch with. Fills are checked against the real classes.
        ignore_index: The class that your loss ignores in masks. By default the dataset's attribute of that name,
            or 255.
        framework: Which one to write the loader call for: "torch", "paddle", "tensorflow", "jax" or "numpy".
            By default the dataset's.
        labels: With a folder of images, the folder of their label files. Files are paired by name, and an ending
            such as `_mask` is allowed.
        images: With a COCO file, the folder of its images. With a list file, its `dataset_root`.
        decode: With a path, decode every image and every frame instead of reading headers.
        limit: Read only the first this many samples. Without it, a stream of unknown length is read for 10,000
            samples or 20 seconds.
        num_workers: The number of processes that read a dataset with indices.
        progress: Show a bar during a long scan, in a terminal or a notebook.

    Returns:
        A `Report`. Print it, or read its `findings`.

    Examples:
        >>> import numpy as np, anybatch as ab
        >>> dataset = [{"image": np.zeros((1 if index == 7 else 3, 32, 32))} for index in range(10)]
        >>> report = ab.doctor(dataset)
        >>> report.ok, [(finding.kind, finding.path, finding.indices) for finding in report.findings]
        (False, [('channels', 'image', (7,))])
    """
    if framework not in (None, *FRAMEWORKS):
        raise ValueError(f"framework must be one of {FRAMEWORKS}; got {framework!r}.")
    options = DoctorOptions(
        collator=Collate(layouts, fill=fill),
        layouts=layouts,
        batch_size=None if batch_size is _NOT_GIVEN else check_integer("batch_size", batch_size, 1),
        ignore_index=None
        if ignore_index is None
        else check_integer("ignore_index", ignore_index, _LOWEST_INT64),
        framework=framework,
        labels=labels,
        images=images,
        decode=decode,
        limit=None if limit is None else check_integer("limit", limit, 1),
        workers=check_integer("num_workers", num_workers, 0),
        progress=progress,
    )
    if isinstance(dataset, (str, os.PathLike)) and os.fspath(dataset).lower().endswith((".yml", ".yaml")):
        return examine_config(os.fspath(dataset), options)
    return examine(dataset, options)
