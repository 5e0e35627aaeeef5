"""The private interfaces of Paddle 3 that `exact` uses. tests/paddle_exact/test_internals.py tests each.

With its tracer off, Paddle's functions compute nothing. They append operations to a program in its intermediate
representation, PIR, and return a `Value` for each result:

    F.relu(x + y)        %2 = pd_op.add(%0, %1)
                         %3 = pd_op.relu(%2)

Every such operation has an eager function of the same name, which takes its operands and attributes as arguments.
"""

import inspect
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import count
from types import CodeType
from typing import Any, NamedTuple

import paddle
from paddle.base import core, framework
from paddle.base.dygraph.base import to_static_mode_guard
from paddle.utils import inplace_utils

Value: Any = paddle.pir.Value
kernels = paddle._C_ops
"""The eager function of each operation."""

SET_BY_PADDLE = ("_built", "_data_format")
"""Attributes that Paddle's layers set on their first call, to no effect on a result."""
CONVERSION = paddle.pir.core, "_convert_into_value"
"""The function that a layer calls for a parameter or a buffer while a program is built."""
IN_PLACE_LOOKUP = inplace_utils, "eval"
"""While a program is built, `add_` calls this with the full name of `add`, and runs that instead."""
VIEW_TEST = inplace_utils, "check_view_value"
"""Before that, it raises if this says that the tensor may be a view."""
NEW_TENSOR = paddle.tensor.creation, "_to_tensor_static"
"""What `paddle.to_tensor` calls while a program is built. Given a value, it stops the gradient of that very value."""
NUMBERS_AS_VALUES = paddle.nn.functional.pooling, "_convert_to_tensor_list"
"""For the lengths of adaptive pooling. It gives plain numbers an axis, so that they cannot be stacked with sizes."""
BROADCAST_SHAPE = core, "broadcast_shape"

# Paddle's table lacks these, or lists the sparse function of the same name. Attributes follow the bar.
_SIGNATURES = {
    "add_n": "inputs |",
    "cast": "x | dtype",
    "conv2d": "input filter | strides paddings padding_algorithm dilations groups data_format",
    "conv3d": "input filter | strides paddings padding_algorithm groups dilations data_format",
    "full_like": "x | value dtype place",
    "leaky_relu": "x | negative_slope",
    "matmul": "x y | transpose_x transpose_y",
    "multiply": "x y |",
    "pow": "x | y",
    "slice": "input | axes starts ends infer_flags decrease_axis",
    "split": "x | sections axis",
}
_serials = count()


class KernelParameter(NamedTuple):
    name: str
    is_tensor: bool
    """False for an attribute, which a program may yet hold as an operand."""


@cache
def signature(name: str) -> tuple[KernelParameter, ...] | None:
    """The parameters of an operation's eager function."""
    if name in _SIGNATURES:
        before_bar, after_bar = _SIGNATURES[name].split("|")
        tensors = before_bar.split()
        attributes = after_bar.split()
        return tuple(KernelParameter(parameter, parameter in tensors) for parameter in tensors + attributes)
    names, kinds = _signature_tables()
    if name not in names or not hasattr(kernels, name):
        return None
    return tuple(KernelParameter(parameter, bool(kind)) for parameter, kind in zip(names[name], kinds[name]))


@cache
def _signature_tables() -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """The names of each operation's parameters, and their kinds. An attribute's kind is empty."""
    return core.eager.ops.get_core_ops_args_info(), core.eager.ops.get_core_ops_args_type_info()


def writes_to_operands(operation: paddle.pir.Operation) -> bool:
    return bool(core.pir.get_op_inplace_info(operation))


