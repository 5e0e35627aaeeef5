"""What geometry needs from a library.

`axis` is always where the height is, counted from the end: -2, or -3 when channels come last.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from anybatch._core import Array

Size = tuple[Any, Any]
"""Height and width: integers, or scalar tensors while a graph is being traced."""

Fill = float | Sequence[float]


class Library(ABC):
    xp: Any = np
    """Arithmetic under NumPy's names, for values that `is_symbolic` is true of."""

    def cast(self, value: Any, dtype: str) -> Any:
        """Arithmetic's one operation that has no common name."""
        return np.asarray(value, dtype)

    def is_symbolic(self, array: Any) -> bool:
        """Whether the values are unknown until a graph runs."""
        return False

    def shape(self, array: Any) -> tuple[Any, ...]:
        """The shape, with None for a length that only a running graph knows."""
        return tuple(array.shape)

    def size(self, array: Any, axis: int) -> Size:
        shape = self.shape(array)
        return shape[axis], shape[axis + 1]

    def checked(self, value: Any, condition: Any, message: str, sizes: Sequence[Any]) -> Any:
        """`value`, in a graph that fails with `message` unless `condition` holds."""
        raise NotImplementedError

    def declared_axis(self, array: Any) -> int | None:
        """Where the height is, if the type says so."""
        return None

    def declared_format(self, boxes: Any) -> str | None:
        """The box format, if the type says so."""
        return None

    def rewrap(self, result: Any, original: Any, canvas: Size | None) -> Any:
        """Give a result the subclass of the original, now on an image of size `canvas` (None: do not)."""
        return result

    def crop(self, array: Any, axis: int, corner: Size, size: Size) -> Any:
        window = tuple(slice(start, start + length) for start, length in zip(corner, size))
        return array[(..., *window, slice(None)) if axis == -3 else (..., *window)]

    def rows(self, array: Any) -> list[Any]:
        return [array[row] for row in range(array.shape[0])]

    @abstractmethod
    def dtype_name(self, array: Any) -> str: ...

    @abstractmethod
    def to_numpy(self, array: Any) -> Array:
        """The values on the host. Floats that NumPy lacks are widened."""

    @abstractmethod
    def from_numpy(self, values: Array, like: Any) -> Any:
        """The values in this library, on the device of `like`."""

    @abstractmethod
    def resample(self, array: Any, axis: int, size: Size, method: str, antialias: bool | None) -> Any:
        """Interpolate to `size`, keeping the dtype."""

    @abstractmethod
    def nearest(self, array: Any, axis: int, size: Size) -> Any:
        """Resize by copying the pixel under each new pixel's centre, in any dtype."""

    @abstractmethod
    def place(self, array: Any, axis: int, corner: Size, canvas: Size, fill: Fill) -> Any:
        """Put the array on a filled canvas. A sequence fills the axis beside the image axes."""


def nearest_indices(old: int, new: int) -> Array:
    """The old pixel under the centre of each new one. Integers keep every library in step."""
    return np.arange(old, 2 * new * old, 2 * old) // (2 * new)


def integer_range(dtype: str) -> tuple[float, float]:
    """The doubles to clip to before a cast. The largest 64-bit integer would round up, and then wrap around."""
    limits = np.iinfo(dtype)
    highest = float(limits.max)
    if highest > limits.max:
        highest = float(np.nextafter(highest, 0))
    return float(limits.min), highest


def paint(canvas: Any, array: Any, axis: int, corner: Size, fill: Any) -> Any:
    """Write `array` into an uninitialised canvas, and `fill` only around it."""
    top, left = corner
    bottom, right = top + array.shape[axis], left + array.shape[axis + 1]
    tail = (slice(None),) if axis == -3 else ()
    if axis == -2 and fill.ndim:
        fill = fill[:, None, None]
    canvas[(..., slice(top, bottom), slice(left, right), *tail)] = array
    for rows, columns in (
        (slice(0, top), slice(None)),
        (slice(bottom, None), slice(None)),
        (slice(top, bottom), slice(0, left)),
        (slice(top, bottom), slice(right, None)),
    ):
        canvas[(..., rows, columns, *tail)] = fill
    return canvas


def with_size(shape: Sequence[Any], axis: int, size: Size) -> tuple[Any, ...]:
    return (*shape[:axis], *size, *shape[len(shape) + axis + 2 :])
