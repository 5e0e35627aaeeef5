"""The rules, one file for each family of operators. Importing a file adds its rules to the table."""

from anybatch.torch._exact._families import (  # noqa: F401
    _attention,
    _axes,
    _convolution,
    _creation,
    _indexing,
    _joining,
    _normalisation,
    _pointwise,
    _pooling,
    _products,
    _recurrent,
    _reductions,
    _resampling,
    _reshaping,
)
