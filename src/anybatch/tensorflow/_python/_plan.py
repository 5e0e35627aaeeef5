"""Planning a Python dataset, and reading the samples that its signature is inferred from."""

import os
from dataclasses import replace

from anybatch._core import parse_path, path_matches
from anybatch._loader import BatchSource, Collate, LoaderRequest
from anybatch._sizes import DatasetCopy, SizeFinder, SizesChangeError, load_sizes


def plan_steps(dataset: object, collator: Collate, request: LoaderRequest) -> BatchSource:
    """Steps that have an `example`, unless all the samples that were read are None."""
    with DatasetCopy(dataset) as copy:
        if request.bucket_by and not request.stream:
            request = _with_sizes_of_named_fields(copy, collator, request)
        steps = BatchSource(copy, collator, request)
    if steps.stream is not None:
        steps.learn_from_head()
    elif steps.example is None:
        steps.read_one_early()
    return steps


def _with_sizes_of_named_fields(
    copy: DatasetCopy, collator: Collate, request: LoaderRequest
) -> LoaderRequest:
    """The planner groups by every field in `sizes`. So `bucket_by` is carried out by giving it only those."""
    sizes = request.options.get("sizes")
    if sizes is not None:
        _check_given_sizes(sizes, request)
        return request
    reader = SizeFinder(copy, collator)
    reader.probed.named(request.bucket_by)  # Raises for a mistyped path.
    if request.options.get("max_shapes") is not None:
        return request  # Static shapes group by every field, the named ones among them.
    try:
        survey, _ = reader.find(0, minor=True)
    except SizesChangeError:
        return request
    sizes = survey.sizes(survey.named(request.bucket_by))
    return replace(request, options={**request.options, "sizes": sizes})


def _check_given_sizes(sizes: object, request: LoaderRequest) -> None:
    if isinstance(sizes, (str, os.PathLike)):
        sizes = load_sizes(sizes)
    if not isinstance(sizes, dict) or request.options.get("max_shapes") is not None:
        return
    named_paths = [parse_path(name) for name in request.bucket_by]
    others = []
    for name in sizes:
        if not any(path_matches(path, parse_path(name)) for path in named_paths):
            others.append(name)
    if others:
        raise ValueError(
            f"sizes also describes {others}, and samples are grouped by all that it describes. Leave those "
            "out of sizes, or leave bucket_by out."
        )
