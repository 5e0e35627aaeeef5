"""PyTorch's functions, mapped onto the kinds of operation. Importing a family's file adds it to the table."""

from anybatch.torch._exact._operations import (  # noqa: F401
    _attention,
    _axes,
    _convolution,
    _creation,
    _experts,
    _grid_sampling,
    _indexing,
    _joining,
    _losses,
    _normalisation,
    _pointwise,
    _pooling,
    _products,
    _recurrent,
    _reductions,
    _resampling,
    _reshaping,
    _scattering,
    _selection,
    _sorting,
    _tensors_as_sizes,
)
from anybatch.torch._exact._operations._table import (
    REWRITES,
    RULES,
    TorchRule,
    property_getter,
    register_rule,
)

__all__ = ["REWRITES", "RULES", "TorchRule", "property_getter", "register_rule"]
