"""Planned batches through `anybatch.paddle.DataLoader`."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

import numpy as np
import paddle
import pytest

import anybatch as ab
from anybatch.paddle import DataLoader
from tests.paddle.datasets import Rows, Stream, ids
from tests.support import run_python

workers = pytest.mark.parametrize("workers", [0, 2])


def flat(batches):
    return sorted(chain.from_iterable(ids(batches)))


@workers
def test_each_pass_has_the_samplers_next_plan(workers):
    loader = DataLoader(Rows(40), budget=12, shuffle=True, seed=0, num_workers=workers)
    sampler = ab.BatchSampler([index % 5 + 1 for index in range(40)], budget=12)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        batches = list(loader)
        assert ids(batches) == list(sampler)
        assert max(batch["x"].shape[0] * batch["x"].shape[1] for batch in batches) <= 12


def test_the_order_follows_numpys_seed_as_paddles_own_does():
    def two_loaders(seed):
        np.random.seed(seed)
        return [ids(DataLoader(Rows(40), budget=12, shuffle=True)) for _ in range(2)]

    first, second = two_loaders(1)
    assert first != second
    assert two_loaders(1) == [first, second] != two_loaders(2)


@workers
def test_a_saved_position_resumes_despite_reading_ahead(workers):
    def build():
        return DataLoader(Rows(40), batch_size=3, bucket=True, shuffle=True, num_workers=workers)

    loader, resumed = build(), build()
    loader.set_epoch(2)
    batches = iter(loader)
    list(islice(batches, 3))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    rest = ids(batches)
    assert len(rest) == len(loader) - 3
    assert ids(resumed) == rest


def test_the_stock_order_warns_that_it_cannot_resume():
    loader = DataLoader(Rows())
    with pytest.warns(ab.BatchWarning, match="planned"):
        loader.load_state_dict(loader.state_dict())


def test_static_shapes_include_the_last_batch():
    batches = list(DataLoader(Rows(23), batch_size=4, max_shapes=2, real="real"))
    assert len({tuple(batch["x"].shape) for batch in batches}) <= 2
    assert sorted(i for batch in batches for i in batch["id"][batch["real"]].tolist()) == list(range(23))


def test_a_collate_fn_of_the_users_gets_the_planned_batches():
    loader = DataLoader(
        Rows(20), batch_size=4, bucket=True, collate_fn=lambda s: [len(one["x"]) for one in s]
    )
    assert sorted(loader) == [[length] * 4 for length in range(1, 6)]


@workers
def test_a_stream_is_grouped_as_it_is_read(workers):
    batches = list(DataLoader(Stream(60), budget=12, num_workers=workers))
    assert flat(batches) == list(range(60))
    assert max(batch["x"].shape[0] * batch["x"].shape[1] for batch in batches) <= 12


class Scaled(Rows):
    def __getitem__(self, index):
        return {"x": np.ones((np.random.randint(1, 50), 2), "float32"), "id": index}


@workers
def test_sizes_that_change_are_grouped_after_loading(workers):
    options = {"batch_size": 4, "bucket": True, "shuffle": True, "num_workers": workers}
    with pytest.warns(ab.BatchWarning, match="change between reads"):
        loader = DataLoader(Scaled(62), persistent_workers=bool(workers), **options)
    passes = [list(loader), list(loader)]
    assert flat(passes[0]) == flat(passes[1]) == list(range(62))
    assert len(passes[0]) == len(passes[1]) == len(loader)
    assert np.mean([float(batch["x"].mean()) for batch in passes[0]]) > 0.75


def test_ranks_are_paddles_and_share_the_samples(monkeypatch):
    """These variables are all that Paddle's launcher tells a process, and all that its own sampler reads."""
    shares = []
    for rank in range(2):
        monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
        monkeypatch.setenv("PADDLE_TRAINER_ID", str(rank))
        assert paddle.io.DistributedBatchSampler(Rows(), 2).local_rank == rank
        shares.append(list(DataLoader(Rows(41), budget=12, shuffle=True)))
        assert flat(DataLoader(Rows(41), budget=12, world_size=1)) == list(range(41))
    assert len(shares[0]) == len(shares[1])
    assert flat(shares[0] + shares[1]) == list(range(41))


def test_set_epoch_reaches_paddles_distributed_sampler():
    sampler = paddle.io.DistributedBatchSampler(Rows(), 3, num_replicas=2, rank=1, shuffle=True)
    loader = DataLoader(Rows(), batch_sampler=sampler)
    loader.set_epoch(5)
    received = ids(loader)
    sampler.set_epoch(5)
    assert received == list(sampler)


@pytest.mark.skipif(not hasattr(paddle.distributed, "enable_auto_dp"), reason="this Paddle has no such mode")
def test_automatic_data_parallelism_cannot_replace_the_plan_unnoticed(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    monkeypatch.setattr(paddle.distributed.parallel, "_global_parallel_env", None)
    monkeypatch.setattr(paddle.distributed.auto_parallel.auto_dp_utils, "_enable_auto_dp_mode", True)
    with pytest.raises(ValueError, match="replaces the batch sampler"):
        DataLoader(Rows(), batch_size=2, bucket=True)


def test_probing_leaves_paddles_generator_alone():
    class Noisy(Rows):
        def __getitem__(self, index):
            return paddle.rand([index + 1])

    paddle.seed(1)
    expected = paddle.rand([3]).tolist()
    paddle.seed(1)
    DataLoader(Noisy(), batch_size=2, bucket=True)
    assert paddle.rand([3]).tolist() == expected


TRAIN = """
import json, numpy, paddle, anybatch as ab
from tests.paddle.datasets import Rows

loader = ab.paddle.DataLoader(Rows(41), budget=12, shuffle=True, real="real")
paddle.distributed.init_parallel_env()
rank = paddle.distributed.get_rank()
numpy.random.seed(rank)
epochs = []
for _ in range(2):
    seen, total = [], 0
    for batch in loader:
        seen += batch["id"][batch["real"]].tolist()
        count = batch["real"].astype("float32").sum().reshape([1])
        paddle.distributed.all_reduce(count)
        total += int(count.item())
    epochs.append((seen, total))
try:
    refusal = len(list(ab.paddle.DataLoader(Rows(41 + 9 * rank), budget=12)))
except ValueError as error:
    refusal = str(error)
paddle.distributed.all_reduce(count)
print(json.dumps({"epochs": epochs, "refusal": refusal}))
"""


@pytest.fixture(scope="module")
def two_processes():
    with socket.socket() as one, socket.socket() as other:
        one.bind(("127.0.0.1", 0))
        other.bind(("127.0.0.1", 0))
        endpoints = [f"127.0.0.1:{each.getsockname()[1]}" for each in (one, other)]

    def run(rank):
        env = {
            "PADDLE_TRAINER_ID": str(rank),
            "PADDLE_TRAINERS_NUM": "2",
            "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
            "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
            "PADDLE_DISTRI_BACKEND": "gloo",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        return json.loads(run_python(["-c", TRAIN], env=env, timeout=70).stdout.splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


def test_ranks_that_disagree_are_stopped(two_processes):
    assert all("different plans" in process["refusal"] for process in two_processes)


def test_two_processes_step_together_and_see_each_sample_once(two_processes):
    first, second = (process["epochs"] for process in two_processes)
    for (own, total), (others, _) in zip(first, second):
        assert (sorted(own + others), total) == (list(range(41)), 41)
    assert first[0] != first[1]
