"""The intermediate representation: how `exact` describes sizes, tensors and the work on a padded batch.

Each module builds on those above it:

    _symbols    sizes as formulas, such as `(h + 1) // 2`
    _probes     guesses about a formula, from its values for many sizes
    _spec       a tensor without its data: its shape in formulas, and what its padding holds
    _steps      one call of a kernel, and what may stand in its arguments
    _tape       the recorder to which a rule adds its steps and guards
    _call       what a rule is told about its operation, and the registry of rules
    _lowering   the result of applying a rule to one operation

`_arrays` stands apart. It is the interface to an array library, on which the shared kernels are written.
"""

from anybatch._exact._ir._arrays import Arrays, Length, LoopBody, Tensor
from anybatch._exact._ir._call import LOWERING_RULES, OpCall, ResultInfo, lowering_rule
from anybatch._exact._ir._lowering import (
    Lowering,
    LoweringContext,
    Wiring,
    lower,
    lower_input,
    lower_output,
    lower_unary,
    value_of,
)
from anybatch._exact._ir._probes import probe, probed_range, seems_to_rise, surely_nonnegative, surely_rises
from anybatch._exact._ir._spec import Category, DType, ElementType, PaddingContent, Spec, respec, spec_of
from anybatch._exact._ir._steps import (
    FRAME,
    ROWS,
    HostKey,
    KernelStep,
    MayOverwrite,
    PaddedLength,
    PerSampleSize,
    Slot,
    host_key,
    leaves_of,
    live_steps,
    map_arguments,
    padded_length,
    per_sample,
    rename_slots,
    slots_read,
)
from anybatch._exact._ir._symbols import (
    BATCH,
    UNIT,
    Dim,
    Expr,
    Memo,
    Number,
    batch_axis,
    ceil_divide,
    evaluate,
    format_size,
    in_floating_point,
    is_float_size,
    min_or_max,
    product,
    round_down,
    substitute,
    symbol,
    symbolic,
    symbols_in,
)
from anybatch._exact._ir._tape import Tape, Unsupported, Value, are_shared, offset_for

__all__ = [
    "BATCH",
    "FRAME",
    "LOWERING_RULES",
    "ROWS",
    "UNIT",
    "Arrays",
    "Category",
    "DType",
    "Dim",
    "ElementType",
    "Expr",
    "HostKey",
    "KernelStep",
    "Length",
    "LoopBody",
    "Lowering",
    "LoweringContext",
    "MayOverwrite",
    "Memo",
    "Number",
    "OpCall",
    "PaddedLength",
    "PaddingContent",
    "PerSampleSize",
    "ResultInfo",
    "Slot",
    "Spec",
    "Tape",
    "Tensor",
    "Unsupported",
    "Value",
    "Wiring",
    "are_shared",
    "batch_axis",
    "ceil_divide",
    "evaluate",
    "format_size",
    "host_key",
    "in_floating_point",
    "is_float_size",
    "leaves_of",
    "live_steps",
    "lower",
    "lower_input",
    "lower_output",
    "lower_unary",
    "lowering_rule",
    "map_arguments",
    "min_or_max",
    "offset_for",
    "padded_length",
    "per_sample",
    "probe",
    "probed_range",
    "product",
    "rename_slots",
    "respec",
    "round_down",
    "seems_to_rise",
    "slots_read",
    "spec_of",
    "substitute",
    "surely_nonnegative",
    "surely_rises",
    "symbol",
    "symbolic",
    "symbols_in",
    "value_of",
]
