"""What the model holds in place of a list with an entry for each sample, such as their file names.

Alone, a sample would get a list of one entry. A model that never looks into the list runs batched. One that does
goes on with the samples whose entries are equal.
"""

from collections.abc import Iterator, Sequence
from weakref import ref

from anybatch._core import Tree
from anybatch.torch._exact._nested import are_identical
from anybatch.torch._exact._tracing import TorchTrace


class SampleList(Sequence[Tree]):
    """Passes for a list of one entry. `entries` has those of all samples."""

    __class__ = property(lambda _: list)

    def __init__(self, name: str, entries: list[Tree], trace: TorchTrace) -> None:
        self.name, self.entries = name, entries
        self.trace: TorchTrace | None = trace
        trace.stand_ins.append(ref(self))

    def resolve(self, rows: Sequence[int]) -> None:
        """Become an ordinary sequence of these samples' entries, for whoever keeps it after the call."""
        self.entries = [self.entries[row] for row in rows]
        self.trace = None

    def read(self) -> list[Tree]:
        """The list that the first sample would get. Samples with other entries run later."""
        trace = self.trace
        if trace is None:
            return self.entries
        first = self.entries[trace.rows[0]]
        keep = [are_identical(self.entries[row], first) for row in trace.rows]
        trace.narrow(keep, f"reads {self.name}, which differs between samples")
        return [first]

    def __len__(self) -> int:
        return len(self.entries) if self.trace is None else 1

    def __getitem__(self, index: int | slice) -> Tree:
        return self.read()[index]

    def __iter__(self) -> Iterator[Tree]:
        return iter(self.read())

    def __eq__(self, other: object) -> bool:
        return self.read() == other

    def __add__(self, other: list[Tree]) -> list[Tree]:
        return self.read() + other

    def __radd__(self, other: list[Tree]) -> list[Tree]:
        return other + self.read()

    def __repr__(self) -> str:
        return repr(self.read())

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[list[Tree]]]:
        return list, (self.read(),)
