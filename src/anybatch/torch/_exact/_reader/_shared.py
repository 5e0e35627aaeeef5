"""Real tensors in a traced call: weights, buffers and constants, which all samples share.

Operations on them alone run at once, as in a plain call, while operations on samples are deferred. The order shows
only where one writes what the other reads, so there the deferred operations run first:

    y = x * self.scale      deferred, and `trace.shared_reads` notes `self.scale`
    self.scale.mul_(0.9)    the product is computed first, with the old scale
"""

from functools import lru_cache
from weakref import ref

import torch
from torch import Tensor, nn

from anybatch._core import Tree
from anybatch._exact import UNIT, Dim, Spec, Variable, spec_of
from anybatch.torch._edits import version_of
from anybatch.torch._exact._nested import flatten, tensor_leaves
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
NOT_FROM_DATA: frozenset[object] = frozenset()
"""The `origin` of a variable that only weights and sizes decide.

A variable that depends on a sample's values has None. Otherwise the origin is the set of `RandomDraw`s that it uses.
"""


class SharedTensors:
    """Tracks when real tensors were made, and orders the writes to them with the deferred operations."""

    def __init__(self, trace: TorchTrace) -> None:
        self._trace = trace
        self._created_at: dict[int, int] = {}
        """By address, when each real tensor of this call was made."""
        self._viewed: set[int] = set()
        """The addresses of the tensors that have real views."""
        self._alias_sets: dict[int, AliasSet] = {}
        """By address, the alias sets of the tensors that a stand-in may be a view of."""

    def run(self, call: InterceptedCall) -> Tree:
        """Run an operation that has no stand-in among its arguments."""
        function, operands = call.info.function, call.tensors
        self.prepare_for(call, operands)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands):
            for tensor in operands:
                self._look_for_custom_backward(tensor)
            with self._trace.without_model_hooks():
                result = function(*call.args, **call.kwargs)
        else:
            result = function(*call.args, **call.kwargs)
        results = [result] if isinstance(result, Tensor) else tensor_leaves(result)
        for tensor in results:
            if not any(tensor is operand for operand in operands):
                self._record_result(tensor, operands)
        return result

    def prepare_for(self, call: InterceptedCall, operands: list[Tensor]) -> None:
        """Compute the deferred operations that must come before a call on these real operands."""
        trace = self._trace
        if trace.shared_writes and not trace.shared_writes.isdisjoint(map(address_of, operands)):
            trace.flush()

        out = call.kwargs.get("out")
        if out is not None:
            targets = flatten(out)
        elif call.writes_first:
            targets = call.tensors[:1]
        else:
            targets = []
        written = [tensor for tensor in operands if any(tensor is target for target in targets)]
        # Through an exported array the model could write at any time.
        may_write_any = call.may_write_any or call.info.role is FunctionRole.EXPORTS
        possibly_written = operands if may_write_any else written

        for tensor in possibly_written:
            if address_of(tensor) in trace.shared_reads:
                trace.flush()
        for tensor in written:
            alias_set = self._alias_sets.get(address_of(tensor))
            if alias_set is not None:
                alias_set.writes += 1
            if not is_batch_count(tensor, trace):
                trace.record_write(self.created_at(tensor))

    def created_at(self, tensor: Tensor) -> int:
        if isinstance(tensor, nn.Parameter):
            return BEFORE_THE_CALL
        return self._created_at.get(address_of(tensor), BEFORE_THE_CALL)

    def variable(self, tensor: Tensor) -> Variable:
        """The variable that a deferred operation reads for a tensor, real or not."""
        trace = self._trace
        alias = tensor.__dict__.get(ALIAS)
        if alias is not None and alias.trace is trace:
            return read_variable(alias)
        # This runs for every weight of every call, so it asks PyTorch as little as it can.
        kind, requires_grad = type(tensor), tensor.requires_grad
        try:
            storage = tensor.untyped_storage() if kind is nn.Parameter or kind is Tensor else None
            spec = _shared_spec(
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
        """The alias sets that a possible view of this tensor joins, whether the tensor is real or not."""
        alias = alias_of(tensor, self._trace)
        if alias is not None:
            return alias_sets_of(alias)
        alias_set = AliasSet(self.created_at(tensor), real=True)
        return [self._alias_sets.setdefault(address_of(tensor), alias_set)]

    def is_older_than_the_call(self, tensor: Tensor) -> bool:
        return self.created_at(tensor) == BEFORE_THE_CALL

    def _can_be_per_sample(self, tensor: Tensor) -> bool:
        address = address_of(tensor)
        is_held = address in self._viewed or address in self._alias_sets
        return not (self.is_older_than_the_call(tensor) or is_held) and tensor.untyped_storage().resizable()

    def make_per_sample(self, tensor: Tensor) -> bool:
        """Turn a real tensor that this call made into a stand-in, as `zeros(3)` must be for `+= x.sum()`.

        Returns False if the tensor is older, or if something else holds its memory.
        """
        trace, address = self._trace, address_of(tensor)
        if not self._can_be_per_sample(tensor):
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
        # The two have swapped contents: `tensor` is the stand-in now, and `other` has the data.
        variable.cell.tensor = other
        alias = alias_of(tensor, trace)
        assert alias is not None
        alias.created_at = alias.storage.created_at = self._created_at.pop(address)
        trace.stand_ins.append(ref(tensor))
        return True

    def _look_for_custom_backward(self, tensor: Tensor) -> None:
        if isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction):
            self._trace.has_custom_backward = True

    def _record_result(self, result: Tensor, operands: list[Tensor]) -> None:
        address = address_of(result)
        if address and any(address == address_of(operand) for operand in operands):
            self._viewed.add(address)
        elif address:
            self._created_at[address] = len(self._trace.stand_ins)
            self._viewed.discard(address)


def is_batch_count(tensor: Tensor, trace: TorchTrace) -> bool:
    """Whether it is the `num_batches_tracked` of the module that is running."""
    return tensor is getattr(trace.module_stack[-1].module, "num_batches_tracked", None)


@lru_cache(maxsize=4096)
def _shared_spec(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    requires_grad: bool,
    is_plain_tensor: bool,
) -> Spec | None:
    """The spec of a shared tensor, or None for a quantised one."""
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
