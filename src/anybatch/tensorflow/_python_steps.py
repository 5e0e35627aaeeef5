"""Planning a Python dataset, and reading the samples that its signature is inferred from."""

import os
from dataclasses import replace
from typing import Any

from anybatch._core import parse_path, path_matches
from anybatch._loader import Collate, Request, Steps
from anybatch._sizes import DatasetCopy, Reader, SizesChange, load_sizes


def plan_steps(dataset: Any, collator: Collate, request: Request) -> Steps:
    """Steps that have an `example`, unless all the samples that were read are None."""
    with DatasetCopy(dataset) as copy:
        if request.bucket_by and not request.stream:
            request = _with_sizes_of_named_fields(copy, collator, request)
        steps = Steps(copy, collator, request)
    if steps.stream is not None:
        steps.learn_from_head()
    elif steps.example is None:
        steps.read_one_early()
    return steps


def _with_sizes_of_named_fields(copy: DatasetCopy, collator: Collate, request: Request) -> Request:
    sizes = request.options.get("sizes")
    if sizes is not None:
        _check_given_sizes(sizes, request)
        return request
    reader = Reader(copy, collator)
    reader.probed.named(request.bucket_by)  # Raises for a mistyped path.
    if request.options.get("max_shapes") is not None:
        return request  # Static shapes group by every field, the named ones among them.
    try:
        survey, _ = reader.find(0, minor=True)
    except SizesChange:
        return request
    return replace(
        request, options={**request.options, "sizes": survey.sizes(survey.named(request.bucket_by))}
    )


def _check_given_sizes(sizes: Any, request: Request) -> None:
    if isinstance(sizes, (str, os.PathLike)):
        sizes = load_sizes(sizes)
    if not isinstance(sizes, dict) or request.options.get("max_shapes") is not None:
        return
    others = []
    for name in sizes:
        if not any(path_matches(parse_path(spelling), parse_path(name)) for spelling in request.bucket_by):
            others.append(name)
    if others:
        raise ValueError(
            f"sizes also describes {others}, and samples are grouped by all that it describes. Leave those "
            "out of sizes, or leave bucket_by out."
        )
