"""Matching the planner's sizes to the samples' fields, and fitting the collator's layouts to the plan."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np

from anybatch._collate import Pad
from anybatch._core import Array, BatchWarning, Path, format_path, no_such_path, parse_path, path_matches
from anybatch._loader._collate_fn import Collate
from anybatch._loader._layouts import Budget, Link, with_budget, with_layouts
from anybatch._loader._sampler import BatchSampler
from anybatch._plan import Multiples, Schema
from anybatch._sizes import Axes, Survey


def link_field(survey: Survey, name: Hashable, path: Path, axes: Axes) -> Link:
    return Link(name, path, axes, survey.tables[path].shape[1], survey.layout(path))


def match_fields(survey: Survey, schema: Schema, probed: Array) -> list[Link]:
    """The fields and axes that the user's sizes describe, largest field first."""
    links = []
    for field in schema.fields:
        paths = sorted(survey.tables, key=survey.weight, reverse=True)
        if schema.named:
            # A name that is no field is a measure of the user's own, unless it looks like a slip.
            paths = [path for path in paths if path_matches(parse_path(field.name), path)]  # type: ignore[arg-type]
            names = [str(format_path(path)) for path in survey.tables]
            if not paths and get_close_matches(str(field.name), names, 1, 0.8):
                raise no_such_path(parse_path(field.name), list(survey.tables))  # type: ignore[arg-type]
        equal = {path: survey.axes_equal_to(path, probed[field.axes].T) for path in paths}
        found = [link_field(survey, field.name, path, axes) for path, axes in equal.items() if axes]
        if not found:
            # Sizes that are upper bounds, or out of date, still stand for the axes that get padded.
            guesses = [
                (path, pick(path)) for pick in (survey.padded_axes, survey.main_axes) for path in paths
            ]
            guesses += [(path, tuple(range(survey.tables[path].shape[1]))) for path in paths]
            guesses.sort(key=lambda guess: paths.index(guess[0]))
            for path, axes in [guess for guess in guesses if len(guess[1]) == field.ndim][:1]:
                others = {other: survey.axes_equal_to(other, survey.tables[path][:, axes]) for other in paths}
                found = [
                    link_field(survey, field.name, p, a) for p, a in (others | {path: axes}).items() if a
                ]
        links += found
    return links


def find_multiples(
    schema: Schema, columns: Array, links: list[Link], survey: Survey, wanted: Multiples
) -> Array:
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


def fit_collator(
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
        if loose := [format_path(p) for p in survey.choose(minor=True, only=Pad) if p not in static]:
            message = (
                f"sizes does not describe {loose}, so their shapes will vary despite max_shapes. "
                "Leave sizes out, and the loader finds those of every field."
            )
            warnings.warn(message, BatchWarning, stacklevel=4)
    elif options.budget is not None and any(getattr(link.layout, "shapes", None) for link in links):
        raise ValueError(
            "A budget cannot count the padding of Pad(shapes=...). Take shapes out of the layout, and give the "
            "number of shapes that the planner may choose:\n  max_shapes=MAX_SHAPES"
        )
    changes = {link.path: link.padded(multiples[link.name], shapes.get(link.name)) for link in links}
    collator = with_layouts(collator, changes)

    firsts = {link.name: link for link in reversed(links)}
    if options.budget is None or len(firsts) < len(fields):
        return collator
    steps = np.concatenate([multiples[field.name] for field in fields])
    checked = tuple(firsts[field.name] for field in fields)
    return with_budget(collator, Budget(planner.limits, checked, steps, options.oversize == "alone"))
