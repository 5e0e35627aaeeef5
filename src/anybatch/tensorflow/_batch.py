"""`batch`: checks the options, and chooses between batching in the graph and in Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from anybatch._collate import Layout
from anybatch._core import PathSpec
from anybatch._loader import (
    Collate,
    LoaderRequest,
    checked_fillers,
    given_options,
    is_stream,
    suggests_option_names,
    wants_plan,
)
from anybatch._plan import PlanOptions, check_integer
from anybatch.tensorflow._graph import GraphBatcher
from anybatch.tensorflow._python import batch_in_python

if TYPE_CHECKING:
    import os

    from numpy.typing import ArrayLike

    from anybatch._plan import CostFunction, Multiples, Oversize, Sizes

_GRAPH_OPTIONS = ("budget", "max_shapes", "mixing", "multiple_of", "oversize")
_SHARD = "dataset.shard(world_size, rank)  # But not under tf.distribute, which shards the batches itself."
_TF_DATA_EQUIVALENTS = {
    "shuffle": "dataset.shuffle(buffer_size, seed=0)",
    "seed": "dataset.shuffle(buffer_size, seed=0)",
    "rank": _SHARD,
    "world_size": _SHARD,
    "num_workers": "dataset.map(decode, num_parallel_calls=tf.data.AUTOTUNE)",
    "skip_none": "dataset.filter(predicate)",
}


@suggests_option_names
def batch(
    dataset: object,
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
    bucket: bool = False,
    bucket_by: PathSpec | list[PathSpec] | None = None,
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
) -> tf.data.Dataset:
    """A `tf.data.Dataset` of batches, from samples of any shape.

    A `tf.data.Dataset` is batched in the graph, with no Python callback. Any other dataset is read and collated
    in Python, and its signature is inferred from a few samples. Options marked "Python only" raise for a
    `tf.data.Dataset`.

    In the graph, packed and nested fields are padded first, so they briefly take the memory of a padded batch.

    Args:
        dataset: A `tf.data.Dataset`; anything with `len` and indexing; an iterable; or a generator function.
        batch_size: The most samples in a batch. The default is 1, or no limit under `budget` or `pack`.
        layouts: How to batch each field, by path, as in `Collate`.
        fill: The value of the padding in fields whose layout gives none.
        with_sizes: Yield `(batch, sizes)`, where `sizes` has each padded field's shapes before padding.
        real: The name of a flag to add to the batch, which is False in filler rows.
        skip_none: Leave out samples that are None, as in `Collate`. Python only.
        shuffle: Give each pass a new order. Python only.
        drop_last: Leave out batches of fewer than `batch_size` samples. In the graph, each bucket may have one.
        num_workers: The number of threads that load a dataset with indices. Python only.
        bucket: Group samples of similar size, by every field that holds at least 1% of the elements. `bucket_by`,
            `sizes`, `budget`, `max_shapes` and `pack` imply it. In the graph, up to 16 buckets are chosen from
            the first 512 samples, and larger samples get further buckets.
        bucket_by: The path of the field to group by, or a list of paths. In the graph, the `shapes` of that field's
            layout are the buckets if it has any. A Python stream, and a Python dataset under `max_shapes`, are
            grouped by all fields.
        sizes: The samples' sizes, as `[N, axes]`, `{path: [N, axes]}` or a file from `save_sizes`. By default they
            are read from the dataset. In the graph they only choose the buckets, so they may be those of any
            samples, in any order.
        buffer_size: How many loaded samples are grouped together, for a stream or for sizes that change on every
            read. Python only.
        budget: The most padded elements in a batch, counted over the axes that vary.
        cost: `cost(count, size)`, which `budget` then limits, as in `BatchSampler`. Python only.
        multiple_of: What the bucketed axes are rounded up to: one number, one for each axis, or either by field.
        max_shapes: Pad to at most this many static shapes. Without `sizes`, every sample is read once first.
        pack: Pack sequences into rows of this capacity, as in `BatchSampler`. Python only.
        oversize: What to do with a sample that is over the budget or the row: "raise" (the default), or "alone"
            for a batch of its own. "skip" and "truncate" are Python only.
        mixing: 0 batches only samples whose shapes are equal after `multiple_of`. A higher value gives more
            random batches and more padding, as in `BatchSampler`, and is Python only.
        weights: Draw each epoch's samples in proportion to these, with repeats. Python only.
        groups: A label for each sample. All samples of a step have one label. Python only.
        worst_first: Start each epoch with the batches most likely to run out of memory. Python only.
        seed: The seed of `shuffle`, 0 by default. `tf.random.set_seed` has no effect on it. Python only.
        rank: Which of `world_size` shares to load. Python only.
        world_size: The number of workers that share the dataset. Python only.
        fillers: Whether short batches of a static shape get filler rows. By default they do, except where Keras
            would count those rows: for samples that are a list, a single array or a tuple of up to three items,
            without `with_sizes`. With no filler rows, the shapes of short batches count towards `max_shapes`.

    Examples:
        >>> import tensorflow as tf
        >>> import anybatch as ab
        >>> images = tf.data.Dataset.range(2, 5).map(lambda n: {"image": tf.ones((n, 2 * n, 3))})
        >>> layouts = {"image": ab.Pad(axes=(0, 1), mask="mask")}
        >>> first = next(iter(ab.tensorflow.batch(images, 2, layouts=layouts)))
        >>> tuple(first["image"].shape), tuple(first["mask"].shape)
        ((2, 3, 6, 3), (2, 3, 6))
    """
    route = "graph" if isinstance(dataset, tf.data.Dataset) else "tensorflow"
    collator = Collate(
        layouts,
        fill=fill,
        with_sizes=with_sizes,
        real=real,
        skip_none=skip_none,
        _loader=route,
        _fillers=checked_fillers(fillers),
    )
    planning = {
        "bucket": bucket or bucket_by is not None,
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
    bucket_paths = _as_list(bucket_by)
    if not isinstance(dataset, tf.data.Dataset):
        request = LoaderRequest(
            options=planning,
            batch_size=batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            stream=is_stream(dataset),
            bucket_by=bucket_paths,
        )
        return batch_in_python(dataset, collator, request, check_integer("num_workers", num_workers, 0))

    given = given_options(planning)
    _refuse_steps_of_tf_data(given, shuffle=shuffle, num_workers=num_workers, skip_none=skip_none)
    is_bucketed = wants_plan(planning)
    _refuse_options_that_need_indices(given)
    if batch_size is None and budget is None:
        batch_size = 1
    graph_options = {name: given[name] for name in _GRAPH_OPTIONS if name in given}
    options = PlanOptions(batch_size=batch_size, drop_last=drop_last, **graph_options)
    batcher = GraphBatcher(
        dataset, collator, options, bucket=is_bucketed, bucket_by=bucket_paths, sizes=sizes
    )
    return batcher.dataset()


def _as_list(bucket_by: PathSpec | list[PathSpec] | None) -> list[PathSpec]:
    if bucket_by is None:
        return []
    if isinstance(bucket_by, list):
        return bucket_by
    return [bucket_by]


def _refuse_steps_of_tf_data(
    given: Mapping[str, object], *, shuffle: bool, num_workers: int, skip_none: bool | str
) -> None:
    """Raise for an option that `tf.data` has a step of its own for, and name that step."""
    switches = {"shuffle": shuffle, "num_workers": num_workers, "skip_none": skip_none}
    for name, equivalent in _TF_DATA_EQUIVALENTS.items():
        if name in given or switches.get(name):
            raise ValueError(f"{name} applies to a Python dataset. In tf.data, batch this:\n  {equivalent}")


def _refuse_options_that_need_indices(given: Mapping[str, object]) -> None:
    unsupported = sorted(given.keys() - {"bucket", "sizes", *_GRAPH_OPTIONS})
    if unsupported:
        raise ValueError(
            f"{', '.join(unsupported)} needs a Python dataset with indices, which tf.data lacks."
        )
    if given.get("mixing", 0) != 0:
        raise ValueError(
            "mixing above 0 needs a Python dataset with indices, which tf.data lacks. mixing=0 batches equal "
            "shapes only."
        )
    if given.get("oversize") == "skip":
        raise ValueError("In tf.data, leave large samples out before batching:\n  dataset.filter(predicate)")
