import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import need, run_python

need("jax")
need("grain")

SCRIPT = """
import json, sys
import jax, numpy as np
import anybatch as ab

address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.P("data"))
samples = [{"id": n, "wave": np.ones(n + 1, np.float32)} for n in range(21)]
steps = []
for batch in ab.jax.batch(samples, budget=60, max_shapes=3, shuffle=True, real="real"):
    whole = jax.make_array_from_process_local_data(sharding, batch["wave"])
    steps.append([whole.shape, np.asarray(batch["id"])[np.asarray(batch["real"])].tolist()])
try:
    refusal = len(list(ab.jax.batch(samples, budget=60, shuffle=True, seed=rank)))
except ValueError as error:
    refusal = str(error)
print(json.dumps({"steps": steps, "refusal": refusal}))
"""


@pytest.fixture(scope="module")
def two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def process(rank):
        done = run_python(["-c", SCRIPT, address, rank], env={"JAX_PLATFORMS": "cpu"})
        return json.loads(done.stdout.splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(process, range(2)))


def test_processes_on_different_plans_are_stopped(two_processes):
    assert all("different plans" in process["refusal"] for process in two_processes)


def test_two_processes_find_their_shares_and_agree_on_global_shapes(two_processes):
    first, second = (process["steps"] for process in two_processes)
    assert [shape for shape, _ in first] == [shape for shape, _ in second]
    assert sorted(index for _, ids in first + second for index in ids) == list(range(21))
