"""A sample that is ready to run, and what decides which samples can share a batch."""

from collections.abc import Hashable, Sequence
from math import prod
from typing import NamedTuple

from anybatch._core import Children, Path, Tree, TreeWalker, children, is_dataclass
from anybatch._exact._arguments import with_items
from anybatch._exact._ir import Tensor

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes)


class Option:
    """A value that reaches the model as it is. The box keeps it from being taken for a sample's data."""

    def __init__(self, value: object) -> None:
        self.value = value


class _ModelIOWalker(TreeWalker):
    """Walks a model's arguments or its output, and keeps the type of each container."""

    def children(self, node: Tree) -> Children | None:
        # The modules of Flax and Equinox are dataclasses, but they are no data.
        if is_dataclass(node) and callable(node):
            return None
        return children(node, lists=True)

    def rebuild(self, like: Tree, items: dict[Hashable, Tree]) -> Tree:
        return with_items(like, items)


MODEL_IO = _ModelIOWalker()


class SampleKind(NamedTuple):
    """Samples of one kind differ only in the lengths and values of their tensors."""

    tensors: Hashable
    """Their paths, ranks, dtypes and devices."""
    constants: tuple[tuple[Path, Hashable], ...] = ()
    """Every other value, with its path."""
    subclass: type | None = None
    """The type of a tensor that would lose something in a batch."""
    as_given: tuple[Hashable, ...] = ()
    """The keys of the fields that the model gets without a batch axis."""


class PreparedSample(NamedTuple):
    """One sample, ready to run."""

    position: int
    sample: Tree
    value: Tree
    """What the model gets of the sample."""
    tensors: list[Tensor]
    shapes: list[tuple[int, ...]]
    """The shapes that the model will work on, to plan from."""
    kind: SampleKind


def identity_of(value: object, plain: tuple[type, ...] = _PLAIN) -> Hashable:
    """Equal for two values only if the model cannot tell them apart. `plain` are the types that cannot change."""
    # Unlike ==, the text tells 1 from True and 0.0 from -0.0, and finds NaN equal to itself.
    if isinstance(value, Option):
        return repr(value.value)
    if isinstance(value, plain):
        return repr(value)
    return id(value)


def count_elements(items: Sequence[PreparedSample]) -> int:
    total = 0
    for item in items:
        total += sum(map(prod, item.shapes))
    return total


def rows_within_budget(batch_size: int, budget: float | None, elements: int) -> int:
    """How many samples of so many elements a batch may hold. It is at least one."""
    if budget is None:
        return batch_size
    fitting = int(budget // max(elements, 1))
    return min(batch_size, max(fitting, 1))


def size_table(items: Sequence[PreparedSample]) -> dict[str, list[tuple[int, ...]]]:
    """The shapes of samples of one kind as the planner takes them, with a field for each tensor."""
    sizes = {}
    for index, column in enumerate(zip(*(item.shapes for item in items))):
        sizes[str(index)] = [shape or (1,) for shape in column]
    return sizes
