"""From a call's checked inputs to the stand-ins that the model gets."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from anybatch._exact import BATCH, Dim, Expr, Padding, Variable, entering, spec_of
from anybatch.torch._exact._inputs._batch_inputs import BatchInputs
from anybatch.torch._exact._stand_ins import SampleList, make_stand_in
from anybatch.torch._exact._tensor_traits import TorchTraits, elements_of, is_plain
from anybatch.torch._exact._tracing import TorchTrace

RaggedAxes = set[tuple[int, int]]
"""Each as the number of an input and an axis of its samples."""


def symbolic_shapes(inputs: BatchInputs, ragged: RaggedAxes, trace: TorchTrace) -> list[list[Dim]]:
    """Each input's shape for one sample. `ragged` gains the axes that vary now.

    An axis that has ever varied stays a symbol, so that equal sizes now and then need no new lowerings.
    """
    shapes: list[list[Dim]] = []
    of_earlier_inputs: dict[tuple[int, ...], Expr] = {}
    for index, (tensor, table) in enumerate(zip(inputs.tensors, inputs.shapes)):
        shape: list[Dim] = []
        own = {}
        for axis, (lengths, padded) in enumerate(zip(table.T.tolist(), tensor.shape[1:])):
            if lengths.count(padded) < len(lengths):
                ragged.add((index, axis))
            if (index, axis) not in ragged:
                shape.append(padded)
                continue
            # Tokens and their mask share a symbol. A height and a width that happen to agree do not.
            key = (*lengths, padded)
            symbol = of_earlier_inputs.pop(key, None) or trace.table.add(lengths, trace.table.rows, padded)
            own[key] = symbol
            shape.append(symbol)
            trace.input_symbols.append(symbol)
        of_earlier_inputs.update(own)
        shapes.append(shape)
    return shapes


def stand_in_arguments(
    inputs: BatchInputs, shapes: list[list[Dim]], trace: TorchTrace
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The model's arguments for the current samples."""
    tensors = []
    for tensor, shape, has_batch_axis in zip(inputs.tensors, shapes, inputs.has_batch_axis):
        tensors.append(_stand_in_for(tensor, list(shape), has_batch_axis, trace))
    scalars = [scalar.clone() for scalar in inputs.scalars]
    lists = [SampleList(name, entries, trace) for name, entries in inputs.lists]
    return inputs.fill_template(tensors, scalars, lists)


def _stand_in_for(tensor: Tensor, shape: list[Dim], has_batch_axis: bool, trace: TorchTrace) -> Tensor:
    if not is_plain(tensor):
        tensor = tensor.as_subclass(Tensor)
    for axis, length in enumerate(shape):
        # Rules rely on ragged lengths of at least 1, so empty samples go their own way.
        if isinstance(length, Expr) and not trace.guard(np.greater, length, 0):
            shape[axis], tensor = 0, tensor.narrow(axis + 1, 0, 0)
    spec = spec_of(
        [BATCH, *shape] if has_batch_axis else shape,
        elements_of(tensor.dtype, tensor.device),
        lead=0 if has_batch_axis else 1,
        padding=Padding.ANYTHING,
        bounded=not tensor.is_floating_point(),
        traits=TorchTraits(tensor.requires_grad and torch.is_grad_enabled(), contiguous=True),
    )
    given = Variable(spec, tensor, trace.table.rows)
    (variable,) = trace.graph.add(entering(spec, trace.backend.mode()), [given], trace.scope)
    return make_stand_in(trace, variable)
