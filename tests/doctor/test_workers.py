"""The processes that read a dataset, for the doctor or for its sizes, never outlive the job."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and process groups")
readers = pytest.mark.parametrize("reader", ["doctor", "find_sizes"])

PATIENT = """
import multiprocessing, os, signal, sys, time
import numpy as np
import anybatch as ab

multiprocessing.set_start_method("fork")
signal.signal(signal.SIGINT, signal.default_int_handler)

class Large:
    def __init__(self, event):
        self.event = event

    def __len__(self):
        return 3_000_000

    def __getitem__(self, index):
        if index == 300 and multiprocessing.parent_process():
            self.event()
        time.sleep(1e-4)
        return np.ones(1 + index % 3)

def read(event):
    getattr(ab, sys.argv[1])(Large(event), num_workers=2)
"""

CRASHES = """
for _ in range(3):
    try:
        read(lambda: os._exit(1))
    except ab.BatchError as error:
        print(len(multiprocessing.active_children()), "left.", error)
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
def test_workers_end_with_a_killed_parent(reader):
    with started(reader, "read(lambda: print('reading', flush=True))") as job:
        assert job.stdout.readline() == "reading\n"
        job.kill()
        # The pipes close only once the workers have gone too.
        job.communicate(timeout=30)
    assert job.returncode == -signal.SIGKILL
