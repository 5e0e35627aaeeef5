"""Code that needs a real tensor: TorchScript, extensions, custom autograd functions, strides, gradient hooks.

The module that holds it will run as a plain call on each sample. A hook cannot catch an error, though, so the
module must first come to its end. Until then it gets stand-ins of the right shapes that will never have values.
"""

from typing import Any

from torch import Tensor

from anybatch._exact import Variable, product, spec_of
from anybatch.torch._exact._nested import flatten, map_nested
from anybatch.torch._exact._reader._function_info import FunctionRole, function_info
from anybatch.torch._exact._reader._intercepted import InterceptedCall
from anybatch.torch._exact._reader._plans import DryRun
from anybatch.torch._exact._reader._shared import SharedTensors
from anybatch.torch._exact._stand_ins import ALIAS, alias_of, make_stand_in
from anybatch.torch._exact._tensor_traits import TorchTraits, elements_of
from anybatch.torch._exact._tracing import TorchTrace

_OPAQUE_CODE = "calls TorchScript, an extension or a custom autograd function"


class RealTensorFallback:
    def __init__(self, trace: TorchTrace, shared: SharedTensors) -> None:
        self._trace, self._shared = trace, shared
        self._saw_autograd = False
        """Whether a custom autograd function may have taken a stand-in."""

    def needs_real_tensor(self, call: InterceptedCall) -> Any:
        trace, name, role = self._trace, call.info.name, call.info.role
        first = alias_of(call.tensors[0], trace) if call.tensors else None
        if first is None or role not in (FunctionRole.NEEDS_STRIDES, FunctionRole.NEEDS_AUTOGRAD):
            owner = getattr(call.info.function, "__self__", None)
            trace.fall_back_model(
                f"sets {getattr(owner, '__name__', 'an attribute')}" if name == "__set__" else f"uses {name}"
            )
        trace.fall_back_module(
            f"uses {name}", since=first.storage.created_at, needs_strides=role is FunctionRole.NEEDS_STRIDES
        )
        return self._fake_results(call)

    def on_dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """What C++ does with a stand-in that it got past the reader."""
        trace, name = self._trace, func.__name__.partition(".")[0]
        with trace.pausing():
            alias = args[0].__dict__.get(ALIAS) if args and isinstance(args[0], Tensor) else None
            if alias is not None and name == "dim":
                return len(alias.variable.spec.shape)
            if not trace.module_stack:
                raise RuntimeError("This tensor has no values: it comes from a run that `exact` gave up.")
            if alias is not None and name in ("sym_size", "size", "numel", "sym_numel"):
                spec = alias.variable.spec
                # Autograd notes the shapes around a custom function, and the parser counts an index's elements.
                self._saw_autograd |= name == "sym_size"
                if name == "size" or (spec.formulas and name != "sym_size"):
                    trace.fall_back_module(_OPAQUE_CODE)
                shape = tuple(int(trace.example(length)) for length in spec.shape)
                return product(shape) if "numel" in name else shape
            trace.fall_back_module(_OPAQUE_CODE)
            try:
                return self._fake_results(
                    InterceptedCall(function_info(func), tuple(args), kwargs or {}, trace)
                )
            except Exception:
                trace.fall_back_model(_OPAQUE_CODE)

    def look_for_custom_functions(self, values: Any) -> None:
        """Their forward passes are read like any code, but only a real call gets their backward passes."""
        if not self._saw_autograd:
            return
        with self._trace.pausing():
            for leaf in flatten(values):
                alias = alias_of(leaf, self._trace) if isinstance(leaf, Tensor) else None
                if alias is not None and leaf.grad_fn is not None:
                    self._trace.fall_back_module("calls a custom autograd function", since=alias.created_at)
                    # Its graph holds the function's inputs, which would then count as kept by the model.
                    leaf.detach_()

    def _fake_results(self, call: InterceptedCall) -> Any:
        trace = self._trace
        dry_run = DryRun(call, [self._shared.variable(tensor) for tensor in call.tensors], trace)
        for at in dry_run.written:
            alias = alias_of(call.tensors[at], trace)
            trace.record_write(
                self._shared.created_at(call.tensors[at]) if alias is None else alias.storage.created_at
            )

        def pretended(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            trace.axes_known = False
            for dummy, tensor in zip(dry_run.operands, call.tensors):
                if leaf is dummy:
                    return tensor
            traits = TorchTraits(requires_grad=False, contiguous=False)
            spec = spec_of(leaf.shape, elements_of(leaf.dtype, leaf.device), lead=1, traits=traits)
            return make_stand_in(trace, Variable(spec))

        return map_nested(pretended, dry_run.result)
