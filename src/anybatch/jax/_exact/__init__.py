"""`exact` for JAX: it traces the function into a jaxpr, and applies the shared rules to each equation.

A call goes through these modules in order:

    _function      `exact`; `_sharding` handles meshes with explicit axes
    _reader        traces the function
    _lengths       the symbolic lengths that it is traced with, which turn the model's questions into guards
    _state         collects what NNX and Keras models write; `_bound_models` finds those behind a function
    _walk          goes through the jaxpr
    _operations    says which rules each primitive is
    _arrays        JAX's array functions, and the kernels that are faster or different here

`_internals` holds every use of a private interface.

To support another primitive:
1. Find its name in the fallback's message, such as "no rule covers cumsum".
2. If it works on single elements, add the name to a table in `_operations/_pointwise.py`, and go to step 4.
3. Otherwise write a function with `@register(OPERATIONS, "name")` in the file of its family. It gets an `Equation`
   and the operands, and returns `equation.builder.apply(rules.some_rule, ...)`. It raises `Unsupported` for the cases
   that it does not cover.
4. Add a case to tests/jax_exact/test_operations.py, which compares outputs and gradients with a loop.
"""

from anybatch.jax._exact._bound_models import with_models_replaced
from anybatch.jax._exact._function import ExactFunction, exact
from anybatch.jax._exact._reader import JaxReader

__all__ = ["ExactFunction", "JaxReader", "exact", "with_models_replaced"]
