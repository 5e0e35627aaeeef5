"""What anybatch needs from an image library and from an array library."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from anybatch._backends import _host_images
from anybatch._backends._host_images import CanvasFill, HeightWidth, Length, image_index
from anybatch._core import Array, dtype_name, is_raw_dtype

Shape = tuple[int, ...]

NativeArray: TypeAlias = Any
"""An array of NumPy, PyTorch, Paddle, TensorFlow or JAX. These have no common base class."""

NativeImage: TypeAlias = Any
"""A `NativeArray` that has a height and a width, or a Pillow image."""


class ImageBackend(ABC):
    """Resizes, crops and pads one library's images. Results stay in that library, dtype and device.

    `axis` is always the position of the height, counted from the end: `CHANNELS_FIRST` for `[..., H, W]`, or
    `CHANNELS_LAST` for `[..., H, W, C]`.
    """

    name: str

    @abstractmethod
    def owns(self, value: object) -> bool:
        """Whether `value` is an array or an image of this library."""

    @abstractmethod
    def dtype_name(self, array: NativeImage) -> str:
        """NumPy's name for the dtype, or the usual name for one that NumPy lacks, such as "bfloat16"."""

    def static_shape(self, array: NativeImage) -> tuple[Length, ...]:
        """The shape, with None for a length that is known only when a graph runs."""
        return tuple(array.shape)

    def image_size(self, image: NativeImage, axis: int) -> HeightWidth:
        shape = self.static_shape(image)
        return shape[axis], shape[axis + 1]

    def declared_height_axis(self, image: NativeImage) -> int | None:
        """The position of the height, if the image's type fixes it."""
        return None

    def assert_in_graph(
        self, value: NativeArray, condition: NativeArray, message: str, details: Sequence[Length]
    ) -> NativeArray:
        """`value`, in a graph that fails with `message` unless `condition` holds. Only TensorFlow needs it."""
        raise NotImplementedError

    @abstractmethod
    def from_numpy_like(self, values: Array, like: NativeImage) -> NativeArray:
        """The values as the kind of array that belongs with `like`, on its device."""

    def rewrap(self, result: NativeImage, original: NativeImage, canvas: HeightWidth) -> NativeImage:
        """Give a result the subclass of the original. It now belongs to an image of size `canvas`."""
        return result

    def crop(self, image: NativeImage, axis: int, corner: HeightWidth, size: HeightWidth) -> NativeImage:
        """The window of `size` whose top left pixel is at `corner`."""
        top, left = corner
        height, width = size
        return image[image_index(axis, slice(top, top + height), slice(left, left + width))]

    @abstractmethod
    def interpolate(
        self, image: NativeImage, axis: int, size: HeightWidth, method: str, antialias: bool | None
    ) -> NativeImage:
        """Resize with the "bilinear" or "bicubic" filter. `antialias=None` is the library's own default."""

    @abstractmethod
    def resize_nearest(self, image: NativeImage, axis: int, size: HeightWidth) -> NativeImage:
        """Resize by copying the pixel under each new pixel's centre, in any dtype."""

    @abstractmethod
    def pad_to_canvas(
        self, image: NativeImage, axis: int, corner: HeightWidth, canvas: HeightWidth, fill: CanvasFill
    ) -> NativeImage:
        """Put the image's top left pixel at `corner` of a canvas that holds `fill` elsewhere."""


