"""The stand-ins that the model gets for a call's inputs. Their shapes have a symbol for each ragged length.

images [B, 3, H, W] with sizes (3, 20, 31), (3, 9, 12)    ->    a stand-in of shape [1, 3, h, w]
"""

import numpy as np
import torch
from torch import Tensor

from anybatch._exact import BATCH, Dim, Expr, PaddingContent, Variable, lower_input, spec_of
from anybatch.torch._exact._inputs._batch_inputs import BatchInputs
from anybatch.torch._exact._nested import Arguments
from anybatch.torch._exact._stand_ins import SampleList, make_stand_in
from anybatch.torch._exact._tensor_traits import TorchTraits, elements_of, is_plain
from anybatch.torch._exact._tracing import TorchTrace

RaggedAxes = set[tuple[int, int]]
"""Pairs of an input's index and an axis of its samples."""


def symbolic_shapes(inputs: BatchInputs, ragged: RaggedAxes, trace: TorchTrace) -> list[list[Dim]]:
    """Each input's shape for one sample. `ragged` gains the axes that vary now.

    An axis that has ever varied stays a symbol, so that equal sizes now and then need no new lowerings.
    """
    shapes: list[list[Dim]] = []
    earlier_symbols: dict[tuple[int, ...], Expr] = {}
    for index, (tensor, table) in enumerate(zip(inputs.tensors, inputs.shapes)):
        shape: list[Dim] = []
        own_symbols = {}
        for axis, (lengths, padded) in enumerate(zip(table.T.tolist(), tensor.shape[1:])):
            if lengths.count(padded) < len(lengths):
                ragged.add((index, axis))
            if (index, axis) not in ragged:
                shape.append(padded)
                continue
            # Tokens and their mask share a symbol. A height and a width that happen to agree do not.
            key = (*lengths, padded)
            symbol = earlier_symbols.pop(key, None) or trace.table.add(lengths, trace.table.rows, padded)
            own_symbols[key] = symbol
            shape.append(symbol)
            trace.input_symbols.append(symbol)
        earlier_symbols.update(own_symbols)
        shapes.append(shape)
    return shapes


def stand_in_arguments(inputs: BatchInputs, shapes: list[list[Dim]], trace: TorchTrace) -> Arguments:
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
        # Rules rely on ragged lengths of at least 1, so empty samples run as a separate group.
        if isinstance(length, Expr) and not trace.guard(np.greater, length, 0):
            shape[axis] = 0
            tensor = tensor.narrow(axis + 1, 0, 0)
    spec = spec_of(
        [BATCH, *shape] if has_batch_axis else shape,
        elements_of(tensor.dtype, tensor.device),
        axis_offset=0 if has_batch_axis else 1,
        padding=PaddingContent.ANYTHING,
        bounded=not tensor.is_floating_point(),
        traits=TorchTraits(tensor.requires_grad and torch.is_grad_enabled(), contiguous=True),
    )
    given = Variable(spec, tensor, trace.table.rows)
    (variable,) = trace.graph.add(lower_input(spec, trace.backend.mode()), [given], trace.scope)
    return make_stand_in(trace, variable)
