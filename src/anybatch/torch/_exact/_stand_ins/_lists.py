"""What the model holds in place of a list with an entry for each sample, such as their file names.

Alone, a sample would get a list of one entry. A model that never looks into the list runs batched. One that does
goes on with the samples whose entries are equal.
"""

from collections.abc import Iterator, Sequence
from typing import Any
from weakref import ref

from anybatch.torch._exact._nested import are_identical
from anybatch.torch._exact._tracing import TorchTrace


class SampleList(Sequence[Any]):
    __class__ = property(lambda _: list)

    def __init__(self, name: str, entries: list[Any], trace: TorchTrace) -> None:
        self.name, self.entries = name, entries
        self.trace: TorchTrace | None = trace
        trace.stand_ins.append(ref(self))

    def resolve(self, rows: Sequence[int]) -> None:
        self.entries, self.trace = [self.entries[row] for row in rows], None

    def read(self) -> list[Any]:
        trace = self.trace
        if trace is None:
            return self.entries
        first = self.entries[trace.rows[0]]
        keep = [are_identical(self.entries[row], first) for row in trace.rows]
        trace.narrow(keep, f"reads {self.name}, which differs between samples")
        return [first]

    def __len__(self) -> int:
        return len(self.entries) if self.trace is None else 1

    def __getitem__(self, index: Any) -> Any:
        return self.read()[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read())

    def __eq__(self, other: object) -> bool:
        return self.read() == other

    def __add__(self, other: list[Any]) -> list[Any]:
        return self.read() + other

    def __radd__(self, other: list[Any]) -> list[Any]:
        return other + self.read()

    def __repr__(self) -> str:
        return repr(self.read())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (self.read(),)
