"""`predict`, as far as it is the same in every framework: running a model over a dataset as at batch size 1.

A dataset may not fit into memory, so it is read in windows of up to 1,024 samples. Within a window, samples that
differ only in the lengths and values of their tensors are of one *kind*. Each kind is sorted into batches of similar
size, which run through `exact`. The results are split into samples again, and are given in the order of the dataset.

A sample goes through these modules:

    _stream          reads windows, and gives their results in order
    _signature       picks the fields that the model gets, and tells options from data
    _items           the prepared sample, and its kind
    _kinds           groups a window by kind, and words why samples cannot share a batch
    _runner          plans and runs the batches of one window, and recovers from errors
    _axes            finds the batch axis of each result, to take it out
    _report          counts what ran in batches, and why the rest did not
    _fixes           words the errors about a sample

PyTorch has its own subclass of `WindowRunner`. JAX, TensorFlow and Paddle share one:

    _array_runner    their runner
    _padding         pads samples and crops results on the host
    _static_shapes   plans batches of few shapes, for JAX, which compiles each
    _equal_shapes    splits and checks plain batches, for Paddle 2.6, which has no `exact`
"""

from anybatch._exact._predict._array_runner import ArrayRunner
from anybatch._exact._predict._axes import Axes, KnownAxes, have_same_form, unknown_axis_error
from anybatch._exact._predict._fixes import choose_inputs, failure_text, inputs_advice, no_tensor_error
from anybatch._exact._predict._items import Option, PreparedSample, SampleKind, count_elements, identity_of
from anybatch._exact._predict._kinds import group_by_kind
from anybatch._exact._predict._report import PredictReport
from anybatch._exact._predict._runner import SampleOutput, WindowRunner
from anybatch._exact._predict._signature import NAMED_PARAMETERS, SignatureReader
from anybatch._exact._predict._stream import Predictions, predict_samples

__all__ = [
    "NAMED_PARAMETERS",
    "ArrayRunner",
    "Axes",
    "KnownAxes",
    "Option",
    "PredictReport",
    "Predictions",
    "PreparedSample",
    "SampleKind",
    "SampleOutput",
    "SignatureReader",
    "WindowRunner",
    "choose_inputs",
    "count_elements",
    "failure_text",
    "group_by_kind",
    "have_same_form",
    "identity_of",
    "inputs_advice",
    "no_tensor_error",
    "predict_samples",
    "unknown_axis_error",
]
