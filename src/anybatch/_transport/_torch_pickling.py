"""How a batch is pickled between a PyTorch worker and the main process.

PyTorch's queue would copy each tensor into a shared file of its own. Our arrays are in the batch's one segment
already, and only their places there need to be sent. But a `collate_fn` of the user's may wrap our collator, and
change the batch or its containers. So each array carries that knowledge itself:

    in the worker      OutboundTensor, OutboundArray, OutboundList: they behave as the plain types do
    in the queue       its pickler, and no other, sends each array as a place in the segment
    in the loop        torch.Tensor, np.ndarray, list
"""

import io
import pickle
from collections.abc import Callable, Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn, SupportsIndex, TypeAlias

import numpy as np
import torch

from anybatch._backends import get_backend
from anybatch._core import Array, Tree
from anybatch._transport import _segments
from anybatch._transport._batch_buffer import BatchBuffer, PackedArray, unpack_array

_Reduced: TypeAlias = tuple[Any, ...]
"""What `__reduce__` returns: a function and its arguments, from which unpickling makes the value again."""

_TORCH = get_backend("torch")

# A subclass of Tensor that overrides one of these has more to it than its bytes and attributes.
_SUBCLASS_HOOKS = ("__reduce_ex__", "__torch_dispatch__", "__setstate__")


class OutboundTensor(torch.Tensor):
    # As for Parameter, the result of any operation is a plain tensor.
    __torch_function__ = torch.nn.Parameter.__torch_function__
    batch_buffer: BatchBuffer

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(torch.Tensor))


class OutboundArray(np.ndarray[Any, Any]):
    batch_buffer: BatchBuffer | None = None

    def __array_wrap__(self, array: Array, context: object = None, return_scalar: bool = False) -> Any:
        """The result of any operation is a plain array, or a scalar."""
        if array.ndim == 0:
            return np.asarray(array)[()]
        return np.asarray(array)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | _Reduced:
        return np.asarray(self).__reduce_ex__(protocol)


class OutboundList(list[Tree]):
    """The values of a kept field. The arrays among them are copied into the segment when it is pickled."""

    def __init__(self, values: Iterable[Tree] = (), batch_buffer: BatchBuffer | None = None) -> None:
        super().__init__(values)
        self.batch_buffer = batch_buffer

    def __reduce_ex__(self, protocol: SupportsIndex) -> _Reduced:
        return list, (), None, iter(self)


class PickledBatch:
    """Any value, pickled at once with its arrays in one segment. The receiver gets the value itself.

    An error in pickling is raised here. The queue's own thread would only print it, and the loop would hang.
    """

    def __init__(self, value: Tree) -> None:
        batch_buffer = BatchBuffer()
        batch_buffer.allocate([], later=measure_arrays(value))
        self._reduced = _reduce_with_arrays(value, batch_buffer)

    def __reduce__(self) -> _Reduced:
        return self._reduced


def mark_outbound(array: object, batch_buffer: BatchBuffer) -> object:
    """An array that lies in `batch_buffer`, marked so. Arrays of other frameworks stay as they are."""
    marked: OutboundTensor | OutboundArray
    if isinstance(array, torch.Tensor):
        marked = array.as_subclass(OutboundTensor)
    elif isinstance(array, np.ndarray):
        marked = array.view(OutboundArray)
    else:
        return array
    marked.batch_buffer = batch_buffer
    return marked


def measure_arrays(value: Tree) -> list[int]:
    """The bytes of each array in `value` that needs room in a segment. Raises if `value` cannot be pickled."""
    sizes = []

    def reduce_to_nothing(item: Any) -> Any:
        if isinstance(item, torch.Tensor) and item.requires_grad and not item.is_leaf:
            raise TypeError("a tensor's gradient cannot leave its process; detach it")
        if _is_plain_array(item):
            if getattr(item, "batch_buffer", None) is None:
                sizes.append(item.nbytes)
        elif not isinstance(item, (torch.Tensor, OutboundList)):
            return NotImplemented
        return tuple, ()

    # A dry run of pickling finds the arrays inside objects of any class.
    _ArrayPickler(io.BytesIO(), reduce_to_nothing).dump(value)
    return sizes


def tie_memory(tensor: torch.Tensor, array: Array) -> None:
    """Make the bytes that a tensor was made from last as long as its storage.

    Putting a tensor on a queue moves its storage into PyTorch's shared memory, in another thread, and would
    free the old bytes under any running kernel or NumPy view.
    """
    storage: Any = tensor.untyped_storage()
    storage._anybatch_memory = array


