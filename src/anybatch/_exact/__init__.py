"""Exact batches: running a model on a padded batch so that each sample gets the result that it would get alone.

This package holds what is the same in every framework, and imports none. Each framework's own `_exact` package has a
*reader*, which finds out what operations the model does and hands them to the rules here.

One small model, followed through
---------------------------------

    y = conv1d(x, weight, bias, padding=1)      # x is [1, 2, t], and y is [1, 4, t]
    return y.mean(2)

Two samples of lengths 3 and 5 come as one tensor `[2, 2, 5]`. A plain call is wrong for the first of them: the
convolution writes its bias into the padding, and the mean adds that up and divides by 5.

1. `_arguments` matches the sizes with the tensors. The length that differs becomes a symbol, `t`.

2. The model runs without data, on the *logical* shape `[1, 2, t]`, as if the batch size were 1. In PyTorch it runs on
   stand-in tensors, and the other frameworks trace it. Either way, the reader meets a convolution and then a mean.

3. Each operation is *lowered*: its rule in `_rules` records the steps that do it to the whole padded batch.

        convolution     fill the padding of x with zeros, unless it holds zeros already; convolve
        mean            fill the padding of y with zeros; sum; divide by each sample's own t

   The rule also gives the result's shape, in formulas, and says what its padding holds. `_ir` has the types for all
   this. Here is the mean:

    >>> from anybatch._exact._ir import Slot, symbol
    >>> t = symbol(0)
    >>> floats = ElementType("float32", "float", "cpu")
    >>> y = Value(Slot(), (BATCH, 4, t), 0, floats, padding=PaddingContent.FINITE)
    >>> tape = Tape(lambda formula: 3, floats)
    >>> call = OpCall(tape, None, "mean", (ResultInfo((1, 4), floats),))
    >>> rules.mean(call, y, [2], keepdim=False).shape
    (1, 4)
    >>> [step.function for step in tape.steps]
    ['reduce_axes', 'region', 'fill', 'ragged_mean', 'either']

   The last step offers a choice: `ragged_mean` for a padded batch, or `reduce_axes` for samples of one size.

4. `_codegen` makes that choice, links the steps of all operations, drops repeated masks and fills, and writes one
   Python function. It calls the framework's kernels, so the framework computes the gradients as usual.

5. The function runs on the batch, with `t = [3, 5]`. In PyTorch, `_scheduling` first decides whether groups of similar
   size or packing would be faster. For JAX, TensorFlow and Paddle, `_traced` drives steps 2 to 5.

`_predict` runs a whole dataset in this way. To support another operation, see `_rules`.

Glossary
--------

    logical tensor   the tensor that the model would have at batch size 1
    physical tensor  the padded tensor behind it, which holds all samples
    offset           0 or 1: the number of a physical axis less that of the logical one (see `_ir._spec`)
    ragged           of an axis: its length differs between samples
    real             of an element or a row: not padding. Only of a formula does it mean floating-point
    shared           of a tensor: the same for all samples, as a weight is
    filler           a row that holds no sample, and only brings the batch to a fixed size
    formula          a size as an expression of the symbols, such as `(h + 1) // 2`
    example          the one sample whose sizes answer questions such as `h > 32` while the model is read
    guard            such an answer, kept as a condition. The steps serve only samples that give the same answer
    rule             the function that lowers one kind of operation, for every framework
    step, kernel     one call in the generated function, and the array code that it calls
    pooled           of statistics: taken over all samples of the batch, as by BatchNorm in training
    fallback         running one sample at a time, where no rule covers an operation
"""

from anybatch._exact import _arguments as arguments
from anybatch._exact import _predict as prediction
from anybatch._exact import _rules as rules
from anybatch._exact import _traced as traced
from anybatch._exact._ir import (
    BATCH,
    LOWERING_RULES,
    UNIT,
    Category,
    Dim,
    ElementType,
    Expr,
    Lowering,
    LoweringContext,
    OpCall,
    PaddingContent,
    ResultInfo,
    Spec,
    Tape,
    Unsupported,
    Value,
    batch_axis,
    format_size,
    is_float_size,
    lower,
    lower_input,
    lower_output,
    lower_unary,
    map_arguments,
    offset_for,
    padded_length,
    product,
    respec,
    round_down,
    spec_of,
    symbolic,
    symbols_in,
)
from anybatch._exact._predict import PredictReport
from anybatch._exact._scheduling import (
    ROUTES,
    BatchSlice,
    CandidateGroups,
    CostEstimate,
    DeviceRates,
    Graph,
    HostFrame,
    JoinTask,
    KernelCost,
    PendingCall,
    PendingCalls,
    RouteName,
    Rows,
    Scope,
    SizeTable,
    Variable,
    as_one_group,
    run_pending,
    tight_groups,
)

__all__ = [
    "BATCH",
    "LOWERING_RULES",
    "ROUTES",
    "UNIT",
    "BatchSlice",
    "CandidateGroups",
    "Category",
    "CostEstimate",
    "DeviceRates",
    "Dim",
    "ElementType",
    "Expr",
    "Graph",
    "HostFrame",
    "JoinTask",
    "KernelCost",
    "Lowering",
    "LoweringContext",
    "OpCall",
    "PaddingContent",
    "PendingCall",
    "PendingCalls",
    "PredictReport",
    "ResultInfo",
    "RouteName",
    "Rows",
    "Scope",
    "SizeTable",
    "Spec",
    "Tape",
    "Unsupported",
    "Value",
    "Variable",
    "arguments",
    "as_one_group",
    "batch_axis",
    "format_size",
    "is_float_size",
    "lower",
    "lower_input",
    "lower_output",
    "lower_unary",
    "map_arguments",
    "offset_for",
    "padded_length",
    "prediction",
    "product",
    "respec",
    "round_down",
    "rules",
    "run_pending",
    "spec_of",
    "symbolic",
    "symbols_in",
    "tight_groups",
    "traced",
]
