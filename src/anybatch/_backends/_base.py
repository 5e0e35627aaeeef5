"""What anybatch needs from an array library."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from anybatch._core import Array, dtype_name

Shape = tuple[int, ...]


class Backend(ABC):
    """Batches are written by NumPy on the host, so a backend mostly converts.

    The defaults suit any library whose `module` spells operations as NumPy does.
    """

    name: str
    module: Any
    stacks_plain = False

    @abstractmethod
    def owns(self, value: object) -> bool:
        """Whether `value` is an array of this library."""

    @abstractmethod
    def to_numpy(self, array: Any) -> Array:
        """The array on the host, without a copy where possible; raw bits if NumPy lacks the dtype."""

    @abstractmethod
    def from_numpy(self, array: Array, dtype: str | None = None) -> Any:
        """The reverse of `to_numpy`. Raises ValueError, with the reason, rather than change a value."""

    def dtype_name(self, array: Any) -> str:
        return dtype_name(array.dtype)

    def shapes(self, arrays: Sequence[Any]) -> list[Shape]:
        return [tuple(array.shape) for array in arrays]

    def to_numpy_all(self, arrays: Sequence[Any]) -> list[Array]:
        return [self.to_numpy(array) for array in arrays]

    def concatenate(self, arrays: Sequence[Any], out: Array) -> None:
        """Join host arrays along their first axis, into `out`."""
        np.concatenate(self.to_numpy_all(arrays), out=out)

    def stack(self, arrays: Sequence[Any], out: Array) -> None:
        """Write host arrays of equal shape into the rows of `out`."""
        if out.ndim == 1:
            out[:] = self.to_numpy_all(arrays)
        else:
            self.concatenate(arrays, out.reshape(out.shape[0] * out.shape[1], *out.shape[2:]))

    def stack_plain(self, arrays: Sequence[Any], limit: int) -> Any | None:
        """The library's own stack of arrays of one type, if that is right and within `limit` bytes."""
        return None

    def check(self, arrays: Sequence[Any]) -> tuple[str, list[str]] | None:
        """Why these arrays cannot share a batch, with a description of each, or None if they can."""
        return None

    def role(self, array: Any) -> str | None:
        """What the array's type says it is: "image" (channels on axis -3), "mask", "boxes", or nothing."""
        return None

    def is_native(self, arrays: Sequence[Any]) -> bool:
        """Whether a trip through NumPy would lose the device or the gradient."""
        return False

    def has_gradient(self, array: Any) -> bool:
        """Whether autograd records what is computed from the array."""
        return bool(getattr(array, "requires_grad", False))

    def native_empty(self, shape: Shape, dtype: str, like: Any) -> Any:
        """An array that `[...] =` can write, beside `like`. Needed where `is_native` can be true."""
        raise NotImplementedError

    def nested(self, values: Any, offsets: Any, axis: int, lengths: Sequence[int]) -> Any:
        """The library's ragged type over packed values."""
        raise ValueError(f"{self.name} has no ragged array type")

    def unnest(self, array: Any) -> list[Any] | None:
        """The samples of the library's ragged type, or None for an ordinary array."""
        return None

    def beside(self, value: Any, like: Any) -> Any:
        """Integers or booleans, from any library, as an array on the device of `like`."""
        return self.module.asarray(value)

    def arange(self, length: Any, like: Any) -> Any:
        return self.module.arange(length)

    def extent(self, array: Any, axis: int) -> Any:
        """The length of an axis, which in a graph may be known only at run time."""
        return array.shape[axis]

    def cast(self, array: Any, dtype: str) -> Any:
        return array.astype(dtype)

    def where(self, condition: Any, array: Any, other: float) -> Any:
        """`array` where `condition` holds, else the number `other`, in the dtype of `array`."""
        return self.module.where(condition, array, self.module.asarray(other, dtype=array.dtype))

    def exp(self, array: Any) -> Any:
        return self.module.exp(array)

    def sum(self, array: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
        return self.module.sum(array, axis=axes, keepdims=keepdims)

    def max(self, array: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
        return self.module.max(array, axis=axes, keepdims=keepdims)

    def broadcast(self, array: Any, like: Any) -> Any:
        return self.module.broadcast_to(array, like.shape)
