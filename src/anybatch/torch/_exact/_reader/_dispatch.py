"""Intercepts every call that the model makes to PyTorch, and decides how to handle it.

    the call                                      what happens                       where
    asks for a dtype, device or shape             it is answered from the spec       here
    has no stand-in among its arguments           it runs at once                    `_shared`
    has a rewrite, or is PyTorch's own Python     the calls inside it are read       here
    has a rule                                    it joins the graph                 `_by_rule`
    has no rule, or hands values to Python        it runs for each sample            `_no_rule`
    needs a real tensor                           its module falls back              `_real_tensors`

This code runs for every operation of the model, so an extra function call here is a measurable cost.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anybatch._core import Tree
from anybatch._exact import product
from anybatch.torch._exact._internals import without_override_checks
from anybatch.torch._exact._nested import map_nested
from anybatch.torch._exact._operations import REWRITES, RULES
from anybatch.torch._exact._reader._batch_norm import SyncPoints
from anybatch.torch._exact._reader._by_rule import RuleApplier
from anybatch.torch._exact._reader._function_info import FunctionInfo, FunctionRole, function_info
from anybatch.torch._exact._reader._intercepted import InterceptedCall
from anybatch.torch._exact._reader._no_rule import read_values, run_on_empty, run_on_one_sample
from anybatch.torch._exact._reader._real_tensors import RealTensorFallback
from anybatch.torch._exact._reader._recording import Recording
from anybatch.torch._exact._reader._scalar_draws import is_scalar_draw, share_scalar_draws
from anybatch.torch._exact._reader._shared import SharedTensors, is_batch_count
from anybatch.torch._exact._stand_ins import (
    CARRIED,
    Alias,
    alias_of,
    carried_stand_in,
    is_carried,
    read_variable,
    rebind,
    wrap_size,
)
from anybatch.torch._exact._tensor_traits import traits_of
from anybatch.torch._exact._tracing import TorchTrace, batch_norm_error

_WRITES_SHARED = "writes a sample's values into a tensor that all share"


class TorchReader(TorchFunctionMode):
    """While it is active and the trace is not paused, PyTorch calls on stand-ins are deferred, not run."""

    def __init__(self, trace: TorchTrace) -> None:
        super().__init__()
        self.trace = trace
        self.shared = SharedTensors(trace)
        self.sync_points = SyncPoints(trace)
        self.real_tensor_fallback = RealTensorFallback(trace, self.shared)
        self._rule_applier = RuleApplier(trace, self.shared, self.sync_points)
        self.carried: dict[int, tuple[Tensor, Tensor]] = {}
        """By id, the batches that earlier calls have left in the model, each with its stand-in."""
        self._inlining: Callable[..., Tree] | None = None
        """The Python function of PyTorch's whose body has just been entered."""
        self._recording: Recording | None = None
        trace.reader = self
        trace.on_dispatch = self.real_tensor_fallback.on_dispatch

    def __torch_function__(
        self,
        func: Callable[..., Tree],
        types: Sequence[type],
        args: tuple[Tree, ...] = (),
        kwargs: dict[str, Tree] | None = None,
    ) -> Tree:
        trace, kwargs = self.trace, kwargs or {}
        if trace.paused:
            return func(*args, **kwargs)
        if trace.stopped is not None:
            with trace.pausing():
                return self._run_after_stop(
                    InterceptedCall(function_info(func), args, kwargs, trace), trace.stopped
                )
        trace.paused = True
        # The calls that this one decomposes into come back here, and must not be recorded as well.
        recording = self._recording
        self._recording = None
        try:
            if recording is None:
                return self._read(function_info(func), args, kwargs)
            arguments = recording.describe((args, kwargs))
            result = self._read(function_info(func), args, kwargs)
            recording.add(function_info(func), arguments, result)
            return result
        finally:
            trace.paused = False
            self._recording = recording

    @contextmanager
    def recording_into(self, recording: Recording | None) -> Iterator[None]:
        """Record the model's own calls, but not the calls that those decompose into."""
        outer = self._recording
        self._recording = recording
        try:
            yield
        finally:
            self._recording = outer

    def invalidate_recording(self) -> None:
        if self._recording is not None:
            self._recording.is_complete = False

    def _run_after_stop(self, call: InterceptedCall, stopped: Exception) -> Tree:
        """A stopped run computes nothing more for its samples, but the blocks that it leaves must end.

        The exit of `no_grad()` comes here, as does a `finally` clause that restores a weight.
        """
        if not call.has_stand_ins:
            # Computing the deferred operations may be what failed, and would fail again.
            with suppress(Exception):
                self.shared.prepare_for(call, call.tensors)
        elif call.info.role is not FunctionRole.READS_METADATA:
            raise stopped
        return call.info.function(*call.args, **call.kwargs)

    def _read(self, info: FunctionInfo, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> Tree:
        trace = self.trace
        if info.role is FunctionRole.READS_METADATA or (info.name == "type" and len(args) + len(kwargs) == 1):
            return info.function(*args, **kwargs)
        if info.role is FunctionRole.READS_SHAPE and args and isinstance(args[0], Tensor):
            tensor = self._stand_in_if_carried(args[0]) if CARRIED else args[0]
            alias = alias_of(tensor, trace)
            if alias is None:
                return info.function(*args, **kwargs)
            return self._read_shape(info.name, alias, *args[1:], **kwargs)
        call = InterceptedCall(info, args, kwargs, trace)
        if CARRIED and any(map(is_carried, call.tensors)):
            args, kwargs = map_nested(self._stand_in_if_carried, (args, kwargs))
            call = InterceptedCall(info, args, kwargs, trace)
        if (
            trace.has_batch_norm
            and info.function is not F.batch_norm
            and self.sync_points.has_updated_statistics(call.tensors)
        ):
            trace.stop(batch_norm_error("reads running statistics in code that runs again for some samples"))
        if not call.has_stand_ins and not self._is_per_sample(call):
            return self._run_shared(call)
        try:
            return self._run_on_stand_ins(call)
        except Exception as error:
            # The model may catch this, and go on in a way that other samples would not.
            trace.stop(error)

    def _read_shape(
        self,
        name: str,
        alias: Alias,
        dim: int | None = None,
        memory_format: torch.memory_format | None = None,
    ) -> object:
        """Answer `shape`, `size`, `numel` and the like from the stand-in's spec."""
        trace, spec = self.trace, alias.variable.spec
        if name in ("ndim", "dim", "ndimension"):
            return len(spec.shape)
        if name == "requires_grad":
            return traits_of(read_variable(alias).spec).requires_grad
        if name == "is_contiguous":
            is_known = traits_of(spec).contiguous and memory_format in (None, torch.contiguous_format)
            if not is_known:
                trace.fall_back_module(
                    "asks how a tensor lies in memory", since=alias.storage.created_at, needs_strides=True
                )
            return is_known
        if name in ("numel", "nelement"):
            return wrap_size(product(spec.shape), trace)
        if name == "__len__" and not spec.shape:
            raise TypeError("len() of a 0-d tensor")
        if name == "__len__" or dim is not None:
            return wrap_size(spec.shape[dim or 0], trace)
        return torch.Size([wrap_size(length, trace) for length in spec.shape])

    def _is_per_sample(self, call: InterceptedCall) -> bool:
        """Whether a call without stand-ins still differs by sample: noise, BatchNorm, or a shape with the batch."""
        info = call.info
        if info.role is FunctionRole.IS_DISPATCHED:
            return False
        if info.function is F.batch_norm:
            return self._rule_applier.batch_norm_arguments(call) is not None
        if info.is_noise or info.drops_out:
            return not (call.writes_first and self.shared.is_older_than_the_call(call.tensors[0]))
        return call.has_batch_length and info.takes_a_shape and not call.kwargs.get("requires_grad")

    def _run_shared(self, call: InterceptedCall) -> Tree:
        trace, info = self.trace, call.info
        counts_a_batch = info.in_place and call.tensors and is_batch_count(call.tensors[0], trace)
        if counts_a_batch and self.sync_points.was_counted():
            # An earlier run for other samples has incremented `num_batches_tracked` already.
            return call.tensors[0]
        if info.name == "register_hook":
            trace.has_custom_backward = True
        if info.is_noise:
            with trace.drawing():
                return self.shared.run(call)
        return self.shared.run(call)

    def _run_on_stand_ins(self, call: InterceptedCall) -> Tree:
        info, trace = call.info, self.trace
        self.real_tensor_fallback.look_for_custom_functions(call.tensors)
        if info.role is not FunctionRole.COMPUTES:
            return self._run_special(call)
        if call.kwargs.get("out") is not None:
            return self._write_out(call)
        if info.name == "requires_grad_":
            return self._rule_applier.require_grad(*call.args, **call.kwargs)
        if info.is_noise and is_scalar_draw(call):
            return self._rule_applier.draw_scalar(call)
        if call.writes_first and call.tensors and alias_of(call.tensors[0], trace) is None:
            target = call.tensors[0]
            if not self.shared.make_per_sample(target):
                trace.isolate(self.shared.created_at(target), _WRITES_SHARED)
                return run_on_one_sample(call, trace, self.shared)
            call = InterceptedCall(info, call.args, call.kwargs, trace)
        if call.has_empty and not info.takes_empty:
            # PyTorch's functions differ in what they check and return for no elements, and no work is at stake.
            return run_on_empty(call, trace, self.shared)
        result = self._decompose(call)
        if result is NotImplemented:
            return self._rule_applier.run(call)
        return result

    def _run_special(self, call: InterceptedCall) -> Tree:
        """A call that does something other than compute new tensors."""
        info = call.info
        if info.role in (FunctionRole.READS_VALUES, FunctionRole.EXPORTS):
            share_scalar_draws([self.shared.variable(tensor) for tensor in call.tensors], self.trace)
            return read_values(call, self.trace, self.shared)
        if info.role is FunctionRole.RESHAPES_IN_PLACE:
            return self._reshape_in_place(call)
        if info.name == "__set__" and alias_of(call.args[0], self.trace) is None:
            self.trace.isolate(self.shared.created_at(call.args[0]), _WRITES_SHARED)
            return run_on_one_sample(call, self.trace, self.shared)
        if info.role is not FunctionRole.IS_DISPATCHED:
            return self.real_tensor_fallback.needs_real_tensor(call)
        if RULES.get(info.function) is not None:
            return self._rule_applier.run(call)
        return self.real_tensor_fallback.on_dispatch(info.function, (), call.args, call.kwargs)

    def _decompose(self, call: InterceptedCall) -> Tree:
        """Run a rewrite or PyTorch's own Python as model code. NotImplemented if the function has neither."""
        function = call.info.function
        inlining = self._inlining
        self._inlining = None
        rewrite = REWRITES.get(function)
        if rewrite is not None and len(call.tensors) >= rewrite.tensors:
            with self.trace.as_model_code():
                result = rewrite.apply(*call.args, **call.kwargs)
            if result is not NotImplemented:
                return result
        # A function whose check for overrides is out of reach comes straight back, and then counts as one step.
        if call.info.is_composite and function is not inlining and RULES.get(function) is None:
            self._inlining = function
            with self.trace.as_model_code():
                result = without_override_checks(function)(*call.args, **call.kwargs)
            self._inlining = None
            return result
        return NotImplemented

    def _reshape_in_place(self, call: InterceptedCall) -> Tensor:
        tensor: Tensor = call.args[0]
        out_of_place = getattr(Tensor, call.info.name.removesuffix("_"))
        with self.trace.as_model_code():
            view = out_of_place(*call.args, **call.kwargs)
        rebind(tensor, view)
        return tensor

    def _write_out(self, call: InterceptedCall) -> Tensor:
        """A call with `out=`, as the plain call followed by a copy."""
        options = dict(call.kwargs)
        out = options.pop("out")
        with self.trace.as_model_code():
            result = call.info.function(*call.args, **options)
            if not isinstance(out, Tensor) or out.shape != result.shape or out.dtype != result.dtype:
                self.trace.fall_back_model(f"lets {call.info.name} choose the shape or type of `out`")
            return out.copy_(result)

    def _stand_in_if_carried(self, leaf: Tree) -> Tree:
        """A stand-in for a batch that an earlier call has left. Anything else stays as it is."""
        if not is_carried(leaf):
            return leaf
        if id(leaf) not in self.carried:
            self.carried[id(leaf)] = leaf, carried_stand_in(leaf, self.trace)
        return self.carried[id(leaf)][1]
