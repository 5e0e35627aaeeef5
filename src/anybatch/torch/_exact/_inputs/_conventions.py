"""How `exact` reads the tensors and containers among a PyTorch model's arguments."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from anybatch._core import Array, BatchError, Children, Tree
from anybatch._exact import arguments
from anybatch.torch._exact._internals import is_transforming
from anybatch.torch._exact._nested import children_of


class TorchConventions(arguments.Conventions):
    def is_tensor(self, node: object) -> bool:
        return isinstance(node, Tensor)

    def is_batch(self, node: object) -> bool:
        # A nested tensor has axes, but no shape.
        return isinstance(node, Tensor) and node.ndim > 0

    def is_shape(self, sizes: object) -> bool:
        return isinstance(sizes, torch.Size)

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(tensor.shape)

    def children(self, node: Tree) -> Children | None:
        return children_of(node)

    def read_table(self, tensor: Tensor) -> Array:
        if is_transforming():
            # In PyTorch 2.6 even `tolist` needs the memory.
            return np.reshape([length.item() for length in tensor.flatten()], tensor.shape)
        try:
            return tensor.numpy()
        except (RuntimeError, TypeError):
            # It is on a device, or NumPy lacks its type.
            return np.array(tensor.tolist())

    def may_read(self, tensor: Tensor, check: Hashable) -> bool:
        if tensor.is_meta or is_transforming():
            return False
        if isinstance(tensor, torch._subclasses.FakeTensor) or tensor.is_quantized:
            return False
        if tensor.is_cpu:
            return True
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        return arguments.is_due((check, tensor.ndim, tensor.dtype, tensor.device))

    def read(self, tensor: Tensor, index: tuple[int | slice, ...] = ()) -> Array:
        part = tensor.detach()[index].cpu().resolve_conj().resolve_neg()
        try:
            return part.numpy()
        except TypeError:
            # NumPy has no bfloat16 or float8.
            return part.float().numpy()

    def columns_source(
        self, source: str, table: object, columns: list[int], rank: int, ones: tuple[int, int]
    ) -> str:
        if not isinstance(table, Tensor):
            source = f"torch.tensor({source})"
        if rank == 1:
            source = f"{source}.reshape(-1, 1)"
        elif len(columns) < rank:
            source = f"{source}[:, {columns}]"
        if any(ones):
            source = f"torch.nn.functional.pad({source}, {ones}, value=1)"
        return source


CONVENTIONS = TorchConventions()


def refuse_unpadded(tensor: Tensor, name: str) -> None:
    if tensor.is_nested or tensor.layout != torch.strided:
        raise BatchError(
            f"exact takes padded tensors, but {name} is nested or sparse. Pad it:\n{arguments.PAD_FIX}"
        )
