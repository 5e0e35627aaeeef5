"""Killed processes, Ctrl-C and a small /dev/shm."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from anybatch.torch import DataLoader
from tests.loader.datasets import Images, check
from tests.loader.resources import segments
from tests.support import ROOT, need

psutil = need("psutil")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

ENDLESS = """
import torch
from anybatch.torch import DataLoader
from tests.loader.datasets import Images
for step, batch in enumerate(DataLoader(Images(10**7), 2, num_workers=2)):
    if step == 10:
        # These batches travel inside the pickle, and nobody reads them, so they fill the pipe.
        small = iter(DataLoader([torch.ones(20_000)] * 100, num_workers=1))
        next(small)
        print("running", flush=True)
"""

LARGE = """
import shutil, torch, anybatch as ab
from anybatch.torch import DataLoader
assert shutil.disk_usage("/dev/shm").total == 64 << 20
images = [torch.ones(3, 1000 + n, 1000) for n in range(8)]
for loader in (DataLoader, torch.utils.data.DataLoader):
    # Any other way of starting a worker sends the dataset itself through /dev/shm.
    (batch,) = loader(images, 8, num_workers=1, collate_fn=ab.collate, multiprocessing_context="fork")
    print(batch.nbytes > 64 << 20, batch.count_nonzero().item())
"""


def test_a_killed_worker_is_an_error_and_batches_already_received_stay_intact():
    before, others = segments(), set(psutil.Process().children())
    batches = iter(DataLoader(Images(1000), 2, num_workers=1, multiprocessing_context="fork"))
    first = next(batches)
    (worker,) = set(psutil.Process().children()) - others

    def kill_and_go_on():
        worker.kill()
        # Its main thread shows as a zombie before the others have ended and the parent is told.
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        list(batches)

    with pytest.raises(RuntimeError, match=r"DataLoader worker .*(killed|exited)"):
        kill_and_go_on()
    assert check(first) == [0, 1]
    assert len(segments() - before) <= 3


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=["parent killed", "Ctrl-C"])
def test_a_stopped_job_leaves_no_worker_and_no_shared_memory(stop):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    restore = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{ENDLESS}"
    with subprocess.Popen([sys.executable, "-c", restore], cwd=ROOT, start_new_session=True, **pipes) as job:
        try:
            assert job.stdout.readline() == "running\n"
            workers = psutil.Process(job.pid).children(recursive=True)
            mapped = [entry.path for worker in workers for entry in worker.memory_maps()]
            (os.killpg if stop == signal.SIGINT else os.kill)(job.pid, stop)
            # The pipes close only once the workers have gone too.
            _, errors = job.communicate(timeout=30)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    assert any("memfd:anybatch" in path for path in mapped)
    assert [path for path in mapped if path.startswith("/dev/shm") and os.path.exists(path)] == []
    assert stop == signal.SIGKILL or "KeyboardInterrupt" in errors


def test_workers_of_a_forkserver_end_with_a_killed_job():
    program = (
        "import time; from anybatch.torch import DataLoader;"
        "batches = iter(DataLoader(range(100), 2, num_workers=1, multiprocessing_context='forkserver'));"
        "next(batches); print('running', flush=True); time.sleep(600)"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, start_new_session=True, **pipes) as job:
        try:
            assert job.stdout.readline() == "running\n"
            job.kill()
            # The pipes close only once the worker and the server have gone too.
            job.communicate(timeout=60)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def test_a_batch_larger_than_dockers_dev_shm_arrives():
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    if subprocess.run([*private, mount], capture_output=True, timeout=30).returncode:
        pytest.skip("this system gives no private mount namespace")
    command = [*private, f'{mount} && exec "$0" -c "$1"', sys.executable, LARGE]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout == "True 24084000\n" * 2, done.stderr