class _ArrayPickler(ForkingPickler):
    """The queue's pickler, with `reducer` tried first on each object."""

    def __init__(self, file: io.BytesIO, reducer: Callable[[object], Any]) -> None:
        self.reducer_override = reducer  # type: ignore[method-assign]
        super().__init__(file, pickle.HIGHEST_PROTOCOL)


def _is_plain_array(item: Any) -> bool:
    """Whether bytes, shape, dtype, class and attributes are all there is to this object."""
    kind = type(item)
    if kind is np.ndarray or kind is OutboundArray:
        return item.dtype.kind in "biufc"
    if not isinstance(item, torch.Tensor):
        return False
    if kind is not torch.Tensor and kind is not OutboundTensor:
        if any(getattr(kind, name) is not getattr(torch.Tensor, name) for name in _SUBCLASS_HOOKS):
            return False
        item = item.as_subclass(torch.Tensor)
    if not item.is_cpu or item.layout is not torch.strided or item.is_nested or item.is_quantized:
        return False
    # Without segments, PyTorch's own shared memory is faster than the pipe.
    return not item.requires_grad and not item.is_shared() and _segments.AVAILABLE


def _reduce_array(item: Any, batch_buffer: BatchBuffer | None = None) -> _Reduced:
    batch_buffer = getattr(item, "batch_buffer", None) or batch_buffer or BatchBuffer()
    if isinstance(item, np.ndarray):
        if not _is_plain_array(item):
            return _identity, (np.asarray(item),)
        return unpack_array, batch_buffer.pack(np.asarray(item))
    if not _is_plain_array(item):
        return _identity, (item.as_subclass(torch.Tensor),)
    dtype = _TORCH.dtype_name(item)
    packed = batch_buffer.pack(_TORCH.to_numpy(item))
    if type(item) is OutboundTensor or (type(item) is torch.Tensor and not item.__dict__):
        return _unpack_tensor, (dtype, packed)
    return _unpack_tensor_subclass, (dtype, packed, type(item), item.__dict__)


def _reduce_list(values: OutboundList) -> _Reduced:
    return _reduce_with_arrays(list(values), values.batch_buffer)


def _reduce_with_arrays(value: Tree, batch_buffer: BatchBuffer | None) -> _Reduced:
    """Pickle `value` now, with every array in it packed into the segment.

    Pickling a lease lends its segment, which must happen only once, in the queue's own pickle. So the leases
    stay outside this one, where each is replaced by its position in a list.
    """
    leases: list[_segments.Lease] = []

    def reduce_item(item: object) -> object:
        if isinstance(item, _segments.Lease):
            leases.append(item)
            return _lease_placeholder, (len(leases) - 1,)
        if _is_plain_array(item):
            return _reduce_array(item, batch_buffer)
        return NotImplemented

    file = io.BytesIO()
    _ArrayPickler(file, reduce_item).dump(value)
    return _load_with_arrays, (file.getvalue(), leases)


# The rest runs in the process that receives the batch.


def _identity(value: object) -> object:
    return value


def _unpack_tensor(dtype: str, packed: PackedArray) -> torch.Tensor:
    array = unpack_array(*packed)
    tensor: torch.Tensor = _TORCH.from_numpy(array, dtype)
    tie_memory(tensor, array)
    return tensor


def _unpack_tensor_subclass(
    dtype: str, packed: PackedArray, kind: type[torch.Tensor], attributes: dict[str, object]
) -> torch.Tensor:
    tensor = _unpack_tensor(dtype, packed).as_subclass(kind)
    tensor.__dict__.update(attributes)
    return tensor


def _lease_placeholder(position: int) -> NoReturn:
    raise AssertionError("_ArrayUnpickler replaces this function")


def _load_with_arrays(data: bytes, views: list[_segments.SegmentView]) -> Tree:
    return _ArrayUnpickler(data, views).load()


class _ArrayUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, views: list[_segments.SegmentView]) -> None:
        super().__init__(io.BytesIO(data))
        self._views = views

    def find_class(self, module: str, name: str) -> object:
        found = super().find_class(module, name)
        if found is _lease_placeholder:
            return self._views.__getitem__
        return found


ForkingPickler.register(OutboundTensor, _reduce_array)
ForkingPickler.register(OutboundArray, _reduce_array)
ForkingPickler.register(OutboundList, _reduce_list)
