"""Code that needs a real tensor: TorchScript, extensions, custom autograd functions, strides, gradient hooks.

The module that holds it will run as a plain call on each sample. A hook cannot catch an error, though, so the
module must first come to its end. Until then it gets stand-ins of the right shapes that will never have values.
"""

from typing import Any

from torch import Tensor

from anybatch._exact import Variable, product, spec_of
from anybatch.torch._exact._aliases import ALIAS, alias_of, stand_in
from anybatch.torch._exact._backend import Traits, elements_of
from anybatch.torch._exact._functions import Role, about
from anybatch.torch._exact._nested import flatten, map_nested
from anybatch.torch._exact._rehearsal import Rehearsal
from anybatch.torch._exact._request import Request
from anybatch.torch._exact._shared import SharedTensors
from anybatch.torch._exact._trace import Trace

_OUT_OF_SIGHT = "calls TorchScript, an extension or a custom autograd function"


class Escapes:
    def __init__(self, trace: Trace, shared: SharedTensors) -> None:
        self._trace, self._shared = trace, shared
        self._saw_autograd = False
        """Whether a custom autograd function may have taken a stand-in."""

    def needs_real_tensor(self, request: Request) -> Any:
        trace, name, role = self._trace, request.about.name, request.about.role
        first = alias_of(request.tensors[0], trace) if request.tensors else None
        if first is None or role not in (Role.NEEDS_STRIDES, Role.NEEDS_AUTOGRAD):
            owner = getattr(request.about.function, "__self__", None)
            trace.fail(
                f"sets {getattr(owner, '__name__', 'an attribute')}" if name == "__set__" else f"uses {name}"
            )
        trace.give_up(f"uses {name}", since=first.storage.born, needs_strides=role is Role.NEEDS_STRIDES)
        return self._pretend(request)

    def on_dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """What C++ does with a stand-in that it got past the reader."""
        trace, name = self._trace, func.__name__.partition(".")[0]
        with trace.pausing():
            alias = args[0].__dict__.get(ALIAS) if args and isinstance(args[0], Tensor) else None
            if alias is not None and name == "dim":
                return len(alias.variable.spec.shape)
            if not trace.visits:
                raise RuntimeError("This tensor has no values: it comes from a run that `exact` gave up.")
            if alias is not None and name in ("sym_size", "size", "numel", "sym_numel"):
                spec = alias.variable.spec
                # Autograd notes the shapes around a custom function, and the parser counts an index's elements.
                self._saw_autograd |= name == "sym_size"
                if name == "size" or (spec.formulas and name != "sym_size"):
                    trace.give_up(_OUT_OF_SIGHT)
                shape = tuple(int(trace.example(length)) for length in spec.shape)
                return product(shape) if "numel" in name else shape
            trace.give_up(_OUT_OF_SIGHT)
            try:
                return self._pretend(Request(about(func), tuple(args), kwargs or {}, trace))
            except Exception:
                trace.fail(_OUT_OF_SIGHT)

    def look_for_custom_functions(self, values: Any) -> None:
        """Their forward passes are read like any code, but only a real call gets their backward passes."""
        if not self._saw_autograd:
            return
        with self._trace.pausing():
            for leaf in flatten(values):
                alias = alias_of(leaf, self._trace) if isinstance(leaf, Tensor) else None
                if alias is not None and leaf.grad_fn is not None:
                    self._trace.give_up("calls a custom autograd function", since=alias.born)
                    # Its graph holds the function's inputs, which would then count as kept by the model.
                    leaf.detach_()

    def _pretend(self, request: Request) -> Any:
        trace = self._trace
        rehearsal = Rehearsal(request, [self._shared.variable(tensor) for tensor in request.tensors], trace)
        for at in rehearsal.written:
            alias = alias_of(request.tensors[at], trace)
            trace.wrote(self._shared.born(request.tensors[at]) if alias is None else alias.storage.born)

        def pretended(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            trace.axes_known = False
            for dummy, tensor in zip(rehearsal.operands, request.tensors):
                if leaf is dummy:
                    return tensor
            traits = Traits(requires_grad=False, contiguous=False)
            spec = spec_of(leaf.shape, elements_of(leaf.dtype, leaf.device), lead=1, traits=traits)
            return stand_in(trace, Variable(spec))

        return map_nested(pretended, rehearsal.result)
