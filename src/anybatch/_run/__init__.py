"""`anybatch run` and `anybatch.patch`: batching ragged samples in a program that has no line about anybatch.

Only `DataLoader.__iter__` is replaced, in PyTorch and in Paddle. When the program starts a pass, its loader gets
a collator that pads what the framework's own would fail on. The modules, in that order:

    _environment        how the command's options reach the script's process, through `startup/sitecustomize.py`
    _patch              `patch`: waits for the frameworks and the toolkits to be imported
    _torch, _paddle     what the replaced `__iter__` does; `_per_loader` keeps their work from pass to pass
    _bucket             `--bucket`; `_order` says how a loader's sampler draws
    _reading            keeps each sample's index beside it, so that an error can name its file
    _stock_collate      the collator; `_failing_fields` finds the fields that it has to pad

PaddleSeg's and PaddleDetection's loaders get their collators from `anybatch._toolkits` instead.

This package is imported before the user's script, and must not import NumPy or a framework. So `_patch` imports
`_torch` and `_paddle`, and all that comes after them, only when a loader is first iterated.
"""

from anybatch._run._environment import environment_for, patch_from_environment
from anybatch._run._patch import Patch, patch

__all__ = ["Patch", "environment_for", "patch", "patch_from_environment"]
