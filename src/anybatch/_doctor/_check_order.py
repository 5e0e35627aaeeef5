"""Samples whose axes are in another order than the rest, and items that are lists of samples."""

from __future__ import annotations

import numpy as np

from anybatch._collate import NUMPY, order_checks
from anybatch._core import Array
from anybatch._doctor._case import Case
from anybatch._doctor._track import Track


def check_axis_order(case: Case) -> None:
    """By the collator's own rules, over the whole dataset."""
    columns = [case.column(track) for track in case.arrays]
    for track, column in zip(case.arrays, columns):
        rows = np.flatnonzero(track.known & (track.table > 0).all(axis=1))
        if track.usual.kind != "array" or column.declared_axes() is not None or len(rows) < 2:
            continue
        table = track.table[rows].astype(np.int64)
        bounds = list(zip(table.min(axis=0).tolist(), table.max(axis=0).tolist()))
        for check in order_checks(column, bounds, columns):
            odd = check.find(NUMPY, lambda _, table=table: table)  # type: ignore[misc]
            if odd.any():
                _report(case, track, rows[odd], rows[~odd])
                break


def _report(case: Case, track: Track, odd: Array, usual: Array) -> None:
    message = f"{track.name} has its axes in different orders, as in {case.share(odd)}."
    if len(usual):
        message = (
            f"{track.name} has its axes in another order in {case.share(odd)}. "
            f"The rest are like: {track.describe(int(usual[0]))}."
        )
    advice = "Move their axes where they are loaded, with a transpose and not a reshape."
    case.report("axes", "error", track.path, odd, message, advice=advice, leave_out=True)


def check_lists_of_samples(case: Case) -> None:
    """Find out whether each item is a list of like samples, as MONAI's random crops are."""
    case.flattens = case.collator._rules.flattens
    entries = [track for track in case.tracks if len(track.path) == 1]
    root = case.all_tracks.get(())
    if case.flattens or root is None or root.usual.kind != "tuple" or not entries:
        return
    item = case.sample(int(root.groups[0].rows[0]))
    if not isinstance(item, list) or not item or case.collator.layouts:
        return
    are_dicts = all(track.usual.kind == "mapping" for track in entries)
    are_crops = "patch_index" in getattr(item[0], "meta", ())
    if (are_dicts or are_crops) and len({_outline(case, entry) for entry in entries}) == 1:
        case.flattens = True
        message = "Each item is a list of samples, such as the crops of one volume."
        advice = "The loader call puts them all in one batch. To batch them by position, return a tuple."
        case.report("ragged", "note", (), (), message, advice=advice)


def _outline(case: Case, entry: Track) -> tuple[object, ...]:
    """The fields at one position of the list, with their fixed lengths. Views of two sizes differ in those."""
    fields = []
    for track in case.tracks:
        if track.path[:1] == entry.path:
            extent = track.extent(~case.faulty)
            varies = any(low < high for low, high in extent)
            fields.append((track.path[1:], track.usual.rank, () if varies else extent))
    all_there = all(track.rows().all() for track in case.tracks if len(track.path) == 1)
    return tuple(fields) if all_there else tuple(field[:2] for field in fields)
