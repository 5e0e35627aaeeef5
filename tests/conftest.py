import gc
import sys

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Frameworks make millions of lasting objects while they load. No collection need ever look at those."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_finish():
    # PyTorch waits this long for each worker of an iterator that the garbage collector ends, and then terminates it.
    # Every test of an error in a worker leaves such an iterator, and the stock wait is five seconds.
    if loading := sys.modules.get("torch.utils.data._utils"):
        loading.MP_STATUS_CHECK_INTERVAL = 0.5
