"""The processes of `jax.distributed`, and the store through which they reach each other."""

from typing import Any

import jax

from anybatch._loader import Ranks


def jax_job() -> Ranks:
    if jax.process_count() == 1:
        return Ranks()
    # Private in JAX 0.10: tests/jax/test_processes.py. On some clusters the processes have no such client.
    from jax._src.distributed import global_state

    store = None
    if global_state.client is not None:
        store = _JaxStore(global_state.client)
    return Ranks.of_processes(jax.process_index(), jax.process_count(), store)


class _JaxStore:
    """JAX's key-value service, with the methods of a `torch.distributed` store."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def add(self, key: str, amount: int) -> int:
        return int(self._client.key_value_increment(key, amount))

    def set(self, key: str, value: str) -> None:
        self._client.key_value_set(key, value, allow_overwrite=True)

    def get(self, key: str) -> str:
        return str(self._client.key_value_try_get(key))
