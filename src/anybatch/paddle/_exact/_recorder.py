"""Reading a program while the model's Python builds it.

Each operation is lowered before the next is built. So when the model asks for `x.shape`, the lengths are known as
formulas, and Paddle infers the next shapes from lengths that the rules have found to be constant.

The recorder keeps an operand for each of the program's values. A write in place gives the value a new operand. Other
views of the same memory keep their old ones, and may not be read again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import paddle

from anybatch._exact import Dim, Expr, Unsupported, traced
from anybatch.paddle._exact import _callers, _pir
from anybatch.paddle._exact._arrays import category_of
from anybatch.paddle._exact._operations import (
    READERS,
    OutOfBounds,
    PirOperation,
    ResultType,
    detached,
    lower_operation,
)
from anybatch.paddle._exact._pir import Value

Operand = traced.Operand

_VIEWS = """as_strided diagonal expand flatten memcpy reshape share_data_ slice split split_with_num
    squeeze strided_slice tensor_unfold transpose unbind unsqueeze view_dtype view_shape"""
_VIEW_OPERATIONS = frozenset([*_VIEWS.split(), "builtin.split", "builtin.slice"])
_HUGE = 1e30


@dataclass(eq=False)
class _TensorStorage:
    """The memory that a tensor and its views would share. Each write raises its version."""

    belongs_to_model: bool = False
    version: int = 0


@dataclass
class _ValueRecord:
    """What the recorder knows about one value of the program."""

    operand: Any
    """A list for a list of tensors. None for a result that no rule has given."""
    has_gradient: bool = False
    storage: _TensorStorage = field(default_factory=_TensorStorage)
    version: int = 0
    source: str = ""
    """The operation that made it."""
    is_frozen: bool = False
    """Whether the model has stopped its gradient."""


class PirRecorder:
    """Lowers one trace. After an error it raises again at every use, in case the model swallows the error."""

    def __init__(self, builder: traced.Builder) -> None:
        self.builder = builder
        self.program = _pir.PirProgram()
        self.is_paused = False
        self.layer = "the model"
        """What messages call the layer that is running."""
        self._error: Exception | None = None
        self._records: dict[int, _ValueRecord] = {}
        self._captured: dict[int, Value] = {}
        self._has_gradients = paddle.is_grad_enabled()
        # On a CPU, `auto_cast` does nothing in a plain call, but would in a program.
        self._ignores_autocast = _pir.autocast_settings() is None and paddle.get_device() == "cpu"

    def stop(self, reason: str) -> NoReturn:
        """End the trace. `reason` says what the running layer does, as in "draws random numbers"."""
        self._error = self._error or traced.NoRule(f"{self.layer} {reason}")
        raise self._error

    @contextmanager
    def reading(self, what: str = "") -> Iterator[traced.Builder]:
        """Catch up with the program. Inside, Paddle is eager and has none of the trace's replacements."""
        if self._error is not None:
            raise self._error
        self.is_paused = True
        try:
            if self._ignores_autocast:
                _pir.switch_off_autocast()
            with self.program.paused():
                for operation in self.program.new_operations():
                    self._read(operation)
                self.builder.place = f"{what} in {self.layer}" if what else self.layer
                yield self.builder
        except OutOfBounds:
            raise
        except Exception as error:
            self._error = error
            raise
        finally:
            self.is_paused = False

    def catch_up(self) -> None:
        with self.reading():
            pass

    def on_operand(self, operand: object) -> object:
        """Paddle calls this from C++ for each operand, where it cannot handle an error."""
        try:
            if type(operand) is Value:
                self.program.keep_alive_with(operand)
            self.catch_up()
            if _callers.may_pass_out():
                self.stop("passes the argument out=")
        except Exception as error:
            self._error = error
        return self.captured(operand) if issubclass(type(operand), paddle.Tensor) else operand

    def operand(self, value: Value) -> Any:
        record = self._records.get(_pir.identity(value))
        if record is None or record.operand is None:
            source = record.source if record else "an operation"
            self.stop(f"reads a result of {source} for which there is no rule")
        if record.version != record.storage.version:
            self.stop("writes to a tensor and then reads another view of it")
        return record.operand

    def has_gradient(self, value: Value) -> bool:
        return self._records[_pir.identity(value)].has_gradient

    def value(self, operand: Operand, *, has_gradient: bool = False, view_of: Value | None = None) -> Value:
        """A new value of the program that stands for an operand."""
        value = self.program.placeholder(_with_unknowns(operand.shape), operand.dtype)
        has_gradient = has_gradient and self._has_gradients and _is_differentiable(operand)
        record = _ValueRecord(operand, has_gradient)
        self._records[_pir.identity(value)] = record
        if view_of is not None:
            self._share_storage(record, view_of)
        _pir.set_stop_gradient(value, not has_gradient)
        return value

    def computed(
        self,
        what: str,
        compute: Callable[[traced.Builder], Operand],
        values: Sequence[Value],
        view_of: Value | None = None,
    ) -> Value:
        """A value for an operation on these values that is lowered without the program."""
        with self.reading(what) as builder:
            operand = compute(builder)
            has_gradient = any(map(self.has_gradient, values))
            if has_gradient and not paddle.is_grad_enabled():
                operand = detached(builder, operand)
                has_gradient = False
        return self.value(operand, has_gradient=has_gradient, view_of=view_of)

    def captured(self, tensor: paddle.Tensor) -> Value:
        """The value for one of the model's tensors. Each run reads the tensor as it then is."""
        if id(tensor) in self._captured:
            return self._captured[id(tensor)]
        was_paused = self.is_paused
        self.is_paused = True
        try:
            with self.program.paused():
                result_type = tensor.shape, tensor.dtype
                (operand,) = self.builder.shared(
                    lambda: [tensor], [], [result_type], bounded=_is_bounded(tensor)
                )
            value = self.value(operand, has_gradient=not tensor.stop_gradient)
        finally:
            self.is_paused = was_paused
        self._records[_pir.identity(value)].storage.belongs_to_model = True
        self._captured[id(tensor)] = value
        return value

    def overwrite(self, target: Value, source: Value) -> None:
        """From now on `target` has the elements of `source`. Call it while reading."""
        record = self._records[_pir.identity(target)]
        new = self._records[_pir.identity(source)]
        if record.storage.belongs_to_model:
            self.stop("writes to one of the model's tensors")
        if record.has_gradient and not paddle.is_grad_enabled():
            self.stop("writes under no_grad to a tensor that has a gradient")
        record.storage.version += 1
        record.version = record.storage.version
        record.operand = new.operand
        record.has_gradient = new.has_gradient
        self._records[_pir.identity(source)] = record
        _pir.set_shape(target, _with_unknowns(record.operand.shape), like=source)
        _pir.set_stop_gradient(target, not record.has_gradient)

    def stop_gradient(self, value: Value) -> None:
        """Call it while reading."""
        record = self._records.get(_pir.identity(value))
        if record is not None and record.has_gradient:
            record.operand = detached(self.builder, record.operand)
            record.has_gradient = False

    def check_freezing(self, value: Value, stops: bool) -> None:
        """The model is about to set `stop_gradient`. Call it while reading."""
        record = self._records.get(_pir.identity(value))
        if record is None:
            return
        belongs_to_model = _pir.identity(value) in map(_pir.identity, self._captured.values())
        if belongs_to_model and stops != value.stop_gradient:
            self.stop("sets stop_gradient of one of the model's tensors")
        if record.is_frozen and not stops:
            self.stop("stops a tensor's gradient and then lets it pass again")
        record.is_frozen |= stops and record.has_gradient

    def _share_storage(self, record: _ValueRecord, base: Value) -> None:
        record.storage = self._records[_pir.identity(base)].storage
        record.version = record.storage.version

    def _read(self, operation: paddle.pir.Operation) -> None:
        """Lower one operation, and record an operand for each of its results."""
        name = operation.name().removeprefix("pd_op.")
        inputs = operation.operands_source()
        self.builder.place = f"{name.rstrip('_')} in {self.layer}"
        if name == "data" and _pir.identity(operation.result(0)) in self._records:
            return
        if name == "builtin.split" and self._records[_pir.identity(inputs[0])].operand is None:
            return

        # An optional input that was left out has the identity 0.
        operands = [self.operand(value) if _pir.identity(value) else None for value in inputs]
        has_gradient = any(self.has_gradient(value) for value in inputs if _pir.identity(value))
        lowered, is_in_place = self._lower(operation, name, operands)

        results = operation.results()
        for index, value in enumerate(results):
            if not _pir.identity(value):
                continue
            operand = lowered[index] if index < len(lowered) else None
            record = _ValueRecord(operand, has_gradient, source=name)
            self._record_result(value, record)
            if name in _VIEW_OPERATIONS:
                self._share_storage(record, inputs[0])
        if is_in_place:
            self.overwrite(inputs[0], results[0])

    def _lower(
        self, operation: paddle.pir.Operation, name: str, operands: list[Any]
    ) -> tuple[Sequence[object], bool]:
        """The operands for an operation's first results, and whether it writes to its first input."""
        # A program holds a list of tensors as one value. These three make such a list and take it apart.
        if name == "builtin.combine":
            return [operands], False
        if name == "builtin.split":
            return operands[0], False
        if name == "builtin.slice":
            return [operands[0][operation.attrs()["index"]]], False
        is_control_flow = "." in name or operation.num_regions()
        if is_control_flow:
            raise Unsupported

        is_in_place = name not in READERS and _pir.writes_to_operands(operation)
        if is_in_place:
            if not name.endswith("_") or len(operation.results()) != 1:
                raise Unsupported
            name = name.removesuffix("_")
        lowered = lower_operation(self.builder, _describe_operation(operation, name, operands))
        return _with_intermediates(operation, lowered), is_in_place

    def _record_result(self, value: Value, record: _ValueRecord) -> None:
        self._records[_pir.identity(value)] = record
        operand = record.operand
        if not isinstance(operand, Operand):
            return
        record.has_gradient &= _is_differentiable(operand)
        if value.stop_gradient:
            self.stop_gradient(value)
        shape = _with_unknowns(operand.shape)
        inferred = list(value.shape)
        if operand.dtype != value.dtype or _shapes_disagree(shape, inferred):
            raise Unsupported
        if shape != inferred:
            _pir.set_shape(value, shape, like=value)


