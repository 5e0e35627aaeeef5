"""How a batch is pickled between a PyTorch worker and its caller.

Inside the worker, a batch's arrays and kept lists are subclasses that behave as the plain types do.
Only the queue's pickler treats them differently: it sends each as a place in the batch's one segment,
and the caller receives the plain types. So a `collate_fn` of the user's may wrap ours and change the batch.
"""

import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from anybatch._backends import get_backend
from anybatch._transport import _segments
from anybatch._transport._shipment import Shipment, unpack

_TORCH = get_backend("torch")


class OutboundTensor(torch.Tensor):
    # As for Parameter, the result of any operation is a plain tensor.
    __torch_function__ = torch.nn.Parameter.__torch_function__
    shipment: Shipment

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(torch.Tensor))


class OutboundArray(np.ndarray[Any, Any]):
    shipment: Shipment | None = None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if array.ndim == 0 else np.asarray(array)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


class OutboundList(list[Any]):
    def __init__(self, values: Any = (), shipment: Shipment | None = None) -> None:
        super().__init__(values)
        self.shipment = shipment

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (), None, iter(self)


class Parcel:
    """Any value, pickled at once with its arrays in one segment. The caller receives the value itself."""

    def __init__(self, value: Any) -> None:
        shipment = Shipment()
        shipment.allocate([], survey(value))
        self._reduced = _seal(value, shipment)

    def __reduce__(self) -> Any:
        return self._reduced


def outbound(array: Any, shipment: Shipment) -> Any:
    """Mark an array as part of a shipment."""
    marked: Any = array
    if isinstance(array, torch.Tensor):
        marked = array.as_subclass(OutboundTensor)
    elif isinstance(array, np.ndarray):
        marked = array.view(OutboundArray)
    if marked is not array:
        marked.shipment = shipment
    return marked


def survey(value: Any) -> list[int]:
    """The sizes of the arrays in `value` that need room in a segment. Raises if it cannot be pickled."""
    sizes = []

    def visit(item: Any) -> Any:
        if isinstance(item, torch.Tensor) and item.requires_grad and not item.is_leaf:
            raise TypeError("a tensor's gradient cannot leave its process; detach it")
        if _is_shippable(item):
            if getattr(item, "shipment", None) is None:
                sizes.append(item.nbytes)
        elif not isinstance(item, (torch.Tensor, OutboundList)):
            return NotImplemented
        return tuple, ()

    _Pickler(io.BytesIO(), visit).dump(value)
    return sizes


class _Pickler(ForkingPickler):
    def __init__(self, file: io.BytesIO, visit: Callable[[Any], Any]) -> None:
        self.reducer_override = visit  # type: ignore[method-assign]
        super().__init__(file, pickle.HIGHEST_PROTOCOL)


def _is_shippable(item: Any) -> bool:
    """Whether bytes, shape, dtype, class and attributes are all there is to this array."""
    kind = type(item)
    if kind is np.ndarray or kind is OutboundArray:
        return item.dtype.kind in "biufc"
    if not isinstance(item, torch.Tensor):
        return False
    if kind is not torch.Tensor and kind is not OutboundTensor:
        if any(getattr(kind, name) is not getattr(torch.Tensor, name) for name in _SUBCLASS_HOOKS):
            return False
        item = item.as_subclass(torch.Tensor)
    plain = item.is_cpu and item.layout is torch.strided and not (item.is_nested or item.is_quantized)
    # Without segments, PyTorch's own shared memory beats the pipe.
    return plain and not item.requires_grad and not item.is_shared() and _segments.AVAILABLE


_SUBCLASS_HOOKS = ("__reduce_ex__", "__torch_dispatch__", "__setstate__")


def _reduce_array(item: Any, shipment: Shipment | None = None) -> Any:
    shipment = getattr(item, "shipment", None) or shipment or Shipment()
    if not _is_shippable(item):
        plain = np.asarray(item) if isinstance(item, np.ndarray) else item.as_subclass(torch.Tensor)
        return _same, (plain,)
    if isinstance(item, np.ndarray):
        return unpack, shipment.pack(np.asarray(item))
    arguments = _TORCH.dtype_name(item), shipment.pack(_TORCH.to_numpy(item))
    if type(item) is OutboundTensor or (type(item) is torch.Tensor and not item.__dict__):
        return _tensor, arguments
    return _tensor_subclass, (*arguments, type(item), item.__dict__)


def _same(value: Any) -> Any:
    return value


def _tensor(dtype: str, packed: tuple[Any, ...]) -> Any:
    array = unpack(*packed)
    tensor = _TORCH.from_numpy(array, dtype)
    tie_memory(tensor, array)
    return tensor


def tie_memory(tensor: Any, array: Any) -> None:
    """Make the bytes that a tensor was made from last as long as its storage.

    Putting a tensor on a queue moves its storage into PyTorch's shared memory, in another thread, and would
    free the old bytes under any running kernel or NumPy view.
    """
    tensor.untyped_storage()._anybatch_memory = array


def _tensor_subclass(dtype: str, packed: tuple[Any, ...], kind: type, attributes: dict[str, Any]) -> Any:
    tensor = _tensor(dtype, packed).as_subclass(kind)
    tensor.__dict__.update(attributes)
    return tensor


def _seal(value: Any, shipment: Shipment | None) -> Any:
    """Pickle `value` with every array in it shipped. Leases stay outside, so each is lent only once."""
    leases: list[_segments.Lease] = []

    def visit(item: Any) -> Any:
        if isinstance(item, _segments.Lease):
            leases.append(item)
            return _lent, (len(leases) - 1,)
        return _reduce_array(item, shipment) if _is_shippable(item) else NotImplemented

    file = io.BytesIO()
    _Pickler(file, visit).dump(value)
    return _unseal, (file.getvalue(), leases)


def _lent(position: int) -> Any:
    raise AssertionError("stands for a window, and is replaced while unsealing")


def _unseal(data: bytes, windows: list[_segments.Window]) -> Any:
    return _Unpickler(data, windows).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, windows: list[_segments.Window]) -> None:
        super().__init__(io.BytesIO(data))
        self._windows = windows

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._windows.__getitem__ if found is _lent else found


ForkingPickler.register(OutboundTensor, _reduce_array)
ForkingPickler.register(OutboundArray, _reduce_array)
ForkingPickler.register(OutboundList, lambda values: _seal(list(values), values.shipment))
