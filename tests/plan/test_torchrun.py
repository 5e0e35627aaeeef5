"""A real job of two processes is killed, and goes on as if it had not been."""

import json

from tests.plan.launch import fork_ranks, torchrun
from tests.support import need

torch = need("torch")
from tests.plan import torchrun_job  # noqa: E402


def steps(folder, rank):
    return [json.loads(line) for line in (folder / f"steps_{rank}.jsonl").read_text().splitlines()]


def test_a_killed_job_resumes_to_the_same_batches_and_weights(tmp_path):
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    killed.mkdir()
    whole.mkdir()
    assert "SIGKILL" in torchrun("tests.plan.torchrun_job", tmp_path, check=False).stderr
    assert [epoch for epoch, _ in steps(killed, 1)][-3:] == [0, 1, 1]

    fork_ranks(torchrun_job.main, tmp_path)
    ranks = [steps(whole, rank) for rank in (0, 1)]
    assert [steps(killed, rank) for rank in (0, 1)] == ranks
    for epoch in range(3):
        seen = [index for rank in ranks for at, batch in rank if at == epoch for index in batch]
        assert sorted(seen) == list(range(45))
    resumed, expected = (torch.load(folder / "checkpoint.pt")["model"] for folder in (killed, whole))
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
