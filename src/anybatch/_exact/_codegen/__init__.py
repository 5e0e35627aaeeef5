"""The code generator: from a run of lowered operations to one Python function.

    _forms      picks each operation's steps for padded, unpadded or packed samples
    _passes     links the operations' steps into one list, and removes the work that is not needed
    _program    writes that list as the source of a function, and compiles it
    _target     what a framework must tell the code generator

Nothing here changes a result, and nothing runs the model's Python.
"""

from anybatch._exact._codegen._forms import BatchForm, in_form
from anybatch._exact._codegen._passes import link_and_optimise
from anybatch._exact._codegen._program import StepProgram
from anybatch._exact._codegen._target import CodeTarget

__all__ = [
    "BatchForm",
    "CodeTarget",
    "StepProgram",
    "in_form",
    "link_and_optimise",
]
