"""The `Conventions` of the frameworks that trace their models, written on their `Arrays`."""

import copy
import dataclasses
from collections.abc import Hashable, Mapping

import numpy as np

from anybatch._core import Array, Children, Tree, is_dataclass, is_namedtuple, rebuild
from anybatch._exact._arguments._conventions import Conventions, Shape, is_due
from anybatch._exact._ir import Arrays, Tensor


class ArrayConventions(Conventions):
    """NumPy's arrays count as tensors. A model's weights may be among its arguments, so tensors can be shared."""

    shares_tensors = True
    # JAX and TensorFlow sort the keys of a dict, so they must all be strings.
    sizes_by_position = "{str(place): entry for place, entry in enumerate(sizes)}"

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    def is_tensor(self, node: object) -> bool:
        if isinstance(node, (np.ndarray, np.generic)):
            return isinstance(node, np.ndarray) and node.dtype.kind not in "OUS"
        return self.arrays.is_array(node)

    def shape(self, tensor: Tensor) -> Shape:
        if isinstance(tensor, np.ndarray):
            return tuple(tensor.shape)
        return tuple(self.arrays.static_shape(tensor))

    def children(self, node: Tree) -> Children | None:
        if isinstance(node, Mapping):
            return node
        if is_namedtuple(node):
            return dict(zip(node._fields, node))
        if isinstance(node, (list, tuple)):
            return dict(enumerate(node))
        if not _is_record(node):
            return None
        names = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
        fields: dict[Hashable, Tree] = {name: getattr(node, name) for name in names}
        if any(self.is_tensor(leaf) for _, leaf in self.leaves_with_paths(fields)):
            return fields
        return None

    def read_table(self, tensor: Tensor) -> Array | None:
        if isinstance(tensor, np.ndarray):
            return tensor
        return self.arrays.on_host(tensor)

    def is_traced(self, value: object) -> bool:
        """Whether some of the numbers in a table, or in a list of shapes, are not known on the host."""
        tensors = (leaf for _, leaf in self.leaves_with_paths(value) if self.is_tensor(leaf))
        return any(self.read_table(tensor) is None for tensor in tensors)

    def as_table(self, value: object) -> Tensor | None:
        """A traced table, or a list of traced shapes, as one array. None unless it holds integers."""
        if not self.is_tensor(value) and not isinstance(value, (list, tuple)):
            return None
        table = self.arrays.asarray(value)
        if self.arrays.category(table.dtype) != "int":
            return None
        return table

    def table_rank(self, sizes: object) -> int:
        if self.is_tensor(sizes) and self.read_table(sizes) is None:
            return len(self.shape(sizes))
        return super().table_rank(sizes)

    def may_read(self, tensor: Tensor, check: Hashable) -> bool:
        if isinstance(tensor, np.ndarray):
            return True
        # JAX and TensorFlow name the device, and Paddle the place. A traced array may have neither.
        device = str(getattr(tensor, "place", None) or getattr(tensor, "device", "")).lower()
        if "cpu" not in device and not is_due((check, len(self.shape(tensor)), str(tensor.dtype), device)):
            return False
        return self.read_table(tensor) is not None

    def read(self, tensor: Tensor, index: tuple[int | slice, ...] = ()) -> Array:
        # Indexing on the device would compile in JAX. On a CPU, the whole array comes without a copy.
        values = self.read_table(tensor)
        assert values is not None
        part = np.asarray(values[index])
        if part.dtype.kind == "V":
            # It is bfloat16 or float8.
            return part.astype(np.float32)
        return part

    def columns_source(
        self, source: str, table: object, columns: list[int], rank: int, ones: tuple[int, int]
    ) -> str:
        source = f"np.reshape({source}, (-1, {rank}))"
        if len(columns) < rank:
            source = f"{source}[:, {columns}]"
        if any(ones):
            source = f"np.pad({source}, ((0, 0), {ones}), constant_values=1)"
        return source


def _is_record(node: object) -> bool:
    """Whether a value is a dataclass that only holds data. The modules of Flax and Equinox are dataclasses too."""
    return is_dataclass(node) and not callable(node) and type(type(node)) is type


def with_items(node: Tree, items: dict[Hashable, Tree]) -> Tree:
    """A container of the same type as `node` that holds `items`."""
    if type(node) is dict:
        return items
    if isinstance(node, dict):
        rebuilt = copy.copy(node)
        for key, item in items.items():
            rebuilt[key] = item
        return rebuilt
    if isinstance(node, Mapping):
        # A shallow copy of such a mapping may share its storage with the original.
        return type(node)(items)  # type: ignore[call-arg]
    return rebuild(node, items)
