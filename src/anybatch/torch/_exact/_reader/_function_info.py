"""What the reader must know about a PyTorch function, apart from its rule. Most of it follows from the name.

>>> import torch
>>> function_info(torch.Tensor.add_).in_place, function_info(torch.Tensor.item).role.name
(True, 'READS_VALUES')
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from types import FunctionType
from typing import Any

from torch import Tensor

from anybatch._core import Tree
from anybatch.torch._exact._operations import property_getter


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


class FunctionRole(Enum):
    COMPUTES = auto()
    READS_METADATA = auto()
    """It asks for something that the stand-in itself knows, such as the dtype."""
    READS_SHAPE = auto()
    """It asks for something that is in the stand-in's spec."""
    READS_VALUES = auto()
    EXPORTS = auto()
    """It hands the tensor's memory to other code."""
    RESHAPES_IN_PLACE = auto()
    NEEDS_STRIDES = auto()
    NEEDS_AUTOGRAD = auto()
    NEEDS_REAL_TENSOR = auto()
    IS_DISPATCHED = auto()
    """One of ATen's own overloads. A dispatch mode passes these on from below autograd, where nothing may run."""


_ROLES = {
    FunctionRole.READS_METADATA: """dtype device layout is_cuda is_cpu is_mps is_xpu is_xla is_meta is_nested is_sparse
        is_sparse_csr is_quantized is_mkldnn is_floating_point is_complex is_signed element_size itemsize
        get_device has_names""",
    FunctionRole.READS_SHAPE: "shape size numel nelement __len__ ndim dim ndimension requires_grad is_contiguous",
    FunctionRole.READS_VALUES: """item tolist __bool__ is_nonzero __int__ __index__ __float__ __complex__
        __contains__ equal allclose __repr__ __format__ result_type""",
    FunctionRole.EXPORTS: "numpy __array__ __dlpack__",
    FunctionRole.RESHAPES_IN_PLACE: "squeeze_ unsqueeze_ transpose_ t_ swapaxes_ swapdims_",
    FunctionRole.NEEDS_STRIDES: "stride storage_offset as_strided dim_order",
    FunctionRole.NEEDS_AUTOGRAD: "register_hook retain_grad grad_fn is_leaf retains_grad",
    FunctionRole.NEEDS_REAL_TENSOR: """backward grad __set__ __deepcopy__ __reduce_ex__ resize_ resize_as_ set_
        as_strided_ detach_ data_ptr untyped_storage storage _base _version is_set_to share_memory_""",
}
_ROLE_OF: dict[str, FunctionRole] = {}
for _role, _text in _ROLES.items():
    _ROLE_OF.update(dict.fromkeys(_text.split(), _role))

_NOISE = _names(
    """rand randn randint randperm rand_like randn_like randint_like bernoulli normal multinomial poisson binomial
    bernoulli_ normal_ uniform_ exponential_ random_ geometric_ cauchy_ log_normal_ gumbel_softmax
    _standard_gamma _sample_dirichlet"""
)
_MAY_DROP_OUT = _names("scaled_dot_product_attention lstm gru rnn_tanh rnn_relu")
_TAKE_A_SHAPE = _names(
    """zeros ones empty full arange expand broadcast_to repeat tile view reshape new_zeros new_ones new_empty
    new_full repeat_interleave"""
)
_TAKE_EMPTY = _TAKE_A_SHAPE | _names(
    """cat concat concatenate stack __getitem__ __setitem__ to type_as float long contiguous clone detach transpose
    permute unsqueeze squeeze batch_norm linear embedding add sub mul div sum pad"""
)
_OPERATORS_IN_PLACE = _names(
    """__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__ __iand__ __ior__
    __ixor__ __ilshift__ __irshift__ __set__"""
)
_WRITE_OTHER_OPERANDS = _names("batch_norm instance_norm native_batch_norm embedding embedding_bag backward")
SHAPED_BY_DATA = _names(
    "nonzero argwhere where unique unique_consecutive masked_select bincount __getitem__ nms"
)


@dataclass(frozen=True)
class FunctionInfo:
    function: Callable[..., Tree]
    """The function, or for a property one that reads it."""
    name: str
    role: FunctionRole
    in_place: bool
    may_write_any: bool
    """Whether it may write to operands other than its first."""
    is_noise: bool
    """Whether its result is random numbers, which are drawn at once."""
    drops_out: bool
    """Whether it applies random numbers to an operand, which is deferred."""
    may_draw: bool
    takes_a_shape: bool
    takes_empty: bool
    """Whether its rule is used for an empty operand too."""
    is_composite: bool
    """Whether it is one of PyTorch's own Python functions, whose calls the reader can follow."""


@lru_cache(maxsize=4096)
def function_info(function: Any) -> FunctionInfo:
    """For whatever `__torch_function__` is given: a function, a method, or a property's `__get__` or `__set__`."""
    name = getattr(function, "__name__", str(function))
    if name == "__set__" and getattr(function.__self__, "__name__", "") == "requires_grad":
        function = Tensor.requires_grad_
        name = "requires_grad_"
    if name == "__get__":
        descriptor = function.__self__
        name = getattr(descriptor, "__name__", None) or descriptor.fget.__name__
        function = property_getter(name)
        is_composite = False
    else:
        is_composite = isinstance(function, FunctionType) and function.__module__.partition(".")[0] == "torch"

    role = _ROLE_OF.get(name, FunctionRole.COMPUTES)
    if getattr(function, "namespace", None) in ("aten", "prim"):
        role = FunctionRole.IS_DISPATCHED
    # Nothing is known of a custom operator or another library's function, so it may write and draw.
    module = getattr(function, "__module__", None) or "torch"
    is_foreign = module.startswith("torch._ops") or module.partition(".")[0] not in ("torch", "anybatch")
    drops_out = "dropout" in name or "rrelu" in name
    return FunctionInfo(
        function,
        name,
        role,
        in_place=name in _OPERATORS_IN_PLACE or (name.endswith("_") and not name.endswith("__")),
        may_write_any=is_foreign or name in _WRITE_OTHER_OPERANDS or name.startswith("_foreach"),
        is_noise=name in _NOISE,
        drops_out=drops_out,
        may_draw=drops_out or name in _NOISE or name in _MAY_DROP_OUT or is_foreign,
        takes_a_shape=name in _TAKE_A_SHAPE,
        takes_empty=name in _TAKE_EMPTY,
        is_composite=is_composite,
    )
