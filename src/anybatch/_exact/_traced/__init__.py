"""`exact` for the frameworks that give a symbolic trace: JAX, TensorFlow and Paddle.

A framework supplies        _arrays      its array functions          _reader      a walk over its trace
A reader uses               _builder     rules, applied to tensors    _operands    tensors and known numbers
                            _statistics  BatchNorm as arithmetic      _loops       loops along a ragged axis
                            _branches    conditionals
A call goes through         _driver      plans for the samples        _plans       attempts at a trace
                            _guards      what a trace assumes         _runs        a plan on a batch
                            _routine     steps as a function          _kernels     what the steps do
                            _run_sizes   the formulas' values         _alone       samples without a plan
                            _grouping    each sample's plan           _outputs     what the call gives
                            _attempts    what to try next             _batch_sizes the symbols of a call
"""

from anybatch._exact._ir import Arrays, DType, Length, LoopBody, Tensor
from anybatch._exact._traced._branches import switch
from anybatch._exact._traced._builder import Builder
from anybatch._exact._traced._driver import Exact
from anybatch._exact._traced._guards import Guards, NeedsConstants
from anybatch._exact._traced._kernels import Kernels, Region
from anybatch._exact._traced._loops import scan, while_loop
from anybatch._exact._traced._operands import (
    SAMPLES,
    Computed,
    Known,
    Operand,
    Source,
    counts_samples,
    for_one_sample,
    shape_numbers,
)
from anybatch._exact._traced._outputs import Output, Outputs
from anybatch._exact._traced._reader import Batched, InputAxis, NoRule, Reader, Reading, Structure
from anybatch._exact._traced._routine import Routine
from anybatch._exact._traced._run_sizes import RunFrame
from anybatch._exact._traced._statistics import as_sum_over_batch, read_operation, reduce_axes, spans_batch

__all__ = [
    "SAMPLES",
    "Arrays",
    "Batched",
    "Builder",
    "Computed",
    "DType",
    "Exact",
    "Guards",
    "InputAxis",
    "Kernels",
    "Known",
    "Length",
    "LoopBody",
    "NeedsConstants",
    "NoRule",
    "Operand",
    "Output",
    "Outputs",
    "Reader",
    "Reading",
    "Region",
    "Routine",
    "RunFrame",
    "Source",
    "Structure",
    "Tensor",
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
