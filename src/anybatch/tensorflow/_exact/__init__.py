"""`exact` for TensorFlow and Keras: it traces the model into a graph, and applies the shared rules to each operation.

A call goes through these modules in order:

    _function     `exact`, which chooses the wrapper
    _wrapper      `ExactModule`, and what both wrappers forward to the model
    _keras        `ExactModel`; `_training` has its steps for `fit`, `evaluate` and `predict`
    _caller       hands the call to the shared driver, with Keras' masks and added losses
    _reader       traces the model with None for each ragged length
    _shape_reads  notices Python that reads such a None; `_shape_check` then compares the trace with plain calls
    _walk         goes through the graph's operations
    _folding      works out the operations on shapes as formulas
    _operations   says which rules each other operation is
    _raw_ops      runs an operation of the trace again, on the batch
    _arrays       TensorFlow's array functions; `_kernels` has those that are faster or different here

`_variables` saves and restores a model's state. `_internals` holds every use of a private interface.

To support another operation:
1. Find its type in the fallback's message, such as "no rule covers Cumsum".
2. If it works on single elements, add the type to a set in `_operations/_pointwise.py`, and go to step 4.
3. Otherwise write a function with `@reads("Type")` in the file of its family. It gets a `GraphOp`, and returns
   `operation.builder.apply(rules.some_rule, ...)`. `operation.require(...)` declines the cases that it does not cover.
4. Add a case to tests/tensorflow_exact/test_operations.py, which compares outputs and gradients with a loop.
"""

from typing import TYPE_CHECKING

from anybatch._core import lazy_exports
from anybatch.tensorflow._exact._function import exact
from anybatch.tensorflow._exact._reader import TensorFlowReader
from anybatch.tensorflow._exact._variables import preserving_state, running_functions_eagerly, variables_of
from anybatch.tensorflow._exact._wrapper import ExactModule, caller_of, in_inference, unwrapped

if TYPE_CHECKING:
    from anybatch.tensorflow._exact._keras import ExactModel

__all__ = [
    "ExactModel",
    "ExactModule",
    "TensorFlowReader",
    "caller_of",
    "exact",
    "in_inference",
    "preserving_state",
    "running_functions_eagerly",
    "unwrapped",
    "variables_of",
]

if not TYPE_CHECKING:
    # Defining a subclass of `keras.Model` imports Keras, which a program that only batches does not need.
    __getattr__, __dir__ = lazy_exports(__name__, {"_keras": "ExactModel"})
