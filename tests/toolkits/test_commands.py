"""From the failing command to a trained and evaluated model, each in a process of its own."""

import re
import subprocess
import sys

import paddle
import paddleseg.core

import anybatch as ab
from tests.support import ROOT, run_python
from tests.toolkits import detection, segmentation

GLOO_ON_LOOPBACK = {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"}


def anybatch_run(*arguments, **options):
    return run_python(["-m", "anybatch", "run", *arguments], **options)


def first_error_without_anybatch(module, *arguments):
    """Paddle prints the error of its reader's thread, and then waits for ever."""
    program = f"import zlib, runpy; runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as stock:
        try:
            return next(line for line in stock.stderr if line.startswith("ValueError"))
        finally:
            stock.kill()


def test_paddleseg_trains_and_evaluates_on_two_ranks_with_the_score_of_one_image_at_a_time(tmp_path):
    config = segmentation.write_project(tmp_path, iters=20)
    launch = [
        "-m",
        "paddle.distributed.launch",
        "--host=127.0.0.1",
        "--nproc_per_node=2",
        f"--log_dir={tmp_path}",
    ]
    script = [segmentation.__file__, "train", config, "1"]
    trained = anybatch_run("--eval-batch-size", "4", *launch, *script, env=GLOO_ON_LOOPBACK, cwd=tmp_path)
    for rank in (0, 1):
        assert (tmp_path / f"workerlog.{rank}").read_text().count("anybatch: PaddleSeg's samples differ") == 1
    (score,) = re.findall(r"#Images: 19 mIoU: (\S+)", trained.stdout)

    _, parts = segmentation.build(config)
    parts.model.set_dict(paddle.load(str(tmp_path / "output/best_model/model.pdparams")))
    with ab.patch():
        assert f"{paddleseg.core.evaluate(parts.model, parts.val_dataset)[0]:.4f}" == score
    assert float(score) > 0.6


def test_paddledetection_hangs_without_the_command_and_finishes_with_it(tmp_path):
    config = detection.write_project(tmp_path, worker_num=0, epoch=2)
    assert "same shape" in first_error_without_anybatch(detection.__name__, "train", config)
    done = anybatch_run("--eval-batch-size", "8", detection.__file__, "train", config, cwd=tmp_path)
    assert re.findall("anybatch: (.*)", done.stderr) == [
        "PaddleDetection's numbers of boxes differ. Adding PadGT",
        "evaluating up to 8 images of equal shape at once",
    ]
    assert "Total sample number: 24" in done.stdout
    assert (tmp_path / "config" / "model_final.pdparams").exists()
