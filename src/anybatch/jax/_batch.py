"""The one entry point for JAX."""

from __future__ import annotations

import pickle
import sys
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import grain
import jax

from anybatch._collate import Collate, Layout
from anybatch._errors import BatchWarning
from anybatch._loading._measure import shapes_in
from anybatch._loading._steps import Steps, is_stream
from anybatch._plan._options import whole
from anybatch.jax._arrays import to_jax
from anybatch.jax._dataset import BatchDataset, Load
from anybatch.jax._static import plan_static

if TYPE_CHECKING:
    from anybatch._plan._table import Sizes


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
    budget: float | None = None,
    max_shapes: int | None = None,
    sizes: Sizes | None = None,
    **planning: Any,
) -> BatchDataset:
    """A `grain.IterDataset` of this process's batches, as JAX arrays.

    Its iterator's `get_state` and `set_state` resume at the very batch. It also has `len` and `set_epoch`.

    Args:
        dataset: A `grain.MapDataset` or anything with `len` and indexing; or a stream: a
            `grain.IterDataset`, an iterable or a generator function.
        layouts: As in `Collate`, and so are `fill`, `with_sizes`, `real` and `skip_none`.
        num_workers: Grain's worker processes. The batches are the same with any number.
        epochs: The epochs in one pass, or None for no end. A finished pass is followed by the next epochs.
        bucket: Group samples of similar size. `budget`, `max_shapes`, `sizes` and `pack` imply it.
        budget: The most padded elements in a batch, counted over the axes that vary.
        max_shapes: The most times that a jitted step compiles. Short batches get filler rows, packed
            fields get static lengths, and all processes have one shape at each step.
        sizes: The samples' sizes, or a file from `save_sizes`. By default they are found.
        **planning: The other options of `BatchSampler`. `rank` and `world_size` default to
            `jax.process_index()` and `jax.process_count()`.

    Examples:
        >>> import numpy as np
        >>> import anybatch as ab
        >>> dataset = [{"wave": np.ones(length, np.float32)} for length in (5, 6, 7, 30, 31)]
        >>> batches = ab.jax.batch(dataset, 2, max_shapes=2, real="real")
        >>> sorted((batch["wave"].shape, batch["real"].tolist()) for batch in batches)
        [((2, 7), [True, False]), ((2, 7), [True, True]), ((2, 31), [True, True])]
    """
    collator = Collate(
        layouts, fill=fill, with_sizes=with_sizes, framework="numpy", real=real, skip_none=skip_none
    )
    num_workers, epochs = (
        whole("num_workers", num_workers, 0),
        None if epochs is None else whole("epochs", epochs, 1),
    )
    options = planning | {"bucket": bucket, "budget": budget, "max_shapes": max_shapes, "sizes": sizes}
    stream = is_stream(dataset)
    if not stream:
        if len(dataset) == sys.maxsize:
            raise ValueError("The dataset repeats for ever. Leave repeat() out, and pass:\n  epochs=None")
        if options.get("rank") is None and options.get("world_size") is None:
            options |= {"rank": jax.process_index(), "world_size": jax.process_count()}
    scanners = num_workers if num_workers > 1 and _pickles(dataset) else 0
    order: dict[str, Any] = {
        "batch_size": batch_size,
        "shuffle": shuffle,
        "drop_last": drop_last,
        "num_workers": scanners,
    }

    def make(options: Mapping[str, Any]) -> Steps:
        return Steps(dataset, collator, options, **order)

    if max_shapes is None or stream:
        steps, static = make(options), None
    else:
        steps, static = plan_static(dataset, collator, options, make, scanners)
    if num_workers and not steps.indexed:
        raise ValueError(
            "num_workers needs a dataset with indices and steady sizes. Load in Grain's workers before batching:\n"
            f"  dataset.mp_prefetch(grain.MultiprocessingOptions(num_workers={num_workers}))"
        )
    _rehearse(steps)
    return BatchDataset(Load(steps, static, _stride(steps)), epochs, num_workers)


def _rehearse(steps: Steps) -> None:
    """Refuse now, and not at the first step, a field that `jit` cannot take."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", BatchWarning)
        to_jax(steps.collator(steps.example()), steps.collator)


def _pickles(dataset: Any) -> bool:
    """Whether plain processes can scan for sizes. Grain's own workers can take lambdas too."""
    try:
        pickle.dumps(dataset)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


def _stride(steps: Steps) -> int:
    """A `MapDataset` gives later epochs at the indices past its length, with new draws for `random_map`."""
    dataset = steps.dataset
    if not isinstance(dataset, grain.MapDataset) or not steps.indexed:
        return 0
    shapes = partial(shapes_in, steps.collator)
    later = ((index, sample, dataset[index + len(dataset)]) for index, sample in steps.examples.items())
    if steps.sampler is not None and any(shapes(now, at) != shapes(then, at) for at, now, then in later):
        message = (
            "The dataset has other sizes in its next epoch, which the plan cannot follow, so every epoch gets the "
            "first one's samples. Pass shuffle=True in place of dataset.shuffle(); for a random resize, batch "
            "dataset.repeat().to_iter_dataset() with Pad(shapes=...)."
        )
        warnings.warn(message, BatchWarning, stacklevel=3)
        return 0
    return len(dataset)