class Backend(ImageBackend):
    """An array library. Batches are written by NumPy on the host, so a backend mostly converts.

    The defaults suit any library whose `module` names its operations as NumPy does. By default, images are
    resized in NumPy and converted back.
    """

    module: ModuleType

    stacks_plain = False
    """Whether `stack_plain` is worth trying."""

    # Describing arrays.

    def dtype_name(self, array: NativeArray) -> str:
        return dtype_name(array.dtype)

    def shapes(self, arrays: Sequence[NativeArray]) -> list[Shape]:
        return [tuple(array.shape) for array in arrays]

    def extent(self, array: NativeArray, axis: int) -> Length:
        """The length of an axis, which in a graph may be known only at run time."""
        return array.shape[axis]

    def role(self, array: NativeArray) -> str | None:
        """What the array's type says it is: "image" (channels on axis -3), "mask", "boxes", or nothing."""
        return None

    def declared_box_format(self, boxes: NativeArray) -> str | None:
        """The format of boxes, such as "xywh", if their type records it."""
        return None

    def is_symbolic(self, array: NativeArray) -> bool:
        """Whether the values are unknown until a graph runs."""
        return False

    def has_gradient(self, array: NativeArray) -> bool:
        """Whether autograd records what is computed from the array."""
        return bool(getattr(array, "requires_grad", False))

    # Converting to and from NumPy.

    @abstractmethod
    def to_numpy(self, array: NativeArray) -> Array:
        """The array on the host, without a copy where possible; raw bits if NumPy lacks the dtype."""

    @abstractmethod
    def from_numpy(self, array: Array, dtype: str | None = None) -> NativeArray:
        """The reverse of `to_numpy`. Raises ValueError, with the reason, rather than change a value."""

    def to_numpy_all(self, arrays: Sequence[NativeArray]) -> list[Array]:
        return [self.to_numpy(array) for array in arrays]

    def to_numpy_widened(self, array: NativeArray) -> Array:
        """As `to_numpy`, for arithmetic: floats that NumPy lacks become float32 instead of raw bits."""
        if is_raw_dtype(self.dtype_name(array)):
            array = self.cast(array, "float32")
        return self.to_numpy(array)

    def from_numpy_like(self, values: Array, like: NativeArray) -> NativeArray:
        return self.from_numpy(values)

    # Batching.

    def check(self, arrays: Sequence[NativeArray]) -> tuple[str, list[str]] | None:
        """Why these arrays cannot share a batch, with a description of each, or None if they can."""
        return None

    def concatenate(self, arrays: Sequence[NativeArray], out: Array) -> None:
        """Join host arrays along their first axis, into `out`."""
        np.concatenate(self.to_numpy_all(arrays), out=out)

    def stack(self, arrays: Sequence[NativeArray], out: Array) -> None:
        """Write host arrays of equal shape into the rows of `out`."""
        if out.ndim == 1:
            out[:] = self.to_numpy_all(arrays)
        else:
            self.concatenate(arrays, out.reshape(out.shape[0] * out.shape[1], *out.shape[2:]))

    def stack_plain(self, arrays: Sequence[NativeArray], limit: int) -> NativeArray | None:
        """Stack with the library's own function. None if the arrays need more care, or exceed `limit` bytes."""
        return None

    def is_native(self, arrays: Sequence[NativeArray]) -> bool:
        """Whether a trip through NumPy would lose the device or the gradient."""
        return False

    def native_empty(self, shape: Shape, dtype: str, like: NativeArray) -> NativeArray:
        """An array that `[...] =` can write, on the device of `like`. Needed where `is_native` can be true."""
        raise NotImplementedError

    def nested(
        self, values: NativeArray, offsets: NativeArray, axis: int, lengths: Sequence[int]
    ) -> NativeArray:
        """The library's ragged type over packed values."""
        raise ValueError(f"{self.name} has no ragged array type")

    def unnest(self, array: NativeArray) -> list[NativeArray] | None:
        """The samples of the library's ragged type, or None for an ordinary array."""
        return None

    def unstack(self, array: NativeArray) -> list[NativeArray]:
        """The entries along the first axis, of an ordinary or a ragged array."""
        return [array[row] for row in range(array.shape[0])]

    # Arithmetic, where the libraries' names or rules differ.

    def to_device_of(self, value: ArrayLike | NativeArray, like: NativeArray) -> NativeArray:
        """Integers or booleans, from any library, as an array on the device of `like`."""
        return self.module.asarray(value)

    def asarray(self, value: ArrayLike | NativeArray, dtype: str) -> NativeArray:
        """As `cast`, for a value that may also be a Python number. Only NumPy and TensorFlow need it."""
        raise NotImplementedError

    def cast(self, array: NativeArray, dtype: str) -> NativeArray:
        return array.astype(dtype)

    def arange(self, length: Length, like: NativeArray) -> NativeArray:
        return self.module.arange(length)

    def where(self, condition: NativeArray, array: NativeArray, other: float) -> NativeArray:
        """`array` where `condition` holds, else the number `other`, in the dtype of `array`."""
        return self.module.where(condition, array, self.module.asarray(other, dtype=array.dtype))

    def exp(self, array: NativeArray) -> NativeArray:
        return self.module.exp(array)

    def sum(self, array: NativeArray, axes: tuple[int, ...], keepdims: bool) -> NativeArray:
        return self.module.sum(array, axis=axes, keepdims=keepdims)

    def max(self, array: NativeArray, axes: tuple[int, ...], keepdims: bool) -> NativeArray:
        return self.module.max(array, axis=axes, keepdims=keepdims)

    def broadcast(self, array: NativeArray, like: NativeArray) -> NativeArray:
        return self.module.broadcast_to(array, like.shape)

    # Images.

    def interpolate(
        self, image: NativeArray, axis: int, size: HeightWidth, method: str, antialias: bool | None
    ) -> NativeArray:
        resized = _host_images.interpolate(self.to_numpy_widened(image), axis, size, method, antialias)
        return self._from_widened(resized, image)

    def resize_nearest(self, image: NativeArray, axis: int, size: HeightWidth) -> NativeArray:
        resized = _host_images.resize_nearest(self.to_numpy_widened(image), axis, size)
        return self._from_widened(resized, image)

    def pad_to_canvas(
        self, image: NativeArray, axis: int, corner: HeightWidth, canvas: HeightWidth, fill: CanvasFill
    ) -> NativeArray:
        padded = _host_images.pad_to_canvas(self.to_numpy_widened(image), axis, corner, canvas, fill)
        return self._from_widened(padded, image)

    def _from_widened(self, values: Array, like: NativeArray) -> NativeArray:
        result = self.from_numpy_like(values, like)
        dtype = self.dtype_name(like)
        if is_raw_dtype(dtype):
            return self.cast(result, dtype)
        return result
