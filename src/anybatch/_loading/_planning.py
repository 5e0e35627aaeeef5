"""From a dataset and a loader's options to a sampler and the collator that matches it, in any framework."""

from __future__ import annotations

import os
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from anybatch._collate import Collate, Pack, Pad
from anybatch._errors import BatchError, BatchWarning
from anybatch._loading._layouts import Budget, Link, with_budget, with_layouts
from anybatch._loading._measure import Axes, Survey
from anybatch._loading._regroup import Regroup, no_packed_field
from anybatch._loading._sizes import Reader, SizesChange
from anybatch._paths import Path, matches, parse, spell
from anybatch._plan import BatchSampler, load_sizes
from anybatch._plan._limits import Cost
from anybatch._plan._options import Oversize
from anybatch._plan._table import Array, Multiples, Schema, Sizes, read_table
from anybatch._tree import no_such_path


class Planning(TypedDict, total=False):
    """The options that every loader hands to the planner. All but the first three are `BatchSampler`'s."""

    bucket: bool
    sizes: Sizes | str | os.PathLike[str] | None
    buffer_size: int | None
    budget: float | None
    cost: Cost | None
    multiple_of: Multiples | None
    max_shapes: int | None
    pack: Multiples | None
    oversize: Oversize | None
    mixing: int | None
    weights: ArrayLike | None
    groups: ArrayLike | None
    worst_first: bool
    seed: int | None
    rank: int | None
    world_size: int | None


_SWITCHES = ("bucket", "sizes", "budget", "max_shapes", "pack")


@dataclass(frozen=True)
class Loading:
    """How to load. There is either a `sampler` of index batches, or a `regroup` for loaded samples."""

    collator: Collate
    sampler: BatchSampler | None = None
    regroup: Regroup | None = None


def wants_plan(options: Mapping[str, Any]) -> bool:
    """Whether these options turn the planner on. Unknown ones raise, and so do ones that would be ignored."""
    for name in options.keys() - Planning.__annotations__.keys():
        near = get_close_matches(name, Planning.__annotations__, 1)
        raise TypeError(f"There is no option {name!r}." + (f" Did you mean {near[0]!r}?" if near else ""))
    if not isinstance(options.get("bucket") or False, (bool, np.bool_)):
        raise TypeError(f"bucket is True or False; got {options['bucket']!r}.")
    given = _given(options)
    if any(name in given for name in _SWITCHES):
        return True
    if given:
        raise ValueError(f"{', '.join(given)} only applies to planned batches. Add:\n  bucket=True")
    return False


def plan_loading(
    dataset: Any,
    collator: Collate,
    options: Mapping[str, Any],
    *,
    batch_size: int | None,
    shuffle: bool,
    drop_last: bool = False,
    stream: bool = False,
    probe: bool = True,
    num_workers: int = 0,
    context: Any = None,
) -> Loading:
    """Find the sizes, plan, and fit the collator's layouts to the plan.

    Args:
        options: A `Planning`. None stands for an option that was not given.
        batch_size: None if the user gave none, so that a budget alone decides.
        stream: Whether the dataset is to be iterated, not indexed.
        probe: False reads no sample if sizes are given and no layout has to be fitted to them.
        num_workers, context: Processes, and how to start them, should every sample have to be loaded.
    """
    given = _given(options)
    given.pop("bucket", None)
    sizes, buffer_size = given.pop("sizes", None), given.pop("buffer_size", None)
    if batch_size is None and not given.keys() & {"budget", "pack"}:
        batch_size = 1
    given |= {"batch_size": batch_size, "shuffle": shuffle, "drop_last": drop_last}
    if stream:
        if sizes is not None:
            raise ValueError(
                "sizes needs a dataset with indices. A stream is grouped as it is read: bucket=True"
            )
        regroup = Regroup(collator, given, buffer_size)
        return Loading(regroup.collator, regroup=regroup)

    if sizes is not None:
        sizes = load_sizes(sizes) if isinstance(sizes, (str, os.PathLike)) else sizes
        schema, columns = read_table(sizes)
        if hasattr(dataset, "__len__") and columns.shape[1] != len(dataset):
            raise BatchError(
                f"sizes has {columns.shape[1]:,} rows, but the dataset has {len(dataset):,} samples. For a "
                "subset take its rows, or find them again:\n  sizes=ab.find_sizes(dataset)"
            )
    must_read = sizes is None or given.keys() & {"multiple_of", "max_shapes", "pack"}
    try:
        reader = Reader(dataset, collator) if probe or must_read else None
    except (BatchError, TypeError):
        # If the dataset is at fault, and not just unreadable outside a worker, loading will say so.
        if must_read:
            raise
        reader = None
    if reader is None:
        return Loading(collator, BatchSampler(sizes, **given))

    only = Pack if "pack" in given else Pad if "max_shapes" in given else None
    minor = only is not None or "cost" in given
    if only is Pack and not reader.probed.choose(only=Pack):
        raise no_packed_field(reader.probed)
    if sizes is None:
        try:
            survey, fields = reader.find(num_workers, minor=minor, only=only, context=context)
        except SizesChange as change:
            regroup = Regroup(collator, given, buffer_size, count=reader.count, reason=str(change))
            message = f"{change}. Samples are grouped after loading instead, a buffer at a time."
            warnings.warn(message, BatchWarning, stacklevel=3)
            return Loading(regroup.collator, regroup=regroup)
        schema, columns = read_table(sizes := survey.sizes(fields))
        links = [_link(survey, spell(path), path, axes) for path, axes in fields.items()]
    else:
        survey = reader.probed
        links = _match(survey, schema, columns[:, reader.indices])
    if "pack" in given and batch_size is None:
        given["batch_size"] = next(
            (link.layout.rows for link in links if isinstance(link.layout, Pack)), None
        )

    multiples = _multiples(schema, columns, links, survey, given.pop("multiple_of", 1))
    by_field = {field.name: multiples[field.axes].tolist() for field in schema.fields}
    if (multiples > 1).any():
        given["multiple_of"] = by_field if schema.named else by_field[None]
    sampler = BatchSampler(sizes, **given)
    if reader.collator is collator:
        collator = _fit(collator, sampler, links, by_field, survey)
    return Loading(collator, sampler)


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value is not False}