class PirProgram:
    """A program that is being built in this thread. Its values are valid for as long as it lives."""

    def __init__(self) -> None:
        self._program = paddle.static.Program()
        self._block = self._program.global_block()
        self._tracer = framework._dygraph_tracer()
        self._operations_read = 0

    @contextmanager
    def building(self, on_operand: Callable[[object], object]) -> Iterator[None]:
        """Each operand passes through `on_operand` before its operation is built. That must not raise."""
        with (
            _tracer(None),
            to_static_mode_guard(),
            paddle.pir.core.program_guard(self._program, paddle.static.Program()),
            paddle.pir.core.static_op_arg_cast_guard(on_operand),
            warnings.catch_warnings(),
        ):
            # These warnings are about what a static program lacks, such as devices. The user asked for none.
            warnings.filterwarnings("ignore", category=UserWarning, module=r"paddle\.")
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Paddle computes as usual."""
        with _tracer(self._tracer), to_static_mode_guard(False):
            yield

    def new_operations(self) -> list[paddle.pir.Operation]:
        """Those that were built since the last call."""
        first = self._operations_read
        self._operations_read = len(self._block)
        if self._operations_read - first > 1:
            return list(self._block.ops[first:])
        return [self._block.back()] if self._operations_read > first else []

    def placeholder(self, shape: Sequence[int], dtype: paddle.dtype) -> Value:
        """A value that no operation computes. An unknown length is -1."""
        has_caught_up = self._operations_read == len(self._block)
        value = kernels.data(f"anybatch_{next(_serials)}", list(shape), dtype, core.Place())
        if has_caught_up:
            self._operations_read += 1
        self.keep_alive_with(value)
        return value

    def keep_alive_with(self, value: Value) -> None:
        """The model may keep a value where nothing finds it. Without its program, any use would crash the process."""
        weakref.finalize(value, id, self._program).atexit = False


@contextmanager
def _tracer(tracer: object) -> Iterator[None]:
    """Paddle's parameter switch also sets the tracer that new threads start with, such as those of a loader."""
    variables = vars(framework.global_var)
    before = variables["_dygraph_tracer_"]
    variables["_dygraph_tracer_"] = tracer
    core._switch_tracer(tracer)
    try:
        yield
    finally:
        variables["_dygraph_tracer_"] = before
        core._switch_tracer(before)


def identity(value: Value) -> int:
    """Several Python objects may stand for one value. It is 0 for an operand that was left out."""
    return int(value.hash())


def set_shape(value: Value, shape: Sequence[int], *, like: Value) -> None:
    """Give a value this shape, and the dtype of `like`."""
    value.set_type(paddle.pir.create_shaped_type(like.type(), list(shape)))


set_stop_gradient = vars(Value)["stop_gradient"].fset


def autocast_settings() -> Hashable:
    """None if autocast is off."""
    settings = core._get_amp_attrs()
    if settings._amp_level == core.AmpLevel.O0:
        return None
    lists = tuple(frozenset(names) for names in core._get_amp_op_list())
    return settings._amp_level, settings._amp_dtype, settings._use_promote, lists


def switch_off_autocast() -> None:
    core._get_amp_attrs()._amp_level = core.AmpLevel.O0


@contextmanager
def without_autocast() -> Iterator[None]:
    settings = core._get_amp_attrs()
    level = settings._amp_level
    switch_off_autocast()
    try:
        yield
    finally:
        settings._amp_level = level


def hooks_of(layer: paddle.nn.Layer) -> list[object]:
    return [*layer._forward_pre_hooks.values(), *layer._forward_post_hooks.values()]


def buffers_of(layer: paddle.nn.Layer) -> tuple[dict[str, paddle.Tensor], set[str]]:
    """A layer's buffers, where any tensor that is set on it goes, and the names that `state_dict` leaves out."""
    return layer._buffers, layer._non_persistable_buffer_names_set


def takes_batch_statistics(layer: paddle.nn.Layer) -> bool:
    if isinstance(layer, paddle.nn.BatchNorm):
        is_testing = not layer.training and not layer._trainable_statistics
        return not (is_testing or layer._use_global_stats)
    if isinstance(layer, paddle.nn.layer.norm._BatchNormBase):
        if layer._use_global_stats is None:
            return bool(layer.training)
        return not layer._use_global_stats
    return False


def current_place() -> core.Place:
    """The device of new tensors."""
    return framework._current_expected_place_()


def is_one_of_several_ranks() -> bool:
    return bool(paddle.distributed.get_world_size() > 1)


def code_of(function: Callable[..., object]) -> CodeType:
    """The code inside Paddle's decorators."""
    code: CodeType = inspect.unwrap(function).__code__
    return code
