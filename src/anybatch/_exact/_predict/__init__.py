"""`predict`, as far as it is the same in every framework: running a model over a dataset as at batch size 1.

_stream     reading, and giving results in order   _runner        planning and running one window of samples
_items      a sample that is ready to run          _kinds         why samples cannot share a batch
_signature  which fields the model gets, and how   _axes          where a result's batch axis is
_report     what ran in batches, and why not       _fixes         errors and their advice
_padding    samples to batches and back, on the host
_array_runner, _static_shapes    the runner of the frameworks that trace their models
"""

from anybatch._exact._predict._array_runner import ArrayRunner
from anybatch._exact._predict._axes import Axes, KnownAxes, have_same_form, unknown_axis
from anybatch._exact._predict._fixes import choose_inputs, failure_text, inputs_advice, no_tensor
from anybatch._exact._predict._items import Item, Kind, Option, count_elements, identity_of
from anybatch._exact._predict._kinds import by_kind
from anybatch._exact._predict._report import PredictReport
from anybatch._exact._predict._runner import Output, WindowRunner
from anybatch._exact._predict._signature import NAMED, SignatureReader
from anybatch._exact._predict._stream import Results, run

__all__ = [
    "NAMED",
    "ArrayRunner",
    "Axes",
    "Item",
    "Kind",
    "KnownAxes",
    "Option",
    "Output",
    "PredictReport",
    "Results",
    "SignatureReader",
    "WindowRunner",
    "by_kind",
    "choose_inputs",
    "count_elements",
    "failure_text",
    "have_same_form",
    "identity_of",
    "inputs_advice",
    "no_tensor",
    "run",
    "unknown_axis",
]
