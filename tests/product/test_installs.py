"""The built wheel, used outside the checkout."""

import os
import subprocess
import sysconfig
import venv

import pytest

from tests.support import ROOT, data_path, need, run_python

BARE = """
import importlib.util, numpy as np, anybatch as ab
assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("PIL")
samples = [{"image": np.ones((3, 20 + n, 30))} for n in range(8)]
plan = ab.BatchSampler([sample["image"].shape for sample in samples], batch_size=4, shuffle=False)
print([ab.collate([samples[index] for index in batch])["image"].shape for batch in plan])
print(ab.doctor([*samples, {"image": np.ones((1, 20, 30))}]).findings[0].indices[0])
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    need("uv")
    folder = tmp_path_factory.mktemp("dist")
    # The wheel is built from the source archive, so that a file missing from either is noticed.
    run_python(["-m", "uv", "build", "--quiet", "--out-dir", folder, ROOT])
    (found,) = folder.glob("*.whl")
    return found


def install(wheel, folder, *options):
    """A new environment with the wheel in it, and a function that runs one of its commands."""
    venv.create(folder)
    scripts = folder / ("Scripts" if os.name == "nt" else "bin")
    run_python(["-m", "uv", "pip", "install", "--quiet", "--python", scripts / "python", *options, wheel])

    def run(command, *arguments):
        return subprocess.run(
            [scripts / command, *arguments], capture_output=True, text=True, cwd=folder, timeout=170
        )

    return run


@pytest.fixture(scope="module")
def bare(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("bare"))


@pytest.fixture(scope="module")
def full(wheel, tmp_path_factory):
    """The wheel beside this environment's frameworks, which are too large to install again."""
    need("torchvision"), need("skimage")
    folder = tmp_path_factory.mktemp("full")
    run = install(wheel, folder, "--no-deps")
    site = sysconfig.get_path("purelib", vars={"base": folder})
    with open(f"{site}/frameworks.pth", "w") as paths:
        paths.write(sysconfig.get_path("purelib"))
    assert run("python", "-c", "import anybatch; print(anybatch.__file__)").stdout.startswith(site)
    return run


def test_collating_planning_and_the_doctor_need_no_extra(bare):
    done = bare("python", "-c", BARE)
    assert done.stdout == "[(4, 3, 27, 30), (4, 3, 23, 30)]\n8\n", done.stderr


@pytest.mark.parametrize("framework", ["torch", "paddle", "tensorflow", "jax"])
def test_a_missing_framework_says_how_to_install_it(bare, framework):
    distribution = {"paddle": "paddlepaddle"}.get(framework, framework)
    assert bare("python", "-c", f"import anybatch.{framework}").stderr.endswith(
        f"pip install {distribution}\n"
    )


def test_the_demo_without_its_dependencies_says_how_to_install_them(bare):
    done = bare("anybatch", "demo")
    assert done.returncode == 2
    assert "pip install torch" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("coco", [False, True], ids=["photos", "coco"])
def test_the_demo_shows_the_stock_error_and_exact_results(full, coco):
    done = full(
        "anybatch", "demo", *[data_path("coco")] * coco, "--steps", "4", "--limit", "48", "--batch-size", "6"
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "RuntimeError: stack expects each tensor to be equal size" in done.stdout
    padded, exact = (float(line.split()[-1]) for line in done.stdout.splitlines()[-2:])
    assert exact < 1e-4 < padded
