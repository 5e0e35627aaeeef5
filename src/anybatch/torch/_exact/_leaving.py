"""From what the model returns, which holds stand-ins, to a `Part` of the batch's output."""

from typing import Any

from torch import Tensor

from anybatch._core import Path
from anybatch._exact import Variable, leaving
from anybatch.torch._exact._aliases import alias_of
from anybatch.torch._exact._list_stand_in import SampleList
from anybatch.torch._exact._nested import PLAIN, map_nested, open_objects, paths_in_objects, walk
from anybatch.torch._exact._outputs import Entries, Part, Stacked, is_setting
from anybatch.torch._exact._reader import Reader
from anybatch.torch._exact._reruns import tracked_axes
from anybatch.torch._exact._samples import stacked
from anybatch.torch._exact._size_stand_ins import Size
from anybatch.torch._exact._trace import Trace


def part_for(output: Any, trace: Trace, reader: Reader) -> Part:
    """The part for the current samples, with a variable in place of each tensor until `fill`."""
    output = open_objects(output)
    reader.escapes.look_for_custom_functions(output)
    rows, in_objects = trace.rows, set(paths_in_objects(output))
    leaves: dict[Path, Any] = {}
    has_real_tensors = False
    for path, leaf in walk(output):
        is_real = isinstance(leaf, Tensor) and alias_of(leaf, trace) is None
        if isinstance(leaf, Tensor) and not (is_real and path in in_objects and is_setting(leaf)):
            variable = reader.shared.variable(leaf)
            lowering = leaving(variable.spec, trace.backend.mode())
            (leaves[path],) = trace.graph.add(lowering, [variable], trace.scope)
            has_real_tensors |= is_real
        elif isinstance(leaf, Size):
            leaves[path] = trace.table.of(rows).of_each(leaf.formula)
        elif type(leaf) is SampleList:
            leaves[path] = Entries(leaf.entries[row] for row in rows)
        else:
            leaves[path] = [leaf] * len(rows)
    axes = tracked_axes(output, trace)
    is_followed = trace.axes_known or not (has_real_tensors or trace.given_up)
    return Part(rows, map_nested(lambda _: None, output), leaves, axes if is_followed else None, tracked=axes)


def opaque_type(part: Part) -> type | None:
    """The type of a leaf that could hold stand-ins out of reach, such as a function or an iterator."""
    in_objects = part.in_objects()
    for path, leaf in part.leaves.items():
        if type(leaf) is list and not isinstance(leaf[0], (Tensor, *PLAIN)) and path not in in_objects:
            return type(leaf[0])
    return None


def is_computed(part: Part) -> bool:
    return all(leaf.cell.tensor is not None for leaf in part.leaves.values() if isinstance(leaf, Variable))


def fill(part: Part, trace: Trace) -> None:
    sizes = trace.table.of(part.rows)
    for path, leaf in part.leaves.items():
        if isinstance(leaf, Variable):
            part.leaves[path] = Stacked(stacked(trace, leaf, part.rows), sizes.shapes(leaf.spec.shape))
