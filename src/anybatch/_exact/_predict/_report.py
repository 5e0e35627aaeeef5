"""What `predict` did: how many samples ran in batches, and why the others did not."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from anybatch._core import first_few


@dataclass
class PredictReport:
    """What `predict(..., with_report=True)` has done so far. Print it, or read its attributes.

    With `lazy=True` it grows as the results are read.

    Attributes:
        samples: The number of samples that have run, which is the sum of the next three.
        batched: The samples that ran in a batch from start to end.
        partly_batched: The samples of batches in which `exact` ran some or all of the model one sample at a time.
        alone: The samples that ran on their own.
        batches: How many batches of two or more samples ran.
        reasons: Why samples were not wholly batched, with the number of samples for each reason. A batch can
            have several. The wording is for people, and may change.
        left_out: The keys of the fields that the model did not get.
    """

    batched: int = 0
    partly_batched: int = 0
    alone: int = 0
    batches: int = 0
    reasons: dict[str, int] = field(default_factory=dict)
    left_out: tuple[Hashable, ...] = ()

    @property
    def samples(self) -> int:
        """All samples that have run."""
        return self.batched + self.partly_batched + self.alone

    def __str__(self) -> str:
        lines = [
            f"Samples: {self.samples:,}. Batched: {self.batched:,}. Partly batched: {self.partly_batched:,}. "
            f"Alone: {self.alone:,}."
        ]
        for reason, count in sorted(self.reasons.items(), key=lambda entry: -entry[1]):
            lines.append(f"  {count:,}: {reason}")
        if self.left_out:
            keys = first_few([repr(key) for key in self.left_out])
            lines.append(f"Left out, since the model does not take them: {keys}")
        return "\n".join(lines)


def count_run(report: PredictReport, samples: int, reasons: Sequence[str]) -> None:
    """Add one call of the model."""
    if samples == 1:
        report.alone += 1
    elif reasons:
        report.batches += 1
        report.partly_batched += samples
    else:
        report.batches += 1
        report.batched += samples
    for reason in dict.fromkeys(reasons):
        report.reasons[reason] = report.reasons.get(reason, 0) + samples
