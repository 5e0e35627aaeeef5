"""The one entry point for `tf.data`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from anybatch._collate import Layout
from anybatch._core import PathSpec
from anybatch._loader import Collate, Request, checked_fillers, given_options, is_stream, wants_plan
from anybatch._plan import PlanOptions, check_integer
from anybatch.tensorflow._graph import GraphBatcher
from anybatch.tensorflow._python import from_python

if TYPE_CHECKING:
    from anybatch._plan import Sizes

_IN_GRAPH = ("budget", "max_shapes", "mixing", "multiple_of", "oversize")
_SHARD = "dataset.shard(world_size, rank)  # But not under tf.distribute, which shards the batches itself."
_UPSTREAM = {
    "shuffle": "dataset.shuffle(buffer_size, seed=0)",
    "seed": "dataset.shuffle(buffer_size, seed=0)",
    "rank": _SHARD,
    "world_size": _SHARD,
    "num_workers": "dataset.map(decode, num_parallel_calls=tf.data.AUTOTUNE)",
    "skip_none": "dataset.filter(predicate)",
}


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
    bucket: bool = False,
    bucket_by: PathSpec | list[PathSpec] | None = None,
    budget: float | None = None,
    sizes: Sizes | None = None,
    fillers: bool | None = None,
    **planning: Any,
) -> tf.data.Dataset:
    """A `tf.data.Dataset` of batches, from samples of any shape.

    A `tf.data.Dataset` is batched in the graph, with no Python callback. Anything else is read and
    collated in Python, and its signature is inferred.

    Args:
        dataset: A `tf.data.Dataset`; anything with `len` and indexing; an iterable; or a generator function.
        layouts: As in `Collate`, and so are `fill`, `with_sizes`, `real` and `skip_none`.
        shuffle: Give a Python dataset a new order in each pass. A `tf.data.Dataset` has its own `shuffle`.
        drop_last: Leave out batches of fewer than `batch_size` samples: in the graph, one a bucket.
        num_workers: Threads that load a Python dataset.
        bucket: Group samples of similar size. `bucket_by`, `budget`, `sizes` and `max_shapes` imply it.
        bucket_by: The path of the field to group by, or a list of paths. By default all large fields.
        budget: The most padded elements in a batch, counted over the axes that vary.
        sizes: The samples' sizes, or a file from `save_sizes`. By default they are read from the dataset.
        fillers: Whether short batches of a static shape get filler rows. By default they do, unless the samples
            are tuples or single arrays: Keras reads those by position, and would count the rows. Without
            fillers, the short batches' shapes count towards `max_shapes`.
        **planning: The other options of `BatchSampler`. In the graph: `max_shapes`, `multiple_of`,
            `mixing=0` and `oversize="alone"`.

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
    planning |= {"bucket": bucket or bucket_by is not None, "budget": budget, "sizes": sizes}
    names = [] if bucket_by is None else bucket_by if isinstance(bucket_by, list) else [bucket_by]
    if not isinstance(dataset, tf.data.Dataset):
        request = Request(
            options=planning,
            batch_size=batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            stream=is_stream(dataset),
            bucket_by=names,
        )
        return from_python(dataset, collator, request, check_integer("num_workers", num_workers, 0))

    given = given_options(planning)
    used = {"shuffle": shuffle, "num_workers": num_workers, "skip_none": skip_none}
    for name in [*(name for name in _UPSTREAM if name in given or used.get(name))][:1]:
        raise ValueError(f"{name} applies to a Python dataset. In tf.data, batch this:\n  {_UPSTREAM[name]}")
    planned = wants_plan(planning)
    if others := sorted(given.keys() - {"bucket", "sizes", *_IN_GRAPH}):
        raise ValueError(f"{', '.join(others)} needs a Python dataset with indices, which tf.data lacks.")
    if given.get("mixing", 0) != 0:
        raise ValueError(
            "mixing above 0 needs a Python dataset with indices, which tf.data lacks. mixing=0 batches equal "
            "shapes only."
        )
    if given.get("oversize") == "skip":
        raise ValueError("In tf.data, leave large samples out before batching:\n  dataset.filter(predicate)")
    options = PlanOptions(
        batch_size=1 if batch_size is None and budget is None else batch_size,
        drop_last=drop_last,
        **{name: given[name] for name in _IN_GRAPH if name in given},
    )
    return GraphBatcher(dataset, collator, options, bucket=planned, bucket_by=names, sizes=sizes).dataset()
