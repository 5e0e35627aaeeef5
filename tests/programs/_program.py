"""A program is Python source: a list of steps over numbered variables, and the batches to run it on."""

import re
from dataclasses import dataclass

from tests.programs._batches import Batch, Field

VARIABLE = re.compile(r"\bv\d+\b")


@dataclass(frozen=True)
class Step:
    code: str
    defines: str | None = None
    attributes: tuple[tuple[str, str], ...] = ()
    """The layers and weights that the code uses: each one's name, and the source that makes it."""
    scope: tuple[int, ...] = ()
    """The submodules around the step, outermost first."""
    number: bool = False
    """Whether it defines a size rather than a tensor."""
    pooled: bool = False
    """Whether it takes statistics of its one operand over all samples."""

    @property
    def reads(self):
        return sorted(set(VARIABLE.findall(self.code)) - {self.defines})


@dataclass(frozen=True)
class Program:
    fields: tuple[Field, ...]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    batches: tuple[Batch, ...]
    evaluation: bool = False

    @property
    def inputs(self):
        return [f"v{position}" for position in range(len(self.fields))]
