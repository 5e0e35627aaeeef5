"""Whether a trace still stands for a call of the model.

Later calls do not run the model's Python, so a trace holds only while all that it can read stays the same:

    model.dropout_rate = 0.2        the next call traces again
    optimizer.step()                it does not: a tensor counts with its identity, shape and dtype, not its values

Finding all that takes many milliseconds. So `_search` does it once, and leaves a live view of each container. A
later call only compares what the views hold with what they held.
"""

import os
import pickle
import zlib
from collections.abc import Hashable
from itertools import chain
from operator import attrgetter, is_
from random import Random
from typing import Any

import numpy as np

from anybatch.paddle._exact._holders import ABSENT, cell_value
from anybatch.paddle._exact._search import TensorAttributes, find_reachable

_describe_tensor = attrgetter("shape", "dtype", "stop_gradient")


class ModelState:
    """Equal to another if the model's Python would do the same in both."""

    def __init__(self, roots: tuple[object, ...], tensor_attributes: TensorAttributes) -> None:
        self.reachable = find_reachable(roots, tensor_attributes)
        self._key = tuple(self.reachable.tokens)
        self._hash = hash(self._key)
        self._copies = [container.copy() for container in self.reachable.containers]
        self._contents = self._read_contents()
        self._measures = self._measure()

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelState) and self._key == other._key and self._measures == other._measures

    def is_current(self) -> bool:
        return self._measure() == self._measures and all(map(is_, self._read_contents(), self._contents))

    def describe_change(self) -> str:
        """Name something that has changed since this was made, for a message."""
        layer_of = {id(vars(layer)): layer for layer in self.reachable.layers.values()}
        for container, copy in zip(self.reachable.containers, self._copies):
            if id(container) not in layer_of or not isinstance(copy, dict):
                continue
            layer = layer_of[id(container)]
            for name, value in vars(layer).items():
                if copy.get(name) is not value or self._has_another_length(value):
                    return f"the attribute {name!r} of {type(layer).__name__}"
        for (namespace, name), value in zip(self.reachable.variables, self._contents):
            if namespace.get(name, ABSENT) is not value or self._has_another_length(value):
                return f"the variable {name!r}"
        return "something that the model can read"

    def _has_another_length(self, item: object) -> bool:
        for container, copy in zip(self.reachable.containers, self._copies):
            if container is item:
                return len(container) != len(copy)
        return False

    def _read_contents(self) -> list[object]:
        """All that is compared by identity. The variables come first."""
        reachable = self.reachable
        contents = [namespace.get(name, ABSENT) for namespace, name in reachable.variables]
        contents.extend(map(cell_value, reachable.cells))
        contents.extend(chain.from_iterable(reachable.views))
        return contents

    def _measure(self) -> tuple[object, ...]:
        """All that is compared by equality."""
        reachable = self.reachable
        lengths = list(map(len, chain(reachable.views, reachable.unread_containers)))
        tensors = list(map(_describe_tensor, reachable.tensors))
        checksums = list(map(_checksum, reachable.checksummed))
        return lengths, tensors, checksums


def _checksum(item: Any) -> Hashable:
    if item is os.environ:
        return hash(tuple(item.items()))
    if isinstance(item, np.ndarray):
        return item.shape, item.dtype, zlib.crc32(item.tobytes())
    if isinstance(item, (np.random.Generator, np.random.RandomState, Random)):
        return zlib.crc32(pickle.dumps(item))
    return zlib.crc32(item)
