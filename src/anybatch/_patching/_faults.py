"""Naming the files of the samples that a run has failed on."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from anybatch._patching._notices import tell

_MOST_NAMED = 32
_NAMED_INDICES = re.compile(r"dataset ind(?:ex|ices) ([\d, ]+)")


def _files_of(dataset: Any, index: Any, sample: Any = None) -> list[str]:
    """The files that the dataset lists for a sample, or else those that the sample itself names."""
    from anybatch._doctor import files_in, listed_files

    # A dataset is free to give its attributes any meaning.
    with suppress(Exception):
        return listed_files(dataset, index) or files_in(sample)
    return []


def name_files(
    error: BaseException,
    dataset: Any,
    indices: Sequence[Any],
    samples: Sequence[Any] = (),
    *,
    heading: str = "Files:",
) -> None:
    """Add the files of a batch to an error. If its message names some of the samples, theirs are enough."""
    sample_at = dict(zip(indices, samples))
    named = re.findall(r"\d+", " ".join(_NAMED_INDICES.findall(str(error))))
    suspects = [index for index in indices if str(index) in named] or indices
    lines = []
    for index in list(dict.fromkeys(suspects))[:_MOST_NAMED]:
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
        tell(note)
