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

from anybatch._exact import BatchSlice
from anybatch.torch._exact._kernels._bit_masks import has_tangent
from anybatch.torch._exact._kernels._padding import RealRegion, fit, on_device, widened
from anybatch.torch._exact._kernels._registry import KERNELS, kernel

KERNELS.update(contiguous=Tensor.contiguous)

Move = Callable[[Tensor], Tensor]


def moved(x: Tensor, move: Move, inverse: Move) -> Tensor:
    """`move(x)`, which must be new memory, with `inverse` as its derivative."""
    if not _is_recorded(x):
        return move(x)
    result: Tensor = _MoveElements.apply(x, move, inverse)
    return result


def _is_recorded(*tensors: Tensor) -> bool:
    """Whether only a backward pass needs derivatives. PyTorch's own functions carry tangents."""
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return needs_gradient and not any(map(has_tangent, tensors))


class _MoveElements(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, move: Move, inverse: Move) -> Tensor:
        ctx.moves = inverse, move
        return move(x)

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


def real_indices(where: RealRegion) -> Tensor:
    """Where the real positions are, if the samples and the ragged axes are flattened into one."""
    if "places" not in where.cache:
        where.cache["places"] = on_device(np.flatnonzero(where.on_host()), where.real.device)
    places: Tensor = where.cache["places"]
    return places


@kernel
def pack(x: Tensor, where: RealRegion) -> Tensor:
    """A row for each real position, in which the ragged axes have length 1."""
    count = len(where.axes)
    all_rows = x.movedim(where.axes, tuple(range(1, count + 1))).flatten(0, count)
    rows = pick_rows(all_rows, real_indices(where))
    shape = [len(rows), *x.shape[1:]]
    for axis in where.axes:
        shape[axis] = 1
    return rows.view(shape)


@kernel
def unpack(x: Tensor, where: RealRegion) -> Tensor:
    rows = place_rows(x.squeeze(where.axes), real_indices(where), where.real.numel())
    batch = rows.view(*[where.real.shape[axis] for axis in (0, *where.axes)], *rows.shape[1:])
    return batch.movedim(tuple(range(1, len(where.axes) + 1)), where.axes)


@kernel
def repeat_for_positions(x: Tensor, where: RealRegion) -> Tensor:
    samples = (real_indices(where) // where.real[0].numel()).to(x.device)
    return moved(x, partial(_picked, samples), partial(_summed, samples, len(x)))


def _summed(index: Tensor, count: int, x: Tensor) -> Tensor:
    """Add the rows into `count` rows. They are added one by one, so in bfloat16 a sum of ones would stop at 256."""
    precise = widened(x)
    return precise.new_zeros(count, *x.shape[1:]).index_add(0, index, precise).to(x.dtype)


def split(x: Tensor, portions: Sequence[BatchSlice]) -> list[Tensor]:
    """Parts of a batch that share no row. Each may be a view."""
    if len(portions) == 1 or not _is_recorded(x):
        return [_portion(x, *portion) for portion in portions]
    return list(_SplitRows.apply(x, portions))


def put(batch: Tensor | None, part: Tensor, rows: Sequence[int], whole: BatchSlice) -> Tensor:
    """Write a group's result to rows of the batch that nothing has been written to yet."""
    if batch is None:
        all_rows, lengths = whole
        shape = [len(all_rows), *part.shape[1:]]
        for axis in range(1, part.ndim):
            shape[axis] = lengths.get(axis, shape[axis])
        batch = _zeros_like(part, shape)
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
    """`x` cropped to at most these lengths, on all axes but the first."""
    for axis in range(1, x.ndim):
        if x.shape[axis] > shape[axis]:
            x = x.narrow(axis, 0, shape[axis])
    return x


def _index(rows: Sequence[int], device: torch.device) -> slice | Tensor:
    if rows[-1] - rows[0] + 1 == len(rows):
        return slice(rows[0], rows[-1] + 1)
    return on_device(np.array(rows), device)


def _portion(x: Tensor, rows: Sequence[int], lengths: Mapping[int, int]) -> Tensor:
    """Some rows of `x`, cropped or padded to `lengths` on those axes."""
    shape = [lengths.get(axis, length) for axis, length in enumerate(x.shape)]
    x = _corner(x, shape)[_index(rows, x.device)]
    for axis, length in lengths.items():
        x = fit(x, axis, length)
    return x


def _write(batch: Tensor, part: Tensor, rows: Sequence[int]) -> Tensor:
    _corner(batch, part.shape)[_index(rows, batch.device)] = part.to(batch.dtype)
    return batch


class _SplitRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, portions: Sequence[BatchSlice]) -> tuple[Tensor, ...]:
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
