"""The table that says how each PyTorch function runs on a batch. Importing a family's module adds its entries.

When the model calls a function on stand-ins, the reader tries these in order:

1. A **rewrite** (`@rewrite`) defines the function by other PyTorch functions. It is ordinary code for one sample,
   and its own calls are read in turn. PyTorch's Python functions, such as `F.normalize`, are followed in the same way
   without an entry.
2. An **entry** (`@rule`) has the function's own signature, and hands its arguments to a **rule** in
   `anybatch._exact.rules`, which all frameworks share. The rule says what the padding must hold, which steps run, and
   each sample's shape afterwards. Each step names a **kernel** (`@kernel`, in `../_kernels`), which is PyTorch code
   for the padded batch. Entries and rules run once, without data, and their steps are cached. Kernels run every call.
3. Anything else runs through `torch.vmap` or for one sample at a time, and is reported as a fallback.

    x.amax(2)  ->  entry `_reductions.reduce`  ->  `rules.reduce`  ->  kernels "fill" (with -inf) and "reduce_axes"

To add a function
-----------------

First see that it is missing. With `strict=True`, a fallback raises:

    >>> import torch
    >>> from anybatch.torch import exact
    >>> exact(lambda x: x.mode(1).values, strict=True)(torch.ones(2, 5), [5, 3])
    Traceback (most recent call last):
    anybatch...BatchError: This cannot run on the whole batch:
      mode has no rule
    ...

"Has no rule for these arguments" means that the function has an entry or a rewrite already, which you can extend.
Otherwise take the first of these ways that fits. Put the code in the module of the function's family. A new module
must be imported below.

a. The function works on single elements. Add its name to a set in `_pointwise.py`. If it or its derivative is not
   finite everywhere, as for `log`, add it to `SAFE_AT` in the shared pointwise rules instead.

b. It can be written with other functions. Write a rewrite, and return `NotImplemented` for arguments that it does not
   cover; its return type is then `Rewritten`. For named results, return `torch.return_types.NAME((values, indices))`.
   List each spelling, since the function and the method are different objects. Compute with `x.shape` freely,
   but do not call `int` or `range` on a length, which would split the batch.

       @rewrite(torch.fliplr, Tensor.fliplr)
       def fliplr(input: Tensor) -> Tensor:
           return input.flip(1)

c. A shared rule does the job. Write an entry. Use PyTorch's own parameter names, since a call that does not fit the
   signature falls back. Each tensor arrives as a `Value`, and each ragged length as an `Expr`. `_arguments.py` has
   helpers that normalise arguments. `call.tape.require` declines a call, which then falls back.

       @rule(torch.gather, Tensor.gather)
       def gather(call: OpCall, input: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
           call.tape.require(not sparse_grad)
           return rules.gather(call, input, input.axis(dim), index)

   Before the entry runs, the real function runs once on dummies of ones (zeros for integers), and `call.results` has
   the shapes and types that it gave. If it would reject such dummies, pass `dry_run=` a function to run in its place.

d. It needs a new rule. Write that as the docstring of `anybatch._exact._rules` explains, then the entry as in (c), and
   a kernel for each new name that the rule emits. `../_kernels/__init__.py` says what a kernel may assume.

       @kernel
       def largest(x: Tensor, axis: int) -> Tensor:
           return x.amax(axis)

Last, test it against a loop over the samples:

- Add a line to `IMAGES` in `tests/exact/test_rules.py`. It compares outputs and gradients on random sizes, with NaN in
  the padding and `strict=True`. Run `python -m pytest tests/exact/test_rules.py -k NAME`.
- Add a template to `tests/exact/programs/_recipes.py`. A test fails for a rule that no template reaches. Run
  `python -m tests.programs --framework torch --count 300` to compare random programs with the loop.
- Search `tests` for the function's name. A test that uses it as an example of a missing rule needs another example.
- Add the function to the table of supported operations in `docs/exact-torch.md`, and to `CHANGELOG.md`.
"""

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
