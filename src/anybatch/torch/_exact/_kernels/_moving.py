"""Moving elements between a padded batch, its groups and packed rows.

Each move is a copy, so its gradient is the opposite move. PyTorch's own derivatives would add into a tensor of zeros
as large as the batch, once for each group.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anybatch._exact import Portion
from anybatch.torch._exact._kernels._bit_masks import has_tangent
from anybatch.torch._exact._kernels._padding import RealRegion, fit, on_device, widened
from anybatch.torch._exact._kernels._registry import KERNELS, kernel

KERNELS.update(contiguous=Tensor.contiguous)

Move = Callable[[Tensor], Tensor]


def moved(x: Tensor, there: Move, back: Move) -> Tensor:
    """`there(x)`, which must be new memory, with `back` as its derivative."""
    if not _is_recorded(x):
        return there(x)
    result: Tensor = _MoveElements.apply(x, there, back)
    return result


def _is_recorded(*tensors: Tensor) -> bool:
    """Whether only a backward pass needs derivatives. PyTorch's own functions carry tangents."""
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return needs_gradient and not any(map(has_tangent, tensors))


class _MoveElements(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Move, back: Move) -> Tensor:
        ctx.moves = back, there
        return there(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return moved(gradient, *ctx.moves), None, None


def pick_rows(x: Tensor, index: Tensor) -> Tensor:
    """The rows at distinct places."""
    return moved(x, partial(_picked, index), partial(_placed, index, len(x)))


def place_rows(x: Tensor, index: Tensor, count: int) -> Tensor:
    """`count` rows of zeros, with those of `x` at distinct places."""
    return moved(x, partial(_placed, index, count), partial(_picked, index))


def _picked(index: Tensor, x: Tensor) -> Tensor:
    return x.index_select(0, index)


def _placed(index: Tensor, count: int, x: Tensor) -> Tensor:
    return x.new_zeros(count, *x.shape[1:]).index_put_((index,), x)


def real_places(where: RealRegion) -> Tensor:
    """Where the real positions are, if the samples and the ragged axes are flattened into one."""
    if "places" not in where.cache:
        where.cache["places"] = on_device(np.flatnonzero(where.on_host()), where.real.device)
    places: Tensor = where.cache["places"]
    return places


@kernel
def pack(x: Tensor, where: RealRegion) -> Tensor:
    """A row for each real position, in which the ragged axes have length 1."""
    count = len(where.axes)
    rows = pick_rows(x.movedim(where.axes, tuple(range(1, count + 1))).flatten(0, count), real_places(where))
    return rows.view(len(rows), *[1 if axis in where.axes else x.shape[axis] for axis in range(1, x.ndim)])


@kernel
def unpack(x: Tensor, where: RealRegion) -> Tensor:
    rows = place_rows(x.squeeze(where.axes), real_places(where), where.real.numel())
    batch = rows.view(*[where.real.shape[axis] for axis in (0, *where.axes)], *rows.shape[1:])
    return batch.movedim(tuple(range(1, len(where.axes) + 1)), where.axes)


@kernel
def repeat_for_positions(x: Tensor, where: RealRegion) -> Tensor:
    samples = (real_places(where) // where.real[0].numel()).to(x.device)
    return moved(x, partial(_picked, samples), partial(_summed, samples, len(x)))


def _summed(index: Tensor, count: int, x: Tensor) -> Tensor:
    """One by one, so a sum of ones in bfloat16 would stop at 256."""
    precise = widened(x)
    return precise.new_zeros(count, *x.shape[1:]).index_add(0, index, precise).to(x.dtype)


def split(x: Tensor, portions: Sequence[Portion]) -> list[Tensor]:
    """Parts that share no row. Each may be a view."""
    if len(portions) == 1 or not _is_recorded(x):
        return [_portion(x, *portion) for portion in portions]
    return list(_SplitRows.apply(x, portions))


def put(batch: Tensor | None, part: Tensor, rows: Sequence[int], whole: Portion) -> Tensor:
    """Write to rows that nothing has been written to yet."""
    if batch is None:
        all_rows, lengths = whole
        batch = _zeros_like(
            part, [len(all_rows), *(lengths.get(a, part.shape[a]) for a in range(1, part.ndim))]
        )
    part = _corner(part, batch.shape)
    if not _is_recorded(batch, part):
        return _write(batch, part, rows)
    result: Tensor = _PutRows.apply(batch, part, rows)
    return result


def _zeros_like(part: Tensor, shape: Sequence[int]) -> Tensor:
    """With the axes in the same order in memory, so that channels which were last stay so."""
    order = list(range(1, part.ndim))
    if not part.is_contiguous():
        order.sort(key=part.stride().__getitem__, reverse=True)
    return torch.empty_permuted(shape, [0, *order], dtype=part.dtype, device=part.device).zero_()


def _corner(x: Tensor, shape: Sequence[int]) -> Tensor:
    """At most these lengths, on all axes but the first."""
    for axis in range(1, x.ndim):
        if x.shape[axis] > shape[axis]:
            x = x.narrow(axis, 0, shape[axis])
    return x


def _index(rows: Sequence[int], device: torch.device) -> slice | Tensor:
    if rows[-1] - rows[0] + 1 == len(rows):
        return slice(rows[0], rows[-1] + 1)
    return on_device(np.array(rows), device)


def _portion(x: Tensor, rows: Sequence[int], lengths: Mapping[int, int]) -> Tensor:
    x = _corner(x, [lengths.get(axis, length) for axis, length in enumerate(x.shape)])[_index(rows, x.device)]
    for axis, length in lengths.items():
        x = fit(x, axis, length)
    return x


def _write(batch: Tensor, part: Tensor, rows: Sequence[int]) -> Tensor:
    _corner(batch, part.shape)[_index(rows, batch.device)] = part.to(batch.dtype)
    return batch


class _SplitRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, portions: Sequence[Portion]) -> tuple[Tensor, ...]:
        ctx.shape, ctx.rows = x.shape, [rows for rows, _ in portions]
        return tuple(_portion(x.detach(), *portion).detach() for portion in portions)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        batch = gradients[0].new_zeros(ctx.shape)
        for rows, gradient in zip(ctx.rows, gradients):
            _write(batch, _corner(gradient, ctx.shape), rows)
        return batch, None


class _PutRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, batch: Tensor, part: Tensor, rows: Sequence[int]) -> Tensor:
        ctx.portion = rows, dict(enumerate(part.shape[1:], start=1))
        ctx.mark_dirty(batch)
        return _write(batch, part, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        # The earlier writes read only their own rows of the gradient.
        return gradient, _portion(gradient, *ctx.portion), None
