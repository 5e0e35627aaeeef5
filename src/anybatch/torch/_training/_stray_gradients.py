"""Putting back the gradients of tensors that nobody told us of, such as a learnt temperature.

A trial step calls `backward` itself, and adds to the gradient of every leaf that its loss reaches. Left there,
that would go into the first real update. To learn those leaves by watching the step, we would have to run it
under a mode, and `torch.compile` would then compile the model once for the trials and again for training. So the
leaves are looked up in the garbage collector's list before the trials. Only gradients that changed are touched.
"""

import gc
import weakref
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from anybatch.torch._edits import version_of


@contextmanager
def preserved_gradients(skip: Container[torch.Tensor]) -> Iterator[None]:
    """Put back the gradient of every leaf that exists now, but for those in `skip`."""
    with ExitStack() as undo:
        for gradient in _gradients_of_leaves(skip):
            undo.callback(gradient.restore)
        yield


class _Gradient:
    """A leaf's gradient as it is now. The references are weak, so that a trial frees what training would."""

    def __init__(self, leaf: torch.Tensor) -> None:
        self.leaf = weakref.ref(leaf)
        self.values: torch.Tensor | None = None
        if leaf.grad is not None:
            self.values = leaf.grad.detach().to("cpu", copy=True)
            self.original = weakref.ref(leaf.grad)
            self.version = version_of(leaf.grad)

    def restore(self) -> None:
        leaf = self.leaf()
        if leaf is None:
            return
        now = leaf.grad
        if self.values is None:
            if now is not None:
                leaf.grad = None
        elif now is None or now is not self.original() or version_of(now) != self.version:
            leaf.grad = self.values.to(leaf.device)


def _gradients_of_leaves(skip: Container[torch.Tensor]) -> list[_Gradient]:
    gradients = []
    for candidate in gc.get_objects():
        # `isinstance` would ask each object for its `__class__`, which wakes lazy proxies. Other subclasses of
        # Tensor are left alone for a like reason: tracers leave some behind that run code on any access.
        kind = type(candidate)
        if kind is not torch.Tensor and not issubclass(kind, nn.Parameter):
            continue
        if nn.parameter.is_lazy(candidate) or candidate.is_meta:
            continue
        if candidate.requires_grad and candidate.is_leaf and candidate not in skip:
            gradients.append(_Gradient(candidate))
    return gradients
