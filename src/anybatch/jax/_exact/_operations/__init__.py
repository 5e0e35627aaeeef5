"""Which rules each primitive is. Importing this fills the tables of `_walk`."""

from anybatch.jax._exact._operations import (  # noqa: F401
    _calls,
    _derivatives,
    _folding,
    _indexing,
    _pointwise,
    _reductions,
    _shapes,
    _windows,
)
