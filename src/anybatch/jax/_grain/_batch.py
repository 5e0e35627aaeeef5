"""`batch`: checks the options, plans the batches, and refuses at once what would fail at the first step."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import grain

from anybatch._collate import Collator, Layout
from anybatch._core import BatchWarning
from anybatch._loader import (
    BatchSource,
    Collate,
    LoaderRequest,
    checked_fillers,
    is_stream,
    suggests_option_names,
)
from anybatch._plan import check_integer
from anybatch._sizes import CannotCopyError, DatasetCopy, load_sample, measure_shapes
from anybatch.jax._grain._dataset import BatchDataset, LoadByPosition
from anybatch.jax._grain._device import to_jax
from anybatch.jax._grain._job import jax_job
from anybatch.jax._grain._splits import with_fixed_splits
from anybatch.jax._grain._static import plan_static

if TYPE_CHECKING:
    import os

    from numpy.typing import ArrayLike

    from anybatch._plan import CostFunction, Multiples, Oversize, Sizes


@suggests_option_names
def batch(
    dataset: Any,
    batch_size: int | None = None,
    *,
    layouts: Mapping[Any, Layout] | None = None,
    fill: float | Sequence[float] | str | None = None,
    with_sizes: bool = False,
    real: str | None = None,
    skip_none: bool | str = False,
    shuffle: bool = False,
    drop_last: bool = False,
    num_workers: int = 0,
    epochs: int | None = 1,
    bucket: bool = False,
    sizes: Sizes | str | os.PathLike[str] | None = None,
    buffer_size: int | None = None,
    budget: float | None = None,
    cost: CostFunction | None = None,
    multiple_of: Multiples | None = None,
    max_shapes: int | None = None,
    pack: Multiples | None = None,
    oversize: Oversize | None = None,
    mixing: int | None = None,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    worst_first: bool = False,
    seed: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    fillers: bool | None = None,
) -> BatchDataset:
    """A `grain.IterDataset` of this process's batches, as JAX arrays.

    Its iterator's `get_state` and `set_state` resume at the very batch. Without `bucket` or an option that
    implies it, batches come in dataset order, or at random with `shuffle`.

    Args:
        dataset: A `grain.MapDataset` or anything with `len` and indexing; or a stream: a
            `grain.IterDataset`, an iterable or a generator function.
        batch_size: The most samples in one process's batch. The default is 1, or no limit under `budget` or `pack`.
        layouts: How to batch each field, by path, as in `Collate`.
        fill: The value of the padding in fields whose layout gives none.
        with_sizes: Yield `(batch, sizes)`, where `sizes` has each padded field's shapes before padding.
        real: The name of a flag to add to the batch, which is False in filler rows.
        skip_none: Leave out samples that are None, as in `Collate`. Grain's `filter` needs it.
        shuffle: Give each epoch a new order.
        drop_last: Leave out the few samples that do not make full batches in all processes.
        num_workers: The number of Grain's worker processes. The batches are the same with any number. With 0, one
            thread reads two batches ahead.
        epochs: The epochs in one pass, or None for no end. A finished pass is followed by the next epochs.
        bucket: Group samples of similar size. `sizes`, `budget`, `max_shapes` and `pack` imply it.
        sizes: The samples' sizes, or a file from `save_sizes`. By default they are read from the dataset.
        buffer_size: How many loaded samples are grouped together, for a stream or for sizes that change on every
            read.
        budget: The most padded elements in one process's batch, counted over the axes that vary.
        cost: `cost(count, size)`, which `budget` then limits, as in `BatchSampler`.
        multiple_of: What the padded axes are rounded up to: one number, one for each axis, or either by field.
        max_shapes: The most times that a jitted step compiles. Packed fields get static lengths, and
            all processes have one shape at each step.
        pack: Pack sequences into rows of this capacity, as in `BatchSampler`.
        oversize: What to do with a sample that is over the budget or the row: "raise" (the default), "alone" for
            a batch of its own, "skip", or with `pack` "truncate".
        mixing: 0 batches only samples of equal shape. A higher value gives more random batches and more padding,
            as in `BatchSampler`.
        weights: Draw each epoch's samples in proportion to these, with repeats.
        groups: A label for each sample. All samples of a step have one label, in all processes.
        worst_first: Start each epoch with the batches most likely to run out of memory.
        seed: The seed of `shuffle`, 0 by default. It must be the same in all processes.
        rank: Which share of the dataset to load. The default is `jax.process_index()`.
        world_size: The number of shares. The default is `jax.process_count()`.
        fillers: Whether short batches of a static shape get filler rows. By default they do, except where Keras
            would count those rows: for samples that are a list, a single array or a tuple of up to three items,
            without `with_sizes`. With no filler rows, the shapes of short batches count towards `max_shapes`.

    Examples:
        >>> import numpy as np
        >>> import anybatch as ab
        >>> dataset = [{"wave": np.ones(length, np.float32)} for length in (5, 6, 7, 30, 31)]
        >>> batches = ab.jax.batch(dataset, 2, max_shapes=2, real="real")
        >>> sorted((batch["wave"].shape, batch["real"].tolist()) for batch in batches)
        [((2, 7), [True, False]), ((2, 7), [True, True]), ((2, 31), [True, True])]
    """
    collator = Collate(
        layouts,
        fill=fill,
        with_sizes=with_sizes,
        framework="numpy",
        real=real,
        skip_none=skip_none,
        _loader="jax",
        _fillers=checked_fillers(fillers),
    )
    num_workers = check_integer("num_workers", num_workers, 0)
    if epochs is not None:
        epochs = check_integer("epochs", epochs, 1)
    options = {
        "bucket": bucket,
        "sizes": sizes,
        "buffer_size": buffer_size,
        "budget": budget,
        "cost": cost,
        "multiple_of": multiple_of,
        "max_shapes": max_shapes,
        "pack": pack,
        "oversize": oversize,
        "mixing": mixing,
        "weights": weights,
        "groups": groups,
        "worst_first": worst_first,
        "seed": seed,
        "rank": rank,
        "world_size": world_size,
    }
    stream = is_stream(dataset)
    if not stream and len(dataset) == sys.maxsize:
        raise ValueError("The dataset repeats for ever. Leave repeat() out, and pass:\n  epochs=None")
    given_dataset = dataset
    if isinstance(dataset, grain.MapDataset):
        dataset = with_fixed_splits(dataset)
    request = LoaderRequest(
        options=options,
        batch_size=batch_size,
        shuffle=shuffle,
        drop_last=drop_last,
        stream=stream,
        num_workers=num_workers,
        find_job=jax_job,
        one_shape_a_step=True,
    )
    load = _plan(dataset, given_dataset, collator, request)
    if num_workers and not load.steps.indexed:
        raise ValueError(
            "num_workers needs a dataset with indices and steady sizes. Load in Grain's workers before batching:\n"
            f"  dataset.mp_prefetch(grain.MultiprocessingOptions(num_workers={num_workers}))"
        )
    _check_first_sample(load.steps)
    plan_with_fillers = None
    if fillers is None and load.steps.avoids_fillers:
        plan_with_fillers = partial(_plan, dataset, given_dataset, replace(collator, _fillers=True), request)
    return BatchDataset(load, epochs, num_workers, plan_with_fillers)


def _plan(
    dataset: object, given_dataset: object, collator: Collate, request: LoaderRequest
) -> LoadByPosition:
    with DatasetCopy(dataset) as copy:
        if request.options["max_shapes"] is None or request.stream:
            steps = BatchSource(copy, collator, request)
            static = None
        else:
            steps, static = plan_static(copy, collator, request)
        return LoadByPosition(steps, static, _has_later_epochs(copy, steps), given_dataset)


def _check_first_sample(steps: BatchSource) -> None:
    """Refuse now, and not at the first step, a field that `jit` cannot take."""
    if steps.example is not None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", BatchWarning)
            to_jax(steps.example.collate(steps.collator), steps.collator)


def _has_later_epochs(copy: DatasetCopy, steps: BatchSource) -> bool:
    """A `MapDataset` gives later epochs at the indices past its length, with new draws for `random_map`."""
    if not isinstance(steps.dataset, grain.MapDataset) or not steps.indexed:
        return False
    if steps.sampler is None:
        return True
    try:
        keeps_sizes = copy.call(_keeps_its_sizes, list(steps.examples), Collator(steps.collator.layouts))
    except CannotCopyError:
        return True
    if not keeps_sizes:
        message = (
            "The dataset has other sizes in its next epoch, which the plan cannot follow, so every epoch gets the "
            "first one's samples. Pass shuffle=True in place of dataset.shuffle(); for a random resize, batch "
            "dataset.repeat().to_iter_dataset() with Pad(shapes=...)."
        )
        warnings.warn(message, BatchWarning, stacklevel=5)
    return keeps_sizes


def _keeps_its_sizes(dataset: grain.MapDataset, indices: Sequence[int], collator: Collator) -> bool:
    for index in indices:
        now = load_sample(dataset, index, seed=index)
        later = load_sample(dataset, index + len(dataset), seed=index)
        if measure_shapes(collator, now, index) != measure_shapes(collator, later, index):
            return False
    return True
