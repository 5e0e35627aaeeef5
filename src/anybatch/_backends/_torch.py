"""PyTorch tensors, with torchvision's `tv_tensors`."""

from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from anybatch._backends._base import Backend, Shape
from anybatch._core import Array, dtype_name, is_raw_dtype, storage_dtype

_name = cache(dtype_name)
_is_cpu, _shape = attrgetter("is_cpu"), attrgetter("shape")
_ROLES = {"Image": "image", "Video": "image", "Mask": "mask", "BoundingBoxes": "boxes"}


@cache
def _role(kind: type) -> str | None:
    names = (base.__name__ for base in kind.__mro__ if base.__module__.startswith("torchvision."))
    return next((_ROLES[name] for name in names if name in _ROLES), None)


def _plain(array: torch.Tensor) -> torch.Tensor:
    return array if type(array) is torch.Tensor else array.as_subclass(torch.Tensor)


class TorchBackend(Backend):
    name = "torch"
    module = torch
    stacks_plain = True

    def owns(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def dtype_name(self, array: Any) -> str:
        return _name(array.dtype)

    def to_numpy(self, array: Any) -> Array:
        name = _name(array.dtype)
        if is_raw_dtype(name):
            array = array.detach().view(getattr(torch, f"int{8 * array.element_size()}"))
            return array.numpy(force=True).view(storage_dtype(name))  # type: ignore[no-any-return]
        return _plain(array).numpy(force=True)

    def to_numpy_all(self, arrays: Sequence[Any]) -> list[Array]:
        try:
            return [array.numpy() for array in arrays]
        except (TypeError, RuntimeError):  # A dtype that NumPy lacks, or a lazily conjugated view.
            return super().to_numpy_all(arrays)

    def from_numpy(self, array: Array, dtype: str | None = None) -> Any:
        if dtype is not None and is_raw_dtype(dtype):
            return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, dtype))
        try:
            return torch.from_numpy(array)
        except TypeError as error:
            raise ValueError(f"torch has no {array.dtype}") from error

    def shapes(self, arrays: Sequence[Any]) -> list[Shape]:
        return list(map(_shape, arrays))

    def concatenate(self, arrays: Sequence[Any], out: Array) -> None:
        torch.cat(tuple(arrays), out=self.from_numpy(out, _name(arrays[0].dtype)))

    def stack(self, arrays: Sequence[Any], out: Array) -> None:
        if out.ndim == 1:
            torch.stack(tuple(arrays), out=self.from_numpy(out, _name(arrays[0].dtype)))
        else:
            super().stack(arrays, out)

    def stack_plain(self, arrays: Sequence[Any], limit: int) -> Any | None:
        first = arrays[0]
        if type(first) is not torch.Tensor or first.layout is not torch.strided or first.is_nested:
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

    def check(self, arrays: Sequence[Any]) -> tuple[str, list[str]] | None:
        first = arrays[0]
        if first.layout is not torch.strided or first.is_nested or first.is_quantized:
            return "only dense tensors can be batched", [str(array.layout) for array in arrays]
        if not all(map(_is_cpu, arrays)) and len({array.device for array in arrays}) > 1:
            return "its tensors are on different devices", [str(array.device) for array in arrays]
        if set(map(type, arrays)) != {torch.Tensor}:
            formats = [getattr(array, "format", None) for array in arrays]
            if len(set(formats) - {None}) > 1:
                reason = "its boxes have different formats (`v2.ConvertBoundingBoxFormat` settles them)"
                return reason, [getattr(format, "name", "no format") for format in formats]
        return None

    def role(self, array: Any) -> str | None:
        kind: type = type(array)
        return _role(kind)

    def is_native(self, arrays: Sequence[Any]) -> bool:
        first = arrays[0]
        if not first.is_cpu:
            return True
        return (first.is_floating_point() or first.is_complex()) and any(a.requires_grad for a in arrays)

    def native_empty(self, shape: Shape, dtype: str, like: Any) -> Any:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=like.device)

    def nested(self, values: Any, offsets: Any, axis: int, lengths: Sequence[int]) -> Any:
        # The ragged axis is stated: torch 2.14 guesses axis 1 for a batch that happens to be uniform.
        return torch.nested.nested_tensor_from_jagged(
            values, offsets, jagged_dim=axis + 1, min_seqlen=min(lengths), max_seqlen=max(lengths)
        )

    def unnest(self, array: Any) -> list[Any] | None:
        return list(array.unbind()) if array.is_nested else None

    def beside(self, value: Any, like: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            value = np.array(value)
        return torch.as_tensor(value, device=like.device)

    def arange(self, length: Any, like: Any) -> Any:
        return torch.arange(length, device=like.device)

    def cast(self, array: Any, dtype: str) -> Any:
        return array.to(getattr(torch, dtype))

    def where(self, condition: Any, array: Any, other: float) -> Any:
        return torch.where(condition, array, array.new_full((), other))

    def max(self, array: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
        return torch.amax(array, dim=axes, keepdim=keepdims)


backend = TorchBackend()
