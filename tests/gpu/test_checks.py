import pytest

from tests.support import need, run_python

torch = need("torch")
need("torchvision")

from tests.gpu.checks import ANYWHERE, CUDA_ONLY  # noqa: E402


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("check", ANYWHERE + CUDA_ONLY, ids=lambda check: check.__name__)
def test_on_a_gpu(check):
    check(torch.device("cuda"))


def test_the_command_runs_on_a_cpu_with_nothing_but_pytorch():
    program = """
import runpy, sys
sys.modules.update(dict.fromkeys(["pytest", "tqdm", "transformers", "timm"]))
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""
    output = run_python(["-c", program], env={"CUDA_VISIBLE_DEVICES": "", "ANYBATCH_DATA": "nowhere"}).stdout
    assert output.count("passed: ") == len(ANYWHERE)
    assert (output.count("| ResNet-50"), output.count("| BERT")) == (4, 2)
