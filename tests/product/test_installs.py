"""anybatch as users get it: installed from a wheel or a git URL, and used outside the checkout.

ANYBATCH_PYTHONS names the Pythons to install on, as versions or paths. By default it is the running one.
"""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support import ROOT, data_path, missing, need, run_python

PYTHONS = os.environ.get("ANYBATCH_PYTHONS", "").split() or [sys.executable]

BARE = """
import importlib.util, numpy as np, anybatch as ab
assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("PIL")
samples = [{"image": np.ones((3, 20 + n, 30))} for n in range(8)]
plan = ab.BatchSampler([sample["image"].shape for sample in samples], batch_size=4, shuffle=False)
print([ab.collate([samples[index] for index in batch])["image"].shape for batch in plan])
print(ab.doctor([*samples, {"image": np.ones((1, 20, 30))}]).findings[0].indices[0])
"""

EVERY_MODULE = """
import pathlib, anybatch
for name in anybatch.__all__:
    getattr(anybatch, name)
paths = list(pathlib.Path(anybatch.__file__).parent.rglob("*.py"))
for path in paths:
    compile(path.read_bytes(), str(path), "exec")
print(len(paths))
"""


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    need("uv")
    folder = tmp_path_factory.mktemp("dist")
    # The wheel is built from the source archive, so that a file missing from either is noticed.
    run_python(["-m", "uv", "build", "--quiet", "--out-dir", folder, ROOT])
    return folder


@pytest.fixture(scope="module")
def wheel(dist):
    (found,) = dist.glob("*.whl")
    return found


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    """A repository of the files that git sees here, so that uncommitted changes are tested too."""
    if not shutil.which("git") or not (ROOT / ".git").exists():
        missing("this is not a git checkout")
    folder = tmp_path_factory.mktemp("repository")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", f"--git-dir={folder}"]
    for command in (["init"], ["add", "--all"], ["commit", "--no-gpg-sign", "--message=test"]):
        subprocess.run(
            [*git, "--work-tree=.", *command], cwd=ROOT, check=True, capture_output=True, timeout=60
        )
    return f"anybatch @ git+{folder.as_uri()}"


def install(requirement, folder, *options, python=sys.executable):
    """A new environment with anybatch in it, and a function that runs one of its commands."""
    run_python(["-m", "uv", "venv", "--quiet", "--python", python, folder])
    scripts = folder / ("Scripts" if os.name == "nt" else "bin")
    run_python(
        ["-m", "uv", "pip", "install", "--quiet", "--python", scripts / "python", *options, requirement]
    )
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(command, *arguments):
        return subprocess.run(
            [scripts / command, *arguments],
            capture_output=True,
            text=True,
            cwd=folder,
            env=environment,
            timeout=170,
        )

    assert run("python", "-c", "import anybatch; print(anybatch.__file__)").stdout.startswith(str(folder))
    return run


@pytest.fixture(scope="module", params=PYTHONS)
def python(request):
    return request.param


@pytest.fixture(scope="module", params=["wheel", "git_url"])
def bare(request, python, tmp_path_factory):
    """anybatch with no extra."""
    need("uv")
    return install(request.getfixturevalue(request.param), tmp_path_factory.mktemp("bare"), python=python)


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
    done = bare("python", "-W", "error", "-c", BARE)
    assert done.stdout == "[(4, 3, 27, 30), (4, 3, 23, 30)]\n8\n", done.stderr


def test_every_module_is_installed_and_compiles(bare):
    done = bare("python", "-W", "error", "-c", EVERY_MODULE)
    assert done.stdout == f"{len(list(ROOT.glob('src/anybatch/**/*.py')))}\n", done.stderr


def test_the_command_plans_and_runs_a_script(bare, tmp_path):
    (tmp_path / "sizes.csv").write_text("height,width\n" + "30,40\n40,30\n" * 8)
    done = bare("anybatch", "plan", tmp_path / "sizes.csv", "--batch-size", "4")
    assert (done.returncode, done.stderr) == (0, "")
    assert "0.0%" in done.stdout

    (tmp_path / "train.py").write_text("import sys; print('anybatch._run' in sys.modules)")
    assert bare("anybatch", "run", tmp_path / "train.py").stdout == "True\n"


@pytest.mark.parametrize("framework", ["torch", "paddle", "tensorflow", "jax"])
def test_a_missing_framework_says_how_to_install_it(bare, framework):
    distribution = {"paddle": "paddlepaddle"}.get(framework, framework)
    assert bare("python", "-c", f"import anybatch.{framework}").stderr.endswith(
        f"pip install {distribution}\n"
    )


def test_the_demo_without_its_dependencies_says_how_to_install_them(bare):
    done = bare("anybatch", "demo")
    assert done.returncode == 2
    assert done.stderr.endswith("pip install torch torchvision pillow scikit-image\n")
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
