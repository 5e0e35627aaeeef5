"""`exact` for JAX."""

from collections.abc import Callable

from anybatch._core import Tree
from anybatch._exact import traced
from anybatch.jax._exact._reader import JaxReader
from anybatch.jax._exact._sharding import call_on_automatic_axes, explicit_mesh_in


class ExactFunction:
    """What `exact` returns. Call it with the function's arguments, and then the sizes.

    Attributes:
        function: The function that it runs.
        strict: Whether it raises rather than run samples one at a time.
        fallbacks: Why samples of the last call did not run as one batch.
    """

    def __init__(self, function: Callable[..., Tree], *, strict: bool, with_sizes: bool) -> None:
        self.function = function
        self.strict = strict
        self._exact = traced.TracedExact(JaxReader(function), strict=strict, with_sizes=with_sizes)

    def __call__(self, /, *args: object, **kwargs: object) -> Tree:
        if not explicit_mesh_in((args, kwargs)):
            return self._exact(*args, **kwargs)
        return call_on_automatic_axes(self._exact, args, kwargs)

    def per_sample(self, /, *args: object, **kwargs: object) -> list[Tree]:
        """What each sample would get as a batch of one, with None for a filler row. Not under `jit`."""
        return self._exact.per_sample(*args, **kwargs)

    @property
    def fallbacks(self) -> list[str]:
        """Why samples of the last call did not run as one batch."""
        return self._exact.fallbacks


def exact(apply: Callable[..., Tree], *, strict: bool = False, with_sizes: bool = False) -> ExactFunction:
    """Make a function of a batch give each sample of a padded batch the result that it would get alone.

    Call the result with the function's arguments, and then `[B, ndim]` tables of the samples' shapes. It works under
    `jit`, `grad` and sharding over the batch axis. The sizes may be traced, so only the padded shape decides what is
    compiled. Outputs have zeros in their padding, and in filler rows. Those are the rows whose sizes are all 0.
    If samples can be empty, pass `real_rows` too: the batch's `real` flags, or True if no row is a filler.

    Args:
        apply: A function of a batch, such as `partial(model.apply, variables)` or `jax.vmap(model)`, or an NNX
            or Keras model.
        strict: Raise rather than run samples one at a time. Under `jit` it always does.
        with_sizes: Return `(output, sizes)`, with a table of shapes for each array by its path.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from anybatch.jax import exact
        >>> batch = jnp.array([[1.0, 2.0, 6.0], [4.0, 0.0, 0.0]])
        >>> jax.jit(exact(lambda x: x.mean(axis=1)))(batch, jnp.array([[3], [1]])).tolist()
        [3.0, 4.0]
    """
    if isinstance(apply, ExactFunction):
        apply = apply.function
    if not callable(apply) or isinstance(apply, type):
        raise TypeError(f"exact takes a function of a batch, or a model; got {apply!r:.80}.")
    return ExactFunction(apply, strict=strict, with_sizes=with_sizes)
