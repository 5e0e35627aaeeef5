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

from anybatch._exact import Declined, Expr, traced
from anybatch.paddle._exact import _callers, _pir
from anybatch.paddle._exact._arrays import category_of
from anybatch.paddle._exact._operations import READERS, Operation, OutOfBounds, Result, detached, read

Operand = traced.Operand
Value = _pir.Value

_VIEWS = """as_strided diagonal expand flatten memcpy reshape share_data_ slice split split_with_num
    squeeze strided_slice tensor_unfold transpose unbind unsqueeze view_dtype view_shape"""


@dataclass(eq=False)
class _Memory:
    """What a tensor and its views would share in a plain call."""

    is_the_models: bool = False
    version: int = 0


@dataclass
class _Entry:
    operand: Any
    """A list for a list of tensors. None for a result that no rule has given."""
    has_gradient: bool = False
    memory: _Memory = field(default_factory=_Memory)
    version: int = 0
    source: str = ""
    """The operation that made it."""
    is_frozen: bool = False
    """Whether the model has stopped its gradient."""


class Recorder:
    """One trace. After an error it raises again at every use, in case the model swallows the error."""

    def __init__(self, builder: traced.Builder) -> None:
        self.builder = builder
        self.program = _pir.Program()
        self.is_paused = False
        self.layer = "the model"
        """What messages call the layer that is running."""
        self._error: Exception | None = None
        self._entries: dict[int, _Entry] = {}
        self._captured: dict[int, Any] = {}
        self._has_gradients = paddle.is_grad_enabled()
        # On a CPU, `auto_cast` does nothing in a plain call, but would in a program.
        self._ignores_autocast = _pir.autocast_settings() is None and paddle.get_device() == "cpu"

    def stop(self, reason: str) -> NoReturn:
        """Give up, because the running layer does this."""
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

    def on_operand(self, operand: Any) -> Any:
        """Paddle calls this from C++ for each operand, where it cannot handle an error."""
        try:
            if type(operand) is Value:
                self.program.outlive(operand)
            self.catch_up()
            if _callers.may_pass_out():
                self.stop("passes the argument out=")
        except Exception as error:
            self._error = error
        return self.captured(operand) if issubclass(type(operand), paddle.Tensor) else operand

    def operand(self, value: Any) -> Any:
        entry = self._entries.get(_pir.identity(value))
        if entry is None or entry.operand is None:
            self.stop(
                f"reads a result of {entry.source if entry else 'an operation'} for which there is no rule"
            )
        if entry.version != entry.memory.version:
            self.stop("writes to a tensor and then reads another view of it")
        return entry.operand

    def has_gradient(self, value: Any) -> bool:
        return self._entries[_pir.identity(value)].has_gradient

    def value(self, operand: Operand, *, has_gradient: bool = False, view_of: Any = None) -> Any:
        """A new value of the program that stands for an operand."""
        value = self.program.placeholder(_with_unknowns(operand.shape), operand.dtype)
        has_gradient = (
            has_gradient and self._has_gradients and category_of(operand.dtype) in ("float", "complex")
        )
        entry = self._entries[_pir.identity(value)] = _Entry(operand, has_gradient)
        if view_of is not None:
            self._share_memory(entry, view_of)
        _pir.set_stop_gradient(value, not has_gradient)
        return value

    def computed(
        self,
        what: str,
        compute: Callable[[traced.Builder], Operand],
        values: Sequence[Any],
        view_of: Any = None,
    ) -> Any:
        """A value for an operation on these values that is lowered without the program."""
        with self.reading(what) as builder:
            operand = compute(builder)
            has_gradient = any(map(self.has_gradient, values))
            if has_gradient and not paddle.is_grad_enabled():
                operand, has_gradient = detached(builder, operand), False
        return self.value(operand, has_gradient=has_gradient, view_of=view_of)

    def captured(self, tensor: Any) -> Any:
        """The value for one of the model's tensors. Each run reads the tensor as it then is."""
        if id(tensor) not in self._captured:
            was_paused, self.is_paused = self.is_paused, True
            try:
                with self.program.paused():
                    form = tensor.shape, tensor.dtype
                    (operand,) = self.builder.shared(
                        lambda: [tensor], [], [form], bounded=_is_bounded(tensor)
                    )
                value = self.value(operand, has_gradient=not tensor.stop_gradient)
            finally:
                self.is_paused = was_paused
            self._entries[_pir.identity(value)].memory.is_the_models = True
            self._captured[id(tensor)] = value
        return self._captured[id(tensor)]

    def overwrite(self, target: Any, source: Any) -> None:
        """From now on `target` has the elements of `source`. Call it while reading."""
        entry, new = self._entries[_pir.identity(target)], self._entries[_pir.identity(source)]
        if entry.memory.is_the_models:
            self.stop("writes to one of the model's tensors")
        if entry.has_gradient and not paddle.is_grad_enabled():
            self.stop("writes under no_grad to a tensor that has a gradient")
        entry.memory.version += 1
        entry.operand, entry.has_gradient, entry.version = new.operand, new.has_gradient, entry.memory.version
        self._entries[_pir.identity(source)] = entry
        _pir.set_shape(target, _with_unknowns(entry.operand.shape), like=source)
        _pir.set_stop_gradient(target, not entry.has_gradient)

    def stop_gradient(self, value: Any) -> None:
        """Call it while reading."""
        entry = self._entries.get(_pir.identity(value))
        if entry is not None and entry.has_gradient:
            entry.operand, entry.has_gradient = detached(self.builder, entry.operand), False

    def check_freezing(self, value: Any, stops: bool) -> None:
        """The model is about to set `stop_gradient`. Call it while reading."""
        entry = self._entries.get(_pir.identity(value))
        if entry is None:
            return
        is_the_models = _pir.identity(value) in map(_pir.identity, self._captured.values())
        if is_the_models and stops != value.stop_gradient:
            self.stop("sets stop_gradient of one of the model's tensors")
        if entry.is_frozen and not stops:
            self.stop("stops a tensor's gradient and then lets it pass again")
        entry.is_frozen |= stops and entry.has_gradient

    def _share_memory(self, entry: _Entry, base: Any) -> None:
        entry.memory = self._entries[_pir.identity(base)].memory
        entry.version = entry.memory.version

    def _read(self, operation: Any) -> None:
        name, values = operation.name().removeprefix("pd_op."), operation.operands_source()
        self.builder.place = f"{name.rstrip('_')} in {self.layer}"
        if name == "data" and _pir.identity(operation.result(0)) in self._entries:
            return
        if name == "builtin.split" and self._entries[_pir.identity(values[0])].operand is None:
            return
        present = [value for value in values if _pir.identity(value)]
        operands: list[Any] = [self.operand(value) if _pir.identity(value) else None for value in values]
        has_gradient = any(map(self.has_gradient, present))
        results = operation.results()
        writes = False
        if name == "builtin.combine":
            found: Sequence[Any] = [operands]
        elif name == "builtin.split":
            found = operands[0]
        elif name == "builtin.slice":
            found = [operands[0][operation.attrs()["index"]]]
        elif "." in name or operation.num_regions():
            raise Declined
        else:
            writes = name not in READERS and _pir.writes_to_operands(operation)
            if writes and not (name.endswith("_") and len(results) == 1):
                raise Declined
            found = read(
                self.builder, _described(operation, name.removesuffix("_") if writes else name, operands)
            )
            found = _with_intermediates(operation, found)

        for index, value in enumerate(results):
            operand = found[index] if index < len(found) else None
            if _pir.identity(value):
                self._keep(value, _Entry(operand, has_gradient, source=name))
                if name in _VIEWS.split() or name in ("builtin.split", "builtin.slice"):
                    self._share_memory(self._entries[_pir.identity(value)], values[0])
        if writes:
            self.overwrite(values[0], results[0])

    def _keep(self, value: Any, entry: _Entry) -> None:
        self._entries[_pir.identity(value)] = entry
        operand = entry.operand
        if not isinstance(operand, Operand):
            return
        entry.has_gradient &= category_of(operand.dtype) in ("float", "complex")
        if value.stop_gradient:
            self.stop_gradient(value)
        shape, inferred = _with_unknowns(operand.shape), list(value.shape)
        disagree = [own != other and -1 not in (own, other) for own, other in zip(shape, inferred)]
        if operand.dtype != value.dtype or (len(shape) == len(inferred) and any(disagree)):
            raise Declined
        if shape != inferred:
            _pir.set_shape(value, shape, like=value)


