"""The error for `pack` without a packed field, with the layouts that mend it."""

from __future__ import annotations

import re

from anybatch._core import Path, format_path
from anybatch._sizes import Survey

_PROBLEM = (
    "pack needs to know which fields to pack, and what to mark their boundaries with. A fill goes into the "
    "rest of each row, so it must be a value that cannot pass for data: the padding id for tokens, the index "
    "that the loss ignores for labels, and 0 for a mask. Add to the layouts"
)


def no_packed_field(survey: Survey | None = None) -> ValueError:
    """`survey` is None where no sample has been read."""
    ragged = survey.choose(minor=True) if survey else {}
    sequences = {path: axes[0] for path, axes in ragged.items() if len(axes) == 1}
    if survey is None or not sequences:
        return ValueError(
            f"{_PROBLEM}, for each field that has an entry a token:\n"
            "  layouts={PATH: Pack(fill=FILL, segments='segments', positions='positions')}"
        )
    entries = []
    marked: list[list[int]] = []
    for path, axis in sequences.items():
        options = [f"fill={_fill_name(path)}"]
        if axis:
            options.append(f"axis={axis}")
        # Labels share the boundaries of their tokens. A prompt of another length needs its own.
        lengths = survey.tables[path][:, axis].tolist()
        if lengths not in marked:
            prefix = f"{_word(path)}_" if marked else ""
            options += [f"segments='{prefix}segments'", f"positions='{prefix}positions'"]
            marked.append(lengths)
        entries.append(f"{format_path(path)!r}: Pack({', '.join(options)})")
    return ValueError(f"{_PROBLEM}:\n  layouts={{{', '.join(entries)}}}")


def _word(path: Path) -> str:
    return "_".join(re.findall(r"\w+", " ".join(map(str, path))))


def _fill_name(path: Path) -> str:
    """A name that fails if it is pasted unchanged."""
    word = _word(path).upper()
    return f"FILL_FOR_{word}" if word else "FILL"
