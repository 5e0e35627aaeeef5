"""Recurrent layers, run on packed sequences so that each stops at its own last step."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from anybatch._exact import HostFrame
from anybatch.torch._exact._kernels._registry import kernel


@kernel
def recur(
    function: Callable[..., Sequence[Tensor]],
    x: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    settings: Sequence[object],
    batch_first: bool,
    frame: HostFrame,
    key: int | None,
) -> list[Tensor]:
    """All the sequences of all the samples as one batch. `key` is None if their lengths are the same."""
    if not batch_first:
        x = x.transpose(1, 2)
    rows_and_sequences = x.shape[:2]
    x = x.flatten(0, 1)
    states = [state.transpose(0, 1).flatten(1, 2).contiguous() for state in states]
    if key is None:
        output, *states = function(x, _as_argument(states), weights, *settings, True)
    else:
        lengths = torch.tensor(frame.lengths(key), device="cpu").repeat_interleave(rows_and_sequences[1])
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        states = [state[:, packed.sorted_indices] for state in states]
        data, *states = function(packed.data, packed.batch_sizes, _as_argument(states), weights, *settings)
        output = pad_packed_sequence(packed._replace(data=data), batch_first=True, total_length=x.shape[1])[0]
        states = [state[:, packed.unsorted_indices] for state in states]
    output = torch.unflatten(output, 0, rows_and_sequences)
    if not batch_first:
        output = output.transpose(1, 2)
    last = [torch.unflatten(state, 1, rows_and_sequences).transpose(0, 1) for state in states]
    return [output, *last]


def _as_argument(states: list[Tensor]) -> Tensor | list[Tensor]:
    return states if len(states) > 1 else states[0]
