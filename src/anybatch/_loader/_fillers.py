"""Whether the TensorFlow and JAX loaders complete a short batch with filler rows.

Filler rows keep shapes static, but a training loop must leave them out, and Keras would count them in its loss.
So by default, batches in the form that Keras reads get none, and other batches do. The user's `fillers=` overrides
that. This module makes the choice, and warns where doing without has a cost or is not possible.
"""

import warnings
from dataclasses import replace

from anybatch._collate import Pack
from anybatch._core import BatchWarning
from anybatch._loader._collate_fn import Collate
from anybatch._plan import ShortBatches

# Why batches cannot do without filler rows.
_PACKED = "packed fields have static totals"
_ONE_SHAPE_PER_STEP = "all processes need one shape at each step"
RANK_LEFT_OVER = "a rank has no sample left at the last step"
_EVALUATE_UNSHARDED = "Train with drop_last=True, and evaluate all samples in each process:\n  world_size=1"
_ALTERNATIVES = {
    _PACKED: "Pad those fields instead, or leave short batches out:\n  drop_last=True",
    _ONE_SHAPE_PER_STEP: _EVALUATE_UNSHARDED,
    RANK_LEFT_OVER: _EVALUATE_UNSHARDED,
}

# Why batches without filler rows may have more shapes than max_shapes.
UNKNOWN_COUNTS = "the number of samples of each shape is not known beforehand"
SPLIT_FOR_RANKS = "some batches are split so that all ranks take the same number of steps"

RESUME_WITH_FILLERS = "If it was saved from batches that had filler rows, pass:\n  fillers=True"
_OWN_LOOP = 'For a loop of your own, which leaves out the rows that real="real" marks:\n  fillers=True'


def checked_fillers(fillers: object) -> bool | None:
    if fillers is not None and not isinstance(fillers, bool):
        raise TypeError(f"fillers is True, False or None; got {fillers!r}.")
    return fillers


def decide_fillers(
    collator: Collate, sample: object, *, max_shapes: int | None, drop_last: bool, one_shape: bool = False
) -> Collate:
    """The collator with the choice made. With no `sample` it may be left to each batch.

    `one_shape` says that several ranks must have the same static shape at each step.
    """
    layouts = (collator.layouts or {}).values()
    packs = max_shapes is not None and any(isinstance(layout, Pack) for layout in layouts)
    if sample is None and collator._fillers is None:
        if packs:
            return replace(collator, _fillers=True)
        return collator
    if collator._adds_fillers(sample):
        return replace(collator, _fillers=True)
    if max_shapes is not None and (packs or one_shape):
        if drop_last:
            return replace(collator, _fillers=True)
        reason = _PACKED if packs else _ONE_SHAPE_PER_STEP
        return with_needed_fillers(collator, reason, forbidden=collator._fillers is False)
    return replace(collator, _fillers=False)


def with_needed_fillers(collator: Collate, reason: str, *, forbidden: bool) -> Collate:
    """For batches that should have no filler rows, and cannot do without."""
    problem = f"These batches need filler rows, since {reason}."
    advice = f"{_ALTERNATIVES[reason]}\n{_OWN_LOOP}"
    if forbidden:
        raise ValueError(f"fillers=False cannot be kept. {problem} {advice}")
    _warn(f"{problem} Keras would count them in its loss, its metrics and its predictions. {advice}")
    return replace(collator, _fillers=True)


def warn_of_more_shapes(reason: str) -> None:
    _warn(
        f"Short batches get no filler rows, and may add shapes beyond max_shapes, since {reason}. That costs "
        f"compilations, and changes no result.\n{_OWN_LOOP}"
    )


def warn_of_cost_without_fillers(short: ShortBatches) -> None:
    """Warn if doing without filler rows gives up the bound on shapes, or over half of the batch size."""
    if not short.bounded:
        warn_of_more_shapes(UNKNOWN_COUNTS)
    size = short.options.batch_size
    if short.lowered_from is not None and size is not None and 2 * size < short.lowered_from:
        _warn(
            f"The batch size is {size} and not {short.lowered_from}, since short batches get no filler rows "
            "and max_shapes leaves them no shapes of their own. Raise max_shapes, or leave them out:\n"
            f"  drop_last=True\n{_OWN_LOOP}"
        )


def _warn(message: str) -> None:
    warnings.warn(message, BatchWarning, stacklevel=3)
