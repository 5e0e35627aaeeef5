"""."""

from anybatch._exact._codegen._forms import BatchForm, in_form
from anybatch._exact._codegen._passes import Wiring, link_and_optimise
from anybatch._exact._codegen._program import StepProgram
from anybatch._exact._codegen._target import CodeTarget

__all__ = [
    "BatchForm",
    "CodeTarget",
    "StepProgram",
    "Wiring",
    "in_form",
    "link_and_optimise",
]
