"""Size tables on disk.

A file is a NumPy archive. `anybatch_sizes` is a JSON header with the format's version and the fields' names, or
null for sizes without names. `arr_0`, `arr_1` and so on hold one field each. Users keep these files, so every later
version must read them (tests/plan/stored).
"""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from anybatch._core import Array, newer_format
from anybatch._plan import Sizes, read_size_table

VERSION = 1


def save_sizes(sizes: Sizes, path: str | os.PathLike[str]) -> None:
    """Write sizes to a NumPy archive at exactly `path`. Ranks may all write it at once.

    Args:
        sizes: Each sample's length `[N]`, its shape `[N, D]`, or a mapping from field to either.
        path: The file to write. No suffix is added.

    Examples:
        >>> import tempfile, anybatch as ab
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     ab.save_sizes({"image": [(480, 640), (640, 427)]}, f"{folder}/sizes.npz")
        ...     ab.load_sizes(f"{folder}/sizes.npz")["image"].tolist()
        [[480, 640], [640, 427]]
    """
    schema, columns = read_size_table(sizes)
    names = None
    if schema.named:
        names = [field.name for field in schema.fields]
    header = {"version": VERSION, "fields": names}
    tables = []
    for field in schema.fields:
        table = columns[field.axes].T
        tables.append(table[:, 0] if field.flat else table)
    # Written under another name and then renamed, so that no rank reads half a file.
    draft = Path(f"{os.fspath(path)}.{uuid.uuid4().hex}.part")
    try:
        with draft.open("wb") as file:
            np.savez_compressed(file, *tables, anybatch_sizes=json.dumps(header))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def load_sizes(path: str | os.PathLike[str]) -> Array | dict[Any, Array]:
    """Read what `save_sizes` wrote: int64 arrays, alone or by field. Nothing is unpickled.

    Args:
        path: The file to read. A loader also takes it directly, as `sizes=path`.
    """
    with open(path, "rb") as file:
        try:
            archive: Mapping[str, Array] = np.lib.npyio.NpzFile(file, allow_pickle=False)
            header = json.loads(archive["anybatch_sizes"].item())
            if header["version"] <= VERSION:
                return _read_tables(archive, header["fields"])
        except Exception as error:  # A damaged archive fails in many ways, from zlib's to the tokenizer's.
            raise ValueError(
                f"{os.fspath(path)} is damaged, or was not written by save_sizes ({error}). Read a table of "
                "another format with its own library, and pass the array as sizes. Or find the sizes again, and "
                "save them at a path that may be overwritten:\n"
                "  ab.save_sizes(ab.find_sizes(dataset), PATH)"
            ) from error
    raise newer_format(os.fspath(path), header["version"], VERSION)


def _read_tables(archive: Mapping[str, Array], names: list[object] | None) -> Array | dict[Any, Array]:
    if names is None:
        return archive["arr_0"].astype(np.int64)
    tables = {}
    for position, name in enumerate(names):
        if isinstance(name, list):
            name = tuple(name)  # A path that JSON has turned into a list.
        tables[name] = archive[f"arr_{position}"].astype(np.int64)
    return tables
