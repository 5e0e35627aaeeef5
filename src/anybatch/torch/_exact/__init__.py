"""`exact` for PyTorch: it traces a model's Python on every call, and runs the traced operations on the whole batch.

`anybatch._exact` holds what all frameworks share: sizes as formulas, the rules, the graph and the choice of route.
This package connects that to PyTorch. The model is called once with *stand-ins*: tensors without data that have the
shape of one sample, with a symbol for each ragged length. A `TorchFunctionMode` intercepts each PyTorch call and
adds it to a graph, which runs on the padded batch when a value is needed, usually when the model returns.

    >>> import torch
    >>> def model(x):                     # x is a stand-in of shape [1, t]
    ...     return x.sum(1) / x.shape[1]  # two operations join the graph, and nothing is computed yet
    >>> exact(model)(torch.tensor([[2.0, 4.0, 6.0], [1.0, 9.0, 9.0]]), [3, 1])
    tensor([4., 1.])

One call, in order:

    _module        `Exact.forward` is called with a batch and its sizes.
    _inputs/       The arguments are checked and split into per-sample tensors and shared values.
    _runner        `Runner` adds what earlier calls found: which axes are ragged.
    _batch_call    `BatchCall` creates a trace (`_tracing/`), and calls the model with stand-ins (`_stand_ins/`).
    _reader/       Each PyTorch call is intercepted, lowered by its rule (`_operations/`), and added to the graph.
    _submodules/   If samples took different paths through a submodule, it runs again for the rest of them.
    _backend       The graph runs, in `anybatch._exact`, and calls the PyTorch code in `_kernels/`.
    _outputs/      The results become the model's usual output, or one output for each sample.

Used along the way:

    _plain_calls     the last resort, which calls the model on one sample at a time
    _batch_axis      finds the batch axis of results that no rule has tracked
    _checkpoints     activation checkpointing for operations that run later than they were issued
    _rates           the numbers of the cost model
    _tensor_traits   PyTorch's part of a tensor's `Spec`, and small questions about real tensors
    _nested          the tree walker for a model's arguments and outputs
    _internals       every private interface of PyTorch that we use

Only lowerings are cached. They hold no tensor and nothing else of the model's, so no state can go stale.

Operations on samples are deferred, while operations on weights alone run at once. A model could notice that only
where order matters, and each such case has one module:

    Python needs a value                     what it depends on is computed now     `_reader/_no_rule`
    a write to a real tensor that is needed  the deferred operations run first      `_reader/_shared`
    a stand-in is edited in place            it and its views get new variables     `_stand_ins/_tensors`
    the generator changes before dropout     dropout draws from the earlier state   `_tracing/_randomness`
    the model stores a stand-in              it becomes a real tensor at the end    `_outputs/_retained`

To make another PyTorch function run on the batch, follow the steps in `_operations/__init__.py`.
"""

from anybatch.torch._exact._module import (
    Exact,
    estimate_of,
    exact,
    exact_with_known_axes,
    is_strict,
    lowerings_made,
    model_of,
    per_sample_with_axes,
)
from anybatch.torch._exact._nested import (
    IMMUTABLE_TYPES,
    MODEL_WALKER,
    Arguments,
    children_of,
    close_objects,
    flatten,
    leaves_with_paths,
    map_nested,
    open_objects,
    tensor_leaves,
    tensors_in,
    with_leaves,
)
from anybatch.torch._exact._operations import register_rule
from anybatch.torch._exact._rates import rates_of

__all__ = [
    "IMMUTABLE_TYPES",
    "MODEL_WALKER",
    "Arguments",
    "Exact",
    "children_of",
    "close_objects",
    "estimate_of",
    "exact",
    "exact_with_known_axes",
    "flatten",
    "is_strict",
    "leaves_with_paths",
    "lowerings_made",
    "map_nested",
    "model_of",
    "open_objects",
    "per_sample_with_axes",
    "rates_of",
    "register_rule",
    "tensor_leaves",
    "tensors_in",
    "with_leaves",
]
