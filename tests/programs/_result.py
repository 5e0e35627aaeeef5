"""What the comparison of one program has found."""

from collections import Counter
from dataclasses import dataclass, field

# From best to worst. A program has the worst verdict of its batches.
VERDICTS = ("right", "accepted", "ill-conditioned", "refused", "crashed", "wrong")
# What can become of one batch on one route.
OUTCOMES = ("batched", "fallback", "refused", "both raise", "accepted", "ill-conditioned", "crashed", "wrong")


@dataclass
class Result:
    verdict: str = "right"
    symptom: str = ""
    """What kind of failure it is, in words that stay the same while a program shrinks."""
    detail: str = ""
    batched: bool = True
    """No batch had a fallback."""
    compared: int = 0
    """Runs of a batch on a route whose outputs were compared. In the others the loop raises."""
    differentiated: int = 0
    loop_faults: int = 0
    """Gradients about which `exact` is right and the loop is not."""
    runs: Counter = field(default_factory=Counter, repr=False)
    """For each route and outcome, how many batches had it. PyTorch's check does not count these."""
    reasons: list[str] = field(default_factory=list)
    """Why batches fell back or were refused."""

    @property
    def failed(self):
        return self.verdict in ("crashed", "wrong")

    def note(self, verdict, symptom="", detail=""):
        if VERDICTS.index(verdict) > VERDICTS.index(self.verdict):
            self.verdict, self.symptom, self.detail = verdict, symptom, detail
