"""PyTorch tensors, with torchvision's `tv_tensors`."""

from collections.abc import Sequence
from functools import cache
from operator import attrgetter

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from anybatch._backends import _host_images
from anybatch._backends._base import Backend, Shape
from anybatch._backends._host_images import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    CanvasFill,
    HeightWidth,
    integer_range,
    nearest_indices,
    with_image_size,
    write_on_canvas,
)
from anybatch._core import Array, dtype_name, is_raw_dtype, storage_dtype

_name = cache(dtype_name)
_is_cpu = attrgetter("is_cpu")
_shape = attrgetter("shape")

_TORCHVISION_ROLES = {"Image": "image", "Video": "image", "Mask": "mask", "BoundingBoxes": "boxes"}

# On the CPU, images of these dtypes are indexed and padded by NumPy.
_INDEXED_BY_NUMPY = {
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.uint16,
    torch.int32,
    torch.uint32,
    torch.int64,
    torch.uint64,
    torch.float32,
}


class TorchBackend(Backend):
    name = "torch"
    module = torch
    stacks_plain = True

    def owns(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def dtype_name(self, array: Tensor) -> str:
        return _name(array.dtype)

    def to_numpy(self, array: Tensor) -> Array:
        name = _name(array.dtype)
        if is_raw_dtype(name):
            array = array.detach().view(getattr(torch, f"int{8 * array.element_size()}"))
            return array.numpy(force=True).view(storage_dtype(name))
        return _plain(array).numpy(force=True)

    def to_numpy_all(self, arrays: Sequence[Tensor]) -> list[Array]:
        try:
            return [array.numpy() for array in arrays]
        except (TypeError, RuntimeError):  # A dtype that NumPy lacks, or a lazily conjugated view.
            return super().to_numpy_all(arrays)

    def from_numpy(self, array: Array, dtype: str | None = None) -> Tensor:
        if dtype is not None and is_raw_dtype(dtype):
            return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, dtype))
        try:
            return torch.from_numpy(array)
        except TypeError as error:
            raise ValueError(f"torch has no {array.dtype}") from error

    def from_numpy_like(self, values: Array, like: Tensor) -> Tensor:
        tensor = torch.from_numpy(values)
        return tensor if like.is_cpu else tensor.to(like.device)

    def shapes(self, arrays: Sequence[Tensor]) -> list[Shape]:
        return list(map(_shape, arrays))

    def concatenate(self, arrays: Sequence[Tensor], out: Array) -> None:
        torch.cat(tuple(arrays), out=self.from_numpy(out, _name(arrays[0].dtype)))

    def stack(self, arrays: Sequence[Tensor], out: Array) -> None:
        if out.ndim == 1:
            torch.stack(tuple(arrays), out=self.from_numpy(out, _name(arrays[0].dtype)))
        else:
            super().stack(arrays, out)

    def stack_plain(self, arrays: Sequence[Tensor], limit: int) -> Tensor | None:
        first = arrays[0]
        if type(first) is not Tensor or first.layout is not torch.strided or first.is_nested:
            return None
        if first.shape != arrays[-1].shape or first.nbytes * len(arrays) > limit or first.is_quantized:
            return None
        if not first.is_contiguous() or [array.dtype for array in arrays].count(first.dtype) < len(arrays):
            return None
        try:
            return torch.stack(arrays)  # type: ignore[arg-type]
        except (RuntimeError, AssertionError):
            # On the meta device, PyTorch 2.6 asserts.
            return None

    def check(self, arrays: Sequence[Tensor]) -> tuple[str, list[str]] | None:
        first = arrays[0]
        if first.layout is not torch.strided or first.is_nested or first.is_quantized:
            return "only dense tensors can be batched", [str(array.layout) for array in arrays]
        if not all(map(_is_cpu, arrays)) and len({array.device for array in arrays}) > 1:
            return "its tensors are on different devices", [str(array.device) for array in arrays]
        if set(map(type, arrays)) != {Tensor}:
            formats = [getattr(array, "format", None) for array in arrays]
            if len(set(formats) - {None}) > 1:
                reason = "its boxes have different formats (`v2.ConvertBoundingBoxFormat` settles them)"
                return reason, [getattr(format, "name", "no format") for format in formats]
        return None

    def role(self, array: Tensor) -> str | None:
        kind: type = type(array)
        return _role(kind)

    def declared_box_format(self, boxes: Tensor) -> str | None:
        if not hasattr(boxes, "format"):
            return None
        return str(boxes.format.name).lower()

    def is_native(self, arrays: Sequence[Tensor]) -> bool:
        first = arrays[0]
        if not first.is_cpu:
            return True
        can_have_gradient = first.is_floating_point() or first.is_complex()
        return can_have_gradient and any(array.requires_grad for array in arrays)

    def native_empty(self, shape: Shape, dtype: str, like: Tensor) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=like.device)

    def nested(self, values: Tensor, offsets: Tensor, axis: int, lengths: Sequence[int]) -> Tensor:
        # The ragged axis is stated: torch 2.14 guesses axis 1 for a batch that happens to be uniform.
        return torch.nested.nested_tensor_from_jagged(
            values, offsets, jagged_dim=axis + 1, min_seqlen=min(lengths), max_seqlen=max(lengths)
        )

    def unnest(self, array: Tensor) -> list[Tensor] | None:
        return list(array.unbind()) if array.is_nested else None

    def unstack(self, array: Tensor) -> list[Tensor]:
        return list(array.unbind())

    def to_device_of(self, value: ArrayLike | Tensor, like: Tensor) -> Tensor:
        if not isinstance(value, Tensor):
            value = np.array(value)
        return torch.as_tensor(value, device=like.device)

    def arange(self, length: int, like: Tensor) -> Tensor:
        return torch.arange(length, device=like.device)

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return array.to(getattr(torch, dtype))

    def where(self, condition: Tensor, array: Tensor, other: float) -> Tensor:
        return torch.where(condition, array, array.new_full((), other))

    def max(self, array: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
        return torch.amax(array, dim=axes, keepdim=keepdims)

    def declared_height_axis(self, image: Tensor) -> int | None:
        return CHANNELS_FIRST if self.role(image) else None

    def rewrap(self, result: Tensor, original: Tensor, canvas: HeightWidth) -> Tensor:
        if not type(original).__module__.startswith("torchvision."):
            return result
        from torchvision.tv_tensors import wrap

        wrapped: Tensor
        if hasattr(original, "canvas_size"):
            wrapped = wrap(result, like=original, canvas_size=canvas)
        else:
            wrapped = wrap(result, like=original)
        return wrapped

    def interpolate(
        self, image: Tensor, axis: int, size: HeightWidth, method: str, antialias: bool | None
    ) -> Tensor:
        image = _plain(image)
        if not image.numel():
            return image.new_empty(with_image_size(image.shape, axis, size))
        if axis == CHANNELS_LAST:
            return _interpolate(image.movedim(-1, -3), size, method, antialias).movedim(-3, -1)
        return _interpolate(image, size, method, antialias)

    def resize_nearest(self, image: Tensor, axis: int, size: HeightWidth) -> Tensor:
        image = _plain(image)
        if _is_indexed_by_numpy(image):
            return torch.from_numpy(_host_images.resize_nearest(image.numpy(), axis, size))
        for along, length in zip((axis, axis + 1), size):
            indices = self.from_numpy_like(nearest_indices(image.shape[along], length), image)
            image = image.index_select(along, indices)
        return image

    def pad_to_canvas(
        self, image: Tensor, axis: int, corner: HeightWidth, canvas: HeightWidth, fill: CanvasFill
    ) -> Tensor:
        if axis == CHANNELS_FIRST and image.ndim > 2 and image.stride(-3) == 1 and image.shape[-3] > 1:
            # Interleaved pixels are copied several times faster into a canvas of their own layout.
            padded = self.pad_to_canvas(image.movedim(-3, -1), CHANNELS_LAST, corner, canvas, fill)
            return padded.movedim(-1, -3)
        if _is_indexed_by_numpy(image):
            return torch.from_numpy(_host_images.pad_to_canvas(image.numpy(), axis, corner, canvas, fill))
        out = image.new_empty(with_image_size(image.shape, axis, canvas))
        write_on_canvas(out, image, axis, corner, image.new_tensor(fill))
        return out


@cache
def _role(kind: type) -> str | None:
    for base in kind.__mro__:
        if base.__module__.startswith("torchvision.") and base.__name__ in _TORCHVISION_ROLES:
            return _TORCHVISION_ROLES[base.__name__]
    return None


def _plain(array: Tensor) -> Tensor:
    """The tensor without its subclass."""
    return array if type(array) is Tensor else array.as_subclass(Tensor)


def _is_indexed_by_numpy(image: Tensor) -> bool:
    return image.is_cpu and image.dtype in _INDEXED_BY_NUMPY and not image.requires_grad


def _interpolate(planes: Tensor, size: HeightWidth, method: str, antialias: bool | None) -> Tensor:
    """Resize `[..., H, W]`, keeping the dtype."""
    *leading, height, width = planes.shape
    channels = leading[-1] if leading else 1
    images = planes.reshape(-1, channels, height, width)
    if len(images) == 1 and images.is_contiguous(memory_format=torch.channels_last):
        # Unless the batch stride agrees too, torch 2.14 misses the layout and repacks the pixels.
        images = images.as_strided(images.shape, (images.numel(), *images.stride()[1:]))

    working_dtype = _interpolation_dtype(planes)
    is_converted = working_dtype != planes.dtype
    if is_converted:
        images = images.to(working_dtype)

    # Enlarging needs no antialiasing, but torch's cubic kernel changes with the flag.
    enlarges = size[0] >= height and size[1] >= width
    antialias = antialias is not False and not (enlarges and method == "bilinear")
    out: Tensor = torch.nn.functional.interpolate(
        images, size, mode=method, align_corners=False, antialias=antialias
    )

    if is_converted:
        if not planes.is_floating_point():
            out = out.round_().clamp_(*integer_range(_name(planes.dtype)))
        out = out.to(planes.dtype)
    return out.reshape(*leading, *size)


def _interpolation_dtype(image: Tensor) -> torch.dtype:
    """The image's own dtype if PyTorch has a kernel for it, or else a float that holds its values."""
    if image.dtype in (torch.float32, torch.float64) or (image.dtype == torch.uint8 and image.is_cpu):
        return image.dtype
    if image.is_floating_point() or image.element_size() < 4:
        return torch.float32
    return torch.float64


backend = TorchBackend()
