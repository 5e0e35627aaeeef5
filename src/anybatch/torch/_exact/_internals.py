"""The private interfaces of PyTorch that `exact` uses. tests/exact/test_internals.py tests each of them."""

import sys
import traceback
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from types import FunctionType
from typing import Any, NoReturn
from weakref import ref

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from anybatch._core import Tree

_OVERRIDE_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


class _Dataless(Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError


def dataless_tensor(
    dtype: torch.dtype, device: torch.device, requires_grad: bool, handler: Callable[..., Tree]
) -> Tensor:
    """A tensor whose every use from C++, even a look at its shape, calls `handler` as a `__torch_dispatch__`.

    Its type is `Tensor` itself, so that no model can tell it by `type(x)`. Should PyTorch stop asking the
    instance for its handler, such a use raises, and the samples run one at a time.
    """
    tensor: Tensor = Tensor._make_wrapper_subclass(
        _Dataless,
        (),
        dtype=dtype,
        device=device,
        requires_grad=requires_grad,
        dispatch_sizes_strides_policy="sizes",
    )
    tensor.__class__ = Tensor
    tensor.__dict__["__torch_dispatch__"] = handler
    return tensor


def is_internal_attribute(attribute: str) -> bool:
    """Whether an attribute of a dataless tensor is its handler, or a shape that PyTorch has stored there."""
    return attribute == "__torch_dispatch__" or "_capsule" in attribute


def constant_node(number: float) -> object:
    """The node of a `torch.SymInt` with a known value. Raising instead could end the process, as C++ asks for it."""
    import sympy
    from torch.fx.experimental.sym_node import SymNode

    return SymNode(sympy.sympify(number), None, type(number), number, constant=number)


def without_override_checks(function: Any) -> Callable[..., Tree]:
    """A copy of one of PyTorch's Python functions that does not hand the call back to `__torch_function__`."""
    scope = {**function.__globals__, **dict.fromkeys(_OVERRIDE_CHECKS, _never)}
    body = FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, function.__closure__
    )
    body.__kwdefaults__ = function.__kwdefaults__
    return body


def _never(*arguments: object) -> bool:
    return False


class DispatchMode(TorchDispatchMode):
    """Its `__torch_dispatch__` gets every operator, those of TorchScript and of a backward pass too."""

    supports_higher_order_operators = True


def written_by(operator: Any, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> list[Tree]:
    """The arguments that an ATen operator overwrites, according to its schema."""
    if not hasattr(operator, "_schema"):
        return []
    written = []
    for index, parameter in enumerate(operator._schema.arguments):
        if parameter.alias_info is None or not parameter.alias_info.is_write:
            continue
        if index < len(args):
            written.append(args[index])
        else:
            written.append(kwargs.get(parameter.name))
    return written


def is_transforming() -> bool:
    """Whether this runs inside one of `torch.func`'s transforms, where no tensor shows its memory."""
    return torch._C._are_functorch_transforms_active()


def outside_transforms() -> AbstractContextManager[object]:
    """For work on plain tensors that a backward pass asks for, which may itself run under `torch.vmap`."""
    if not is_transforming():
        return nullcontext()
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    return temporarily_clear_interpreter_stack()


def saved_tensors_hook() -> object:
    """An object that identifies the active saved-tensor hooks. Before PyTorch 2.8, a new object each time."""
    top = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return object() if top is None else top(False)


def outside_checkpoints(at_start: object) -> AbstractContextManager[object]:
    """Keep our operations from hooks that the model has set since `at_start`.

    Activation checkpointing would count them, and in the backward pass run the plain model on the padded batch.
    """
    if saved_tensors_hook() == at_start:
        return nullcontext()
    return _saving_without_hooks()


def checkpoint_in_force() -> Hashable:
    """An id of the innermost activation checkpoint that holds none of its tensors. None outside of any."""
    hooks = saved_tensors_hook()
    if not isinstance(hooks, tuple):
        return None
    is_checkpoint = getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
    return ref(hooks[0]) if is_checkpoint or hooks[0] is _saved_in_callers_checkpoint else None


def outside_callers_checkpoint() -> AbstractContextManager[object]:
    """A checkpoint around a call needs the second run to save what the first did, which our caches prevent.

    So it sees nothing of the call, whose programs run under checkpoints of their own.
    """
    if checkpoint_in_force() is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_saved_in_callers_checkpoint, lambda tensor: tensor)


def _saved_in_callers_checkpoint(tensor: Tensor) -> Tensor:
    return tensor.detach()


def _saving_without_hooks() -> AbstractContextManager[object]:
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def forget_global_hook(key: int) -> None:
    """PyTorch 2.14 remembers that a removed hook took keywords, and `torch.compile` then warns of global hooks."""
    getattr(nn.modules.module, "_global_forward_hooks_with_kwargs", {}).pop(key, None)


def may_be_in_a_pre_hook(module: nn.Module) -> bool:
    """Whether a module that is being called may still be in its pre-hooks, and not yet in `forward`.

    No hook runs between the two, so only the call stack shows it. In doubt the answer is yes, which costs only speed.
    """
    if not getattr(module, "_forward_pre_hooks", True):
        return False
    code = getattr(module.forward, "__code__", None)
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code is code:
            first = frame.f_locals.get(code.co_varnames[0])
            # A decorated `forward` has the module at the start of its `*args`.
            is_in_forward = first is module or (type(first) is tuple and first[:1] == (module,))
            return not is_in_forward
    return True


def is_batch_norm(module: nn.Module) -> bool:
    """Whether it is any of PyTorch's BatchNorm layers or a subclass, scripted or not."""
    if isinstance(module, torch.jit.ScriptModule):
        return "BatchNorm" in getattr(module, "original_name", "")
    return isinstance(module, nn.modules.batchnorm._BatchNorm)
