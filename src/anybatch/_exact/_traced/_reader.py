"""The interface that each tracing framework implements: how to trace a model, and how to call it plainly."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from anybatch._core import Path, Tree, TreeWalker
from anybatch._exact._arguments import Arguments
from anybatch._exact._ir import Tensor
from anybatch._exact._traced._builder import Builder
from anybatch._exact._traced._kernels import Kernels
from anybatch._exact._traced._operands import Computed, Operand

InputAxis = tuple[int, int]
"""The number of a batch among the arguments, and an axis of its samples."""
BatchFunction = Callable[[list[Tensor], list[Tensor], list[Tensor]], list[Tensor]]
"""A function of the batches, the shared arguments and the tables of sizes."""


class NoRule(Exception):
    """The trace holds something that cannot run on a batch, for any sizes. The message names it."""


@dataclass(frozen=True)
class OutputStructure:
    """A model's output without its arrays."""

    paths: Sequence[Path]
    rebuild: Callable[[Sequence[Tensor]], Tree]
    others: Sequence[Tree] = ()
    """The leaves that are no arrays."""


@dataclass(frozen=True)
class LoweredTrace:
    """What a reader made of one trace."""

    outputs: Sequence[Operand]
    """One for each path of the structure."""
    structure: OutputStructure
    state: Sequence[Operand] = ()
    """Shared tensors that the model writes, such as running statistics."""
    write_state: Callable[[Sequence[Tensor]], None] | None = None


class TraceReader(ABC):
    """One model of one framework."""

    kernels: Kernels
    traces_each_shape = False
    """Whether samples that cannot share a trace are traced for their own shapes, before plain calls are tried."""
    shortest = 1
    """`Tape.shortest`, for the rules that this reader uses and the framework's kernels."""
    keeps_shared_outputs = False
    """Whether an output that no sample has a part in stays as it is. If not, it gains a batch axis.

    Statistics of the whole batch always stay as they are.
    """

    @abstractmethod
    def read(
        self, builder: Builder, arguments: Arguments, batches: list[Computed], shared: list[Computed]
    ) -> LoweredTrace:
        """Trace the model for `arguments.holding(batches, shared)`, and lower each operation with the builder.

        Axes whose lengths are formulas, and the batch axis, are unknown in the trace. It is called again after an
        error, with fewer such axes or other answers to questions about sizes. It must change none of the model's state.
        """

    @abstractmethod
    def call(self, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> Tree:
        """A plain call of the model."""

    def probe(self, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> Tree:
        """A plain call that only finds the outputs' batch axes. It should leave no side effect."""
        return self.call(args, kwargs)

    @abstractmethod
    def takes_batch_statistics(self, arguments: Arguments) -> bool:
        """Whether a plain call would train a BatchNorm, so that samples cannot run one at a time."""

    def key(self, arguments: Arguments) -> Hashable | None:
        """All that a trace depends on beside the arguments, such as training flags. None to keep no trace."""
        return None

    def fixed_axes(self, arguments: Arguments) -> dict[InputAxis, int]:
        """Lengths that the model declares, such as its channels."""
        return {}

    def running(self) -> AbstractContextManager[object]:
        """The context of a plan's steps, such as one without autocast if the trace holds its casts already."""
        return nullcontext()

    def compiled(self, function: BatchFunction) -> BatchFunction | None:
        """For a trace that is kept, and sizes on the host: the function compiled, so that the sizes are traced.

        None to run the steps one by one.
        """
        return None

    def flatten(self, output: Tree) -> tuple[list[Tensor], OutputStructure]:
        """The arrays in a model's output, and how to put others in their places."""
        found: dict[Path, Tensor] = {}
        others: list[Tree] = []

        def without_array(path: Path, leaf: Tree) -> Tree:
            if not self.kernels.arrays.is_array(leaf):
                others.append(leaf)
                return leaf
            found[path] = leaf
            return None

        template = _OUTPUT_WALKER.map_with_paths(without_array, output)
        paths = list(found)

        def rebuilt(tensors: Sequence[Tensor]) -> Tree:
            by_path = dict(zip(paths, tensors))
            return _OUTPUT_WALKER.map_with_paths(by_path.get, template)

        return list(found.values()), OutputStructure(paths, rebuilt, others)


class _OutputWalker(TreeWalker):
    limits_depth = False


_OUTPUT_WALKER = _OutputWalker()
