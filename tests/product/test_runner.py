"""The test runner says what ran."""

import shutil

import pytest

from tests.__main__ import HERE, SUBSETS
from tests.support import run_python

FOLDERS = {
    "passing": "import pytest\ndef test_a(): pass\ndef test_b(): pytest.skip('no GPU')",
    "skipping": "import pytest\ndef test_a(): pytest.skip('no GPU')",
    "no_framework": "import pytest\npytest.skip('no Paddle', allow_module_level=True)",
    "failing": "def test_a(): pass\ndef test_b(): assert False",
    "crashing": "import os\ndef test_a(): os._exit(3)",
}


@pytest.fixture(scope="module")
def run_folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    for name, source in FOLDERS.items():
        (root / "tests" / name).mkdir(parents=True)
        (root / "tests" / name / f"test_{name}.py").write_text(source)
    shutil.copy(HERE / "__main__.py", root / "tests")

    def run(*names, ci=""):
        environment = {"CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = run_python([root / "tests" / "__main__.py", *names], check=False, env=environment, cwd=root)
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    return run


def test_a_folder_that_only_skips_is_not_called_passed(run_folders):
    status, output = run_folders("passing", "skipping", "no_framework")
    assert status == 0
    assert "passing 1 passed, 1 skipped skipping nothing ran, 1 skipped" in output
    assert output.endswith("In all: 1 passed, 3 skipped. No test ran in: skipping, no_framework")


def test_a_run_in_which_nothing_ran_does_not_succeed(run_folders):
    status, output = run_folders("skipping")
    assert status == 1
    assert "In all: nothing ran, 1 skipped." in output


def test_failures_crashes_and_in_ci_a_missing_framework_fail(run_folders):
    status, output = run_folders("failing", "crashing", "no_framework", ci="true")
    assert status == 1
    assert output.endswith("Failed: failing, crashing, no_framework")


def test_a_mistyped_folder_is_refused(run_folders):
    status, output = run_folders("pasing")
    assert status == 1
    assert output.startswith("There is no folder 'pasing'.")


@pytest.mark.parametrize("subset", SUBSETS)
def test_the_subsets_name_files_that_exist(subset):
    for folder, files in SUBSETS[subset].items():
        assert [file for file in files if not (HERE / folder / file).exists()] == []
