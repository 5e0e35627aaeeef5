"""Tables of sizes from the files and folders that `anybatch plan` takes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from anybatch._cli._csv import read_csv
from anybatch._core import Array, BatchError, first_few, import_optional
from anybatch._doctor import ImageFolder, SampleInspector, SizeTables, read_coco_sizes, scan
from anybatch._loader import Collate
from anybatch._plan import read_size_table
from anybatch._sizes import load_sizes


def read_sizes(path: str, columns: Sequence[str] | None) -> tuple[SizeTables, list[str]]:
    """Each field's sizes as `[N, axes]`, and remarks on what was left out."""
    if not os.path.exists(path):
        raise BatchError(f"There is no file or folder {path}.")
    suffix = os.path.splitext(path)[1].lower()
    remarks: list[str] = []
    sizes: Any
    if not os.path.isdir(path) and suffix not in (".npy", ".npz", ".json"):
        sizes, remarks = read_csv(path, columns)
    elif columns:
        raise BatchError("--columns goes with a CSV file.")
    elif os.path.isdir(path):
        sizes, remarks = _from_folder(path)
    elif suffix == ".json":
        sizes = {"height x width": read_coco_sizes(path)}
    else:
        try:
            sizes = load_sizes(path) if suffix == ".npz" else np.lib.format.open_memmap(path, "r")
        except ValueError as error:
            raise BatchError(f"Cannot read {path} as a table of sizes: {error}") from error
    schema, table = read_size_table(sizes)
    return {field.name or "sizes": table[field.axes].T for field in schema.fields}, remarks


def _from_folder(path: str) -> tuple[dict[str, Array], list[str]]:
    import_optional("PIL.Image")
    folder = ImageFolder(path, None, decode=False)
    found = scan(folder, SampleInspector(Collate()), limit=None, workers=0, progress=True)
    if found.stopped:
        raise KeyboardInterrupt
    sizes = np.zeros((len(folder), 2), np.int64)
    for group in found.log.groups().get(("image",), ()):
        sizes[group.rows] = group.shapes[:, :2]
    broken = [folder.files(row)[0] for row in np.flatnonzero(sizes[:, 0] == 0).tolist()]
    if len(broken) == len(sizes):
        raise BatchError(f"None of the images under {path} can be read. `anybatch doctor` says why.")
    remarks = [f"Left out, as they cannot be read: {first_few(broken, 3)}"] if broken else []
    return {"height x width": sizes[sizes[:, 0] > 0]}, remarks
