import gc
import sys
import threading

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


@pytest.fixture(autouse=True)
def no_paddle_thread_outlives_its_test():
    """An unfinished pass without workers reads ahead in a thread, and would draw the next test's random numbers."""
    yield
    loading = sys.modules.get("paddle.io.dataloader.dataloader_iter")
    if loading is None:
        return
    for thread in threading.enumerate():
        batches = getattr(getattr(thread, "_target", None), "__self__", None)
        if isinstance(batches, loading._DataLoaderIterSingleProcess):
            batches._exit_thread_expectedly()
            thread.join(10)
            assert not thread.is_alive(), "A loader of this test is still reading."
