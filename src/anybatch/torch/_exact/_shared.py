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
from anybatch.torch._exact._aliases import ALIAS, Family, alias_of, families_of, read, unissued
from anybatch.torch._exact._backend import Traits, address_of, elements_of
from anybatch.torch._exact._functions import Role
from anybatch.torch._exact._nested import flatten
from anybatch.torch._exact._request import Request
from anybatch.torch._exact._trace import BEFORE_THE_CALL, Trace

_QUANTISED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
NOT_FROM_DATA: frozenset[Any] = frozenset()
"""The origin of a variable that only weights and sizes decide. One that a sample's values decide has None."""


class SharedTensors:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._born: dict[int, int] = {}
        """By address, when each real tensor of this call was made."""
        self._viewed: set[int] = set()

    def run(self, request: Request) -> Any:
        """An operation without stand-ins."""
        trace, function = self._trace, request.about.function
        self.before(request, request.tensors)
        args, kwargs = request.args, request.kwargs
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in request.tensors):
            for tensor in request.tensors:
                self._look_for_custom_backward(tensor)
            with trace.unhooked():
                result = function(*args, **kwargs)
        else:
            result = function(*args, **kwargs)
        for tensor in [result] if isinstance(result, Tensor) else flatten(result):
            if isinstance(tensor, Tensor) and not any(tensor is operand for operand in request.tensors):
                self._record(tensor, request.tensors)
        return result

    def before(self, request: Request, operands: list[Tensor]) -> None:
        """Get ready for an operation that is about to run on these real operands."""
        trace = self._trace
        if trace.shared_writes and not trace.shared_writes.isdisjoint(map(address_of, operands)):
            trace.flush()
        out = request.kwargs.get("out")
        targets = flatten(out) if out is not None else request.tensors[:1] if request.writes_first else []
        targets = [tensor for tensor in operands if any(tensor is target for target in targets)]
        # Through an exported array the model could write at any time.
        may_write_any = request.may_write_any or request.about.role is Role.EXPORTS
        for tensor in operands if may_write_any else targets:
            if address_of(tensor) in trace.shared_reads:
                trace.flush()
        for tensor in targets:
            if address_of(tensor) in trace.shared_families:
                trace.shared_families[address_of(tensor)].writes += 1
            if not is_batch_count(tensor, trace):
                trace.wrote(self.born(tensor))

    def born(self, tensor: Tensor) -> int:
        if isinstance(tensor, nn.Parameter):
            return BEFORE_THE_CALL
        return self._born.get(address_of(tensor), BEFORE_THE_CALL)

    def variable(self, tensor: Tensor) -> Variable:
        """What a waiting operation reads for a tensor, real or not."""
        trace = self._trace
        alias = tensor.__dict__.get(ALIAS)
        if alias is not None and alias.trace is trace:
            return read(alias)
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
            trace.fail(f"computes with a {kind.__name__} that is more than dense values")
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

    def families(self, tensor: Tensor) -> list[Family]:
        """Those that a possible view of this tensor, real or not, joins."""
        alias = alias_of(tensor, self._trace)
        if alias is not None:
            return families_of(alias)
        family = Family(self.born(tensor), real=True)
        return [self._trace.shared_families.setdefault(address_of(tensor), family)]

    def is_older_than_the_call(self, tensor: Tensor) -> bool:
        return self.born(tensor) == BEFORE_THE_CALL

    def can_be_per_sample(self, tensor: Tensor) -> bool:
        address = address_of(tensor)
        is_held = address in self._viewed or address in self._trace.shared_families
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
        other = unissued(trace, variable)
        try:
            torch.utils.swap_tensors(tensor, other)
        except RuntimeError:
            return False
        variable.cell.tensor = other
        alias = alias_of(tensor, trace)
        assert alias is not None
        alias.born = alias.storage.born = self._born.pop(address)
        trace.issued.append(ref(tensor))
        return True

    def _look_for_custom_backward(self, tensor: Tensor) -> None:
        if isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction):
            self._trace.has_custom_backward = True

    def _record(self, result: Tensor, operands: list[Tensor]) -> None:
        address = address_of(result)
        if address and any(address == address_of(operand) for operand in operands):
            self._viewed.add(address)
        elif address:
            self._born[address] = len(self._trace.issued)
            self._viewed.discard(address)


def is_batch_count(tensor: Tensor, trace: Trace) -> bool:
    return tensor is getattr(trace.visits[-1].module, "num_batches_tracked", None)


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
    traits = Traits(requires_grad, contiguous, strides)
    return spec_of(lengths, elements_of(dtype, device), shared=True, bounded=bounded, traits=traits)
