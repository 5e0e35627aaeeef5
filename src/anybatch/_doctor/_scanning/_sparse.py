"""Sparse tensors, read through the values that they store. None is ever made dense."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np


class SparseParts(NamedTuple):
    """`values` is a dense array, of NumPy or of the same library."""

    library: str
    shape: tuple[int, ...]
    values: Any


def as_sparse(value: Any) -> SparseParts | None:
    kind: type = type(value)
    library = _library(kind)
    if library == "scipy":
        # The other formats keep lists or a dict, or store values that lie outside the matrix.
        stored = value if value.format in ("csr", "csc", "coo", "bsr") else value.tocoo()
        return SparseParts(library, tuple(map(int, value.shape)), np.asarray(stored.data))
    if library == "tensorflow":
        return SparseParts(library, tuple(np.asarray(value.dense_shape).tolist()), value.values)
    if library == "jax":
        return SparseParts(library, tuple(value.shape), value.data)
    if library == "torch" and value.is_sparse:
        # values() refuses a tensor that is not coalesced, and coalescing would copy it.
        return SparseParts(library, tuple(value.shape), value._values())
    if library == "torch" and str(value.layout).startswith("torch.sparse"):
        return SparseParts(library, tuple(value.shape), value.values())
    if library == "paddle" and value.is_sparse():
        return SparseParts(library, tuple(value.shape), value.values())
    return None


@cache
def _library(kind: type) -> str | None:
    """The library of a type whose values may be sparse."""
    for base in kind.__mro__:
        module, name = str(base.__module__), base.__name__
        package = module.partition(".")[0]
        if module.startswith("scipy.sparse") and name in ("spmatrix", "sparray"):
            return package
        if package == "tensorflow" and name == "SparseTensor":
            return package
        if package == "jax" and name in ("BCOO", "BCSR"):
            return package
        if package in ("torch", "paddle") and name == "Tensor":
            return package
    return None
