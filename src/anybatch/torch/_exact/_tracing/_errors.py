"""How a run of the model ends early, and how fallbacks are reported."""

import traceback
from typing import NamedTuple

from torch import nn

from anybatch._core import BatchError
from anybatch.torch._exact._internals import is_batch_norm


def clear_frames(error: BaseException | None) -> None:
    """Drop the locals that an error's traceback holds. Stand-ins among them would look retained by the model."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


class NeedsPlainCalls(Exception):
    """The model does something that only a plain call on each sample gets right. The message says what."""


class RestartModel(Exception):
    """A submodule that ran again for some samples has left state behind, so the model must start over."""

    def __str__(self) -> str:
        return "takes different paths in a submodule that keeps state"


class FallbackNote(NamedTuple):
    """One thing that did not run on the whole batch, and why."""

    modules: tuple[nn.Module, ...]
    """The modules that were running, from the outermost."""
    reason: str
    operation: str | None = None
    """The name of the function, if only that function ran for each sample."""


def has_training_batch_norm(module: nn.Module) -> bool:
    return any(part.training and is_batch_norm(part) for part in module.modules())


def batch_norm_error(reason: str, place: str = "the model") -> BatchError:
    """The error for a call in which BatchNorm would see only some of the batch."""
    return BatchError(
        f"BatchNorm in training needs the whole batch, but {place} {reason}.\n"
        "Move that code into a submodule that holds no BatchNorm, or freeze the statistics:\n"
        "  for module in model.modules():\n"
        "      if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):\n"
        "          module.eval()"
    )
