"""What to pass as `inputs`, for a sample that holds more than the model takes."""

from collections.abc import Sequence

from anybatch._paths import Path, spell

_MOST_CHOICES = 6


def choose_inputs(paths: Sequence[Path]) -> str:
    """One line to paste for each path. Which of them the model takes is for the user to say."""
    lines = []
    for path in paths[:_MOST_CHOICES]:
        is_position = len(path) == 1 and isinstance(path[0], int)
        lines.append(f"  inputs={path[0] if is_position else spell(path)!r}")
    return "\n".join(lines)
