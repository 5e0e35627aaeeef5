"""`exact` for TensorFlow and Keras: a reader of concrete graphs, and an array backend.

_module     the public call               _reader         traces the model         _arrays     the array backend
_keras      the wrapper of a Keras model  _static_shapes  Python that reads None   _kernels    faster or other kernels
_training   the steps of fit and evaluate _walk           goes through a graph     _replay     runs an operation again
_calls      masks and added losses        _numbers        shapes as formulas       _internals  private interfaces
                                          _operations     which rules each operation is
"""

from anybatch.tensorflow._exact._module import calls_of, exact, in_inference, unwrapped
from anybatch.tensorflow._exact._reader import TensorFlowReader
from anybatch.tensorflow._exact._static_shapes import keeping_values, variables_of

__all__ = [
    "TensorFlowReader",
    "calls_of",
    "exact",
    "in_inference",
    "keeping_values",
    "unwrapped",
    "variables_of",
]
