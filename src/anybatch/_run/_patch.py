"""`anybatch.patch`, and which libraries it changes, each when the program imports it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial, wraps
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from anybatch._patching import Patcher, PatchOptions
from anybatch._toolkits import watch_toolkits

if TYPE_CHECKING:
    from anybatch._collate import Layout

# The module that defines each framework's `DataLoader`, and our module that iterates over it.
_LOADERS = {
    "paddle.io.reader": "anybatch._run._paddle",
    "torch.utils.data.dataloader": "anybatch._run._torch",
}

_active: list[Patcher] = []


class Patch:
    """The changes that `anybatch.patch` has made.

    They last until `undo()` is called, a `with` block on this object ends, or `patch` is called again.
    """

    def __init__(self, patcher: Patcher) -> None:
        self._patcher = patcher

    def undo(self) -> None:
        """Take all the changes back. A second call does nothing."""
        self._patcher.undo()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return "<anybatch's patches: undo() takes them back>"


def patch(
    layouts: Mapping[Any, Layout] | None = None,
    *,
    fill: float | Sequence[float] | str | None = None,
    bucket: bool = False,
    multiple_of: int | None = None,
    eval_batch_size: int | None = None,
    calibration_size: Sequence[int] | None = None,
) -> Patch:
    """Make the loaders in this process batch samples of different shapes, as `anybatch run` does for a script.

    It covers PaddleSeg, PaddleDetection, and every PyTorch or Paddle `DataLoader` that has no `collate_fn`. Such a
    loader keeps the structure of its batches, and only the fields that would not stack are padded. Call it before or
    after importing the frameworks. A second call takes the place of the first.

    Args:
        layouts: The layout of each field, as in `Collate`. With a layout that is more than a fill, such as `Keep()`,
            `Collate` makes the whole batch in its own structure. A loader whose samples lack a field says so
            in one line, and goes on.
        fill: The value for all padding, as in `Collate`. The toolkits' fills come from their configs instead.
        bucket: Regroup the samples that a shuffling loader draws for an epoch, so that a batch has similar sizes.
        multiple_of: Round the sides of a toolkit's padded images up to a multiple of this. By default it is
            what a PaddleSeg model is found to need, and 32 in PaddleDetection.
        eval_batch_size: The most images that a toolkit evaluates at once. The score is that of batch size 1.
        calibration_size: The height and width of PaddleDetection's calibration batches. By default it is the
            smallest size in multiples of 32 that holds every image.

    Returns:
        A `Patch`, which can undo the changes.

    Examples:
        >>> import torch, anybatch as ab
        >>> loader = torch.utils.data.DataLoader([torch.ones(2), torch.ones(3)], batch_size=2)
        >>> with ab.patch():
        ...     next(iter(loader)).tolist()
        [[1.0, 1.0, 0.0], [1.0, 1.0, 1.0]]
    """
    from anybatch._loader import Collate
    from anybatch._plan import check_integer

    Collate(layouts, fill=fill)  # Raises now for what is neither a layout nor a fill.
    for name, value in (("multiple_of", multiple_of), ("eval_batch_size", eval_batch_size)):
        if value is not None:
            check_integer(name, value, 1)
    if calibration_size is not None:
        if not isinstance(calibration_size, Sequence) or len(calibration_size) != 2:
            raise ValueError(f"calibration_size is a height and a width; got {calibration_size!r}.")
        calibration_size = [check_integer("calibration_size", side, 1) for side in calibration_size]
    return apply_patches(PatchOptions(layouts, fill, bucket, multiple_of, eval_batch_size, calibration_size))


def apply_patches(options: PatchOptions) -> Patch:
    while _active:
        _active.pop().undo()
    patcher = Patcher(options)
    _active.append(patcher)
    for loader_module, our_module in _LOADERS.items():
        patcher.when_imported(loader_module, partial(_patch_loader, patcher, our_module))
    watch_toolkits(patcher)
    return Patch(patcher)


def _patch_loader(patcher: Patcher, our_module: str, module: ModuleType) -> None:
    """Only iteration changes. The loader's attributes stay as they are, for trainers that rebuild it."""
    stock_iter = module.DataLoader.__iter__

    @wraps(stock_iter)
    def iterate(loader: object) -> object:
        return import_module(our_module).iterate(loader, stock_iter, patcher)

    patcher.set(module.DataLoader, "__iter__", iterate)
