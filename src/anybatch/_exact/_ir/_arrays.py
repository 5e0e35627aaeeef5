"""The array functions that JAX, TensorFlow and Paddle each supply, so that their kernels can be written once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from anybatch._core import Array
from anybatch._exact._ir._spec import Category, DType

Tensor: TypeAlias = Any
"""One of the framework's arrays. It has `shape`, `dtype`, basic indexing and Python's operators."""
Length: TypeAlias = Any
"""An int or, in a graph whose shapes are known only when it runs, an integer tensor without axes."""
LoopBody = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]
"""`carries, outputs = body(carries, items)`, for one step of a scan."""


class Arrays(ABC):
    """Functions behave as NumPy's of the same name, and pass gradients. Axes are never negative."""

    index_dtype: DType
    """The type of sizes and indices."""
    real_dtype: DType
    """float32."""

    @abstractmethod
    def is_array(self, value: object) -> bool:
        """Whether this is one of the framework's arrays, traced or not."""

    @abstractmethod
    def asarray(self, value: Tensor | Array | complex, dtype: DType | None = None) -> Tensor:
        """From a number, a NumPy array or a tensor."""

    @abstractmethod
    def on_host(self, x: Tensor) -> Array | None:
        """The values, or None while they are traced."""

    @abstractmethod
    def category(self, dtype: DType) -> Category: ...

    @abstractmethod
    def widened(self, dtype: DType) -> DType:
        """float32 for a type of half precision, and else the type itself."""

    @abstractmethod
    def integer_limits(self, dtype: DType) -> tuple[int, int]: ...

    def static_shape(self, x: Tensor) -> tuple[int | None, ...]:
        """None for a length that is known only when the graph runs."""
        return tuple(x.shape)

    def shape(self, x: Tensor) -> list[Length]:
        """Ints wherever they are known."""
        return list(x.shape)

    def upload(self, table: Array, dtype: DType) -> Sequence[Tensor]:
        """Each row of a table."""
        return [self.asarray(row, dtype) for row in table]

    @abstractmethod
    def cast(self, x: Tensor, dtype: DType) -> Tensor: ...

    @abstractmethod
    def reshape(self, x: Tensor, shape: Sequence[Length]) -> Tensor:
        """One length may be -1."""

    @abstractmethod
    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def broadcast_to(self, x: Tensor, shape: Sequence[Length]) -> Tensor: ...

    @abstractmethod
    def concatenate(self, pieces: Sequence[Tensor], axis: int) -> Tensor: ...

    @abstractmethod
    def narrow(self, x: Tensor, axis: int, start: int, length: Length) -> Tensor:
        """`length` elements of an axis, which has that many from `start` on."""

    @abstractmethod
    def pad(self, x: Tensor, sides: Sequence[tuple[Length, Length]], value: float) -> Tensor:
        """With a number, and a pair of amounts for every axis. No amount is negative."""

    @abstractmethod
    def flip(self, x: Tensor, axes: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def arange(self, length: Length) -> Tensor:
        """Of `index_dtype`."""

    @abstractmethod
    def take(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        """With an index of one axis, which is within bounds."""

    @abstractmethod
    def take_along_axis(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        """The index has the rank of `x`. Its other axes have the length of those of `x`, or 1."""

    def take_each(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        """`take` with each sample's own index, `[B, n]`."""
        shape: list[Length] = [1] * len(x.shape)
        shape[0], shape[axis] = self.shape(index)
        return self.take_along_axis(x, self.reshape(index, shape), axis)

    @abstractmethod
    def lookup(self, x: Tensor, indices: Sequence[Tensor]) -> Tensor:
        """`x[tuple(indices)]` for indices of one shape. Out of bounds, it does what the framework does."""

    @abstractmethod
    def where(self, condition: Tensor, chosen: Tensor | complex, other: Tensor | complex) -> Tensor:
        """All three broadcast. One of the choices may be a plain number, which takes the other's type."""

    @abstractmethod
    def elementwise(self, name: str, *operands: Tensor) -> Tensor:
        """NumPy's ufunc of this name, on tensors of one type.

        The names: add, subtract, multiply, divide, floor_divide, remainder, power, negative, absolute, minimum,
        maximum, floor, ceil, rint, trunc, sqrt, exp, log, equal, not_equal, less, less_equal, greater,
        greater_equal, logical_and, logical_or and logical_not.
        """

    @abstractmethod
    def reduce(self, x: Tensor, how: str, axes: Sequence[int], keepdim: bool = False) -> Tensor:
        """`how` is sum, mean, prod, max, min, any, all or logsumexp. There is at least one axis."""

    @abstractmethod
    def argmax(self, x: Tensor, axis: int, largest: bool) -> Tensor:
        """Of the first largest element, or else the first smallest."""

    @abstractmethod
    def argsort(self, x: Tensor, axis: int, descending: bool) -> Tensor:
        """Equal elements keep their order."""

    @abstractmethod
    def softmax(self, x: Tensor, axis: int, log: bool) -> Tensor: ...

    @abstractmethod
    def einsum(self, equation: str, factors: Sequence[Tensor]) -> Tensor: ...

    @abstractmethod
    def matmul(self, a: Tensor, b: Tensor) -> Tensor: ...

    @abstractmethod
    def stop_gradient(self, x: Tensor) -> Tensor: ...

    def computed_once(self, x: Tensor) -> Tensor:
        """`x`, which a compiler must not compute again inside each loop that reads it."""
        return x

    def scan(
        self, body: LoopBody, carries: list[Tensor], sequences: list[Tensor], length: Length, reverse: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """`carries, outputs = body(carries, items)` for the items along the first axis of the sequences.

        Gives the last carries, and the outputs stacked in the order of the sequences. A framework that traces
        replaces this Python loop.
        """
        order = range(length)
        if reverse:
            order = order[::-1]
        steps = []
        for index in order:
            carries, outputs = body(carries, [sequence[index] for sequence in sequences])
            steps.append([output[None] for output in outputs])
        if reverse:
            steps.reverse()
        return carries, [self.concatenate(column, 0) for column in zip(*steps)]

    def while_loop(
        self,
        goes_on: Callable[[list[Tensor]], Tensor],
        body: Callable[[list[Tensor]], list[Tensor]],
        carries: list[Tensor],
    ) -> list[Tensor]:
        """A framework that traces replaces this Python loop."""
        while goes_on(carries):
            carries = body(carries)
        return carries

    def switch(
        self,
        index: Tensor,
        branches: Sequence[Callable[[list[Tensor]], list[Tensor]]],
        operands: list[Tensor],
    ) -> list[Tensor]:
        """The results of one branch. A framework that traces replaces this."""
        return branches[int(index)](operands)

    def map_rows(self, function: Callable[..., Sequence[Tensor]], operands: Sequence[Tensor]) -> list[Tensor]:
        """The results for each row of the operands, stacked. A framework that traces replaces this Python loop."""
        rows = []
        for row in range(operands[0].shape[0]):
            results = function(*[operand[row] for operand in operands])
            rows.append([result[None] for result in results])
        return [self.concatenate(column, 0) for column in zip(*rows)]

    def checked(
        self, passes: Tensor, message: str, explain: Callable[..., str], tables: Sequence[Tensor]
    ) -> Tensor:
        """`passes`, a traced boolean for each sample. Computing it raises unless all are true.

        The error has the text `explain(passes, *tables)`, which needs NumPy arrays, or else `message` and the tables.
        """
        raise NotImplementedError("This framework's sizes are always on the host.")
