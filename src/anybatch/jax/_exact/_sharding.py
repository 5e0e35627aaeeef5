"""Arrays on a mesh with explicit axes, which is what `jax.make_mesh` gives by default.

There a sharding is part of an array's type, and each gather or reshape would have to be told its result's. So the call
runs as under `jax.sharding.auto_axes`, and its outputs are then sharded over their batch axis as the batch was.
"""

from dataclasses import replace

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from anybatch._core import Tree
from anybatch._exact import traced
from anybatch.jax._exact._reader import JaxReader


def explicit_mesh_in(arguments: Tree) -> AbstractMesh | None:
    for leaf in _arrays_in(arguments):
        mesh = jax.typeof(leaf).sharding.mesh
        if mesh.explicit_axes:
            return mesh
    return None


def call_on_automatic_axes(
    exact: traced.TracedExact, args: tuple[object, ...], kwargs: dict[str, object]
) -> Tree:
    mesh = explicit_mesh_in((args, kwargs))
    reader = exact.reader
    assert mesh is not None
    assert isinstance(reader, JaxReader)
    automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    batch_sharding = None
    for leaf in _arrays_in((args, kwargs)):
        # Weights come before the batch, and the sizes after it. So the last sharded first axis is the batch's.
        spec = jax.typeof(leaf).sharding.spec
        if len(spec) > 0 and spec[0]:
            batch_sharding = spec[0]

    def to_automatic(leaf: object) -> object:
        if not isinstance(leaf, jax.Array) or not jax.typeof(leaf).sharding.mesh.explicit_axes:
            return leaf
        return jax.sharding.reshard(leaf, NamedSharding(automatic, PartitionSpec()))

    def to_explicit(tensor: jax.Array, axis: int | None = None) -> jax.Array:
        spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, batch_sharding)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.reshard(tensor, NamedSharding(mesh, spec))

    plain_write = reader.before_write
    reader.before_write = to_explicit
    try:
        with jax.sharding.use_abstract_mesh(automatic):
            outputs = exact.run(*jax.tree.map(to_automatic, (args, kwargs), is_leaf=_is_no_container))
    finally:
        reader.before_write = plain_write
    leaves = [replace(leaf, tensor=to_explicit(leaf.tensor, leaf.axis)) for leaf in outputs.leaves]
    outputs = replace(outputs, leaves=leaves)
    if not exact.with_sizes:
        return outputs.whole()
    return outputs.whole(), {
        path: to_explicit(table, 0) for path, table in outputs.sizes(reader.kernels).items()
    }


def _is_no_container(value: object) -> bool:
    return not isinstance(value, (tuple, list, dict))


def _arrays_in(arguments: Tree) -> list[jax.Array]:
    leaves = jax.tree.leaves(arguments, is_leaf=_is_no_container)
    return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
