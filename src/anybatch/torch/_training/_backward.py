"""Running a backward pass, and finding out beforehand which tensors it will give a gradient.

Most of those leaves are found by following the graph back from the loss. Reentrant checkpointing hides some:

    loss = checkpoint(lambda x: x * temperature, inputs, use_reentrant=True).sum()

This graph leads to `inputs` alone. The part with `temperature` is built in the middle of the backward pass, by
a node that then starts a backward pass of its own. Reversible layers do the same. So while a node that is
written in Python runs, we watch for calls of `backward`, and treat their graphs as we treated the first.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.overrides import TorchFunctionMode

BackwardRoot = torch.Tensor | GradientEdge
OnLeaf = Callable[[torch.Tensor], None]

# Nodes that only select or move their input. They save no tensor, so a backward pass frees nothing of theirs.
_REUSABLE_NODES = (
    "torch::autograd::AccumulateGrad",
    "AliasBackward",
    "CatBackward",
    "CloneBackward",
    "SelectBackward",
    "SliceBackward",
    "SplitBackward",
    "SplitWithSizesBackward",
    "StackBackward",
    "ToCopyBackward",
    "UnbindBackward",
    "ViewBackward",
)
_IS_NESTED = torch.Tensor.is_nested.__get__  # type: ignore[attr-defined]


def backward(loss: torch.Tensor, inputs: Iterable[torch.Tensor], on_leaf: OnLeaf) -> None:
    """`loss.backward()`, which calls `on_leaf` with each leaf before it adds to that leaf's gradient.

    If `inputs` were computed from other tensors, their graph is kept: the other half of a split micro-batch,
    or a second try, must pass through it too. PyTorch can only keep the whole graph, which takes more memory,
    so it is kept only where something would be lost.
    """
    retain_graph = any(not node.name().startswith(_REUSABLE_NODES) for node in _nodes(inputs))
    with ExitStack() as hooks:
        _announce_leaves([loss], on_leaf, hooks)
        loss.backward(retain_graph=retain_graph)


def _nodes(roots: Iterable[BackwardRoot]) -> Iterator[Node]:
    """Every node that a backward pass from `roots` would run, once."""
    pending: list[Node | None] = []
    for root in roots:
        if isinstance(root, GradientEdge):
            pending.append(root.node)
        elif root.grad_fn is not None:
            pending.append(root.grad_fn)
        elif root.requires_grad:
            pending.append(get_gradient_edge(root).node)
    seen: set[Node] = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        yield node
        for following, _ in node.next_functions:
            pending.append(following)


def _announce_leaves(roots: Iterable[BackwardRoot], on_leaf: OnLeaf, hooks: ExitStack) -> None:
    """Announce the graph's leaves now, and those of nested backward passes as they start, until `hooks` closes."""
    for node in _nodes(roots):
        if not isinstance(node, FunctionCtx):
            # `variable` is undocumented in PyTorch 2.14, and nothing else leads from a node to its leaf:
            # test_a_leaf_gets_the_gradient_of_the_overall_mean.
            leaf = getattr(node, "variable", None)
            if leaf is not None:
                on_leaf(leaf)
        # A compiled graph starts no backward pass, but it may recompute a compiled function, which
        # `torch.compile` would compile again on finding a mode: test_watching_compiles_nothing_again.
        elif node.name() != "CompiledFunctionBackward":
            watcher = _NestedPasses(on_leaf, hooks)
            hooks.callback(node.register_prehook(watcher.start).remove)
            hooks.callback(node.register_hook(watcher.stop).remove)


class _NestedPasses(TorchFunctionMode):
    """Sees the backward passes that one node starts.

    The node's hooks enter and leave the mode, since on a GPU it runs in another thread than ours. If it raises,
    the autograd engine puts that thread's modes back: test_a_failed_pass_leaves_no_mode_behind.
    """

    def __init__(self, on_leaf: OnLeaf, hooks: ExitStack) -> None:
        super().__init__()
        self.on_leaf = on_leaf
        self.hooks = hooks

    def start(self, *_: object) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]

    def stop(self, *_: object) -> None:
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        # PyTorch 2.6 does not call a mode for `autograd.backward`, but that first asks whether each root is nested.
        if func is torch.autograd.backward:
            _announce_leaves(args[0], self.on_leaf, self.hooks)
        elif func is torch.Tensor.backward or func == _IS_NESTED:
            _announce_leaves(args[:1], self.on_leaf, self.hooks)
        return func(*args, **(kwargs or {}))
