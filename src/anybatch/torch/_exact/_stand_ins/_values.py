"""x"""

from collections.abc import Sequence

import torch
from torch import Tensor

from anybatch._exact import Dim, Padding, Rows, Variable, spec_of
from anybatch.torch._exact._kernels import crop, stack_padded
from anybatch.torch._exact._tensor_traits import TorchTraits, differentiably, elements_of
from anybatch.torch._exact._tracing import TorchTrace


def stacked_tensor(trace: TorchTrace, variable: Variable, rows: Rows) -> Tensor:
    """The physical tensor of a variable that has been computed, with the samples on an axis of their own."""
    tensor: Tensor = trace.graph.tensor(variable.cell, rows)
    if variable.spec.shared:
        return tensor.expand(len(rows), *tensor.shape)
    return tensor if variable.spec.lead else tensor.unsqueeze(1)


def samples_of(trace: TorchTrace, variable: Variable, rows: Rows) -> list[Tensor]:
    """Each sample's own tensor, in contiguous memory of its own."""
    shapes = trace.table.of(rows).shapes(variable.spec.shape).tolist()
    with differentiably():
        tensors = map(crop, stacked_tensor(trace, variable, rows).unbind(), shapes)
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def from_samples(
    trace: TorchTrace,
    tensors: Sequence[Tensor],
    rows: Rows,
    shape: Sequence[Dim],
    *,
    contiguous: bool = False,
) -> Variable:
    sizes, first = trace.table.of(rows), tensors[0]
    with differentiably():
        physical = stack_padded(tensors, [sizes.padded(length) for length in shape])
    traits = TorchTraits(physical.requires_grad, contiguous)
    spec = spec_of(
        shape, elements_of(first.dtype, first.device), lead=1, padding=Padding.ZEROS, traits=traits
    )
    return Variable(spec, physical, rows)


def shape_for(
    trace: TorchTrace, shapes: Sequence[Sequence[int]], rows: Rows, candidates: Sequence[Dim]
) -> list[Dim]:
    """Formulas for these samples' shapes. An empty axis is the constant 0, as rules expect."""
    table = trace.table
    return [
        table.formula_for(list(lengths), rows, candidates) if any(lengths) else 0 for lengths in zip(*shapes)
    ]
