"""`anybatch run` as a process."""

import json
import signal
import socket

import pytest

from anybatch._cli import main
from tests.support import run_python

DESCRIBE = """
import json, sys
loaded = [name for name in ("numpy", "torch", "paddle") if name in sys.modules]
print(json.dumps([sys.argv, sys.path, __name__, __file__, loaded, getattr(sys, "customized", None)]))
exec(sys.argv[1])
"""

TRAIN = """
import os, torch
from torch.utils import data

class Scenes(data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.ones(3, 9, 9 + index), torch.ones(9, 9 + index).long()

if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    dataset, rank = Scenes(), torch.distributed.get_rank()
    workers = {"num_workers": 1, "multiprocessing_context": "spawn"} if rank else {}
    loader = data.DataLoader(dataset, batch_size=2, sampler=data.DistributedSampler(dataset), **workers)
    real = torch.zeros(())
    for images, labels in loader:
        assert ((images == -1).all(1) == (labels == 255)).all()
        real += (labels == 1).sum()
    torch.distributed.all_reduce(real)
    os.write(1, f"real pixels: {int(real)}\\n".encode())
    torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("start", [["script.py"], ["-m", "script"]])
@pytest.mark.parametrize(
    ("ending", "status"),
    [("pass", 0), ("sys.exit(3)", 3), ("1 / 0", 1), ("import os; os.kill(os.getpid(), 15)", -signal.SIGTERM)],
)
def test_the_script_runs_as_python_runs_it(tmp_path, start, ending, status):
    (tmp_path / "script.py").write_text(DESCRIBE)
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "sitecustomize.py").write_text("import sys; sys.customized = True")
    arguments = [*start, ending, "--fill", "3", "-m", "--", "--help", "a b"]
    options = {"cwd": tmp_path, "check": False, "env": {"PYTHONPATH": str(tmp_path / "own")}}
    plain = run_python(arguments, **options)
    ours = run_python(["-m", "anybatch", "run", "--fill", "label=255", *arguments], **options)
    assert (ours.returncode, ours.stdout, ours.stderr) == (status, plain.stdout, plain.stderr)
    assert json.loads(ours.stdout)[-2:] == [[], True]


def test_ranks_of_torchrun_and_spawned_workers_are_patched(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = (
        f"-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port}".split()
    )
    fills = ["--fill", "-1", "--fill", "1=255"]
    env = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = run_python(["-m", "anybatch", "run", *fills, *launcher, "train.py"], cwd=tmp_path, env=env)
    assert done.stdout.count(f"real pixels: {sum(9 * (9 + index) for index in range(8))}") == 2
    assert done.stderr.count("anybatch: batching '0', '1' of Scenes") == 2


def test_a_command_on_the_path_is_run_with_the_layouts_that_an_error_prints():
    program = "import json, os; print(json.loads(os.environ['ANYBATCH_RUN'])['layouts'])"
    layouts = 'Collate({"x": ab.Pad(fill=float("-inf"), mask="real")})'
    done = run_python(
        ["-m", "anybatch", "run", "--layouts", layouts, "--fill", "y=0.5", "python3", "-c", program]
    )
    assert done.stdout == """{'x': Pad(fill=float("-inf"), mask="real"), 'y': Pad(fill=0.5)}\n"""


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "Name the script"),
        (["--layouts", '{"label": Pad(fill=IGNORE_INDEX)}', "x.py"], "IGNORE_INDEX is neither"),
        (["--layouts", '{"x": __import__("os").getcwd()}', "x.py"], "is neither a layout nor a value"),
        (["--layouts", '{"x": Pad(size=3)}', "x.py"], "size"),
        (["--layouts", '{"x": 3}', "x.py"], "expected a dict of fields and layouts"),
        (["--layouts", '{"x": Keep()}', "--fill", "x=1", "x.py"], "has a layout"),
    ],
)
def test_bad_options_are_refused_before_the_script_starts(arguments, said, capsys):
    assert main(["run", *arguments]) == 2
    assert said in capsys.readouterr().err
