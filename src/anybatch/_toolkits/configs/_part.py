"""What the examination of one of a config's datasets gives."""

from __future__ import annotations

from dataclasses import dataclass, field

from anybatch._doctor import Case, Finding, Skipped

RUN = "The command at the end of this report pads each batch, with no change to the config."
FOR_EVALUATION = "To evaluate in batches with the same score, use the command at the end of this report."
EVAL_BATCH_SIZE = "8"


@dataclass
class Part:
    """`case` is None if the dataset could not be read. `commands` pad its batches, and are keyed by their purpose."""

    case: Case | None
    findings: list[Finding]
    checked: str = ""
    skipped: list[Skipped] = field(default_factory=list)
    commands: dict[str, str] = field(default_factory=dict)
