"""Converting between a variable, which holds all samples in one padded tensor, and each sample's own real tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anybatch._exact import Dim, PaddingContent, Rows, Variable, spec_of
from anybatch.torch._exact._kernels import crop, stack_padded
from anybatch.torch._exact._tensor_traits import TorchTraits, differentiably, elements_of
from anybatch.torch._exact._tracing import TorchTrace


def stacked_tensor(trace: TorchTrace, variable: Variable, rows: Rows) -> Tensor:
    """The padded tensor of a computed variable as `[samples, *shape]`, whichever form it is stored in."""
    tensor: Tensor = trace.graph.tensor(variable.cell, rows)
    if variable.spec.shared:
        return tensor.expand(len(rows), *tensor.shape)
    if variable.spec.axis_offset:
        return tensor
    return tensor.unsqueeze(1)


def samples_of(trace: TorchTrace, variable: Variable, rows: Rows) -> list[Tensor]:
    """Each sample's own tensor, in contiguous memory of its own."""
    shapes = trace.table.of(rows).shapes(variable.spec.shape).tolist()
    with differentiably():
        tensors = map(crop, stacked_tensor(trace, variable, rows).unbind(), shapes)
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def from_samples(trace: TorchTrace, tensors: Sequence[Tensor], rows: Rows, shape: Sequence[Dim]) -> Variable:
    """A computed variable of this symbolic shape, from each sample's tensor."""
    sizes = trace.table.of(rows)
    with differentiably():
        physical = stack_padded(tensors, [sizes.padded(length) for length in shape])
    elements = elements_of(tensors[0].dtype, tensors[0].device)
    traits = TorchTraits(physical.requires_grad, contiguous=False)
    spec = spec_of(shape, elements, axis_offset=1, padding=PaddingContent.ZEROS, traits=traits)
    return Variable(spec, physical, rows)


def shape_for(
    trace: TorchTrace, shapes: Sequence[Sequence[int]], rows: Rows, candidates: Sequence[Dim]
) -> list[Dim]:
    """A symbolic shape for these samples' shapes. It reuses the formulas in `candidates` where they fit."""
    shape: list[Dim] = []
    for lengths in zip(*shapes):
        if any(lengths):
            shape.append(trace.table.formula_for(list(lengths), rows, candidates))
        else:
            # Rules expect an empty axis to be the constant 0.
            shape.append(0)
    return shape
