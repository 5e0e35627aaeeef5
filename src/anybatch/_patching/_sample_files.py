"""Naming the files of the samples that a run has failed on."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

from anybatch._patching._notices import notify

_MOST_NAMED = 32
_INDICES_IN_MESSAGE = re.compile(r"dataset ind(?:ex|ices) ([\d, ]+)")


def add_sample_files(
    error: BaseException,
    dataset: object,
    indices: Sequence[Hashable],
    samples: Sequence[object] = (),
    *,
    heading: str = "Files:",
) -> None:
    """Add the files of a batch to an error. If its message names some of the samples, theirs are enough."""
    sample_at = dict(zip(indices, samples))
    lines = []
    for index in _suspects(error, indices)[:_MOST_NAMED]:
        files = _files_of(dataset, index, sample_at.get(index))
        if files:
            lines.append(f"  dataset index {index}: {', '.join(files)}")
    if not lines:
        return
    note = "\n".join([heading, *lines])
    if hasattr(error, "add_note"):
        error.add_note(note)
    else:
        # Errors have no notes in Python 3.10.
        notify(note)


def _suspects(error: BaseException, indices: Sequence[Hashable]) -> list[Hashable]:
    """The indices that the error's message names, or all of them, without repeats."""
    lists_in_message = " ".join(_INDICES_IN_MESSAGE.findall(str(error)))
    numbers = re.findall(r"\d+", lists_in_message)
    named = [index for index in indices if str(index) in numbers]
    return list(dict.fromkeys(named or indices))


def _files_of(dataset: object, index: Any, sample: object) -> list[str]:
    """The files that the dataset lists for a sample, or else those that the sample itself names."""
    from anybatch._doctor import files_in, listed_files

    # A dataset is free to give its attributes any meaning.
    with suppress(Exception):
        return listed_files(dataset, index) or files_in(sample)
    return []
