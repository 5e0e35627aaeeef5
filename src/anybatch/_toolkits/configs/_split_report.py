"""What the examination of one of a config's datasets gives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from anybatch._doctor import CheckContext, Finding, Skipped

RUN_ADVICE = "The command at the end of this report pads each batch, with no change to the config."
EVALUATION_ADVICE = "To evaluate in batches with the same score, use the command at the end of this report."
RAISES_ADVICE = "Replace these files, or correct the step that raised."
EVAL_BATCH_SIZE = "8"

Commands: TypeAlias = dict[str, str]
"""Shell commands that pad a split's batches, each under a sentence that gives its purpose."""


@dataclass
class SplitReport:
    context: CheckContext | None
    """None if the dataset could not be read."""
    findings: list[Finding]
    checked: str = ""
    """What was checked, in words."""
    skipped: list[Skipped] = field(default_factory=list)
    commands: Commands = field(default_factory=dict)


SplitJobs: TypeAlias = dict[str, Callable[[], SplitReport]]
"""For the name of each split, the function that examines it."""
