"""The loader that is calling a collator: what it knows of the samples, and how a batch reaches its caller."""

import sys
from importlib import import_module

from anybatch._hosts._base import Fetched, Host, Unsendable

__all__ = ["Fetched", "Host", "Unsendable", "current_host"]

# The module that each framework's loader lives in, and ours that knows that loader.
_LOADERS = {"paddle.io": "anybatch._hosts._paddle", "torch.utils.data": "anybatch._hosts._torch"}


def current_host(collator: object, samples: object) -> Host:
    """The host for this call of `collator`."""
    fetched = samples if isinstance(samples, Fetched) else None
    for loaded, ours in _LOADERS.items():
        if loaded in sys.modules:
            host: Host | None = (sys.modules.get(ours) or import_module(ours)).find_host(collator, fetched)
            if host is not None:
                return host
    return Host(None if fetched is None else fetched.indices)
