"""Exact batches, as far as they are the same in every framework. docs/exact-internals.md follows a call through.

_symbols   sizes as formulas              _kinds, _rules   what each kind of operation needs and gives
_spec      a tensor without its data      _tape, _steps    what a rule writes
_sizes     the formulas' values           _lowering        one operation's steps, and their cache
_graph     operations that wait to run    _forms           steps for padded, unpadded or packed samples
_costs     how long each form would take  _packing         which operations run packed
_groups    splitting samples by size      _passes          improvements to a run of steps
_routes    the choice of groups and forms _program         steps as one function
_running   programs along a route         _probes          guesses about formulas, which guards then check

_arguments reads a call's arguments and sizes, _predict is the driver of `predict`, and _traced applies the rules to
the symbolic traces of JAX, TensorFlow and Paddle.
"""

from anybatch._exact import _arguments as arguments
from anybatch._exact import _predict as prediction
from anybatch._exact import _rules as rules
from anybatch._exact import _traced as traced
from anybatch._exact._backend import Effort, Portion, Rates
from anybatch._exact._graph import Cell, Graph, Job, Jobs, Scope, Task, Variable, finish
from anybatch._exact._groups import Candidates, candidate, tight_groups
from anybatch._exact._kinds import KINDS, Call, Outcome, kind
from anybatch._exact._lowering import Circumstances, Lowering, entering, leaving, lower, lower_plainly
from anybatch._exact._predict import PredictReport
from anybatch._exact._routes import ROUTES, Estimate, RouteName
from anybatch._exact._sizes import Rows, Sizes, SizeTable
from anybatch._exact._spec import Category, Elements, Padding, Spec, respec, spec_of
from anybatch._exact._steps import FRAME, ROWS, Each, Key, Slot, Spare, each, map_arguments, padded
from anybatch._exact._symbols import (
    BATCH,
    UNIT,
    Dim,
    Expr,
    apply,
    as_text,
    batch_axis,
    is_real,
    product,
    round_down,
    substitute,
    symbols_in,
)
from anybatch._exact._tape import Declined, Tape, Value, form

__all__ = [
    "BATCH",
    "FRAME",
    "KINDS",
    "ROUTES",
    "ROWS",
    "UNIT",
    "Call",
    "Candidates",
    "Category",
    "Cell",
    "Circumstances",
    "Declined",
    "Dim",
    "Each",
    "Effort",
    "Elements",
    "Estimate",
    "Expr",
    "Graph",
    "Job",
    "Jobs",
    "Key",
    "Lowering",
    "Outcome",
    "Padding",
    "Portion",
    "PredictReport",
    "Rates",
    "RouteName",
    "Rows",
    "Scope",
    "SizeTable",
    "Sizes",
    "Slot",
    "Spare",
    "Spec",
    "Tape",
    "Task",
    "Value",
    "Variable",
    "apply",
    "arguments",
    "as_text",
    "batch_axis",
    "candidate",
    "each",
    "entering",
    "finish",
    "form",
    "is_real",
    "kind",
    "leaving",
    "lower",
    "lower_plainly",
    "map_arguments",
    "padded",
    "prediction",
    "product",
    "respec",
    "round_down",
    "rules",
    "spec_of",
    "substitute",
    "symbols_in",
    "tight_groups",
    "traced",
]
