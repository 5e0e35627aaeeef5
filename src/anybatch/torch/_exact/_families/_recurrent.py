"""LSTM, GRU and plain recurrent layers, run on packed sequences so that each stops at its own last step."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from anybatch.torch._exact._nested import flatten, map_nested
from anybatch.torch._exact._program import Frame
from anybatch.torch._exact._rules import Call, rule
from anybatch.torch._exact._symbols import Expr
from anybatch.torch._exact._tape import FRAME, Key, Value


@rule(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
def recurrent(call: Call, x: Value, state: Any, weights: Any, *options: Any) -> list[Value]:
    tape = call.tape
    tape.require(x.rank == 3 and len(options) == 6)
    *_, dropout, training, _, batch_first = options
    x = tape.fixed(x, [2])
    steps, sequences = x.shape[1::-1] if batch_first else x.shape[:2]
    states = [tape.conform(h, [h.shape[0], sequences, h.shape[2]]) for h in flatten(state)]
    tape.repeatable &= not (training and dropout)
    arguments = [tape.tensor(h, 1) for h in states], map_nested(tape.weight, weights), options
    key = Key(steps) if isinstance(steps, Expr) else None
    slot = tape.emit(_recur, call.function, tape.tensor(x, 1), *arguments, FRAME, key, host=True)
    shapes = [
        (*x.shape[:2], call.example[0].shape[2]),
        *((h.shape[0], sequences, h.shape[2]) for h in states),
    ]
    return [
        tape.value(tape.emit(Tensor.to, part, example.dtype), shape, 1)
        for part, shape, example in zip(tape.unpack(slot, len(shapes)), shapes, call.example)
    ]


def _recur(
    function: Any, x: Tensor, states: list[Tensor], weights: Any, options: Any, frame: Frame, key: int | None
) -> list[Tensor]:
    *settings, batch_first = options
    x = x if batch_first else x.transpose(1, 2)
    folded, x = x.shape[:2], x.flatten(0, 1)
    states = [h.transpose(0, 1).flatten(1, 2).contiguous() for h in states]
    if key is None:
        output, *states = function(x, states if len(states) > 1 else states[0], weights, *settings, True)
    else:
        lengths = torch.tensor(frame.lengths(key), device="cpu").repeat_interleave(folded[1])
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        states = [h[:, packed.sorted_indices] for h in states]
        data, *states = function(
            packed.data, packed.batch_sizes, states if len(states) > 1 else states[0], weights, *settings
        )
        output = pad_packed_sequence(packed._replace(data=data), batch_first=True, total_length=x.shape[1])[0]
        states = [h[:, packed.unsorted_indices] for h in states]
    output = output.unflatten(0, folded)
    return [
        output if batch_first else output.transpose(1, 2),
        *(h.unflatten(1, folded).transpose(0, 1) for h in states),
    ]
