"""Sees every call that the model makes to PyTorch, and sends it the right way.

no stand-in among the arguments      it runs at once              `_shared`
a rewrite, or PyTorch's own Python   its operations are read      `_operations`
a rule                               it waits in the graph        `_by_rule`
no rule, or Python needs values      it runs on each sample       `_no_rule`
it needs a real tensor               the module runs plainly      `_escapes`
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anybatch._exact import product
from anybatch.torch._exact import _choices
from anybatch.torch._exact._aliases import Alias, alias_of, read, rebind
from anybatch.torch._exact._backend import traits_of
from anybatch.torch._exact._batch_norm import Sites
from anybatch.torch._exact._by_rule import ByRule
from anybatch.torch._exact._carried import CARRIED, carried_over, is_carried
from anybatch.torch._exact._escapes import Escapes
from anybatch.torch._exact._functions import About, Role, about
from anybatch.torch._exact._internals import body_of
from anybatch.torch._exact._nested import map_nested
from anybatch.torch._exact._no_rule import read_values, run_on_empty, run_on_one_sample
from anybatch.torch._exact._operations import REWRITES, RULES
from anybatch.torch._exact._request import Request
from anybatch.torch._exact._scripts import Script
from anybatch.torch._exact._shared import SharedTensors, is_batch_count
from anybatch.torch._exact._size_stand_ins import expose
from anybatch.torch._exact._trace import Trace, apart

_WRITES_SHARED = "writes a sample's values into a tensor that all share"


class Reader(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        self.shared, self.sites = SharedTensors(trace), Sites(trace)
        self.escapes = Escapes(trace, self.shared)
        self._by_rule = ByRule(trace, self.shared, self.sites)
        self.carried: dict[int, tuple[Tensor, Tensor]] = {}
        """By identity, the batches that earlier calls have left, each with its stand-in."""
        self._inlining: Any = None
        self._script: Script | None = None
        trace.reader, trace.on_dispatch = self, self.escapes.on_dispatch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace, kwargs = self.trace, kwargs or {}
        if trace.paused:
            return func(*args, **kwargs)
        if trace.stopped is not None:
            with trace.pausing():
                return self._clean_up(Request(about(func), args, kwargs, trace), trace.stopped)
        trace.paused = True
        script, self._script = self._script, None
        try:
            if script is None:
                return self._read(about(func), args, kwargs)
            arguments = script.describe((args, kwargs))
            result = self._read(about(func), args, kwargs)
            script.add(about(func), arguments, result)
            return result
        finally:
            trace.paused, self._script = False, script

    @contextmanager
    def writing_down(self, script: Script | None) -> Iterator[None]:
        """Add the model's own calls to a script, but not those that they come down to."""
        outer, self._script = self._script, script
        try:
            yield
        finally:
            self._script = outer

    def spoil_script(self) -> None:
        if self._script is not None:
            self._script.is_complete = False

    def _clean_up(self, request: Request, stopped: Exception) -> Any:
        """A stopped run computes nothing more for its samples, but the blocks that it leaves must end.

        The exit of `no_grad()` comes here, as does a `finally` clause that restores a weight.
        """
        if not request.varies:
            # What waits may be the very thing that failed.
            with suppress(Exception):
                self.shared.before(request, request.tensors)
        elif request.about.role is not Role.TELLS_TRAIT:
            raise stopped
        return request.about.function(*request.args, **request.kwargs)

    def _read(self, function: About, args: Any, kwargs: dict[str, Any]) -> Any:
        trace = self.trace
        if function.role is Role.TELLS_TRAIT or (function.name == "type" and len(args) + len(kwargs) == 1):
            return function.function(*args, **kwargs)
        if function.role is Role.TELLS_SPEC and args and isinstance(args[0], Tensor):
            alias = alias_of(self._own_rows(args[0]) if CARRIED else args[0], trace)
            if alias is None:
                return function.function(*args, **kwargs)
            return self._tell(function.name, alias, *args[1:], **kwargs)
        request = Request(function, args, kwargs, trace)
        if CARRIED and any(map(is_carried, request.tensors)):
            args, kwargs = map_nested(self._own_rows, (args, kwargs))
            request = Request(function, args, kwargs, trace)
        if (
            trace.has_batch_norm
            and function.function is not F.batch_norm
            and self.sites.has_moved(request.tensors)
        ):
            trace.stop(apart("reads running statistics in code that runs again for some samples"))
        if not request.varies and not self._is_per_sample(request):
            return self._run_shared(request)
        try:
            return self._run(request)
        except Exception as error:
            # The model may catch this, and go on in a way that other samples would not.
            trace.stop(error)

    def _tell(self, name: str, alias: Alias, dim: Any = None, memory_format: Any = None) -> Any:
        trace, spec = self.trace, alias.variable.spec
        if name in ("ndim", "dim", "ndimension"):
            return len(spec.shape)
        if name == "requires_grad":
            return traits_of(read(alias).spec).requires_grad
        if name == "is_contiguous":
            is_known = traits_of(spec).contiguous and memory_format in (None, torch.contiguous_format)
            if not is_known:
                trace.give_up(
                    "asks how a tensor lies in memory", since=alias.storage.born, needs_strides=True
                )
            return is_known
        if name in ("numel", "nelement"):
            return expose(product(spec.shape), trace)
        if name == "__len__" and not spec.shape:
            raise TypeError("len() of a 0-d tensor")
        if name == "__len__" or dim is not None:
            return expose(spec.shape[dim or 0], trace)
        return torch.Size([expose(length, trace) for length in spec.shape])

    def _is_per_sample(self, request: Request) -> bool:
        """Whether an operation without stand-ins is still each sample's own: noise, BatchNorm, the batch axis."""
        function = request.about
        if function.role is Role.IS_DISPATCHED:
            return False
        if function.function is F.batch_norm:
            return self._by_rule.batch_statistics(request) is not None
        if function.is_noise or function.drops_out:
            return not (request.writes_first and self.shared.is_older_than_the_call(request.tensors[0]))
        return request.has_batch and function.takes_a_shape and not request.kwargs.get("requires_grad")

    def _run_shared(self, request: Request) -> Any:
        trace, function = self.trace, request.about
        counts_a_batch = function.in_place and request.tensors and is_batch_count(request.tensors[0], trace)
        if counts_a_batch and self.sites.was_counted():
            return request.tensors[0]
        trace.has_custom_backward |= function.name == "register_hook"
        if function.is_noise:
            with trace.drawing():
                return self.shared.run(request)
        return self.shared.run(request)

    def _run(self, request: Request) -> Any:
        function, trace = request.about, self.trace
        self.escapes.look_for_custom_functions(request.tensors)
        if function.role is not Role.COMPUTES:
            return self._run_special(request)
        if request.kwargs.get("out") is not None:
            return self._write_out(request)
        if function.name == "requires_grad_":
            return self._by_rule.require_grad(*request.args, **request.kwargs)
        if function.is_noise and _choices.is_single_draw(request):
            return self._by_rule.draw_single(request)
        if request.writes_first and request.tensors and alias_of(request.tensors[0], trace) is None:
            target = request.tensors[0]
            if not self.shared.make_per_sample(target):
                trace.isolate(self.shared.born(target), _WRITES_SHARED)
                return run_on_one_sample(request, trace, self.shared)
            request = Request(function, request.args, request.kwargs, trace)
        if request.has_empty and not function.takes_empty:
            # PyTorch's functions differ in what they check and return for no elements, and no work is at stake.
            return run_on_empty(request, trace, self.shared)
        result = self._as_other_operations(request)
        return self._by_rule.run(request) if result is NotImplemented else result

    def _run_special(self, request: Request) -> Any:
        function = request.about
        if function.role in (Role.READS_VALUES, Role.EXPORTS):
            _choices.choose_once([self.shared.variable(tensor) for tensor in request.tensors], self.trace)
            return read_values(request, self.trace, self.shared)
        if function.role is Role.RESHAPES_IN_PLACE:
            return self._reshape_in_place(request)
        if function.name == "__set__" and alias_of(request.args[0], self.trace) is None:
            self.trace.isolate(self.shared.born(request.args[0]), _WRITES_SHARED)
            return run_on_one_sample(request, self.trace, self.shared)
        if function.role is not Role.IS_DISPATCHED:
            return self.escapes.needs_real_tensor(request)
        if RULES.get(function.function) is not None:
            return self._by_rule.run(request)
        return self.escapes.on_dispatch(function.function, (), request.args, request.kwargs)

    def _as_other_operations(self, request: Request) -> Any:
        function, inlining = request.about.function, self._inlining
        self._inlining = None
        rewrite = REWRITES.get(function)
        if rewrite is not None and len(request.tensors) >= rewrite.tensors:
            with self.trace.as_model_code():
                result = rewrite.apply(*request.args, **request.kwargs)
            if result is not NotImplemented:
                return result
        # A function whose check for overrides is out of reach comes straight back, and then counts as one step.
        if request.about.is_composite and function is not inlining and RULES.get(function) is None:
            self._inlining = function
            with self.trace.as_model_code():
                result = body_of(function)(*request.args, **request.kwargs)
            self._inlining = None
            return result
        return NotImplemented

    def _reshape_in_place(self, request: Request) -> Tensor:
        tensor: Tensor = request.args[0]
        with self.trace.as_model_code():
            view = getattr(tensor, request.about.name[:-1])(*request.args[1:], **request.kwargs)
        rebind(tensor, view)
        return tensor

    def _write_out(self, request: Request) -> Tensor:
        options = dict(request.kwargs)
        out = options.pop("out")
        with self.trace.as_model_code():
            result = request.about.function(*request.args, **options)
            if not isinstance(out, Tensor) or out.shape != result.shape or out.dtype != result.dtype:
                self.trace.fail(f"lets {request.about.name} choose the shape or type of `out`")
            return out.copy_(result)

    def _own_rows(self, leaf: Any) -> Any:
        """A stand-in for a batch that an earlier call has left. Anything else stays as it is."""
        if not is_carried(leaf):
            return leaf
        if id(leaf) not in self.carried:
            self.carried[id(leaf)] = leaf, carried_over(leaf, self.trace)
        return self.carried[id(leaf)][1]
