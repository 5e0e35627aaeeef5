"""Which libraries are patched, each when the program imports it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from anybatch._patching import Patches, PatchOptions
from anybatch._toolkits import watch_toolkits

if TYPE_CHECKING:
    from anybatch._collate import Layout

# The module that defines each stock `DataLoader`, and ours that iterates over it.
_LOADERS = {
    "paddle.io.reader": "anybatch._run._paddle",
    "torch.utils.data.dataloader": "anybatch._run._torch",
}

_active: list[Patches] = []


class Patch:
    """What `patch` returns. `undo()` takes the changes back, and so does the end of a `with` block."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches

    def undo(self) -> None:
        self._patches.undo()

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
    """Mend the batches of PaddleSeg, PaddleDetection and stock loaders in this process, as `anybatch run` does.

    Call it before or after importing them. A second call takes the place of the first.

    Args:
        layouts: As in `Collate`, for stock loaders, and so is `fill`. The toolkits' fills come from their configs.
        bucket: Group samples of similar size, in loaders that shuffle.
        multiple_of: Round the sides of a toolkit's padded images up to a multiple of this. By default it is
            what a PaddleSeg model is found to need, and 32 in PaddleDetection.
        eval_batch_size: The most images that a toolkit evaluates at once. The score is that of batch size 1.
        calibration_size: The height and width of PaddleDetection's calibration batches, if its images
            differ in size. By default the least that holds them all.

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
    return apply(PatchOptions(layouts, fill, bucket, multiple_of, eval_batch_size, calibration_size))


def apply(options: PatchOptions) -> Patch:
    while _active:
        _active.pop().undo()
    patches = Patches(options)
    _active.append(patches)
    for theirs, ours in _LOADERS.items():
        patches.when_imported(theirs, partial(_patch_loader, patches, ours))
    watch_toolkits(patches)
    return Patch(patches)


def _patch_loader(patches: Patches, ours: str, module: ModuleType) -> None:
    """Only iteration changes. The loader's attributes stay as they are, for trainers that rebuild it."""
    stock_iter: Callable[[Any], Any] = module.DataLoader.__iter__

    @wraps(stock_iter)
    def iterate(loader: Any) -> Any:
        return import_module(ours).iterate(loader, stock_iter, patches)

    patches.set(module.DataLoader, "__iter__", iterate)
