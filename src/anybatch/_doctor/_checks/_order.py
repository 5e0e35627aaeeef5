"""Samples whose axes are in another order than the rest, and items that are lists of samples."""

from __future__ import annotations

import numpy as np

from anybatch._collate import NUMPY_SIZE_OPS, axis_order_checks
from anybatch._core import Array
from anybatch._doctor._context import CheckContext
from anybatch._doctor._scanning import ScannedField


def check_axis_order(context: CheckContext) -> None:
    """By the collator's own rules, over the whole dataset."""
    columns = [context.column(field) for field in context.arrays]
    for field, column in zip(context.arrays, columns):
        rows = np.flatnonzero(field.has_shape & (field.shapes > 0).all(axis=1))
        if field.usual.kind != "array" or column.declared_axes() is not None or len(rows) < 2:
            continue
        table = field.shapes[rows].astype(np.int64)
        bounds = list(zip(table.min(axis=0).tolist(), table.max(axis=0).tolist()))
        for check in axis_order_checks(column, bounds, columns):
            odd = check.find(NUMPY_SIZE_OPS, lambda _, table=table: table)  # type: ignore[misc]
            if odd.any():
                _report(context, field, rows[odd], rows[~odd])
                break


def _report(context: CheckContext, field: ScannedField, odd: Array, usual: Array) -> None:
    message = f"{field.name} has its axes in different orders, as in {context.share(odd)}."
    if len(usual):
        message = (
            f"{field.name} has its axes in another order in {context.share(odd)}. "
            f"The rest are like: {field.describe(int(usual[0]))}."
        )
    advice = "Move their axes where they are loaded, with a transpose and not a reshape."
    context.report("axes", "error", field.path, odd, message, advice=advice, leave_out=True)


def check_lists_of_samples(context: CheckContext) -> None:
    """Find out whether each item is a list of like samples, as MONAI's random crops are."""
    context.flattens = context.collator._rules.flattens
    entries = [field for field in context.fields if len(field.path) == 1]
    root = context.all_fields.get(())
    if context.flattens or root is None or root.usual.kind != "tuple" or not entries:
        return
    item = context.sample(int(root.groups[0].rows[0]))
    if not isinstance(item, list) or not item or context.collator.layouts:
        return
    are_dicts = all(entry.usual.kind == "mapping" for entry in entries)
    are_crops = "patch_index" in getattr(item[0], "meta", ())
    if not are_dicts and not are_crops:
        return
    # In lists of one length, entries of different fixed sizes are views of a sample, such as a large and a small crop.
    compare_sizes = all(entry.rows().all() for entry in entries)
    if len({_outline(context, entry, compare_sizes) for entry in entries}) == 1:
        context.flattens = True
        message = "Each item is a list of samples, such as the crops of one volume."
        advice = "The loader call puts them all in one batch. To batch them by position, return a tuple."
        context.report("ragged", "note", (), (), message, advice=advice)


def _outline(context: CheckContext, entry: ScannedField, with_sizes: bool) -> tuple[object, ...]:
    """The path and rank of each field at one position of the list, and its shape if that is fixed."""
    outline = []
    for field in context.fields:
        if field.path[:1] == entry.path:
            is_fixed = with_sizes and not context.ragged_axes(field)
            outline.append((field.path[1:], field.usual.rank, context.extent(field) if is_fixed else ()))
    return tuple(outline)
