"""`exact` for Paddle 3: a reader of the program that the model's Python builds, and the kernels.

_reader     a model for the shared driver      _state        what a trace depends on
_trace      one run of the model's Python      _recorder     the program's operations, as they are built
_stand_ins  tensors in a trace                 _operations   which kind each operation is
_sizes      ragged lengths in a trace          _kernels      what the rules' steps do
_layers     layers in a trace                  _arrays       the array functions for the shared kernels
_functions  Paddle's functions in a trace      _pir          Paddle's private interfaces
_callers    whose code is asking
"""

from anybatch.paddle._exact._reader import PaddleReader

__all__ = ["PaddleReader"]
