"""The array backend, and the kernels that JAX does in its own way."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from anybatch._backends import get_backend
from anybatch._core import Array, BatchError
from anybatch._exact import Category, traced

Tensor = traced.Tensor
_ListFunction = Callable[[list[Tensor]], list[Tensor]]


class JaxArrays(traced.Arrays):
    index_dtype = np.dtype(np.int32)
    real_dtype = np.dtype(np.float32)

    def is_array(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def asarray(self, value: Any, dtype: traced.DType = None) -> Tensor:
        if isinstance(value, jax.Array) and (dtype is None or value.dtype == dtype):
            return value
        if isinstance(value, np.ndarray) and dtype is None:
            return get_backend("jax").to_device_of(value, None)
        if dtype is not None and _is_key(dtype):
            return lax.full((), value, dtype)
        return jnp.asarray(value, dtype)

    def on_host(self, x: Tensor) -> Array | None:
        if isinstance(x, jax.core.Tracer) or not x.is_fully_addressable:
            return None
        if _is_key(x.dtype):
            x = jax.random.key_data(x)
        return np.asarray(x)

    def category(self, dtype: traced.DType) -> Category:
        if jnp.issubdtype(dtype, jnp.floating):
            return "float"
        if jnp.issubdtype(dtype, jnp.complexfloating):
            return "complex"
        if dtype == np.bool_:
            return "bool"
        return "int"

    def widened(self, dtype: traced.DType) -> traced.DType:
        if self.category(dtype) == "float" and dtype.itemsize < self.real_dtype.itemsize:
            return self.real_dtype
        return dtype

    def integer_limits(self, dtype: traced.DType) -> tuple[int, int]:
        limits = jnp.iinfo(dtype)
        return limits.min, limits.max

    def cast(self, x: Tensor, dtype: traced.DType) -> Tensor:
        return lax.convert_element_type(x, dtype)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x.reshape(tuple(shape))

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return lax.transpose(x, order)

    def broadcast_to(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return jnp.broadcast_to(x, tuple(shape))

    def concatenate(self, pieces: Sequence[Tensor], axis: int) -> Tensor:
        return lax.concatenate(pieces, axis)

    def narrow(self, x: Tensor, axis: int, start: int, length: int) -> Tensor:
        return lax.slice_in_dim(x, start, start + length, axis=axis)

    def pad(self, x: Tensor, sides: Sequence[tuple[int, int]], value: Any) -> Tensor:
        return lax.pad(x, np.array(value, x.dtype), [(before, after, 0) for before, after in sides])

    def flip(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return lax.rev(x, tuple(axes))

    def arange(self, length: int) -> Tensor:
        return lax.iota(self.index_dtype, length)

    def take(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        return jnp.take(x, index, axis, mode="clip")

    def take_along_axis(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        return jnp.take_along_axis(x, index, axis, mode="clip")

    def take_each(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        return jax.vmap(partial(jnp.take, axis=axis - 1, mode="clip"))(x, index)

    def lookup(self, x: Tensor, indices: Sequence[Tensor]) -> Tensor:
        return x.at[tuple(indices)].get(mode="clip", wrap_negative_indices=False)

    def where(self, condition: Tensor, chosen: Any, other: Any) -> Tensor:
        dtype = chosen.dtype if self.is_array(chosen) else other.dtype
        choices = [x if self.is_array(x) else np.array(x, dtype) for x in (other, chosen)]
        return lax.select_n(*broadcast(condition, *choices))

    def elementwise(self, name: str, *operands: Tensor) -> Tensor:
        return getattr(jnp, name)(*operands)

    def reduce(self, x: Tensor, how: str, axes: Sequence[int], keepdim: bool = False) -> Tensor:
        if how in ("max", "min"):
            # Unlike NumPy's, these take an empty axis.
            reduce_extreme = lax.reduce_max if how == "max" else lax.reduce_min
            extremes = reduce_extreme(x, tuple(axes))
            return lax.expand_dims(extremes, tuple(axes)) if keepdim else extremes
        function = jax.nn.logsumexp if how == "logsumexp" else getattr(jnp, how)
        # NumPy's sums widen small integers.
        return self.cast(function(x, tuple(axes), keepdims=keepdim), x.dtype)

    def argmax(self, x: Tensor, axis: int, largest: bool) -> Tensor:
        find = lax.argmax if largest else lax.argmin
        return find(x, axis, self.index_dtype)

    def argsort(self, x: Tensor, axis: int, descending: bool) -> Tensor:
        return self.cast(jnp.argsort(x, axis, descending=descending), self.index_dtype)

    def softmax(self, x: Tensor, axis: int, log: bool) -> Tensor:
        function = jax.nn.log_softmax if log else jax.nn.softmax
        return function(x, axis)

    def einsum(self, equation: str, factors: Sequence[Tensor], **options: object) -> Tensor:
        return jnp.einsum(equation, *factors, **options)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def stop_gradient(self, x: Tensor) -> Tensor:
        return lax.stop_gradient(x)

    def computed_once(self, x: Tensor) -> Tensor:
        return lax.optimization_barrier(x)

    def scan(
        self,
        body: traced.LoopBody,
        carries: list[Tensor],
        sequences: list[Tensor],
        length: int,
        reverse: bool,
    ) -> tuple[list[Tensor], list[Tensor]]:
        results: tuple[list[Tensor], list[Tensor]] = lax.scan(body, carries, sequences, length, reverse)
        return results

    def while_loop(
        self, goes_on: Callable[[list[Tensor]], Tensor], body: _ListFunction, carries: list[Tensor]
    ) -> list[Tensor]:
        return list(lax.while_loop(goes_on, body, carries))

    def switch(
        self, index: Tensor, branches: Sequence[_ListFunction], operands: list[Tensor]
    ) -> list[Tensor]:
        return list(lax.switch(index, branches, operands))

    def map_rows(self, function: Callable[..., Sequence[Tensor]], operands: Sequence[Tensor]) -> list[Tensor]:
        return list(jax.vmap(function)(*operands))

    def checked(
        self, passes: Tensor, message: str, explain: Callable[..., str], tables: Sequence[Tensor]
    ) -> Tensor:
        def raise_on_host(passed: Array, *values: Array) -> Array:
            # Under `vmap` both branches run.
            if not np.all(passed):
                raise BatchError(explain(*map(np.asarray, (passed, *values))))
            return passed

        def call_host() -> Tensor:
            result = jax.ShapeDtypeStruct(passes.shape, passes.dtype)
            answer = jax.pure_callback(raise_on_host, result, passes, *tables, vmap_method="sequential")
            return passes & answer

        if self.on_host(passes) is not None:
            return jnp.asarray(raise_on_host(passes, *tables))
        return lax.cond(passes.all(), lambda: passes, call_host)


def _is_key(dtype: traced.DType) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def broadcast(*operands: Tensor) -> Sequence[Tensor]:
    """In one shape, as a primitive needs them."""
    shape = np.broadcast_shapes(*[x.shape for x in operands])
    results = []
    for x in operands:
        if x.shape != shape:
            x = lax.broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))
        results.append(x)
    return results


def varying_alike(operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """Inside `shard_map`, a primitive's operands must be marked as varying over the same axes of the mesh."""
    if len(operands) < 2 or not jax.sharding.get_abstract_mesh().manual_axes:
        return operands
    own = [jax.typeof(x).manual_axis_type.varying for x in operands]
    every = frozenset().union(*own)
    return [lax.pcast(x, tuple(every - axes), to="varying") for x, axes in zip(operands, own)]


