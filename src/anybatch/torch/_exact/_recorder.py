"""Runs the model on one real sample, and records for each operation the steps that do it to a whole batch."""

import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, redispatch_function

from anybatch.torch._edits import version_of
from anybatch.torch._exact import _per_sample
from anybatch.torch._exact._nested import PLAIN, flatten, map_nested, refill, walk
from anybatch.torch._exact._per_sample import Site
from anybatch.torch._exact._proxies import Issued, Shell, Size, expose
from anybatch.torch._exact._rules import REWRITES, RULES, Call, attribute
from anybatch.torch._exact._state import SavedTensors
from anybatch.torch._exact._symbols import ONE, Expr, product
from anybatch.torch._exact._tape import Declined, Memory, Slot, Tape, Unsupported, Value


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SIZES = _names("shape size numel nelement __len__")
_TRAITS = _names(
    """dtype device layout ndim dim ndimension is_cuda is_cpu is_mps is_xpu is_xla is_meta is_nested is_sparse
    is_quantized is_mkldnn is_floating_point is_complex is_signed element_size itemsize get_device requires_grad
    result_type is_contiguous names has_names __repr__"""
)
_REFUSED = _names(
    """backward grad register_hook retain_grad requires_grad_ __set__ __deepcopy__ squeeze_ unsqueeze_ transpose_ t_
    resize_ resize_as_ set_ as_strided as_strided_ swapaxes_ swapdims_ detach_"""
)
_INTERNALS = _names("stride storage_offset data_ptr untyped_storage storage _base _version")
RANDOM = _names(
    """rand randn randint randperm rand_like randn_like randint_like bernoulli normal multinomial poisson
    bernoulli_ normal_ uniform_ exponential_ random_ geometric_ cauchy_ log_normal_ gumbel_softmax"""
)
_CONVERSIONS = _names("__int__ __index__ __float__ __complex__ __array__ numpy __dlpack__ __reduce_ex__")
_OPAQUE = _names("__format__ __array__ __dlpack__ __reduce_ex__ storage unique unique_consecutive")
_ASSIGNMENTS = _names("__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__")
_BATCH = type(ONE)
_SHAPED_BY_DATA = _names("nonzero argwhere unique unique_consecutive masked_select bincount")