def _describe_operation(
    operation: paddle.pir.Operation, name: str, operands: Sequence[object]
) -> PirOperation:
    attributes = operation.attrs()
    arguments = {key: attributes[key] for key in operation.get_attr_names()}
    arguments.update(zip(operation.get_input_names(), operands))
    results = []
    for value, is_intermediate in zip(operation.results(), operation.get_output_intermediate_status()):
        if is_intermediate:
            continue
        if _pir.identity(value) and value.is_dense_tensor_type():
            results.append(ResultType(tuple(value.shape), value.dtype))
        else:
            results.append(ResultType(None, None))
    return PirOperation(name, arguments, results)


def _with_intermediates(operation: paddle.pir.Operation, lowered: Sequence[object]) -> list[object]:
    """An item for each of the operation's results. It is None for those that only the backward pass reads."""
    remaining = list(lowered)
    results: list[object] = []
    for is_intermediate in operation.get_output_intermediate_status():
        if is_intermediate or not remaining:
            results.append(None)
        else:
            results.append(remaining.pop(0))
    return results


def _shapes_disagree(ours: Sequence[int], inferred: Sequence[int]) -> bool:
    """Whether a rule and Paddle give an axis different constant lengths."""
    if len(ours) != len(inferred):
        return False
    return any(one != other and -1 not in (one, other) for one, other in zip(ours, inferred))


def _is_differentiable(operand: Operand) -> bool:
    return category_of(operand.dtype) in ("float", "complex")


def _with_unknowns(shape: Sequence[Dim]) -> list[int]:
    return [-1 if isinstance(length, Expr) else int(length) for length in shape]


def _is_bounded(tensor: paddle.Tensor) -> bool:
    """A buffer may be a mask of logits. A parameter is taken to be finite."""
    if not (tensor.stop_gradient and tensor.is_floating_point() and tensor._is_initialized()):
        return True
    return bool(np.all(np.abs(tensor.astype("float32").numpy()) < _HUGE))