def _described(operation: Any, name: str, operands: Sequence[Any]) -> Operation:
    attributes = operation.attrs()
    arguments = {own: attributes[own] for own in operation.get_attr_names()}
    arguments.update(zip(operation.get_input_names(), operands))
    results = []
    for value, is_intermediate in zip(operation.results(), operation.get_output_intermediate_status()):
        if is_intermediate:
            continue
        if _pir.identity(value) and value.is_dense_tensor_type():
            results.append(Result(tuple(value.shape), value.dtype))
        else:
            results.append(Result(None, None))
    return Operation(name, arguments, results)


def _with_intermediates(operation: Any, found: Sequence[Any]) -> list[Any]:
    """An entry for each of the operation's results."""
    waiting = iter(found)
    return [None if own else next(waiting, None) for own in operation.get_output_intermediate_status()]


def _with_unknowns(shape: Sequence[Any]) -> list[int]:
    return [-1 if isinstance(length, Expr) else int(length) for length in shape]


def _is_bounded(tensor: Any) -> bool:
    """A buffer may be a mask of logits. A parameter is taken to be finite."""
    if not (tensor.stop_gradient and tensor.is_floating_point() and tensor._is_initialized()):
        return True
    return bool(np.all(np.abs(tensor.astype("float32").numpy()) < 1e30))
