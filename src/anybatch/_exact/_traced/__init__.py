"""`exact` for the frameworks that give a symbolic trace: JAX, TensorFlow and Paddle.

Each of them traces the model with an unknown batch size and unknown lengths, into a jaxpr, a concrete graph or PIR.
The framework's *reader* walks that trace, and applies the rules through a `Builder`. It holds no rule of its own. The
result is a *plan*: a function of padded batches, and the guards that a sample's sizes must pass. The batch always
stays padded here. There are no groups by size and no packing.

A call goes through these modules, from the top:

    _driver       the call itself, which chooses among the cases below
    _batch_sizes  a symbol for each axis that has sizes
    _grouping     with sizes on the host: which plan each sample gets
    _plans        tracing and lowering the model, again and again until it works
    _attempts     what to assume about the sizes after a trace has failed
    _runs         running a plan on a batch, with filler rows and the check of traced sizes
    _run_sizes    the values of the formulas in that run
    _routine      the steps as a function
    _kernels      what each step does, written once for all three frameworks
    _alone        plain calls, for samples that have no plan
    _outputs      padded outputs, and each sample's part of them

A framework supplies a subclass of `TraceReader` (in `_reader`) and one of `Arrays`. Its reader uses these:

    _builder      applies a rule to the operands of one operation
    _operands     those operands: tensors that will be computed, and numbers that are known
    _guards       answers questions about sizes, and remembers the answers
    _statistics   recognises BatchNorm where it is written as plain arithmetic
    _loops        scans and while loops, whose bodies become nested routines
    _branches     conditionals, likewise
"""

from anybatch._exact._ir import Arrays, DType, Length, LoopBody, Tensor
from anybatch._exact._traced._branches import switch
from anybatch._exact._traced._builder import Builder
from anybatch._exact._traced._driver import TracedExact
from anybatch._exact._traced._guards import Guards, NeedsConstants
from anybatch._exact._traced._kernels import Kernels, RegionMask
from anybatch._exact._traced._loops import scan, while_loop
from anybatch._exact._traced._operands import (
    SAMPLES,
    Computed,
    Dependency,
    Known,
    Operand,
    counts_samples,
    for_one_sample,
    shape_numbers,
)
from anybatch._exact._traced._outputs import BatchOutput, BatchOutputs
from anybatch._exact._traced._reader import (
    BatchFunction,
    InputAxis,
    LoweredTrace,
    NoRule,
    OutputStructure,
    TraceReader,
)
from anybatch._exact._traced._routine import Routine
from anybatch._exact._traced._run_sizes import RunFrame
from anybatch._exact._traced._statistics import as_sum_over_batch, read_operation, reduce_axes, spans_batch

__all__ = [
    "SAMPLES",
    "Arrays",
    "BatchFunction",
    "BatchOutput",
    "BatchOutputs",
    "Builder",
    "Computed",
    "DType",
    "Dependency",
    "Guards",
    "InputAxis",
    "Kernels",
    "Known",
    "Length",
    "LoopBody",
    "LoweredTrace",
    "NeedsConstants",
    "NoRule",
    "Operand",
    "OutputStructure",
    "RegionMask",
    "Routine",
    "RunFrame",
    "Tensor",
    "TraceReader",
    "TracedExact",
    "as_sum_over_batch",
    "counts_samples",
    "for_one_sample",
    "read_operation",
    "reduce_axes",
    "scan",
    "shape_numbers",
    "spans_batch",
    "switch",
    "while_loop",
]
