"""Which kind each of TensorFlow's operations is, one file for each family. Importing a file registers its readers."""

from anybatch.tensorflow._exact._operations import (  # noqa: F401
    _control,
    _gradients,
    _indexing,
    _loops,
    _pointwise,
    _products,
    _reductions,
    _resizing,
    _shapes,
    _state,
    _windows,
)
