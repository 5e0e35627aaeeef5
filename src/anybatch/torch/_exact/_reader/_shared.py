"""Real tensors in a traced call: weights, buffers and constants, which all samples share.

Operations on them alone run at once, as in a plain call, while those on samples wait. The order shows only where
one writes what the other reads, and there the waiting operations run first.
"""

from functools import lru_cache
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from anybatch._exact import UNIT, Dim, Spec, Variable, spec_of
from anybatch.torch._edits import version_of
from anybatch.torch._exact._nested import flatten
from anybatch.torch._exact._reader._function_info import FunctionRole
from anybatch.torch._exact._reader._intercepted import InterceptedCall
from anybatch.torch._exact._stand_ins import (
    ALIAS,
    AliasSet,
    alias_of,
    alias_sets_of,
    make_untracked_stand_in,
    read_variable,
)
from anybatch.torch._exact._tensor_traits import TorchTraits, address_of, elements_of
from anybatch.torch._exact._tracing import BEFORE_THE_CALL, TorchTrace

_QUANTISED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
NOT_FROM_DATA: frozenset[Any] = frozenset()
"""The origin of a variable that only weights and sizes decide. One that a sample's values decide has None."""


class SharedTensors:
    def __init__(self, trace: TorchTrace) -> None:
        self._trace = trace
        self._created_at: dict[int, int] = {}
        """By address, when each real tensor of this call was made."""
        self._viewed: set[int] = set()
        self._alias_sets: dict[int, AliasSet] = {}

    def run(self, call: InterceptedCall) -> Any:
        """An operation without stand-ins."""
        trace, function = self._trace, call.info.function
        self.before(call, call.tensors)
        args, kwargs = call.args, call.kwargs
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors):
            for tensor in call.tensors:
                self._look_for_custom_backward(tensor)
            with trace.without_model_hooks():
                result = function(*args, **kwargs)
        else:
            result = function(*args, **kwargs)
        for tensor in [result] if isinstance(result, Tensor) else flatten(result):
            if isinstance(tensor, Tensor) and not any(tensor is operand for operand in call.tensors):
                self._record(tensor, call.tensors)
        return result

    def before(self, call: InterceptedCall, operands: list[Tensor]) -> None:
        """Get ready for an operation that is about to run on these real operands."""
        trace = self._trace
        if trace.shared_writes and not trace.shared_writes.isdisjoint(map(address_of, operands)):
            trace.flush()
        out = call.kwargs.get("out")
        targets = flatten(out) if out is not None else call.tensors[:1] if call.writes_first else []
        targets = [tensor for tensor in operands if any(tensor is target for target in targets)]
        # Through an exported array the model could write at any time.
        may_write_any = call.may_write_any or call.info.role is FunctionRole.EXPORTS
        for tensor in operands if may_write_any else targets:
            if address_of(tensor) in trace.shared_reads:
                trace.flush()
        for tensor in targets:
            if address_of(tensor) in self._alias_sets:
                self._alias_sets[address_of(tensor)].writes += 1
            if not is_batch_count(tensor, trace):
                trace.record_write(self.created_at(tensor))

    def created_at(self, tensor: Tensor) -> int:
        if isinstance(tensor, nn.Parameter):
            return BEFORE_THE_CALL
        return self._created_at.get(address_of(tensor), BEFORE_THE_CALL)

    def variable(self, tensor: Tensor) -> Variable:
        """What a waiting operation reads for a tensor, real or not."""
        trace = self._trace
        alias = tensor.__dict__.get(ALIAS)
        if alias is not None and alias.trace is trace:
            return read_variable(alias)
        # This runs for every weight of every call, so it asks PyTorch as little as it can.
        kind, requires_grad = type(tensor), tensor.requires_grad
        try:
            storage = tensor.untyped_storage() if kind is nn.Parameter or kind is Tensor else None
            spec = _spec(
                tensor.shape, tensor.stride(), tensor.dtype, tensor.device, requires_grad, kind is Tensor
            )
        except (NotImplementedError, RuntimeError):
            storage = spec = None
        if storage is None or spec is None:
            trace.fall_back_model(f"computes with a {kind.__name__} that is more than dense values")
        if requires_grad and kind is Tensor:
            self._look_for_custom_backward(tensor)
        if kind is nn.Parameter or requires_grad or storage.resizable():
            trace.shared_reads[storage.data_ptr()] = tensor, version_of(tensor)
        else:
            # The memory is NumPy's, which can change without our seeing it.
            tensor = tensor.clone()
        variable = Variable(spec, tensor)
        variable.origin = NOT_FROM_DATA
        return variable

    def alias_sets(self, tensor: Tensor) -> list[AliasSet]:
        """Those that a possible view of this tensor, real or not, joins."""
        alias = alias_of(tensor, self._trace)
        if alias is not None:
            return alias_sets_of(alias)
        alias_set = AliasSet(self.created_at(tensor), real=True)
        return [self._alias_sets.setdefault(address_of(tensor), alias_set)]

    def is_older_than_the_call(self, tensor: Tensor) -> bool:
        return self.created_at(tensor) == BEFORE_THE_CALL

    def can_be_per_sample(self, tensor: Tensor) -> bool:
        address = address_of(tensor)
        is_held = address in self._viewed or address in self._alias_sets
        return not (self.is_older_than_the_call(tensor) or is_held) and tensor.untyped_storage().resizable()

    def make_per_sample(self, tensor: Tensor) -> bool:
        """Turn a real tensor that this call made into a stand-in, as `zeros(3)` must be for `+= x.sum()`.

        Returns False if the tensor is older, or if something else holds its memory.
        """
        trace, address = self._trace, address_of(tensor)
        if not self.can_be_per_sample(tensor):
            return False
        if address in trace.shared_reads:
            trace.flush()
        variable = self.variable(tensor)
        del trace.shared_reads[address]
        other = make_untracked_stand_in(trace, variable)
        try:
            torch.utils.swap_tensors(tensor, other)
        except RuntimeError:
            return False
        variable.cell.tensor = other
        alias = alias_of(tensor, trace)
        assert alias is not None
        alias.created_at = alias.storage.created_at = self._created_at.pop(address)
        trace.stand_ins.append(ref(tensor))
        return True

    def _look_for_custom_backward(self, tensor: Tensor) -> None:
        if isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction):
            self._trace.has_custom_backward = True

    def _record(self, result: Tensor, operands: list[Tensor]) -> None:
        address = address_of(result)
        if address and any(address == address_of(operand) for operand in operands):
            self._viewed.add(address)
        elif address:
            self._created_at[address] = len(self._trace.stand_ins)
            self._viewed.discard(address)


def is_batch_count(tensor: Tensor, trace: TorchTrace) -> bool:
    return tensor is getattr(trace.module_stack[-1].module, "num_batches_tracked", None)


@lru_cache(maxsize=4096)
def _spec(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    requires_grad: bool,
    is_plain_tensor: bool,
) -> Spec | None:
    """None for a quantised tensor."""
    if dtype in _QUANTISED:
        return None
    lengths: list[Dim] = list(shape)
    if lengths[:1] == [1]:
        lengths[0] = UNIT
    contiguous = torch.empty_strided(shape, strides, device="meta").is_contiguous()
    # A buffer or a constant may be a mask of -inf.
    bounded = requires_grad or not is_plain_tensor or not dtype.is_floating_point
    traits = TorchTraits(requires_grad, contiguous, strides)
    return spec_of(lengths, elements_of(dtype, device), shared=True, bounded=bounded, traits=traits)