def _without_unit_axes(term: str, factor: Tensor) -> tuple[list[str], Tensor]:
    """An einsum's term and its factor, without the axes of length 1, which slow XLA's products down."""
    letters = [letter for letter, length in zip(term, factor.shape) if length != 1]
    return letters, factor.reshape([length for length in factor.shape if length != 1])


class JaxKernels(traced.Kernels):
    def contract(
        self, equation: str, factors: Sequence[Tensor], dtype: traced.DType, **options: object
    ) -> Tensor:
        """One `dot_general` in the order that the model had. `jnp.einsum` would swap the factors."""
        terms, output = equation.split("->")
        (left, a), (right, b) = map(_without_unit_axes, terms.split(","), factors)
        batched = [letter for letter in output if letter in left and letter in right]
        summed = [letter for letter in left if letter not in output]
        contracting_axes = (list(map(left.index, summed)), list(map(right.index, summed)))
        batch_axes = (list(map(left.index, batched)), list(map(right.index, batched)))
        product = lax.dot_general(
            a, b, (contracting_axes, batch_axes), preferred_element_type=dtype, **options
        )

        order = batched + [letter for letter in left + right if letter not in batched + summed]
        lengths = dict(zip(order, product.shape))
        product = lax.transpose(product, [order.index(letter) for letter in output if letter in lengths])
        return product.reshape([lengths.get(letter, 1) for letter in output])

    def with_copies(self, x: Tensor, real: Tensor, is_source: Tensor, otherwise: Tensor) -> Tensor:
        """Any random key serves a filler row."""
        if _is_key(x.dtype):
            return x
        return super().with_copies(x, real, is_source, otherwise)

    def shift_axes(self, x: Tensor, moves: Sequence[tuple[int, Any, int, int, int]], fill: Any) -> Tensor:
        """One slice from each sample's own corner. XLA compiles that faster than a choice among slices."""
        margins = [(axis, most, length + most - least) for axis, _, least, most, length in moves]
        x = self.extend(x, margins, fill)
        lengths = list(x.shape[1:])
        starts = [jnp.zeros(len(x), self.arrays.index_dtype)] * len(lengths)
        for axis, amount, _, most, length in moves:
            lengths[axis - 1] = length
            starts[axis - 1] = starts[axis - 1] + most - amount
        slice_sample = partial(lax.dynamic_slice, slice_sizes=lengths, allow_negative_indices=False)
        return jax.vmap(slice_sample)(x, starts)

    def top(self, x: Tensor, axis: int, count: int, largest: bool, ordered: bool) -> list[Tensor]:
        assert largest
        return list(lax.top_k(x, count, axis=axis))

    def put(
        self,
        x: Tensor,
        axis: int,
        indices: Sequence[Tensor],
        sizes: Sequence[Any],
        picks: Sequence[int],
        where: traced.RegionMask | None,
        general: bool,
        values: Tensor,
        writing: str,
    ) -> Tensor:
        """The indexed axes come first. An index in the padding, or outside its sample, writes nothing."""
        assert axis == 1
        assert not general
        rank = len(picks) + 1
        positions = [self.positions(rank, 0, len(x))]
        for index, size, length in zip(indices, sizes, x.shape[1:]):
            index = jnp.broadcast_to(index, (len(x), *picks))
            is_in_range = (index >= 0) & (index < self.column(size, rank))
            if where is not None:
                is_in_range &= where.real
            positions.append(jnp.where(is_in_range, index, length))
        target = x.at[tuple(positions)]
        write = target.set if writing == "replace" else getattr(target, writing)
        return write(values, mode="drop")


KERNELS = JaxKernels(JaxArrays())
