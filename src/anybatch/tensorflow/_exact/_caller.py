"""A call of `exact`, with what Keras passes beside a layer's output: masks, logits and added losses.

Keras keeps a mask as an attribute of a tensor, and an added loss in a list on the layer. A trace would lose both. So
they become further outputs of the traced model, and are put back on the batch's results afterwards.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

import tensorflow as tf

from anybatch._core import BatchError, BatchWarning, Tree, owner_of
from anybatch._exact import traced
from anybatch.tensorflow._exact._internals import KERAS_LOGITS, KERAS_MASK, take_added_losses
from anybatch.tensorflow._exact._kernels import KERNELS
from anybatch.tensorflow._exact._reader import TensorFlowReader

Attachments = list[dict[str, tf.Tensor]]
"""For each leaf of an output, the tensors that Keras has attached to it, by attribute."""


def attachments_of(output: Tree) -> Attachments:
    attachments = []
    for leaf in tf.nest.flatten(output):
        attached = {}
        for name in (KERAS_MASK, KERAS_LOGITS):
            value = getattr(leaf, name, None)
            if isinstance(value, tf.Tensor):
                attached[name] = value
        attachments.append(attached)
    return attachments


def attach(output: Tree, attachments: Attachments) -> Tree:
    for leaf, attached in zip(tf.nest.flatten(output), attachments):
        for name, value in attached.items():
            setattr(leaf, name, value)
    return output


class _OutputWithExtras(NamedTuple):
    output: Tree
    attachments: Attachments
    added_loss: tf.Tensor | None
    is_real: tf.Tensor | None
    """1 in the trace. So on the batch it is 1 for a real sample, and 0 for a filler row."""


class ExactCaller:
    """Runs a model of any kind on padded batches. Each wrapper has one."""

    def __init__(self, model: Callable[..., Tree], *, strict: bool, with_sizes: bool) -> None:
        self.model = model
        self.strict = strict
        self._with_sizes = with_sizes
        reader = TensorFlowReader(model, finish=self._with_extras)
        self.driver = traced.TracedExact(reader, strict=strict, with_sizes=with_sizes)
        # The user's call is further up the stack than the driver would look, so the warnings come from here.
        self.driver.warns = False
        self._warned: set[str] = set()

    def run(self, args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[Tree, tf.Tensor | None]:
        """What the user gets, and the mean over the samples of what the layers gave to `add_loss`."""
        _check_arguments(args, kwargs)
        outputs = self.driver.run(args, kwargs)
        self._warn_of_fallbacks(stacklevel=6)
        result = outputs.whole()
        output = attach(result.output, result.attachments)
        added_loss = None
        if result.added_loss is not None:
            count = tf.maximum(tf.reduce_sum(result.is_real), 1)
            added_loss = tf.reduce_sum(result.added_loss) / count
        if self._with_sizes:
            return (output, _sizes_of_output(outputs)), added_loss
        return output, added_loss

    def per_sample(self, args: tuple[object, ...], kwargs: dict[str, object]) -> list[Tree]:
        _check_arguments(args, kwargs)
        results = self.driver.per_sample(*args, **kwargs)
        self._warn_of_fallbacks(stacklevel=4)
        return [None if result is None else attach(result.output, result.attachments) for result in results]

    def _with_extras(self, output: Tree) -> _OutputWithExtras:
        losses = take_added_losses(owner_of(self.model))
        if not losses:
            return _OutputWithExtras(output, attachments_of(output), None, None)
        total = tf.add_n([tf.cast(tf.reduce_sum(loss), tf.float32) for loss in losses])
        return _OutputWithExtras(output, attachments_of(output), total, tf.ones(()))

    def _warn_of_fallbacks(self, *, stacklevel: int) -> None:
        for reason in self.driver.fallbacks:
            if reason not in self._warned:
                self._warned.add(reason)
                message = f"exact runs samples one at a time, which is slower: {reason}."
                warnings.warn(message, BatchWarning, stacklevel=stacklevel)


def _sizes_of_output(outputs: traced.BatchOutputs) -> dict[Hashable, tf.Tensor]:
    """The tables of the model's own output, by the paths that they have without the extras."""
    paths = []
    leaves = []
    for path, leaf in zip(outputs.structure.paths, outputs.leaves):
        if path[0] == "output":
            paths.append(path[1:])
            leaves.append(leaf)
    return traced.BatchOutputs(leaves, replace(outputs.structure, paths=paths)).sizes(KERNELS)


def _check_arguments(args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    for leaf in tf.nest.flatten((args, kwargs)):
        if isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor)):
            raise BatchError(
                f"exact takes padded tensors, but it got a {type(leaf).__name__}. Batch that field with Pad()."
            )
        if isinstance(leaf, tf.Tensor) and leaf.shape.rank is None:
            raise BatchError(
                "exact needs the rank of each input. Give it with tf.ensure_shape(x, [None, ...])."
            )
        if getattr(leaf, KERAS_MASK, None) is not None:
            raise BatchError(
                "An input carries a Keras mask, which the model would not see. Put the layer that made it inside "
                "the model, or pass the mask as an argument with its own sizes:\n"
                '  exact(model)(tf.identity(x), mask=mask, sizes={"": x_sizes, "mask": mask_sizes})'
            )
