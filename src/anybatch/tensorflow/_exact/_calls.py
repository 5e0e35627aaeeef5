"""A call of `exact`, with what Keras passes beside a layer's output: masks, logits and added losses."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf

from anybatch._core import BatchError, BatchWarning, owner_of
from anybatch._exact import traced
from anybatch.tensorflow._exact._internals import ATTACHED, take_added_losses
from anybatch.tensorflow._exact._kernels import KERNELS
from anybatch.tensorflow._exact._reader import TensorFlowReader

Tensor = traced.Tensor
Attachments = list[dict[str, Tensor]]
"""For each leaf of an output, the tensors that Keras has attached to it."""


def attachments_of(output: Any) -> Attachments:
    attachments = []
    for leaf in tf.nest.flatten(output):
        found = {name: getattr(leaf, name, None) for name in ATTACHED}
        attachments.append({name: x for name, x in found.items() if isinstance(x, tf.Tensor)})
    return attachments


def attach(output: Any, attachments: Attachments) -> Any:
    for leaf, found in zip(tf.nest.flatten(output), attachments):
        for name, x in found.items():
            setattr(leaf, name, x)
    return output


def mean_of_samples(values: Tensor, counted: Tensor) -> Tensor:
    """`counted` is 1 for a real sample and 0 for a filler row, whose value is 0 too."""
    return tf.reduce_sum(values) / tf.cast(tf.maximum(tf.reduce_sum(counted), 1), values.dtype)


class _Result(NamedTuple):
    output: Any
    attachments: Attachments
    added_loss: Tensor | None
    counted: Tensor | None


class Calls:
    """What the wrappers of all kinds of model share."""

    def __init__(self, model: Any, *, strict: bool, with_sizes: bool) -> None:
        self.model = model
        self.strict = strict
        self.with_sizes = with_sizes
        reader = TensorFlowReader(model, finish=self._with_extras)
        self.exact = traced.Exact(reader, strict=strict, with_sizes=with_sizes)
        self.exact.warns = False
        self._warned: set[str] = set()

    def _warn(self, frames: int) -> None:
        """The user's call is that many frames above the caller, which is further than the driver would look."""
        for reason in self.exact.fallbacks:
            if reason not in self._warned:
                self._warned.add(reason)
                message = f"exact runs samples one at a time, which is slower: {reason}."
                warnings.warn(message, BatchWarning, stacklevel=frames + 2)

    def _with_extras(self, output: Any) -> _Result:
        losses = take_added_losses(owner_of(self.model))
        if not losses:
            return _Result(output, attachments_of(output), None, None)
        total = tf.add_n([tf.cast(tf.reduce_sum(loss), tf.float32) for loss in losses])
        return _Result(output, attachments_of(output), total, tf.ones(()))

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Tensor | None]:
        """What the caller gets, and the mean over the samples of what the layers gave to `add_loss`."""
        _refuse_unreadable(args, kwargs)
        outputs = self.exact.run(args, kwargs)
        self._warn(4)
        result = outputs.whole()
        output = attach(result.output, result.attachments)
        added = None if result.added_loss is None else mean_of_samples(result.added_loss, result.counted)
        if not self.with_sizes:
            return output, added
        own = [
            (path[1:], leaf)
            for path, leaf in zip(outputs.structure.paths, outputs.leaves)
            if path[0] == "output"
        ]
        structure = replace(outputs.structure, paths=[path for path, _ in own])
        sizes = traced.Outputs([leaf for _, leaf in own], structure).sizes(KERNELS)
        return (output, sizes), added

    def per_sample(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        _refuse_unreadable(args, kwargs)
        results = self.exact.per_sample(*args, **kwargs)
        self._warn(2)
        return [result and attach(result.output, result.attachments) for result in results]


def _refuse_unreadable(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for leaf in tf.nest.flatten((args, kwargs)):
        if isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor)):
            raise BatchError(
                f"exact takes padded tensors, but it got a {type(leaf).__name__}. Batch that field with Pad()."
            )
        if isinstance(leaf, tf.Tensor) and leaf.shape.rank is None:
            raise BatchError(
                "exact needs the rank of each input. Give it with tf.ensure_shape(x, [None, ...])."
            )
        if getattr(leaf, ATTACHED[0], None) is not None:
            raise BatchError(
                "An input carries a Keras mask, which the model would not see. Put the layer that made it inside "
                "the model, or pass the mask as an argument with its own sizes:\n"
                '  exact(model)(tf.identity(x), mask=mask, sizes={"": x_sizes, "mask": mask_sizes})'
            )