class Recorder(TorchFunctionMode):
    def __init__(self, tape: Tape, known: dict[int, Tensor], lessons: set[Site]) -> None:
        super().__init__()
        self.tape = tape
        self.issued: Issued = []
        self.external: dict[Slot, Tensor] = {}
        self.reusable = True
        self.stateful = False
        """Whether samples affect each other through the model, so that only the whole of it can fall back."""
        self._known, self._lessons = known, lessons
        self._values: dict[int, Value] = {}
        self._modules: list[tuple[str, nn.Module]] = []
        self._example_is_loose = False
        """Whether code that the recorder cannot follow may have got hold of the example's values."""
        self._visits: Counter[tuple[str, str]] = Counter()
        self._paused = False
        self._thread = threading.get_ident()

    def run(self, model: nn.Module, modules: list[tuple[str, nn.Module]], args: Any, kwargs: Any) -> Any:
        """Record, and intercept the calls of submodules so that one of them can fall back alone.

        `_call_impl` is private. Were it ignored, the whole model would fall back instead.
        """
        self._modules = [("", model)]
        modules = [pair for pair in modules if pair[0] and "_call_impl" not in vars(pair[1])]
        for name, module in modules:
            vars(module)["_call_impl"] = partial(self._enter, name, module, module._call_impl)
        try:
            with self:
                return model(*args, **kwargs)
        finally:
            for _, module in modules:
                del vars(module)["_call_impl"]

    def give(self, slot: Slot, tensor: Tensor) -> None:
        """Declare an input that all samples share."""
        self._share(slot, tensor, Memory(0, external=True))

    def expose(self, leaf: Any) -> Any:
        """What the model gets for a result."""
        if not isinstance(leaf, Value):
            return expose(leaf, self.tape, self.issued)
        shell = Shell.around(leaf, self.tape)
        self.issued.append(ref(shell))
        return shell

    def lower(self, leaf: Any) -> Any:
        """What rules get for an argument."""
        if isinstance(leaf, Size):
            return leaf.formula
        if not isinstance(leaf, Tensor):
            return leaf
        if isinstance(leaf.grad_fn, torch.autograd.function.BackwardCFunction):
            self.tape.fail("calls a custom autograd function")
        value = leaf.value if isinstance(leaf, Shell) else self._values.get(id(leaf)) or self._adopt(leaf)
        if value.memory.outdated:
            self.tape.fail("overwrites a view of a ragged tensor and then reads the tensor")
        self.tape.repeatable &= not value.memory.random
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._paused:
            return func(*args, **(kwargs or {}))
        if func in REWRITES and self._varies(args, kwargs):
            with self:
                result = REWRITES[func](*args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        if isinstance(func, FunctionType) and func not in RULES and self._is_composite(func, args, kwargs):
            inline = partial(self._inline, func, types, args, kwargs or {})
            return self._attempt(inline, func, func.__name__, self._place(func.__name__), args, kwargs or {})
        with self.aside():
            return self._operation(func, args, kwargs or {})

    def _is_composite(self, function: FunctionType, args: Any, kwargs: Any) -> bool:
        """Whether to record the operations inside one of PyTorch's own Python functions, which has no rule."""
        name = function.__name__
        if name in _SIZES | _TRAITS | _REFUSED | _OPAQUE or not function.__module__.startswith("torch"):
            return False
        return self._varies(args, kwargs)

    def _varies(self, args: Any, kwargs: Any) -> bool:
        return any(
            isinstance(leaf, (Shell, Size))
            or (id(leaf) in self._values and not self._values[id(leaf)].shared)
            for leaf in flatten((args, kwargs))
        )

    def _inline(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        with self:
            return redispatch_function(function, types, args, kwargs)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Our own work: unrecorded, and with the version counters that inference mode lacks."""
        self._paused, grad = True, torch.is_grad_enabled()
        try:
            if torch.is_inference_mode_enabled():
                with torch.inference_mode(False), torch.set_grad_enabled(grad):
                    yield
            else:
                yield
        finally:
            self._paused = False

    def _adopt(self, tensor: Tensor) -> Value:
        slot = Slot()
        if id(tensor) in self._known or (tensor.requires_grad and tensor.is_leaf):
            self.external[slot] = tensor
        elif tensor.requires_grad or tensor.is_meta or self._example_is_loose:
            self.tape.fail("uses a tensor that was computed out of sight, by an extension or an earlier call")
        else:
            self.external[slot] = tensor
        # A tensor of unknown origin may be another one next time.
        self.reusable &= id(tensor) in self._known
        return self._share(slot, tensor, Memory(0, external=True))

    def _share(self, slot: Slot, tensor: Tensor, memory: Memory) -> Value:
        value = self._values[id(tensor)] = Value(slot, tuple(tensor.shape), 0, memory, tensor)
        value.shared = True
        return value

    def _site(self, name: str) -> Site:
        place = (self._modules[-1][0], name)
        self._visits[place] += 1
        return (*place, self._visits[place])

    def _place(self, name: str) -> str:
        return f"{name} in {self._modules[-1][0]!r}" if self._modules[-1][0] else name

    def _rehearse(self, function: Any, arguments: Any, operands: list[Value]) -> tuple[Any, list[Value]]:
        """Run on the example. Returns the result, and the operands that were overwritten."""
        tape = self.tape
        args, kwargs = map_nested(
            lambda x: x.example if isinstance(x, Value) else tape.example(x) if isinstance(x, Expr) else x,
            arguments,
        )
        before = [version_of(value.example) for value in operands]
        result = function(*args, **kwargs)
        written = [value for value, old in zip(operands, before) if version_of(value.example) != old]
        tape.overwritten += [value.memory for value in written]
        # Views share one counter. An operation writes to its first operand, or to `out`.
        if len(written) > 1 and not isinstance(function, nn.Module):
            out = [leaf for leaf in flatten(arguments[1].get("out")) if isinstance(leaf, Value)]
            written = [v for v in written if v in (out or written[:1]) or v.memory is not written[0].memory]
        return result, list(dict.fromkeys(written))

    def _operation(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tape, name = self.tape, getattr(function, "__name__", str(function))
        if name == "__get__":
            name = getattr(function.__self__, "__name__", None) or function.__self__.fget.__name__
            function = attribute(name)
        arguments = map_nested(self.lower, (args, kwargs))
        leaves = flatten(arguments)
        operands = [leaf for leaf in leaves if isinstance(leaf, Value)]
        varies = any(not value.shared for value in operands) or any(isinstance(x, Expr) for x in leaves)
        if (name in _REFUSED and (varies or name != "as_strided")) or (varies and name in _INTERNALS):
            tape.fail(f"uses {name}")
        if varies and name in _CONVERSIONS:
            tape.fail("needs a sample's values in Python")
        if varies and name in _SIZES:
            return self._size(name, operands[0], *args[1:], **kwargs)
        if name in _TRAITS or name in _SIZES or (name == "type" and len(leaves) == 1):
            return self._rehearse(function, arguments, [])[0]
        if operands and _is_in_place(name) and operands[0].memory.external:
            self._update(operands[0])
        if not varies and (name not in RANDOM or self._draws_once(name, leaves, operands)):
            return self._shared(function, name, arguments, operands)
        tape.repeatable &= name not in RANDOM
        try:
            results, example = self._batched(function, name, arguments, operands)
        except Exception as error:
            # The model may catch this, and go on in a way that other samples would not.
            tape.failure = tape.failure or f"raises {type(error).__name__} in {name}: {error}"
            raise
        return self._deliver(results, example, arguments, (args, kwargs))

    def _draws_once(self, name: str, leaves: list[Any], operands: list[Value]) -> bool:
        """Whether random numbers are the same for all samples: a single one, or those written into the model."""
        if name.endswith("_"):
            return operands[0].memory.external
        return name in ("rand", "randn") and all(
            type(n) is not _BATCH and not (type(n) is int and n > 1) for n in leaves
        )

    def _size(self, name: str, value: Value, dim: Any = None) -> Any:
        if name in ("numel", "nelement"):
            return self.expose(product(value.shape))
        if name == "__len__" or dim is not None:
            return self.expose(value.shape[dim or 0])
        return torch.Size([self.expose(size) for size in value.shape])

    def _shared(self, function: Any, name: str, arguments: Any, operands: list[Value]) -> Any:
        """An operation on weights or constants. It is replayed as it is."""
        tape = self.tape
        example, written = self._rehearse(function, arguments, operands)
        random = name in RANDOM or "dropout" in name
        constant = not random and all(value.memory.constant for value in operands)
        constant &= all(isinstance(leaf, (Value, *PLAIN)) for leaf in flatten(arguments))
        tensors = [(index, x) for index, x in enumerate(flatten(example)) if isinstance(x, Tensor)]
        if name in _SHAPED_BY_DATA or not (tensors or written or example is None or name in _INTERNALS):
            # Python now holds what a weight or a buffer is today.
            self.reusable &= constant
        if not (tensors or written):
            return example
        for value in written:
            if not value.memory.faithful:
                tape.fail("overwrites a tensor of which samples have taken slices")
            if value.memory.external:
                self._update(value)
            value.memory.constant &= constant
            value.memory.random |= random
        args, kwargs = map_nested(tape.weight, arguments)
        slot = tape.emit(function, *args, **kwargs)
        if any(len(path) > 1 or isinstance(example, dict) for path, _ in walk(example)):
            slot = tape.emit(flatten, slot)
        for index, tensor in tensors:
            if id(tensor) not in self._values:
                part = slot if tensor is example else tape.emit(operator.getitem, slot, index)
                if any(not v.memory.constant and not v.dtype.is_floating_point for v in operands):
                    # Indices, masks and counts that change in place may change the shape of the result.
                    self.reusable &= (site := self._site(name)) not in self._lessons
                    tape.emit(_per_sample.expect_shape, part, tuple(tensor.shape), site)
                base = _base_of(tensor, operands)
                self._share(
                    part,
                    tensor,
                    base.memory if base else Memory(len(tape.steps), constant=constant, random=random),
                )
        return example

    def _update(self, value: Value) -> None:
        """Allow a write to a tensor of the model only if it is meant to change once a batch."""
        module = self._modules[-1][1]
        if not (value.example is getattr(module, "num_batches_tracked", None) or _is_pytorchs(module)):
            self.stateful = True
            self.tape.fail("changes its own tensors on every call")

    def _batched(
        self, function: Any, name: str, arguments: Any, operands: list[Value]
    ) -> tuple[list[Any], Any]:
        tape, rule = self.tape, RULES.get(function)
        example, written = self._rehearse((rule and rule.rehearse) or function, arguments, operands)
        for value in written:
            self._prepare_write(value)
        if name in ("__bool__", "is_nonzero"):
            if (site := self._site(name)) in self._lessons:
                tape.fail("branches on the values of a sample")
            single = tape.fixed(operands[0], range(operands[0].rank))
            tape.emit(_per_sample.expect, tape.tensor(single, 1), example, site, host=True)
            return [example], example
        mark = tape.mark()
        if rule is not None and arguments[1].get("out") is None:
            try:
                options = {key: option for key, option in arguments[1].items() if key != "out"}
                call = Call(tape, function, name, example, bool(written), self._modules[-1][1])
                results = flatten(rule(call, arguments[0], options))
                tape.require(self._agrees(results, flatten(example)))
                return results, example
            except Declined:
                tape.rewind(mark)
        if not written:
            try:
                return _per_sample.record_vectorised(tape, function, arguments, example), example
            except Declined:
                tape.rewind(mark)
        site = self._site(name)
        tape.notes.append(f"{self._place(name)} has no rule{' for these arguments' if rule else ''}")
        tape.repeatable &= "dropout" not in name
        return self._per_sample(function, arguments, example, written, site), example

    def _prepare_write(self, value: Value) -> None:
        if value.shared:
            self.issued.append(ref(value.example))
            self._example_is_loose = True
        self.stateful |= value.memory.external
        self.tape.prepare_write(value)

    def _per_sample(self, function: Any, arguments: Any, example: Any, written: Any, site: Site) -> list[Any]:
        return _per_sample.record_per_sample(
            self.tape, function, arguments, example, written, site, self._lessons
        )

    def _agrees(self, results: list[Any], examples: list[Any]) -> bool:
        """Whether a rule's formulas give the shapes that the example really has."""
        return len(results) == len(examples) and all(
            tuple(map(self.tape.example, result.shape)) == example.shape
            if isinstance(result, Value)
            else result is example or isinstance(result, Expr)
            for result, example in zip(results, examples)
        )

    def _deliver(self, results: list[Any], example: Any, arguments: Any, original: Any) -> Any:
        given = {id(low): high for low, high in zip(flatten(arguments), flatten(original))}
        operands = [leaf for leaf in flatten(arguments) if isinstance(leaf, Value)]
        exposed = []
        for result, tensor in zip(results, flatten(example)):
            if isinstance(result, Value) and id(result) in given:
                exposed.append(given[id(result)])
                continue
            if isinstance(result, Value):
                result.example = tensor
                if not all(self.tape.at_least(result.shape[axis], 1) for axis in result.ragged()):
                    self.tape.fail("makes an empty tensor")
                base = _base_of(tensor, operands)
                if base is not None and base.memory is not result.memory:
                    result.memory, result.zeroed_at, base.memory.faithful = base.memory, -1, False
            exposed.append(self.expose(result))
        return refill(example, exposed)

    def _enter(
        self, name: str, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._paused or threading.get_ident() != self._thread:
            return call(*args, **kwargs)

        def inside() -> Any:
            self._modules.append((name, module))
            try:
                return call(*args, **kwargs)
            finally:
                self._modules.pop()

        return self._attempt(inside, module, name, f"{name!r} ({type(module).__name__})", args, kwargs)

    def _attempt(
        self, record: Callable[[], Any], function: Any, name: str, label: str, args: Any, kwargs: Any
    ) -> Any:
        """Record the operations inside a module or a function. If that fails, it runs per sample as one step."""
        tape = self.tape
        if tape.failure:
            tape.fail(tape.failure)
        with self.aside():
            arguments = map_nested(self.lower, (args, kwargs))
        mark, shared = tape.mark(), len(self._values)
        try:
            output = record()
            with self.aside():
                map_nested(self.lower, output)
            if tape.failure is None:
                return output
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            tape.failure = tape.failure or f"raises {type(error).__name__}: {error}"
        # What was done to older tensors cannot be taken back, so the caller falls back instead.
        older = any(memory.born <= mark[0] and not memory.external for memory in tape.overwritten[mark[3] :])
        if (
            older
            or self.stateful
            or not all(isinstance(x, (Value, Expr, *PLAIN)) for x in flatten(arguments))
        ):
            raise Unsupported(tape.failure)
        reason, tape.failure = tape.failure, None
        tape.rewind(mark)
        self._values = dict(list(self._values.items())[:shared])
        tape.notes.append(f"{label} {reason}")
        with self.aside():
            try:
                operands = [leaf for leaf in flatten(arguments) if isinstance(leaf, Value)]
                self._example_is_loose |= isinstance(function, nn.Module)
                saved = SavedTensors(_own_state(function))
                try:
                    example, written = self._rehearse(function, arguments, operands)
                finally:
                    self.stateful |= saved.restore()
                tape.require(not self.stateful)
                for value in written:
                    self._prepare_write(value)
                results = self._per_sample(function, arguments, example, written, self._site(name))
                return self._deliver(results, example, arguments, (args, kwargs))
            except Exception:
                tape.failure = reason
                raise


def _is_in_place(name: str) -> bool:
    return name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))


def _is_pytorchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def _own_state(function: Any) -> list[Tensor]:
    """The tensors of a module through which one sample could affect the next, other than running statistics."""
    modules = function.modules() if isinstance(function, nn.Module) else ()
    return [x for m in modules if not _is_pytorchs(m) for x in (*m.parameters(False), *m.buffers(False))]


def _base_of(tensor: Tensor, operands: list[Value]) -> Value | None:
    def address(x: Tensor) -> int:
        return x.untyped_storage().data_ptr() if x.layout == torch.strided else 0

    return next((value for value in operands if address(value.example) == address(tensor) != 0), None)
