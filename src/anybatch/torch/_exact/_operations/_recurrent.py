"""The functions behind `nn.LSTM`, `nn.GRU` and `nn.RNN`."""

from collections.abc import Sequence

import torch

from anybatch._core import Tree
from anybatch._exact import OpCall, Value, rules
from anybatch.torch._exact._operations._arguments import as_list
from anybatch.torch._exact._operations._table import rule


@rule(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
def recurrent(
    call: OpCall, input: Value, hx: Value | Sequence[Value], params: Sequence[Value], *options: Tree
) -> list[Value]:
    # The overload for a PackedSequence has its batch sizes second, and its weights fourth.
    call.tape.require(len(options) == 6 and isinstance(options[0], bool))
    *settings, batch_first = options
    return rules.recurrent(call, input, as_list([hx]), params, batch_first=batch_first, settings=settings)
