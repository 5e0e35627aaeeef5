"""PyTorch tensors on any device, with torchvision's `tv_tensors`."""

from typing import Any

import torch
from torch.nn.functional import interpolate

from anybatch._backends import get_backend
from anybatch._core import Array
from anybatch.geometry._libraries import _numpy
from anybatch.geometry._libraries._base import (
    Fill,
    Library,
    Size,
    integer_range,
    nearest_indices,
    paint,
    with_size,
)

_backend = get_backend("torch")
_IN_NUMPY = {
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


def _plain(array: torch.Tensor) -> torch.Tensor:
    return array if type(array) is torch.Tensor else array.as_subclass(torch.Tensor)


class TorchLibrary(Library):
    def dtype_name(self, array: Any) -> str:
        return _backend.dtype_name(array)

    def declared_axis(self, array: Any) -> int | None:
        return -2 if _backend.role(array) else None

    def declared_format(self, boxes: Any) -> str | None:
        return str(boxes.format.name).lower() if hasattr(boxes, "format") else None

    def rewrap(self, result: Any, original: Any, canvas: Size | None) -> Any:
        if canvas is None or not type(original).__module__.startswith("torchvision."):
            return result
        from torchvision.tv_tensors import wrap

        if not hasattr(original, "canvas_size"):
            return wrap(result, like=original)
        return wrap(result, like=original, canvas_size=canvas)

    def rows(self, array: Any) -> list[Any]:
        return list(array.unbind())

    def to_numpy(self, array: Any) -> Array:
        narrow = array.is_floating_point() and array.element_size() < 4
        return _backend.to_numpy(array.float() if narrow else array)

    def from_numpy(self, values: Array, like: Any) -> Any:
        return torch.from_numpy(values) if like.is_cpu else torch.from_numpy(values).to(like.device)

    def resample(self, array: Any, axis: int, size: Size, method: str, antialias: bool | None) -> Any:
        array = _plain(array)
        if not array.numel():
            return array.new_empty(with_size(array.shape, axis, size))
        planes = array.movedim(-1, -3) if axis == -3 else array
        leading = planes.shape[:-2]
        images = planes.reshape(-1, leading[-1] if leading else 1, *planes.shape[-2:])
        if len(images) == 1 and images.is_contiguous(memory_format=torch.channels_last):
            # Unless the batch stride agrees too, torch 2.14 misses the layout and repacks the pixels.
            images = images.as_strided(images.shape, (images.numel(), *images.stride()[1:]))
        native = array.dtype in (torch.float32, torch.float64) or (
            array.dtype == torch.uint8 and array.is_cpu
        )
        if not native:
            exact = array.is_floating_point() or array.element_size() < 4
            images = images.to(torch.float32 if exact else torch.float64)
        # Enlarging needs no antialiasing, but torch's cubic kernel changes with the flag.
        enlarges = size[0] >= planes.shape[-2] and size[1] >= planes.shape[-1]
        smooth = antialias is not False and not (enlarges and method == "bilinear")
        out = interpolate(images, size, mode=method, align_corners=False, antialias=smooth)
        if not native:
            if not array.is_floating_point():
                out = out.round_().clamp_(*integer_range(self.dtype_name(array)))
            out = out.to(array.dtype)
        out = out.reshape(*leading, *size)
        return out.movedim(-3, -1) if axis == -3 else out

    def nearest(self, array: Any, axis: int, size: Size) -> Any:
        array = _plain(array)
        if array.is_cpu and array.dtype in _IN_NUMPY and not array.requires_grad:
            return torch.from_numpy(_numpy.library.nearest(array.numpy(), axis, size))
        for along, length in zip((axis, axis + 1), size):
            indices = self.from_numpy(nearest_indices(array.shape[along], length), array)
            array = array.index_select(along, indices)
        return array

    def place(self, array: Any, axis: int, corner: Size, canvas: Size, fill: Fill) -> Any:
        if axis == -2 and array.ndim > 2 and array.stride(-3) == 1 and array.shape[-3] > 1:
            # Interleaved pixels are copied several times faster into a canvas of their own layout.
            return self.place(array.movedim(-3, -1), -3, corner, canvas, fill).movedim(-1, -3)
        if array.is_cpu and array.dtype in _IN_NUMPY and not array.requires_grad:
            return torch.from_numpy(_numpy.library.place(array.numpy(), axis, corner, canvas, fill))
        out = array.new_empty(with_size(array.shape, axis, canvas))
        return paint(out, array, axis, corner, array.new_tensor(fill))


library = TorchLibrary()
