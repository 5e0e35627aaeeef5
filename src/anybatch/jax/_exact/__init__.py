"""`exact` for JAX: a reader of jaxprs, and an array backend.

_function  the public call              _reader      traces the model        _state  NNX and Keras variables
_size      a length that is a formula   _walk        goes through a jaxpr    _arrays the array backend
_internals JAX's private interfaces     _operations  which rules each primitive is
_sharding  meshes with explicit axes                                  _in_sight the models behind a function
"""

from anybatch.jax._exact._function import ExactFunction, exact
from anybatch.jax._exact._in_sight import with_models_replaced
from anybatch.jax._exact._reader import JaxReader

__all__ = ["ExactFunction", "JaxReader", "exact", "with_models_replaced"]
