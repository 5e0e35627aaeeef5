"""`exact` for Paddle 3: it traces a model into Paddle's intermediate representation, and supplies the kernels.

With Paddle's tracer switched off, the model's own Python builds a static program (PIR) and computes nothing. We
read each operation as soon as it is built, and lower it with the rules that all frameworks share. Later calls run
the lowered steps eagerly, and do not run the model's Python again. Two problems follow, and most modules here
solve one of them:

- The model must not notice the trace. `x.shape`, `isinstance(x, paddle.Tensor)` and `x.add_(y)` have to behave
  as they do in an eager call.
- A trace must not go stale. It is made again when anything that the model's Python reads has changed.

The modules, in the order of a call:

    _reader           what the shared driver calls
    _state            whether an earlier trace still holds; `_search`, `_bytecode` and `_holders` find what to watch
    _snapshot         takes back what a trace has written to the model's state
    _trace            runs the model's Python once, with some of Paddle's methods replaced:
        _layers, _tensor_methods, _functions, _builtins     the replacements
        _sizes                                              a ragged length, as the model sees it
        _impure                                             random numbers, the clock and files
        _callers                                            whether the model or Paddle itself is asking
    _recorder         reads the program's operations as they are built
    _operations       maps each operation to a rule; it says how to add one
    _kernels          what the lowered steps do at run time, with the array functions of `_arrays`
    _pir              every private interface of Paddle that we use
"""

from anybatch.paddle._exact._reader import PaddleReader

__all__ = ["PaddleReader"]
