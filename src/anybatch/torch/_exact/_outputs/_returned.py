"""From what the model returns for a group of samples, which holds stand-ins, to a `GroupOutput`."""

from torch import Tensor

from anybatch._core import Path, Tree
from anybatch._exact import Variable, lower_output
from anybatch.torch._exact._batch_axis import tracked_axes
from anybatch.torch._exact._nested import (
    IMMUTABLE_TYPES,
    leaves_with_paths,
    map_nested,
    open_objects,
    paths_in_objects,
)
from anybatch.torch._exact._outputs._joining import GroupOutput, PerSampleEntries, StackedOutput, is_setting
from anybatch.torch._exact._reader import TorchReader
from anybatch.torch._exact._stand_ins import SampleList, SizeStandIn, alias_of, stacked_tensor
from anybatch.torch._exact._tracing import TorchTrace


def group_output_for(output: Tree, trace: TorchTrace, reader: TorchReader) -> GroupOutput:
    """The output of the current samples. It has a variable in place of each tensor until `resolve_tensors`."""
    output = open_objects(output)
    reader.real_tensor_fallback.look_for_custom_functions(output)
    rows = trace.rows
    in_objects = paths_in_objects(output)
    leaves: dict[Path, Tree] = {}
    has_real_tensors = False
    for path, leaf in leaves_with_paths(output):
        is_real = isinstance(leaf, Tensor) and alias_of(leaf, trace) is None
        stays_as_it_is = is_real and path in in_objects and is_setting(leaf)
        if isinstance(leaf, Tensor) and not stays_as_it_is:
            variable = reader.shared.variable(leaf)
            lowering = lower_output(variable.spec, trace.backend.mode())
            (leaves[path],) = trace.graph.add(lowering, [variable], trace.scope)
            has_real_tensors |= is_real
        elif isinstance(leaf, SizeStandIn):
            leaves[path] = trace.table.of(rows).of_each(leaf.formula)
        elif type(leaf) is SampleList:
            leaves[path] = PerSampleEntries(leaf.entries[row] for row in rows)
        else:
            leaves[path] = [leaf] * len(rows)

    axes = tracked_axes(output, trace)
    structure = map_nested(lambda _: None, output)
    part = GroupOutput(rows, structure, leaves, axes=None, tracked=axes)
    if trace.axes_known or not (has_real_tensors or trace.is_falling_back):
        part.axes = axes
    return part


def opaque_type(part: GroupOutput) -> type | None:
    """The type of a leaf that could hold stand-ins out of reach, such as a function or an iterator."""
    in_objects = part.in_objects()
    for path, leaf in part.leaves.items():
        if (
            type(leaf) is list
            and not isinstance(leaf[0], (Tensor, *IMMUTABLE_TYPES))
            and path not in in_objects
        ):
            return type(leaf[0])
    return None


def is_computed(part: GroupOutput) -> bool:
    return all(leaf.cell.tensor is not None for leaf in part.leaves.values() if isinstance(leaf, Variable))


def resolve_tensors(part: GroupOutput, trace: TorchTrace) -> None:
    """Replace each variable, which has been computed by now, with its padded tensor and its samples' shapes."""
    sizes = trace.table.of(part.rows)
    for path, leaf in part.leaves.items():
        if isinstance(leaf, Variable):
            part.leaves[path] = StackedOutput(
                stacked_tensor(trace, leaf, part.rows), sizes.shapes(leaf.spec.shape)
            )
