"""Code that needs a real tensor: TorchScript, extensions, custom autograd functions, strides and gradient hooks.

The module around such code will run as a plain call on each sample. A module hook cannot catch an error, though, so
the module must first run to its end. Until then it gets stand-ins of the right shapes that will never have values.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from anybatch._core import Tree
from anybatch._exact import Spec, Variable, product, spec_of
from anybatch.torch._exact._nested import map_nested, tensor_leaves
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
        self._trace = trace
        self._shared = shared
        self._saw_autograd = False
        """Whether a custom autograd function may have taken a stand-in."""

    def needs_real_tensor(self, call: InterceptedCall) -> Tree:
        """For strides and autograd's state, the module falls back. For anything else, the whole model does."""
        trace, name, role = self._trace, call.info.name, call.info.role
        if name == "__set__":
            descriptor = getattr(call.info.function, "__self__", None)
            trace.fall_back_model(f"sets {getattr(descriptor, '__name__', 'an attribute')}")
        first = alias_of(call.tensors[0], trace) if call.tensors else None
        if first is None or role not in (FunctionRole.NEEDS_STRIDES, FunctionRole.NEEDS_AUTOGRAD):
            trace.fall_back_model(f"uses {name}")
        needs_strides = role is FunctionRole.NEEDS_STRIDES
        trace.fall_back_module(f"uses {name}", since=first.storage.created_at, needs_strides=needs_strides)
        return self._fake_results(call)

    def on_dispatch(
        self,
        func: Callable[..., Tree],
        types: Sequence[type],
        args: tuple[Tree, ...] = (),
        kwargs: dict[str, Tree] | None = None,
    ) -> Tree:
        """The `__torch_dispatch__` of stand-ins: C++ uses one that it got without passing the reader."""
        trace = self._trace
        name = func.__name__.partition(".")[0]
        with trace.pausing():
            alias = None
            if args and isinstance(args[0], Tensor):
                alias = args[0].__dict__.get(ALIAS)
            if alias is not None and name == "dim":
                return len(alias.variable.spec.shape)
            if not trace.module_stack:
                raise RuntimeError("This tensor has no values: it comes from a run that `exact` gave up.")
            if alias is not None and name in ("sym_size", "size", "numel", "sym_numel"):
                return self._example_size(name, alias.variable.spec)
            trace.fall_back_module(_OPAQUE_CODE)
            try:
                return self._fake_results(
                    InterceptedCall(function_info(func), tuple(args), kwargs or {}, trace)
                )
            except Exception:
                trace.fall_back_model(_OPAQUE_CODE)

    def _example_size(self, name: str, spec: Spec) -> object:
        """The first sample's shape or number of elements. Two callers ask for those without computing with them."""
        if name == "sym_size":
            # Autograd notes the shapes around a custom function.
            self._saw_autograd = True
        elif name == "size" or spec.formulas:
            # The argument parser counts the elements of an index, which is harmless only for a fixed shape.
            self._trace.fall_back_module(_OPAQUE_CODE)
        shape = tuple(int(self._trace.example(length)) for length in spec.shape)
        return product(shape) if "numel" in name else shape

    def look_for_custom_functions(self, values: Tree) -> None:
        """Fall back if a custom autograd function made one of these. Only a real call gets its backward pass."""
        if not self._saw_autograd:
            return
        with self._trace.pausing():
            for tensor in tensor_leaves(values):
                alias = alias_of(tensor, self._trace)
                if alias is not None and tensor.grad_fn is not None:
                    self._trace.fall_back_module("calls a custom autograd function", since=alias.created_at)
                    # Its graph holds the function's inputs, which would then look retained by the model.
                    tensor.detach_()

    def _fake_results(self, call: InterceptedCall) -> Tree:
        """Stand-ins with the shapes that the first sample's results would have, and no values."""
        trace = self._trace
        dry_run = DryRun(call, [self._shared.variable(tensor) for tensor in call.tensors], trace)
        for index in dry_run.written:
            tensor = call.tensors[index]
            alias = alias_of(tensor, trace)
            if alias is None:
                trace.record_write(self._shared.created_at(tensor))
            else:
                trace.record_write(alias.storage.created_at)

        def fake(leaf: object) -> object:
            if not isinstance(leaf, Tensor):
                return leaf
            trace.axes_known = False
            for dummy, tensor in zip(dry_run.operands, call.tensors):
                if leaf is dummy:
                    return tensor
            traits = TorchTraits(requires_grad=False, contiguous=False)
            spec = spec_of(leaf.shape, elements_of(leaf.dtype, leaf.device), axis_offset=1, traits=traits)
            return make_stand_in(trace, Variable(spec))

        return map_nested(fake, dry_run.result)
