import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.memory.models import cuda
from tests.memory.ranks import CASES, CUDA_CASES
from tests.support import run_python


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: run_python(["-m", "tests.memory.ranks", rank, folder], env=env), (0, 1)))
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


NAMES = [case.__name__ for case in CASES]
CUDA_NAMES = [pytest.param(case.__name__, marks=cuda) for case in CUDA_CASES]


@pytest.mark.parametrize("case", NAMES + CUDA_NAMES)
def test_two_ranks(outcomes, case):
    for rank, outcome in enumerate(outcomes):
        assert outcome[case] == "passed", f"rank {rank}: {outcome[case]}"
