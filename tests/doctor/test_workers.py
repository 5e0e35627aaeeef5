"""The processes that read a dataset, for the doctor or for its sizes, never outlive the job."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and process groups")
readers = pytest.mark.parametrize("reader", ["doctor", "find_sizes"])

PATIENT = """
import multiprocessing, os, signal, sys, time
import numpy as np
import anybatch as ab

multiprocessing.set_start_method("fork")
PARENT = os.getpid()
signal.signal(signal.SIGINT, signal.default_int_handler)

class Large:
    def __init__(self, event):
        self.event = event

    def __len__(self):
        return 3_000_000

    def __getitem__(self, index):
        if index == 300 and os.getpid() != PARENT:
            self.event()
        time.sleep(1e-4)
        return np.ones(1 + index % 3)

def read(event):
    getattr(ab, sys.argv[1])(Large(event), num_workers=2)
"""

CRASHES = """
import psutil

for _ in range(3):
    try:
        read(lambda: os._exit(1))
    except ab.BatchError as error:
        print(len(psutil.Process().children()), "left.", error)
"""


@contextmanager
def started(reader, script):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", PATIENT + script, reader]
    with subprocess.Popen(command, start_new_session=True, **pipes) as job:
        try:
            yield job
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


@readers
def test_a_worker_that_dies_with_much_left_to_read_takes_the_others_along(reader):
    with started(reader, CRASHES) as job:
        output, errors = job.communicate(timeout=60)
    assert output.count("0 left. A worker process died at or soon after dataset index") == 3
    assert (job.returncode, "Traceback" in errors) == (0, False)


@readers
def test_workers_end_with_a_killed_parent(reader, tmp_path):
    psutil, reading = pytest.importorskip("psutil"), tmp_path / "reading"
    with started(reader, f"read(lambda: open({str(reading)!r}, 'w').close())") as job:
        while not reading.exists() and job.poll() is None:
            time.sleep(0.05)
        workers = psutil.Process(job.pid).children()
        assert len(workers) >= 2
        job.kill()
        job.communicate(timeout=30)
        _, left = psutil.wait_procs(workers, timeout=5)
        assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in left)
    assert job.returncode == -signal.SIGKILL
