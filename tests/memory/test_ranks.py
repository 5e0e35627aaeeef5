import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.memory.ranks import CASES
from tests.support import run_python


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    env = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: run_python(["-m", "tests.memory.ranks", rank, folder], env=env), (0, 1)))
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_two_ranks(outcomes, case):
    for rank, outcome in enumerate(outcomes):
        assert outcome[case] == "passed", f"rank {rank}: {outcome[case]}"
