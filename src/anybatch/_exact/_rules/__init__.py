"""The rule of every kind of operation, with one module for each family. No rule imports a framework.

A rule says what the padding must hold before the operation, which steps run, and each sample's shape afterwards.
`anybatch._exact` explains the terms, and `_ir._tape` lists what a rule can use.

How to add an operation
-----------------------

An operation without a rule is still exact, but runs one sample at a time. First see whether it needs a new rule:

- A function of single elements needs none. Add its name to the framework's list in `_exact/_operations/_pointwise.py`.
  If it or its derivative is not finite everywhere, also add it to `SAFE_AT` here.
- A function that others can express needs none. In PyTorch, write it as model code under `@rewrite`, as
  `torch/_exact/_operations/__init__.py` explains:

      @rewrite(torch.fliplr, Tensor.fliplr)
      def fliplr(input: Tensor) -> Tensor:
          return input.flip(1)

- If a rule below fits, go straight to step 3.

Otherwise follow these steps. The example is the maximum along one axis, as if `reduce` did not cover it. For a real
operation to copy from, search the repository for `rules.flip` and `"flip"`.

1. Write the rule in the module of its family. Then import it below, and add it to `__all__`.

    @lowering_rule
    def largest(call: OpCall, x: Value, axis: int) -> Value:
        tape = call.tape
        tape.require(x.category == "float")  # Anything else falls back.
        offset = offset_for(x, axes=[axis])  # Logical axis a is physical axis a + offset.
        source = tape.filled(x, offset, -math.inf, [axis])  # The padding must never win.
        slot = tape.emit("largest", source, axis + offset)  # A step that calls the kernel of this name.
        return tape.value(slot, without_axes(x.shape, [axis]), offset)  # The logical shape of the result.

   To pass a ragged length to a kernel, use `per_sample(size)` for a `[B]` tensor, or `padded_length(size)` for an int.

2. Write the kernel, unless the rule emits only existing ones. It gets physical tensors, with the samples on axis 0.
   PyTorch's go into a module of `torch/_exact/_kernels`:

    @kernel
    def largest(x: Tensor, axis: int) -> Tensor:
        return x.amax(axis)

   The other three frameworks share one, which is a method of a class in `_exact/_traced/_kernels`:

    def largest(self, x: Tensor, axis: int) -> Tensor:
        return self.arrays.reduce(x, "max", [axis])

3. Map each framework's operation to the rule, in a module of its `_exact/_operations`. A framework that you leave
   out keeps falling back. A PyTorch entry has the signature of the function itself, after `call`:

    @rule(torch.amax, Tensor.amax)
    def amax(call: OpCall, input: Value, dim: int) -> Value:
        return rules.largest(call, input, input.axis(dim))

   The others register the name that the operation has in the trace, and apply the rule through the builder:

    builder.apply(rules.largest, x, axis)

   JAX registers a primitive with `@register(OPERATIONS, "reduce_max")`, TensorFlow an op with `@reads("Max")`, and
   Paddle an op with `@reads("max")`. The warning of a fallback gives the name.

4. Test it against a loop over the samples. Add a line to `IMAGES` in `tests/exact/test_rules.py`, which compares
   outputs and gradients, and fails if the operation falls back:

    "largest": lambda x: (x.amax(2), x.amax(-1), x.amax(1)),

   Add a recipe, such as `{x}.amax({d})`, to `tests/exact/programs/_recipes.py`, from which random programs are
   generated. `tests/exact/test_programs.py` fails for a rule that no recipe reaches. The other frameworks have
   `tests/NAME_exact/test_operations.py` and `tests/programs/_NAME_recipes.py`. A rule that PyTorch does not use goes
   into `KINDS_OF_TRACES` in `tests/programs/_assertions.py`, and gets a case in `tests/jax_exact/test_programs.py`.

    python -m pytest tests/exact/test_rules.py -k largest
    python -m pytest tests/exact/test_programs.py
    python -m tests.programs --framework torch --each-recipe --count 300

What a rule must keep to
------------------------

- A lowering serves other sizes too. Branch on a ragged length only through `tape.holds`, `equal`, `at_least` or
  `fixed`, which add a guard. Guards must also turn away each sample that the real function would reject.
- Never write to an operand. For an operation in place, write to `tape.writable(x, offset)` and return that.
- Save no operand for the backward pass that PyTorch's function does not save, since the model may overwrite it. To
  gather, use `take` or `gather` from PyTorch's `_kernels`.
- Build the result's shape from the entries of the operand's shape. The batch axis has the length `BATCH`, which equals
  1 but is known by its identity, and that is how an output finds its batch axis.
- If the kernel can leave infinities or NaN in the padding, return `tape.zeroed(result)`.

For speed, a rule may say more. `tape.multiplies` counts a matrix product for the cost model. `tape.by_position` says
that each position reads only itself, which lets the operation run packed. `tape.either` gives other steps for samples
without padding. List a PyTorch kernel that is much slower than a pointwise function in `torch/_exact/_rates.py`.
"""