def _link(survey: Survey, name: Hashable, path: Path, axes: Axes) -> Link:
    return Link(name, path, axes, survey.tables[path].shape[1], survey.layout(path))


def _match(survey: Survey, schema: Schema, probed: Array) -> list[Link]:
    """The fields and axes that the user's sizes describe, largest field first."""
    links = []
    for field in schema.fields:
        paths = sorted(survey.tables, key=survey.weight, reverse=True)
        if schema.named:
            # A name that is no field is a measure of the user's own, unless it looks like a slip.
            paths = [path for path in paths if matches(parse(field.name), path)]  # type: ignore[arg-type]
            names = [str(spell(path)) for path in survey.tables]
            if not paths and get_close_matches(str(field.name), names, 1, 0.8):
                raise no_such_path(parse(field.name), list(survey.tables))  # type: ignore[arg-type]
        equal = {path: survey.axes_equal_to(path, probed[field.axes].T) for path in paths}
        found = [_link(survey, field.name, path, axes) for path, axes in equal.items() if axes]
        if not found:
            # Sizes that are upper bounds, or out of date, still stand for the axes that get padded.
            guesses = [
                (path, pick(path)) for pick in (survey.padded_axes, survey.main_axes) for path in paths
            ]
            guesses += [(path, tuple(range(survey.tables[path].shape[1]))) for path in paths]
            guesses.sort(key=lambda guess: paths.index(guess[0]))
            for path, axes in [guess for guess in guesses if len(guess[1]) == field.ndim][:1]:
                others = {other: survey.axes_equal_to(other, survey.tables[path][:, axes]) for other in paths}
                found = [_link(survey, field.name, p, a) for p, a in (others | {path: axes}).items() if a]
        links += found
    return links


def _multiples(schema: Schema, columns: Array, links: list[Link], survey: Survey, wanted: Multiples) -> Array:
    """For each axis of the sizes, the multiple that the loader's option and the layouts together ask for."""
    multiples = schema.per_axis(wanted, "multiple_of", default=1)
    for field in schema.fields:
        own = [link for link in links if link.name == field.name]
        if own and np.ndim(wanted.get(field.name, 1) if isinstance(wanted, Mapping) else wanted) == 0:
            # One number is not meant for the channels, should the sizes be whole shapes.
            fixed = columns[field.axes].min(axis=1) == columns[field.axes].max(axis=1)
            meant = {*survey.padded_axes(own[0].path)}
            meant |= {*survey.main_axes(own[0].path)} if field.ndim < own[0].rank or not meant else set()
            multiples[field.axes][fixed & [axis not in meant for axis in own[0].axes]] = 1
        for link in own:
            multiples[field.axes] = np.lcm(multiples[field.axes], link.multiples())
    return multiples


def _fit(
    collator: Collate,
    sampler: BatchSampler,
    links: list[Link],
    multiples: dict[Any, list[int]],
    survey: Survey,
) -> Collate:
    planner = sampler._planner
    options, fields = planner.options, planner.schema.fields
    if planner.capacity is not None:
        capacity = dict(zip((field.name for field in fields), planner.capacity.tolist()))
        truncate = options.oversize == "truncate"
        if options.oversize == "alone":
            raise ValueError(
                "A row of fixed length cannot hold a longer sample: choose 'truncate' or 'skip'."
            )
        changes = {
            link.path: link.packed(capacity[link.name], options.batch_size, truncate) for link in links
        }
        return with_layouts(collator, changes)

    shapes: dict[Any, Any] = sampler.shapes if isinstance(sampler.shapes, dict) else {None: sampler.shapes}
    if options.max_shapes is not None:
        static = {link.path for link in links}
        if loose := [spell(p) for p in survey.choose(minor=True, only=Pad) if p not in static]:
            message = f"sizes does not describe {loose}, so their shapes will vary despite max_shapes."
            warnings.warn(message, BatchWarning, stacklevel=4)
    elif options.budget is not None and any(getattr(link.layout, "shapes", None) for link in links):
        raise ValueError(
            "A budget cannot count the padding of Pad(shapes=...). Let the planner choose the shapes:\n"
            "  max_shapes=8"
        )
    changes = {link.path: link.padded(multiples[link.name], shapes.get(link.name)) for link in links}
    collator = with_layouts(collator, changes)

    firsts = {link.name: link for link in reversed(links)}
    if options.budget is None or len(firsts) < len(fields):
        return collator
    steps = np.concatenate([multiples[field.name] for field in fields])
    checked = tuple(firsts[field.name] for field in fields)
    return with_budget(collator, Budget(planner.limits, checked, steps, options.oversize == "alone"))
