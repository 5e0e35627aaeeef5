"""The public collator. It finds the loader that is calling, and passes its context to the pure `collate_samples`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from anybatch._collate import CollateContext, Collator, as_samples, collate_samples
from anybatch._core import Tree
from anybatch._loader import _foreign
from anybatch._loader._caller import Caller, Fetched, current_caller


@dataclass(frozen=True, repr=False, eq=False)
class Collate(Collator):
    """Batch a list of samples, or a dict of columns. Pass it to any loader as `collate_fn`.

    Structure is kept. Arrays, images and flat lists of numbers are padded to `[B, ...]`, numbers become
    `[B]`, and everything else stays a list of B entries. Python numbers become int64, float64 or bool. A PIL
    image has the shape that `np.asarray` gives it.

    Args:
        layouts: How to batch each field, by path: `"target.boxes"`, `"1.*"`, `""` for the root.
        fill: The fill for every field whose layout gives none.
        with_sizes: Return `(batch, sizes)`. `sizes` maps the path of each padded or packed field,
            and of each mask, to `[B, ndim]`, every sample's own shape. Left padding and packed rows add a
            table that says where the samples lie, such as `"ids.left_padding"`.
        framework: `"numpy"`, `"torch"`, `"paddle"`, `"tensorflow"` or `"jax"`. By default that of the
            samples' arrays, and NumPy if there are none.
        real: The key for a boolean `[B]` at the root of the batch, False on filler rows.
        skip_none: Leave out samples that are None, and log how many. A key stores that count in the
            batch instead. A batch with no sample left is None.

    Examples:
        >>> import numpy as np, anybatch as ab
        >>> samples = [{"image": np.ones((3, 4, 6)), "id": 7}, {"image": np.ones((3, 5, 2)), "id": 8}]
        >>> batch, sizes = ab.Collate(with_sizes=True)(samples)
        >>> batch["image"].shape, batch["id"].tolist(), sizes["image"].tolist()
        ((2, 3, 5, 6), [7, 8], [[3, 4, 6], [3, 5, 2]])
    """

    def __call__(self, samples: Iterable[Tree] | Mapping[Any, Tree]) -> Tree:
        caller = current_caller() or _find_framework_caller(self)
        if caller is None:
            return collate_samples(self, as_samples(samples), CollateContext())
        try:
            given = as_samples(samples)
            context = caller.context(given, needs_fillers=self.real is not None)
            return caller.deliver(collate_samples(self, given, context))
        except Exception as error:
            return caller.fail(error)


def collate_under_stock_loader(collator: Collate, fetched: Fetched) -> Tree:
    """For code that knows the indices, but runs inside a framework's own loader, which would hang on an error."""
    caller = _find_framework_caller(collator) or Caller(None)
    try:
        return fetched.collate(collator)
    except Exception as error:
        return caller.fail(error)


def _find_framework_caller(collator: Collate) -> Caller | None:
    """A framework's own loader, if one is calling. It sets no `Caller`, so the call stack is searched."""
    caller = None
    if "paddle.io" in sys.modules:
        caller = _foreign.find_paddle_caller(collator)
    if caller is None and "torch.utils.data" in sys.modules:
        caller = _foreign.find_torch_caller(collator)
    return caller


collate = Collate()