from anybatch._exact._rules._attention import attention
from anybatch._exact._rules._axes import (
    alias,
    as_complex,
    diagonal,
    expand,
    permute,
    squeeze,
    unfold,
    unsqueeze,
)
from anybatch._exact._rules._convolution import convolution, image_patches, transposed_convolution
from anybatch._exact._rules._creation import (
    arange,
    draw,
    from_numbers,
    full,
    identity_matrix,
    line,
    normal,
    random_integers,
    uniform,
)
from anybatch._exact._rules._declared import declared
from anybatch._exact._rules._experts import grouped_product
from anybatch._exact._rules._grid_sampling import grid_sample
from anybatch._exact._rules._indexing import embedding, gather, lookup, one_hot
from anybatch._exact._rules._joining import concatenate, pad, split, unbind
from anybatch._exact._rules._losses import alignment_loss, class_loss, pointwise_loss
from anybatch._exact._rules._normalisation import batch_norm, group_norm, layer_norm
from anybatch._exact._rules._pointwise import (
    DIVISIONS,
    SAFE_AT,
    Elementwise,
    classify,
    convert,
    drop_channels,
    pointwise,
    prelu,
    triangle,
)
from anybatch._exact._rules._pooling import adaptive_pool, average_pool, max_pool
from anybatch._exact._rules._positions import each_position, with_first_repeated
from anybatch._exact._rules._products import distances, einsum, linear, matmul
from anybatch._exact._rules._recurrent import recurrent
from anybatch._exact._rules._reductions import (
    extremum,
    extremum_index,
    fourier_transform,
    logsumexp,
    mean,
    reduce,
    scan,
    softmax,
    variance,
    vector_norm,
)
from anybatch._exact._rules._resampling import resample, scaled_length
from anybatch._exact._rules._reshaping import reshape, tile
from anybatch._exact._rules._scattering import masked_scatter, put, scatter
from anybatch._exact._rules._selection import histogram, nonzero
from anybatch._exact._rules._slicing import flip, narrow, read_slice, roll, write_slice
from anybatch._exact._rules._sorting import sort, top
from anybatch._exact._rules._windows import SlidingWindow, windows

__all__ = [
    "DIVISIONS",
    "SAFE_AT",
    "Elementwise",
    "SlidingWindow",
    "adaptive_pool",
    "alias",
    "alignment_loss",
    "arange",
    "as_complex",
    "attention",
    "average_pool",
    "batch_norm",
    "class_loss",
    "classify",
    "concatenate",
    "convert",
    "convolution",
    "declared",
    "diagonal",
    "distances",
    "draw",
    "drop_channels",
    "each_position",
    "einsum",
    "embedding",
    "expand",
    "extremum",
    "extremum_index",
    "flip",
    "fourier_transform",
    "from_numbers",
    "full",
    "gather",
    "grid_sample",
    "group_norm",
    "grouped_product",
    "histogram",
    "identity_matrix",
    "image_patches",
    "layer_norm",
    "line",
    "linear",
    "logsumexp",
    "lookup",
    "masked_scatter",
    "matmul",
    "max_pool",
    "mean",
    "narrow",
    "nonzero",
    "normal",
    "one_hot",
    "pad",
    "permute",
    "pointwise",
    "pointwise_loss",
    "prelu",
    "put",
    "random_integers",
    "read_slice",
    "recurrent",
    "reduce",
    "resample",
    "reshape",
    "roll",
    "scaled_length",
    "scan",
    "scatter",
    "softmax",
    "sort",
    "split",
    "squeeze",
    "tile",
    "top",
    "transposed_convolution",
    "triangle",
    "unbind",
    "unfold",
    "uniform",
    "unsqueeze",
    "variance",
    "vector_norm",
    "windows",
    "with_first_repeated",
    "write_slice",
]
