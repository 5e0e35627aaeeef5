"""Arrays on a mesh with explicit axes, which is what `jax.make_mesh` gives by default.

There a sharding is part of an array's type, and each gather or reshape would have to be told its result's. So the call
runs as under `jax.sharding.auto_axes`, and its outputs are then sharded over their batch axis as the batch was.
"""

from dataclasses import replace
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from anybatch._exact import traced
from anybatch.jax._exact._reader import JaxReader


def explicit_mesh_in(arguments: Any) -> AbstractMesh | None:
    for leaf in _arrays_in(arguments):
        mesh = jax.typeof(leaf).sharding.mesh
        if mesh.explicit_axes:
            return mesh
    return None


def call_on_automatic_axes(exact: traced.Exact, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    mesh = explicit_mesh_in((args, kwargs))
    reader = exact.reader
    assert mesh is not None
    assert isinstance(reader, JaxReader)
    automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    rows = None
    for leaf in _arrays_in((args, kwargs)):
        # Weights come before the batch, and the sizes after it.
        rows = (*jax.typeof(leaf).sharding.spec, None)[0] or rows

    def entered(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or not jax.typeof(leaf).sharding.mesh.explicit_axes:
            return leaf
        return jax.sharding.reshard(leaf, NamedSharding(automatic, PartitionSpec()))

    def left(tensor: Any, axis: int | None = None) -> Any:
        spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, rows)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.reshard(tensor, NamedSharding(mesh, spec))

    plain_write = reader.before_write
    reader.before_write = left
    try:
        with jax.sharding.use_abstract_mesh(automatic):
            outputs = exact.run(*jax.tree.map(entered, (args, kwargs), is_leaf=_is_no_container))
    finally:
        reader.before_write = plain_write
    outputs = replace(
        outputs, leaves=[replace(leaf, tensor=left(leaf.tensor, leaf.axis)) for leaf in outputs.leaves]
    )
    if not exact.with_sizes:
        return outputs.whole()
    return outputs.whole(), {path: left(table, 0) for path, table in outputs.sizes(reader.kernels).items()}


def _is_no_container(value: object) -> bool:
    return not isinstance(value, (tuple, list, dict))


def _arrays_in(arguments: Any) -> list[Any]:
    leaves = jax.tree.leaves(arguments, is_leaf=_is_no_container)
    return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
